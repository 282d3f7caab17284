"""A learner's variables on their engine. Its callers have checked their arguments."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpunn.backend.device import Device, Host
from gpunn.engines.base import Job
from gpunn.engines.stepper import Stepper, start_stepper
from gpunn.errors import CompileError, DivergenceError, warn
from gpunn.forking import new_lock
from gpunn.interface import Array, Forward
from gpunn.network.guarded_step import GuardedStep


class Placement(NamedTuple):
    device: Device
    engine: str  # as it was asked for
    threads: int | None
    usual_rows: int  # a batch of so many is compiled for with no padding
    precision: str = "full"


class LearnerState:
    """Any thread may use it. Variables are matrices; any not given are 0."""

    def __init__(self, step: GuardedStep, variables: dict[str, Host], placement: Placement) -> None:
        self.step, self.placement, self.lock = step, placement, new_lock()
        network, device = step.network, placement.device
        self.dtype = variables["learning_rate"].dtype
        shapes = {name: declared.matrix_shape for name, declared in network.parameters.items()}
        shapes |= step.optimizer_shapes | {"refusals": (1, 1)}
        shapes |= dict.fromkeys(sorted(variables.keys() - shapes.keys()), (1, 1))
        zeros = {n: np.broadcast_to(self.dtype.type(0), (1, *shape)) for n, shape in shapes.items()}
        parameters = {name: zeros.pop(name) for name in network.parameters}
        self.names = list(shapes)
        job = Job(step, parameters, zeros, placement.usual_rows, network.inputs, network.width)
        key = step if step.is_built_in else None
        self._job = replace(job, key=key, needs_norm=True, precision=placement.precision)
        self._unread_steps = 0  # since the count of refusals was last read
        self._latest_totals: Any = None

        if placement.engine == "compiled" and not device.can_compile:
            raise CompileError(f'Only the eager engine runs on {device}. Drop engine="compiled".')
        is_eager = placement.engine == "eager" or not device.can_compile
        try:
            self._start("eager" if is_eager else "compiled", variables)
        except CompileError as error:
            self._give_up_compiling(error)
            self._start("eager", variables)

    def read(self, names: Iterable[str]) -> dict[str, Host]:
        with self.lock:
            return {name: array[0] for name, array in self.stepper.read(names).items()}

    def write(self, variables: dict[str, Host]) -> None:
        with self.lock:
            self.stepper.write({name: array[None] for name, array in variables.items()})

    def take_step(self, x: Array, y: Array, weight: Array | None, rate: float, key: int) -> Any:
        with self.lock:
            try:
                totals = self.stepper.step(x, y, weight, rate, key)
            except CompileError as error:
                totals = self._eager_after(error).step(x, y, weight, rate, key)
            self._unread_steps += 1
            self._latest_totals = totals
            return totals

    def queued_loss(self, totals: Array) -> float:
        """Wait for a step that a GPU was given, and return its mean loss."""
        loss, weight, squared_norm = totals.get().tolist()
        is_sound = math.isfinite(loss + squared_norm) and weight > 0
        with self.lock:
            if is_sound and totals is self._latest_totals and self._unread_steps == 1:
                self._unread_steps = 0  # no other step can have been refused, which saves a read
            self.raise_if_refused()
        return float(loss / weight) if weight else math.nan

    def map(self, function: Forward, x: Array) -> Array:
        with self.lock:
            try:
                return self.stepper.map(function, x)
            except CompileError as error:
                return self._eager_after(error).map(function, x)

    def _eager_after(self, error: CompileError) -> Stepper:
        """Code is compiled when it is first needed. If it cannot be, "auto" goes on eagerly."""
        if self.stepper.name == "eager":
            raise error
        self._give_up_compiling(error)
        self._start("eager", self.read(self.names))
        return self.stepper

    def follow(self, other: "LearnerState", share: float) -> None:
        first, second = sorted([self.lock, other.lock], key=id)
        device, names = self.placement.device, self.step.network.parameters
        with first, second, device.current(), np.errstate(all="ignore"):
            if self._kind != other._kind:
                ours, theirs = self.read(names), other.read(names)
                self.write(
                    {name: (1 - share) * ours[name] + share * theirs[name] for name in names}
                )
                return
            for block, leader in zip(
                *(state.stepper.parameter_blocks() for state in (self, other))
            ):
                pull = share * leader
                block *= 1 - share
                block += pull

    def raise_if_refused(self) -> None:
        """On a GPU, this is where a step that was queued earlier is found to have failed."""
        if self.stepper.is_synchronous or not self._unread_steps:
            return
        with self.lock:
            self._unread_steps = 0
            if not (count := int(self.read(["refusals"])["refusals"].item())):
                return
            self.write({"refusals": np.zeros((1, 1))})
        raise DivergenceError(
            f"{count:,} of the steps since this learner was last read changed nothing, because "
            "the loss or its gradient was not finite. Look in those batches for NaN, a bad id or "
            "a bad target; or lower learning_rate."
        )

    @property
    def _kind(self) -> tuple[Any, ...]:
        return self.stepper.name, self.placement.device, self.dtype

    def _start(self, engine: str, variables: dict[str, Host]) -> None:
        stepper = start_stepper(self._job, engine, self.placement.device, self.placement.threads)
        stepper.write({name: array[None] for name, array in variables.items()})
        self.stepper: Stepper = stepper

    def _give_up_compiling(self, error: CompileError) -> None:
        if self.placement.engine != "auto":
            raise error
        message = f"Learning eagerly on {self.placement.device}, which is slower: {error}"
        warn(message)
