"""What every engine offers a user's own loop: one batch at a time, of any number of rows."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from gpunn.backend.arrays import as_dense, is_sparse
from gpunn.backend.device import CPU, Device, to_host
from gpunn.engines.base import Job, Stacked
from gpunn.engines.eager import EagerEngine
from gpunn.engines.integers import next_power_of_two
from gpunn.engines.trace.capture import trace_forward, trace_step
from gpunn.errors import InputError
from gpunn.interface import Array, Forward, Rows

_LEAST_CAPACITY = 16  # a smaller batch is hardly faster, so it gets no program of its own
_FINER_CAPACITIES_FROM = 128  # with fewer rows, padding costs less than another compile
_CHUNK_ELEMENTS = 2**16  # the eager stepper maps this much of x at a time, to stay in the cache
_PROBE_ROWS = 2  # any number would do, for traces that are only compared with each other


class Stepper(Protocol):
    """An engine that holds one member's variables, which start at 0.

    Arrays that are passed in may have any real dtype, and may be on the host or on its device.
    """

    name: str  # "eager" or "compiled"
    is_synchronous: bool  # whether a call waits for its results; otherwise it only queues the work

    @property
    def precision(self) -> str:
        """This is "mixed" once some product has rounded its operands, and "full" until then."""

    def step(self, x: Array, y: Array, weight: Array | None, rate: float, key: int) -> Any:
        """Take one step, and return its totals: those of `gradients` in order, then the norm."""

    def map(self, function: Forward, x: Array) -> Array:
        """Apply a function of the parameters to dense rows. Code is cached by its identity."""

    def read(self, names: Iterable[str]) -> Stacked: ...

    def write(self, values: Stacked) -> None: ...

    def parameter_blocks(self) -> list[Array]:
        """View the memory of the parameters. Steppers of one class and job lay it out alike."""


class CompiledStepper:
    """What the steppers for the CPU and for CUDA share.

    They trace each batch size when it first comes. If a number in a user's function had changed
    by then, different sizes would compute different things, so they check that it has not.
    """

    name = "compiled"

    def __init__(self, job: Job) -> None:
        self._job = job
        self.precision = "full"
        # Each function that has been compiled has a way to trace it again, and its first trace.
        self._first_traces: dict[object, tuple[Callable[[], object], object]] = {}

    def _capacity_for(self, rows: int) -> int:
        """Round a number of rows up to one of a few batch sizes. The job's own size is exact."""
        if rows == self._job.batch:
            return rows
        power_of_two = max(_LEAST_CAPACITY, next_power_of_two(rows))
        three_quarters = power_of_two * 3 // 4
        return three_quarters if _FINER_CAPACITIES_FROM < rows <= three_quarters else power_of_two

    def _job_for_step(self, capacity: int, targets: int) -> Job:
        """Return the job to compile for a new shape of batch."""
        probe = replace(self._job, batch=_PROBE_ROWS, targets=targets)
        self._require_unchanged(targets, partial(trace_step, probe, _PROBE_ROWS))
        return replace(self._job, batch=capacity, targets=targets)

    def _check_before_map(self, function: Forward, width: int) -> None:
        job = self._job
        trace = partial(trace_forward, function, job.first_member, (_PROBE_ROWS, width), job.dtype)
        self._require_unchanged(function, trace)

    def _note_precision(self, precision: str) -> None:
        if precision == "mixed":
            self.precision = precision

    def _require_unchanged(self, key: object, trace: Callable[[], object]) -> None:
        if self._job.key:  # the job has no function of the user's
            return
        if any(trace_again() != first for trace_again, first in self._first_traces.values()):
            raise InputError(
                "A number that your own layer, loss or optimizer uses has changed since this "
                "learner compiled it. Pass such a number in y, or go on with learner.copy()."
            )
        if key not in self._first_traces:
            self._first_traces[key] = trace, trace()


class EagerStepper(EagerEngine):
    is_synchronous = True

    @np.errstate(all="ignore")
    def step(self, x: Array, y: Array, weight: Array | None, rate: float, key: int) -> Any:
        weight = np.ones((len(y), 1)) if weight is None else weight
        with self._device.current():
            rows = Rows(
                self._on_device(x),
                self._on_device(y),
                self._on_device(weight),
                self._device.put(np.arange(len(y), dtype=np.uint32)[:, None]),
                self._device.put(np.full((1, 1), key, np.uint32)),
            )
            sums = self._gradients(0, rows)
            self._adjust(0, sums, self._on_device(np.full((1, 1), rate)), key)
            totals = [sums[name] for name in self.job.totals_among(sums)]
            return to_host(self._xp.concat(totals)).ravel().tolist()

    @np.errstate(all="ignore")
    def map(self, function: Forward, x: Array) -> Array:
        parameters = {name: self._variables[0][name] for name in self.job.parameters}
        with self._device.current(), self._device.limited_to(self._threads):
            size = max(1, _CHUNK_ELEMENTS // x.shape[1])
            chunks = (x[start : start + size] for start in range(0, x.shape[0], size))
            results = [function(parameters, self._on_device(chunk), self._xp) for chunk in chunks]
            return np.concatenate(list(map(to_host, results)), dtype=self._dtype)

    def parameter_blocks(self) -> list[Array]:
        return [self._variables[0][name] for name in self.job.parameters]

    def _on_device(self, array: Array) -> Array:
        if is_sparse(array) and self._device == CPU:
            return array.astype(self._dtype)
        return self._device.put(as_dense(array).astype(self._dtype, copy=False))


def start_stepper(job: Job, engine: str, device: Device, threads: int | None) -> Stepper:
    if engine == "eager":
        return EagerStepper(job, device, threads)
    if device == CPU:
        from gpunn.engines.cpu.stepper import CpuStepper

        return CpuStepper(job, threads)
    from gpunn.engines.cuda.stepper import CudaStepper

    return CudaStepper(job, device)
