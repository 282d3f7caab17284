"""Copying a batch's rows out of the block, in the order that the loop chose."""

from typing import NamedTuple

from gpunn.engines.cpu.builder import ZERO, Function, Index
from gpunn.engines.cpu.caller import KernelCaller
from gpunn.engines.cpu.layout import CACHE_LINE
from gpunn.engines.cpu.runtime import copy_row, prefetch
from gpunn.engines.cpu.sparse import write_record
from gpunn.engines.integers import ceil_div
from gpunn.engines.trace.capture import StepTrace

_PREFETCH_BYTES = 2048  # rows are prefetched this far ahead of the one being copied


class Call(NamedTuple):
    """What one native call works on. These are mostly addresses, and lie in memory as int64s."""

    x: int = 0
    columns: int = 0  # a sparse x is its values, with these two arrays as in CSR
    starts: int = 0
    y: int = 0
    weight: int = 0
    order: int = 0
    order_stride: int = 0  # in elements; 0 repeats one batch
    rates: int = 0
    keys: int = 0
    log: int = 0


def call_field(f: Function, name: str, kind: str = "ptr") -> str:
    """Load a field of the Call that the function's `%call` points to."""
    call = f.pure("inttoptr i64 %call to ptr")
    return f.load(f.element_address(call, Call._fields.index(name), "i64"), kind)


def write_gather(
    f: Function,
    caller: KernelCaller,
    trace: StepTrace,
    batch: int,
    pass_number: str,
    *,
    transposed: bool,
) -> None:
    """Copy in the rows of one pass. An absent row repeats the batch's first, with no weight."""
    real = f.target.real
    rows, inputs = trace.rows["x"]
    sources = {name: call_field(f, name) for name in ("x", "columns", "starts", "y", "weight")}
    order_start = f.integer("mul", "%step", call_field(f, "order_stride", "i64"))
    order = f.element_address(call_field(f, "order"), Index(order_start), "i32")
    rows_ahead = ceil_div(_PREFETCH_BYTES, max(CACHE_LINE, inputs * f.target.itemsize))

    def order_at(position: str) -> str:
        clamped = Index(f.integer("smin", position, batch - 1))
        return f.assign(f"sext i32 {f.load_element(order, clamped, 'i32')} to i64")

    def store_cell(name: str, row: Index, value: str, kind: str, column: Index = ZERO) -> None:
        if transposed:
            address = f.element_address(caller.pointer(f, name, column), row, kind)
        else:
            address = caller.pointer(f, name, row)
        f.store(value, address, kind)

    def copy_dense_row(name: str, row: Index, picked: Index, upcoming: Index) -> None:
        columns = trace.rows[name][1]
        source = f.address(sources[name], (picked, columns))
        ahead = f.address(sources[name], (upcoming, columns))
        if transposed:
            prefetch(f, ahead)
            for column in map(ZERO.plus, range(columns)):
                store_cell(name, row, f.load_element(source, column, real), real, column)
        else:
            copy_row(f, source, caller.pointer(f, name, row), columns, ahead)

    def gather_row(row: Index) -> None:
        position = f.integer("add", f.integer("mul", pass_number, rows), row)
        number = order_at(position)
        is_in_batch = f.integer("icmp slt", position, batch)
        is_listed = f.integer("icmp sge", number, 0)
        is_present = f.assign(f"and i1 {is_in_batch}, {is_listed}")
        picked = Index(f.select(is_present, "i64", number, stand_in))
        upcoming = Index(f.integer("smax", order_at(f.integer("add", position, rows_ahead)), 0))
        if trace.is_sparse:
            record = caller.pointer(f, "x", row)
            write_record(f, record, picked, sources["x"], sources["columns"], sources["starts"])
        else:
            copy_dense_row("x", row, picked, upcoming)
        copy_dense_row("y", row, picked, upcoming)
        prefetch(f, f.element_address(sources["weight"], upcoming))
        weight = f.load_element(sources["weight"], picked, real)
        store_cell("weight", row, f.select(is_present, real, weight, "0.0"), real)
        store_cell("position", row, f.assign(f"trunc i64 {position} to i32"), "i32")

    stand_in = f.integer("smax", order_at("0"), 0)
    with f.share(rows, 1, "%task", caller.parts) as (first, last):
        f.loop(first, last, 1, gather_row)
