"""A compiled feedforward of all members at once, for predicting on a GPU."""

import functools

import numpy as np

from gpunn.backend.device import Device, Host, cupy
from gpunn.engines.cuda.check import check_forward
from gpunn.engines.cuda.levels import levels_of
from gpunn.engines.cuda.loaded import LoadedModule
from gpunn.engines.cuda.module import Module
from gpunn.engines.cuda.tasks import each_element
from gpunn.engines.trace.capture import ForwardTrace, trace_forward
from gpunn.interface import Array, Forward

FEW_ROWS, _MANY_ROWS = 256, 8192  # in a pass; two sizes, so that two modules serve any input
_PASS_CELLS = 2**25  # activations


class ForwardProgram:
    """One pass, over the rows of `x` from `start`."""

    def __init__(self, trace: ForwardTrace, members: int) -> None:
        parameters = "const real* x, real* result, long long start, long long rows"
        self.module = module = Module(trace.graph.dtype, members, parameters)
        memory, shape = module.memory, trace.graph.outputs["result"].shape
        self.rows, self.outputs = shape
        memory.place(trace.variables)
        memory.place({"x": trace.x}, is_common=True)
        levels = levels_of(trace.graph, memory)
        # A short last pass repeats its last row, and those results go no further.
        load = f"""
            if (member == 0)
                {memory.pointer("x")}[index] =
                    x[min(start + row, rows - 1) * {trace.x[1]} + column];"""
        store = f"""
            if (start + row < rows)
                result[(member * rows + start) * {self.outputs} + index] =
                    {memory.pointer("result")}[index];"""
        self.launches = [
            module.add_tasks("gather", [each_element(trace.x, load)]),
            *module.add_levels(levels),
            module.add_tasks("store", [each_element(shape, store)]),
        ]


_generate = functools.lru_cache(maxsize=32)(ForwardProgram)


class CompiledForward:
    """Call it with C-ordered rows on the current device, for (members, rows, outputs)."""

    def __init__(
        self,
        forward: Forward,
        members: list[dict[str, Host]],
        shape: tuple[int, int],
        device: Device,
    ) -> None:
        stacked = {name: np.stack([own[name] for own in members]) for name in members[0]}
        cells = shape[1] + sum(len(array) * array.shape[2] for array in stacked.values())
        rows = FEW_ROWS if shape[0] <= FEW_ROWS else _MANY_ROWS
        rows = max(1, min(rows, _PASS_CELLS // cells))
        dtype = next(iter(stacked.values())).dtype
        trace = trace_forward(forward, members[0], (rows, shape[1]), dtype)
        self.program, self._members = _generate(trace, len(members)), len(members)
        self.loaded = loaded = LoadedModule(module := self.program.module)

        def run(parameters: dict[str, Host], x: Host) -> Array:
            loaded.write(parameters)
            return self(device.put(x))

        loaded.check_once(
            device, lambda: check_forward(run, forward, stacked, trace.x, module.uses_blas)
        )
        loaded.write(stacked)

    def __call__(self, x: Array) -> Array:
        result = cupy().empty((self._members, len(x), self.program.outputs), x.dtype)
        for start in range(0, len(x), self.program.rows):
            self.loaded.launch(self.program.launches, x, result, np.int64(start), np.int64(len(x)))
        return result
