"""PyTorch and JAX behind the methods of `nn.Learner`, each as fast as it is ordinarily written.

They are built from the same layers and start from the same parameters.
"""

import copy

import array_api_compat.torch
import jax
import numpy as np
import optax
import torch
from jax import numpy as jnp
from torch.nn import functional

from gpunn import nn
from gpunn.network.activations import ReLU, Sine


def in_pytorch(layer, parameters, prefix=""):
    """A function of x. Names are looked up now, and not at each step."""
    weight, bias = (parameters.get(prefix + name) for name in ("weight", "bias"))
    if isinstance(layer, nn.Sequential):
        inner = [in_pytorch(own, parameters, f"{prefix}{n}.") for n, own in enumerate(layer)]

        def in_turn(x):
            for function in inner:
                x = function(x)
            return x

        return (lambda x: x + in_turn(x)) if isinstance(layer, nn.Residual) else in_turn
    if isinstance(layer, nn.Dense):
        return lambda x: torch.addmm(bias, x, weight)
    if isinstance(layer, nn.LayerNorm):
        return lambda x: functional.layer_norm(x, weight.shape, weight, bias)
    if isinstance(layer, nn.Embedding):
        tables = [parameters[f"{prefix}weight{n}"] for n in range(len(layer.levels))]
        return lambda x: torch.cat(
            [
                functional.embedding(x[:, n].long(), own, sparse=True)
                for n, own in enumerate(tables)
            ],
            dim=1,
        )
    if isinstance(layer, nn.Activation):
        return {ReLU(): torch.relu_, Sine(): torch.sin}.get(layer.function, functional.gelu)
    return lambda x: layer.source.apply({}, x, array_api_compat.torch)


class PyTorchLearner:
    def __init__(self, network, x, *, loss=None, clip_norm=None, seed=0, device="cpu"):
        self._network, self._loss, self._clip_norm, self._device = network, loss, clip_norm, device
        self._start(nn.init(network, torch.as_tensor(np.float32(x), device=device), seed=seed))

    def _start(self, parameters):
        self._parameters = {n: a.detach().clone().requires_grad_() for n, a in parameters.items()}
        self._forward = in_pytorch(self._network, self._parameters)
        self._all = list(self._parameters.values())
        tables = [a for name, a in self._parameters.items() if name[-1].isdigit()]
        others = [a for name, a in self._parameters.items() if not name[-1].isdigit()]
        self._optimizers = [torch.optim.Adam(others, fused=True)]
        self._optimizers += [torch.optim.SparseAdam(tables)] if tables else []

    def _set_learning_rate(self, rate):
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = rate

    learning_rate = property(fset=_set_learning_rate)

    def step(self, x, y):
        x, y = (torch.as_tensor(array, device=self._device) for array in (x, y))
        output = self._forward(x)
        if self._loss:
            loss = self._loss(output, y, array_api_compat.torch).mean()
        else:
            loss = functional.mse_loss(output, y.view(output.shape))
        loss.backward()
        if self._clip_norm:
            torch.nn.utils.clip_grad_norm_(self._all, self._clip_norm, foreach=True)
        for optimizer in self._optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    def predict(self, x):
        with torch.inference_mode():
            return self._forward(torch.as_tensor(x, device=self._device)).cpu().numpy()

    def copy(self):
        twin = copy.copy(self)
        twin._start(self._parameters)
        return twin

    def follow(self, leader, share):
        with torch.no_grad():
            torch._foreach_lerp_(self._all, leader._all, share)


class JaxLearner:
    """JAX differentiates gpunn's own feedforward, and compiles the whole step."""

    def __init__(self, network, x, device="cpu"):
        def outputs(parameters, x):
            return network.forward(parameters, x, jnp)[0]

        def step(parameters, moments, x, y):
            error = jax.value_and_grad(lambda own: jnp.mean((outputs(own, x) - y) ** 2))
            loss, gradients = error(parameters)
            changes, moments = adam.update(gradients, moments)
            return loss, optax.apply_updates(parameters, changes), moments

        place, adam = jax.devices("cpu" if device == "cpu" else "gpu")[0], optax.adam(1e-3)
        self._parameters = jax.device_put(nn.init(network, x), place)
        self._moments = adam.init(self._parameters)
        self._step, self._outputs = jax.jit(step, donate_argnums=(0, 1)), jax.jit(outputs)

    def step(self, x, y):
        loss, self._parameters, self._moments = self._step(self._parameters, self._moments, x, y)
        return loss

    def predict(self, x):
        return np.asarray(self._outputs(self._parameters, x))
