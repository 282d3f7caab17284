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

_LITTLE_WORK = 2**17  # updating up to this many parameters is quicker than waking a thread


def host_target(itemsize: int, precision: str = "full") -> Target:
    processor = jit.host()
    is_mixed = precision == "mixed" and itemsize == 4 and processor.has_bfloat16
    return Target(processor, itemsize, processor.vector_bytes // itemsize, is_mixed)


def compiled_step(job: Job, threads: int) -> tuple[Split, Program]:
    target = host_target(job.dtype.itemsize, job.precision)
    split = choose_split(job, threads, target, scatters=job.is_sparse)
    trace = trace_step(job, split.rows)
    if trace.looks_rows_up:  # a step touches little of a table, so tables do not count as work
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
        self._sparse: tuple[object, list[Host]] = None, []  # the latest sparse x, as CSR arrays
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
        members, steps, _ = order.shape
        unused_keys = np.zeros((members, steps), np.uint32)
        totals = self._run(self._evaluation, block, order, np.zeros(steps), unused_keys)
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
        threads = self._split.threads  # for each member
        counters = np.zeros((len(calls), (threads + 1) * COUNTER_SPACING), np.int64)
        members = list(zip(self._addresses, _addresses(calls), _addresses(counters)))
        members_at_once = self._pool.threads // threads
        self._pool.run(
            [
                partial(program.work, memory, call, first, last, counter, thread, self._yield, 0)
                for first, last in turns(len(rates), len(members), members_at_once)
                for memory, call, counter in members
                for thread in range(threads)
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
            self._view(SUM + name)[...] = total
            for shard in range(1, self._split.shards):  # the compiled code adds up all the shards
                self._view(SUM + name, shard)[...] = 0
        log = np.empty((self.job.members, len(self._program.trace.totals)), self.job.dtype)
        calls = np.array([Call(log=address) for address in _addresses(log)], np.int64)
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
        """Return each member's Call, the log that they fill, and arrays that must outlive them."""
        rates = np.ascontiguousarray(rates, self.job.dtype)
        keys = np.ascontiguousarray(keys)
        if order.strides[2] != order.itemsize:
            order = np.ascontiguousarray(order)
        log = np.empty((*keys.shape, len(program.trace.totals)), self.job.dtype)
        x, columns, starts = self._as_csr(block.x) if self.job.is_sparse else (block.x,) * 3
        common = {
            "x": x.ctypes.data,
            "columns": columns.ctypes.data,
            "starts": starts.ctypes.data,
            "y": block.y.ctypes.data,
            "weight": block.weight.ctypes.data,
            "order_stride": order.strides[1] // order.itemsize,
            "rates": rates.ctypes.data,
        }
        by_member = zip(_addresses(order), _addresses(keys), _addresses(log))
        calls = [
            Call(order=member_order, keys=member_keys, log=member_log, **common)
            for member_order, member_keys, member_log in by_member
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
    """Return a CSR matrix's values, column numbers and row starts, as compiled code reads them."""
    return [
        np.ascontiguousarray(x.data, dtype),
        np.ascontiguousarray(x.indices, np.int32),
        np.ascontiguousarray(x.indptr, np.int64),
    ]


def _addresses(array: Host) -> list[int]:
    """List the address of each entry along the first axis."""
    start = array.ctypes.data
    return [start + index * array.strides[0] for index in range(len(array))]
