"""A fitted model as JSON values and named arrays, and back."""

from dataclasses import asdict
from typing import Any

import numpy as np

from gpunn.backend.device import Host
from gpunn.model.fitted import Fitted, Member
from gpunn.model.intervals import Intervals
from gpunn.network.losses import LOSSES, SigmoidSquared
from gpunn.network.network import Network
from gpunn.network.own import Own
from gpunn.nn.records import (
    describe_layer,
    describe_part,
    own_fingerprint,
    require_same_parts,
    restore_layers,
)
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
        arrays |= {f"members.{index}.{name}": array for name, array in member.parameters.items()}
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
    if (fingerprint := own_fingerprint(fitted.network, fitted.parameters[0])).size:
        arrays["own_fingerprint"] = fingerprint
    description = {
        "layers": describe_layer(fitted.network.layers),
        "width": fitted.network.inputs,
        "loss": describe_part(fitted.loss, STORED_LOSSES),
        **{
            name: getattr(fitted, name)
            for name in ("link", "recipe", "engine", "precision", "trials")
        },
        "members": [{"history": list(m.history), "epoch": m.epoch} for m in fitted.members],
        "inputs": {
            "names": encoding.names,
            "columns": [asdict(column) for column in encoding.columns],
            **{name: getattr(encoding, name) for name in ("dtype", "id_levels", "takes_sparse")},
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


def restore(description: Any, arrays: dict[str, Host], own: list[Own]) -> Fitted:
    def section(prefix: str) -> dict[str, Any]:
        return {k.removeprefix(prefix): v for k, v in arrays.items() if k.startswith(prefix)}

    network = Network(restore_layers(description["layers"], own), description["width"])
    members = []
    for index, member in enumerate(description["members"]):
        history = {name: arrays[f"{index}.{name}"].tolist() for name in member["history"]}
        as_stored = tuple(section(f"as_stored.{index}.").values())
        members.append(Member(section(f"members.{index}."), history, member["epoch"], as_stored))
    require_same_parts(network, members[0].parameters, arrays.get("own_fingerprint"))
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
        Encoding(
            inputs["names"],
            columns,
            scaling,
            inputs["dtype"],
            statistics,
            id_levels=inputs["id_levels"],
            takes_sparse=inputs["takes_sparse"],
        ),
        Targets(
            **targets | {"spellings": list(map(_spelling, targets["spellings"]))},
            classes=classes and np.array(classes["values"], classes["dtype"]),
            **section("targets."),
        ),
        description["recipe"],
        description["engine"],
        description["precision"],
        description["trials"],
        Intervals(**intervals) if (intervals := section("intervals.")) else None,
    )


def _statistic(column: int, inputs: Host, values: Host, **evidence: Host) -> Statistic:
    return Statistic(column, inputs, values, Evidence(**evidence) if evidence else None)


def _spelling(saved: Any) -> Spelling:
    return Spelling(**saved | {"missing": tuple(saved["missing"])})
