"""Fused kernels as tasks, in levels that each need only what earlier levels store."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from gpunn.engines.cuda.expressions import Statements, variable
from gpunn.engines.cuda.memory import Layout
from gpunn.engines.cuda.moves import merging, move_stages
from gpunn.engines.cuda.sums import Sum, Tail
from gpunn.engines.cuda.tasks import Task, each_element, elementwise, row_pass
from gpunn.engines.trace.capture import IDS, SUM, VALUES, StepTrace, trace_norm
from gpunn.engines.trace.fusion import Kernel, fuse, fuse_in_place
from gpunn.engines.trace.ir import MOVES, Graph, Node, name_of, product_sizes

_BLAS_WORK = 2**28  # multiply-adds; from here, cuBLAS should repay the loss of the graph


@dataclass(frozen=True)
class BlasProduct:
    """It runs before its level's tasks."""

    arrays: tuple[object, ...]  # the keys of the two operands, and of the result
    transposed: tuple[bool, bool]


Level: TypeAlias = list[Task | BlasProduct]


def levels_of(graph: Graph, memory: Layout, *, in_one_block: bool = False) -> list[Level]:
    """This places what the kernels store. The graph's inputs must have their places already."""
    levels: dict[int, Level] = defaultdict(list)
    ready_at: dict[Node, int] = {}
    for kernel in fuse(graph):
        memory.place({name_of(node): node.shape for node in kernel.stores})
        level = max((ready_at.get(node, 0) for node in kernel.reads), default=0)
        for stage in _stages(kernel, memory, graph.dtype, in_one_block):
            levels[level] += stage
            level += 1
        ready_at.update(dict.fromkeys(kernel.stores, level))
    return [levels[level] for level in range(len(levels))]


def between_halves(trace: StepTrace, memory: Layout, *, in_one_block: bool = False) -> list[Level]:
    """What `adjust` needs beyond the sums: each table's gradient by id, and the norm."""
    merges: Level = []
    shapes = trace.gradient_shapes
    for name in trace.tables:
        shape = shapes[SUM + name] = memory.slots[VALUES + name].shape
        memory.place({SUM + name: shape, ("first ids", name): (shape[0], 1)})
        keys = VALUES + name, IDS + name, SUM + name, ("first ids", name)
        merges.append(merging(shape, *map(memory.pointer, keys)))
    levels = [merges] if merges else []
    if trace.measures:
        norm = trace_norm(shapes, trace.gradients.dtype)
        levels += levels_of(norm, memory, in_one_block=in_one_block)
    return levels


def updates_in_place(
    graph: Graph, memory: Layout, copies: Mapping[str, object], tables: Collection[str] = ()
) -> list[Task]:
    """`copies` has the keys of the inputs that are read from somewhere other than their own."""

    def array(node: Node) -> str:
        is_copied = node.op == "input" and node.detail in copies
        return memory.pointer(copies[node.detail] if is_copied else name_of(node))

    def task(kernel: Kernel) -> Task:
        loaded = {node.detail for node in kernel.loads}
        table = next((name for name in tables if SUM + name in loaded), None)
        if table is None:
            return elementwise(kernel, Statements(kernel, array, graph.dtype))

        def by_id(node: Node) -> str:
            """`row` counts the batch's rows, so a table is shifted to put the id's row there."""
            is_table = node.shape == kernel.shape and node.detail != SUM + table
            return f"({array(node)} + (id - row) * {node.shape[1]})" if is_table else array(node)

        code = f"""
            const long long id = (int){memory.pointer(("first ids", table))}[row];
            if (id >= 0) {{
                {Statements(kernel, by_id, graph.dtype).store(kernel.stores)}
            }}"""
        return each_element(memory.slots[SUM + table].shape, code)

    return list(map(task, fuse_in_place(graph)))


def _stages(kernel: Kernel, memory: Layout, dtype: str, in_one_block: bool) -> list[Level]:
    def array(node: Node) -> str:
        return memory.pointer(name_of(node))

    statements, head = Statements(kernel, array, dtype), kernel.head
    if head is None:
        return [[(row_pass if kernel.reductions else elementwise)(kernel, statements)]]
    if head.op in MOVES:
        return [[task] for task in move_stages(kernel, head, statements, array)]
    if _suits_blas(head, memory.members):
        product = BlasProduct(tuple(map(name_of, (*head.args, kernel.stores[0]))), head.detail)
        load = f"const real {variable(head)} = {array(kernel.stores[0])}[index];"
        return [[product] if kernel.is_bare else [product, elementwise(kernel, statements, load)]]

    total = Sum(head, memory.members, np.dtype(dtype).itemsize, in_one_block=in_one_block)
    if total.parts == 1:
        stores = [(variable(node), array(node)) for node in kernel.stores]
        return [[total.task(array, Tail(statements.compute(kernel.stores, [head]), stores))]]
    size = total.rows * total.columns
    memory.place({("parts", head): (total.parts, size)})
    parts = memory.pointer(("parts", head))
    own_part = Tail("", [(variable(head), f"({parts} + (size_t)part * {size})")])
    add_up = f"""
        real {variable(head)} = 0;
        for (size_t part = 0; part < {total.parts}; ++part)
            {variable(head)} += {parts}[part * {size} + index];"""
    return [[total.task(array, own_part)], [elementwise(kernel, statements, add_up)]]


def _suits_blas(head: Node, members: int) -> bool:
    if head.op != "matmul" or members > 1:  # cuBLAS would be a call for each member
        return False
    rows, columns, depth = product_sizes(head)
    return rows * columns * depth >= _BLAS_WORK
