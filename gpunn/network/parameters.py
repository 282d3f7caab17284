"""What a layer declares about each of its parameters, and the rules for their starting values."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

from array_api_compat import array_namespace

from gpunn.interface import Array

Shape: TypeAlias = tuple[int, ...]
Initializer: TypeAlias = Callable[[Any, Shape], Array]  # from a NumPy random generator
_SINE_FREQUENCY = 30  # of a sine network's first layer, in radians for each unit of input


class Parameter(NamedTuple):
    shape: Shape
    initializer: Initializer | None = None  # None if a user's own layer draws it
    role: Literal["weight", "bias", "multiplier", "other"] = "other"
    decays: bool = True

    @property
    def matrix_shape(self) -> tuple[int, int]:
        """Engines hold only matrices, so a vector is one row there."""
        return math.prod(self.shape[:-1]), math.prod(self.shape[-1:])


def constant(value: float) -> Initializer:
    return lambda rng, shape: array_namespace(rng.random(0)).full(shape, float(value))


def normal(deviation: float) -> Initializer:
    return lambda rng, shape: rng.standard_normal(shape) * deviation


def uniform(bound: float) -> Initializer:
    return lambda rng, shape: rng.uniform(-bound, bound, shape)


# From a dense layer's inputs and width, to the rules for its weights and for its biases.
DENSE_INITS: dict[str, Callable[[int, int], tuple[Initializer, Initializer]]] = {
    # Glorot and Bengio (2010)
    "glorot": lambda inputs, width: (uniform(math.sqrt(6 / (inputs + width))), constant(0)),
    # He and others (2015), for ReLU and its like
    "he": lambda inputs, width: (normal(math.sqrt(2 / inputs)), constant(0)),
    "normal": lambda inputs, width: (normal(1 / math.sqrt(inputs)), normal(1)),
    # Sitzmann and others (2020), with their frequency in the weights and not in the activation
    "sine": lambda inputs, width: (uniform(math.sqrt(6 / inputs)), uniform(math.pi)),
    "sine_first": lambda inputs, width: (uniform(_SINE_FREQUENCY / inputs), uniform(math.pi)),
    "uniform": lambda inputs, width: (uniform(1), constant(1)),
    "zero": lambda inputs, width: (constant(0), constant(0)),
}
