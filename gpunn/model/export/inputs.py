"""The graph's inputs, and the nodes that encode them."""

from collections.abc import Collection
from itertools import product
from typing import Any

import numpy as np

from gpunn.backend.device import Host
from gpunn.model.any_library import blend, scaled, without_marks
from gpunn.model.export.namespace import Graph, Tensor
from gpunn.tables.columns import Column
from gpunn.tables.encoding import Encoding
from gpunn.tables.levels import loosely
from gpunn.tables.one_hot import OneHot
from gpunn.tables.spelling import fold


def input_samples(encoding: Encoding, outputs: Collection[str]) -> dict[str, Host]:
    """A row of each input, by its name."""
    if encoding.names is None and all(column.kind == "number" for column in encoding.columns):
        return {"X": np.zeros((1, len(encoding.columns)))}
    samples: dict[str, Host] = {}
    for label, column in zip(encoding.labels, encoding.columns):
        name = label
        while not name or name in outputs or (name != label and name in encoding.labels):
            name += "_input"
        is_number = column.kind != "category" or _is_boolean(column)
        dtype = float if is_number else np.int64 if column.loose_hashes else object
        samples[name] = np.zeros(1, dtype)
    return samples


def encoded(encoding: Encoding, inputs: list[Tensor], xp: Graph) -> Any:
    """As `Encoding.rows`."""
    parts, numbers = [], None
    if encoding.numeric:
        numbers = _numbers(encoding, inputs, xp)
        if encoding.scaling is None:
            return numbers
        parts.append(scaled(encoding, numbers, xp))
    codes = {i: _codes(c, inputs[i], xp) for i, c in enumerate(encoding.columns) if c.levels}
    for index, own in codes.items():
        column = encoding.columns[index]
        # A row for each level that has an input, one for those that have none, and one for -1.
        with_inputs = column.width + column.is_pair
        table = OneHot([column]).of(np.r_[: with_inputs + 1, -1][:, None])
        parts.append(xp.take(table, xp.minimum(own, with_inputs), axis=0))
    for statistic in encoding.statistics:
        if numbers is not None and len(statistic.values):
            parts.append(blend(statistic, numbers[:, encoding.numeric.index(statistic.column)], xp))
        else:
            parts.append(xp.take(statistic.inputs[0], codes[statistic.column], axis=0))
    return xp.concat([part.astype(float) for part in parts], axis=1)


def _numbers(encoding: Encoding, inputs: list[Tensor], xp: Graph) -> Tensor:
    numbers = inputs[0]
    if numbers.ndim == 1:
        numbers = xp.concat([xp.reshape(inputs[i], (-1, 1)) for i in encoding.numeric], axis=1)
    return without_marks(encoding, numbers, xp)  # type: ignore[no-any-return]


def _codes(column: Column, cells: Tensor, xp: Graph) -> Any:
    if _is_boolean(column):
        no, yes = (column.code(name, is_exact=False) for name in ("False", "True"))
        return xp.where(cells == 1, yes, xp.where(cells == 0, no, -1))
    keys: dict[str, list[int] | list[bytes]]
    if column.loose_hashes:
        known = column.loose_codes | column.spellings | column.exact_codes
        keys = {"keys_int64s": [int.from_bytes(bytes.fromhex(key), signed=True) for key in known]}
    else:  # a graph cannot fold case or spacing, so the likely spellings are listed
        spellings = {name for level in column.levels for name in _spellings(level)} - {""}
        spellings |= set(column.spellings)
        known = {name: column.code(name, is_exact=False) for name in sorted(spellings)} or {"": -1}
        keys = {"keys_strings": [name.encode(errors="replace") for name in known]}
    table = {**keys, "values_int64s": list(known.values()), "default_int64": -1}
    return xp.node("LabelEncoder", [cells], np.zeros(1, np.int64), domain="ai.onnx.ml", **table)


def _is_boolean(column: Column) -> bool:
    """True and False that came as text, as they do in a file."""
    return sorted(map(fold, column.levels)) in (["false", "true"], ["false"], ["true"])


def _spellings(level: str) -> list[str]:
    bare = level.strip().removesuffix(".")
    cases = {bare, bare.lower(), bare.upper(), bare.title(), bare.capitalize(), loosely(level)}
    cases.add(loosely(level).removesuffix(" 00:00:00"))  # a date
    return [level, *map("".join, product(("", " "), cases, ("", " ", ".", ".0")))]
