"""Converting rows to compact columns. pandas reads plain numbers, and `tables.text` the rest."""

import contextlib
import io
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype
from pandas.tseries.api import guess_datetime_format

from gpunn.backend.device import Host
from gpunn.cli.files.rows import Rows, thread_pool
from gpunn.errors import InputError
from gpunn.tables.columns import as_datetimes, without_marks
from gpunn.tables.dates import as_seconds
from gpunn.tables.numerals import LARGEST_EXACT
from gpunn.tables.spelling import NO_VALUE_CELLS, Kind, Spelling
from gpunn.tables.text import TextColumn

_TRIED_DATES = 20
_WORDY = re.compile(r"[^-+.,\d ]")
_PLAIN_LINES = {
    mark: re.compile(rf"(?:-?(?:0|[1-9]\d{{0,14}})(?:[{mark}]\d+)?(?:[eE][-+]?\d+)?\n)++", re.ASCII)
    for mark in ".,"
}


def are_plain(cells: Sequence[str], mark: str) -> bool:
    """Whether these are numbers as a program writes them, with this decimal mark."""
    lines = "\n".join(set(cells) - NO_VALUE_CELLS) + "\n"
    return bool(_PLAIN_LINES[mark].fullmatch(lines))


@dataclass(frozen=True)
class Reading:
    """How to read a column of numbers or dates."""

    name: str
    kind: Kind
    spelling: Spelling
    is_tentative: bool = False  # only a sample was seen, and it proved nothing

    def values(self, cells: Any, lines: Host, date_format: str | None = None) -> Host:
        if cells.dtype.kind in "iuf":
            return without_marks(cells.to_numpy(), self.spelling)
        if date_format:
            with contextlib.suppress(ValueError):  # some cell needs a closer look
                return _dates(cells, date_format)
        text = TextColumn.of(self.kind, cells, self.spelling.missing)
        if self.is_tentative and self.kind == "number" and re.search("[,:]", "".join(text.cells)):
            raise InputError(f"Column {self.name!r} needs a look at all its cells.")
        values = text.values(self.spelling, lambda row: f"line {lines[row]}, column {self.name!r}")
        return without_marks(values, self.spelling) if self.kind == "number" else values

    def typed(self, values: Host) -> Any:
        return as_datetimes(values, self.spelling) if self.kind == "date" else values


def read_columns(
    rows: Rows, readings: Mapping[int, Reading], categories: set[int], texts: set[int]
) -> tuple[dict[int, Any], dict[int, Any]]:
    """By place: the values of columns that have a reading, and the cells of the others.

    `categories` become categoricals, while `texts`, whose cells hardly repeat, stay text.
    """
    sample = list(zip(*rows.sample))
    parse = _parser(rows, sample, readings, categories | texts)
    formats = {index: _date_format(reading, sample[index]) for index, reading in readings.items()}

    def read(block: tuple[memoryview, Host]) -> tuple[dict[int, Host], dict[int, Any]]:
        columns = parse(block[0])
        values = {
            index: _narrowed(reading.values(columns[index], block[1], formats[index]))
            for index, reading in readings.items()
        }
        cells = {index: columns[index].factorize() for index in categories}
        return values, cells | {index: columns[index] for index in texts}

    values: dict[int, Host] = {}
    parts: dict[int, list[Any]] = {index: [] for index in categories | texts}
    start, count = 0, len(rows.lines)
    mixed_types = warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning)
    with mixed_types, thread_pool() as pool:
        for (_, lines), (numbers, cells) in zip(rows.blocks, pool.map(read, rows.blocks)):
            own = slice(start, start := start + len(lines))
            for index, part in numbers.items():
                values[index] = _stored(values.get(index), part, own, count)
            for index, part in cells.items():
                parts[index].append(part if index in texts else (_narrowed(part[0]), part[1]))
    typed = {index: readings[index].typed(column) for index, column in values.items()}
    return typed, {
        index: pd.concat(own).array if index in texts else _joined(own)
        for index, own in parts.items()
    }


def _parser(
    rows: Rows, sample: list[Any], readings: Mapping[int, Reading], others: set[int]
) -> Callable[[memoryview], dict[int, Any]]:
    """A function from a block to its columns: numbers where they are plain, or else text."""
    marks = [reading.spelling.decimal for reading in readings.values()]
    mark = "," if rows.separator != "," and marks.count(",") > marks.count(".") else "."
    plain = {
        index
        for index, reading in readings.items()
        if reading.kind == "number" and index not in others
        if (reading.spelling.decimal or {";": None}.get(rows.separator, ".")) == mark
        if are_plain(sample[index], mark)
    }
    # An empty cell is missing anywhere, but NA may be a level.
    gaps = {"", *(cell for index in plain for cell in NO_VALUE_CELLS.intersection(sample[index]))}
    used = {*readings, *others}
    by_column = {index: gaps if index in plain else {""} for index in used}
    read_csv = partial(
        pd.read_csv,
        sep=rows.separator,
        decimal=mark,
        header=None,
        usecols=sorted(used) if len(used) < len(sample) else None,
        keep_default_na=False,
        na_values=by_column if len(gaps) > 1 else [""],
        skip_blank_lines=False,
    )
    # pandas makes text several times faster when it finds it than when it is told.
    worded = {index for index in used - plain if _WORDY.search("".join(sample[index]))}

    def parse(block: memoryview) -> dict[int, Any]:
        told = dict.fromkeys(used - plain - worded, "str")
        columns = dict(read_csv(io.BytesIO(block), dtype=told).items())
        misread = [index for index in plain if columns[index].dtype.kind not in "if"]
        misread += [index for index in worded if infer_dtype(columns[index]) != "string"]
        if misread:
            columns |= read_csv(io.BytesIO(block), usecols=misread, dtype="str").items()
        return columns

    return parse


def _date_format(reading: Reading, sample: Sequence[str]) -> str | None:
    """A format with which pandas reads some of these dates just as the careful way does."""
    cells = sorted(set(sample) - NO_VALUE_CELLS)
    if reading.kind != "date" or not cells or reading.spelling.missing:
        return None
    some = pd.Series(cells[:: max(1, len(cells) // _TRIED_DATES)])
    is_day_first = bool(reading.spelling.day_first) and not re.match(r"\d{4}", cells[0])
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(ValueError):
        found: str = guess_datetime_format(cells[0], dayfirst=is_day_first) or "%Z"
        careful = reading.values(some, np.zeros(len(some)))
        if not re.search("%[yZ]", found) and np.array_equal(_dates(some, found), careful):
            return found
    return None


def _dates(cells: Any, date_format: str) -> Host:
    return as_seconds(pd.to_datetime(cells, format=date_format, utc=True, cache=False))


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


def _joined(parts: list[tuple[Host, Any]]) -> Any:
    """One categorical from each block's codes and cells. Here an empty cell is a level too."""
    cells = [np.append(distinct.to_numpy(object), "") for _, distinct in parts]  # for code -1
    places, distinct = pd.factorize(np.concatenate(cells))
    by_block = np.split(_narrowed(places), np.cumsum(list(map(len, cells)))[:-1])
    codes = np.concatenate([own[codes] for own, (codes, _) in zip(by_block, parts)])
    return pd.Categorical.from_codes(codes, pd.Index(distinct, object))
