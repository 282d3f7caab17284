"""What every engine offers a user's own loop: one batch at a time, of any number of rows."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from gpunn.backend.arrays import as_dense, is_sparse
from gpunn.backend.device import CPU, Device, to_host
from gpunn.engines.base import Job, Stacked
from gpunn.engines.eager import EagerEngine
from gpunn.engines.trace.capture import trace_forward, trace_step
from gpunn.errors import InputError
from gpunn.interface import Array, Forward, Rows

_LEAST_CAPACITY = 16
_MAPPED_CELLS = 2**16  # of x, at a time
_HALVES_FROM = 128  # rows; with fewer, padding costs too little to repay another compile


class Stepper(Protocol):
    """It holds one member's variables, which start at 0. The job's batch and targets are unused.

    Arrays may be of any real dtype, and on the host or on its device.
    """

    name: str  # "eager" or "compiled"
    is_waiting: bool  # whether its results are on the host; otherwise they are only queued

    @property
    def precision(self) -> str:
        """It is "mixed" once some product has rounded its operands."""

    def step(self, x: Array, y: Array, weight: Array | None, rate: float, key: int) -> Any:
        """Take one step, and return its totals: those of `gradients` in order, then the norm."""

    def map(self, function: Forward, x: Array) -> Array:
        """A function of the parameters and of each dense row. Pass the same object each time."""

    def read(self, names: Iterable[str]) -> Stacked: ...

    def write(self, values: Stacked) -> None: ...

    def parameter_blocks(self) -> list[Array]:
        """The memory that holds the parameters. Steppers of one kind and job lay it out alike."""


def capacity_for(rows: int, usual: int) -> int:
    """The batch size to compile for. Apart from the `usual` one, a few serve any number of rows."""
    if rows == usual:
        return rows
    power = max(_LEAST_CAPACITY, 1 << (rows - 1).bit_length())
    return power * 3 // 4 if _HALVES_FROM < rows <= power * 3 // 4 else power


class FixedCode:
    """Each size is traced when it first comes. By then, a user's function must not have changed."""

    def __init__(self, job: Job) -> None:
        self._job = replace(job, batch=2)
        self._first: dict[Any, tuple[Callable[[], Any], Any]] = {}

    def before_step(self, targets: int) -> None:
        self._compare(targets, lambda: trace_step(replace(self._job, targets=targets), 2))

    def before_map(self, function: Forward, width: int) -> None:
        parameters = {name: array[0] for name, array in self._job.parameters.items()}
        dtype = self._job.dtype
        self._compare(function, lambda: trace_forward(function, parameters, (2, width), dtype))

    def _compare(self, key: Any, trace: Callable[[], Any]) -> None:
        if self._job.key:  # it has no part that is the user's own
            return
        if any(again() != first for again, first in self._first.values()):
            raise InputError(
                "A number that your own layer, loss or optimizer uses has changed since this "
                "learner compiled it. Pass such a number in y, or go on with learner.copy()."
            )
        if key not in self._first:
            self._first[key] = trace, trace()


class EagerStepper(EagerEngine):
    is_waiting = True

    @np.errstate(all="ignore")
    def step(self, x: Array, y: Array, weight: Array | None, rate: float, key: int) -> Any:
        weight = np.ones((len(y), 1)) if weight is None else weight
        words = np.arange(len(y), dtype=np.uint32)[:, None], np.full((1, 1), key, np.uint32)
        with self._device.current():
            rows = Rows(*map(self._taken, (x, y, weight)), *map(self._device.put, words))
            sums = self._gradients(0, rows)
            self._adjust(0, sums, self._taken(np.full((1, 1), rate)), key)
            totals = [sums[name] for name in self.job.totals_among(sums)]
            return to_host(self._xp.concat(totals)).ravel().tolist()

    @np.errstate(all="ignore")
    def map(self, function: Forward, x: Array) -> Array:
        parameters = {name: self._variables[0][name] for name in self.job.parameters}
        with self._device.current(), self._device.limited_to(self._threads):
            size = max(1, _MAPPED_CELLS // x.shape[1])
            parts = (x[start : start + size] for start in range(0, x.shape[0], size))
            results = [function(parameters, self._taken(part), self._xp) for part in parts]
            return np.concatenate(list(map(to_host, results)), dtype=self._dtype)

    def parameter_blocks(self) -> list[Array]:
        return [self._variables[0][name] for name in self.job.parameters]

    def _taken(self, array: Array) -> Array:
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
