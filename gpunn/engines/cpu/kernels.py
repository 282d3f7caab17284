"""Each kind of fused kernel, as loops over vectors."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial, reduce

from gpunn.engines.cpu.builder import ZERO, Function, Index
from gpunn.engines.cpu.moves import write_move
from gpunn.engines.cpu.products import write_product
from gpunn.engines.cpu.sparse import write_sparse_product
from gpunn.engines.cpu.values import INTERLEAVED, KernelBody
from gpunn.engines.trace.ir import MOVES, Node

_SHORT_ROW = 4  # vectors; such a row is unrolled, so that its passes share their values
_CHAINS = 8  # independent sums in flight, enough to hide an addition's latency


def write_kernel(body: KernelBody) -> None:
    head = body.kernel.head
    body.hoist_scalars()
    rows, columns = body.kernel.shape
    if head is None and (vectors := body.f.target.vectors(columns)) <= _SHORT_ROW:
        together = min(rows, max(1, INTERLEAVED // vectors))
        body.share_out(rows, together, partial(_write_short_rows, body, together))
    elif head is None:
        body.share_out(rows, 1, partial(_write_row, body))
    elif head.op in MOVES:
        write_move(body, head)
    elif head.args[0].kind == "sparse":
        write_sparse_product(body, head)
    elif head.op == "matmul":
        write_product(body, head)
    else:
        _write_column_sum(body, head)


def _write_short_rows(body: KernelBody, count: int, first: Index) -> None:
    kernel, rows = body.kernel, [first.plus(i) for i in range(count)]
    columns = [Index("0", j) for j in range(0, kernel.shape[1], body.f.target.lanes)]
    places = list(itertools.product(rows, columns))
    for node in kernel.nodes:
        for row in rows if node in kernel.reductions else ():
            body.give(node, row, ZERO, _reduce_row(body, node, row))
        body.interleave(places, [node])
    for row, column in places:
        body.store([n for n in kernel.stores if n.shape[1] > 1 or column == ZERO], row, column)


def _write_row(body: KernelBody, row: Index) -> None:
    kernel, f = body.kernel, body.f
    columns = kernel.shape[1]
    for reduction in kernel.reductions:
        body.give(reduction, row, ZERO, _reduce_row(body, reduction, row))
    wide = [node for node in kernel.stores if node.shape[1] == columns]
    if wide:
        f.loop(0, columns, f.target.lanes, partial(body.store, wide, row))
    body.store([node for node in kernel.stores if node not in wide], row, ZERO)


def _reduce_row(body: KernelBody, reduction: Node, row: Index) -> str:
    """The reduction's value, in every lane."""
    f, lanes, operand = body.f, body.f.target.lanes, reduction.args[0]
    is_sum = reduction.op == "row_sum"
    combine = body.math.add if is_sum else body.math.at_least
    neutral = f.constant(-0.0 if is_sum else float("-inf"))
    whole, rest = divmod(operand.shape[1], lanes)

    def fold(column: Index, *totals: str) -> list[str]:
        return [
            combine(body.value(operand, row, column.plus(j * lanes)), total)
            for j, total in enumerate(totals)
        ]

    looped = whole - whole % _SHORT_ROW if whole > _SHORT_ROW else 0
    parts: list[str] = []
    if looped:
        parts += f.loop(0, looped * lanes, _SHORT_ROW * lanes, fold, [neutral] * _SHORT_ROW)
    parts += [body.value(operand, row, Index("0", j * lanes)) for j in range(looped, whole)]
    if rest:
        last = body.value(operand, row, Index("0", whole * lanes))
        parts.append(f.shuffle(last, neutral, [i if i < rest else i + lanes for i in range(lanes)]))
    return across_lanes(f, reduce(combine, parts), combine)


def across_lanes(f: Function, total: str, combine: Callable[[str, str], str]) -> str:
    """Reduce a vector's lanes, leaving the result in all of them."""
    lanes = f.target.lanes
    for bit in (1 << power for power in range(lanes.bit_length() - 1)):
        total = combine(total, f.shuffle(total, total, [lane ^ bit for lane in range(lanes)]))
    return total


def _write_column_sum(body: KernelBody, head: Node) -> None:
    f, lanes, operand = body.f, body.f.target.lanes, head.args[0]
    rows, vectors = operand.shape[0], f.target.vectors(operand.shape[1])

    def strip(width: int, column: Index) -> None:
        def add_rows(row: Index, *sums: str) -> list[str]:
            places = (
                (row.plus(n // width), column.plus(n % width * lanes)) for n in range(_CHAINS)
            )
            return [
                body.math.add(total, f.load(body.address(operand, *place)))
                for total, place in zip(sums, places)
            ]

        height = _CHAINS // width
        even = rows - rows % height
        chains = f.loop(0, even, height, add_rows, ["zeroinitializer"] * (height * width))
        sums: Sequence[str] = chains[:width]
        for first in range(width, len(chains), width):
            sums = [body.math.add(a, b) for a, b in zip(sums, chains[first:])]
        for j, total in enumerate(f.loop(even, rows, 1, add_rows, sums)):
            body.give(head, ZERO, column.plus(j * lanes), total)
            body.store(body.kernel.stores, ZERO, column.plus(j * lanes))

    edge = vectors - vectors % _CHAINS
    if edge:
        body.share_out(edge * lanes, _CHAINS * lanes, partial(strip, _CHAINS))
    if vectors > edge:
        with body.own_share(1, 1):
            strip(vectors - edge, Index("0", edge * lanes))
