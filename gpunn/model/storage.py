"""The model file: safetensors, with everything that is not an array as JSON in its metadata."""

import dataclasses
import hashlib
import json
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from gpunn.arrays import Host
from gpunn.errors import InputError, ModelFileError
from gpunn.model import migrations
from gpunn.model.fitted import Fitted, Member
from gpunn.network.activations import ACTIVATIONS, Activation
from gpunn.tables.columns import Column
from gpunn.tables.encoding import Encoding
from gpunn.tables.scaling import Scaling
from gpunn.tables.spelling import Spelling
from gpunn.tables.targets import Targets

FORMAT_VERSION = 2
_LENGTH_BYTES = 8  # a safetensors file starts with the length of its JSON header


def to_bytes(fitted: Fitted) -> bytes:
    description, arrays = _describe(fitted)
    text = json.dumps(description, default=lambda number: number.item())
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    metadata = {"gpunn": str(FORMAT_VERSION), "model": text, "sha256": _checksum(text, arrays)}
    return safetensors.numpy.save(arrays, metadata)


def from_bytes(content: bytes, name: str, activation: Activation | None) -> Fitted:
    damaged = f"{name} is damaged, or is not a gpunn model"
    try:
        arrays = safetensors.numpy.load(content)
        length = int.from_bytes(content[:_LENGTH_BYTES], "little")
        header = json.loads(content[_LENGTH_BYTES : _LENGTH_BYTES + length])
        metadata = header.get("__metadata__", {})
        _check_version(name, metadata.get("gpunn", ""), damaged)
        if metadata["sha256"] != _checksum(metadata["model"], arrays):
            raise ModelFileError(f"{damaged}: its checksum is wrong. Copy or save it again.")
        description = json.loads(metadata["model"])
        migrations.upgrade(description, int(metadata["gpunn"]))
        return _restore(description, arrays, activation)
    except InputError:
        raise
    except (safetensors.SafetensorError, LookupError, TypeError, ValueError) as error:
        raise ModelFileError(f"{damaged} ({error}). Copy or save it again.") from error


def is_users_own(activation: Activation) -> bool:
    return type(activation) not in ACTIVATIONS.values()


def _check_version(name: str, version: str, damaged: str) -> None:
    if not version.isdecimal():
        raise ModelFileError(f"{damaged}: it has no format version.")
    if int(version) > FORMAT_VERSION:
        raise ModelFileError(
            f"{name} has format version {version}, which is newer than this gpunn's "
            f"{FORMAT_VERSION}. Upgrade gpunn to open it."
        )


def _checksum(text: str, arrays: dict[str, Host]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.name} {array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def _describe(fitted: Fitted) -> tuple[dict[str, Any], dict[str, Host]]:
    encoding, targets = fitted.encoding, fitted.targets
    arrays: dict[str, Host] = {}
    for index, member in enumerate(fitted.members):
        for depth, (weights, bias) in enumerate(member.layers):
            arrays |= {f"{index}.weights{depth}": weights, f"{index}.bias{depth}": bias}
        arrays |= {f"{index}.{name}": np.array(v, float) for name, v in member.history.items()}
    if encoding.scaling:
        arrays |= {f"inputs.{name}": array for name, array in vars(encoding.scaling).items()}
    if targets.centre is not None and targets.scale is not None:
        arrays |= {"targets.centre": targets.centre, "targets.scale": targets.scale}

    activation: Any = fitted.activation
    name = next((name for name, kind in ACTIVATIONS.items() if type(activation) is kind), None)
    description = {
        "activation": {"name": name, "settings": dataclasses.asdict(activation)}
        if name
        else {"own": type(activation).__name__},
        "link": fitted.link,
        "engine": fitted.engine,
        "members": [
            {"layers": len(member.layers), "history": list(member.history), "epoch": member.epoch}
            for member in fitted.members
        ],
        "inputs": {
            "names": encoding.names,
            "columns": [dataclasses.asdict(column) for column in encoding.columns],
            "dtype": encoding.dtype,
        },
        "targets": {
            **{n: getattr(targets, n) for n in ("task", "width", "is_flat", "dtype", "names")},
            "spellings": [dataclasses.asdict(spelling) for spelling in targets.spellings],
        },
        "classes": None
        if targets.classes is None
        else {"values": targets.classes.tolist(), "dtype": targets.classes.dtype.str},
    }
    return description, arrays


def _restore(description: Any, arrays: dict[str, Host], activation: Activation | None) -> Fitted:
    def section(prefix: str) -> dict[str, Host]:
        return {k.removeprefix(prefix): v for k, v in arrays.items() if k.startswith(prefix)}

    members = []
    for index, member in enumerate(description["members"]):
        own = section(f"{index}.")
        layers = [(own[f"weights{d}"], own[f"bias{d}"]) for d in range(member["layers"])]
        history = {name: own[name].tolist() for name in member["history"]}
        members.append(Member(layers, history, member["epoch"]))
    inputs, classes, scaling = description["inputs"], description["classes"], section("inputs.")
    columns = [Column(**c | {"spelling": _spelling(c["spelling"])}) for c in inputs["columns"]]
    targets = description["targets"]
    return Fitted(
        members,
        _restore_activation(description["activation"], activation),
        description["link"],
        Encoding(
            inputs["names"], columns, Scaling(**scaling) if scaling else None, inputs["dtype"]
        ),
        Targets(
            **targets | {"spellings": list(map(_spelling, targets["spellings"]))},
            classes=classes and np.array(classes["values"], classes["dtype"]),
            centre=arrays.get("targets.centre"),
            scale=arrays.get("targets.scale"),
        ),
        description["engine"],
    )


def _spelling(saved: Any) -> Spelling:
    return Spelling(**saved | {"missing": tuple(saved["missing"])})


def _restore_activation(saved: Any, given: Activation | None) -> Activation:
    if "own" in saved:
        if not isinstance(given, Activation):
            raise ModelFileError(
                f"This model was trained with your own activation, {saved['own']}, and a file "
                f"holds no code. Pass it again: gpunn.load(path, activation={saved['own']}())."
            )
        return given
    if given is not None:
        raise InputError(f"This model has its own {saved['name']} activation. Load it without one.")
    return ACTIVATIONS[saved["name"]](**saved["settings"])
