"""Layers that hold layers. A parameter's name starts with its layer's place, as in "2.1.weight"."""

import contextlib
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from gpunn.errors import InputError
from gpunn.interface import Array, Arrays, Namespace
from gpunn.network.base import Declared, Layer, LayerError, Leaf
from gpunn.network.dropout import Noise
from gpunn.network.own import as_layer

T = TypeVar("T")


class Sequential(Layer):
    """Its layers, one after another. `network[:k]` is the first k, with the same parameters."""

    def __init__(self, *layers: Any) -> None:
        is_list = len(layers) == 1 and isinstance(layers[0], list | tuple)
        self.layers = tuple(map(as_layer, layers[0] if is_list else layers))
        self.first = 0  # the first layer's number, which a slice keeps

    def declare(self, inputs: int) -> Declared:
        return self._gathered(lambda layer, width: layer.declare(width), inputs)

    def draw(self, inputs: int, rng: Any) -> tuple[Arrays, int]:
        return self._gathered(lambda layer, width: layer.draw(width, rng), inputs)

    def forward(
        self, parameters: Arrays, x: Array, xp: Namespace, noise: Noise | None = None
    ) -> tuple[Array, Any]:
        """Feedforward: through each layer in turn."""
        saved = []
        for layer, layer_parameters in zip(self.layers, self._by_layer(parameters)):
            x, for_backward = layer.forward(layer_parameters, x, xp, noise)
            saved.append(for_backward)
        return x, saved

    def backward(
        self, parameters: Arrays, saved: Any, d_output: Array, xp: Namespace, *, inputs: bool = True
    ) -> tuple[Array, Arrays]:
        """Backprop: through each layer in reverse. Without `inputs`, it stops short of x."""
        by_layer = self._by_layer(parameters)
        gradients: Arrays = {}
        for index, layer in reversed(list(enumerate(self.layers))):
            if index or inputs:
                d_output, by_name = layer.backward(by_layer[index], saved[index], d_output, xp)
            else:
                by_name = layer.gradients(by_layer[index], saved[index], d_output, xp)
                d_output = None
            gradients |= _named(self.first + index, by_name)
        return d_output, gradients

    def gradients(self, parameters: Arrays, saved: Any, d_output: Array, xp: Namespace) -> Arrays:
        return Sequential.backward(self, parameters, saved, d_output, xp, inputs=False)[1]

    def leaves(self, inputs: int, path: tuple[int, ...] = ()) -> Iterator[Leaf]:
        for number, layer in enumerate(self.layers, self.first):
            yield from layer.leaves(inputs, (*path, number))
            inputs = layer.declare(inputs)[1]

    def mapped(self, change: Callable[[Layer], Layer]) -> "Sequential":
        """The same tree, with `change` made to each layer that holds no others."""
        changed = [
            layer.mapped(change) if isinstance(layer, Sequential) else change(layer)
            for layer in self.layers
        ]
        return type(self)(*changed).numbered_from(self.first)

    def numbered_from(self, first: int) -> "Sequential":
        numbered = type(self)(*self.layers)
        numbered.first = first
        return numbered

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return self.layers[index]
        start, _, step = index.indices(len(self))
        if step != 1:
            raise InputError("A slice of a network must take neighbouring layers, in their order.")
        return Sequential(*self.layers[index]).numbered_from(self.first + start)

    def __len__(self) -> int:
        return len(self.layers)

    def __iter__(self) -> Iterator[Layer]:
        return iter(self.layers)

    def __eq__(self, other: Any) -> bool:
        is_alike = type(other) is type(self) and other.first == self.first
        return is_alike and other.layers == self.layers

    def __hash__(self) -> int:
        return hash((self.first, self.layers))

    def __repr__(self) -> str:
        lines = [f"{number}: {layer!r}\n" for number, layer in enumerate(self.layers, self.first)]
        return f"{type(self).__name__}(\n{textwrap.indent(''.join(lines), '  ')})"

    def _by_layer(self, parameters: Arrays) -> list[Arrays]:
        groups: dict[str, Arrays] = defaultdict(dict)
        for name, array in parameters.items():
            number, _, rest = name.partition(".")
            groups[number][rest] = array
        return [groups[str(self.first + index)] for index in range(len(self.layers))]

    def _gathered(
        self, ask: Callable[[Layer, int], tuple[dict[str, T], int]], width: int
    ) -> tuple[dict[str, T], int]:
        gathered: dict[str, T] = {}
        for number, layer in enumerate(self.layers, self.first):
            with inside(number):
                by_name, width = ask(layer, width)
            gathered |= _named(number, by_name)
        return gathered, width


class Residual(Sequential):
    """Adds its input to the output of its layers, which must be as wide."""

    def declare(self, inputs: int) -> Declared:
        declared, width = super().declare(inputs)
        if width != inputs:
            raise LayerError(
                f"(Residual) gets {inputs} columns, but its layers give {width}, so the two cannot "
                f"be added. End it with Dense({inputs}), or put Dense({width}) before it."
            )
        return declared, width

    def forward(
        self, parameters: Arrays, x: Array, xp: Namespace, noise: Noise | None = None
    ) -> tuple[Array, Any]:
        output, saved = super().forward(parameters, x, xp, noise)
        return x + output, saved

    def backward(  # type: ignore[override]
        self, parameters: Arrays, saved: Any, d_output: Array, xp: Namespace
    ) -> tuple[Array, Arrays]:
        d_x, gradients = super().backward(parameters, saved, d_output, xp)
        return d_x + d_output, gradients


def as_sequential(layers: Any) -> Sequential:
    """Of a list of layers, of a `Sequential`'s, or of a lone one."""
    is_several = type(layers) is Sequential or isinstance(layers, list | tuple)
    return Sequential(*(layers if is_several else [layers]))


@contextlib.contextmanager
def inside(*path: int) -> Iterator[None]:
    """Add to the path of a layer that is at fault."""
    try:
        yield
    except LayerError as error:
        raise LayerError(error.problem, (*path, *error.path)) from error.__cause__


def _named(number: int, by_name: dict[str, T]) -> dict[str, T]:
    return {f"{number}.{name}": value for name, value in by_name.items()}
