"""Optimizers: pure functions from a gradient and a state to a change and the next state.

The state is `moments` arrays for each parameter, which start at zero. `step` and `rate` are (1, 1)
arrays, and the first step is 1.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, runtime_checkable

from gpunn.errors import InputError
from gpunn.interface import Array, Namespace
from gpunn.options import named

State = Sequence[Array]


@runtime_checkable
class Optimizer(Protocol):
    @property
    def moments(self) -> int: ...

    def update(
        self, gradient: Array, moments: State, step: Array, rate: Array, xp: Namespace
    ) -> tuple[Array, State]:
        """What to add to the parameter, and its next moments."""


@dataclass(frozen=True)
class SGD:
    """Gradient descent, with heavy-ball `momentum` (Polyak, 1964), or Nesterov's if `nesterov`."""

    momentum: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.momentum <= 1:
            raise InputError(f"momentum must be from 0 to 1, not {self.momentum}.")

    @property
    def moments(self) -> int:
        return 1 if self.momentum else 0

    def update(
        self, gradient: Array, moments: State, step: Array, rate: Array, xp: Namespace
    ) -> tuple[Array, State]:
        descent = -rate * gradient
        if not self.momentum:
            return descent, ()
        velocity = self.momentum * moments[0] + descent
        return (self.momentum * velocity + descent if self.nesterov else velocity), (velocity,)


@dataclass(frozen=True)
class Adam:
    """Adam (Kingma and Ba, 2015).

    `beta1` and `beta2` are the decays of its two moments. `epsilon` is added after bias correction,
    as in PyTorch, or without `epsilon_after_correction` before it, as in scikit-learn.
    """

    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    epsilon_after_correction: bool = True
    moments: ClassVar[int] = 2

    def __post_init__(self) -> None:
        if not (0 <= self.beta1 < 1 and 0 <= self.beta2 < 1 and self.epsilon > 0):
            raise InputError(f"{self} needs betas from 0 to below 1, and an epsilon above 0.")

    def update(
        self, gradient: Array, moments: State, step: Array, rate: Array, xp: Namespace
    ) -> tuple[Array, State]:
        mean = self.beta1 * moments[0] + (1 - self.beta1) * gradient
        square = self.beta2 * moments[1] + (1 - self.beta2) * gradient * gradient
        # Correcting these scalars, not the moments, spares two divisions a weight.
        root = xp.sqrt(_correction(self.beta2, step, xp))
        size = rate * root / _correction(self.beta1, step, xp)
        epsilon = self.epsilon * root if self.epsilon_after_correction else self.epsilon
        return -size * mean / (xp.sqrt(square) + epsilon), (mean, square)


def _correction(beta: float, step: Array, xp: Namespace) -> Array:
    """1 - beta^step, with no loss of digits while that is small."""
    return -xp.expm1(step * math.log(beta)) if beta else xp.ones_like(step)


OPTIMIZERS: dict[str, Optimizer] = {
    "sgd": SGD(),
    "momentum": SGD(0.9),
    "nesterov": SGD(0.9, nesterov=True),
    "adam": Adam(),
}


def as_optimizer(given: Any) -> Optimizer:
    optimizer: Optimizer = named(OPTIMIZERS, Optimizer)("optimizer", given)
    return optimizer
