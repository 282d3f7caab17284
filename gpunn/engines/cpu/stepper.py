"""The compiled CPU engine, a batch at a time. A call copies its rows in, and makes one native call.

Every program for a job has the variables at the start of its memory, so they all share one block.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from gpunn.backend.arrays import is_sparse
from gpunn.backend.device import Host
from gpunn.engines.base import ABSENT, Job, Stacked
from gpunn.engines.cpu.engine import as_csr_arrays, compiled_step, host_target
from gpunn.engines.cpu.forward import ForwardCall, compile_forward, tile_for
from gpunn.engines.cpu.gather import Call
from gpunn.engines.cpu.layout import Layout, aligned_zeros
from gpunn.engines.cpu.pool import NativePool
from gpunn.engines.stepper import CompiledStepper
from gpunn.engines.threads import default_threads
from gpunn.engines.trace.capture import trace_forward, trace_step
from gpunn.engines.trace.ir import Graph, product_sizes
from gpunn.interface import Array, Forward

_THREAD_WORK = 2**20  # with fewer multiply-adds, a thread costs more to wake than it saves
_STAGED_TILES = 8  # each task maps up to this many tiles of rows in one native call
_STAGED_BYTES = 2**22  # but fewer, if their inputs and results would take more memory than this


class _Batch:
    """A compiled step, and the arrays that it reads its rows from."""

    def __init__(self, job: Job, threads: int) -> None:
        work = _multiply_adds(trace_step(job, job.batch).gradients)
        threads = max(1, min(threads, work // _THREAD_WORK))
        self.split, self.program = compiled_step(job, threads)
        self.x = np.zeros((job.batch, 0 if job.is_sparse else job.inputs), job.dtype)
        self.y = np.zeros((job.batch, job.targets), job.dtype)
        self.weight = np.zeros((job.batch, 1), job.dtype)
        self.order = np.zeros(job.batch, np.int32)
        self.rate = np.zeros(1, job.dtype)
        self.key = np.zeros(1, np.uint32)
        self.log = np.zeros(len(self.program.trace.totals), job.dtype)
        call = Call(
            x=self.x.ctypes.data,
            y=self.y.ctypes.data,
            weight=self.weight.ctypes.data,
            order=self.order.ctypes.data,
            rates=self.rate.ctypes.data,
            keys=self.key.ctypes.data,
            log=self.log.ctypes.data,
        )
        self.call = np.array(call, np.int64)
        self.run: Callable[[], None]


class _SparseRows:
    """Stands in for a batch's x. Assigning to it only points the Call at the rows."""

    def __init__(self, batch: _Batch) -> None:
        self._batch = batch

    def __setitem__(self, everything: Any, x: Array) -> None:
        self._arrays = as_csr_arrays(x, self._batch.y.dtype)  # they must outlive the native call
        self._batch.call[:3] = [array.ctypes.data for array in self._arrays]  # x, columns, starts


class _Mapper:
    """A compiled function of rows, and the arrays that they pass through."""

    def __init__(self, function: Forward, job: Job, tile: int, width: int, threads: int) -> None:
        trace = trace_forward(function, job.first_member, (tile, width), job.dtype)
        self.tasks = threads if _multiply_adds(trace.graph) >= _THREAD_WORK else 1
        self.program = compile_forward(trace, host_target(job.dtype.itemsize), self.tasks)
        tile_bytes = tile * (width + self.program.outputs) * job.dtype.itemsize
        tiles = min(_STAGED_TILES * self.tasks, _STAGED_BYTES // tile_bytes)
        self.capacity = tile * max(self.tasks, tiles)
        self.x = np.zeros((self.capacity, width), job.dtype)
        self.result = np.zeros((self.capacity, self.program.outputs), job.dtype)
        self.private = aligned_zeros(self.tasks, self.program.caller.private.size, job.dtype)
        addresses = self.private.ctypes.data, self.x.ctypes.data, self.result.ctypes.data
        self.call = np.array(ForwardCall(*addresses, rows=0), np.int64)
        self.run: Callable[[], None]


class CpuStepper(CompiledStepper):
    is_synchronous = True

    def __init__(self, job: Job, threads: int | None) -> None:
        super().__init__(job)
        self._threads = threads or default_threads()
        target = host_target(job.dtype.itemsize)
        self._pool = NativePool(self._threads, target)
        self._layout = Layout(target)
        for name, array in job.parameters.items():
            self._layout.place(name, array.shape[1:])
        self._parameters_end = self._layout.size
        for name, array in job.state.items():
            self._layout.place(name, array.shape[1:])
        self._memory = np.zeros((1, 0), job.dtype)
        self._make_room(self._layout.size)
        self._batches: dict[tuple[int, int, bool], _Batch] = {}
        self._mappers: dict[tuple[Forward, int], _Mapper] = {}
        # Most calls are like the one before, so its views are kept. They are in plain tuples,
        # which unpack fastest, since a small step takes only a few microseconds.
        self._latest_form: Any = None
        self._latest_step: Any = None
        self._latest_maps: dict[int, Any] = {}

    def step(self, x: Array, y: Array, weight: Array | None, rate: float, key: int) -> Any:
        form = y.shape, type(x), weight is None
        if form != self._latest_form:
            self._latest_form = None  # in case the next line fails halfway
            self._latest_step = self._views_for_step(x, y)
            self._latest_form = form
        staged_x, staged_y, staged_weight, rates, keys, run, log = self._latest_step
        staged_x[...] = x
        staged_y[...] = y
        if weight is not None:
            staged_weight[...] = weight
        rates[0] = rate
        keys[0] = key
        run()
        return log.tolist()

    def map(self, function: Forward, x: Array) -> Array:
        shape, staged_x, run, result = self._latest_maps.get(id(function), (None,) * 4)
        if shape != x.shape:
            return self._map_in_chunks(function, x)
        staged_x[...] = x
        run()
        return result.copy()

    def read(self, names: Iterable[str]) -> Stacked:
        return {name: self._views[name].copy() for name in names}

    def write(self, values: Stacked) -> None:
        for name, array in values.items():
            self._views[name][...] = array

    def parameter_blocks(self) -> list[Array]:
        return [self._memory[0, : self._parameters_end]]

    def _batch_for(self, capacity: int, targets: int, has_sparse_x: bool) -> _Batch:
        key = capacity, targets, has_sparse_x
        if key not in self._batches:
            job = replace(self._job_for_step(capacity, targets), is_sparse=has_sparse_x)
            batch = _Batch(job, self._threads)
            self._make_room(batch.program.size)
            batch.run = self._prepared(batch.program.work, batch.split.threads, batch.call)
            self._batches[key] = batch
            self._note_precision(batch.program.precision)
        return self._batches[key]

    def _views_for_step(self, x: Array, y: Host) -> tuple[Any, ...]:
        """Set a batch up for this many rows, each of weight 1, and return what `step` unpacks."""
        rows, targets = y.shape
        batch = self._batch_for(self._capacity_for(rows), targets, is_sparse(x))
        batch.order[:rows] = np.arange(rows)
        batch.order[rows:] = ABSENT
        batch.weight[:rows] = 1
        return (
            _SparseRows(batch) if is_sparse(x) else batch.x[:rows],
            batch.y[:rows],
            batch.weight[:rows],
            batch.rate.data,  # a memoryview is quicker than an array for single numbers
            batch.key.data,
            batch.run,
            batch.log.data,
        )

    def _mapper_for(self, function: Forward, tile: int, width: int) -> _Mapper:
        if (function, tile) not in self._mappers:
            self._check_before_map(function, width)
            mapper = _Mapper(function, self._job, tile, width, self._threads)
            mapper.run = self._prepared(mapper.program.work, mapper.tasks, mapper.call)
            self._mappers[function, tile] = mapper
        return self._mappers[function, tile]

    def _map_in_chunks(self, function: Forward, x: Array) -> Array:
        """Map any number of rows. If they fit in one chunk, keep its views for the next call."""
        rows, width = x.shape
        mapper = self._mapper_for(function, tile_for(rows), width)
        self._latest_maps.pop(id(function), None)
        result = np.empty((rows, mapper.program.outputs), self._job.dtype)
        for start in range(0, rows, mapper.capacity):
            chunk = x[start : start + mapper.capacity]
            count = chunk.shape[0]
            mapper.call[ForwardCall._fields.index("rows")] = count
            mapper.x[:count] = chunk
            mapper.run()
            result[start : start + count] = mapper.result[:count]
        if 0 < rows <= mapper.capacity:
            views = x.shape, mapper.x[:rows], mapper.run, mapper.result[:rows]
            self._latest_maps[id(function)] = views
        return result

    def _prepared(self, work: Callable[..., None], threads: int, call: Host) -> Callable[[], None]:
        return self._pool.prepare(work, threads, self._memory.ctypes.data, call.ctypes.data)

    def _make_room(self, size: int) -> None:
        """Grow the memory to at least `size` elements, keeping the variables."""
        if size <= self._memory.size:
            return
        memory = aligned_zeros(1, size, self._job.dtype)
        variables = self._memory[:, : self._layout.size]
        memory[:, : variables.size] = variables
        self._memory = memory
        self._views = {name: slot.view(memory) for name, slot in self._layout.slots.items()}
        self._pool.move(memory.ctypes.data)


def _multiply_adds(graph: Graph) -> int:
    return sum(math.prod(product_sizes(node)) for node in graph.live() if node.op == "matmul")
