"""Schedules: the factor on the learning rate as `t` goes from 0 to 1 over the run's steps."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Protocol, runtime_checkable

from gpunn.errors import InputError
from gpunn.interface import Array, Namespace


@runtime_checkable
class Schedule(Protocol):
    def factor(self, t: Array, xp: Namespace) -> Array: ...


@dataclass(frozen=True)
class Constant:
    def factor(self, t: Array, xp: Namespace) -> Array:
        return xp.ones_like(t)


@dataclass(frozen=True)
class _Falling:
    final: float = 0.0

    def __post_init__(self) -> None:
        if not (isinstance(self.final, Real) and 0 <= self.final < math.inf):
            raise InputError(f"A schedule's final must be 0 or more, not {self.final!r}.")


@dataclass(frozen=True)
class Linear(_Falling):
    """Falls in a straight line, to `final` times the learning rate."""

    def factor(self, t: Array, xp: Namespace) -> Array:
        return 1 + (self.final - 1) * t


@dataclass(frozen=True)
class Cosine(_Falling):
    """Falls along half a cosine, to `final` times the learning rate."""

    def factor(self, t: Array, xp: Namespace) -> Array:
        return self.final + (1 - self.final) * (1 + xp.cos(math.pi * t)) / 2


@dataclass(frozen=True)
class Exponential(_Falling):
    """Falls by the same factor at each step, to `final` times the learning rate."""

    final: float = 0.01

    def factor(self, t: Array, xp: Namespace) -> Array:
        return self.final**t


@dataclass(frozen=True)
class Cyclic:
    """Rises from 0 and falls back, each cycle twice as long as the last (RealMLP's coslog).

    By default there are 4 `cycles`, or more where that keeps the first one short.
    """

    cycles: int | None = None

    def __post_init__(self) -> None:
        if not (self.cycles is None or (isinstance(self.cycles, Integral) and self.cycles > 0)):
            raise InputError(f"cycles must be a whole number, 1 or more, not {self.cycles!r}.")

    def factor(self, t: Array, xp: Namespace) -> Array:
        lengths = 2 ** (self.cycles or 4) - 1  # of the run, in first cycles
        wave = (1 - xp.cos(2 * math.pi * xp.log2(1 + lengths * t))) / 2
        return xp.maximum(wave, 1e-3)  # or a run of one step would learn nothing

    def ends(self) -> list[float]:
        """When each cycle is over."""
        cycles = self.cycles or 4
        return [(2**cycle - 1) / (2**cycles - 1) for cycle in range(1, cycles + 1)]


SCHEDULES: dict[str, type[Schedule]] = {
    "constant": Constant,
    "linear": Linear,
    "cosine": Cosine,
    "exponential": Exponential,
    "cyclic": Cyclic,
}
