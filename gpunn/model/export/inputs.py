"""The graph's inputs, and the nodes that encode them."""

from collections.abc import Collection
from itertools import product
from typing import Any

import numpy as np

from gpunn.backend.device import Host
from gpunn.model.any_library import interpolated, scaled, without_marks
from gpunn.model.export.namespace import Graph, Tensor
from gpunn.tables.columns import Column
from gpunn.tables.encoding import Encoding
from gpunn.tables.levels import loosely
from gpunn.tables.one_hot import OneHot
from gpunn.tables.spelling import fold

_UNKNOWN = -1  # the code of a missing cell, or of a level that training never saw


def input_samples(encoding: Encoding, outputs: Collection[str]) -> dict[str, Host]:
    """Return one sample row for each input of the graph, under the input's name.

    A model of unnamed numbers has one matrix as its input. Any other has a vector for each column.
    """
    if encoding.names is None and all(column.kind == "number" for column in encoding.columns):
        return {"X": np.zeros((1, len(encoding.columns)))}
    labels = encoding.labels
    return {
        _input_name(label, labels, outputs): np.zeros(1, _input_dtype(column))
        for label, column in zip(labels, encoding.columns)
    }


def _input_name(label: str, labels: Collection[str], outputs: Collection[str]) -> str:
    """An input has its column's name, unless that is empty or is the name of an output."""
    if label and label not in outputs:
        return label
    name = label + "_input"
    while name in labels:
        name += "_input"
    return name


def _input_dtype(column: Column) -> type:
    if column.kind != "category" or _is_boolean(column):
        return float
    return np.int64 if column.loose_hashes else object  # hashes, or strings


def encoded(encoding: Encoding, inputs: list[Tensor], xp: Graph) -> Any:
    """Add the nodes that do the work of `Encoding.rows`, and return the network's input."""
    parts = []
    numbers: Any = None
    if encoding.numeric:
        numbers = without_marks(encoding, _numbers(encoding, inputs, xp), xp)
        if encoding.scaling is None:
            return numbers
        parts.append(scaled(encoding, numbers, xp))

    codes = {}
    for index, column in enumerate(encoding.columns):
        if column.levels:
            codes[index] = _codes(column, inputs[index], xp)
            parts.append(_one_hot(column, codes[index], xp))

    for statistic in encoding.statistics:
        if statistic.is_numeric:
            cells = numbers[:, encoding.numeric.index(statistic.column)]
            parts.append(interpolated(statistic, cells, xp))
        else:
            parts.append(xp.take(statistic.inputs[0], codes[statistic.column], axis=0))
    return xp.concat([part.astype(float) for part in parts], axis=1)


def _numbers(encoding: Encoding, inputs: list[Tensor], xp: Graph) -> Any:
    """Return the number and date columns as one matrix."""
    if inputs[0].ndim == 2:
        return inputs[0]
    columns = [xp.reshape(inputs[index], (-1, 1)) for index in encoding.numeric]
    return xp.concat(columns, axis=1)


def _one_hot(column: Column, codes: Tensor, xp: Graph) -> Any:
    """Look each code's inputs up in a table.

    The table has a row for each level that has an input, and then one for all the rarer levels.
    Its last row is the one that the unknown code, -1, picks.
    """
    first_rare = column.width + 1 if column.is_pair else column.width
    table_codes = np.array([*range(first_rare + 1), _UNKNOWN])
    table = OneHot([column]).of(table_codes[:, None])
    return xp.take(table, xp.minimum(codes, first_rare), axis=0)


def _codes(column: Column, cells: Tensor, xp: Graph) -> Any:
    """Return the code of each cell's level."""
    if _is_boolean(column):
        true = column.code("True", is_exact=False)
        false = column.code("False", is_exact=False)
        return xp.where(cells == 1, true, xp.where(cells == 0, false, _UNKNOWN))

    table: dict[str, Any]
    if column.loose_hashes:
        codes = column.loose_codes | column.spellings | column.exact_codes
        table = {"keys_int64s": [int.from_bytes(bytes.fromhex(key), signed=True) for key in codes]}
    else:
        codes = _codes_by_spelling(column)
        table = {"keys_strings": [name.encode(errors="replace") for name in codes]}
    table["values_int64s"] = list(codes.values())
    table["default_int64"] = _UNKNOWN
    return xp.node("LabelEncoder", [cells], np.zeros(1, np.int64), domain="ai.onnx.ml", **table)


def _is_boolean(column: Column) -> bool:
    """Return whether a category holds only true and false, as a file's booleans do."""
    return sorted(map(fold, column.levels)) in (["false", "true"], ["false"], ["true"])


def _codes_by_spelling(column: Column) -> dict[str, int]:
    """List the likely spellings of each level, since a graph cannot ignore case or spacing."""
    spellings = set()
    for level in column.levels:
        spellings.update(_likely_spellings(level))
    spellings.discard("")
    spellings.update(column.spellings)
    if not spellings:  # ONNX refuses an empty table
        return {"": _UNKNOWN}
    return {name: column.code(name, is_exact=False) for name in sorted(spellings)}


def _likely_spellings(level: str) -> list[str]:
    bare = level.strip().removesuffix(".")
    loose = loosely(level)
    date_alone = loose.removesuffix(" 00:00:00")
    cores = {bare, bare.lower(), bare.upper(), bare.title(), bare.capitalize(), loose, date_alone}
    variants = product(("", " "), cores, ("", " ", ".", ".0"))
    return [level, *(prefix + core + suffix for prefix, core, suffix in variants)]
