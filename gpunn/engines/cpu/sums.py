"""Work on a step's sums, once every shard has its own: merging by id, the norm, and updating."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

from gpunn.engines.cpu.builder import ZERO, Function, Index, Module
from gpunn.engines.cpu.kernels import across_lanes
from gpunn.engines.cpu.layout import CACHE_LINE, row_stride
from gpunn.engines.cpu.runtime import prefetch
from gpunn.engines.cpu.values import KernelBody
from gpunn.engines.cpu.vector_math import VectorMath
from gpunn.engines.trace.ir import SCALAR, Node, Shape
from gpunn.interface import NORM_UNIT

RANGE = "i64 %from", "i64 %to"
_CHAINS = 4  # independent sums in flight
_ROWS_AHEAD = 6  # a table's rows are far apart, so each is fetched so many rows before its turn


class Parts(NamedTuple):
    """An array that is the sum of so many, which lie so many elements apart."""

    number: int = 1
    spacing: int = 0

    def total(self, f: Function, address: str, load: Callable[[str], str]) -> str:
        each = (f.address(address, (ZERO.plus(n), self.spacing)) for n in range(self.number))
        return reduce(VectorMath(f).add, map(load, each))


def write_update(body: KernelBody, parts_of: Callable[[Node], Parts]) -> None:
    """Elementwise work from element `%from` to `%to`. Each array is taken as one long row."""

    def update(at: Index) -> None:
        _update(body, at, at, lambda node: body.address(node, ZERO, at))

    _read_by(body, parts_of, lambda node, row, column: (ZERO, column if row == ZERO else row))
    body.f.parameters += RANGE
    body.f.loop("%from", "%to", body.f.target.lanes, update)


def write_table_update(body: KernelBody, parts_of: Callable[[Node], Parts], merged: Node) -> None:
    """The same, for the rows that entries `%from` to `%to` of `%ids` name.

    The `merged` gradient has a row for each entry.
    """
    f, width = body.f, body.kernel.shape[1]
    tables = [node for node in body.kernel.loads if node.shape != SCALAR and node is not merged]
    ids: dict[Index, Index] = {ZERO: ZERO}

    def id_at(entry: Index) -> Index:
        return Index(f.load(f.address("%ids", (entry, 1), element="i64"), "i64"))

    def update_row(entry: Index) -> None:
        upcoming = id_at(Index(f.integer("smin", entry.plus(_ROWS_AHEAD), last)))
        for node in tables:
            for column in range(0, min(width, 256), CACHE_LINE // f.target.itemsize):
                prefetch(f, body.address(node, upcoming, ZERO.plus(column)))
        ids[entry] = id_at(entry)
        f.loop(0, width, f.target.lanes, partial(update, entry))

    def update(entry: Index, column: Index) -> None:
        _update(body, entry, column, lambda node: body.address(node, ids[entry], column))

    _read_by(body, parts_of, lambda node, row, at: (row if node is merged else ids[row], at))
    f.parameters += [*RANGE, "ptr %ids"]
    last = f.integer("sub", "%to", 1)
    f.loop("%from", "%to", 1, update_row)


def merging(module: Module, shape: Shape, levels: int) -> Function:
    """Add each of a shard's rows to the row of `%merged` that has its id, or else start one.

    `%ids` lists the `%count` merged rows' ids. `%places` has each id's row, and is never cleared:
    an entry counts only if that row does have the id.
    """
    pointers = "values", "own_ids", "merged", "ids", "count", "places"
    f = Function(module, *(f"ptr %{name}" for name in pointers))
    real, stride = f.target.real, row_stride(shape[1], f.target)

    def entry(array: str, index: str, kind: str = "i64") -> str:
        return f.address(array, (Index(index), 1), element=kind)

    def merge(row: Index) -> None:
        given = f.load(f.address("%own_ids", (row, row_stride(1, f.target))), real)
        with f.when(f.get(f"fcmp oge {real} {given}, 0.0")):
            own = f.integer("smin", f.get(f"fptosi {real} {given} to i64"), levels - 1)
            count = f.load("%count", "i64")
            noted = f.get(f"zext i32 {f.load(entry('%places', own, 'i32'), 'i32')} to i64")
            f.store(own, entry("%ids", count), "i64")
            guess = f.integer("smin", noted, count)
            is_right = f.integer("icmp eq", f.load(entry("%ids", guess), "i64"), own)
            place = f.get(f"select i1 {is_right}, i64 {guess}, i64 {count}")
            is_new = f.integer("icmp eq", place, count)
            f.store(f.get(f"trunc i64 {place} to i32"), entry("%places", own, "i32"), "i32")
            f.store(f.integer("add", count, f.get(f"zext i1 {is_new} to i64")), "%count", "i64")
            f.loop(0, shape[1], f.target.lanes, partial(add, row, Index(place), is_new))

    def add(row: Index, place: Index, is_new: str, column: Index) -> None:
        address, vector = f.address("%merged", (place, stride), (column, 1)), f.target.vector()
        so_far = f.get(f"select i1 {is_new}, {vector} zeroinitializer, {vector} {f.load(address)}")
        value = f.load(f.address("%values", (row, stride), (column, 1)))
        f.store(VectorMath(f).add(so_far, value), address)

    f.loop(0, shape[0], 1, merge)
    return f


def squaring(module: Module, columns: int, parts: Parts) -> Function:
    """Add to `%total` the squares in rows `%from` to `%to` of `%array`."""
    f = Function(module, "ptr %array", "ptr %total", *RANGE)
    math, lanes, stride = VectorMath(f), f.target.lanes, row_stride(columns, f.target)
    span = _CHAINS * lanes
    whole = columns - columns % span

    def add_span(row: Index, width: int, first: Index, *totals: str) -> list[str]:
        added = list(totals)
        for chain, start in enumerate(range(0, width, lanes)):
            address = f.address("%array", (row, stride), (first.plus(start), 1))
            value = math.multiply(parts.total(f, address, f.load), 1 / NORM_UNIT)
            if start + lanes > width:  # padding may hold anything
                kept = [lane if start + lane < width else lanes for lane in range(lanes)]
                value = f.shuffle(value, "zeroinitializer", kept)
            added[chain] = math.multiply_add(value, value, added[chain])
        return added

    def add_row(row: Index, *totals: str) -> Sequence[str]:
        so_far = f.loop(0, whole, span, partial(add_span, row, span), totals)
        return add_span(row, columns - whole, ZERO.plus(whole), *so_far)

    totals = f.loop("%from", "%to", 1, add_row, ["zeroinitializer"] * _CHAINS)
    total = across_lanes(f, reduce(math.add, totals), math.add)
    f.store(math.add(f.load("%total"), total), "%total")
    return f


def _read_by(
    body: KernelBody,
    parts_of: Callable[[Node], Parts],
    place: Callable[[Node, Index, Index], tuple[Index, Index]],
) -> None:
    def read(node: Node, row: Index, column: Index) -> str:
        load = body.f.broadcast if node.shape == SCALAR else body.f.load
        return parts_of(node).total(body.f, body.address(node, *place(node, row, column)), load)

    body.read = read
    body.hoist_scalars()


def _update(body: KernelBody, row: Index, column: Index, address: Callable[[Node], str]) -> None:
    values = [body.value(node, row, column) for node in body.kernel.stores]
    for node, value in zip(body.kernel.stores, values):
        body.f.store(value, address(node))
