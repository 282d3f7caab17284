"""The compiled CUDA engine, a batch at a time. A step is one upload and one graph, with no wait.

Work goes to the caller's current stream, so it keeps its order with the caller's own. Every module
for a job has the variables at the start of its memory, so they all share one arena.
"""

import contextlib
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from gpunn.backend.arrays import as_dense
from gpunn.backend.device import CPU, Device, cupy, device_of
from gpunn.engines.base import ABSENT, Block, Job, Stacked
from gpunn.engines.cuda.engine import CudaEngine
from gpunn.engines.cuda.forward import FEW_ROWS, CompiledForward
from gpunn.engines.cuda.loaded import LoadedModule
from gpunn.engines.cuda.memory import Layout
from gpunn.engines.cuda.program import generate
from gpunn.engines.stepper import FixedCode, capacity_for
from gpunn.engines.trace.capture import trace_step
from gpunn.interface import Array, Forward

_MOST_QUEUED = 64  # uploads; the host waits only if it is so far ahead of the device
_RECORD_BYTES = 256  # room for a call of one step
_ONE_ENTRY = np.zeros(1, int)


class _Batch:
    """A module for one size of batch, and the device's end of its upload."""

    def __init__(self, job: Job) -> None:
        self.program = generate(trace_step(job, job.batch), None, 1)
        steps = self.program.training
        self.launches = (
            [steps.all_at_once] if steps.all_at_once else [*steps.gradients, steps.adjust]
        )
        widths = {"weight": 1, "y": job.targets, "x": job.inputs}
        fields = [("call", "u1", _RECORD_BYTES), ("order", "i4", (1, 1, job.batch))]
        fields += [(name, job.dtype.str, (job.batch, width)) for name, width in widths.items()]
        self.record = np.dtype(fields, align=True)
        self.upload = cupy().empty(self.record.itemsize, np.uint8)
        self.loaded: LoadedModule | None = None
        self.graph: Any = None

    def on_device(self, name: str) -> Array:
        kind, offset = self.record.fields[name][:2]  # type: ignore[index]
        return cupy().ndarray(kind.shape, kind.base, self.upload.data + offset)


class CudaStepper:
    name, is_waiting = "compiled", False

    def __init__(self, job: Job, device: Device) -> None:
        self._job, self._device, self._layout = job, device, Layout("arena", members=1)
        self._layout.place({name: array.shape[1:] for name, array in job.parameters.items()})
        self._parameters_end = self._layout.size
        self._layout.place({name: array.shape[1:] for name, array in job.state.items()})
        with device.current():
            self._stream = cupy().cuda.get_current_stream()
            self._arena = cupy().zeros(self._layout.size, job.dtype)
        self._code = FixedCode(job)
        self._batches: dict[tuple[int, int], _Batch] = {}
        self._forwards: dict[tuple[Forward, bool], CompiledForward] = {}
        self._queued: deque[tuple[Any, Any]] = deque()  # events, and the memory that each frees

    def step(self, x: Array, y: Array, weight: Array | None, rate: float, key: int) -> Any:
        rows, dtype = len(y), self._job.dtype
        with self._in_order():
            batch = self._batch_for(capacity_for(rows, self._job.batch), y.shape[1])
            pinned = cupy().cuda.alloc_pinned_memory(batch.record.itemsize)
            record = np.frombuffer(pinned, batch.record, count=1)[0]
            record["order"][0, 0, :rows], record["order"][0, 0, rows:] = np.arange(rows), ABSENT
            arrays = {"x": as_dense(x), "y": y, "weight": 1 if weight is None else weight}
            for name, array in arrays.items():
                if device_of(array) == CPU:
                    record[name][:rows], arrays[name] = array, batch.on_device(name)
                else:
                    arrays[name] = self._device.put(array).astype(dtype, copy=False)
            log = cupy().empty(len(batch.program.training.trace.totals), np.float64)
            step = np.array([rate]), np.array([[key]], np.uint32), _ONE_ENTRY
            call = batch.program.call.pack(Block(**arrays), batch.on_device("order"), log, *step)
            record["call"][: call.size] = call
            size = batch.record.itemsize if device_of(x) == CPU else batch.record.fields["x"][1]  # type: ignore[index]
            self._send(pinned, batch.upload, size)
            self._launch(batch)
        return log

    def map(self, function: Forward, x: Array) -> Array:
        with self._in_order():
            key = function, x.shape[0] <= FEW_ROWS
            if key not in self._forwards:
                self._code.before_map(function, x.shape[1])
                # With the optimizer's state among its variables, it keeps clear of that.
                variables = {n: a[0] for n, a in (self._job.parameters | self._job.state).items()}
                forward = CompiledForward(function, [variables], x.shape, self._device)
                self._forwards[key] = forward
                self._make_room(forward.program.module.memory.size)
                forward.loaded.arena = self._arena
            x = self._device.put(x.astype(self._job.dtype, copy=False))
            return self._forwards[key](x)[0]

    def read(self, names: Iterable[str]) -> Stacked:
        with self._in_order():
            return {name: self._layout.view(self._arena, name).get() for name in names}

    def write(self, values: Stacked) -> None:
        with self._in_order():
            for name, array in values.items():
                self._layout.view(self._arena, name).set(
                    np.ascontiguousarray(array, self._job.dtype)
                )

    def parameter_blocks(self) -> list[Array]:
        with self._in_order():
            return [self._arena[: self._parameters_end]]

    @contextlib.contextmanager
    def _in_order(self) -> Iterator[None]:
        """If the caller has moved to another stream, that waits for our work on the last."""
        with self._device.current():
            if (stream := cupy().cuda.get_current_stream()).ptr != self._stream.ptr:
                stream.wait_event(self._stream.record())
                self._stream = stream
            yield

    def _batch_for(self, capacity: int, targets: int) -> _Batch:
        if (capacity, targets) not in self._batches:
            self._code.before_step(targets)
            job = replace(self._job, batch=capacity, targets=targets)
            CudaEngine(job, self._device)  # it checks the module, in memory of its own
            batch = _Batch(job)
            self._make_room(batch.program.module.memory.size)
            self._batches[capacity, targets] = batch
        return self._batches[capacity, targets]

    def _launch(self, batch: _Batch) -> None:
        if batch.loaded is None or batch.loaded.arena is not self._arena:
            batch.loaded = LoadedModule(batch.program.module, self._arena)
            stream = cupy().cuda.Stream(non_blocking=True)  # the default one cannot capture
            batch.graph = batch.loaded.captured(batch.launches, stream, batch.upload)
        if batch.graph:
            batch.graph.launch(self._stream)
        else:
            batch.loaded.launch(batch.launches, batch.upload)

    def _send(self, pinned: Any, target: Array, size: int) -> None:
        """Pinned memory must not be used again until the device has read it."""
        target.data.copy_from_host_async(pinned.ptr, size, self._stream)
        self._queued.append((self._stream.record(), pinned))
        if len(self._queued) > _MOST_QUEUED:
            event, _ = self._queued[0]
            if not event.done:
                event.synchronize()
            self._queued.popleft()

    def _make_room(self, size: int) -> None:
        if size <= self._arena.size:
            return
        arena = cupy().empty(size, self._job.dtype)
        arena[: self._layout.size] = self._arena[: self._layout.size]
        self._stream.synchronize()  # the old one may go back to another stream's pool
        self._arena = arena
        for forward in self._forwards.values():
            forward.loaded.arena = arena
