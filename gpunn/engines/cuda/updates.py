"""The second half of a step, as tasks: merging tables' gradients, the norm, and `adjust`."""

from collections.abc import Collection, Mapping
from itertools import accumulate

from gpunn.engines.cuda.expressions import Statements
from gpunn.engines.cuda.memory import Layout
from gpunn.engines.cuda.moves import merging
from gpunn.engines.cuda.tasks import THREADS, WARP, Task, each_element, elementwise
from gpunn.engines.integers import ceil_div
from gpunn.engines.trace.capture import IDS, SUM, VALUES, StepTrace
from gpunn.engines.trace.fusion import Kernel, fuse_in_place
from gpunn.engines.trace.ir import Graph, Node, name_of
from gpunn.interface import NORM_UNIT, SQUARED_NORM

_NORM_PARTS = 64  # the norm has about this many parts at most, since each thread adds them all up
_NORM_PART = 16 * THREADS  # the fewest squares that are worth a block


def merged_by_id(table: str, memory: Layout) -> Task:
    """Merge a table's gradient, so that each id in the batch has one row."""
    shape = memory.slots[VALUES + table].shape
    memory.place({SUM + table: shape, ("first ids", table): (shape[0], 1)})
    keys = VALUES + table, IDS + table, SUM + table, ("first ids", table)
    return merging(shape, *map(memory.pointer, keys))


def squared_norm(trace: StepTrace, memory: Layout) -> list[Task]:
    """Each block sums some of one gradient's squares. Whatever reads the norm adds those up."""
    names = [*trace.gradient_shapes, *(SUM + table for table in trace.tables)]
    sizes = [memory.slots[name].size for name in names]
    part = max(_NORM_PART, ceil_div(sum(sizes), _NORM_PARTS))
    counts = [ceil_div(size, part) for size in sizes]
    key = "norm parts", sum(counts)
    memory.place({key: (1, sum(counts))})
    memory.elsewhere[SUM + SQUARED_NORM] = f"Total<{sum(counts)}>{{{memory.pointer(key)}}}"

    def task(name: str, size: int, blocks: int, first: int) -> Task:
        code = f"""
            real total = 0;
            #pragma unroll 16
            for (size_t at = block * THREADS + thread; at < {size}; at += {blocks * THREADS}) {{
                const real value = {memory.pointer(name)}[at] * (1 / (real){int(NORM_UNIT)});
                total += value * value;
            }}
            for (int gap = {WARP // 2}; gap; gap /= 2)
                total += __shfl_xor_sync(0xffffffffu, total, gap);
            if (thread % {WARP} == 0) shared[thread / {WARP}] = total;
            __syncthreads();
            if (thread == 0)
                {memory.pointer(key)}[{first} + block] = Total<{THREADS // WARP}>{{shared}}[0];
            __syncthreads();"""
        return Task(blocks, code, THREADS // WARP)

    firsts = accumulate(counts, initial=0)
    return list(map(task, names, sizes, counts, firsts))


def updates_in_place(
    graph: Graph, memory: Layout, copies: Mapping[str, object], tables: Collection[str] = ()
) -> list[Task]:
    """Return an elementwise graph's tasks. An input in `copies` is read from its copy."""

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
