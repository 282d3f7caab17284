"""Matrix products, a tile of registers at a time, with the kernel's tail applied to each tile.

The right operand is taken in blocks that stay in the second-level cache, and each block meets
every row of the left. A block is some panels, each one tile wide. A sum goes on from block to block
where it left off, so neither the blocks nor the crew change its bits.
"""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from gpunn.engines.cpu import bfloat16
from gpunn.engines.cpu.bfloat16 import Pairs, is_rounded
from gpunn.engines.cpu.builder import ZERO, Index, Range, Target
from gpunn.engines.cpu.layout import CACHE_LINE, SPARE_ROWS, row_stride
from gpunn.engines.cpu.packing import Operand, Source, Window, pack
from gpunn.engines.cpu.runtime import prefetch
from gpunn.engines.cpu.values import INTERLEAVED, KernelBody
from gpunn.engines.trace.ir import COSTLY, Node, Shape, product_sizes

_WIDEST_TILE = 4  # vectors
_UNROLL = 4
_NEAR_BYTES = 32 * 1024  # a matrix this small stays in the first-level cache as it lies
_BLOCK_DEPTH = 256  # at most; no less than a pass's rows, whose sums are never left off
_PACKING_ROWS = 24  # packing a panel takes about as long as its product with so many rows


class _Block(NamedTuple):
    depth: int  # in words, of which a packed line has one for each term, or each two if rounded
    vectors: int  # across; or 0 for one panel, if the left operand stays in the cache too

    @classmethod
    def of(cls, product: Node, target: Target) -> "_Block":
        (rows, _, depth), room = product_sizes(product), target.processor.cache_bytes // 2
        if is_rounded(product, target):  # the left is packed for each block, so blocks are wide
            depth = -(-depth // 2)
        elif max(rows, _WIDEST_TILE * target.lanes) * depth * target.itemsize <= room:
            return cls(target.vectors(depth) * target.lanes, 0)
        depth = target.vectors(-(-depth // -(-depth // _BLOCK_DEPTH))) * target.lanes
        return cls(depth, room // (depth * target.lanes * target.itemsize))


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
    kind = _RoundedPanels if is_rounded(product, target) else _Panels
    kind(body, product, width, 0).write(panels)
    if rest:
        kind(body, product, rest, panels * width * target.lanes).write(1)


@contextlib.contextmanager
def crew_share(body: KernelBody, sizes: Shape, steps: Shape) -> Iterator[tuple[Range, Range]]:
    """This part's rows and columns, in whole steps. Parts with the same columns each pack them."""
    f, crew = body.f, body.crew
    tiles, panels = (-(-size // step) for size, step in zip(sizes, steps))

    def time(across: int) -> int:
        rows = -(-tiles // (crew // across)) * steps[0]
        return -(-panels // across) * (rows + _PACKING_ROWS)

    across = min((n for n in range(crew, 0, -1) if crew % n == 0), key=time)
    parts = [f.integer(op, "%part", across) if crew > 1 else "0" for op in ("urem", "udiv")]
    with (
        f.share(sizes[1], steps[1], parts[0], across) as columns,
        f.share(sizes[0], steps[0], parts[1], crew // across) as rows,
    ):
        yield rows, columns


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

    _TERMS_IN_A_WORD = 1

    def __init__(self, body: KernelBody, product: Node, width: int, start: int) -> None:
        self._body, self._f, self._product, target = body, body.f, product, body.f.target
        self._rows, _, self._depth = product_sizes(product)
        self._height, self._width = _best_height(self._rows, width, target)[1], width
        self._lanes, self._span, self._start = target.lanes, width * target.lanes, start
        self._left, self._right = Operand.both(product)
        self._block = _Block.of(product, target)
        stride = row_stride(self._right.node.shape[1], target)
        is_far = stride * self._depth * target.itemsize > _NEAR_BYTES and stride > self._span
        self._packs_right = self._right.lines_are_rows or (is_far and self._rows > 4 * self._height)
        self._packs_left = not self._left.lines_are_rows and self._block.vectors > 0

    def write(self, count: int) -> None:
        sizes, steps = (self._rows, count * self._span), (self._height, self._span)
        with crew_share(self._body, sizes, steps) as (rows, columns):
            step = min(count, max(1, self._block.vectors // self._width)) * self._span
            self._f.loop(*columns, step, partial(self._columns, rows, step, columns[1]))

    def _columns(self, rows: Range, step: int, stop: int | str, first: Index) -> None:
        """One block's columns, through the whole depth."""
        f, block_depth = self._f, self._block.depth * self._TERMS_IN_A_WORD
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
        f, words = self._f, -(-depth // self._TERMS_IN_A_WORD)

        def column(offset: Index) -> Index:
            return first if offset == ZERO else Index(f.integer("add", first, offset))

        def unpacked(offset: Index) -> Window:
            return self._right.window(self._body, column(offset), k)

        def pack_panel(offset: Index) -> None:
            pack(f, self._as_words(unpacked(offset), depth), self._packed(offset), words)

        def tile(row: Index, left: Window, offset: Index) -> None:
            right = self._packed(offset) if self._packs_right else unpacked(offset)
            places = self._places(row, column(offset), self._height)
            accumulate = partial(self._accumulate, left, right)
            unrolled, sums = words - words % _UNROLL, self._sums_so_far(places, k)
            sums = f.loop(0, unrolled, _UNROLL, partial(accumulate, _UNROLL), sums)
            sums = accumulate(words - unrolled, ZERO.plus(unrolled), *sums)
            if is_last:
                self._finish(row, column(offset), sums)
            for place, total in () if is_last else zip(places, sums):
                f.store(total, self._body.address(self._body.kernel.stores[0], *place))

        def tiles(row: Index) -> None:
            f.loop(0, size, self._span, partial(tile, row, self._left_of(row, k, depth)))

        if self._packs_right:
            f.loop(0, size, self._span, pack_panel)
        f.loop(*rows, self._height, tiles)

    def _as_words(self, window: Window, depth: int) -> Source:
        return window

    def _multiply_add(self, left: str, right: str, total: str) -> str:
        return self._body.math.multiply_add(left, right, total)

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

    def _left_of(self, row: Index, first: Index, depth: int) -> Window:
        f, source = self._f, self._left.window(self._body, row, first)
        if not self._packs_left:
            return source
        packed = Window(self._packed_left(), 1, self._height)
        kind = f"<{1 << (self._height - 1).bit_length()} x {f.target.real}>"
        ahead = ZERO.plus(CACHE_LINE // f.target.itemsize + self._height)

        def copy(k: Index) -> None:
            prefetch(f, source.address(f, ahead, k), 2)
            f.store(f.load(source.address(f, ZERO, k), kind), packed.address(f, ZERO, k), kind)

        f.loop(0, depth, 1, copy)
        return packed

    def _packed_left(self) -> str:
        return self._f.address("%workspace", (ZERO.plus(SPARE_ROWS * _WIDEST_TILE), self._lanes))

    def _packed(self, offset: Index) -> Window:
        """The panel that starts this many columns into the block."""
        before = SPARE_ROWS * (_WIDEST_TILE * self._lanes + self._block.depth)
        start = self._f.address("%workspace", (offset, self._block.depth), (ZERO.plus(before), 1))
        return Window(start, 1, self._span)

    def _accumulate(
        self, left: Window, right: Window, steps: int, first: Index, *sums: str
    ) -> list[str]:
        f, totals = self._f, list(sums)
        columns = [ZERO.plus(column) for column in range(0, self._span, self._lanes)]
        for k in map(first.plus, range(steps)):
            vectors = [right.load(f, column, k) for column in columns]
            for i in range(self._height):
                factor = f.broadcast(left.address(f, ZERO.plus(i), k))
                for j, vector in enumerate(vectors, start=i * self._width):
                    totals[j] = self._multiply_add(factor, vector, totals[j])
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


class _RoundedPanels(_Panels):
    """Both operands are rounded to bfloat16 as they are packed."""

    _TERMS_IN_A_WORD = 2

    def __init__(self, body: KernelBody, product: Node, width: int, start: int) -> None:
        super().__init__(body, product, width, start)
        self._packs_right = True

    def _as_words(self, window: Window, depth: int) -> Source:
        return Pairs(window, depth)

    def _multiply_add(self, left: str, right: str, total: str) -> str:
        return bfloat16.add_products(self._f, left, right, total)

    def _left_of(self, row: Index, first: Index, depth: int) -> Window:
        f, window = self._f, self._left.window(self._body, row, first)
        source, words = Pairs(window, depth), -(-depth // 2)
        if self._left.lines_are_rows:
            packed, step = Window(self._packed_left(), self._block.depth, 1), self._lanes
            lines, next_tile = range(self._height), self._height
        else:
            packed, step = Window(self._packed_left(), 1, SPARE_ROWS), 1
            lines, next_tile = range(0, self._height, self._lanes), self._lanes + self._height

        def copy(word: Index) -> None:
            for line in map(ZERO.plus, lines):
                term = Index(f.integer("mul", word, 2))
                for own in term, term.plus(step):
                    prefetch(f, window.address(f, line.plus(next_tile), own), 2)
                f.store(source.load(f, line, word), packed.address(f, line, word))

        f.loop(0, words, step, copy)
        return packed
