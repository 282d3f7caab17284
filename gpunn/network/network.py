"""A tree of layers with the width of its input, which settles every parameter's shape."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gpunn.forking import cached_property
from gpunn.interface import Array, Arrays, Namespace
from gpunn.network.base import Layer, LayerError, Leaf
from gpunn.network.containers import Residual, Sequential
from gpunn.network.layers import Activation, Dense, Dropout, Embedding, Fourier
from gpunn.network.own import Own
from gpunn.network.parameters import Parameter


@dataclass(frozen=True)
class Network:
    layers: Any  # a Sequential, unless a user passes one of the three steps a lone layer
    inputs: int

    def __post_init__(self) -> None:
        self.layers.declare(self.inputs)  # refuses a width that does not fit
        for leaf in self.leaves[1:]:
            if isinstance(leaf.layer, Embedding):
                raise LayerError(
                    f"({leaf.layer}) must be the first layer, since only x itself holds ids.",
                    leaf.path,
                )

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        return dict(self.layers.declare(self.inputs)[0])

    @cached_property
    def width(self) -> int:
        """Of the output."""
        return int(self.layers.declare(self.inputs)[1])

    @cached_property
    def leaves(self) -> list[Leaf]:
        return list(self.layers.leaves(self.inputs))

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """The number of inputs, and then the width of each layer that has a matrix."""
        declared = (leaf.layer.declare(leaf.inputs) for leaf in self.leaves)
        widths = [
            w for parameters, w in declared if any(len(p.shape) > 1 for p in parameters.values())
        ]
        return self.inputs, *widths

    @property
    def embedding(self) -> Embedding | None:
        first = self.leaves[0].layer if self.leaves else None
        return first if isinstance(first, Embedding) else None

    @property
    def starts_dense(self) -> bool:
        """Whether x goes only into a dense layer, and so may be sparse."""
        first = self.layers
        while type(first) is Sequential and len(first):
            first = first[0]
        return isinstance(first, Dense)

    def outputs(self, parameters: Arrays, x: Array, xp: Namespace) -> Array:
        return self.layers.forward(parameters, x, xp)[0]

    # The rest is for the networks that `train` makes, whose last layer is dense.

    @property
    def is_perceptron(self) -> bool:
        """Whether dense layers and one activation take turns, as `hidden` makes them."""
        dense, between = self.layers.layers[::2], self.layers.layers[1::2]
        are_dense = all(isinstance(layer, Dense) and layer.bias for layer in dense)
        are_alike = all(isinstance(layer, Activation) and layer == between[0] for layer in between)
        return are_dense and are_alike and len(dense) > len(between)

    @property
    def activation(self) -> Any:
        """A perceptron's, or None if it has no hidden layer."""
        return self.layers[1].function if len(self.layers) > 1 else None

    def named(self, weights: Sequence[tuple[Array, Array]]) -> Arrays:
        """A perceptron's parameters from `[(W, b), ...]`, where each `b` is 1-D."""
        parameters: Arrays = {}
        for depth, (matrix, bias) in enumerate(weights):
            parameters |= {f"{2 * depth}.weight": matrix, f"{2 * depth}.bias": bias[None, :]}
        return parameters

    def weights(self, parameters: Arrays) -> list[tuple[Array, Array]]:
        """The reverse of `named`."""
        places = range(0, len(self.layers), 2)
        return [(parameters[f"{i}.weight"], parameters[f"{i}.bias"][0, :]) for i in places]

    def tempered(self, parameters: Arrays, temperature: float) -> Arrays:
        """Parameters whose outputs are these ones' over `temperature`."""
        last = map(self.leaves[-1].name_of, ("weight", "bias"))
        return parameters | {name: parameters[name] / temperature for name in last}

    def preceded_by(self, parameters: Arrays, centre: Array, factor: Array) -> Arrays:
        """If the first layer is dense, parameters that do to x what these do to
        (x - centre) * factor."""
        weight, bias = parameters["0.weight"], parameters["0.bias"]
        return parameters | {
            "0.weight": (weight * factor[:, None]).astype(weight.dtype),
            "0.bias": (bias - (centre * factor) @ weight).astype(bias.dtype),
        }

    def followed_by(self, parameters: Arrays, matrix: Array, shift: Array) -> Arrays:
        """Parameters whose outputs are these ones' times `matrix`, plus `shift`."""
        weight, bias = map(self.leaves[-1].name_of, ("weight", "bias"))
        return parameters | {
            weight: parameters[weight] @ matrix,
            bias: parameters[bias] @ matrix + shift,
        }


def perceptron(
    sizes: Sequence[int], activation: Any, inits: tuple[str, str] = ("glorot", "glorot")
) -> Network:
    """`sizes` runs from the inputs to the outputs. `inits` are for hidden layers and the last."""
    layers: list[Layer] = []
    for width in sizes[1:-1]:
        layers += [Dense(width, init=inits[0]), Activation(activation)]
    return Network(Sequential(*layers, Dense(sizes[-1], init=inits[1])), sizes[0])


def first_product(layers: Iterable[Layer]) -> tuple[str, Layer | None] | None:
    """The weight that has a row for each input, if one does, with its layer.

    Further inputs are then further rows of it. Layers that leave columns apart may come first.
    """
    for number, layer in enumerate(layers):
        if isinstance(layer, Dense | Fourier):
            return f"{number}.weight", layer
        if isinstance(layer, Sequential) and not isinstance(layer, Residual):
            inner = first_product(layer)
            return inner and (f"{number}.{inner[0]}", inner[1])
        if not isinstance(layer, Embedding | Dropout):
            return None
    return f"{len(list(layers))}.weight", None  # the output layer that comes after these


def own_parts(layers: Iterable[Layer]) -> Iterator[Own]:
    """The user's own layers and activations, in order."""
    for layer in layers:
        if isinstance(layer, Sequential):
            yield from own_parts(layer)
        elif isinstance(part := getattr(layer, "function", layer), Own):
            yield part
