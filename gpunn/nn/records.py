"""A tree of layers as JSON values, and back. A file holds no code, so a user's own come again."""

from collections.abc import Iterator
from dataclasses import asdict, fields
from typing import Any

import numpy as np

from gpunn.backend.device import CPU, Host
from gpunn.errors import InputError, ModelFileError
from gpunn.interface import Arrays
from gpunn.network.activations import ACTIVATIONS
from gpunn.network.base import Layer
from gpunn.network.containers import Residual, Sequential, as_sequential
from gpunn.network.layers import Activation, Dense, Dropout, Embedding, Fourier, LayerNorm
from gpunn.network.network import Network, own_parts
from gpunn.network.own import Own, OwnActivation, name_of_part

_CONTAINERS = {"Sequential": Sequential, "Residual": Residual}
_PLAIN = {kind.__name__: kind for kind in (Dense, Dropout, Embedding, Fourier, LayerNorm)}


def describe_layer(layer: Layer) -> dict[str, Any]:
    kind = type(layer).__name__
    if isinstance(layer, Own):
        return {"own": name_of_part(layer)}
    if isinstance(layer, Sequential):
        kind = "Residual" if isinstance(layer, Residual) else "Sequential"
        return {"kind": kind, "first": layer.first, "layers": list(map(describe_layer, layer))}
    if isinstance(layer, Activation):
        return {"kind": kind, "function": describe_part(layer.function, ACTIVATIONS)}
    return {"kind": kind, **{field.name: getattr(layer, field.name) for field in fields(layer)}}  # type: ignore[arg-type]


def describe_part(part: Any, known: dict[str, Any]) -> dict[str, Any] | None:
    """An activation or a loss: by its name and settings, or as the user's own."""
    name = next((name for name, kind in known.items() if type(part) is kind), None)
    if name is None:
        return None if part is None else {"own": name_of_part(part)}
    return {"name": name, "settings": asdict(part)}


def restore_layers(record: dict[str, Any], given: list[Own]) -> Sequential:
    """`given` has the user's own parts in order, or just one that serves in every place."""
    names = list(_own_names(record))
    if given and not names:
        raise InputError("This model has only gpunn's own layers. Load it with nothing more.")
    if len(given) == 1 and len(set(names)) == 1:
        given = given * len(names)
    if len(given) != len(names):
        listed, first = ", ".join(dict.fromkeys(names)), names[0]
        is_activation = all("own" not in layer for layer in _flat(record)) and listed == first
        how = f"activation={first}" + "()" * first[0].isupper() if is_activation else "layers=[...]"
        raise ModelFileError(
            f"This model was trained with your own {listed}, and a file holds no code. Pass that "
            f"again, as in training: load(path, {how})."
        )
    restored: Sequential = _restored(record, iter(given))
    return restored


def require_same_layers(restored: Sequential, given: Any) -> None:
    """The user may give all the layers, with or without the last, or only their own."""
    layers = as_sequential(given or [])
    are_own = all(isinstance(getattr(layer, "function", layer), Own) for layer in layers)
    if not are_own and layers not in (restored, restored[:-1]):
        raise ModelFileError(f"You passed {layers}, but the file has {restored}. Pass those.")


@np.errstate(all="ignore")
def own_fingerprint(network: Network, parameters: Arrays) -> Host:
    """What the user's own parts make of some made-up rows, by which they are known again."""
    outputs = [np.empty(0)]
    for leaf in network.leaves:
        if any(own_parts([leaf.layer])):
            x = 2 * np.sin(np.arange(3.0 * leaf.inputs) + 1).reshape(3, -1)
            declared, _ = leaf.layer.declare(leaf.inputs)
            of_layer = {name: parameters[leaf.name_of(name)].astype(float) for name in declared}
            output, _ = leaf.layer.forward(of_layer, x, CPU.xp)
            outputs.append(output[:, :16])
    return np.concatenate(outputs, axis=None)


def require_same_parts(network: Network, parameters: Arrays, fingerprint: Host | None) -> None:
    """A file from before format 3 has no fingerprint."""
    shapes = {name: declared.matrix_shape for name, declared in network.parameters.items()}
    is_same = shapes == {name: array.shape for name, array in parameters.items()}
    if is_same and fingerprint is not None:
        found = own_fingerprint(network, parameters)
        is_same = found.shape == fingerprint.shape
        is_same = is_same and np.allclose(found, fingerprint, equal_nan=True)
    if not is_same:
        raise ModelFileError(
            "The layers or activation that you passed do not compute what this model's own did. "
            "Pass the same ones, with the same settings."
        )


def _restored(record: dict[str, Any], given: Iterator[Own]) -> Any:
    if "own" in record:
        return _next_own(given, record["own"], Layer)
    settings = {name: value for name, value in record.items() if name != "kind"}
    if record["kind"] in _CONTAINERS:
        layers = [_restored(layer, given) for layer in record["layers"]]
        return _CONTAINERS[record["kind"]](*layers).numbered_from(record["first"])
    if record["kind"] != "Activation":
        return _PLAIN[record["kind"]](**settings)
    function = record["function"]
    if "own" in function:
        return Activation(_next_own(given, function["own"], OwnActivation))
    return Activation(ACTIVATIONS[function["name"]](**function["settings"]))


def _next_own(given: Iterator[Own], name: str, kind: type) -> Own:
    if not isinstance(part := next(given), kind):
        raise ModelFileError(
            f"This model needs {name} where you gave {part}. Pass the same layers."
        )
    return part


def _flat(record: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for layer in record["layers"]:
        yield from _flat(layer) if "layers" in layer else [layer]


def _own_names(record: dict[str, Any]) -> Iterator[str]:
    parts = (layer.get("function", layer) for layer in _flat(record))
    return (part["own"] for part in parts if "own" in part)
