"""Kernels that move values: shifting columns, taking rows by id, and summing rows by id."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial

from gpunn.engines.cpu.builder import ZERO, Index
from gpunn.engines.cpu.values import KernelBody
from gpunn.engines.trace.ir import Node


def write_move(body: KernelBody, head: Node) -> None:
    writers = {"shift": _write_shift, "take": _write_take, "sum_by_id": _write_sum_by_id}
    writers[head.op](body, head)


@contextlib.contextmanager
def scattering(body: KernelBody) -> Iterator[Callable[[Index], AbstractContextManager[None]]]:
    """Enclose code that adds into scattered rows of the kernel's first store.

    Those rows are cleared before it, and get their epilogue after it. Every thread reads all of
    the input, but may write only its own part of the rows. So this yields a guard, whose code
    runs only if a given row is in that part.
    """
    f = body.f
    result = body.kernel.stores[0]
    rows, columns = body.kernel.shape

    def each_vector(write: Callable[[Index, Index], None], row: Index) -> None:
        f.loop(0, columns, f.target.lanes, partial(write, row))

    def clear(row: Index, column: Index) -> None:
        f.store("zeroinitializer", body.address(result, row, column))

    def apply_epilogue(row: Index, column: Index) -> None:
        body.store_result(row, column, body.load(result, row, column))

    def when_in_part(row: Index) -> AbstractContextManager[None]:
        offset = f.integer("sub", row, first)
        size = f.integer("sub", last, first)
        return f.when(f.integer("icmp ult", offset, size))

    with body.part_range(rows, 1) as (first, last):
        f.loop(first, last, 1, partial(each_vector, clear))
        yield when_in_part
        if body.kernel.has_epilogue:
            f.loop(first, last, 1, partial(each_vector, apply_epilogue))


def _write_shift(body: KernelBody, head: Node) -> None:
    f = body.f
    lanes = f.target.lanes
    source = head.args[0]
    shift = head.detail
    rows, width = head.shape
    zero_lane = lanes  # in a shuffle, this is the first lane of the second vector

    def picks_at(column: int) -> tuple[int, ...]:
        """Return the shuffle that turns a loaded vector into the result's vector at `column`."""
        first = column + shift
        loaded_from = max(first, 0)
        # An array of one column holds its value in every lane.
        wanted = [first] * lanes if width == 1 else range(first, first + lanes)
        return tuple(j - loaded_from if 0 <= j < source.shape[1] else zero_lane for j in wanted)

    def move(row: Index, picks: tuple[int, ...], start: int, offset: Index) -> None:
        value = "zeroinitializer"
        if min(picks) < zero_lane:  # nothing is loaded from before the row, or from beyond its end
            loaded = f.load(body.address(source, row, offset.plus(max(start + shift, 0))))
            value = f.shuffle(loaded, "zeroinitializer", picks)
        body.store_result(row, offset.plus(start), value)

    def move_row(row: Index) -> None:
        # Neighbouring vectors that need the same shuffle share a loop.
        for picks, run in itertools.groupby(range(0, width, lanes), picks_at):
            starts = list(run)
            f.loop(0, len(starts) * lanes, lanes, partial(move, row, picks, starts[0]))

    body.loop_over_part(rows, 1, move_row)


def _write_take(body: KernelBody, head: Node) -> None:
    table, ids = head.args

    def copy(row: Index, table_row: Index, column: Index) -> None:
        body.store_result(row, column, body.load(table, table_row, column))

    def take_row(row: Index) -> None:
        table_row = _load_id(body, ids, row, table.shape[0])
        body.f.loop(0, head.shape[1], body.f.target.lanes, partial(copy, row, table_row))

    body.loop_over_part(head.shape[0], 1, take_row)


def _write_sum_by_id(body: KernelBody, head: Node) -> None:
    f = body.f
    values, ids = head.args

    def add(row: Index, result_row: Index, column: Index) -> None:
        address = body.address(body.kernel.stores[0], result_row, column)
        f.store(body.math.add(f.load(address), body.load(values, row, column)), address)

    def add_row(row: Index) -> None:
        result_row = _load_id(body, ids, row, head.shape[0])
        with when_in_part(result_row):
            f.loop(0, head.shape[1], f.target.lanes, partial(add, row, result_row))

    with scattering(body) as when_in_part:
        f.loop(0, values.shape[0], 1, add_row)


def _load_id(body: KernelBody, ids: Node, row: Index, count: int) -> Index:
    """Load a row's id and clamp it to range(count), since a row of padding may hold anything."""
    f = body.f
    real = f.target.real
    value = f.load(body.address(ids, row, ZERO), real)
    number = f.intrinsic(f"fptosi.sat.i64.f{8 * f.target.itemsize}", "i64", (real, value))
    return Index(f.integer("smin", f.integer("smax", number, 0), count - 1))
