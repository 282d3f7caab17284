"""Checks of an option's value. Each takes its name too, and returns the value to use."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpunn.backend.arrays import adopt
from gpunn.backend.device import Host, to_host
from gpunn.errors import InputError
from gpunn.model import Model
from gpunn.model.fitted import Fitted
from gpunn.network.containers import Sequential, as_sequential
from gpunn.options import one_of, real, whole


class GivenWeights(NamedTuple):
    layers: list[tuple[Host, Host]]
    model: Fitted | None  # that they came from, if that is known


def widths(name: str, value: Any) -> tuple[int, ...]:
    is_several = isinstance(value, Sequence | np.ndarray) and not isinstance(value, str)
    return tuple(whole(1)("Each hidden width", v) for v in (value if is_several else [value]))


def layers(name: str, value: Any) -> Sequential:
    return as_sequential(value)


def share_or_pair(name: str, value: Any) -> Any:
    if isinstance(value, tuple | list) and len(value) == 2:
        return tuple(value)
    check = real("a fraction from 0 to below 1, or an (X, y) pair", lambda v: 0 <= v < 1)
    return check(name, value)


def float_type(name: str, value: Any) -> Any:
    value = np.dtype(value).name if isinstance(value, type | np.dtype) else value
    return one_of(("float32", "float64"))(name, value)


def weights(name: str, value: Any) -> GivenWeights:
    if isinstance(value, Mapping):
        raise InputError(
            f"{name} is a dict, such as a state_dict, but must be a list of (W, b) pairs with W of "
            "shape (inputs, outputs). From PyTorch, pass (layer.weight.T, layer.bias) for each. "
            "To go on from a gpunn model, pass start=model."
        )
    if isinstance(value, Model):
        raise InputError(f"{name} is a whole model. Pass it as start=model.")
    try:
        pairs = [[to_host(adopt(a)).astype(np.float64) for a in layer] for layer in value]
        layers = [(matrix, bias) for matrix, bias in pairs]
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{name} must be a list of (W, b) pairs of arrays to start from ({error}). To weigh "
            "rows, pass sample_weight."
        ) from None
    if not layers or any(matrix.ndim != 2 for matrix, _ in layers):
        raise InputError(f"{name} must have a matrix W of shape (inputs, outputs) for each layer.")
    if not all(np.isfinite(array).all() for layer in layers for array in layer):
        raise InputError(f"{name} must all be finite numbers.")
    return GivenWeights(layers, getattr(value, "fitted", None))
