"""A fitted model as JSON values and named arrays, and back."""

from dataclasses import asdict
from typing import Any

import numpy as np

from gpunn.backend.device import Host
from gpunn.errors import InputError, ModelFileError
from gpunn.model.fitted import Fitted, Member
from gpunn.model.intervals import Intervals
from gpunn.network import layers
from gpunn.network.activations import ACTIVATIONS, Activation
from gpunn.network.layers import Activate, Layer
from gpunn.network.losses import LOSSES, SigmoidSquared
from gpunn.network.network import Network
from gpunn.tables.columns import Column
from gpunn.tables.encoding import Encoding
from gpunn.tables.scaling import Scaling
from gpunn.tables.spelling import Spelling
from gpunn.tables.statistics import Evidence, Statistic
from gpunn.tables.targets import Targets

STORED_LOSSES = {**LOSSES, "sigmoid_squared": SigmoidSquared}


def describe(fitted: Fitted) -> tuple[dict[str, Any], dict[str, Host]]:
    encoding, targets = fitted.encoding, fitted.targets
    arrays: dict[str, Host] = {}
    for index, member in enumerate(fitted.members):
        arrays |= {f"{index}.{name}": array for name, array in member.parameters.items()}
        arrays |= {f"{index}.{name}": np.array(v, float) for name, v in member.history.items()}
    if encoding.scaling:
        arrays |= {f"inputs.{n}": np.asarray(a) for n, a in asdict(encoding.scaling).items()}
    for place, own in enumerate(encoding.statistics):
        parts = {"inputs": own.inputs, "values": own.values}
        parts |= own.evidence._asdict() if own.evidence else {}
        arrays |= {f"statistics.{place}.{name}": array for name, array in parts.items()}
    for name in "centre", "scale", "knee":
        if getattr(targets, name) is not None:
            arrays[f"targets.{name}"] = getattr(targets, name)
    if fitted.intervals:
        arrays |= {f"intervals.{name}": array for name, array in vars(fitted.intervals).items()}
    description = {
        "layers": describe_layers(fitted.network),
        "activation": describe_part(fitted.network.activation, ACTIVATIONS),
        "loss": describe_part(fitted.loss, STORED_LOSSES),
        **{name: getattr(fitted, name) for name in ("link", "recipe", "engine", "trials")},
        "members": [{"history": list(m.history), "epoch": m.epoch} for m in fitted.members],
        "inputs": {
            "names": encoding.names,
            "columns": [asdict(column) for column in encoding.columns],
            "dtype": encoding.dtype,
            "statistics": [statistic.column for statistic in encoding.statistics],
        },
        "targets": {
            **{n: getattr(targets, n) for n in ("task", "width", "is_flat", "dtype", "names")},
            "spans_decades": targets.spans_decades,
            "floored": targets.floored,
            "quantiles": targets.quantiles,
            "spellings": [asdict(spelling) for spelling in targets.spellings],
        },
        "classes": None,
    }
    if targets.classes is not None:
        description["classes"] = {"values": targets.classes, "dtype": targets.classes.dtype.str}
    return description, arrays


def describe_layers(network: Network) -> list[dict[str, Any]]:
    return [
        {"kind": type(layer).__name__, **({} if isinstance(layer, Activate) else vars(layer))}
        for layer in network.layers
    ]


def describe_part(part: Any, known: dict[str, Any]) -> dict[str, Any] | None:
    """An activation or a loss: by its name and settings, or as the user's own."""
    name = next((name for name, kind in known.items() if type(part) is kind), None)
    if name is None:
        return None if part is None else {"own": type(part).__name__}
    return {"name": name, "settings": asdict(part)}


def restore(description: Any, arrays: dict[str, Host], activation: Activation | None) -> Fitted:
    def section(prefix: str) -> dict[str, Any]:
        return {k.removeprefix(prefix): v for k, v in arrays.items() if k.startswith(prefix)}

    network, members = _network(description, activation), []
    for index, member in enumerate(description["members"]):
        parameters = {
            p.name: arrays[f"{index}.{p.name}"].reshape(p.shape) for p in network.parameters
        }
        history = {name: arrays[f"{index}.{name}"].tolist() for name in member["history"]}
        members.append(Member(parameters, history, member["epoch"]))
    inputs, targets, classes, loss = (
        description[k] for k in ("inputs", "targets", "classes", "loss")
    )
    columns = [Column(**c | {"spelling": _spelling(c["spelling"])}) for c in inputs["columns"]]
    saved = section("inputs.")
    scaling = Scaling(squashes=bool(saved.pop("squashes")), **saved) if saved else None
    statistics = [
        _statistic(column, **section(f"statistics.{place}."))
        for place, column in enumerate(inputs["statistics"])
    ]
    return Fitted(
        network,
        members,
        description["link"],
        STORED_LOSSES[loss["name"]](**loss["settings"]) if loss and "name" in loss else None,
        Encoding(inputs["names"], columns, scaling, inputs["dtype"], statistics),
        Targets(
            **targets | {"spellings": list(map(_spelling, targets["spellings"]))},
            classes=classes and np.array(classes["values"], classes["dtype"]),
            **section("targets."),
        ),
        description["recipe"],
        description["engine"],
        description["trials"],
        Intervals(**intervals) if (intervals := section("intervals.")) else None,
    )


def _statistic(column: int, inputs: Host, values: Host, **evidence: Host) -> Statistic:
    return Statistic(column, inputs, values, Evidence(**evidence) if evidence else None)


def _spelling(saved: Any) -> Spelling:
    return Spelling(**saved | {"missing": tuple(saved["missing"])})


def _network(description: Any, activation: Any) -> Network:
    saved = description["activation"] or {}
    if "own" in saved and not isinstance(activation, Activation):
        raise ModelFileError(
            f"This model was trained with your own activation, {saved['own']}, and a file "
            f"holds no code. Pass it again: gpunn.load(path, activation={saved['own']}())."
        )
    if "name" in saved:
        if activation is not None:
            raise InputError(f"This model has its own {saved['name']}. Load it with no activation.")
        activation = ACTIVATIONS[saved["name"]](**saved["settings"])
    kinds = {n: k for n, k in vars(layers).items() if isinstance(k, type) and issubclass(k, Layer)}
    network = []
    for settings in description["layers"]:
        kind = kinds[settings.pop("kind")]
        network.append(Activate(activation) if kind is Activate else kind(**settings))
    return Network(tuple(network))
