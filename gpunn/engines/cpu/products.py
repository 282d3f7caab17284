"""Matrix products, a tile of registers at a time, with the kernel's tail applied to each tile.

The right operand is taken in blocks that stay in the second-level cache, and each block meets
every row of the left. A block is some panels, each one tile wide. A sum goes on from block to block
where it left off, so neither the blocks nor the crew change its bits.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from gpunn.engines.cpu.builder import ZERO, Index, Range, Target
from gpunn.engines.cpu.layout import SPARE_ROWS, row_stride
from gpunn.engines.cpu.runtime import prefetch
from gpunn.engines.cpu.values import INTERLEAVED, KernelBody
from gpunn.engines.trace.ir import COSTLY, Node, product_sizes

_WIDEST_TILE = 4  # vectors
_UNROLL = 4
_NEAR_BYTES = 32 * 1024  # a matrix this small stays in the first-level cache as it lies
_BLOCK_DEPTH = 256  # at most; no less than a pass's rows, whose sums are never left off
_PACKING_ROWS = 24  # packing a panel takes about as long as its product with so many rows


class _Block(NamedTuple):
    depth: int
    vectors: int  # across; or 0 for one panel, if the left operand stays in the cache too

    @classmethod
    def of(cls, product: Node, target: Target) -> "_Block":
        (rows, _, depth), room = product_sizes(product), target.processor.cache_bytes // 2
        if max(rows, _WIDEST_TILE * target.lanes) * depth * target.itemsize <= room:
            return cls(target.vectors(depth) * target.lanes, 0)
        depth = target.vectors(-(-depth // -(-depth // _BLOCK_DEPTH))) * target.lanes
        return cls(depth, room // (depth * target.lanes * target.itemsize))


class _Left(NamedTuple):
    """A tile's rows of the left operand."""

    start: str
    row_stride: int
    depth_stride: int


def workspace_size(product: Node, target: Target) -> int:
    """Room for one tile, then for its rows of the left operand, and then for a packed block."""
    block = _Block.of(product, target)
    vectors = SPARE_ROWS * _WIDEST_TILE + block.depth * max(_WIDEST_TILE, block.vectors)
    return vectors * target.lanes + SPARE_ROWS * block.depth


def write_product(body: KernelBody, product: Node) -> None:
    target = body.f.target
    rows, columns, _ = product_sizes(product)
    vectors = target.vectors(columns)

    def cycles(width: int) -> float:
        whole, rest = divmod(vectors, width)
        last = _best_height(rows, rest, target)[0] if rest else 0
        return whole * _best_height(rows, width, target)[0] + last

    width = min(range(min(vectors, _WIDEST_TILE), 0, -1), key=cycles)
    panels, rest = divmod(vectors, width)
    _Panels(body, product, width, 0).write(panels)
    if rest:
        _Panels(body, product, rest, panels * width * target.lanes).write(1)


def _best_height(rows: int, width: int, target: Target) -> tuple[float, int]:
    """Roughly the cycles that one step of depth takes over all rows, and the tile's height."""
    tallest = min(rows, 12, (target.processor.registers - width - 1) // width)

    def cycles(height: int) -> float:
        # Two multiply-adds and two loads start each cycle, and a sum takes four to finish.
        loads = (height + width) / 2
        return -(-rows // height) * (max(height * width / 2, loads, 4.5) + 0.05 * loads)

    return min((cycles(height), height) for height in range(1, tallest + 1))


class _Panels:
    """Neighbouring panels of one width, from the column `start`."""

    def __init__(self, body: KernelBody, product: Node, width: int, start: int) -> None:
        self._body, self._f, self._product, target = body, body.f, product, body.f.target
        self._rows, _, self._depth = product_sizes(product)
        self._height, self._width = _best_height(self._rows, width, target)[1], width
        self._lanes, self._span, self._start = target.lanes, width * target.lanes, start
        self._left, self._right = product.args
        self._left_transposed, self._right_transposed = product.detail
        self._block = _Block.of(product, target)
        stride = row_stride(self._right.shape[1], target)
        is_far = stride * self._depth * target.itemsize > _NEAR_BYTES and stride > self._span
        self._packs_right = self._right_transposed or (is_far and self._rows > 4 * self._height)
        self._packs_left = self._left_transposed and self._block.vectors > 0

    def write(self, count: int) -> None:
        f, crew, tiles = self._f, self._body.crew, -(-self._rows // self._height)

        def time(across: int) -> int:
            rows = -(-tiles // (crew // across)) * self._height
            return -(-count // across) * (rows + _PACKING_ROWS)

        across = min((n for n in range(crew, 0, -1) if crew % n == 0), key=time)
        parts = [f.integer(op, "%part", across) if crew > 1 else "0" for op in ("urem", "udiv")]
        with (
            f.share(count * self._span, self._span, parts[0], across) as columns,
            f.share(self._rows, self._height, parts[1], crew // across) as rows,
        ):
            step = min(count, max(1, self._block.vectors // self._width)) * self._span
            f.loop(*columns, step, partial(self._columns, rows, step, columns[1]))

    def _columns(self, rows: Range, step: int, stop: int | str, first: Index) -> None:
        """One block's columns, through the whole depth."""
        f, block_depth = self._f, self._block.depth
        size: int | str = step
        if step > self._span:
            size = f.integer("smin", step, f.integer("sub", stop, first))
        write = partial(self._one_block, rows, first.plus(self._start), size)
        last = (self._depth - 1) // block_depth * block_depth
        f.loop(0, last, block_depth, partial(write, block_depth, False))
        write(self._depth - last, True, ZERO.plus(last))

    def _one_block(
        self, rows: Range, first: Index, size: int | str, depth: int, is_last: bool, k: Index
    ) -> None:
        f = self._f

        def column(offset: Index) -> Index:
            return first if offset == ZERO else Index(f.integer("add", first, offset))

        def pack(offset: Index) -> None:
            write = self._pack_transposed if self._right_transposed else self._pack
            write(self._packed(offset), column(offset), k, depth)

        def tile(row: Index, left: _Left, offset: Index) -> None:
            right, stride = self._packed(offset), self._span
            if not self._packs_right:
                right = self._body.address(self._right, k, column(offset))
                stride = row_stride(self._right.shape[1], f.target)
            places = self._places(row, column(offset), self._height)
            accumulate = partial(self._accumulate, left, right, stride)
            unrolled, sums = depth - depth % _UNROLL, self._sums_so_far(places, k)
            sums = f.loop(0, unrolled, _UNROLL, partial(accumulate, _UNROLL), sums)
            sums = accumulate(depth - unrolled, ZERO.plus(unrolled), *sums)
            if is_last:
                self._finish(row, column(offset), sums)
            for place, total in () if is_last else zip(places, sums):
                f.store(total, self._body.address(self._body.kernel.stores[0], *place))

        def tiles(row: Index) -> None:
            f.loop(0, size, self._span, partial(tile, row, self._left_of(row, k, depth)))

        if self._packs_right:
            f.loop(0, size, self._span, pack)
        f.loop(*rows, self._height, tiles)

    def _places(self, row: Index, column: Index, height: int) -> list[tuple[Index, Index]]:
        columns = [column.plus(j * self._lanes) for j in range(self._width)]
        return [(row.plus(i), own) for i in range(height) for own in columns]

    def _sums_so_far(self, places: list[tuple[Index, Index]], k: Index) -> Sequence[str]:
        """Between blocks, they wait in the kernel's first store."""
        f, zeros = self._f, ["zeroinitializer"] * len(places)
        if k == ZERO:
            return zeros
        sums = [f.load(self._body.address(self._body.kernel.stores[0], *at)) for at in places]
        is_first, vector = f.integer("icmp eq", k, 0), f.target.vector()
        return [
            f.get(f"select i1 {is_first}, {vector} {a}, {vector} {b}") for a, b in zip(zeros, sums)
        ]

    def _left_of(self, row: Index, first: Index, depth: int) -> _Left:
        f, body, stride = self._f, self._body, row_stride(self._left.shape[1], self._f.target)
        if not self._left_transposed:
            return _Left(body.address(self._left, row, first), stride, 1)
        start = body.address(self._left, first, row)
        if not self._packs_left:
            return _Left(start, 1, stride)
        packed = f.address("%workspace", (ZERO.plus(SPARE_ROWS * _WIDEST_TILE), self._lanes))
        kind = f"<{1 << (self._height - 1).bit_length()} x {f.target.real}>"

        def copy(k: Index) -> None:
            source = f.address(start, (k, stride))
            prefetch(
                f, f.address(source, (ZERO.plus(64 // f.target.itemsize + self._height), 1)), 2
            )
            f.store(f.load(source, kind), f.address(packed, (k, self._height)), kind)

        f.loop(0, depth, 1, copy)
        return _Left(packed, 1, self._height)

    def _packed(self, offset: Index) -> str:
        """The panel that starts this many columns into the block."""
        before = SPARE_ROWS * (_WIDEST_TILE * self._lanes + self._block.depth)
        return self._f.address("%workspace", (offset, self._block.depth), (ZERO.plus(before), 1))

    def _pack(self, panel: str, column: Index, first: Index, depth: int) -> None:
        f, start = self._f, self._body.address(self._right, first, column)
        stride = row_stride(self._right.shape[1], f.target)

        def copy(k: Index) -> None:
            for offset in map(ZERO.plus, range(0, self._span, self._lanes)):
                vector = f.load(f.address(start, (k, stride), (offset, 1)))
                f.store(vector, f.address(panel, (k, self._span), (offset, 1)))

        f.loop(0, depth, 1, copy)

    def _pack_transposed(self, panel: str, column: Index, first: Index, depth: int) -> None:
        f, lanes, start = self._f, self._lanes, self._body.address(self._right, column, first)
        stride = row_stride(self._right.shape[1], f.target)

        def square(offset: Index, k: Index) -> None:
            block = [
                f.load(f.address(start, (offset.plus(i), stride), (k, 1))) for i in range(lanes)
            ]
            for bit in (1 << power for power in range(lanes.bit_length() - 1)):
                # Swap this bit of the row number with the same bit of the lane number.
                low = [lane - bit + lanes if lane & bit else lane for lane in range(lanes)]
                high = [lane + lanes if lane & bit else lane + bit for lane in range(lanes)]
                block = [
                    f.shuffle(block[i & ~bit], block[i | bit], high if i & bit else low)
                    for i in range(lanes)
                ]
            for i, vector in enumerate(block):
                f.store(vector, f.address(panel, (k.plus(i), self._span), (offset, 1)))

        def strip(offset: Index) -> None:
            f.loop(0, depth, lanes, partial(square, offset))

        f.loop(0, self._width * lanes, lanes, strip)

    def _accumulate(
        self, left: _Left, panel: str, stride: int, steps: int, first: Index, *sums: str
    ) -> list[str]:
        f, totals = self._f, list(sums)
        for k in map(first.plus, range(steps)):
            rights = [
                f.load(f.address(panel, (k, stride), (Index("0", j), self._lanes)))
                for j in range(self._width)
            ]
            for i in range(self._height):
                place = (k, left.depth_stride), (ZERO.plus(i), left.row_stride)
                factor = f.broadcast(f.address(left.start, *place))
                for j, right in enumerate(rights, start=i * self._width):
                    totals[j] = self._body.math.multiply_add(factor, right, totals[j])
        return totals

    def _finish(self, row: Index, column: Index, sums: Sequence[str]) -> None:
        body, f, width = self._body, self._f, self._width

        def apply_tail(row: Index, tile: Sequence[str], *, is_long: bool) -> None:
            places = self._places(row, column, len(tile) // width)
            for place, total in zip(places, tile):
                body.give(self._product, *place, total)
            body.interleave(places, body.kernel.nodes if is_long else ())
            for place in places:
                body.store(body.kernel.stores, *place)

        if sum(8 if node.op in COSTLY else 1 for node in body.kernel.nodes) <= 8:
            apply_tail(row, sums, is_long=False)
            return

        # A long tail is a loop of its own: a copy per register would be slow to compile, and
        # would have no registers left to work in.
        def parked(first: Index, n: int) -> str:
            return f.address("%workspace", (first, self._span), (ZERO.plus(n), self._lanes))

        def tail_rows(first: Index) -> None:
            tile = [f.load(parked(first, n)) for n in range(together * width)]
            apply_tail(Index(f.integer("add", row, first)), tile, is_long=True)

        heights = range(1, max(1, INTERLEAVED // width) + 1)
        together = max(height for height in heights if self._height % height == 0)
        for n, total in enumerate(sums):
            f.store(total, parked(ZERO, n))
        f.loop(0, self._height, together, tail_rows)
