"""Products that skip the zeros of one operand, and give the same bits as dense ones.

The other operand is packed into a panel that stays in the first-level cache. Each outer index of
the sparse operand (see packing.py) has a bit mask of the k at which it is nonzero, and adds just
those rows of the panel to its sums. If the right operand is the sparse one, the sums come out
transposed, and are turned back before the epilogue.
"""

from functools import partial, reduce
from typing import NamedTuple

from gpunn.engines.cpu.builder import ZERO, Index, Range, Target
from gpunn.engines.cpu.layout import cache_line_elements
from gpunn.engines.cpu.packing import Operand, Window, pack
from gpunn.engines.cpu.runtime import prefetch
from gpunn.engines.cpu.tiling import part_of_result
from gpunn.engines.cpu.values import KernelBody
from gpunn.engines.integers import ceil_div, round_down
from gpunn.engines.trace.ir import Node, product_sizes

LEFT = 0  # a `side` says which of a product's operands is the sparse one
RIGHT = 1
MASK_BITS = 64
_CHUNK_SIZE = 512  # the sums of this many outer indices stay in the second-level cache
_EPILOGUE_ROWS = 4  # this many rows of the epilogue are interleaved
_AVX512_PANEL_VECTORS = 8  # eight sums keep both multipliers busy
_PANEL_VECTORS = 12  # with narrower vectors, a panel has as many sums as the registers can spare
_PANEL_SHARE_OF_L1 = 0.75  # the rest is for the sparse operand and the sums
_EXACT_BITS = 16  # a float32 holds a whole number of this many bits exactly


class _Workspace(NamedTuple):
    """Where each part of the workspace starts, counted in rows that are as wide as a panel."""

    masks: int
    square: int  # one square of sums, transposed
    panel: int
    sums: int  # those of one chunk
    end: int

    @classmethod
    def of(cls, target: Target) -> "_Workspace":
        square = target.lanes
        panel = square + target.lanes
        sums = panel + MASK_BITS
        return cls(0, square, panel, sums, sums + _CHUNK_SIZE)


def _sparse_and_packed(product: Node, side: int) -> tuple[Operand, Operand]:
    left, right = Operand.both(product)
    return (left, right) if side == LEFT else (right, left)


def panel_width(product: Node, side: int, target: Target) -> int:
    """Choose the number of vectors across a panel, so that all panels are about equally wide."""
    _, packed = _sparse_and_packed(product, side)
    vectors = target.vectors(packed.outer_size)
    widest = _AVX512_PANEL_VECTORS if target.processor.vector_bytes == 64 else _PANEL_VECTORS
    panels = ceil_div(vectors, widest)
    return ceil_div(vectors, panels)


def workspace_size(product: Node, side: int, target: Target) -> int:
    return _Workspace.of(target).end * panel_width(product, side, target) * target.lanes


def write_product(body: KernelBody, product: Node, side: int) -> None:
    target = body.f.target
    _, packed = _sparse_and_packed(product, side)
    body.hoist_scalars()
    width = panel_width(product, side, target)
    panels, rest = divmod(target.vectors(packed.outer_size), width)
    _Panels(body, product, side, width, start=0).write(panels)
    if rest:
        _Panels(body, product, side, rest, start=panels * width * target.lanes).write(1)


class _Panels:
    """Writes the product with neighbouring panels, each `width` vectors across.

    Here a row is an outer index of the sparse operand, and a column is one of the packed operand.
    The first panel begins at the column `start`. Rows go in groups of as many as there are lanes.
    """

    def __init__(self, body: KernelBody, product: Node, side: int, width: int, start: int) -> None:
        target = body.f.target
        self._body = body
        self._f = body.f
        self._lanes = target.lanes
        self._side = side
        self._sparse, self._packed = _sparse_and_packed(product, side)
        self._depth = product_sizes(product).depth
        self._start = start
        self._panel_columns = width * target.lanes
        self._vector_starts = [ZERO.plus(j * target.lanes) for j in range(width)]

        room = int(target.processor.l1_bytes * _PANEL_SHARE_OF_L1)
        rows_that_fit = room // (self._panel_columns * target.itemsize)
        self._block_depth = min(MASK_BITS, round_down(rows_that_fit, target.lanes))

        workspace = _Workspace.of(target)
        self._masks = self._workspace_row(workspace.masks)
        self._square = self._workspace_row(workspace.square)
        panel = self._workspace_row(workspace.panel)
        self._panel = Window(panel, outer_stride=1, k_stride=self._panel_columns)
        self._sums = self._workspace_row(workspace.sums)

    def write(self, panels: int) -> None:
        f = self._f
        shape = self._sparse.outer_size, panels * self._panel_columns
        tile = self._lanes, self._panel_columns

        def chunk(first: Index) -> None:
            stop = f.integer("smin", first.plus(_CHUNK_SIZE), rows[1])
            chunk_rows = f.as_integer(first), stop
            f.loop(*columns, self._panel_columns, partial(self._write_blocks, chunk_rows))

        with part_of_result(self._body, shape, tile) as (rows, columns):
            f.loop(*rows, _CHUNK_SIZE, chunk)

    def _workspace_row(self, row: int) -> str:
        return self._f.element_address("%workspace", row * self._panel_columns)

    def _write_blocks(self, rows: Range, column: Index) -> None:
        """Take one panel's columns through the whole depth, a block at a time."""
        step = self._block_depth
        write_block = partial(self._write_block, rows, column.plus(self._start))
        last_k = round_down(self._depth - 1, step)
        self._f.loop(0, last_k, step, partial(write_block, depth=step, is_last=False))
        write_block(ZERO.plus(last_k), depth=self._depth - last_k, is_last=True)

    def _write_block(
        self, rows: Range, column: Index, k: Index, *, depth: int, is_last: bool
    ) -> None:
        f = self._f
        first_row, stop_row = rows
        pack(f, self._packed.window(self._body, column, k), self._panel, depth)
        unskippable = self._unskippable_mask(depth)
        within_block = -1 if depth == MASK_BITS else (1 << depth) - 1  # as a signed i64
        is_first = f.integer("icmp eq", k, 0)

        def group(first: Index) -> None:
            window = self._sparse.window(self._body, first, k)
            row_in_chunk = Index(f.integer("sub", first, first_row))
            sums = f.address(self._sums, (row_in_chunk, self._panel_columns))
            if self._sparse.is_k_contiguous:
                self._write_masks_by_row(window, depth)
            else:
                self._write_masks_by_lane(window, depth)
            count = f.integer("smin", f.integer("sub", stop_row, first), self._lanes)
            f.loop(0, count, 1, partial(one_row, window, sums))
            if is_last:
                write_epilogue = partial(self._write_epilogue, sums, first, column)
                f.loop(0, self._panel_columns, self._lanes, write_epilogue)

        def one_row(window: Window, sums: str, row: Index) -> None:
            self._prefetch_next_group(window, row)
            mask = f.load_element(self._masks, row, "i64")
            mask = f.integer("and", f.integer("or", mask, unskippable), within_block)
            addresses = [
                f.address(sums, (row, self._panel_columns), (start, 1))
                for start in self._vector_starts
            ]
            so_far = [
                f.select(is_first, f.target.vector(), "zeroinitializer", f.load(address))
                for address in addresses
            ]
            totals = f.loop_over_bits(mask, partial(self._add_panel_row, window, row), so_far)
            for total, address in zip(totals, addresses):
                f.store(total, address)

        f.loop(first_row, stop_row, self._lanes, group)

    def _unskippable_mask(self, depth: int) -> str:
        """Return all ones if the panel has an infinity or a NaN, since 0 times that is not 0."""
        f = self._f
        math = self._body.math

        def add_times_zero(k: Index, *totals: str) -> list[str]:
            return [
                math.multiply_add(self._panel.load(f, start, k), 0, total)
                for start, total in zip(self._vector_starts, totals)
            ]

        zeros = ["zeroinitializer"] * len(self._vector_starts)
        total = reduce(math.add, f.loop(0, depth, 1, add_times_zero, zeros))
        has_nan = f.integer("icmp ne", self._nonzero_lanes(total), 0)
        return f.assign(f"sext i1 {has_nan} to i64")

    def _nonzero_lanes(self, vector: str) -> str:
        """Return an i64 with a bit for each lane."""
        f = self._f
        is_nonzero = self._body.math.compare("une", vector, 0)
        bits = f.assign(f"bitcast {f.target.vector('bool')} {is_nonzero} to i{self._lanes}")
        return f.assign(f"zext i{self._lanes} {bits} to i64")

    def _write_masks_by_row(self, window: Window, depth: int) -> None:
        """Write a group's masks, where vectors run along k, so each gives some bits of one mask."""
        f = self._f

        def write_mask(row: Index) -> None:
            mask = "0"
            for k in range(0, depth, self._lanes):
                bits = self._nonzero_lanes(window.load(f, row, ZERO.plus(k)))
                mask = f.integer("or", mask, f.integer("shl", bits, k))
            f.store(mask, f.element_address(self._masks, row, "i64"), "i64")

        f.loop(0, self._lanes, 1, write_mask)

    def _write_masks_by_lane(self, window: Window, depth: int) -> None:
        """Write a group's masks, where each lane is a row, so a vector gives one bit of every mask.

        Loops carry only floats. So the masks are built in pieces of _EXACT_BITS bits, by doubling
        and adding from the highest bit down.
        """
        f = self._f
        math = self._body.math

        def shift_in(turn: Index, *pieces: str) -> list[str]:
            shifted = []
            for number, piece in enumerate(pieces):
                highest_k = (number + 1) * _EXACT_BITS - 1
                value = window.load(f, ZERO, Index(f.integer("sub", highest_k, turn)))
                bit = math.select(math.compare("une", value, 0), 1, 0)
                shifted.append(math.multiply_add(piece, 2, bit))
            return shifted

        zeros = ["zeroinitializer"] * ceil_div(depth, _EXACT_BITS)
        pieces = f.loop(0, _EXACT_BITS, 1, shift_in, zeros)
        i32s = f.target.vector("uint")
        i64s = f"<{self._lanes} x i64>"
        masks = "zeroinitializer"
        for number, piece in enumerate(pieces):
            bits = f.assign(f"fptosi {f.target.vector()} {piece} to {i32s}")
            bits = f.assign(f"zext {i32s} {bits} to {i64s}")
            shift = f.literal([number * _EXACT_BITS] * self._lanes, "i64")
            bits = f.assign(f"shl {i64s} {bits}, {shift}")
            masks = f.assign(f"or {i64s} {masks}, {bits}")
        f.store(masks, self._masks, i64s)

    def _prefetch_next_group(self, window: Window, row: Index) -> None:
        """Each row of a group prefetches an equal share of the next group's values."""
        f = self._f
        if self._sparse.is_k_contiguous:
            for k in range(0, self._block_depth, cache_line_elements(f.target)):
                prefetch(f, window.address(f, row.plus(self._lanes), ZERO.plus(k)), level=2)
        else:
            for k in range(0, self._block_depth, self._lanes):
                prefetch(f, window.address(f, ZERO.plus(self._lanes), row.plus(k)), level=2)

    def _add_panel_row(self, window: Window, row: Index, k: Index, *sums: str) -> list[str]:
        f = self._f
        factor = f.broadcast(f.address(window.address(f, row, ZERO), (k, window.k_stride)))
        return [
            self._body.math.multiply_add(factor, self._panel.load(f, start, k), total)
            for start, total in zip(self._vector_starts, sums)
        ]

    def _write_epilogue(self, sums: str, row: Index, column: Index, offset: Index) -> None:
        """Apply the epilogue to the square of a group's sums that starts `offset` columns in."""
        f = self._f
        lanes = self._lanes
        square = f.element_address(sums, offset)
        column = Index(f.integer("add", column, offset))
        if self._side == LEFT:
            result_row, result_column = row, column
            stride = self._panel_columns
        else:
            result_row, result_column = column, row
            source = Window(square, outer_stride=self._panel_columns, k_stride=1)
            pack(f, source, Window(self._square, outer_stride=1, k_stride=lanes), lanes)
            square = self._square
            stride = lanes
        together = min(_EPILOGUE_ROWS, lanes)

        def some_rows(first: Index) -> None:
            top = Index(f.integer("add", result_row, first))
            places = [(top.plus(i), result_column) for i in range(together)]
            values = [f.load(f.address(square, (first.plus(i), stride))) for i in range(together)]
            self._body.store_results(places, values, interleave=True)

        f.loop(0, lanes, together, some_rows)
