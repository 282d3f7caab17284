"""A job as one CUDA module: its step, its evaluation and its updates."""

import functools
import sys

import numpy as np

from gpunn.engines.base import Block, Job
from gpunn.engines.cuda.call import CallFormat
from gpunn.engines.cuda.levels import BlasProduct, Level, Levels, slice_height, stages_of
from gpunn.engines.cuda.memory import Layout
from gpunn.engines.cuda.module import Launch, Module
from gpunn.engines.cuda.tasks import SHARED_BYTES, THREADS, WARP, Task, copying, on_one_thread
from gpunn.engines.cuda.updates import merged_by_id, squared_norm, updates_in_place
from gpunn.engines.trace.capture import IDS, SUM, VALUES, StepTrace, trace_evaluation, trace_step
from gpunn.engines.trace.fusion import fuse
from gpunn.engines.trace.ir import SCALAR, Graph

_ALL_ROWS = sys.maxsize  # a task of this height has a single block
_PACK = 4  # arrays in shared memory are aligned for loads of this many elements


class Program:
    def __init__(self, step: StepTrace, evaluation: StepTrace | None, members: int) -> None:
        dtype = step.gradients.dtype
        self.call = CallFormat(dtype, members, has_keys="key" in _inputs(step.gradients))
        self.module = module = Module(
            dtype, members, step.variables, "Call* __restrict__ call", self.call.declarations
        )
        module.memory.place({("amount", name): SCALAR for name in step.updates})
        self.training = Steps(step, module)
        self.evaluation = Steps(evaluation, module) if evaluation else None
        self.updates = {
            name: module.add_tasks(
                "update", updates_in_place(graph, module.memory, {"rate": ("amount", name)})
            )
            for name, graph in step.updates.items()
        }


class Steps:
    """The launches for each half of a step.

    If a member's whole step fits in one block, the launch `all_at_once` takes a whole call.
    """

    def __init__(self, trace: StepTrace, module: Module) -> None:
        self.trace = trace
        self._module = module
        # Other tasks of `adjust` may be writing these, so it reads them from copies.
        self._copies = {name: ("copy", name) for name in [*trace.scalars, "rate"]}
        self.gradients = module.add_levels("gradients", self._first_half(module.memory))
        second_half = self._second_half(module.memory, "call->cursors[member]++")
        self.adjust = module.add_levels("adjust", second_half)
        self.all_at_once = self._in_one_block()
        self.launches: list[Launch | BlasProduct] = (
            [self.all_at_once] if self.all_at_once else [*self.gradients, *self.adjust]
        )

    def _first_half(self, memory: Layout) -> list[Level]:
        trace = self.trace
        rows = trace.rows["x"][0]
        cursor = "call->cursors[member]"
        levels = Levels(memory, rows, slice_height(trace.gradients, rows, memory.members))
        self._place_batch(memory, cursor)
        levels.add_by_rows(self._gather(memory, cursor, levels.height), stores=Block._fields)
        levels.add([[self._copy_scalars(memory, cursor)]], stores=self._copies.values())
        levels.add_graph(trace.gradients)
        for table in trace.tables:
            merge = merged_by_id(table, memory)
            levels.add([[merge]], stores=[SUM + table], reads=[VALUES + table, IDS + table])
        return levels.in_order()

    def _second_half(self, memory: Layout, cursor: str) -> list[Level]:
        trace = self.trace
        norm: list[Level] = [[*squared_norm(trace, memory)]] if trace.needs_norm else []
        updates = updates_in_place(trace.adjust, memory, self._copies, trace.tables)
        return [*norm, [self._log(memory, cursor), *updates]]

    def _place_batch(self, memory: Layout, cursor: str) -> None:
        memory.place({name: self.trace.rows[name] for name in Block._fields})
        memory.place(dict.fromkeys(self._copies.values(), SCALAR))
        memory.elsewhere["position"] = "Counting()"
        memory.elsewhere["key"] = f"(call->step({cursor}).keys + member)"

    def _gather(self, memory: Layout, cursor: str, height: int | None) -> Task:
        """Copy the batch in, as if x, y and the weights were one matrix."""
        rows, inputs = self.trace.rows["x"]
        targets = self.trace.rows["y"][1]
        arrays = ", ".join(map(memory.pointer, Block._fields))
        target = f"*cell({arrays}, {inputs}, {targets}, row, column)"
        source = f"call->batch_cell<{inputs}, {targets}>(member, {cursor}, row, column)"
        return copying((rows, inputs + targets + 1), source, target, height)

    def _copy_scalars(self, memory: Layout, cursor: str) -> Task:
        array = memory.pointer
        lines = [f"*{array(('copy', 'rate'))} = call->step({cursor}).rate;"]
        lines += [f"*{array(('copy', name))} = *{array(name)};" for name in self.trace.scalars]
        return on_one_thread(lines)

    def _log(self, memory: Layout, cursor: str) -> Task:
        totals = ", ".join(f"{memory.pointer(name)}[0]" for name in self.trace.totals)
        lines = [f"double totals[] = {{{totals}}};", f"call->add_to_log(totals, {cursor}, member);"]
        return on_one_thread(lines)

    def _levels_in_one_block(self, memory: Layout) -> list[Level]:
        trace = self.trace
        self._place_batch(memory, "cursor")
        levels: list[Level] = [
            [self._gather(memory, "cursor", _ALL_ROWS), self._copy_scalars(memory, "cursor")]
        ]
        for kernel in fuse(trace.gradients):
            levels += stages_of(kernel, memory, trace.gradients.dtype, _ALL_ROWS)
        levels += [[merged_by_id(table, memory)] for table in trace.tables]
        return levels + self._second_half(memory, "cursor")

    def _in_one_block(self) -> Launch | None:
        """Add a kernel that runs every level in turn, in shared memory, if all of it fits there."""
        trace = self.trace
        memory = Layout("own", members=1, alignment=_PACK)
        used = _inputs(trace.gradients) | _inputs(trace.adjust) | trace.adjust.outputs.keys()
        variables = {name: shape for name, shape in trace.variables.items() if name in used}
        memory.place(variables)
        levels = self._levels_in_one_block(memory)
        shared = max(task.shared for level in levels for task in level if isinstance(task, Task))
        if (memory.size + shared) * np.dtype(self._module.dtype).itemsize > SHARED_BYTES:
            return None

        def copy(name: str, source: Layout, target: Layout) -> str:
            return f"""
                #pragma unroll 1
                for (int i = threadIdx.x; i < {memory.slots[name].size}; i += THREADS)
                    {target.pointer(name)}[i] = {source.pointer(name)}[i];"""

        body = f"""
            __shared__ __align__(16) real own[{memory.size}];
            {"".join(copy(name, self._module.memory, memory) for name in variables)}
            __syncthreads();
            for (int cursor = 0, steps = call->steps; cursor < steps; ++cursor) {{
                {"".join(map(_in_turn, levels))}
            }}
            {"".join(copy(name, memory, self._module.memory) for name in trace.adjust.outputs)}"""
        return self._module.add_kernel("steps", 1, shared, body)


def _in_turn(level: Level) -> str:
    """Run a level in one block. Each task starts at another warp, so small ones overlap."""
    loops = [
        f"""
        #pragma unroll 1
        for (int block = 0; block < {task.blocks}; ++block) {{
            const int thread = (threadIdx.x + {index * WARP % THREADS}) % THREADS;
            {task.code}
        }}"""
        for index, task in enumerate(level)
        if isinstance(task, Task)
    ]
    return "".join(loops) + "\n__syncthreads();"


def _inputs(graph: Graph) -> set[str]:
    return {node.detail for node in graph.live() if node.op == "input"}


generate = functools.lru_cache(maxsize=32)(Program)


def program_for(job: Job) -> Program:
    evaluation = trace_evaluation(job, job.batch) if job.evaluate else None
    return generate(trace_step(job, job.batch), evaluation, job.members)
