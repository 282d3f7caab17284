"""Losses. Each takes the last layer's raw output `z` and targets `y`, both (rows, outputs).

`value` gives a loss per row, `slope` its gradient by `z`, and `link` names the function that
turns `z` into a prediction.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from numbers import Real
from typing import ClassVar, Protocol, runtime_checkable

from array_api_compat import device

from gpunn.errors import InputError
from gpunn.interface import Array, Namespace
from gpunn.network.activations import sigmoid
from gpunn.network.links import LINKS, softmax
from gpunn.network.sums import row_sum


@runtime_checkable
class Loss(Protocol):
    @property
    def link(self) -> str: ...

    def value(self, z: Array, y: Array, xp: Namespace) -> Array: ...

    def slope(self, z: Array, y: Array, xp: Namespace) -> Array: ...


def log_softmax(z: Array, xp: Namespace) -> Array:
    shifted = z - xp.max(z, axis=1, keepdims=True)
    return shifted - xp.log(row_sum(xp.exp(shifted), xp))


def softplus(z: Array, xp: Namespace) -> Array:
    return xp.maximum(z, 0.0) + xp.log1p(xp.exp(-xp.abs(z)))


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
    """Softmax cross-entropy: each row belongs to one class. `smoothing` is the share of each label
    that is spread over all the classes."""

    link: ClassVar[str] = "softmax"

    def value(self, z: Array, y: Array, xp: Namespace) -> Array:
        return -row_sum(self._smooth(y, z.shape[1]) * log_softmax(z, xp), xp)

    def slope(self, z: Array, y: Array, xp: Namespace) -> Array:
        return softmax(z, xp) - self._smooth(y, z.shape[1])


@dataclass(frozen=True)
class BinaryCrossEntropy(_Smoothed):
    """Each output is a yes or no of its own. `smoothing` moves labels that share towards a half."""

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
    """Half the Tweedie deviance of the mean e^z, for amounts that are often 0, and whose
    variance grows as their mean to this `power`."""

    power: float = 1.5
    link: ClassVar[str] = "exp"

    def __post_init__(self) -> None:
        if not (isinstance(self.power, Real) and 1 < self.power < 2):
            raise InputError(f"power must be above 1 and below 2, not {self.power}.")

    def value(self, z: Array, y: Array, xp: Namespace) -> Array:
        a, b = 1 - self.power, 2 - self.power
        perfect = xp.where(y > 0, xp.exp(b * xp.log(xp.where(y > 0, y, 1.0))), 0.0) / (a * b)
        return row_sum(perfect - y * xp.exp(a * z) / a + xp.exp(b * z) / b, xp)

    def slope(self, z: Array, y: Array, xp: Namespace) -> Array:
        return xp.exp((2 - self.power) * z) - y * xp.exp((1 - self.power) * z)


@dataclass(frozen=True)
class Quantile:
    """The pinball loss, which learns the values that `levels` of the targets fall below."""

    levels: float | Sequence[float] = (0.1, 0.5, 0.9)
    link: ClassVar[str] = "identity"

    def __post_init__(self) -> None:
        if isinstance(self.levels, Iterable):
            object.__setattr__(self, "levels", tuple(self.levels))  # so that it can be hashed
        each = self.levels if isinstance(self.levels, tuple) else (self.levels,)
        are_numbers = each and all(isinstance(level, Real) for level in each)
        if not (are_numbers and all(a < b for a, b in pairwise([0, *each, 1]))):
            raise InputError(f"Quantile's levels must rise from above 0 to below 1, not {each}.")

    def value(self, z: Array, y: Array, xp: Namespace) -> Array:
        return row_sum((z - y) * self.slope(z, y, xp), xp)

    def slope(self, z: Array, y: Array, xp: Namespace) -> Array:
        """`z` has all the targets for the first level, then all for the next, and so does `y`."""
        levels = self.levels if isinstance(self.levels, Sequence) else [self.levels]
        column = xp.arange(z.shape[1], dtype=z.dtype, device=device(z))
        level = xp.zeros_like(column)
        for index, share in enumerate(levels):
            level = xp.where(column >= index * z.shape[1] / len(levels), float(share), level)
        return xp.astype(z > y, z.dtype) - level


@dataclass(frozen=True)
class SkippingGaps:
    """Any loss that is a sum over outputs, to which a missing (NaN) target adds nothing."""

    loss: Loss

    @property
    def link(self) -> str:
        return self.loss.link

    def value(self, z: Array, y: Array, xp: Namespace) -> Array:
        blank, met = self._filling(z, xp)
        filled = self.loss.value(xp.where(y == y, z, blank), xp.where(y == y, y, met), xp)
        gaps = row_sum(xp.astype(y != y, z.dtype), xp)
        return filled - self.loss.value(blank, met, xp) * (gaps / z.shape[1])

    def slope(self, z: Array, y: Array, xp: Namespace) -> Array:
        known = xp.where(y == y, y, self._filling(z, xp)[1])
        return xp.where(y == y, self.loss.slope(z, known, xp), 0.0)

    def _filling(self, z: Array, xp: Namespace) -> tuple[Array, Array]:
        """An output, and the target that it meets exactly."""
        return xp.zeros_like(z), LINKS[self.link](xp.zeros_like(z), xp)


LOSSES: dict[str, type[Loss]] = {
    "cross_entropy": CrossEntropy,
    "binary_cross_entropy": BinaryCrossEntropy,
    "squared": Squared,
    "absolute": Absolute,
    "huber": Huber,
    "poisson": Poisson,
    "tweedie": Tweedie,
    "quantile": Quantile,
}
BY_LINK: dict[str, Loss] = {  # the usual loss, where only a model's link is known
    "identity": Squared(),
    "exp": Poisson(),
    "softmax": CrossEntropy(),
    "sigmoid": BinaryCrossEntropy(),
}
