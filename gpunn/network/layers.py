"""The layers. Each keeps its forward pass beside its backward one, and knows no back end.

Rows are examples. `d_output` is the loss's gradient at a layer's output, and the gradient at a
parameter is a sum over rows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from gpunn.errors import InputError
from gpunn.interface import Array, Arrays, Namespace
from gpunn.network.activations import ACTIVATIONS
from gpunn.network.base import Declared, Layer, LayerError, settle, whole_number
from gpunn.network.dropout import Noise
from gpunn.network.own import OwnActivation, as_activation, name_of_part
from gpunn.network.parameters import DENSE_INITS, Parameter, constant, normal
from gpunn.network.sums import column_sum, row_mean, sum_by_id

_MOST_LEVELS = 2**24  # ids travel as floats, and float32 holds every whole number up to this


@dataclass(frozen=True, repr=False)
class Dense(Layer):
    """`x @ weight + bias`, with a `weight` of shape (inputs, width).

    `init` names the rule for its starting values: "glorot", "he", "normal", "uniform" or "zero";
    or in a sine network, "sine_first" for the first layer and "sine" for the others.
    """

    width: int
    bias: bool = True
    init: str = "glorot"

    def __post_init__(self) -> None:
        if self.bias not in (True, False):
            raise InputError(
                f"Dense's bias must be True or False, not {self.bias!r}. Dense takes only its own "
                "width, since the data gives the number of inputs."
            )
        if not (isinstance(self.init, str) and self.init in DENSE_INITS):
            raise InputError(
                f"Dense's init is {self.init!r}. Use one of: {', '.join(DENSE_INITS)}."
            )
        settle(self, width=whole_number(self, "width", self.width), bias=bool(self.bias))

    def declare(self, inputs: int) -> Declared:
        for_weight, for_bias = DENSE_INITS[self.init](inputs, self.width)
        declared = {"weight": Parameter((inputs, self.width), for_weight, "weight")}
        if self.bias:
            declared["bias"] = Parameter((self.width,), for_bias, "bias")
        return declared, self.width

    def forward(
        self, parameters: Arrays, x: Array, xp: Namespace, noise: Noise | None = None
    ) -> tuple[Array, Any]:
        output = x @ parameters["weight"]  # (rows, inputs) -> (rows, width)
        return (output + parameters["bias"] if self.bias else output), x

    def backward(
        self, parameters: Arrays, saved: Any, d_output: Array, xp: Namespace
    ) -> tuple[Array, Arrays]:
        return d_output @ parameters["weight"].T, self.gradients(parameters, saved, d_output, xp)

    def gradients(self, parameters: Arrays, saved: Any, d_output: Array, xp: Namespace) -> Arrays:
        gradients = {"weight": saved.T @ d_output}
        if self.bias:
            gradients["bias"] = column_sum(d_output, xp)
        return gradients


@dataclass(frozen=True, repr=False)
class Activation(Layer):
    """A function of each value. It is a name such as "relu" or "sine", or your own `f(z, xp)`."""

    function: Any

    def __post_init__(self) -> None:
        settle(self, function=as_activation(self.function))

    def forward(
        self, parameters: Arrays, x: Array, xp: Namespace, noise: Noise | None = None
    ) -> tuple[Array, Any]:
        a = self.function.value(x, xp)
        return a, (x, a)

    def backward(
        self, parameters: Arrays, saved: Any, d_output: Array, xp: Namespace
    ) -> tuple[Array, Arrays]:
        z, a = saved
        if isinstance(self.function, OwnActivation):
            return self.function.backward(z, a, d_output, xp), {}
        return d_output * self.function.slope(z, a, xp), {}

    def __repr__(self) -> str:
        names = [repr(name) for name, kind in ACTIVATIONS.items() if kind() == self.function]
        return f"Activation({names[0] if names else name_of_part(self.function)})"


@dataclass(frozen=True, repr=False)
class Dropout(Layer):
    """In training, zeroes each value with probability `rate`, and scales up the others."""

    rate: float

    def __post_init__(self) -> None:
        if not (isinstance(self.rate, Real) and 0 <= self.rate < 1):
            raise InputError(f"Dropout's rate must be from 0 to below 1, not {self.rate!r}.")
        settle(self, rate=float(self.rate))

    def forward(
        self, parameters: Arrays, x: Array, xp: Namespace, noise: Noise | None = None
    ) -> tuple[Array, Any]:
        if noise is None or not self.rate:
            return x, None
        mask = noise.mask(self.rate, x, xp)
        return x * mask, mask

    def backward(
        self, parameters: Arrays, saved: Any, d_output: Array, xp: Namespace
    ) -> tuple[Array, Arrays]:
        return (d_output if saved is None else d_output * saved), {}


@dataclass(frozen=True, repr=False)
class LayerNorm(Layer):
    """Gives each row a mean of 0 and a variance of 1, then applies a `weight` and a `bias`."""

    EPSILON = 1e-5

    def declare(self, inputs: int) -> Declared:
        weight, bias = Parameter((inputs,), constant(1)), Parameter((inputs,), constant(0))
        return {"weight": weight, "bias": bias}, inputs

    def forward(
        self, parameters: Arrays, x: Array, xp: Namespace, noise: Noise | None = None
    ) -> tuple[Array, Any]:
        centred = x - row_mean(x, xp)
        factor = 1 / xp.sqrt(row_mean(centred * centred, xp) + self.EPSILON)  # (rows, 1)
        normalised = centred * factor
        return normalised * parameters["weight"] + parameters["bias"], (normalised, factor)

    def backward(
        self, parameters: Arrays, saved: Any, d_output: Array, xp: Namespace
    ) -> tuple[Array, Arrays]:
        normalised, factor = saved
        d_normalised = d_output * parameters["weight"]
        through_mean = row_mean(d_normalised, xp)
        through_variance = normalised * row_mean(d_normalised * normalised, xp)
        gradients = {
            "weight": column_sum(d_output * normalised, xp),
            "bias": column_sum(d_output, xp),
        }
        return factor * (d_normalised - through_mean - through_variance), gradients


@dataclass(frozen=True, repr=False)
class Fourier(Layer):
    """`width` outputs: the sines, then the cosines, along random directions (Tancik and others,
    2020). `scale` is their typical frequency, in cycles for each unit of input."""

    width: int
    scale: float = 1.0

    def __post_init__(self) -> None:
        if whole_number(self, "width", self.width) % 2:
            raise InputError(f"Fourier's width must be even, for pairs of waves, not {self.width}.")
        if not (isinstance(self.scale, Real) and 0 < self.scale < math.inf):
            raise InputError(f"Fourier's scale must be a number above 0, not {self.scale!r}.")
        settle(self, width=int(self.width), scale=float(self.scale))

    def declare(self, inputs: int) -> Declared:
        directions = Parameter((inputs, self.width // 2), normal(self.scale), decays=False)
        return {"weight": directions}, self.width

    def forward(
        self, parameters: Arrays, x: Array, xp: Namespace, noise: Noise | None = None
    ) -> tuple[Array, Any]:
        angles = 2 * math.pi * (x @ parameters["weight"])
        sines, cosines = xp.sin(angles), xp.cos(angles)
        return xp.concat([sines, cosines], axis=1), (x, sines, cosines)

    def backward(
        self, parameters: Arrays, saved: Any, d_output: Array, xp: Namespace
    ) -> tuple[Array, Arrays]:
        x, sines, cosines = saved
        d_sines, d_cosines = d_output[:, : self.width // 2], d_output[:, self.width // 2 :]
        d_cycles = 2 * math.pi * (d_sines * cosines - d_cosines * sines)
        return d_cycles @ parameters["weight"].T, {"weight": x.T @ d_cycles}


@dataclass(frozen=True, repr=False)
class Embedding(Layer):
    """Replaces each of the first `len(levels)` columns, an id, by a learned vector of `width`.

    Column j holds whole numbers from 0 to below `levels[j]`, and its vectors are the rows of
    `weight{j}`. Other columns pass through. It must be the network's first layer.
    """

    levels: Sequence[int]
    width: int

    def __post_init__(self) -> None:
        if not hasattr(self.levels, "__len__") or not len(self.levels):
            raise InputError(
                f"Embedding's levels must list how many ids each column has, as in [1000, 50], "
                f"not {self.levels!r}."
            )
        levels = tuple(whole_number(self, "levels", count) for count in self.levels)
        if max(levels) > _MOST_LEVELS:
            raise InputError(f"An Embedding's column can have at most {_MOST_LEVELS:,} levels.")
        settle(self, levels=levels, width=whole_number(self, "width", self.width))

    def declare(self, inputs: int) -> Declared:
        if inputs < len(self.levels):
            raise LayerError(
                f"({self}) needs {len(self.levels)} columns of ids, but gets {inputs}."
            )
        tables = {
            f"weight{column}": Parameter((count, self.width), normal(0.1))
            for column, count in enumerate(self.levels)
        }
        return tables, len(tables) * (self.width - 1) + inputs

    def forward(
        self, parameters: Arrays, x: Array, xp: Namespace, noise: Noise | None = None
    ) -> tuple[Array, Any]:
        ids = self.ids(x, xp)
        parts = [xp.take(parameters[f"weight{i}"], column, axis=0) for i, column in enumerate(ids)]
        if x.shape[1] > len(ids):
            parts.append(x[:, len(ids) :])
        return xp.concat(parts, axis=1), ids

    def backward(
        self, parameters: Arrays, saved: Any, d_output: Array, xp: Namespace
    ) -> tuple[Array, Arrays]:
        gradients, end = {}, 0
        for column, (ids, count) in enumerate(zip(saved, self.levels)):
            start, end = end, end + self.width
            gradients[f"weight{column}"] = sum_by_id(d_output[:, start:end], ids, count, xp)
        d_x = xp.zeros_like(d_output[:, : len(saved)])  # an id has no slope
        if d_output.shape[1] > end:
            d_x = xp.concat([d_x, d_output[:, end:]], axis=1)
        return d_x, gradients

    def ids(self, x: Array, xp: Namespace) -> list[Array]:
        """Callers refuse a bad id. Until then, it is held within its table."""
        return [
            xp.astype(xp.where(x[:, i] > 0, xp.minimum(x[:, i], count - 1.0), 0.0), xp.int32)
            for i, count in enumerate(self.levels)
        ]

    def bad_ids(self, x: Array, xp: Namespace) -> Array:
        """For each row and column of ids, whether it is out of range or not whole."""
        checks = []
        for column, count in enumerate(self.levels):
            ids = x[:, column]
            checks.append(~((ids >= 0) & (ids <= count - 1) & (ids == xp.floor(ids))))
        return xp.stack(checks, axis=1)
