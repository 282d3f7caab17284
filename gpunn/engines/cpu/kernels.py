"""Each kind of fused kernel, as loops over vectors."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial, reduce

from gpunn.engines.cpu.builder import ZERO, Function, Index
from gpunn.engines.cpu.moves import write_move
from gpunn.engines.cpu.products import write_product
from gpunn.engines.cpu.sparse import write_sparse_product
from gpunn.engines.cpu.values import INTERLEAVED, KernelBody
from gpunn.engines.integers import round_down
from gpunn.engines.trace.ir import MOVES, Node

_SHORT_ROW = 4  # a row of up to this many vectors is unrolled, so that its passes share values
_CHAINS = 8  # independent sums in flight, enough to hide an addition's latency


def write_kernel(body: KernelBody) -> None:
    head = body.kernel.head
    body.hoist_scalars()
    if head is None:
        _write_row_pass(body)
    elif head.op in MOVES:
        write_move(body, head)
    elif head.args[0].kind == "sparse":
        write_sparse_product(body, head)
    elif head.op == "matmul":
        write_product(body, head)
    else:
        _write_column_sum(body, head)


def _write_row_pass(body: KernelBody) -> None:
    rows, columns = body.kernel.shape
    vectors = body.f.target.vectors(columns)
    if vectors > _SHORT_ROW:
        body.loop_over_part(rows, 1, partial(_write_long_row, body))
    else:
        together = min(rows, max(1, INTERLEAVED // vectors))
        body.loop_over_part(rows, together, partial(_write_short_rows, body, together))


def _write_short_rows(body: KernelBody, count: int, first: Index) -> None:
    kernel = body.kernel
    rows = [first.plus(i) for i in range(count)]
    columns = [ZERO.plus(j) for j in range(0, kernel.shape[1], body.f.target.lanes)]
    places = list(itertools.product(rows, columns))
    for node in kernel.nodes:
        if node in kernel.reductions:
            for row in rows:
                body.set_value(node, row, ZERO, _reduce_row(body, node, row))
        body.interleave(places, [node])
    wide = [node for node in kernel.stores if node.shape[1] > 1]
    for row, column in places:
        body.store(kernel.stores if column == ZERO else wide, row, column)


def _write_long_row(body: KernelBody, row: Index) -> None:
    kernel = body.kernel
    columns = kernel.shape[1]
    for reduction in kernel.reductions:
        body.set_value(reduction, row, ZERO, _reduce_row(body, reduction, row))
    wide = [node for node in kernel.stores if node.shape[1] == columns]
    if wide:
        body.f.loop(0, columns, body.f.target.lanes, partial(body.store, wide, row))
    body.store([node for node in kernel.stores if node not in wide], row, ZERO)


def _reduce_row(body: KernelBody, reduction: Node, row: Index) -> str:
    """Return a row's sum or maximum, in every lane."""
    f = body.f
    lanes = f.target.lanes
    operand = reduction.args[0]
    is_sum = reduction.op == "row_sum"
    combine = body.math.add if is_sum else body.math.at_least
    neutral = f.constant(-0.0 if is_sum else float("-inf"))
    full_vectors, last_lanes = divmod(operand.shape[1], lanes)

    def fold(column: Index, *totals: str) -> list[str]:
        return [
            combine(body.value(operand, row, column.plus(j * lanes)), total)
            for j, total in enumerate(totals)
        ]

    looped = round_down(full_vectors, _SHORT_ROW) if full_vectors > _SHORT_ROW else 0
    partials: list[str] = []
    if looped:
        partials += f.loop(0, looped * lanes, _SHORT_ROW * lanes, fold, [neutral] * _SHORT_ROW)
    for j in range(looped, full_vectors):
        partials.append(body.value(operand, row, ZERO.plus(j * lanes)))
    if last_lanes:  # the padding must not count, so its lanes are replaced
        last = body.value(operand, row, ZERO.plus(full_vectors * lanes))
        picks = [lane if lane < last_lanes else lanes + lane for lane in range(lanes)]
        partials.append(f.shuffle(last, neutral, picks))
    return across_lanes(f, reduce(combine, partials), combine)


def across_lanes(f: Function, total: str, combine: Callable[[str, str], str]) -> str:
    """Reduce a vector's lanes, leaving the result in all of them."""
    lanes = f.target.lanes
    for bit in f.target.lane_bits:
        total = combine(total, f.shuffle(total, total, [lane ^ bit for lane in range(lanes)]))
    return total


def _write_column_sum(body: KernelBody, head: Node) -> None:
    """Sum the columns in strips of _CHAINS vectors, and then in one narrower strip."""
    lanes = body.f.target.lanes
    operand = head.args[0]
    vectors = body.f.target.vectors(operand.shape[1])
    in_full_strips = round_down(vectors, _CHAINS)
    if in_full_strips:
        write = partial(_write_strip_sums, body, operand, _CHAINS)
        body.loop_over_part(in_full_strips * lanes, _CHAINS * lanes, write)
    if vectors > in_full_strips:
        with body.part_range(1, 1):
            column = ZERO.plus(in_full_strips * lanes)
            _write_strip_sums(body, operand, vectors - in_full_strips, column)


def _write_strip_sums(body: KernelBody, operand: Node, width: int, column: Index) -> None:
    """A strip of fewer than _CHAINS vectors sums several rows at a time, separately."""
    f = body.f
    lanes = f.target.lanes
    rows = operand.shape[0]

    def add_rows(first: Index, *sums: str) -> list[str]:
        added = []
        for chain, total in enumerate(sums):
            i, j = divmod(chain, width)
            value = f.load(body.address(operand, first.plus(i), column.plus(j * lanes)))
            added.append(body.math.add(total, value))
        return added

    height = _CHAINS // width
    in_full_groups = round_down(rows, height)
    chains = f.loop(0, in_full_groups, height, add_rows, ["zeroinitializer"] * (height * width))
    sums: Sequence[str] = chains[:width]
    for start in range(width, len(chains), width):
        sums = [body.math.add(a, b) for a, b in zip(sums, chains[start:])]
    sums = f.loop(in_full_groups, rows, 1, add_rows, sums)
    for j, total in enumerate(sums):
        body.store_result(ZERO, column.plus(j * lanes), total)
