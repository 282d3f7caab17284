"""Converting a fitted model to JSON values and named arrays, and back.

The keys here are the file format. `migrations.py` converts older formats to this one.
"""

from dataclasses import asdict
from typing import Any, TypeAlias

import numpy as np

from gpunn.backend.device import Host
from gpunn.model.fitted import Fitted, Member
from gpunn.model.intervals import Intervals
from gpunn.network.losses import LOSSES, Loss, SigmoidSquared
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

NamedArrays: TypeAlias = dict[str, Host]


def describe(fitted: Fitted) -> tuple[dict[str, Any], NamedArrays]:
    """Return what a model's file holds: a description for JSON, and the arrays."""
    description = {
        "layers": describe_layer(fitted.network.layers),
        "width": fitted.network.inputs,
        "loss": describe_part(fitted.loss, STORED_LOSSES),
        "link": fitted.link,
        "recipe": fitted.recipe,
        "engine": fitted.engine,
        "precision": fitted.precision,
        "trials": fitted.trials,
        "members": [
            {"history": list(member.history), "epoch": member.epoch} for member in fitted.members
        ],
        "inputs": _describe_encoding(fitted.encoding),
        "targets": _describe_targets(fitted.targets),
        "classes": _describe_classes(fitted.targets.classes),
    }
    return description, _arrays(fitted)


def _describe_encoding(encoding: Encoding) -> dict[str, Any]:
    return {
        "names": encoding.names,
        "columns": [asdict(column) for column in encoding.columns],
        "dtype": encoding.dtype,
        "id_levels": encoding.id_levels,
        "takes_sparse": encoding.takes_sparse,
        "statistics": [statistic.column for statistic in encoding.statistics],
    }


def _describe_targets(targets: Targets) -> dict[str, Any]:
    return {
        "task": targets.task,
        "width": targets.width,
        "is_flat": targets.is_flat,
        "dtype": targets.dtype,
        "names": targets.names,
        "spans_decades": targets.spans_decades,
        "floored": targets.floored,
        "quantiles": targets.quantiles,
        "spellings": [asdict(spelling) for spelling in targets.spellings],
    }


def _describe_classes(classes: Host | None) -> dict[str, Any] | None:
    return None if classes is None else {"values": classes, "dtype": classes.dtype.str}


def _arrays(fitted: Fitted) -> NamedArrays:
    arrays: NamedArrays = {}

    def add_section(prefix: str, values: dict[str, Any], dtype: Any = None) -> None:
        for name, value in values.items():
            if value is not None:
                arrays[prefix + name] = np.asarray(value, dtype)

    encoding, targets = fitted.encoding, fitted.targets
    for index, member in enumerate(fitted.members):
        add_section(f"members.{index}.", member.parameters)
        add_section(f"{index}.", member.history, float)
    if encoding.scaling:
        add_section("inputs.", asdict(encoding.scaling))
    for index, statistic in enumerate(encoding.statistics):
        prefix = f"statistics.{index}."
        add_section(prefix, {"inputs": statistic.inputs, "values": statistic.values})
        if statistic.evidence:
            add_section(prefix, statistic.evidence._asdict())
    target_scale = {"centre": targets.centre, "scale": targets.scale, "knee": targets.knee}
    add_section("targets.", target_scale)
    if fitted.intervals:
        add_section("intervals.", vars(fitted.intervals))
    fingerprint = own_fingerprint(fitted.network, fitted.parameters[0])
    if fingerprint.size:
        arrays["own_fingerprint"] = fingerprint
    return arrays


def restore(description: Any, arrays: NamedArrays, user_parts: list[Own]) -> Fitted:
    """Invert `describe`. A file holds no code, so the user's own layers must be given again."""
    network = Network(restore_layers(description["layers"], user_parts), description["width"])
    members = [
        _restore_member(index, stored, arrays)
        for index, stored in enumerate(description["members"])
    ]
    require_same_parts(network, members[0].parameters, arrays.get("own_fingerprint"))
    intervals = _section(arrays, "intervals.")
    return Fitted(
        network=network,
        members=members,
        link=description["link"],
        loss=_restore_loss(description["loss"]),
        encoding=_restore_encoding(description["inputs"], arrays),
        targets=_restore_targets(description["targets"], description["classes"], arrays),
        recipe=description["recipe"],
        engine=description["engine"],
        precision=description["precision"],
        trials=description["trials"],
        intervals=Intervals(**intervals) if intervals else None,
    )


def _section(arrays: NamedArrays, prefix: str) -> dict[str, Any]:
    """Return the arrays whose names start with `prefix`, under the rest of their names."""
    return {
        name.removeprefix(prefix): array
        for name, array in arrays.items()
        if name.startswith(prefix)
    }


def _restore_member(index: int, stored: Any, arrays: NamedArrays) -> Member:
    parameters = _section(arrays, f"members.{index}.")
    history = {name: arrays[f"{index}.{name}"].tolist() for name in stored["history"]}
    as_stored = tuple(_section(arrays, f"as_stored.{index}.").values())
    return Member(parameters, history, stored["epoch"], as_stored)


def _restore_loss(stored: Any) -> Loss | None:
    """Return None for a user's own loss, which is not stored."""
    if not stored or "name" not in stored:
        return None
    loss: Loss = STORED_LOSSES[stored["name"]](**stored["settings"])
    return loss


def _restore_encoding(stored: Any, arrays: NamedArrays) -> Encoding:
    columns = [
        Column(**column | {"spelling": _restore_spelling(column["spelling"])})
        for column in stored["columns"]
    ]
    scaling = None
    if fields := _section(arrays, "inputs."):
        fields["squashes"] = bool(fields["squashes"])
        scaling = Scaling(**fields)
    statistics = [
        _restore_statistic(column, **_section(arrays, f"statistics.{index}."))
        for index, column in enumerate(stored["statistics"])
    ]
    return Encoding(
        stored["names"],
        columns,
        scaling,
        stored["dtype"],
        statistics,
        id_levels=stored["id_levels"],
        takes_sparse=stored["takes_sparse"],
    )


def _restore_statistic(column: int, inputs: Host, values: Host, **evidence: Host) -> Statistic:
    return Statistic(column, inputs, values, Evidence(**evidence) if evidence else None)


def _restore_targets(stored: Any, classes: Any, arrays: NamedArrays) -> Targets:
    fields = stored | _section(arrays, "targets.")
    fields["spellings"] = [_restore_spelling(spelling) for spelling in stored["spellings"]]
    if classes is not None:
        fields["classes"] = np.array(classes["values"], classes["dtype"])
    return Targets(**fields)


def _restore_spelling(stored: Any) -> Spelling:
    return Spelling(**stored | {"missing": tuple(stored["missing"])})
