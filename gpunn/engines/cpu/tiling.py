"""Choosing how a product is cut up: into register tiles, cache blocks and threads' parts."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from gpunn.engines.cpu.bfloat16 import is_rounded
from gpunn.engines.cpu.builder import Range, Target
from gpunn.engines.cpu.values import KernelBody
from gpunn.engines.integers import ceil_div
from gpunn.engines.trace.ir import Node, Shape, product_sizes

WIDEST_TILE = 4  # vectors
_TALLEST_TILE = 12  # rows
_BLOCK_DEPTH = 256  # at least a pass's rows, since a kernel that accumulates needs a single block
_PACKING_ROWS = 24  # packing a panel takes about as long as its product with this many rows
_ISSUE_WIDTH = 2  # this many multiply-adds, and this many loads, can start in each cycle
_LATENCY_CYCLES = 4.5  # a multiply-add must wait this long for the one before it in its sum
_LOAD_PENALTY_CYCLES = 0.05  # among tiles that are otherwise as fast, this prefers fewer loads


class CacheBlock(NamedTuple):
    """The size of the blocks in which a product takes its right operand."""

    depth: int  # rows of a packed panel; each holds one k, or two if the product is rounded
    vectors: int  # the width; 0 means one panel, since the whole left operand stays in the cache

    @classmethod
    def of(cls, product: Node, target: Target) -> "CacheBlock":
        rows, _, depth = product_sizes(product)
        room = target.processor.l2_bytes // 2
        if is_rounded(product, target):  # its left is packed for each block, so blocks are wide
            depth = ceil_div(depth, 2)
        elif max(rows, WIDEST_TILE * target.lanes) * depth * target.itemsize <= room:
            return cls(target.padded(depth), vectors=0)
        blocks = ceil_div(depth, _BLOCK_DEPTH)
        block_depth = target.padded(ceil_div(depth, blocks))
        return cls(block_depth, room // (block_depth * target.lanes * target.itemsize))


def tile_width(product: Node, target: Target) -> int:
    """Choose the number of vectors across a tile. The last panel's tiles may be narrower."""
    rows, columns = product.shape
    vectors = target.vectors(columns)

    def panel_cycles(width: int) -> float:
        return _cycles(rows, tile_height(rows, width, target), width) if width else 0

    def total_cycles(width: int) -> float:
        panels, rest = divmod(vectors, width)
        return panels * panel_cycles(width) + panel_cycles(rest)

    widest_first = range(min(vectors, WIDEST_TILE), 0, -1)
    return min(widest_first, key=total_cycles)


def tile_height(rows: int, width: int, target: Target) -> int:
    """Choose the number of rows in a tile that is `width` vectors across."""
    # The right operand's vectors need a register each, and the left's value needs one.
    registers_for_sums = target.processor.registers - width - 1
    tallest = min(rows, _TALLEST_TILE, registers_for_sums // width)
    return min(range(1, tallest + 1), key=lambda height: _cycles(rows, height, width))


def _cycles(rows: int, height: int, width: int) -> float:
    """Estimate the cycles that one k takes, over all the tiles of a panel."""
    load_cycles = (height + width) / _ISSUE_WIDTH
    multiply_cycles = height * width / _ISSUE_WIDTH
    tile_cycles = max(multiply_cycles, load_cycles, _LATENCY_CYCLES)
    return ceil_div(rows, height) * (tile_cycles + _LOAD_PENALTY_CYCLES * load_cycles)


@contextlib.contextmanager
def part_of_result(body: KernelBody, shape: Shape, tile: Shape) -> Iterator[tuple[Range, Range]]:
    """Split a result into a grid of parts, in whole tiles. Yield this part's rows and columns."""
    f = body.f
    parts = body.parts
    rows, columns = shape
    tile_rows, tile_columns = tile

    def time(parts_across: int) -> int:
        """Parts that have the same columns each pack them, so splitting the rows has a cost."""
        part_rows = ceil_div(ceil_div(rows, tile_rows), parts // parts_across) * tile_rows
        part_panels = ceil_div(ceil_div(columns, tile_columns), parts_across)
        return part_panels * (part_rows + _PACKING_ROWS)

    divisors = [number for number in range(parts, 0, -1) if parts % number == 0]
    across = min(divisors, key=time)
    column_part = f.integer("urem", "%part", across) if parts > 1 else "0"
    row_part = f.integer("udiv", "%part", across) if parts > 1 else "0"
    with (
        f.share(columns, tile_columns, column_part, across) as column_range,
        f.share(rows, tile_rows, row_part, parts // across) as row_range,
    ):
        yield row_range, column_range
