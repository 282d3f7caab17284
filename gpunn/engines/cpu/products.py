"""Matrix products, a tile of registers at a time, with the kernel's epilogue applied to each tile.

The right operand is taken in blocks that stay in the second-level cache, and each block meets
every row of the left. A block is some panels, each one tile wide. A sum goes on from block to block
where it left off, so neither the blocks nor the number of threads change its bits.
"""

from collections.abc import Sequence
from functools import partial

from gpunn.engines.cpu import bfloat16
from gpunn.engines.cpu.bfloat16 import Pairs, is_rounded
from gpunn.engines.cpu.builder import ZERO, Index, Range, Target
from gpunn.engines.cpu.layout import SPARE_ROWS, cache_line_elements, row_stride
from gpunn.engines.cpu.packing import Operand, Source, Window, pack
from gpunn.engines.cpu.runtime import prefetch
from gpunn.engines.cpu.tiling import (
    WIDEST_TILE,
    CacheBlock,
    part_of_result,
    tile_height,
    tile_width,
)
from gpunn.engines.cpu.values import INTERLEAVED, KernelBody
from gpunn.engines.integers import ceil_div, next_power_of_two, round_down
from gpunn.engines.trace.ir import COSTLY, Node, product_sizes

_UNROLL = 4  # values of k in one turn of the innermost loop
_FEW_TILES = 4  # a panel that no more tiles than this read is not worth packing
_SHORT_EPILOGUE = 8  # an epilogue of up to this many cheap operations is unrolled over the tile
_COSTLY_OPERATIONS = 8  # a costly operation counts as this many cheap ones

# The workspace holds one tile of sums, then the tile's rows of the left operand, then a block.
_TILE_VECTORS = SPARE_ROWS * WIDEST_TILE


def workspace_size(product: Node, target: Target) -> int:
    block = CacheBlock.of(product, target)
    block_columns = max(WIDEST_TILE, block.vectors) * target.lanes
    return _block_offset(block, target) + block.depth * block_columns


def _block_offset(block: CacheBlock, target: Target) -> int:
    return _TILE_VECTORS * target.lanes + SPARE_ROWS * block.depth


def write_product(body: KernelBody, product: Node) -> None:
    target = body.f.target
    width = tile_width(product, target)
    panels, rest = divmod(target.vectors(product.shape[1]), width)
    kind = _RoundedPanels if is_rounded(product, target) else _Panels
    kind(body, product, width, start=0).write(panels)
    if rest:
        kind(body, product, rest, start=panels * width * target.lanes).write(1)


class _Panels:
    """Writes the product with neighbouring panels, each `width` vectors across.

    The first panel begins at the column `start`.
    """

    _K_PER_ROW = 1  # in a packed panel

    def __init__(self, body: KernelBody, product: Node, width: int, start: int) -> None:
        target = body.f.target
        self._body = body
        self._f = body.f
        self._lanes = target.lanes
        self._rows, _, self._depth = product_sizes(product)
        self._left, self._right = Operand.both(product)
        self._start = start
        self._width = width
        self._panel_columns = width * target.lanes
        self._height = tile_height(self._rows, width, target)
        self._block = CacheBlock.of(product, target)
        self._packs_right = self._should_pack_right()
        self._packs_left = not self._left.is_k_contiguous and self._block.vectors > 0

    def write(self, panels: int) -> None:
        shape = self._rows, panels * self._panel_columns
        tile = self._height, self._panel_columns
        panels_per_block = min(panels, max(1, self._block.vectors // self._width))
        step = panels_per_block * self._panel_columns
        with part_of_result(self._body, shape, tile) as (rows, (first, stop)):
            self._f.loop(first, stop, step, partial(self._write_blocks, rows, step, stop))

    def _should_pack_right(self) -> bool:
        if self._right.is_k_contiguous:  # tiles need vectors that run along the columns
            return True
        target = self._f.target
        stride = row_stride(self._right.node.shape[1], target)
        fits_in_l1 = stride * self._depth * target.itemsize <= target.processor.l1_bytes
        is_one_panel = stride <= self._panel_columns
        return not (fits_in_l1 or is_one_panel) and self._rows > _FEW_TILES * self._height

    def _write_blocks(self, rows: Range, step: int, stop: int | str, first: Index) -> None:
        """Take up to `step` columns from `first` through the whole depth, a block at a time."""
        f = self._f
        columns: int | str = step
        if step > self._panel_columns:
            columns = f.integer("smin", step, f.integer("sub", stop, first))
        write_block = partial(self._write_block, rows, first.plus(self._start), columns)
        block_depth = self._block.depth * self._K_PER_ROW
        last_k = round_down(self._depth - 1, block_depth)
        f.loop(0, last_k, block_depth, partial(write_block, depth=block_depth, is_last=False))
        write_block(ZERO.plus(last_k), depth=self._depth - last_k, is_last=True)

    def _write_block(
        self, rows: Range, first: Index, columns: int | str, k: Index, *, depth: int, is_last: bool
    ) -> None:
        """Multiply `rows` of the left by the block that starts at `k` and the column `first`."""
        f = self._f
        panel_rows = ceil_div(depth, self._K_PER_ROW)

        # Each `offset` below counts the columns from the block's start to a panel's.
        def column(offset: Index) -> Index:
            return first if offset == ZERO else Index(f.integer("add", first, offset))

        def unpacked(offset: Index) -> Window:
            return self._right.window(self._body, column(offset), k)

        def pack_panel(offset: Index) -> None:
            source = self._packing_source(unpacked(offset), depth)
            pack(f, source, self._packed_right(offset), panel_rows)

        def tile(row: Index, left: Window, offset: Index) -> None:
            right = self._packed_right(offset) if self._packs_right else unpacked(offset)
            places = self._places(row, column(offset), self._height)
            sums = self._add_products(left, right, panel_rows, self._sums_so_far(places, k))
            if is_last:
                self._write_epilogue(row, column(offset), sums)
            else:
                for place, total in zip(places, sums):
                    f.store(total, self._partial_sum_address(place))

        def row_of_tiles(row: Index) -> None:
            left = self._left_window(row, k, depth)
            f.loop(0, columns, self._panel_columns, partial(tile, row, left))

        if self._packs_right:
            f.loop(0, columns, self._panel_columns, pack_panel)
        f.loop(*rows, self._height, row_of_tiles)

    def _packing_source(self, window: Window, depth: int) -> Source:
        return window

    def _multiply_add(self, left: str, right: str, total: str) -> str:
        return self._body.math.multiply_add(left, right, total)

    def _places(self, row: Index, first: Index, height: int) -> list[tuple[Index, Index]]:
        """List the row and the column of each vector in `height` rows of a tile."""
        columns = [first.plus(j * self._lanes) for j in range(self._width)]
        return [(row.plus(i), column) for i in range(height) for column in columns]

    def _partial_sum_address(self, place: tuple[Index, Index]) -> str:
        """Between one block and the next, sums are kept in the kernel's first store."""
        return self._body.address(self._body.kernel.stores[0], *place)

    def _sums_so_far(self, places: list[tuple[Index, Index]], k: Index) -> Sequence[str]:
        f = self._f
        if k == ZERO:
            return ["zeroinitializer"] * len(places)
        sums = [f.load(self._partial_sum_address(place)) for place in places]
        is_first = f.integer("icmp eq", k, 0)
        return [f.select(is_first, f.target.vector(), "zeroinitializer", total) for total in sums]

    def _left_window(self, row: Index, first_k: Index, depth: int) -> Window:
        """Return a tile's rows of the left operand, after packing them if that is needed."""
        f = self._f
        source = self._left.window(self._body, row, first_k)
        if not self._packs_left:
            return source
        packed = Window(self._packed_left(), outer_stride=1, k_stride=self._height)
        kind = f"<{next_power_of_two(self._height)} x {f.target.real}>"
        ahead = ZERO.plus(cache_line_elements(f.target) + self._height)

        def copy(k: Index) -> None:
            prefetch(f, source.address(f, ahead, k), level=2)
            f.store(f.load(source.address(f, ZERO, k), kind), packed.address(f, ZERO, k), kind)

        f.loop(0, depth, 1, copy)
        return packed

    def _packed_left(self) -> str:
        return self._f.element_address("%workspace", _TILE_VECTORS * self._lanes)

    def _packed_right(self, offset: Index) -> Window:
        """Return the packed panel that starts `offset` columns into the block."""
        block = ZERO.plus(_block_offset(self._block, self._f.target))
        start = self._f.address("%workspace", (offset, self._block.depth), (block, 1))
        return Window(start, outer_stride=1, k_stride=self._panel_columns)

    def _add_products(
        self, left: Window, right: Window, panel_rows: int, sums: Sequence[str]
    ) -> list[str]:
        """Write the innermost loop, which keeps a tile's sums in registers."""
        f = self._f
        columns = [ZERO.plus(column) for column in range(0, self._panel_columns, self._lanes)]

        def add_unrolled(count: int, first: Index, *sums: str) -> list[str]:
            totals = list(sums)
            for k in map(first.plus, range(count)):
                vectors = [right.load(f, column, k) for column in columns]
                for i in range(self._height):
                    factor = f.broadcast(left.address(f, ZERO.plus(i), k))
                    for j, vector in enumerate(vectors):
                        index = i * self._width + j
                        totals[index] = self._multiply_add(factor, vector, totals[index])
            return totals

        looped = round_down(panel_rows, _UNROLL)
        sums = f.loop(0, looped, _UNROLL, partial(add_unrolled, _UNROLL), sums)
        return add_unrolled(panel_rows - looped, ZERO.plus(looped), *sums)

    def _write_epilogue(self, row: Index, column: Index, sums: Sequence[str]) -> None:
        nodes = self._body.kernel.nodes
        operations = sum(_COSTLY_OPERATIONS if node.op in COSTLY else 1 for node in nodes)
        if operations <= _SHORT_EPILOGUE:
            self._body.store_results(self._places(row, column, self._height), sums)
        else:
            self._write_epilogue_loop(row, column, sums)

    def _write_epilogue_loop(self, row: Index, column: Index, sums: Sequence[str]) -> None:
        """Spill the tile to the workspace, and apply a long epilogue to a few rows at a time.

        A copy of it for each sum would be slow to compile, and would have no free registers.
        """
        f = self._f
        heights = range(1, max(1, INTERLEAVED // self._width) + 1)
        together = max(height for height in heights if self._height % height == 0)

        def spilled(tile_row: Index, vector: int) -> str:
            terms = (tile_row, self._panel_columns), (ZERO.plus(vector), self._lanes)
            return f.address("%workspace", *terms)

        def some_rows(tile_row: Index) -> None:
            values = [f.load(spilled(tile_row, n)) for n in range(together * self._width)]
            places = self._places(Index(f.integer("add", row, tile_row)), column, together)
            self._body.store_results(places, values, interleave=True)

        for n, total in enumerate(sums):
            f.store(total, spilled(ZERO, n))
        f.loop(0, self._height, together, some_rows)


class _RoundedPanels(_Panels):
    """The same product, with both operands rounded to bfloat16 as they are packed."""

    _K_PER_ROW = 2

    def _should_pack_right(self) -> bool:
        return True

    def _packing_source(self, window: Window, depth: int) -> Source:
        return Pairs(window, depth)

    def _multiply_add(self, left: str, right: str, total: str) -> str:
        return bfloat16.add_products(self._f, left, right, total)

    def _left_window(self, row: Index, first_k: Index, depth: int) -> Window:
        """The packed rows keep the operand's own orientation, so nothing is transposed."""
        f = self._f
        window = self._left.window(self._body, row, first_k)
        source = Pairs(window, depth)
        if self._left.is_k_contiguous:
            packed = Window(self._packed_left(), outer_stride=self._block.depth, k_stride=1)
            pairs_per_load = self._lanes
            rows = range(self._height)
            rows_ahead = self._height
        else:
            packed = Window(self._packed_left(), outer_stride=1, k_stride=SPARE_ROWS)
            pairs_per_load = 1
            rows = range(0, self._height, self._lanes)
            rows_ahead = self._lanes + self._height

        def copy(pair: Index) -> None:
            k = Index(f.integer("mul", pair, 2))
            for i in map(ZERO.plus, rows):
                for loaded_k in k, k.plus(pairs_per_load):
                    prefetch(f, window.address(f, i.plus(rows_ahead), loaded_k), level=2)
                f.store(source.load(f, i, pair), packed.address(f, i, pair))

        f.loop(0, ceil_div(depth, 2), pairs_per_load, copy)
        return packed
