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
from gpunn.engines.trace.capture import ROW_INPUTS, StepTrace
from gpunn.engines.trace.fusion import Kernel
from gpunn.engines.trace.ir import (
    HEADS,
    ROW_REDUCTIONS,
    Node,
    product_sizes,
    sums_rows,
    transposes_left,
    transposes_right,
)


class NarrowBody(KernelBody):
    """A kernel in which a value is one element of an array.

    If the array has the batch's rows, each lane holds another row. Otherwise all lanes are equal.
    """

    def __init__(self, module: Module, trace: StepTrace, *, accumulates: bool) -> None:
        nodes = trace.gradients.live()
        inputs = [node for node in nodes if node.op == "input"]
        outputs = list(trace.gradients.outputs.values())
        kernel = Kernel(trace.rows["x"], loads=inputs, stores=outputs)
        super().__init__(module, kernel, accumulates=accumulates)
        self._first_row = ZERO  # the row in the first lane
        self._by_row = [node for node in inputs if node.detail in ROW_INPUTS]
        self._sums: list[Node] = []  # these add up the batch's rows
        for node in nodes:
            if not any(arg in self._by_row for arg in node.args):
                continue
            if sums_rows(node):
                self._sums.append(node)
            else:
                self._by_row.append(node)

    def write(self) -> None:
        f = self.f
        elements = [(node, row, column) for node in self._sums for row, column in _places(node)]

        def add_rows(first: Index, *totals: str) -> list[str]:
            self._first_row = first
            for node in self._by_row:
                self.interleave(_places(node, rows=1), [node])
            return [self._add_term(*element, total) for element, total in zip(elements, totals)]

        zeros = ["zeroinitializer"] * len(elements)
        totals = f.loop(0, self.kernel.shape[0], f.target.lanes, add_rows, zeros)
        for element, total in zip(elements, totals):
            self.set_value(*element, across_lanes(f, total, self.math.add))
        for node in self.kernel.stores:
            for row, column in _places(node):
                address = self.address(node, row, column)
                value = self.value(node, row, column)
                if self.accumulates:
                    value = self.accumulated(value, f.broadcast(address))
                f.store(f.first_lane(value), address, f.target.real)

    def load(self, node: Node, row: Index, column: Index) -> str:
        f = self.f
        if node not in self._by_row:
            return f.broadcast(self.address(node, row, column), node.kind)
        start = f.address(self.pointers[node], (column, row_stride(node.shape[0], f.target)))
        address = f.element_address(start, self._first_row, f.target.element(node.kind))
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
            depth = product_sizes(node).depth if node.op == "matmul" else node.args[0].shape[0]
            total = self.f.constant(-0.0)
            for k in range(depth):
                total = self._add_term(node, row, column, total, ZERO.plus(k))
            return total
        return super().compute(node, row, column)

    def _add_term(self, head: Node, row: Index, column: Index, total: str, k: Index = ZERO) -> str:
        """Add the k-th term of a product or a column sum to `total`."""
        if head.op == "column_sum":
            return self.math.add(total, self.value(head.args[0], k, column))
        left_place = (k, row) if transposes_left(head) else (row, k)
        right_place = (column, k) if transposes_right(head) else (k, column)
        left = self.value(head.args[0], *left_place)
        right = self.value(head.args[1], *right_place)
        return self.math.multiply_add(left, right, total)


def _places(node: Node, rows: int = 0) -> list[tuple[Index, Index]]:
    """List the row and the column of each element, in the first `rows` rows or else in all."""
    cells = itertools.product(range(rows or node.shape[0]), range(node.shape[1]))
    return [(ZERO.plus(row), ZERO.plus(column)) for row, column in cells]
