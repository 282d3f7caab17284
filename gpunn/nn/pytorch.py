"""A network and its parameters, from PyTorch's modules. PyTorch itself is never imported here."""

from collections.abc import Callable
from typing import Any

from gpunn.backend.arrays import on_host
from gpunn.backend.device import is_instance
from gpunn.errors import InputError
from gpunn.interface import Arrays
from gpunn.network.activations import LeakyReLU
from gpunn.network.base import Layer
from gpunn.network.containers import Sequential
from gpunn.network.layers import Activation, Dense, Dropout, LayerNorm

_ACTIVATIONS = ("Identity", "ReLU", "Sigmoid", "Tanh", "SELU", "SiLU", "Mish")


def from_torch(sequential: Any) -> tuple[Sequential, Arrays]:
    """`(network, parameters)` that give the same outputs as a `torch.nn.Sequential` in eval mode.

    It may hold `Linear`, `LayerNorm`, `Dropout`, other `Sequential`s, and gpunn's activations.
    Any other module is refused by its name. The parameters are NumPy copies.
    """
    if not is_instance(sequential, "torch.nn", "Module"):
        raise InputError(
            f"from_torch needs a torch.nn.Sequential, not a {type(sequential).__name__}."
        )
    is_sequential = is_instance(sequential, "torch.nn", "Sequential")
    parameters: Arrays = {}
    if is_sequential:
        return _converted(sequential, "", parameters), parameters  # type: ignore[return-value]
    return Sequential(_converted(sequential, "0.", parameters)), parameters


def _converted(module: Any, prefix: str, parameters: Arrays) -> Layer:
    """The module's parameters are added to `parameters`."""
    kind = type(module).__name__

    def refuse(reason: str) -> InputError:
        place = f" at {prefix.rstrip('.')}" if prefix else ""
        return InputError(f"PyTorch's {kind}{place} cannot be converted: {reason}.")

    def copy(name: str, default: Callable[[], Any] | None = None) -> None:
        tensor = getattr(module, name)
        tensor = default() if tensor is None and default else tensor
        parameters[prefix + name] = on_host(tensor).T.copy()  # PyTorch's is (outputs, inputs)

    if not type(module).__module__.startswith("torch.nn.modules."):
        raise refuse("it may have a forward of its own. Write it as a gpunn layer")
    if module._forward_hooks or module._forward_pre_hooks:
        raise refuse("it has hooks, which may change its result. Remove them")
    if kind == "Sequential":
        return Sequential(
            *(_converted(m, f"{prefix}{i}.", parameters) for i, m in enumerate(module))
        )
    if kind == "Linear":
        for name, _ in module.named_parameters():
            copy(name)
        return Dense(module.out_features, bias=module.bias is not None)
    if kind == "LayerNorm":
        if module.eps != LayerNorm.EPSILON or len(module.normalized_shape) > 1:
            raise refuse(f"gpunn's has an eps of {LayerNorm.EPSILON}, and spans one axis")
        if module.weight is None:
            raise refuse("gpunn's has a weight and a bias")
        copy("weight")
        copy("bias", lambda: 0 * module.weight)
        return LayerNorm()
    if kind == "Dropout":
        return Dropout(module.p)
    if kind == "LeakyReLU":
        return Activation(LeakyReLU(module.negative_slope))
    if kind == "GELU" and module.approximate != "tanh":
        raise refuse(
            'gpunn has the tanh form, which differs by up to 0.0005. Use approximate="tanh"'
        )
    if kind in (*_ACTIVATIONS, "GELU"):
        return Activation(kind.lower())
    raise refuse("gpunn has no such layer. Leave it out, or write it as your own layer")
