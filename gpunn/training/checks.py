"""Checks of an option's value. Each takes its name too, and returns the value to use."""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from gpunn.backend.arrays import adopt
from gpunn.backend.device import Host, to_host
from gpunn.errors import InputError
from gpunn.model import Model
from gpunn.model.fitted import Fitted
from gpunn.network.containers import Sequential
from gpunn.options import Check, one_of


class GivenWeights(NamedTuple):
    layers: list[tuple[Host, Host]]
    owner: Fitted | None  # the model that they came from, if that is known


def satisfying(wanted: str, is_valid: Callable[[Any], Any], convert: Any = None) -> Check:
    def check(name: str, value: Any) -> Any:
        if not is_valid(value):
            raise InputError(f"{name} must be {wanted}, not {value!r}.")
        return convert(value) if convert else value

    return check


def whole(least: int) -> Check:
    def is_valid(value: Any) -> bool:
        return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least

    return satisfying(f"a whole number, {least} or more", is_valid, int)


def real(wanted: str, is_valid: Callable[[Any], bool]) -> Check:
    return satisfying(
        wanted, lambda v: isinstance(v, Real) and math.isfinite(v) and is_valid(v), float
    )


flag = satisfying("True or False", lambda value: value in (True, False), bool)


def widths(name: str, value: Any) -> tuple[int, ...]:
    is_several = isinstance(value, Sequence | np.ndarray) and not isinstance(value, str)
    return tuple(whole(1)("Each hidden width", v) for v in (value if is_several else [value]))


def layers(name: str, value: Any) -> Sequential:
    """A `Sequential` stands for its layers."""
    is_several = type(value) is Sequential or isinstance(value, list | tuple)
    return Sequential(*(value if is_several else [value]))


def share_or_pair(name: str, value: Any) -> Any:
    if isinstance(value, tuple | list) and len(value) == 2:
        return tuple(value)
    return real("a fraction from 0 to below 1, or an (X, y) pair", lambda v: 0 <= v < 1)(
        name, value
    )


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
