"""Losses. Each takes the last layer's raw output `z` and targets `y`, both (rows, outputs).

`value` gives a loss per row, `slope` its gradient by `z`, and `link` names the function that
turns `z` into a prediction.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Protocol, runtime_checkable

from gpunn.errors import InputError
from gpunn.interface import Array, Namespace
from gpunn.network.activations import sigmoid


@runtime_checkable
class Loss(Protocol):
    @property
    def link(self) -> str: ...

    def value(self, z: Array, y: Array, xp: Namespace) -> Array: ...

    def slope(self, z: Array, y: Array, xp: Namespace) -> Array: ...


def row_sum(values: Array, xp: Namespace) -> Array:
    return xp.sum(values, axis=1, keepdims=True)


def softmax(z: Array, xp: Namespace) -> Array:
    e = xp.exp(z - xp.max(z, axis=1, keepdims=True))
    return e / row_sum(e, xp)


def log_softmax(z: Array, xp: Namespace) -> Array:
    shifted = z - xp.max(z, axis=1, keepdims=True)
    return shifted - xp.log(row_sum(xp.exp(shifted), xp))


def softplus(z: Array, xp: Namespace) -> Array:
    return xp.maximum(z, 0.0) + xp.log1p(xp.exp(-xp.abs(z)))


LINKS: dict[str, Callable[[Array, Namespace], Array]] = {
    "identity": lambda z, xp: z,
    "exp": lambda z, xp: xp.exp(z),
    "sigmoid": sigmoid,
    "softmax": softmax,
}


def predictions(z: Array, link: str, task: str, xp: Namespace) -> Array:
    """Raw outputs as numbers, or as probabilities with a column per class."""
    values = LINKS[link](z, xp)
    if task == "regression" or link == "softmax":
        return values
    if link != "sigmoid":  # a regression loss on 0/1 targets can overshoot
        values = xp.minimum(xp.maximum(values, 0.0), 1.0)
    if task == "multilabel":
        return values
    if z.shape[1] == 1:
        return xp.concat([LINKS[link](-z, xp) if link == "sigmoid" else 1 - values, values], axis=1)
    values = values + xp.finfo(values.dtype).smallest_normal  # a row of zeros becomes uniform
    return values / row_sum(values, xp)


@dataclass(frozen=True)
class _Smoothed:
    smoothing: float = 0.0

    def __post_init__(self) -> None:
        if not 0 <= self.smoothing < 1:
            raise InputError(f"smoothing must be at least 0 and below 1, not {self.smoothing}.")

    def _smooth(self, y: Array, classes: int) -> Array:
        return y * (1 - self.smoothing) + self.smoothing / classes if self.smoothing else y


@dataclass(frozen=True)
class CrossEntropy(_Smoothed):
    """Softmax cross-entropy: each row belongs to one class."""

    link: ClassVar[str] = "softmax"

    def value(self, z: Array, y: Array, xp: Namespace) -> Array:
        return -row_sum(self._smooth(y, z.shape[1]) * log_softmax(z, xp), xp)

    def slope(self, z: Array, y: Array, xp: Namespace) -> Array:
        return softmax(z, xp) - self._smooth(y, z.shape[1])


@dataclass(frozen=True)
class BinaryCrossEntropy(_Smoothed):
    """Each output is a yes or no of its own."""

    link: ClassVar[str] = "sigmoid"

    def value(self, z: Array, y: Array, xp: Namespace) -> Array:
        return row_sum(softplus(z, xp) - self._smooth(y, 2) * z, xp)

    def slope(self, z: Array, y: Array, xp: Namespace) -> Array:
        return sigmoid(z, xp) - self._smooth(y, 2)


@dataclass(frozen=True)
class Squared:
    """Half the squared error."""

    link: ClassVar[str] = "identity"

    def value(self, z: Array, y: Array, xp: Namespace) -> Array:
        error = z - y
        return 0.5 * row_sum(error * error, xp)

    def slope(self, z: Array, y: Array, xp: Namespace) -> Array:
        return z - y


@dataclass(frozen=True)
class SigmoidSquared:
    """Half the squared error of a sigmoid output layer, as in the `classic` recipe."""

    link: ClassVar[str] = "sigmoid"

    def value(self, z: Array, y: Array, xp: Namespace) -> Array:
        return Squared().value(sigmoid(z, xp), y, xp)

    def slope(self, z: Array, y: Array, xp: Namespace) -> Array:
        a = sigmoid(z, xp)
        return (a - y) * a * (1 - a)


@dataclass(frozen=True)
class Absolute:
    link: ClassVar[str] = "identity"

    def value(self, z: Array, y: Array, xp: Namespace) -> Array:
        return row_sum(xp.abs(z - y), xp)

    def slope(self, z: Array, y: Array, xp: Namespace) -> Array:
        # Not xp.sign: on CuPy, array-api-compat's version waits for the device.
        return xp.astype(z > y, z.dtype) - xp.astype(z < y, z.dtype)


@dataclass(frozen=True)
class Huber:
    """Squared error within `delta` of the target, and linear beyond."""

    delta: float = 1.0
    link: ClassVar[str] = "identity"

    def __post_init__(self) -> None:
        if not self.delta > 0:
            raise InputError(f"delta must be above 0, not {self.delta}.")

    def value(self, z: Array, y: Array, xp: Namespace) -> Array:
        clipped = self.slope(z, y, xp)
        return row_sum(clipped * (z - y - 0.5 * clipped), xp)

    def slope(self, z: Array, y: Array, xp: Namespace) -> Array:
        return xp.minimum(xp.maximum(z - y, -self.delta), self.delta)


@dataclass(frozen=True)
class Poisson:
    """Half the Poisson deviance of the rate e^z, which is 0 for a perfect fit."""

    link: ClassVar[str] = "exp"

    def value(self, z: Array, y: Array, xp: Namespace) -> Array:
        log_y = xp.log(xp.where(y > 0, y, 1.0))
        return row_sum(y * (log_y - z) - y + xp.exp(z), xp)

    def slope(self, z: Array, y: Array, xp: Namespace) -> Array:
        return xp.exp(z) - y


@dataclass(frozen=True)
class Tweedie:
    """Half the Tweedie deviance of the mean e^z, for amounts whose spread grows with their size."""

    power: float = 1.5
    link: ClassVar[str] = "exp"

    def __post_init__(self) -> None:
        if not 1 < self.power < 2:
            raise InputError(f"power must be above 1 and below 2, not {self.power}.")

    def value(self, z: Array, y: Array, xp: Namespace) -> Array:
        a, b = 1 - self.power, 2 - self.power
        perfect = xp.where(y > 0, xp.exp(b * xp.log(xp.where(y > 0, y, 1.0))), 0.0) / (a * b)
        return row_sum(perfect - y * xp.exp(a * z) / a + xp.exp(b * z) / b, xp)

    def slope(self, z: Array, y: Array, xp: Namespace) -> Array:
        return xp.exp((2 - self.power) * z) - y * xp.exp((1 - self.power) * z)


LOSSES: dict[str, type[Loss]] = {
    "cross_entropy": CrossEntropy,
    "binary_cross_entropy": BinaryCrossEntropy,
    "squared": Squared,
    "absolute": Absolute,
    "huber": Huber,
    "poisson": Poisson,
    "tweedie": Tweedie,
}
