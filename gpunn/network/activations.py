"""Activations, each with its derivative beside it. `a` is always `value(z)`."""

import math
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from gpunn.interface import Array, Namespace


@runtime_checkable
class Activation(Protocol):
    def value(self, z: Array, xp: Namespace) -> Array: ...

    def slope(self, z: Array, a: Array, xp: Namespace) -> Array: ...


def sigmoid(z: Array, xp: Namespace) -> Array:
    return 1 / (1 + xp.exp(-z))


@dataclass(frozen=True)
class Identity:
    def value(self, z: Array, xp: Namespace) -> Array:
        return z

    def slope(self, z: Array, a: Array, xp: Namespace) -> Array:
        return xp.ones_like(z)


@dataclass(frozen=True)
class Sigmoid:
    def value(self, z: Array, xp: Namespace) -> Array:
        return sigmoid(z, xp)

    def slope(self, z: Array, a: Array, xp: Namespace) -> Array:
        return a * (1 - a)


@dataclass(frozen=True)
class Tanh:
    def value(self, z: Array, xp: Namespace) -> Array:
        return xp.tanh(z)

    def slope(self, z: Array, a: Array, xp: Namespace) -> Array:
        return 1 - a * a


@dataclass(frozen=True)
class ReLU:
    def value(self, z: Array, xp: Namespace) -> Array:
        return xp.maximum(z, 0.0)

    def slope(self, z: Array, a: Array, xp: Namespace) -> Array:
        return xp.astype(a > 0, a.dtype)


@dataclass(frozen=True)
class LeakyReLU:
    """z above 0, and `negative_slope` times z below."""

    negative_slope: float = 0.01

    def value(self, z: Array, xp: Namespace) -> Array:
        return xp.where(z > 0, z, self.negative_slope * z)

    def slope(self, z: Array, a: Array, xp: Namespace) -> Array:
        return xp.where(z > 0, xp.ones_like(z), self.negative_slope)


@dataclass(frozen=True)
class SELU:
    """The self-normalising unit of Klambauer et al. (2017)."""

    SCALE = 1.0507009873554805
    FLOOR = SCALE * 1.6732632423543772

    def value(self, z: Array, xp: Namespace) -> Array:
        below = self.FLOOR * (xp.exp(xp.minimum(z, 0.0)) - 1)
        return self.SCALE * xp.maximum(z, 0.0) + below

    def slope(self, z: Array, a: Array, xp: Namespace) -> Array:
        return xp.where(a > 0, self.SCALE, a + self.FLOOR)


@dataclass(frozen=True)
class SiLU:
    def value(self, z: Array, xp: Namespace) -> Array:
        return z * sigmoid(z, xp)

    def slope(self, z: Array, a: Array, xp: Namespace) -> Array:
        return a + sigmoid(z, xp) * (1 - a)


@dataclass(frozen=True)
class GELU:
    """The tanh form, written with (1 + tanh(u)) / 2 = sigmoid(2u)."""

    LINEAR = 2 * math.sqrt(2 / math.pi)
    CUBIC = 0.044715 * LINEAR

    def value(self, z: Array, xp: Namespace) -> Array:
        return z * self._gate(z, xp)

    def slope(self, z: Array, a: Array, xp: Namespace) -> Array:
        gate = self._gate(z, xp)
        return gate + a * (1 - gate) * (self.LINEAR + 3 * self.CUBIC * (z * z))

    def _gate(self, z: Array, xp: Namespace) -> Array:
        return sigmoid(z * (self.LINEAR + self.CUBIC * (z * z)), xp)


@dataclass(frozen=True)
class Mish:
    """z tanh(softplus(z)), which is z n / (n + 2) for n = e^z (e^z + 2)."""

    def value(self, z: Array, xp: Namespace) -> Array:
        _, n, inverse = self._parts(z, xp)
        return z * (n * inverse)

    def slope(self, z: Array, a: Array, xp: Namespace) -> Array:
        e, n, inverse = self._parts(z, xp)
        return n * inverse + 4 * z * (e * inverse) * ((e + 1) * inverse)

    def _parts(self, z: Array, xp: Namespace) -> tuple[Array, Array, Array]:
        e = xp.exp(xp.minimum(z, 30.0))  # the gate is 1 by then, and n must not overflow
        n = e * (e + 2)
        return e, n, 1 / (n + 2)


@dataclass(frozen=True)
class Sine:
    def value(self, z: Array, xp: Namespace) -> Array:
        return xp.sin(z)

    def slope(self, z: Array, a: Array, xp: Namespace) -> Array:
        return xp.cos(z)


ACTIVATIONS: dict[str, type[Activation]] = {
    "identity": Identity,
    "sigmoid": Sigmoid,
    "tanh": Tanh,
    "relu": ReLU,
    "leaky_relu": LeakyReLU,
    "selu": SELU,
    "silu": SiLU,
    "gelu": GELU,
    "mish": Mish,
    "sine": Sine,
}
