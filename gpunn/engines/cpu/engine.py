"""The compiled CPU engine: owns the memory and makes the calls."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gpunn.backend.device import Host
from gpunn.engines.base import Block, Job, Meanwhile, Stacked, summed
from gpunn.engines.cpu import jit
from gpunn.engines.cpu.builder import Target
from gpunn.engines.cpu.gather import Call
from gpunn.engines.cpu.layout import aligned_zeros
from gpunn.engines.cpu.program import Program, compile_step
from gpunn.engines.cpu.runtime import COUNTER_SPACING, yield_address
from gpunn.engines.cpu.split import Split, choose_split, turns
from gpunn.engines.threads import ThreadPool, default_threads
from gpunn.engines.trace.capture import SUM, trace_evaluation, trace_step
from gpunn.interface import Array

_LITTLE_WORK = 2**17  # parameters; too few to wake a thread for


def host_target(itemsize: int, precision: str = "full") -> Target:
    processor = jit.host()
    is_mixed = precision == "mixed" and itemsize == 4 and processor.has_bfloat16
    return Target(processor, itemsize, processor.vector_bytes // itemsize, is_mixed)


def compiled_step(job: Job, threads: int) -> tuple[Split, Program]:
    target = host_target(job.dtype.itemsize, job.precision)
    split = choose_split(job, threads, target, scatters=job.is_sparse)
    if (trace := trace_step(job, split.rows)).looks_rows_up:
        dense = {name: a for name, a in job.parameters.items() if name not in trace.tables}
        split = choose_split(replace(job, parameters=dense), threads, target, scatters=True)
        trace = trace_step(job, split.rows)
    return split, compile_step(trace, split, target)


class CpuEngine:
    name = "compiled"

    def __init__(self, job: Job, threads: int | None) -> None:
        self.job = job
        self._pool = ThreadPool(threads or default_threads())
        target = host_target(job.dtype.itemsize, job.precision)
        self._split, self._program = compiled_step(job, self._pool.threads)
        self.precision = self._program.precision
        self._evaluation = self._program
        if job.evaluate:
            trace = trace_evaluation(job, self._split.rows)
            self._evaluation = compile_step(trace, self._split, target)
        size = max(self._program.size, self._evaluation.size)  # they share the variables
        self._memory = aligned_zeros(job.members, size, job.dtype)
        self._addresses = _addresses(self._memory)
        self._yield = yield_address()
        self._views: dict[tuple[object, int], Host] = {}
        self._sparse: tuple[object, list[Host]] = None, []  # the latest such x, and its arrays
        self.write(job.parameters | job.state)

    def run(
        self,
        block: Block,
        order: Host,
        rates: Host,
        keys: Host,
        starts: Host,
        meanwhile: Meanwhile = None,
    ) -> dict[str, Host]:
        return summed(self._run(self._program, block, order, rates, keys), starts)

    def evaluate(self, block: Block, order: Host) -> dict[str, Host]:
        unused = np.zeros(order.shape[:2], np.uint32)
        totals = self._run(self._evaluation, block, order, unused[0], unused)
        return {name: log.sum(axis=1, dtype=np.float64) for name, log in totals.items()}

    def update(self, name: str, amounts: Host) -> None:
        self._view(("copy", "rate"))[:, 0, 0] = amounts
        tasks = self._tasks(self._program.updates[name], [0] * self.job.members)
        if self.job.size * self.job.members > _LITTLE_WORK:
            self._pool.run(tasks)
        else:
            for task in tasks:
                task()

    def _run(
        self, program: Program, block: Block, order: Host, rates: Host, keys: Host
    ) -> dict[str, Host]:
        calls, log, _alive = self._prepare(program, block, order, rates, keys)
        team = self._split.threads
        counters = np.zeros((len(calls), (team + 1) * COUNTER_SPACING), np.int64)
        members = list(zip(self._addresses, _addresses(calls), _addresses(counters)))
        self._pool.run(
            [
                partial(program.work, memory, call, *steps, counter, thread, self._yield, 0)
                for steps in turns(len(rates), len(calls), self._pool.threads // team)
                for memory, call, counter in members
                for thread in range(team)
            ]
        )
        return {name.removeprefix(SUM): log[..., i] for i, name in enumerate(program.trace.totals)}

    def gradients(self, block: Block, order: Host, keys: Host) -> Stacked:
        calls, _log, _alive = self._prepare(self._program, block, order, np.zeros(1), keys)
        for phase in self._program.gradients:
            self._pool.run(self._tasks(phase, _addresses(calls)))
        sums = {name: self._view(name).copy() for name in self._program.trace.sums}
        for shard in range(1, self._split.shards):
            for name, total in sums.items():
                total += self._view(name, shard)
        return {name.removeprefix(SUM): total for name, total in sums.items()}

    def adjust(self, sums: Stacked, rate: float) -> None:
        self._view(("copy", "rate"))[...] = rate
        for name, total in sums.items():
            for shard in range(self._split.shards):
                self._view(SUM + name, shard)[...] = 0 if shard else total
        log = np.empty((self.job.members, len(self._program.trace.totals)), self.job.dtype)
        calls = np.zeros((self.job.members, len(Call._fields)), np.int64)
        calls[:, Call._fields.index("log")] = _addresses(log)
        self._pool.run(self._tasks(self._program.adjust, _addresses(calls)))

    def read(self, names: Iterable[str]) -> Stacked:
        return {name: self._view(name).copy() for name in names}

    def write(self, values: Stacked) -> None:
        for name, array in values.items():
            self._view(name)[...] = array

    def _view(self, key: object, shard: int = 0) -> Host:
        if (key, shard) not in self._views:
            self._views[key, shard] = self._program.slot(key, shard).view(self._memory)
        return self._views[key, shard]

    def _prepare(
        self, program: Program, block: Block, order: Host, rates: Host, keys: Host
    ) -> tuple[Host, Host, object]:
        """A Call for each member, the log they will fill, and arrays that must outlive them."""
        rates, keys = np.ascontiguousarray(rates, self.job.dtype), np.ascontiguousarray(keys)
        if order.strides[2] != order.itemsize:
            order = np.ascontiguousarray(order)
        log = np.empty((*keys.shape, len(program.trace.totals)), self.job.dtype)
        x = self._as_csr(block.x) if self.job.is_sparse else [block.x] * 3
        rows = [array.ctypes.data for array in (*x, block.y, block.weight)]
        stride = order.strides[1] // order.itemsize
        calls = [
            Call._make([*rows, own_order, stride, rates.ctypes.data, own_keys, own_log])
            for own_order, own_keys, own_log in zip(*map(_addresses, (order, keys, log)))
        ]
        return np.array(calls, np.int64), log, (order, rates, keys)

    def _as_csr(self, x: Array) -> list[Host]:
        if self._sparse[0] is not x:
            self._sparse = x, as_csr_arrays(x, self.job.dtype)
        return self._sparse[1]

    def _tasks(self, function: Callable[..., None], calls: list[int]) -> list[Callable[[], None]]:
        return [
            partial(function, memory, call, 0, task)
            for memory, call in zip(self._addresses, calls)
            for task in range(self._split.threads)
        ]


def as_csr_arrays(x: Array, dtype: np.dtype[Any]) -> list[Host]:
    arrays = (x.data, dtype), (x.indices, np.int32), (x.indptr, np.int64)
    return [np.ascontiguousarray(*array) for array in arrays]


def _addresses(array: Host) -> list[int]:
    """Where each entry along the first axis starts."""
    start = array.ctypes.data
    return [start + index * array.strides[0] for index in range(len(array))]
