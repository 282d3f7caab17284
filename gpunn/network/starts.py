"""How a dense layer's weights and biases are drawn before training."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from gpunn.interface import Array

# From a random generator and a shape to the values, or to one value for them all.
Start: TypeAlias = Callable[[Any, tuple[int, int]], Array]


def constant(value: float) -> Start:
    return lambda rng, shape: value


def _glorot(rng: Any, shape: tuple[int, int]) -> Array:
    bound = math.sqrt(6 / sum(shape))  # Glorot and Bengio (2010)
    return rng.uniform(-bound, bound, shape)


def _normal(rng: Any, shape: tuple[int, int]) -> Array:
    return rng.standard_normal(shape) / math.sqrt(shape[0])


def _uniform(rng: Any, shape: tuple[int, int]) -> Array:
    return rng.uniform(-1, 1, shape)


STARTS: dict[str, tuple[Start, Start]] = {  # of the weights, and of the biases
    "glorot": (_glorot, constant(0)),
    "normal": (_normal, _normal),
    "uniform": (_uniform, constant(1)),
    "zero": (constant(0), constant(0)),
}
