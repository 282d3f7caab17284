"""A job as one CUDA module: its step, its evaluation and its updates."""

import functools

import numpy as np

from gpunn.engines.cuda.call import CallFormat
from gpunn.engines.cuda.levels import Level, between_halves, levels_of, updates_in_place
from gpunn.engines.cuda.memory import Layout
from gpunn.engines.cuda.module import Launch, Module
from gpunn.engines.cuda.tasks import THREADS, WARP, Task, each_element, on_one_thread
from gpunn.engines.trace.capture import StepTrace
from gpunn.engines.trace.ir import SCALAR, Graph

_SHARED_BYTES = 48 * 2**10  # what a block may have on any GPU


class Program:
    def __init__(self, step: StepTrace, evaluation: StepTrace | None, members: int) -> None:
        dtype = step.gradients.dtype
        self.call = CallFormat(dtype, members, has_keys="key" in _inputs(step.gradients))
        self.module = module = Module(dtype, members, "Call* call", self.call.declarations)
        module.memory.place(step.variables | {("amount", name): SCALAR for name in step.updates})
        self.training = Steps(step, module)
        self.evaluation = Steps(evaluation, module) if evaluation else None
        self.updates = {
            name: module.add_tasks(
                "compute", updates_in_place(graph, module.memory, {"rate": ("amount", name)})
            )
            for name, graph in step.updates.items()
        }


class Steps:
    """A step as launches, and `all_at_once` if a member is small enough for one block."""

    def __init__(self, trace: StepTrace, module: Module) -> None:
        self.trace, self._module = trace, module
        # Other tasks of `adjust` may be writing these, so it reads them from copies.
        self._copies = {name: ("copy", name) for name in [*trace.scalars, "rate"]}
        memory = module.memory
        self._place_batch(memory)
        gather = self._gather(memory, "const int cursor = call->cursors[member];")
        self.gradients = [
            module.add_tasks("gather", gather),
            *module.add_levels(levels_of(trace.gradients, memory)),
            *module.add_levels(between_halves(trace, memory)),
        ]
        adjust = self._adjust(memory, "const int cursor = call->cursors[member]++;")
        self.adjust = module.add_tasks("adjust", adjust)
        self.all_at_once = self._in_one_block()

    def _place_batch(self, memory: Layout) -> None:
        memory.place(self.trace.rows | dict.fromkeys(self._copies.values(), SCALAR))

    def _gather(self, memory: Layout, find_cursor: str = "") -> list[Task]:
        """Copy in the batch, where an absent row is the first with no weight, and the scalars."""
        trace, array, tasks = self.trace, memory.pointer, []
        for name in "x", "y", "weight":
            value, position = f"call->{name}[picked * {trace.rows[name][1]} + column]", ""
            if name == "weight":
                value = f"batch[row] < 0 ? 0 : {value}"
                position = f"((unsigned*){array('position')})[row] = row;"
            code = f"""
                {find_cursor}
                const int* const batch =
                    call->order + member * call->member_stride + cursor * call->step_stride;
                const size_t picked = batch[row] >= 0 ? batch[row] : max(batch[0], 0);
                {array(name)}[index] = {value};
                {position}"""
            tasks.append(each_element(trace.rows[name], code))
        lines = [find_cursor, f"*{array(('copy', 'rate'))} = call->step(cursor).rate;"]
        lines += [f"*{array(('copy', name))} = *{array(name)};" for name in trace.scalars]
        if "key" in _inputs(trace.gradients):
            lines.append(f"*(unsigned*){array('key')} = call->step(cursor).keys[member];")
        return [*tasks, on_one_thread(lines)]

    def _adjust(self, memory: Layout, find_cursor: str = "") -> list[Task]:
        totals, members = self.trace.totals, self._module.memory.members
        lines = [
            find_cursor,
            "const size_t entry = call->step(cursor).entry;",
            "const bool goes_on = cursor && call->step(cursor - 1).entry == entry;",
            f"double* const log = call->log + (entry * {members} + member) * {len(totals)};",
        ]
        lines += [
            f"log[{index}] = (goes_on ? log[{index}] : 0) + *{memory.pointer(name)};"
            for index, name in enumerate(totals)
        ]
        updates = updates_in_place(self.trace.adjust, memory, self._copies, self.trace.tables)
        return [*updates, on_one_thread(lines)]

    def _in_one_block(self) -> Launch | None:
        """The same tasks in turn, in shared memory, with a barrier for each launch."""
        trace, memory = self.trace, Layout("shared", members=1, alignment=1)
        used = _inputs(trace.gradients) | _inputs(trace.adjust) | trace.adjust.outputs.keys()
        variables = {name: shape for name, shape in trace.variables.items() if name in used}
        memory.place(variables)
        self._place_batch(memory)
        levels = levels_of(trace.gradients, memory, in_one_block=True)
        levels += between_halves(trace, memory, in_one_block=True)
        if memory.size * np.dtype(self._module.dtype).itemsize > _SHARED_BYTES:
            return None

        def copy(name: str, source: Layout, target: Layout) -> str:
            return f"""
                for (int i = threadIdx.x; i < {memory.slots[name].size}; i += THREADS)
                    {target.pointer(name)}[i] = {source.pointer(name)}[i];"""

        levels = [[*self._gather(memory)], *levels, [*self._adjust(memory)]]
        body = f"""
            {"".join(copy(name, self._module.memory, memory) for name in variables)}
            __syncthreads();
            for (int cursor = 0, steps = call->steps; cursor < steps; ++cursor) {{
                {"".join(map(_in_turn, levels))}
            }}
            {"".join(copy(name, memory, self._module.memory) for name in trace.adjust.outputs)}"""
        return self._module.add_kernel("steps", 1, memory.size, body)


def _in_turn(level: Level) -> str:
    """Each task starts at another warp, so that small ones run side by side."""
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
