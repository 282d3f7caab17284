"""JAX, with all that it can compile under `jit`."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from jax import numpy as jnp

from gpunn import nn
from gpunn.backend.device import Host
from gpunn.bench.peers import Fit
from gpunn.bench.workloads import Workload
from gpunn.interface import Array

_PRECISIONS = {"full": "highest", "mixed": "tensorfloat32"}  # by default, a GPU would use TF32


def _place(device: str) -> Any:
    kind, _, number = device.partition(":")
    return jax.devices(kind)[int(number or 0)]


def trainer(work: Workload, X: Host, y: Host, device: str, precision: str = "full") -> Fit:
    """The whole run is one `scan`."""
    is_classic = work.recipe == "classic"
    steps = work.epochs * work.rows // work.batch_size
    activation = jax.nn.sigmoid if is_classic else jax.nn.relu
    optimizer = optax.sgd(0.3) if is_classic else optax.adam(1e-3)
    data = jax.device_put((X, np.eye(work.sizes[-1], dtype=np.float32)[y]), _place(device))

    def outputs(layers: Any, x: Array) -> Array:
        for weights, bias in layers[:-1]:
            x = activation(x @ weights + bias)
        return x @ layers[-1][0] + layers[-1][1]

    def loss(layers: Any, x: Array, targets: Array) -> Array:
        if is_classic:
            return optax.l2_loss(jax.nn.sigmoid(outputs(layers, x)), targets).sum()
        return optax.softmax_cross_entropy(outputs(layers, x), targets).mean()

    def run(layers: Any, data: Any, order: Array) -> Any:
        def step(carried: Any, rows: Array) -> Any:
            layers, state = carried
            batch = data if is_classic else [array[rows] for array in data]
            changes, state = optimizer.update(jax.grad(loss)(layers, *batch), state)
            return (optax.apply_updates(layers, changes), state), None

        with jax.default_matmul_precision(_PRECISIONS[precision]):
            return jax.lax.scan(step, (layers, optimizer.init(layers)), order, steps)[0][0]

    compiled = jax.jit(run)

    def fit() -> Callable[[], Host]:
        rng = np.random.default_rng(0)
        start = []
        order = None
        for shape in itertools.pairwise(work.sizes):
            weights = (2 * rng.random(shape, np.float32) - 1) * (6 / sum(shape)) ** 0.5
            start.append((weights, np.zeros(shape[1], np.float32)))
        if not is_classic:
            epochs = [rng.choice(work.rows, work.rows, replace=False) for _ in range(work.epochs)]
            order = np.array(epochs, np.int32).reshape(steps, -1)
        start, order = jax.device_put((start, order), _place(device))
        layers = jax.block_until_ready(compiled(start, data, order))
        return lambda: np.asarray(outputs(layers, data[0]).argmax(1))

    return fit


class Learner:
    """JAX differentiates gpunn's own feedforward, and compiles the whole step."""

    def __init__(self, network: nn.Sequential, x: Host, device: str = "cpu") -> None:
        adam = optax.adam(1e-3)

        def outputs(parameters: Any, x: Array) -> Array:
            with jax.default_matmul_precision(_PRECISIONS["full"]):
                return network.forward(parameters, x, jnp)[0]

        def step(parameters: Any, moments: Any, x: Array, y: Array) -> Any:
            error = jax.value_and_grad(lambda values: jnp.mean((outputs(values, x) - y) ** 2))
            loss, gradients = error(parameters)
            changes, moments = adam.update(gradients, moments)
            return loss, optax.apply_updates(parameters, changes), moments

        self._parameters = jax.device_put(nn.init(network, x), _place(device))
        self._moments = adam.init(self._parameters)
        self._step = jax.jit(step, donate_argnums=(0, 1))
        self._outputs = jax.jit(outputs)

    def step(self, x: Host, y: Host) -> Array:
        loss, self._parameters, self._moments = self._step(self._parameters, self._moments, x, y)
        return loss

    def predict(self, x: Host) -> Host:
        return np.asarray(self._outputs(self._parameters, x))
