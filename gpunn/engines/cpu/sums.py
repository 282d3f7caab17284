"""Work on a step's sums, once every shard has its own: merging by id, the norm, and updating."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple, TypeAlias

from gpunn.engines.cpu.builder import ZERO, Function, Index, Module
from gpunn.engines.cpu.kernels import across_lanes
from gpunn.engines.cpu.layout import cache_line_elements, row_stride
from gpunn.engines.cpu.runtime import prefetch
from gpunn.engines.cpu.values import KernelBody
from gpunn.engines.cpu.vector_math import VectorMath
from gpunn.engines.integers import round_down
from gpunn.engines.trace.ir import SCALAR, Node, Shape
from gpunn.interface import NORM_UNIT

_RANGE = "i64 %from", "i64 %to"
_CHAINS = 4  # independent sums in flight
_ROWS_AHEAD = 6  # a table's rows are far apart, so each is prefetched this many rows early
_PREFETCHED_COLUMNS = 256  # the processor fetches the rest of a longer row by itself


class Addends(NamedTuple):
    """An array that is stored as `number` arrays to add up, which lie `spacing` elements apart."""

    number: int = 1
    spacing: int = 0

    def total(self, f: Function, address: str, load: Callable[[str], str]) -> str:
        total = load(address)
        for n in range(1, self.number):
            total = VectorMath(f).add(total, load(f.element_address(address, n * self.spacing)))
        return total


AddendsOf: TypeAlias = Callable[[str], Addends]  # by an input's name


def write_update(body: KernelBody, addends_of: AddendsOf) -> None:
    """Write elementwise work from element `%from` to `%to`, taking each array as one long row."""

    # Values are looked up by a row and a column, and either is dropped for an axis of length 1.
    # So the element's number is passed as both, and is read from whichever is left.
    def source(node: Node, row: Index, column: Index) -> str:
        return body.address(node, ZERO, column if row == ZERO else row)

    def update(element: Index) -> None:
        _store_all(body, element, element, lambda node: body.address(node, ZERO, element))

    _read_from(body, source, addends_of)
    body.f.parameters += _RANGE
    body.f.loop("%from", "%to", body.f.target.lanes, update)


def write_table_update(body: KernelBody, addends_of: AddendsOf, merged: Node) -> None:
    """Write elementwise work on the rows of a table that entries `%from` to `%to` of `%ids` name.

    The `merged` gradient has a row for each entry. The other arrays have a row for each id.
    """
    f = body.f
    width = body.kernel.shape[1]
    tables = [node for node in body.kernel.loads if node.shape != SCALAR and node is not merged]
    id_of: dict[Index, Index] = {ZERO: ZERO}  # by entry; scalars are read at row ZERO

    def load_id(entry: Index) -> Index:
        return Index(f.load_element("%ids", entry, "i64"))

    def source(node: Node, entry: Index, column: Index) -> str:
        return body.address(node, entry if node is merged else id_of[entry], column)

    def update(entry: Index, column: Index) -> None:
        _store_all(body, entry, column, lambda node: body.address(node, id_of[entry], column))

    def update_row(entry: Index) -> None:
        upcoming = load_id(Index(f.integer("smin", entry.plus(_ROWS_AHEAD), last_entry)))
        for node in tables:
            for column in range(0, min(width, _PREFETCHED_COLUMNS), cache_line_elements(f.target)):
                prefetch(f, body.address(node, upcoming, ZERO.plus(column)))
        id_of[entry] = load_id(entry)
        f.loop(0, width, f.target.lanes, partial(update, entry))

    _read_from(body, source, addends_of)
    f.parameters += [*_RANGE, "ptr %ids"]
    last_entry = f.integer("sub", "%to", 1)
    f.loop("%from", "%to", 1, update_row)


def merge_function(module: Module, shape: Shape, table_rows: int) -> Function:
    """Write a function that adds each of a shard's rows to the row of `%merged` with the same id.

    A new id starts a new row. `%ids` lists the ids of the `%count` merged rows, and `%places` maps
    each id to its row. That map is never cleared, so an entry counts only if `%ids` agrees with it.
    """
    pointers = "values", "own_ids", "merged", "ids", "count", "places"
    f = Function(module, *(f"ptr %{name}" for name in pointers))
    real = f.target.real
    rows, columns = shape
    stride = row_stride(columns, f.target)

    def find_or_add(table_row: str) -> tuple[Index, str]:
        """Return this id's row of `%merged`, and whether that row is new."""
        count = f.load("%count", "i64")
        place_address = f.element_address("%places", Index(table_row), "i32")
        noted = f.assign(f"zext i32 {f.load(place_address, 'i32')} to i64")
        # The id is appended in any case, to avoid a branch. It stays only if the count grows.
        f.store(table_row, f.element_address("%ids", Index(count), "i64"), "i64")
        guess = f.integer("smin", noted, count)
        is_right = f.integer("icmp eq", f.load_element("%ids", Index(guess), "i64"), table_row)
        place = f.select(is_right, "i64", guess, count)
        is_new = f.integer("icmp eq", place, count)
        f.store(f.assign(f"trunc i64 {place} to i32"), place_address, "i32")
        f.store(f.integer("add", count, f.assign(f"zext i1 {is_new} to i64")), "%count", "i64")
        return Index(place), is_new

    def add(row: Index, place: Index, is_new: str, column: Index) -> None:
        address = f.address("%merged", (place, stride), (column, 1))
        so_far = f.select(is_new, f.target.vector(), "zeroinitializer", f.load(address))
        value = f.load(f.address("%values", (row, stride), (column, 1)))
        f.store(VectorMath(f).add(so_far, value), address)

    def merge(row: Index) -> None:
        row_id = f.load(f.address("%own_ids", (row, row_stride(1, f.target))), real)
        is_present = f.assign(f"fcmp oge {real} {row_id}, 0.0")
        with f.when(is_present):
            number = f.assign(f"fptosi {real} {row_id} to i64")
            place, is_new = find_or_add(f.integer("smin", number, table_rows - 1))
            f.loop(0, columns, f.target.lanes, partial(add, row, place, is_new))

    f.loop(0, rows, 1, merge)
    return f


def squares_function(module: Module, columns: int, addends: Addends) -> Function:
    """Write a function that adds to `%total` the squares in rows `%from` to `%to` of `%array`."""
    f = Function(module, "ptr %array", "ptr %total", *_RANGE)
    math = VectorMath(f)
    lanes = f.target.lanes
    stride = row_stride(columns, f.target)
    strip = _CHAINS * lanes
    in_full_strips = round_down(columns, strip)

    def add_strip(row: Index, width: int, first: Index, *totals: str) -> list[str]:
        added = list(totals)
        for chain, start in enumerate(range(0, width, lanes)):
            address = f.address("%array", (row, stride), (first.plus(start), 1))
            value = math.multiply(addends.total(f, address, f.load), 1 / NORM_UNIT)
            if start + lanes > width:  # padding may hold anything
                kept = [lane if start + lane < width else lanes for lane in range(lanes)]
                value = f.shuffle(value, "zeroinitializer", kept)
            added[chain] = math.multiply_add(value, value, added[chain])
        return added

    def add_row(row: Index, *totals: str) -> Sequence[str]:
        so_far = f.loop(0, in_full_strips, strip, partial(add_strip, row, strip), totals)
        return add_strip(row, columns - in_full_strips, ZERO.plus(in_full_strips), *so_far)

    totals = f.loop("%from", "%to", 1, add_row, ["zeroinitializer"] * _CHAINS)
    total = across_lanes(f, reduce(math.add, totals), math.add)
    f.store(math.add(f.load("%total"), total), "%total")
    return f


def _read_from(
    body: KernelBody, source: Callable[[Node, Index, Index], str], addends_of: AddendsOf
) -> None:
    """Make the kernel read each input as the sum of its addends, at the address from `source`."""

    def read(node: Node, row: Index, column: Index) -> str:
        load = body.f.broadcast if node.shape == SCALAR else body.f.load
        return addends_of(node.detail).total(body.f, source(node, row, column), load)

    body.read = read
    body.hoist_scalars()


def _store_all(body: KernelBody, row: Index, column: Index, address: Callable[[Node], str]) -> None:
    """Compute every output before storing any, since the outputs overwrite the inputs."""
    values = [body.value(node, row, column) for node in body.kernel.stores]
    for node, value in zip(body.kernel.stores, values):
        body.f.store(value, address(node))
