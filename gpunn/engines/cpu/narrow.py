"""Rows along the lanes, for networks too narrow to fill a vector with one row's columns.

The whole of `gradients` becomes one loop over vectors of rows, with a variable for each column
of each array. The batch's arrays lie transposed in memory.
"""

import functools
import itertools

from gpunn.engines.cpu.builder import ZERO, Index, Module
from gpunn.engines.cpu.kernels import across_lanes
from gpunn.engines.cpu.layout import row_stride
from gpunn.engines.cpu.values import KernelBody
from gpunn.engines.trace.capture import StepTrace
from gpunn.engines.trace.fusion import Kernel
from gpunn.engines.trace.ir import HEADS, ROW_REDUCTIONS, Node, product_sizes

BY_ROW = ("x", "y", "weight", "position")


class NarrowBody(KernelBody):
    """A value is one element of an array: in every lane, or else for a row in each lane."""

    def __init__(self, module: Module, trace: StepTrace, *, accumulates: bool) -> None:
        nodes = trace.gradients.live()
        inputs = [node for node in nodes if node.op == "input"]
        outputs = list(trace.gradients.outputs.values())
        kernel = Kernel(trace.rows["x"], loads=inputs, stores=outputs)
        super().__init__(module, kernel, accumulates=accumulates)
        self._rows = ZERO  # the first row in the vector
        self._by_row = [node for node in inputs if node.detail in BY_ROW]
        self._sums: list[Node] = []  # these add up over rows
        for node in nodes:
            if any(arg in self._by_row for arg in node.args):
                over_rows = node.op == "column_sum" or (node.op == "matmul" and node.detail[0])
                (self._sums if over_rows else self._by_row).append(node)

    def write(self) -> None:
        f = self.f
        cells = [(node, *place) for node in self._sums for place in _places(node)]

        def add_rows(first: Index, *totals: str) -> list[str]:
            self._rows = first
            for node in self._by_row:
                self.interleave(_places(node, rows=1), [node])
            return [self._added(*cell, total) for cell, total in zip(cells, totals)]

        zeros = ["zeroinitializer"] * len(cells)
        totals = f.loop(0, self.kernel.shape[0], f.target.lanes, add_rows, zeros)
        for cell, total in zip(cells, totals):
            self.give(*cell, across_lanes(f, total, self.math.add))
        for node in self.kernel.stores:
            for place in _places(node):
                address, value = self.address(node, *place), self.value(node, *place)
                if self.accumulates:
                    value = self.accumulated(value, f.broadcast(address))
                element = f.get(f"extractelement {f.target.vector()} {value}, i32 0")
                f.store(element, address, f.target.real)

    def load(self, node: Node, row: Index, column: Index) -> str:
        f = self.f
        if node not in self._by_row:
            return f.broadcast(self.address(node, row, column), node.kind)
        start = f.address(self.pointers[node], (column, row_stride(node.shape[0], f.target)))
        address = f.address(start, (self._rows, 1), element=f.target.element(node.kind))
        return f.load(address, f.target.vector(node.kind))

    def compute(self, node: Node, row: Index, column: Index) -> str:
        if node.op == "column_number":
            return self.f.constant(column.offset, "uint")
        if node.op in ROW_REDUCTIONS:
            terms = [self.value(node.args[0], row, j) for _, j in _places(node.args[0], rows=1)]
            combine = self.math.add if node.op == "row_sum" else self.math.at_least
            return functools.reduce(combine, terms)
        if node.op == "shift":
            source = column.plus(node.detail)
            is_within = 0 <= source.offset < node.args[0].shape[1]
            return self.value(node.args[0], row, source) if is_within else self.f.constant(0)
        if node.op in HEADS:
            depth = product_sizes(node)[2] if node.op == "matmul" else node.args[0].shape[0]
            total = self.f.constant(-0.0)
            for k in range(depth):
                total = self._added(node, row, column, total, Index("0", k))
            return total
        return super().compute(node, row, column)

    def _added(self, head: Node, row: Index, column: Index, total: str, k: Index = ZERO) -> str:
        """`total` plus the k-th term of a product or column sum."""
        if head.op == "column_sum":
            return self.math.add(total, self.value(head.args[0], k, column))
        left = self.value(head.args[0], *((k, row) if head.detail[0] else (row, k)))
        right = self.value(head.args[1], *((column, k) if head.detail[1] else (k, column)))
        return self.math.multiply_add(left, right, total)


def _places(node: Node, rows: int = 0) -> list[tuple[Index, Index]]:
    cells = itertools.product(range(rows or node.shape[0]), range(node.shape[1]))
    return [(Index("0", row), Index("0", column)) for row, column in cells]
