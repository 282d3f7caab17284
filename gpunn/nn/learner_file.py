"""A learner as a file, and back. A file holds no code, so a user's own parts come again."""

from typing import Any

from gpunn import storage
from gpunn.backend.device import Host
from gpunn.errors import InputError, ModelFileError
from gpunn.network.containers import Sequential, as_sequential
from gpunn.network.guarded_step import GuardedStep
from gpunn.network.losses import LOSSES
from gpunn.network.network import Network, own_parts
from gpunn.network.optimizers import SGD, Adam, as_optimizer
from gpunn.network.own import as_loss, name_of_part
from gpunn.nn import records

_OPTIMIZERS = {"sgd": SGD, "adam": Adam}


def pack(step: GuardedStep, variables: dict[str, Host], facts: dict[str, Any]) -> bytes:
    network = step.network
    description = {
        "layers": records.describe_layer(Sequential(network.layers)),
        "width": network.inputs,
        "loss": records.describe_part(step.loss, LOSSES),
        "optimizer": records.describe_part(step.optimizer, _OPTIMIZERS),
        "facts": facts,
    }
    fingerprint = records.own_fingerprint(network, variables)
    return storage.pack("learner", description, variables | {"own_fingerprint": fingerprint})


def unpack(
    content: bytes, name: str, layers: Any, loss: Any, optimizer: Any
) -> tuple[GuardedStep, dict[str, Host], dict[str, Any]]:
    description, variables, _ = storage.unpack("learner", content, name)
    user_parts = list(own_parts(as_sequential(layers or [])))
    (restored,) = records.restore_layers(description["layers"], user_parts)
    records.require_same_layers(as_sequential(restored), layers)
    network = Network(restored, description["width"])
    parameters = {name: variables.get(name) for name in network.parameters.keys() & variables}
    records.require_same_parts(network, parameters, variables.pop("own_fingerprint"))
    loss = _part("loss", description["loss"], LOSSES, loss and as_loss(loss))
    optimizer = optimizer and as_optimizer(optimizer)
    optimizer = _part("optimizer", description["optimizer"], _OPTIMIZERS, optimizer)
    return GuardedStep.of(network, loss, optimizer), variables, description["facts"]


def _part(kind: str, record: dict[str, Any], known: dict[str, Any], given: Any) -> Any:
    if "own" not in record:
        stored = known[record["name"]](**record["settings"])
        if given not in (None, stored):
            raise InputError(f"This learner's {kind} is {stored}. Load it with no {kind}.")
        return stored
    if given is None:
        raise ModelFileError(
            f"This learner's {kind} is your own {record['own']}, and a file holds no code. Pass "
            f"that again: load(path, {kind}=...)."
        )
    if name_of_part(given) != record["own"]:
        raise ModelFileError(
            f"This learner's {kind} is your own {record['own']}, but you passed "
            f"{name_of_part(given)}. Pass the one that it was saved with."
        )
    return given
