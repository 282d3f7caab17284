"""The settings that a run takes over from `start` or `weights`."""

from typing import Any

from gpunn.auto.recipes import Values
from gpunn.errors import InputError
from gpunn.model.fitted import Fitted
from gpunn.network.containers import Sequential
from gpunn.network.network import own_parts
from gpunn.network.own import Own
from gpunn.training.checks import GivenWeights


def from_start_model(model: Fitted, asked: Values, *, has_weights: bool) -> Values:
    """The model's recipe and shape, which the user's keywords may repeat but not change."""
    network = model.network
    fixed: Values = {"recipe": model.recipe}
    if len(model.members) > 1:
        fixed["members"] = len(model.members)
    if network.is_perceptron and "layers" not in asked:
        fixed["hidden"] = network.sizes[1:-1]
        if network.activation:
            fixed["activation"] = network.activation
    else:
        fixed["layers"] = Sequential(*network.layers[:-1])
    for name, value in fixed.items():
        if _comparable(asked.get(name, value)) != _comparable(value):
            looks_the_same = f"{asked[name]}" == f"{value}"
            theirs = "has other settings" if looks_the_same else f"is {value}"
            raise InputError(f"{name} is {asked[name]}, but the start model's {theirs}. Drop it.")
    if has_weights or not (model.loss or "loss" in asked):
        raise InputError("With start, pass no weights; and if its loss was your own, pass that.")
    defaults = {"members": 1, "loss": model.loss, "dtype": model.encoding.dtype}
    return defaults | asked | fixed


def from_weights(weights: GivenWeights, asked: Values) -> Values:
    """Their widths. A model's own weights also bring all else that makes them the same function."""
    values: Values = {"hidden": tuple(matrix.shape[1] for matrix, _ in weights.layers[:-1])}
    if model := weights.model:
        values |= {
            "recipe": model.recipe,
            "activation": model.network.activation,
            "loss": model.loss,
            "dtype": model.encoding.dtype,
        }
    return {name: value for name, value in values.items() if value is not None} | asked


def _comparable(value: Any) -> Any:
    """A value that is equal for settings that are alike, even if they are the user's objects."""
    if isinstance(value, Own):
        return repr(value), repr(getattr(value.source, "__dict__", None))
    if isinstance(value, Sequential):
        return repr(value), [_comparable(part) for part in own_parts(value)]
    return value
