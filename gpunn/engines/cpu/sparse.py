"""Products whose left operand is a batch of sparse rows.

The batch is not copied. In its place, each row has a record of where its cells lie in the block.
"""

from collections.abc import Callable, Sequence
from functools import partial

from gpunn.engines.cpu.builder import ZERO, Function, Index
from gpunn.engines.cpu.layout import row_stride
from gpunn.engines.cpu.values import KernelBody
from gpunn.engines.trace.ir import Node

RECORD_SIZE = 8  # elements; room for the four words below
_COLUMNS, _VALUES, _COUNT, _A_ZERO = range(4)


def write_record(f: Function, record: str, row: Index, csr: Sequence[str]) -> None:
    """Loops run at least once, so an empty row gets one cell: a 0 in column 0."""
    values, columns, starts = csr
    start, stop = (
        f.load(f.address(starts, (row.plus(i), 1), element="i64"), "i64") for i in (0, 1)
    )
    is_empty, first = f.integer("icmp eq", start, stop), (Index(start), 1)
    places = {_COLUMNS: f.address(columns, first, element="i32"), _VALUES: f.address(values, first)}
    for word, place in places.items():
        chosen = f.get(f"select i1 {is_empty}, ptr {_word(f, record, _A_ZERO)}, ptr {place}")
        f.store(chosen, _word(f, record, word), "ptr")
    f.store("0", _word(f, record, _A_ZERO), "i64")
    count = f.integer("smax", f.integer("sub", stop, start), 1)
    f.store(count, _word(f, record, _COUNT), "i64")


def write_sparse_product(body: KernelBody, product: Node) -> None:
    (_scatter if product.detail[0] else _gather)(body, product)


def _gather(body: KernelBody, product: Node) -> None:
    """Each cell adds a row of the right operand to its own row's sums."""
    f, right = body.f, product.args[1]

    def strip(row: Index, columns: list[Index]) -> None:
        def add(k: Index, value: str, *sums: str) -> list[str]:
            rights = (f.load(body.address(right, k, column)) for column in columns)
            return [body.math.multiply_add(value, b, total) for b, total in zip(rights, sums)]

        sums = _each_cell(body, product, row, add, ["zeroinitializer"] * len(columns))
        for column, total in zip(columns, sums):
            body.give(product, row, column, total)
            body.store(body.kernel.stores, row, column)

    body.share_out(product.shape[0], 1, lambda row: _each_strip(body, partial(strip, row)))


def _scatter(body: KernelBody, product: Node) -> None:
    """Transposed: each cell adds its own row of the right operand to its column's sums.

    Each of a crew reads every cell, and keeps to its own rows of the result.
    """
    f, right, result = body.f, product.args[1], body.kernel.stores[0]

    def each_vector(write: Callable[[Index, Index], None], row: Index) -> None:
        f.loop(0, product.shape[1], f.target.lanes, partial(write, row))

    def clear(row: Index, column: Index) -> None:
        f.store("zeroinitializer", body.address(result, row, column))

    def strip(row: Index, columns: list[Index]) -> None:
        rights = [f.load(body.address(right, row, column)) for column in columns]

        def add(k: Index, value: str) -> None:
            place, size = f.integer("sub", k, first), f.integer("sub", last, first)
            with f.when(f.integer("icmp ult", place, size)):
                for column, b in zip(columns, rights):
                    address = body.address(result, k, column)
                    f.store(body.math.multiply_add(value, b, f.load(address)), address)

        _each_cell(body, product, row, add)

    def finish(row: Index, column: Index) -> None:
        body.give(product, row, column, body.load(result, row, column))
        body.store(body.kernel.stores, row, column)

    with body.own_share(product.shape[0], 1) as (first, last):
        f.loop(first, last, 1, partial(each_vector, clear))
        f.loop(0, right.shape[0], 1, lambda row: _each_strip(body, partial(strip, row)))
        if not body.kernel.is_bare:
            f.loop(first, last, 1, partial(each_vector, finish))


def _each_strip(body: KernelBody, write: Callable[[list[Index]], None]) -> None:
    """As many of the product's vectors at a time as the registers hold."""
    target = body.f.target
    vectors, most = target.vectors(body.kernel.shape[1]), target.processor.registers // 2
    edge = vectors - vectors % most

    def strip(width: int, first: Index) -> None:
        write([first.plus(j * target.lanes) for j in range(width)])

    body.f.loop(0, edge * target.lanes, most * target.lanes, partial(strip, most))
    if vectors > edge:
        strip(vectors - edge, ZERO.plus(edge * target.lanes))


def _each_cell(
    body: KernelBody,
    product: Node,
    row: Index,
    write: Callable[..., Sequence[str] | None],
    carried: Sequence[str] = (),
) -> Sequence[str]:
    """`write` gets a cell's column, its value in every lane, and what is carried."""
    f = body.f
    record = f.address(body.pointers[product.args[0]], (row, row_stride(RECORD_SIZE, f.target)))
    columns, values = (f.load(_word(f, record, word), "ptr") for word in (_COLUMNS, _VALUES))

    def cell(index: Index, *carried: str) -> Sequence[str] | None:
        column = f.load(f.address(columns, (index, 1), element="i32"), "i32")
        value = f.broadcast(f.address(values, (index, 1)))
        return write(Index(f.get(f"sext i32 {column} to i64")), value, *carried)

    return f.loop(0, f.load(_word(f, record, _COUNT), "i64"), 1, cell, carried)


def _word(f: Function, record: str, word: int) -> str:
    return f.address(record, (ZERO.plus(word), 1), element="i64")
