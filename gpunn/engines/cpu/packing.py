"""Copying part of a product's operand into a panel, whose rows are neighbours in memory."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Protocol

from gpunn.engines.cpu.builder import ZERO, Function, Index
from gpunn.engines.cpu.layout import row_stride
from gpunn.engines.cpu.values import KernelBody
from gpunn.engines.trace.ir import Node


class Operand(NamedTuple):
    """One side of a product. Each of its lines gives a row of the result, or else a column."""

    node: Node
    lines_are_rows: bool  # in memory; if so, the terms of a sum are neighbours

    @classmethod
    def both(cls, product: Node) -> tuple["Operand", "Operand"]:
        (left, right), (left_transposed, right_transposed) = product.args, product.detail
        return cls(left, not left_transposed), cls(right, right_transposed)

    @property
    def lines(self) -> int:
        return self.node.shape[0 if self.lines_are_rows else 1]

    def window(self, body: KernelBody, line: Index, term: Index) -> "Window":
        stride = row_stride(self.node.shape[1], body.f.target)
        if self.lines_are_rows:
            return Window(body.address(self.node, line, term), stride, 1)
        return Window(body.address(self.node, term, line), 1, stride)


class Window(NamedTuple):
    """An operand in memory, from some line and term onwards."""

    start: str
    line_stride: int
    term_stride: int

    def address(self, f: Function, line: Index, term: Index) -> str:
        return f.address(self.start, (term, self.term_stride), (line, self.line_stride))

    def load(self, f: Function, line: Index, term: Index) -> str:
        return f.load(self.address(f, line, term))


class Source(Protocol):
    """Its vectors run along its lines if `line_stride` is 1, and otherwise along its terms."""

    @property
    def line_stride(self) -> int: ...

    def load(self, f: Function, line: Index, term: Index) -> str: ...


def pack(f: Function, source: Source, panel: Window, depth: int) -> None:
    """Fill a panel, in which each term has a row, and each line a column."""
    lanes, span = f.target.lanes, panel.term_stride

    def copy_term(term: Index) -> None:
        for line in map(ZERO.plus, range(0, span, lanes)):
            f.store(source.load(f, line, term), panel.address(f, line, term))

    def copy_square(line: Index, term: Index) -> None:
        square = [source.load(f, line.plus(i), term) for i in range(lanes)]
        for i, vector in enumerate(_transposed(f, square)):
            f.store(vector, panel.address(f, line, term.plus(i)))

    def copy_lines(line: Index) -> None:
        f.loop(0, depth, lanes, partial(copy_square, line))

    if source.line_stride == 1:
        f.loop(0, depth, 1, copy_term)
    else:
        f.loop(0, span, lanes, copy_lines)


def _transposed(f: Function, square: Sequence[str]) -> Sequence[str]:
    lanes = f.target.lanes
    for bit in (1 << power for power in range(lanes.bit_length() - 1)):
        # Swap this bit of the row number with the same bit of the lane number.
        low = [lane - bit + lanes if lane & bit else lane for lane in range(lanes)]
        high = [lane + lanes if lane & bit else lane + bit for lane in range(lanes)]
        square = [
            f.shuffle(square[i & ~bit], square[i | bit], high if i & bit else low)
            for i in range(lanes)
        ]
    return square
