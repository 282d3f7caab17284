"""The three steps, as pure functions of any library's arrays.

Each checks its arguments, and then calls the code in `gpunn.network` that `train` compiles.
"""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np
from array_api_compat import device

from gpunn.errors import InputError
from gpunn.interface import Array, Arrays, Namespace
from gpunn.network.containers import Sequential
from gpunn.network.dropout import Noise, as_words, scramble
from gpunn.network.optimizers import as_optimizer
from gpunn.network.step import adjusted, moment_names
from gpunn.nn.arguments import bad_rows, checked, common_namespace, require_parameters, require_rows
from gpunn.seeds import generator


def init(network: Any, x: Array, *, seed: int = 0) -> Arrays:
    """A network's parameters before training, as a dict by names such as "0.weight".

    Args:
        network: A `Sequential`, or any other layer.
        x: Some rows. They give the input's width, and the parameters' library, device and dtype.
            Whole numbers get float32.
        seed: Decides the values, which are the same in every library.
    """
    xp = common_namespace({"x": require_rows(x)})
    if not (isinstance(seed, Integral) and seed >= 0):
        raise InputError(f"seed must be a whole number, 0 or more, not {seed!r}.")
    layers = checked(network, x.shape[1]).layers
    drawn, _ = layers.draw(x.shape[1], generator(int(seed), "start", member=0))
    dtype = x.dtype if xp.isdtype(x.dtype, "real floating") else xp.float32
    # Rounding on the host gives every library the same values, and some devices have no float64.
    on_host = np.float64 if xp.finfo(dtype).bits == 64 else np.float32
    return {
        name: xp.asarray(np.array(values, on_host), dtype=dtype, device=device(x))
        for name, values in drawn.items()
    }


def feedforward(
    network: Any, parameters: Mapping[str, Array], x: Array, *, key: Any = None
) -> tuple[Array, Any]:
    """The network's output for each row of `x`, and what `backprop` needs from along the way.

    Args:
        network: A `Sequential`, or any other layer.
        parameters: As from `init`. Those of layers that the network lacks are ignored.
        x: (rows, inputs). It is cast to the parameters' dtype.
        key: A whole number turns dropout on, and decides what is dropped. Change it at each step.
    """
    bound = checked(network, require_rows(x).shape[1])
    weights = require_parameters(bound, parameters)
    xp = common_namespace({"x": x} | weights)
    dtype = _dtype_of(weights, x, xp)
    is_bad = bad_rows(bound, x, xp)
    noise = None if key is None else _noise(key, x, xp)
    output, saved = bound.layers.forward(weights, xp.astype(x, dtype, copy=False), xp, noise)
    if is_bad is not None:  # a traced array cannot raise an error, so its bad rows are marked
        output = xp.where(is_bad, xp.nan, output)
    return output, (x, output, saved)


def backprop(
    network: Any,
    parameters: Mapping[str, Array],
    saved: Any,
    d_output: Array,
    *,
    inputs: bool = False,
) -> Any:
    """The loss's gradient at each parameter, summed over rows, in a dict with the same names.

    Args:
        network: As for `feedforward`.
        parameters: Likewise.
        saved: The second thing that `feedforward` returned.
        d_output: The loss's gradient at the output, such as `output - target` for squared error.
        inputs: Return `(gradients, the gradient at x)`.
    """
    if not (isinstance(saved, tuple) and len(saved) == 3):
        raise InputError("saved must be the second thing that feedforward returned.")
    x, output, along_the_way = saved
    bound = checked(network, x.shape[1])
    weights = require_parameters(bound, parameters)
    xp = common_namespace({"x": x, "d_output": d_output} | weights)
    if tuple(d_output.shape) != tuple(output.shape):
        raise InputError(
            f"d_output has shape {tuple(d_output.shape)}, but the output's is "
            f"{tuple(output.shape)}. If you subtracted a target, give it that shape first."
        )
    is_as_deep = not isinstance(bound.layers, Sequential) or len(along_the_way) == len(bound.layers)
    if output.shape[1] != bound.width or not is_as_deep:
        raise InputError("saved is from another network. Pass the one that feedforward was given.")
    passes = weights, along_the_way, xp.astype(d_output, output.dtype, copy=False), xp
    d_x, found = (
        bound.layers.backward(*passes) if inputs else (None, bound.layers.gradients(*passes))
    )
    gradients = {name: xp.reshape(found[name], array.shape) for name, array in weights.items()}
    return (gradients, d_x) if inputs else gradients


def adjust(
    parameters: Mapping[str, Array],
    gradients: Mapping[str, Array],
    state: Arrays | None = None,
    *,
    optimizer: Any = "adam",
    learning_rate: Any = 0.001,
    weight_decay: float = 0.0,
) -> tuple[Arrays, Arrays]:
    """The parameters after one step, and the optimizer's state to pass to the next call.

    Args:
        parameters: As from `init`.
        gradients: As from `backprop`. A parameter that has none stays as it is.
        state: None at the first step.
        optimizer: "adam", "sgd", "momentum" or "nesterov", or an object such as `gpunn.SGD(0.5)`.
        learning_rate: The size of the step.
        weight_decay: Decoupled decay, as in AdamW.
    """
    optimizer = as_optimizer(optimizer)
    for name, number in ("learning_rate", learning_rate), ("weight_decay", weight_decay):
        is_array = hasattr(number, "dtype") and not isinstance(number, Real)
        if not (is_array or (isinstance(number, Real) and 0 <= float(number) < math.inf)):
            raise InputError(f"{name} must be a number, 0 or more, not {number!r}.")
    _require_gradients(parameters, gradients)
    if not isinstance(state, Mapping | None):
        raise InputError("state must be None, or the second thing that adjust returned.")
    if not gradients:
        return dict(parameters), state or {}
    named = {f"the gradient of {name}": gradient for name, gradient in gradients.items()}
    xp = common_namespace({**parameters, **named, **(state or {})})
    first = parameters[next(iter(gradients))]

    def scalar(value: Any) -> Array:
        value = float(value) if isinstance(value, Real) else value
        return xp.asarray(value, dtype=first.dtype, device=device(first))

    variables, rate = {**(state or {}), **parameters}, scalar(learning_rate)
    has_decay = not isinstance(weight_decay, Real) or weight_decay > 0
    decay = scalar(weight_decay) * rate if has_decay else None
    for name, gradient in gradients.items():
        # Each parameter counts its own steps, since it may have been frozen until now.
        counter, moments = f"{name}.step", moment_names(name, optimizer)
        if counter not in variables:
            variables |= dict.fromkeys(moments, xp.zeros_like(parameters[name]))
        elif any(moment not in variables for moment in moments):
            raise InputError("state is from another optimizer. Pass state=None to start afresh.")
        step = variables[counter] = variables[counter] + 1 if counter in variables else scalar(1)
        gradient = xp.astype(gradient, parameters[name].dtype, copy=False)
        variables |= adjusted(
            name, variables, gradient, optimizer, step=step, rate=rate, decay=decay, xp=xp
        )
    moved = {name: variables.pop(name) for name in parameters}
    return moved, variables


def _require_gradients(parameters: Any, gradients: Any) -> None:
    if not (isinstance(parameters, Mapping) and isinstance(gradients, Mapping)):
        raise InputError(
            "parameters and gradients must be dicts. With inputs=True, backprop returns a pair, "
            "whose first part is the gradients."
        )
    for name, gradient in gradients.items():
        if name not in parameters:
            raise InputError(f"There is a gradient for {name!r}, but no such parameter.")
        if (shape := tuple(np.shape(gradient))) != tuple(np.shape(parameters[name])):
            raise InputError(
                f"The gradient of {name!r} has shape {shape}, but the parameter's is "
                f"{tuple(np.shape(parameters[name]))}."
            )


def _dtype_of(parameters: Arrays, x: Array, xp: Namespace) -> Any:
    arrays = [*parameters.values(), x]
    return next((a.dtype for a in arrays if xp.isdtype(a.dtype, "real floating")), xp.float32)


def _noise(key: Any, x: Array, xp: Namespace) -> Noise:
    if isinstance(key, Integral) and not isinstance(key, bool):
        key = np.array(int(key) % 2**32, np.uint32).view(np.int32)  # every library has int32
    elif not (hasattr(key, "dtype") and "int" in str(key.dtype) and math.prod(key.shape) == 1):
        raise InputError(f"key must be a whole number, or None for no dropout, not {key!r}.")
    words = as_words(xp.reshape(xp.asarray(key, device=device(x)), (1, 1)), xp)
    positions = xp.arange(x.shape[0], device=device(x))[:, None]
    return Noise(scramble(words), positions)  # unscrambled, the next key would repeat these masks
