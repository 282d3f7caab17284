"""The compiled CUDA engine, a batch at a time. A step is one upload and one graph, with no wait.

Work goes to the caller's current stream, so it keeps its order with the caller's own.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from gpunn.backend.arrays import as_dense
from gpunn.backend.device import Device, cupy
from gpunn.engines.base import Job, Stacked
from gpunn.engines.cuda.engine import CudaEngine
from gpunn.engines.cuda.forward import CompiledForward
from gpunn.engines.cuda.loaded import LoadedModule
from gpunn.engines.cuda.memory import upload, variables_layout
from gpunn.engines.cuda.program import program_for
from gpunn.engines.cuda.uploads import Uploads
from gpunn.engines.forward import FEW_ROWS
from gpunn.engines.stepper import CompiledStepper
from gpunn.interface import Array, Forward

_NO_WEIGHTS = np.ones(1)


class _Step:
    """A step for one size of batch, on the variables that all sizes share."""

    def __init__(self, job: Job, device: Device, variables: Array) -> None:
        CudaEngine(job, device)  # it checks the module, on variables of its own
        program = program_for(job)
        self.loaded = LoadedModule(program.module, device, variables)
        if job.precision == "mixed":
            self.loaded.allow_tf32()
        self._uploads = Uploads(job, program.call)
        self._launches = program.training.launches
        self._totals = len(program.training.trace.totals)
        stream = cupy().cuda.Stream(non_blocking=True)  # the default one cannot capture
        self._graph = self.loaded.captured(self._launches, stream, self._uploads.on_device)

    def queue(self, batch: list[Array], rate: float, key: int, stream: Any) -> Array:
        log = cupy().ndarray(self._totals, np.float64)
        self._uploads.send(batch, log, rate, key, stream)
        if self._graph:
            self._graph.launch(stream)
        else:
            self.loaded.launch(self._launches, self._uploads.on_device)
        return log


class CudaStepper(CompiledStepper):
    is_synchronous = False

    def __init__(self, job: Job, device: Device) -> None:
        super().__init__(job)
        self._device = device
        self._dtype = job.dtype
        shapes = job.variable_shapes
        parameter_shapes = {name: shapes[name] for name in job.parameters}
        self._parameters_end = variables_layout(parameter_shapes, members=1).size
        self._layout = variables_layout(shapes, members=1)
        with device.current():
            self._stream = cupy().cuda.get_current_stream()
            self._variables = cupy().zeros(self._layout.size, job.dtype)
        self._views = {name: self._layout.view(self._variables, name) for name in shapes}
        self._steps: dict[tuple[int, int], _Step] = {}
        self._forwards: dict[tuple[int, bool], CompiledForward] = {}

    def step(self, x: Array, y: Array, weight: Array | None, rate: float, key: int) -> Any:
        with self._device.current():
            stream = self._follow_stream()
            step = self._step_for(self._capacity_for(len(y)), y.shape[1])
            # The host's arrays stay there, to be uploaded together.
            batch = [
                array if isinstance(array, np.ndarray) else self._on_device(array)
                for array in (as_dense(x), y, _NO_WEIGHTS if weight is None else weight)
            ]
            return step.queue(batch, rate, key, stream)

    def map(self, function: Forward, x: Array) -> Array:
        with self._device.current():
            self._follow_stream()
            key = id(function), x.shape[0] <= FEW_ROWS
            if key not in self._forwards:
                self._check_before_map(function, x.shape[1])
                self._forwards[key] = CompiledForward(
                    function, [self._job.first_member], x.shape, self._device, self._variables
                )
            return self._forwards[key](self._on_device(x))[0]

    def read(self, names: Iterable[str]) -> Stacked:
        with self._device.current():
            self._follow_stream()
            return {name: self._views[name].get() for name in names}

    def write(self, values: Stacked) -> None:
        with self._device.current():
            self._follow_stream()
            upload([(self._views[name], array) for name, array in values.items()])

    def parameter_blocks(self) -> list[Array]:
        with self._device.current():
            self._follow_stream()
            return [self._variables[: self._parameters_end]]

    def _follow_stream(self) -> Any:
        """Return the current stream. If it is a new one, it first waits for our earlier work."""
        stream = cupy().cuda.get_current_stream()
        if stream.ptr != self._stream.ptr:
            stream.wait_event(self._stream.record())
            self._stream = stream
        return stream

    def _on_device(self, array: Array) -> Array:
        if isinstance(array, np.ndarray):
            return self._device.put(array.astype(self._dtype, copy=False))
        return self._device.put(array).astype(self._dtype, copy=False)

    def _step_for(self, capacity: int, targets: int) -> _Step:
        if (capacity, targets) not in self._steps:
            step = _Step(self._job_for_step(capacity, targets), self._device, self._variables)
            self._steps[capacity, targets] = step
            self._note_precision(step.loaded.precision)
        return self._steps[capacity, targets]
