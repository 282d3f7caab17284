"""Kernels that move values: shifting columns, taking rows by id, and summing rows by id."""

import itertools
from functools import partial

from gpunn.engines.cpu.builder import ZERO, Index
from gpunn.engines.cpu.values import KernelBody
from gpunn.engines.trace.ir import Node


def write_move(body: KernelBody, head: Node) -> None:
    {"shift": _write_shift, "take": _write_take, "sum_by_id": _write_sum_by_id}[head.op](body, head)


def _write_shift(body: KernelBody, head: Node) -> None:
    f, lanes, source, width = body.f, body.f.target.lanes, head.args[0], head.shape[1]

    def picks(column: int) -> tuple[int, ...]:
        """For each lane of this vector of the result, a loaded lane, or `lanes` for a zero."""
        first = column + head.detail
        wanted = [first] * lanes if width == 1 else range(first, first + lanes)
        return tuple(c - max(first, 0) if 0 <= c < source.shape[1] else lanes for c in wanted)

    def move(row: Index, chosen: tuple[int, ...], start: int, offset: Index) -> None:
        value = "zeroinitializer"
        if min(chosen) < lanes:  # nothing is loaded from before the row, or from beyond its end
            loaded = f.load(body.address(source, row, offset.plus(max(start + head.detail, 0))))
            value = f.shuffle(loaded, value, chosen)
        _finish(body, head, row, offset.plus(start), value)

    def move_row(row: Index) -> None:
        for chosen, run in itertools.groupby(range(0, width, lanes), picks):
            starts = list(run)
            f.loop(0, len(starts) * lanes, lanes, partial(move, row, chosen, starts[0]))

    body.share_out(head.shape[0], 1, move_row)


def _write_take(body: KernelBody, head: Node) -> None:
    table, ids = head.args

    def take_row(row: Index) -> None:
        def copy(column: Index) -> None:
            _finish(body, head, row, column, body.load(table, picked, column))

        picked = _id_of(body, ids, row, table.shape[0])
        body.f.loop(0, head.shape[1], body.f.target.lanes, copy)

    body.share_out(head.shape[0], 1, take_row)


def _write_sum_by_id(body: KernelBody, head: Node) -> None:
    """Each of a crew reads every id, and keeps to its own rows of the result."""
    f, (values, ids), result = body.f, head.args, body.kernel.stores[0]

    def each_vector(write: partial[None]) -> None:
        f.loop(0, head.shape[1], f.target.lanes, write)

    def clear(row: Index, column: Index) -> None:
        f.store("zeroinitializer", body.address(result, row, column))

    def add(row: Index, picked: Index, column: Index) -> None:
        address = body.address(result, picked, column)
        f.store(body.math.add(f.load(address), body.load(values, row, column)), address)

    def add_row(row: Index) -> None:
        picked = _id_of(body, ids, row, head.shape[0])
        place, size = f.integer("sub", picked, first), f.integer("sub", last, first)
        with f.when(f.integer("icmp ult", place, size)):
            each_vector(partial(add, row, picked))

    def finish(row: Index, column: Index) -> None:
        _finish(body, head, row, column, body.load(result, row, column))

    with body.own_share(head.shape[0], 1) as (first, last):
        f.loop(first, last, 1, lambda row: each_vector(partial(clear, row)))
        f.loop(0, values.shape[0], 1, add_row)
        if not body.kernel.is_bare:
            f.loop(first, last, 1, lambda row: each_vector(partial(finish, row)))


def _id_of(body: KernelBody, ids: Node, row: Index, count: int) -> Index:
    """It is kept within the table, since a row of padding may hold anything."""
    f, real = body.f, body.f.target.real
    value = f.load(body.address(ids, row, ZERO), real)
    whole = f.intrinsic(f"fptosi.sat.i64.f{8 * f.target.itemsize}", "i64", (real, value))
    return Index(f.integer("smin", f.integer("smax", whole, 0), count - 1))


def _finish(body: KernelBody, head: Node, row: Index, column: Index, value: str) -> None:
    body.give(head, row, column, value)
    body.store(body.kernel.stores, row, column)
