"""Checks of the networks and arrays that users pass to the three steps."""

import functools
from collections.abc import Mapping
from typing import Any

from array_api_compat import array_namespace, device, is_array_api_obj, is_jax_array

from gpunn.errors import InputError
from gpunn.interface import Array, Arrays, Namespace
from gpunn.network.base import Layer, LayerError
from gpunn.network.network import Network
from gpunn.network.own import as_layer
from gpunn.nn.own_parts import check_own_layers


def checked(network: Any, inputs: int) -> Network:
    """The network for so many inputs. Its checks run once."""
    return _checked(id(network), as_layer(network), inputs)


@functools.lru_cache(maxsize=64)
def _checked(identity: int, layer: Layer, inputs: int) -> Network:
    """`identity` tells a new network from an equal one, whose user's layers may have changed."""
    network = Network(layer, inputs)
    check_own_layers(network)
    return network


def require_rows(x: Any) -> Array:
    if not is_array_api_obj(x):
        raise InputError(
            f"x is a {type(x).__name__}, but must be an array, such as NumPy's or PyTorch's. "
            "Convert it with numpy.asarray."
        )
    if x.ndim != 2 or not x.shape[1]:
        raise InputError(
            f"x must have a row for each example and a column for each input, but its shape is "
            f"{tuple(x.shape)}. Reshape it."
        )
    if not array_namespace(x).isdtype(x.dtype, ("bool", "integral", "real floating")):
        raise InputError(f"x must hold real numbers, not {x.dtype}.")
    return x


def require_parameters(network: Network, parameters: Any) -> Arrays:
    """Those that the network has, once their shapes are known to fit."""
    if not isinstance(parameters, Mapping):
        kind = type(parameters).__name__
        raise InputError(f"parameters must be a dict, as from init, but is a {kind}.")
    for name, declared in network.parameters.items():
        shape = tuple(getattr(parameters.get(name), "shape", ()))
        if name not in parameters or shape not in (declared.shape, declared.matrix_shape):
            leaf = next(leaf for leaf in network.leaves if name.startswith(leaf.name_of("")))
            found = f"its shape is {shape}" if name in parameters else "there is none"
            raise LayerError(
                f"({leaf.layer}) gets {leaf.inputs} columns, and so needs {name!r} of shape "
                f"{declared.shape}, but {found}. Pass the parameters that init made for this "
                "network and for rows this wide.",
                leaf.path,
            )
    return {name: parameters[name] for name in network.parameters}


def common_namespace(arrays: Mapping[str, Any]) -> Namespace:
    """Of these arrays, by their names, if they share a library and a device."""
    (first_name, first), *others = arrays.items()
    for name, array in arrays.items():
        if not is_array_api_obj(array):
            raise InputError(f"{name} is a {type(array).__name__}, but must be an array.")
    xp = array_namespace(first)
    for name, array in others:
        if type(array) is not type(first) and array_namespace(array) is not xp:
            raise InputError(
                f"{first_name} is {_library(first)}'s array, but {name} is {_library(array)}'s. "
                "Convert them to one library; init makes parameters in that of x."
            )
        if not is_jax_array(first) and device(array) != device(first):  # JAX moves its own
            raise InputError(
                f"{first_name} is on {device(first)}, but {name} is on {device(array)}. Move one."
            )
    return xp


def bad_rows(network: Network, x: Array, xp: Namespace) -> Array | None:
    """Refuse an id that an embedding lacks. Under `jax.jit`, say which rows have one instead."""
    if network.embedding is None:
        return None
    is_bad = network.embedding.bad_ids(xp.astype(x, xp.float32) if _is_whole(x, xp) else x, xp)
    try:
        are_all_good = not bool(xp.any(is_bad))
    except TypeError:  # its values are not known yet
        return xp.any(is_bad, axis=1, keepdims=True)
    if are_all_good:
        return None
    row, column = divmod(int(xp.argmax(xp.astype(is_bad, xp.int8))), is_bad.shape[1])
    raise InputError(
        f"At row {row}, column {column}: "
        + bad_id(float(x[row, column]), network.embedding.levels[column])
    )


def bad_id(value: float, levels: int) -> str:
    return (
        f"{value:.15g} is no id of the Embedding, whose ids here are the whole numbers from 0 to "
        f"{levels - 1:,}. Number the levels from 0, or give the Embedding more."
    )


def _is_whole(x: Array, xp: Namespace) -> bool:
    return not xp.isdtype(x.dtype, "real floating")


def _library(array: Array) -> str:
    return str(array_namespace(array).__name__.removeprefix("array_api_compat.").split(".")[0])
