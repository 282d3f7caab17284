"""A user's own layers, and the same networks written for PyTorch's autograd."""

import math

import numpy as np

from gpunn import nn
from gpunn.network.activations import ACTIVATIONS
from tests.helpers import needed


class Gate:
    def init(self, inputs, rng):
        return {"weight": rng.normal(size=(inputs, inputs)) / inputs**0.5}, inputs

    def apply(self, parameters, x, xp):
        return x * xp.tanh(x @ parameters["weight"])


class GLU:
    """With a vector and a number among its parameters, and slices of columns."""

    def __init__(self, width):
        self.width = width

    def init(self, inputs, rng):
        weight = rng.normal(size=(2 * self.width, inputs)) / inputs**0.5
        return {"weight": weight, "bias": np.zeros(2 * self.width), "gain": np.ones(())}, self.width

    def apply(self, parameters, x, xp):
        both = x @ parameters["weight"].T + parameters["bias"]
        return parameters["gain"] * both[:, : self.width] / (1 + xp.exp(-both[:, self.width :]))


class WithNorm:
    """Its input, and then a column for each row's root mean square."""

    def init(self, inputs, rng):
        return {}, inputs + 1

    def apply(self, parameters, x, xp):
        return xp.concat([x, xp.sqrt(xp.mean(x**2, axis=1) + 0.1)[:, None]], axis=1)


def softsign(z, xp):
    return z / (1 + xp.abs(z))


def softmax(z, xp):
    powers = xp.exp(z - xp.max(z, axis=1, keepdims=True))
    return powers / xp.sum(powers, axis=1, keepdims=True)


EVERY_LAYER = [
    nn.Embedding([5, 3], 2),
    nn.Dense(6, init="he"),
    nn.Activation("gelu"),
    nn.Residual(nn.LayerNorm(), nn.Dropout(0.1), nn.Dense(6, bias=False), Gate()),
    nn.Sequential(nn.Fourier(4, scale=0.1), WithNorm()),
    GLU(7),
    nn.Activation(softsign),
]


def rows_with_ids(rows=120, seed=0):
    """For `EVERY_LAYER`: two columns of ids and two of numbers, and a target of them all."""
    rng = np.random.default_rng(seed)
    X = np.c_[rng.integers(5, size=rows), rng.integers(3, size=rows), rng.normal(size=(rows, 2))]
    return X, np.sin(2 * X[:, 0]) + (X[:, 1] == 1) + 0.5 * X[:, 2]


def in_torch(layer, parameters, x):
    """The layer's output by PyTorch's own functions."""
    torch, functions = needed("torch"), needed("torch.nn.functional")
    if isinstance(layer, nn.Sequential):
        output = x
        for number, inner in enumerate(layer):
            prefix = f"{number}."
            own = {n.removeprefix(prefix): a for n, a in parameters.items() if n.startswith(prefix)}
            output = in_torch(inner, own, output)
        return x + output if isinstance(layer, nn.Residual) else output
    if isinstance(layer, nn.Dense):
        return functions.linear(x, parameters["weight"].T, parameters.get("bias"))
    if isinstance(layer, nn.LayerNorm):
        return functions.layer_norm(x, x.shape[1:], parameters["weight"], parameters["bias"])
    if isinstance(layer, nn.Dropout):
        return x
    if isinstance(layer, nn.Fourier):
        angles = 2 * math.pi * x @ parameters["weight"]
        return torch.cat([angles.sin(), angles.cos()], 1)
    if isinstance(layer, nn.Embedding):
        count = len(layer.levels)
        tables = [parameters[f"weight{column}"] for column in range(count)]
        vectors = [functions.embedding(x[:, i].long(), table) for i, table in enumerate(tables)]
        return torch.cat([*vectors, x[:, count:]], 1)
    xp = needed("array_api_compat.torch")
    if not isinstance(layer, nn.Activation):
        return layer.source.apply(parameters, x, xp)
    if hasattr(layer.function, "source"):
        return layer.function.source(x, xp)
    name = next(name for name, kind in ACTIVATIONS.items() if kind() == layer.function)
    special = {"identity": torch.clone, "sine": torch.sin}
    special["gelu"] = lambda z: functions.gelu(z, approximate="tanh")
    return (special.get(name) or getattr(functions, name))(x)
