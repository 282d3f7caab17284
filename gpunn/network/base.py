"""What every layer offers."""

import dataclasses
from collections.abc import Iterator
from numbers import Integral
from typing import Any, TypeAlias

from gpunn.errors import InputError
from gpunn.interface import Array, Arrays, Namespace
from gpunn.network.dropout import Noise
from gpunn.network.parameters import Parameter

Declared: TypeAlias = tuple[dict[str, Parameter], int]  # the parameters, and the output's width


class LayerError(InputError):
    """A layer does not fit its place. Each container that it passes through adds to the path."""

    def __init__(self, problem: str, path: tuple[int, ...] = ()) -> None:
        super().__init__(problem, path)
        self.problem, self.path = problem, path

    def __str__(self) -> str:
        place = f"Layer {'.'.join(map(str, self.path))}" if self.path else "The network"
        return f"{place} {self.problem}"


class Layer:
    """A layer holds settings and no arrays, so one serves any library, device and input width."""

    def declare(self, inputs: int) -> Declared:
        return {}, inputs

    def draw(self, inputs: int, rng: Any) -> tuple[Arrays, int]:
        """NumPy parameters to start from, and the output's width."""
        declared, width = self.declare(inputs)
        drawn = {n: p.initializer(rng, p.shape) for n, p in declared.items() if p.initializer}
        return drawn, width

    def forward(
        self, parameters: Arrays, x: Array, xp: Namespace, noise: Noise | None = None
    ) -> tuple[Array, Any]:
        """The output, and what `backward` needs. There is `noise` only in training."""
        raise NotImplementedError

    def backward(
        self, parameters: Arrays, saved: Any, d_output: Array, xp: Namespace
    ) -> tuple[Array, Arrays]:
        """From the loss's gradient at the output, that at the input and at each parameter."""
        raise NotImplementedError

    def gradients(self, parameters: Arrays, saved: Any, d_output: Array, xp: Namespace) -> Arrays:
        """Only those at the parameters, which may be much less work."""
        return self.backward(parameters, saved, d_output, xp)[1]

    def leaves(self, inputs: int, path: tuple[int, ...] = ()) -> Iterator["Leaf"]:
        """The layers that hold no others, in order."""
        yield Leaf(self, inputs, path)

    def __repr__(self) -> str:
        """As it would be typed."""
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        values = {field.name: getattr(self, field.name) for field in fields}
        words = [
            repr(value) if field.default is dataclasses.MISSING else f"{field.name}={value!r}"
            for field, value in zip(fields, values.values())
            if value != field.default
        ]
        return f"{type(self).__name__}({', '.join(words)})"


@dataclasses.dataclass(frozen=True)
class Leaf:
    layer: Layer
    inputs: int
    path: tuple[int, ...]

    def name_of(self, parameter: str) -> str:
        return ".".join([*map(str, self.path), parameter])


def whole_number(layer: Layer, name: str, value: Any) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < 1:
        kind = type(layer).__name__
        raise InputError(f"{kind}'s {name} must be a whole number, 1 or more, not {value!r}.")
    return int(value)


def settle(layer: Layer, **values: Any) -> None:
    """Replace fields of a frozen layer, as it is made, by their checked forms."""
    for name, value in values.items():
        object.__setattr__(layer, name, value)
