"""Products whose left operand is a batch of sparse rows.

The batch is not copied. In its place, each row has a record of where its cells lie in the block.
"""

from collections.abc import Callable, Sequence
from functools import partial

from gpunn.engines.cpu.builder import ZERO, Function, Index
from gpunn.engines.cpu.layout import row_stride
from gpunn.engines.cpu.moves import scattering
from gpunn.engines.cpu.values import KernelBody
from gpunn.engines.integers import round_down
from gpunn.engines.trace.ir import Node, transposes_left

RECORD_SIZE = 8  # elements, which is room for the four 8-byte fields below even in float32
_COLUMNS = 0  # the address of the row's column numbers
_VALUES = 1  # the address of its values
_COUNT = 2  # how many cells it has
_A_ZERO = 3  # a zero, which serves an empty row as its one column number and its one value


def write_record(
    f: Function, record: str, row: Index, values: str, columns: str, starts: str
) -> None:
    """Describe one row of a CSR matrix. An empty row gets one cell, as loops run at least once."""
    start = f.load_element(starts, row, "i64")
    stop = f.load_element(starts, row.plus(1), "i64")
    is_empty = f.integer("icmp eq", start, stop)
    addresses = {
        _COLUMNS: f.element_address(columns, Index(start), "i32"),
        _VALUES: f.element_address(values, Index(start)),
    }
    for field, address in addresses.items():
        chosen = f.select(is_empty, "ptr", _field(f, record, _A_ZERO), address)
        f.store(chosen, _field(f, record, field), "ptr")
    f.store("0", _field(f, record, _A_ZERO), "i64")
    count = f.integer("smax", f.integer("sub", stop, start), 1)
    f.store(count, _field(f, record, _COUNT), "i64")


def write_sparse_product(body: KernelBody, product: Node) -> None:
    if transposes_left(product):
        _write_scatter(body, product)
    else:
        _write_gather(body, product)


def _write_gather(body: KernelBody, product: Node) -> None:
    """Compute x @ a. The cell x[row, k] adds its multiple of a[k] to result[row]."""
    f = body.f
    right = product.args[1]

    def strip(row: Index, columns: list[Index]) -> None:
        def add(k: Index, value: str, *sums: str) -> list[str]:
            return [
                body.math.multiply_add(value, f.load(body.address(right, k, column)), total)
                for column, total in zip(columns, sums)
            ]

        sums = _each_cell(body, product, row, add, ["zeroinitializer"] * len(columns))
        for column, total in zip(columns, sums):
            body.store_result(row, column, total)

    body.loop_over_part(product.shape[0], 1, partial(_each_strip, body, strip))


def _write_scatter(body: KernelBody, product: Node) -> None:
    """Compute x.T @ a. The cell x[row, k] adds its multiple of a[row] to result[k]."""
    f = body.f
    right = product.args[1]

    def strip(row: Index, columns: list[Index]) -> None:
        vectors = [f.load(body.address(right, row, column)) for column in columns]

        def add(k: Index, value: str) -> None:
            with when_in_part(k):
                for column, vector in zip(columns, vectors):
                    address = body.address(body.kernel.stores[0], k, column)
                    f.store(body.math.multiply_add(value, vector, f.load(address)), address)

        _each_cell(body, product, row, add)

    with scattering(body) as when_in_part:
        f.loop(0, right.shape[0], 1, partial(_each_strip, body, strip))


def _each_strip(body: KernelBody, write: Callable[[Index, list[Index]], None], row: Index) -> None:
    """Take a row's columns in strips of as many vectors as half of the registers hold."""
    target = body.f.target
    lanes = target.lanes
    vectors = target.vectors(body.kernel.shape[1])
    full_width = target.processor.registers // 2
    in_full_strips = round_down(vectors, full_width)

    def strip(width: int, first: Index) -> None:
        write(row, [first.plus(j * lanes) for j in range(width)])

    body.f.loop(0, in_full_strips * lanes, full_width * lanes, partial(strip, full_width))
    if vectors > in_full_strips:
        strip(vectors - in_full_strips, ZERO.plus(in_full_strips * lanes))


def _each_cell(
    body: KernelBody,
    product: Node,
    row: Index,
    write: Callable[..., Sequence[str] | None],
    carried: Sequence[str] = (),
) -> Sequence[str]:
    """Loop over a row's cells. `write` gets the column, the value in every lane, and `carried`."""
    f = body.f
    record = f.address(body.pointers[product.args[0]], (row, row_stride(RECORD_SIZE, f.target)))
    columns = f.load(_field(f, record, _COLUMNS), "ptr")
    values = f.load(_field(f, record, _VALUES), "ptr")

    def cell(index: Index, *carried: str) -> Sequence[str] | None:
        column = f.load_element(columns, index, "i32")
        value = f.broadcast(f.element_address(values, index))
        return write(Index(f.assign(f"sext i32 {column} to i64")), value, *carried)

    return f.loop(0, f.load(_field(f, record, _COUNT), "i64"), 1, cell, carried)


def _field(f: Function, record: str, field: int) -> str:
    return f.element_address(record, field, "i64")
