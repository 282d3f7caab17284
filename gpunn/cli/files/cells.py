"""Converting rows to compact columns. pandas reads plain numbers, and `tables.text` the rest."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from gpunn.arrays import Host
from gpunn.cli.files.rows import Rows
from gpunn.errors import InputError
from gpunn.tables.columns import as_datetimes, without_marks
from gpunn.tables.numerals import LARGEST_EXACT
from gpunn.tables.spelling import NO_VALUE_CELLS, Kind, Spelling
from gpunn.tables.text import TextColumn

_CHUNK_CELLS = 2**20
_CHUNK_ROWS = 1000, 2**17  # fewest and most
_PLAIN_LINES = {
    mark: re.compile(rf"(?:-?(?:0|[1-9]\d{{0,14}})(?:[{mark}]\d+)?(?:[eE][-+]?\d+)?\n)++", re.ASCII)
    for mark in ".,"
}


def are_plain(cells: Sequence[str], mark: str) -> bool:
    """Whether these are numbers as a program writes them, with this decimal mark."""
    lines = "".join(f"{cell}\n" for cell in cells if cell not in NO_VALUE_CELLS)
    return bool(_PLAIN_LINES[mark].fullmatch(lines))


@dataclass(frozen=True)
class Reading:
    """How to read a column of numbers or dates."""

    name: str
    kind: Kind
    spelling: Spelling

    def values(self, cells: Any, lines: Host) -> Host:
        if cells.dtype.kind in "iuf":
            return without_marks(cells.to_numpy(), self.spelling)
        text = TextColumn.of(self.kind, cells, self.spelling.missing)
        values = text.values(self.spelling, lambda row: f"line {lines[row]}, column {self.name!r}")
        return without_marks(values, self.spelling) if self.kind == "number" else values

    def typed(self, values: Host) -> Any:
        return as_datetimes(values, self.spelling) if self.kind == "date" else values


def read_columns(
    name: str, rows: Rows, readings: Mapping[int, Reading], texts: set[int]
) -> tuple[dict[int, Any], dict[int, Any]]:
    """By place: the columns that have a reading, and those of `texts` as categoricals."""
    sample = list(zip(*rows.sample))
    marks = [reading.spelling.decimal for reading in readings.values()]
    mark = "," if rows.separator != "," and marks.count(",") > marks.count(".") else "."
    plain = {
        index
        for index, reading in readings.items()
        if reading.kind == "number" and index not in texts
        if reading.spelling.decimal == mark and are_plain(sample[index], mark)
    }
    values: dict[int, Host] = {}
    parts: dict[int, list[tuple[Host, Host]]] = {index: [] for index in texts}
    start = 0
    for chunk in _chunks(name, rows, len(sample), {*readings, *texts}, plain, mark):
        own = slice(start, start := start + len(chunk))
        for index, cells in chunk.items():
            if index in readings:
                read = readings[index].values(cells, rows.lines[own])
                values[index] = _stored(values.get(index), _narrowed(read), own, len(rows.lines))
            if index in texts:
                codes, distinct = cells.factorize()
                parts[index].append((_narrowed(codes), distinct.to_numpy(object)))
    if start != len(rows.lines):
        raise InputError(f"{name} has a quotation mark that joins rows together. Check its quotes.")
    typed = {index: readings[index].typed(column) for index, column in values.items()}
    return typed, {index: _joined(parts.pop(index)) for index in texts}


def _chunks(name: str, rows: Rows, width: int, used: set[int], plain: set[int], mark: str) -> Any:
    try:
        yield from pd.read_csv(
            rows.text,
            sep=rows.separator,
            decimal=mark,
            header=None,
            names=range(width),
            usecols=sorted(used),
            index_col=False,
            dtype=dict.fromkeys(used - plain, object),
            keep_default_na=False,
            na_values=dict.fromkeys(plain, NO_VALUE_CELLS),
            skipinitialspace=True,
            skip_blank_lines=False,
            low_memory=False,
            chunksize=int(np.clip(_CHUNK_CELLS // width, *_CHUNK_ROWS)),
        )
    except pd.errors.ParserError as error:
        raise InputError(f"{name} cannot be read ({error}). Check its quotes.") from None


def _narrowed(values: Host) -> Host:
    """Whole numbers in the smallest type that holds them: a cell may be two bytes of the file."""
    low, high = values.min(), values.max()
    if not -LARGEST_EXACT < low <= high < LARGEST_EXACT:
        return values
    if values.dtype.kind == "f" and (values != np.rint(values)).any():
        return values
    return values.astype(np.min_scalar_type(-int(max(-low, high)) - 1))


def _stored(column: Host | None, values: Host, own: slice, rows: int) -> Host:
    if column is None:
        column = np.zeros(rows, values.dtype)
    column = column.astype(np.result_type(column, values), copy=False)
    column[own] = values
    return column


def _joined(parts: list[tuple[Host, Host]]) -> Any:
    places, distinct = pd.factorize(np.concatenate([cells for _, cells in parts]))
    places, starts = _narrowed(places), np.cumsum([0, *(len(cells) for _, cells in parts)])
    codes = np.concatenate([places[start:][codes] for (codes, _), start in zip(parts, starts)])
    return pd.Categorical.from_codes(codes, pd.Index(distinct, object))
