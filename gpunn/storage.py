"""gpunn's files: safetensors, with everything that is not an array as JSON in the metadata."""

import hashlib
import json
from typing import Any

import numpy as np
import safetensors.numpy

from gpunn.backend.device import Host
from gpunn.errors import ModelFileError

FORMAT_VERSION = 3
_OPENED_BY = {"model": "gpunn.load", "checkpoint": "checkpoint=", "learner": "nn.Learner.load"}
_LENGTH_BYTES = 8  # a safetensors file starts with the length of its JSON header


def pack(kind: str, description: Any, arrays: dict[str, Host]) -> bytes:
    """`kind` is "model", "checkpoint" or "learner"."""
    text = json.dumps(description, default=lambda values: values.tolist())
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    metadata = {"gpunn": str(FORMAT_VERSION), kind: text, "sha256": _checksum(text, arrays)}
    return safetensors.numpy.save(arrays, metadata)


def unpack(kind: str, content: bytes, name: str) -> tuple[Any, dict[str, Host], int]:
    """The description, the arrays and the format's version."""
    damaged = f"{name} is damaged, or is not a gpunn {kind}"
    try:
        arrays = safetensors.numpy.load(content)
        end = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES], "little")
        metadata = json.loads(content[_LENGTH_BYTES:end])["__metadata__"]
        for other in (_OPENED_BY.keys() & metadata) - {kind}:
            raise ModelFileError(
                f"{name} is not a gpunn {kind} but a {other}. Open it with {_OPENED_BY[other]}."
            )
        version, text, checksum = int(metadata["gpunn"]), metadata[kind], metadata["sha256"]
    except ModelFileError:
        raise
    except (safetensors.SafetensorError, LookupError, TypeError, ValueError) as error:
        raise ModelFileError(f"{damaged} ({error}). Check its name, or copy it again.") from error
    check_version(name, version)
    if checksum != _checksum(text, arrays):
        raise ModelFileError(f"{damaged}: its checksum is wrong. Copy it again.")
    return json.loads(text), arrays, version


def check_version(name: str, version: int) -> None:
    if version > FORMAT_VERSION:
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
