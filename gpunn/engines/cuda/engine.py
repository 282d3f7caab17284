"""The compiled CUDA engine: queues whole calls on its own stream, and replays steps from graphs."""

import contextlib
import functools
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from gpunn.backend.device import Device, Host, cupy
from gpunn.engines.base import Block, Job, Meanwhile, Stacked
from gpunn.engines.cuda.check import check_engine
from gpunn.engines.cuda.levels import BlasProduct
from gpunn.engines.cuda.loaded import LoadedModule
from gpunn.engines.cuda.module import Launch
from gpunn.engines.cuda.padding import Padding
from gpunn.engines.cuda.program import Steps, program_for
from gpunn.engines.trace.capture import SUM
from gpunn.interface import Array

_GRAPH_STEPS = (32, 4, 1)  # any number of steps is replayed from graphs of these lengths
_CALL_BYTES = 2**16  # the buffer for calls starts large, since growing it discards the graphs
_ONE_ENTRY = np.zeros(1, int)  # the `starts` of a log that sums every step


@functools.lru_cache(maxsize=64)
def _stream(device: Device, thread: int) -> Any:
    """A thread's jobs share a stream, since CuPy reuses freed memory only within a stream."""
    return cupy().cuda.Stream(non_blocking=True)


class CudaEngine:
    """Use it with its device current. It waits for the device only when it needs a result."""

    name = "compiled"

    def __init__(self, job: Job, device: Device) -> None:
        self.job = job
        self._device = device
        self._padding = Padding(job)
        self._program = program_for(self._padding.job)
        self._stream = _stream(device, threading.get_ident())
        with self._stream:
            self._loaded = LoadedModule(self._program.module, device)
            self._call = cupy().empty(_CALL_BYTES, np.uint8)
        self._graphs: dict[tuple[Steps, int], Any] = {}
        self._can_capture = True
        # The latest orders and amounts are remembered, so that they are not uploaded twice.
        self._orders: dict[Steps, tuple[Host, Array]] = {}
        self._amounts: dict[str, Host] = {}
        self._loaded.check_once(lambda: check_engine(self, device))
        if job.precision == "mixed":  # only now, so that the check can be strict
            self._loaded.allow_tf32()
            self._graphs.clear()
        self.precision = self._loaded.precision
        padded = self._padding.job
        with self._stream:
            self._loaded.write(padded.parameters | padded.state)

    def run(
        self,
        block: Block,
        order: Host,
        rates: Host,
        keys: Host,
        starts: Host,
        meanwhile: Meanwhile = None,
    ) -> dict[str, Host]:
        steps = self._program.training
        with self._called(steps, block, order, rates, keys, starts) as log:
            self._take_steps(steps, len(rates))
            if meanwhile and (upcoming := meanwhile()) is not None:
                self._uploaded(steps, upcoming)
        return _by_name(steps, log)

    def evaluate(self, block: Block, order: Host) -> dict[str, Host]:
        steps = self._program.evaluation
        assert steps
        unused_keys = np.zeros(order.shape[:2], np.uint32)
        unused_rates = np.zeros(order.shape[1])
        with self._called(steps, block, order, unused_rates, unused_keys, _ONE_ENTRY) as log:
            self._take_steps(steps, order.shape[1])
        return {name: total[:, 0] for name, total in _by_name(steps, log).items()}

    def gradients(self, block: Block, order: Host, keys: Host) -> Stacked:
        steps = self._program.training
        with self._called(steps, block, order, np.zeros(1), keys, _ONE_ENTRY) as log:
            self._unread_log = log  # `adjust` will write to it, so it must not be freed
            self._launch(steps.gradients)
        sums = {name.removeprefix(SUM): a for name, a in self.read(steps.trace.sums).items()}
        return self._padding.removed(sums)

    def adjust(self, sums: Stacked, rate: float) -> None:
        steps = self._program.training
        sums = self._padding.added(sums)
        with self._stream:
            self._loaded.write({name: sums[name.removeprefix(SUM)] for name in steps.trace.sums})
            self._loaded.write({("copy", "rate"): np.array(rate)})
        self._launch(steps.adjust)

    def update(self, name: str, amounts: Host) -> None:
        if not np.array_equal(amounts, self._amounts.get(name, [])):
            self._amounts[name] = amounts.copy()
            with self._stream:
                self._loaded.write({("amount", name): amounts.reshape(-1, 1, 1)})
        self._launch([self._program.updates[name]])

    def read(self, names: Iterable[str]) -> Stacked:
        with self._stream:
            return self._padding.removed(self._loaded.read(names))

    def write(self, values: Stacked) -> None:
        with self._stream:
            self._loaded.write(self._padding.added(values))

    @contextlib.contextmanager
    def _called(
        self, steps: Steps, block: Block, order: Host, rates: Host, keys: Host, starts: Host
    ) -> Iterator[Array]:
        """Upload a call, and yield its log. On leaving, wait for all the work that was queued."""
        rows = self._uploaded(steps, order)
        cupy().cuda.get_current_stream().synchronize()  # our stream would not wait for that upload
        with self._stream:
            log = cupy().empty((len(starts), len(order), len(steps.trace.totals)), np.float64)
            call = self._program.call.pack(block, rows, log, rates, keys, starts)
            if call.size > self._call.size:  # the graphs hold the old address
                self._call = cupy().empty(2 * call.size, np.uint8)
                self._graphs.clear()
            self._call[: call.size].set(call)
        try:
            yield log
        finally:  # before the block and the order can be freed
            self._stream.synchronize()

    def _uploaded(self, steps: Steps, order: Host) -> Array:
        """Upload an order on the caller's stream, so that it does not wait behind our steps."""
        if steps not in self._orders or self._orders[steps][0] is not order:
            distinct = order if order.strides[1] else order[:, :1]
            self._orders[steps] = order, self._device.put(distinct)
        return self._orders[steps][1]

    def _take_steps(self, steps: Steps, count: int) -> None:
        if steps.all_at_once:  # one launch takes every step of the call
            self._launch(steps.launches)
            return
        for length in _GRAPH_STEPS:
            if count >= length and self._can_capture and (steps, length) not in self._graphs:
                graph = self._loaded.captured(steps.launches * length, self._stream, self._call)
                self._graphs[steps, length] = graph
                self._can_capture = graph is not None
            while count >= length and self._can_capture:
                self._graphs[steps, length].launch(self._stream)
                count -= length
        self._launch(steps.launches * count)  # steps are left only if capturing has failed

    def _launch(self, launches: list[Launch | BlasProduct]) -> None:
        with self._stream:
            self._loaded.launch(launches, self._call)


def _by_name(steps: Steps, log: Array) -> dict[str, Host]:
    totals = log.get().transpose(2, 1, 0)
    return {name.removeprefix(SUM): total for name, total in zip(steps.trace.totals, totals)}
