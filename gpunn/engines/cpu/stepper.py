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
from gpunn.engines.cpu.team import Team
from gpunn.engines.stepper import FixedCode, capacity_for
from gpunn.engines.threads import default_threads
from gpunn.engines.trace.capture import trace_forward, trace_step
from gpunn.engines.trace.ir import Graph, product_sizes
from gpunn.interface import Array, Forward

_THREAD_WORK = 2**20  # multiply-adds; with fewer, waking a thread does not repay
_STAGED_BYTES = 2**22


class _Batch:
    """A compiled step, and the arrays that it reads its rows from."""

    def __init__(self, job: Job, threads: int) -> None:
        threads = min(threads, _work(trace_step(job, job.batch).gradients) // _THREAD_WORK)
        self.split, self.program = compiled_step(job, max(1, threads))
        widths = 0 if job.is_sparse else job.inputs, job.targets, 1
        self.x, self.y, self.weight = (np.zeros((job.batch, n), job.dtype) for n in widths)
        self.order = np.zeros(job.batch, np.int32)
        self.rate, self.key = np.zeros(1, job.dtype), np.zeros(1, np.uint32)
        self.log = np.zeros(len(self.program.trace.totals), job.dtype)
        rows = (array.ctypes.data for array in (*[self.x] * 3, self.y, self.weight, self.order))
        self.call = np.array([*rows, 0, *(a.ctypes.data for a in (self.rate, self.key, self.log))])
        assert len(self.call) == len(Call._fields)
        self.run: Callable[[], None]


class _SparseRows:
    """It is assigned to as a batch's own x is, but only points the step at the rows."""

    def __init__(self, batch: _Batch) -> None:
        self._batch = batch

    def __setitem__(self, everything: Any, x: Array) -> None:
        self._arrays = as_csr_arrays(x, self._batch.y.dtype)
        self._batch.call[:3] = [array.ctypes.data for array in self._arrays]


class _Mapper:
    """A compiled function of rows, and the arrays that they pass through."""

    def __init__(self, function: Forward, job: Job, tile: int, width: int, threads: int) -> None:
        parameters = {name: array[0] for name, array in job.parameters.items()}
        trace = trace_forward(function, parameters, (tile, width), job.dtype)
        self.tasks = threads if _work(trace.graph) >= _THREAD_WORK else 1
        self.program = compile_forward(trace, host_target(job.dtype.itemsize), self.tasks)
        row_bytes = (width + self.program.outputs) * job.dtype.itemsize
        self.capacity = tile * max(
            self.tasks, min(8 * self.tasks, _STAGED_BYTES // (row_bytes * tile))
        )
        self.x = np.zeros((self.capacity, width), job.dtype)
        self.result = np.zeros((self.capacity, self.program.outputs), job.dtype)
        self.private = aligned_zeros(self.tasks, self.program.caller.private.size, job.dtype)
        addresses = (array.ctypes.data for array in (self.private, self.x, self.result))
        self.call = np.array([*addresses, 0])
        self.run: Callable[[], None]


class CpuStepper:
    name, is_waiting = "compiled", True

    def __init__(self, job: Job, threads: int | None) -> None:
        self._job, self._threads = job, threads or default_threads()
        target = host_target(job.dtype.itemsize)
        self._team, self._layout = Team(self._threads, target), Layout(target)
        for name, array in job.parameters.items():
            self._layout.place(name, array.shape[1:])
        self._parameters_end = self._layout.size
        for name, array in job.state.items():
            self._layout.place(name, array.shape[1:])
        self._memory = np.zeros((1, 0), job.dtype)
        self._make_room(self._layout.size)
        self._code = FixedCode(job)
        self._batches: dict[tuple[int, int, bool], _Batch] = {}
        self._mappers: dict[tuple[Forward, int], _Mapper] = {}
        # Most calls are like the one before, so that one's arrays are kept at hand.
        self._latest_form: Any = None
        self._latest_step: Any = None
        self._latest_maps: dict[int, Any] = {}

    @property
    def precision(self) -> str:
        is_mixed = any(batch.program.precision == "mixed" for batch in self._batches.values())
        return "mixed" if is_mixed else "full"

    def step(self, x: Array, y: Array, weight: Array | None, rate: float, key: int) -> Any:
        if (form := (y.shape, type(x), weight is None)) != self._latest_form:
            self._latest_form = None
            self._latest_step, self._latest_form = self._ready_for(x, y), form
        own_x, own_y, own_weight, rates, keys, run, log = self._latest_step
        own_x[...] = x
        own_y[...] = y
        if weight is not None:
            own_weight[...] = weight
        rates[0], keys[0] = rate, key
        run()
        return log.tolist()

    def map(self, function: Forward, x: Array) -> Array:
        latest = self._latest_maps.get(id(function))
        if latest is None or latest[0] != x.shape:
            return self._map_anew(function, x)
        _, own_x, run, result = latest
        own_x[...] = x
        run()
        return result.copy()

    def read(self, names: Iterable[str]) -> Stacked:
        return {name: self._views[name].copy() for name in names}

    def write(self, values: Stacked) -> None:
        for name, array in values.items():
            self._views[name][...] = array

    def parameter_blocks(self) -> list[Array]:
        return [self._memory[0, : self._parameters_end]]

    def _ready_for(self, x: Array, y: Host) -> tuple[Any, ...]:
        rows, job = len(y), self._job
        form = capacity_for(rows, job.batch), y.shape[1], is_sparse(x)
        if form not in self._batches:
            self._code.before_step(y.shape[1])
            job = replace(job, batch=form[0], targets=form[1], is_sparse=form[2])
            batch = _Batch(job, self._threads)
            self._make_room(batch.program.size)
            batch.run = self._prepared(batch.program.work, batch.split.threads, batch.call)
            self._batches[form] = batch
        batch = self._batches[form]
        batch.order[:rows], batch.order[rows:], batch.weight[:rows] = np.arange(rows), ABSENT, 1
        own_x = _SparseRows(batch) if is_sparse(x) else batch.x[:rows]
        scalars = batch.rate.data, batch.key.data
        return own_x, batch.y[:rows], batch.weight[:rows], *scalars, batch.run, batch.log.data

    def _map_anew(self, function: Forward, x: Array) -> Array:
        rows = x.shape[0]
        tile = tile_for(rows)
        if (function, tile) not in self._mappers:
            self._code.before_map(function, x.shape[1])
            mapper = _Mapper(function, self._job, tile, x.shape[1], self._threads)
            mapper.run = self._prepared(mapper.program.work, mapper.tasks, mapper.call)
            self._mappers[function, tile] = mapper
        mapper = self._mappers[function, tile]
        self._latest_maps.pop(id(function), None)
        result = np.empty((rows, mapper.program.outputs), self._job.dtype)
        for start in range(0, rows, mapper.capacity):
            part = x[start : start + mapper.capacity]
            count = mapper.call[ForwardCall._fields.index("rows")] = part.shape[0]
            mapper.x[:count] = part
            mapper.run()
            result[start : start + count] = mapper.result[:count]
        if 0 < rows <= mapper.capacity:
            arrays = x.shape, mapper.x[:rows], mapper.run, mapper.result[:rows]
            self._latest_maps[id(function)] = arrays
        return result

    def _prepared(self, work: Callable[..., None], threads: int, call: Host) -> Callable[[], None]:
        return self._team.prepare(work, threads, self._memory.ctypes.data, call.ctypes.data)

    def _make_room(self, size: int) -> None:
        if size <= self._memory.size:
            return
        memory, kept = aligned_zeros(1, size, self._job.dtype), self._memory[:, : self._layout.size]
        memory[:, : kept.size] = kept
        self._memory = memory
        self._views = {name: slot.view(memory) for name, slot in self._layout.slots.items()}
        self._team.move(memory.ctypes.data)


def _work(graph: Graph) -> int:
    return sum(math.prod(product_sizes(node)) for node in graph.live() if node.op == "matmul")
