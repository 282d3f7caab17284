"""The compiled CPU engine: chooses how to split a batch, owns the memory and makes the calls."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from gpunn.backend.device import Host
from gpunn.engines.base import Block, Job, Meanwhile, Stacked, summed
from gpunn.engines.cpu import jit
from gpunn.engines.cpu.builder import Target
from gpunn.engines.cpu.gather import Call
from gpunn.engines.cpu.layout import aligned_zeros
from gpunn.engines.cpu.program import BlasProduct, Program, Split, compile_step
from gpunn.engines.cpu.runtime import COUNTER_SPACING, yield_address
from gpunn.engines.threads import ThreadPool, blas_threads, default_threads
from gpunn.engines.trace.capture import SUM, trace_evaluation, trace_step

_PASS_ROWS = 256  # more at a time would push the activations out of the cache
_SHARD_ROWS = 16  # with fewer, summing a shard's gradient costs as much as computing it
_SHARD_WORK = 80_000  # multiply-adds in feedforward; with fewer, threads mostly wait
_NARROW_SIZE = 160  # parameters; so few can be unrolled, with rows along the lanes
_WIDE_BYTES = 4 * 2**20  # a matrix this large needs BLAS's blocking...
_WIDE_BATCH = 256  # ...given rows enough to repay it


def host_target(itemsize: int) -> Target:
    processor = jit.host()
    return Target(processor, itemsize, processor.vector_bytes // itemsize)


def is_wide(matrices: Iterable[Host]) -> bool:
    return any(matrix.nbytes >= _WIDE_BYTES for matrix in matrices)


def choose_split(job: Job, threads: int, lanes: int) -> Split:
    batch = job.batch
    if batch > _WIDE_BATCH and is_wide(array[0] for array in job.parameters.values()):
        return Split(batch, shards=1, passes=1, rows=batch, style="blas")
    limits = threads // job.members, batch // _SHARD_ROWS, batch * job.size // _SHARD_WORK
    shards = max(1, min(limits))
    passes = -(-batch // (shards * _PASS_ROWS))
    rows = -(-batch // (shards * passes))
    if job.size <= min(_NARROW_SIZE, 2 * rows):  # each parameter costs a sum across lanes
        return Split(batch, shards, passes, -(-rows // lanes) * lanes, "narrow")
    return Split(batch, shards, passes, rows, "tiled")


class CpuEngine:
    name = "compiled"

    def __init__(self, job: Job, threads: int | None) -> None:
        self.job, self._blas_threads = job, threads
        self._pool = ThreadPool(threads or default_threads())
        target = host_target(job.dtype.itemsize)
        self._split = choose_split(job, self._pool.threads, target.lanes)
        self._program = compile_step(trace_step(job, self._split.rows), self._split, target)
        self._evaluation = self._program
        if job.evaluate:
            trace = trace_evaluation(job, self._split.rows)
            self._evaluation = compile_step(trace, self._split, target)
        size = max(self._program.size, self._evaluation.size)  # they share the variables
        self._memory = aligned_zeros(job.members, size, job.dtype)
        self._addresses = _addresses(self._memory)
        self._yield = yield_address()
        self._views: dict[tuple[object, int], Host] = {}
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
        for memory in self._addresses:  # too little work to wake a thread for
            for shard in range(self._split.shards):
                self._program.updates[name](memory, 0, 0, shard)

    def _run(
        self, program: Program, block: Block, order: Host, rates: Host, keys: Host
    ) -> dict[str, Host]:
        calls, log, _alive = self._prepare(program, block, order, rates, keys)
        steps, shards, work = len(rates), self._split.shards, program.work
        if work is None:
            for member, call in enumerate(_addresses(calls)):
                for step in range(steps):
                    self._launch(program, member, call, step, 0)
                    program.adjust(self._addresses[member], call, step, 0)
        else:
            counters = np.zeros((len(calls), (shards + 1) * COUNTER_SPACING), np.int64)
            members = zip(self._addresses, _addresses(calls), _addresses(counters))
            self._pool.run(
                [
                    partial(work, memory, call, steps, counter, thread, self._yield)
                    for memory, call, counter in members
                    for thread in range(shards)
                ]
            )
        return {name.removeprefix(SUM): log[..., i] for i, name in enumerate(program.trace.totals)}

    def gradients(self, block: Block, order: Host, keys: Host) -> Stacked:
        calls, _log, _alive = self._prepare(self._program, block, order, np.zeros(1), keys)
        launch = partial(self._launch, self._program)
        self._each_shard(calls, lambda member, call, shard: launch(member, call, 0, shard))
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
        adjust, memory = self._program.adjust, self._addresses
        self._each_shard(calls, lambda member, call, shard: adjust(memory[member], call, 0, shard))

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
        x, y, weight = (array.ctypes.data for array in block)
        stride = order.strides[1] // order.itemsize
        calls = [
            Call(x, y, weight, own_order, stride, rates.ctypes.data, own_keys, own_log)
            for own_order, own_keys, own_log in zip(*map(_addresses, (order, keys, log)))
        ]
        return np.array(calls, np.int64), log, (order, rates, keys)

    def _each_shard(self, calls: Host, task: Callable[[int, int, int], None]) -> None:
        tasks = [
            partial(task, member, call, shard)
            for member, call in enumerate(_addresses(calls))
            for shard in range(self._split.shards)
        ]
        self._pool.run(tasks)

    @np.errstate(all="ignore")
    def _launch(self, program: Program, member: int, call: int, step: int, shard: int) -> None:
        """Compute one shard's gradients from Python, with BLAS between any fused kernels."""
        for launch in program.launches:
            if isinstance(launch, BlasProduct):
                left, right, out = (slot.view(self._memory[member]) for slot in launch[:3])
                left, right = (m.T if t else m for m, t in zip((left, right), launch.transposed))
                with blas_threads(self._blas_threads):
                    np.matmul(left, right, out=out)
            else:
                launch(self._addresses[member], call, step, shard)


def _addresses(array: Host) -> list[int]:
    """Where each entry along the first axis starts."""
    start = array.ctypes.data
    return [start + index * array.strides[0] for index in range(len(array))]
