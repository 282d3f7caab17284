"""Copying part of a product's operand into a panel that is contiguous in memory.

In result[i, j] = sum over k of left[i, k] * right[k, j], each operand has the index k, and an
outer index, which is i for the left and j for the right. Naming them so lets one piece of code
serve both operands, transposed or not.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Protocol

from gpunn.engines.cpu.builder import ZERO, Function, Index
from gpunn.engines.cpu.layout import row_stride
from gpunn.engines.cpu.values import KernelBody
from gpunn.engines.trace.ir import Node, transposes_left, transposes_right


class Operand(NamedTuple):
    """One side of a product."""

    node: Node
    is_k_contiguous: bool  # whether it lies in memory as [outer, k], rather than as [k, outer]

    @classmethod
    def both(cls, product: Node) -> tuple["Operand", "Operand"]:
        left, right = product.args
        return cls(left, not transposes_left(product)), cls(right, transposes_right(product))

    @property
    def outer_size(self) -> int:
        return self.node.shape[0 if self.is_k_contiguous else 1]

    def window(self, body: KernelBody, outer: Index, k: Index) -> "Window":
        stride = row_stride(self.node.shape[1], body.f.target)
        if self.is_k_contiguous:
            return Window(body.address(self.node, outer, k), outer_stride=stride, k_stride=1)
        return Window(body.address(self.node, k, outer), outer_stride=1, k_stride=stride)


class Window(NamedTuple):
    """A strided view of an operand or a panel, whose indices count from the address `start`."""

    start: str
    outer_stride: int
    k_stride: int

    def address(self, f: Function, outer: Index, k: Index) -> str:
        return f.address(self.start, (k, self.k_stride), (outer, self.outer_stride))

    def load(self, f: Function, outer: Index, k: Index) -> str:
        return f.load(self.address(f, outer, k))


class Source(Protocol):
    """What can be packed. Its vectors run along `outer` if its stride is 1, or else along k."""

    @property
    def outer_stride(self) -> int: ...

    def load(self, f: Function, outer: Index, k: Index) -> str: ...


def pack(f: Function, source: Source, panel: Window, depth: int) -> None:
    """Fill `depth` rows of a panel, which lies as [k, outer]. This may transpose the source."""
    lanes = f.target.lanes
    columns = panel.k_stride

    def copy_row(k: Index) -> None:
        for outer in map(ZERO.plus, range(0, columns, lanes)):
            f.store(source.load(f, outer, k), panel.address(f, outer, k))

    def transpose_square(outer: Index, k: Index) -> None:
        square = [source.load(f, outer.plus(i), k) for i in range(lanes)]
        for i, vector in enumerate(_transposed(f, square)):
            f.store(vector, panel.address(f, outer, k.plus(i)))

    def transpose_strip(outer: Index) -> None:
        f.loop(0, depth, lanes, partial(transpose_square, outer))

    if source.outer_stride == 1:
        f.loop(0, depth, 1, copy_row)
    else:
        f.loop(0, columns, lanes, transpose_strip)


def _transposed(f: Function, square: Sequence[str]) -> Sequence[str]:
    """Transpose as many vectors as there are lanes, in registers."""
    lanes = f.target.lanes
    for bit in f.target.lane_bits:
        # Swap this bit of the row number with the same bit of the lane number.
        low = [lane - bit + lanes if lane & bit else lane for lane in range(lanes)]
        high = [lane + lanes if lane & bit else lane + bit for lane in range(lanes)]
        square = [
            f.shuffle(square[i & ~bit], square[i | bit], high if i & bit else low)
            for i in range(lanes)
        ]
    return square
