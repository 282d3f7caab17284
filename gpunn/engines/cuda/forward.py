"""A compiled feedforward of all members at once, for predicting on a GPU."""

import functools

import numpy as np

from gpunn.backend.device import Device, Host, cupy
from gpunn.engines.cuda.check import check_forward
from gpunn.engines.cuda.levels import Levels, slice_height
from gpunn.engines.cuda.loaded import LoadedModule
from gpunn.engines.cuda.module import Module
from gpunn.engines.cuda.tasks import copying, each_element
from gpunn.engines.forward import FEW_ROWS
from gpunn.engines.trace.capture import ForwardTrace, trace_forward
from gpunn.interface import Array, Forward

_MANY_ROWS = 8192  # a pass takes this many rows or FEW_ROWS, so two modules serve any input
_PASS_ELEMENTS = 2**25  # but it takes fewer, if its intermediate values would be more than this


class ForwardProgram:
    """The kernels of one pass, which takes a fixed number of the rows of `x`, from `start`."""

    def __init__(self, trace: ForwardTrace, members: int) -> None:
        parameters = "const real* x, real* result, long long start, long long rows"
        self.module = module = Module(trace.graph.dtype, members, trace.variables, parameters)
        memory = module.memory
        shape = trace.graph.outputs["result"].shape
        self.rows, self.outputs = shape
        memory.place({"x": trace.x})
        levels = Levels(memory, self.rows, slice_height(trace.graph, self.rows, members))
        # A short last pass repeats its last row, but does not store those results.
        source = f"x[min(start + row, rows - 1) * {trace.x[1]} + column]"
        load = copying(trace.x, source, f"{memory.pointer('x')}[index]", levels.height)
        levels.add_by_rows(load, stores=["x"])
        levels.add_graph(trace.graph)
        store = f"""
            if (start + row < rows)
                result[(member * rows + start) * {self.outputs} + index] =
                    {memory.pointer("result")}[index];"""
        levels.add_by_rows(each_element(shape, store, levels.height), stores=[], reads=["result"])
        self.launches = module.add_levels("forward", levels.in_order())


_generate = functools.lru_cache(maxsize=32)(ForwardProgram)


class CompiledForward:
    """A function from C-ordered rows on the current device to (members, rows, outputs).

    It keeps only the weights on the device, so any thread may call it, on any stream.
    """

    def __init__(
        self,
        forward: Forward,
        members: list[dict[str, Host]],
        shape: tuple[int, int],
        device: Device,
        variables: Array = None,
    ) -> None:
        """Given the `variables` of a job, it reads those, and `members` gives only their shapes."""
        first = members[0]
        stacked = _stacked(members)
        dtype = next(iter(first.values())).dtype
        pass_shape = _pass_rows(members, shape), shape[1]
        trace = trace_forward(forward, first, pass_shape, dtype)
        self._program = _generate(trace, len(members))
        self._device = device
        loaded = LoadedModule(self._program.module, device)

        def run(parameters: dict[str, Host], x: Host) -> Array:
            loaded.write(parameters)
            return self._run(loaded, device.put(x))

        loaded.check_once(lambda: check_forward(run, forward, stacked, trace.x))
        if variables is None:
            loaded.write(stacked)
            cupy().cuda.get_current_stream().synchronize()
        self._variables = loaded.variables if variables is None else variables

    def __call__(self, x: Array) -> Array:
        return self._run(LoadedModule(self._program.module, self._device, self._variables), x)

    def _run(self, loaded: LoadedModule, x: Array) -> Array:
        program = self._program
        rows = len(x)
        result = cupy().empty((program.module.memory.members, rows, program.outputs), x.dtype)
        for start in range(0, rows, program.rows):
            loaded.launch(program.launches, x, result, np.int64(start), np.int64(rows))
        return result


def _stacked(members: list[dict[str, Host]]) -> dict[str, Host]:
    if len(members) == 1:  # a view saves a copy
        return {name: array[None] for name, array in members[0].items()}
    return {name: np.stack([member[name] for member in members]) for name in members[0]}


def _pass_rows(members: list[dict[str, Host]], shape: tuple[int, int]) -> int:
    rows, inputs = shape
    elements_per_row = inputs + sum(array.shape[1] for array in members[0].values())
    rows_that_fit = _PASS_ELEMENTS // (len(members) * elements_per_row)
    return max(1, min(FEW_ROWS if rows <= FEW_ROWS else _MANY_ROWS, rows_that_fit))
