"""A network is its layers: feedforward goes through them, and backprop comes back."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from gpunn.forking import cached_property
from gpunn.interface import Array, Arrays, Namespace, Rows
from gpunn.network.activations import Activation
from gpunn.network.layers import Activate, Dense, Dropout, Layer, Parameter, ScaledDense


@dataclass(frozen=True)
class Network:
    layers: tuple[Layer, ...]

    @cached_property
    def parameters(self) -> list[Parameter]:
        return [parameter for layer in self.layers for parameter in layer.parameters]

    @cached_property
    def dense(self) -> list[Dense]:
        return [layer for layer in self.layers if isinstance(layer, Dense)]

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of inputs, and then each dense layer's width."""
        return self.dense[0].inputs, *(layer.outputs for layer in self.dense)

    @property
    def activation(self) -> Activation | None:
        return next((a.activation for a in self.layers if isinstance(a, Activate)), None)

    def with_inputs(self, inputs: int) -> "Network":
        return Network((replace(self.dense[0], inputs=inputs), *self.layers[1:]))

    def feedforward(
        self, variables: Arrays, x: Array, xp: Namespace, rows: Rows | None = None
    ) -> tuple[Array, list[Any]]:
        """The raw outputs, and what each layer saved for backprop."""
        saved = []
        for layer in self.layers:
            x, own = layer.forward(variables, x, rows, xp)
            saved.append(own)
        return x, saved

    def backprop(self, variables: Arrays, saved: list[Any], d_y: Array, xp: Namespace) -> Arrays:
        """Turn `d_y`, the loss's gradient at the outputs, into one gradient per parameter."""
        gradients: Arrays = {}
        for index, layer in reversed(list(enumerate(self.layers))):
            gradients |= layer.gradients(variables, saved[index], d_y, xp)
            if index > 0:  # the input has nothing to learn, so skip its product
                d_y = layer.backward(variables, saved[index], d_y, xp)
        return gradients

    def input_gradients(self, variables: Arrays, saved: list[Any], xp: Namespace) -> list[Array]:
        """For each raw output, backprop all the way to the inputs."""
        matrix, gradients = self.dense[-1].matrix(variables), []
        for output in range(matrix.shape[1]):
            d_y = xp.broadcast_to(matrix[:, output], saved[-1].shape)
            for layer, own in reversed(list(zip(self.layers[:-1], saved))):
                d_y = layer.backward(variables, own, d_y, xp)
            gradients.append(d_y)
        return gradients

    def outputs(self, parameters: Arrays, x: Array, xp: Namespace) -> Array:
        return self.feedforward(parameters, x, xp)[0]

    def named(self, weights: Sequence[tuple[Array, Array]]) -> Arrays:
        """The dense layers' parameters from `[(W, b), ...]`, where each `b` is 1-D."""
        parameters: Arrays = {}
        for layer, (matrix, bias) in zip(self.dense, weights):
            parameters |= {layer.weights: matrix, layer.bias: bias[None, :]}
        return parameters

    def weights(self, parameters: Arrays) -> list[tuple[Array, Array]]:
        """`[(W, b), ...]` for the same function, with any input multipliers folded in."""
        return [(layer.matrix(parameters), parameters[layer.bias][0, :]) for layer in self.dense]

    def tempered(self, parameters: Arrays, temperature: float) -> Arrays:
        """Parameters whose outputs are these ones' over `temperature`."""
        last = self.dense[-1].weights, self.dense[-1].bias
        return parameters | {name: parameters[name] / temperature for name in last}

    def preceded_by(self, parameters: Arrays, centre: Array, factor: Array) -> Arrays:
        """Parameters that do to x what these ones do to (x - centre) * factor."""
        first = self.dense[0]
        weights, bias = parameters[first.weights], parameters[first.bias]
        shift = (centre * factor) @ first.matrix(parameters)
        return parameters | {
            first.weights: (weights * factor[:, None]).astype(weights.dtype),
            first.bias: (bias - shift).astype(bias.dtype),
        }

    def followed_by(self, parameters: Arrays, matrix: Array, shift: Array) -> Arrays:
        """Parameters whose outputs are these ones' times `matrix`, plus `shift`."""
        weights, bias = self.dense[-1].weights, self.dense[-1].bias
        return parameters | {
            weights: parameters[weights] @ matrix,
            bias: parameters[bias] @ matrix + shift,
        }


def perceptron(
    sizes: Sequence[int],
    activation: Activation,
    starts: tuple[str, str] = ("glorot", "glorot"),
    *,
    scales_inputs: bool = False,
    has_own_rates: bool = False,
) -> Network:
    """`sizes` runs from the inputs to the outputs. `starts` are for hidden layers and the last."""
    layers: list[Layer] = []
    for depth, (inputs, outputs) in enumerate(pairwise(sizes)):
        is_last = depth == len(sizes) - 2
        kind = ScaledDense if scales_inputs and depth == 0 else Dense
        layers.append(kind(depth, inputs, outputs, starts[is_last], has_own_rates))
        if not is_last:
            layers += [Activate(activation), Dropout(depth)]
    return Network(tuple(layers))
