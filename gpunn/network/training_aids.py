"""What `train` adds to a network while it trains. No parameter's name changes."""

import math
from dataclasses import dataclass
from typing import Any

from gpunn.interface import Array, Arrays, Namespace
from gpunn.network.base import Declared, Layer
from gpunn.network.containers import Sequential
from gpunn.network.dropout import Noise
from gpunn.network.layers import Activation, Dense, Dropout
from gpunn.network.network import Network
from gpunn.network.parameters import Parameter, constant
from gpunn.network.sums import row_sum

MULTIPLIER = "0.multiplier"
_USUAL_FAN_IN = 256  # a weight with this many inputs takes the learning rate as it is
_RATE_RATIOS = {"bias": 1.6, "multiplier": 96.0, "other": 1.0}


@dataclass(frozen=True, repr=False)
class MultipliedDense(Dense):
    """With a fast-learning multiplier on each input, which soon picks out those that matter.

    It multiplies the weight's rows and not the inputs, so its gradient needs no product of its own.
    """

    def declare(self, inputs: int) -> Declared:
        declared, width = super().declare(inputs)
        multiplier = Parameter((inputs, 1), constant(1), "multiplier", decays=False)
        return {"multiplier": multiplier} | declared, width

    def forward(
        self, parameters: Arrays, x: Array, xp: Namespace, noise: Noise | None = None
    ) -> tuple[Array, Any]:
        return super().forward(_multiplied(parameters), x, xp)

    def backward(
        self, parameters: Arrays, saved: Any, d_output: Array, xp: Namespace
    ) -> tuple[Array, Arrays]:
        d_x = d_output @ _multiplied(parameters)["weight"].T
        return d_x, self.gradients(parameters, saved, d_output, xp)

    def gradients(self, parameters: Arrays, saved: Any, d_output: Array, xp: Namespace) -> Arrays:
        gradients = super().gradients(parameters, saved, d_output, xp)
        d_product = gradients["weight"]
        return gradients | {
            "multiplier": row_sum(d_product * parameters["weight"], xp),
            "weight": d_product * parameters["multiplier"],
        }


@dataclass(frozen=True, repr=False)
class RunDropout(Dropout):
    """At the run's rate, which is an array, since it may differ between members."""

    rate: float = 0.0

    def forward(
        self, parameters: Arrays, x: Array, xp: Namespace, noise: Noise | None = None
    ) -> tuple[Array, Any]:
        if noise is None:
            return x, None
        mask = noise.mask(noise.run_rate, x, xp)
        return x * mask, mask


def with_aids(network: Network, *, multiplies_inputs: bool, has_dropout: bool) -> Network:
    def followed_by_dropout(layer: Layer) -> Layer:
        return Sequential(layer, RunDropout()) if isinstance(layer, Activation) else layer

    if not (multiplies_inputs or has_dropout):
        return network
    first, *others = network.layers.mapped(followed_by_dropout) if has_dropout else network.layers
    if multiplies_inputs and isinstance(first, Dense):
        first = MultipliedDense(first.width, first.bias, first.init)
    return Network(Sequential(first, *others), network.inputs)


def without_aids(parameters: Arrays) -> Arrays:
    """The same function's parameters for the plain network."""
    plain = dict(parameters)
    if MULTIPLIER in plain:
        plain["0.weight"] = plain.pop(MULTIPLIER) * plain["0.weight"]
    return plain


def rate_ratio(parameter: Parameter) -> float:
    """A parameter's learning rate over the run's, as in RealMLP (Holzmüller and others, 2024)."""
    if parameter.role == "weight":
        return math.sqrt(_USUAL_FAN_IN / parameter.shape[0])
    return _RATE_RATIOS[parameter.role]


def _multiplied(parameters: Arrays) -> Arrays:
    return parameters | {"weight": parameters["multiplier"] * parameters["weight"]}
