"""Trying a user's own layers, activations, loss and optimizer on a few made-up rows.

Arrays broadcast, so a result of the wrong shape would otherwise train, to a wrong model. So would
a wrong derivative.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gpunn.backend.device import CPU, Host
from gpunn.errors import GpunnError, InputError, TraceError
from gpunn.network.base import LayerError, Leaf
from gpunn.network.layers import Activation
from gpunn.network.links import LINKS
from gpunn.network.network import Network
from gpunn.network.optimizers import Optimizer
from gpunn.network.own import Own, OwnActivation, OwnLayer, OwnLoss, name_of_part

_TOLERANCE = 1e-4  # of a derivative's size; a written one may have rounded constants


@np.errstate(all="ignore")
def check_own_layers(network: Network) -> None:
    for leaf in network.leaves:
        try:
            if isinstance(leaf.layer, OwnLayer):
                _check_layer(leaf.layer, leaf)
            elif isinstance(leaf.layer, Activation) and isinstance(
                leaf.layer.function, OwnActivation
            ):
                _check_activation(leaf.layer.function, made_up(leaf.inputs))
        except InputError as error:
            raise LayerError(f"is at fault: {error}", leaf.path) from error.__cause__


@np.errstate(all="ignore")
def check_loss(loss: OwnLoss, z: Host, y: Host) -> None:
    one_a_row = "one loss for each row, as xp.sum(losses, axis=1) does"
    with _tried(loss, "f(output, y, xp)"):
        losses = loss.value(z, y, CPU.xp)
    _require_shape(loss, "value", losses, (len(z), 1), one_a_row)
    if hasattr(loss.source, "slope"):
        slope = loss.slope(z, y, CPU.xp)
        _require_shape(loss, "slope", slope, z.shape, "a slope for each output")
        with contextlib.suppress(TraceError):
            _require_derivative(loss, "slope", slope, loss.derived_slope(z, y, CPU.xp))


@np.errstate(all="ignore")
def link_of(loss: OwnLoss, outputs: int, candidates: list[str]) -> str:
    """The first link for which the loss is least where the prediction equals the target, or else
    simply the first. A loss in which each row has one class starts with "softmax"."""
    z = made_up(outputs)
    check_loss(loss, z, LINKS[candidates[0]](z, CPU.xp))
    for link in candidates:
        if np.allclose(loss.slope(z, LINKS[link](z, CPU.xp), CPU.xp), 0, atol=1e-6):
            return link
    return candidates[0]


@np.errstate(all="ignore")
def check_optimizer(optimizer: Optimizer) -> None:
    gradient = made_up(3)
    one, zeros = np.ones((1, 1)), [np.zeros_like(gradient)] * optimizer.moments
    change, moments = optimizer.update(gradient, zeros, one, one, CPU.xp)
    if len(moments) != optimizer.moments:
        raise InputError(
            f"{name_of_part(optimizer)}.update returns {len(moments)} moments, but its moments is "
            f"{optimizer.moments}. Make them agree."
        )
    for array in change, *moments:
        _require_shape(optimizer, "update", array, gradient.shape, "arrays shaped as the gradient")


def made_up(columns: int) -> Host:
    rows = 7 if columns != 7 else 8  # so that the two axes cannot be confused
    return np.random.default_rng(0).normal(size=(rows, columns))


def mixes_rows(function: Callable[[Host], Host], x: Host) -> bool:
    return not np.allclose(function(x)[:2], function(x[:2]), equal_nan=True)


def _check_layer(layer: OwnLayer, leaf: Leaf) -> None:
    rng, x = np.random.default_rng(1), made_up(leaf.inputs)
    drawn, width = layer.draw(leaf.inputs, rng)
    # A parameter that starts at 0 or 1 would hide a mistake.
    parameters = {n: np.asarray(a + 0.1 * rng.normal(size=np.shape(a))) for n, a in drawn.items()}
    with _tried(layer, f"apply(parameters, x, xp), with {leaf.inputs} columns in x"):
        output, saved = layer.forward(parameters, x, CPU.xp)
    _require_shape(layer, "apply", output, (len(x), width), "the width that its init gives")
    _require_rows_apart(layer, lambda x: layer.forward(parameters, x, CPU.xp)[0], x)
    if not hasattr(layer.source, "backward"):
        return
    d_output = rng.normal(size=output.shape)
    with _tried(layer, "d_x, gradients = backward(parameters, x, d_output, xp)"):
        d_x, gradients = layer.source.backward(parameters, saved[1], d_output, CPU.xp)
        gradients = dict(gradients)
    _require_shape(layer, "backward", d_x, x.shape, "the gradient at x, and then a dict")
    for name, array in parameters.items():
        if (
            np.size(gradients.get(name, ())) != array.size
            or np.shape(np.squeeze(gradients[name])) != np.squeeze(array).shape
        ):
            raise InputError(
                f"{layer}.backward must return a gradient for {name!r}, of shape {array.shape}."
            )
    with contextlib.suppress(TraceError):
        derived_d_x, derived = layer.derived_backward(parameters, x, d_output, CPU.xp)
        _require_derivative(layer, "backward's gradient at x", d_x, derived_d_x)
        for name, expected in derived.items():
            found = np.reshape(gradients[name], np.shape(expected))
            _require_derivative(layer, f"backward's gradient at {name!r}", found, expected)


def _check_activation(activation: OwnActivation, z: Host) -> None:
    with _tried(activation, "f(z, xp)"):
        a = activation.value(z, CPU.xp)
    _require_shape(activation, "value", a, z.shape, "one value for each element of z")
    _require_rows_apart(activation, lambda z: activation.value(z, CPU.xp), z)
    if not hasattr(activation.source, "slope"):
        return
    slope = activation.source.slope(z, a, CPU.xp)
    if np.ndim(slope):  # a plain number is a constant slope
        _require_shape(activation, "slope", slope, z.shape, "one slope for each element of z")
    # With equal gradients, a slope could pass for that of a function that mixes columns.
    d_output = np.random.default_rng(1).uniform(1, 2, z.shape)
    with contextlib.suppress(TraceError):
        derived = activation.derived_backward(z, d_output, CPU.xp) / d_output
        _require_derivative(activation, "slope", slope, derived)


@contextlib.contextmanager
def _tried(part: Own, form: str) -> Iterator[None]:
    try:
        yield
    except GpunnError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(f"{part} must work when called as {form}, but: {error}") from error


def _require_rows_apart(part: Own, function: Callable[[Host], Host], x: Host) -> None:
    if mixes_rows(function, x):
        raise InputError(
            f"{part} depends on the other rows, so a prediction would depend on its batch. Make "
            "it a function of each row alone."
        )


def _require_derivative(part: Own, what: str, written: Any, derived: Host) -> None:
    if getattr(part.source, "is_surrogate", False):
        return
    written, is_finite = np.broadcast_to(written, np.shape(derived)), np.isfinite(derived)
    errors = np.where(is_finite, abs(written - derived), 0)
    if not errors.max() <= _TOLERANCE * np.where(is_finite, abs(derived), 0).max() + 1e-12:
        place = np.unravel_index(errors.argmax(), errors.shape)
        raise InputError(
            f"{part}.{what} is not the derivative: it gives {written[place]:.6g} where that is "
            f"{derived[place]:.6g}. Correct it, or delete it to have it derived. If it differs on "
            "purpose, give the object is_surrogate = True."
        )


def _require_shape(part: Any, method: str, result: Any, shape: tuple[int, ...], what: str) -> None:
    if np.shape(result) != shape:
        raise InputError(
            f"{name_of_part(part)}.{method} returned shape {np.shape(result)} for {shape[0]} rows, "
            f"where {shape} is needed. Make it return {what}."
        )
