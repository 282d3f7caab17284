"""Copying a batch's rows out of the block, in the order that the loop chose."""

from typing import NamedTuple

from gpunn.engines.cpu.builder import ZERO, Function, Index
from gpunn.engines.cpu.caller import KernelCaller
from gpunn.engines.cpu.layout import CACHE_LINE
from gpunn.engines.cpu.runtime import copy_row, prefetch
from gpunn.engines.cpu.sparse import write_record
from gpunn.engines.trace.capture import StepTrace

_PREFETCH_BYTES = 2048  # how far ahead of the row being copied


class Call(NamedTuple):
    """What one native call works on: addresses, as int64s in memory."""

    x: int
    columns: int  # these two are for a sparse x, as in CSR
    starts: int
    y: int
    weight: int
    order: int
    order_stride: int  # in elements; 0 repeats one batch
    rates: int
    keys: int
    log: int


def call_field(f: Function, name: str, kind: str = "ptr") -> str:
    index = Index("0", Call._fields.index(name))
    return f.load(f.address(f.pure("inttoptr i64 %call to ptr"), (index, 1), element="i64"), kind)


def write_gather(
    f: Function,
    caller: KernelCaller,
    trace: StepTrace,
    batch: int,
    part: str,
    *,
    transposed: bool,
) -> None:
    """Copy in one part of the batch. An absent row is the batch's first, with no weight."""
    real, shapes, (rows, inputs) = f.target.real, trace.rows, trace.rows["x"]
    sources = {name: call_field(f, name) for name in ("x", "columns", "starts", "y", "weight")}
    start = f.integer("mul", "%step", call_field(f, "order_stride", "i64"))
    order = f.address(call_field(f, "order"), (Index(start), 1), element="i32")
    rows_ahead = -(-_PREFETCH_BYTES // max(CACHE_LINE, inputs * f.target.itemsize))

    def entry(position: str) -> str:
        clamped = Index(f.integer("smin", position, batch - 1))
        number = f.load(f.address(order, (clamped, 1), element="i32"), "i32")
        return f.get(f"sext i32 {number} to i64")

    def put(name: str, row: Index, value: str, kind: str, column: Index = ZERO) -> None:
        if transposed:
            f.store(value, f.address(caller.pointer(f, name, column), (row, 1), element=kind), kind)
        else:
            f.store(value, caller.pointer(f, name, row), kind)

    def gather_row(row: Index) -> None:
        position = f.integer("add", f.integer("mul", part, rows), row)
        number = entry(position)
        listed = f.integer("icmp slt", position, batch), f.integer("icmp sge", number, 0)
        present = f.get(f"and i1 {listed[0]}, {listed[1]}")
        picked = Index(f.get(f"select i1 {present}, i64 {number}, i64 {stand_in}"))
        upcoming = Index(f.integer("smax", entry(f.integer("add", position, rows_ahead)), 0))
        if trace.is_sparse:
            write_record(f, caller.pointer(f, "x", row), picked, list(sources.values())[:3])
        for name in ["y"] if trace.is_sparse else ["x", "y"]:
            columns = shapes[name][1]
            source, ahead = (f.address(sources[name], (i, columns)) for i in (picked, upcoming))
            if not transposed:
                copy_row(f, source, caller.pointer(f, name, row), columns, ahead)
                continue
            prefetch(f, ahead)
            for column in map(ZERO.plus, range(columns)):
                put(name, row, f.load(f.address(source, (column, 1)), real), real, column)
        prefetch(f, f.address(sources["weight"], (upcoming, 1)))
        weight = f.load(f.address(sources["weight"], (picked, 1)), real)
        put("weight", row, f.get(f"select i1 {present}, {real} {weight}, {real} 0.0"), real)
        put("position", row, f.get(f"trunc i64 {position} to i32"), "i32")

    stand_in = f.integer("smax", entry("0"), 0)
    with f.share(rows, 1, "%task", caller.crew) as own:
        f.loop(*own, 1, gather_row)
