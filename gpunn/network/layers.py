"""Layers. Each declares its parameters, and keeps its forward pass beside its backward one.

Variables are 2-D arrays by name. A layer's fields are plain values, which the model file holds.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpunn.interface import Array, Arrays, Namespace, Rows
from gpunn.network.activations import Activation
from gpunn.network.dropout import as_words, dropout_mask
from gpunn.network.starts import STARTS, Start, constant

_USUAL_FAN_IN = 256  # whose weights take the learning rate as it is


class Parameter(NamedTuple):
    name: str
    shape: tuple[int, int]
    start: Start
    rate_ratio: float = 1.0  # its learning rate over the run's
    decays: bool = True
    penalty: str = ""  # the variable, if it is there, that weighs an L2 penalty on it


class Layer:
    @property
    def parameters(self) -> list[Parameter]:
        return []

    def forward(self, v: Arrays, x: Array, rows: Rows | None, xp: Namespace) -> tuple[Array, Any]:
        """The output, and what to save for the way back. There are `rows` only in training."""
        raise NotImplementedError

    def backward(self, v: Arrays, saved: Any, d_y: Array, xp: Namespace) -> Array:
        """The loss's gradient at the input, given that at the output."""
        raise NotImplementedError

    def gradients(self, v: Arrays, saved: Any, d_y: Array, xp: Namespace) -> Arrays:
        """The loss's gradient at each parameter, summed over rows."""
        return {}


@dataclass(frozen=True)
class Dense(Layer):
    depth: int
    inputs: int
    outputs: int
    start: str = "glorot"  # a key of STARTS
    has_own_rates: bool = False

    @property
    def weights(self) -> str:
        return f"weights{self.depth}"

    @property
    def bias(self) -> str:
        return f"bias{self.depth}"

    @property
    def parameters(self) -> list[Parameter]:
        starts, shape = STARTS[self.start], (self.inputs, self.outputs)
        ratios = (math.sqrt(_USUAL_FAN_IN / self.inputs), 1.6) if self.has_own_rates else (1, 1)
        return [
            Parameter(self.weights, shape, starts[0], ratios[0], penalty="l2"),
            Parameter(self.bias, (1, self.outputs), starts[1], ratios[1]),
        ]

    def matrix(self, v: Arrays) -> Array:
        return v[self.weights]

    def forward(self, v: Arrays, x: Array, rows: Rows | None, xp: Namespace) -> tuple[Array, Any]:
        return x @ self.matrix(v) + v[self.bias], x  # (rows, inputs) -> (rows, outputs)

    def backward(self, v: Arrays, saved: Any, d_y: Array, xp: Namespace) -> Array:
        return d_y @ self.matrix(v).T

    def gradients(self, v: Arrays, saved: Any, d_y: Array, xp: Namespace) -> Arrays:
        return {self.weights: saved.T @ d_y, self.bias: column_sum(d_y, xp)}


@dataclass(frozen=True)
class ScaledDense(Dense):
    """With a fast-learning multiplier on each input, which soon picks out those that matter.

    It multiplies the weights' rows and not the inputs, so its gradient needs no product of its own.
    """

    @property
    def parameters(self) -> list[Parameter]:
        shape, one = (self.inputs, 1), constant(1)
        scale = Parameter("scale", shape, one, rate_ratio=96, decays=False, penalty="input_penalty")
        return [scale, *super().parameters]

    def matrix(self, v: Arrays) -> Array:
        return v["scale"] * v[self.weights]

    def gradients(self, v: Arrays, saved: Any, d_y: Array, xp: Namespace) -> Arrays:
        gradients = super().gradients(v, saved, d_y, xp)
        d_matrix = gradients[self.weights]
        d_scale = xp.sum(d_matrix * v[self.weights], axis=1, keepdims=True)
        return gradients | {self.weights: d_matrix * v["scale"], "scale": d_scale}


@dataclass(frozen=True)
class Activate(Layer):
    activation: Activation

    def forward(self, v: Arrays, x: Array, rows: Rows | None, xp: Namespace) -> tuple[Array, Any]:
        a = self.activation.value(x, xp)
        return a, (x, a)

    def backward(self, v: Arrays, saved: Any, d_y: Array, xp: Namespace) -> Array:
        z, a = saved
        return d_y * self.activation.slope(z, a, xp)


@dataclass(frozen=True)
class Dropout(Layer):
    """Does nothing unless the variables have a "dropout" rate, as they may in training."""

    depth: int

    def forward(self, v: Arrays, x: Array, rows: Rows | None, xp: Namespace) -> tuple[Array, Any]:
        if rows is None or "dropout" not in v:
            return x, None
        key = as_words(rows.key, xp) + self.depth
        mask = dropout_mask(v["dropout"], key, rows.position, x, xp)
        return x * mask, mask

    def backward(self, v: Arrays, saved: Any, d_y: Array, xp: Namespace) -> Array:
        return d_y if saved is None else d_y * saved


def column_sum(values: Array, xp: Namespace) -> Array:
    return xp.sum(values, axis=0, keepdims=True)
