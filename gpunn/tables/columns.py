"""One column of a frame: what it holds, and its cells as numbers or category codes."""

import contextlib
import datetime
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral, Number
from typing import Any

import numpy as np

from gpunn.backend.device import Host
from gpunn.errors import InputError
from gpunn.tables import dates, levels, numerals
from gpunn.tables.spelling import Kind, Place, Spelling, fold
from gpunn.tables.text import TextColumn, guess_kind

_GUESS_ROWS = 5000
_YEAR = 365.2425 * 86_400


@dataclass(frozen=True)
class Column:
    kind: Kind
    levels: list[str] = field(default_factory=list)
    spelling: Spelling = field(default_factory=Spelling)
    is_declared: bool = False  # it was a categorical in training
    loose_hashes: list[str] | None = None  # if `levels` are hashes: those of their loose forms
    one_hot: int | None = None  # how many levels, from the first, have an input each; None for all

    @classmethod
    def fit(cls, series: Any, place: Place) -> "Column":
        """Learn from a pandas Series of training rows."""
        kind = _kind(series)
        if kind == "category":
            is_declared = series.dtype.name == "category"
            column = cls(kind, is_declared=is_declared)
            return column.with_levels(column.count_levels(series))
        series = _typed(series)
        spelling = Spelling(zoned=_is_zoned(series) if series.dtype.kind == "M" else None)
        if _is_text(series):
            spelling = TextColumn.of(kind, series).spelling(spelling)
        if kind == "date" and spelling.first_year is None:
            seconds = cls(kind, spelling=spelling).numbers(series, place)
            middle = 1970 + (np.nanmin(seconds) + np.nanmax(seconds)) / 2 / _YEAR
            spelling = replace(spelling, first_year=int(middle) - 50)
        return cls(kind, spelling=spelling)

    def count_levels(self, series: Any) -> Counter[str]:
        return levels.count_levels(_hashable(series), is_declared=self.is_declared)

    def with_levels(self, counts: Counter[str]) -> "Column":
        names = levels.worth_keeping(counts)
        if levels.are_few(counts):
            names.sort(key=lambda name: (fold(name), name))
            return replace(self, levels=names, loose_hashes=None, one_hot=None)
        # Sorted by hash, since the order of the names would say something of them.
        common, rare = names[: levels.FEW_LEVELS], names[levels.FEW_LEVELS :]
        names = [name for part in (common, rare) for name in sorted(part, key=_loose_hash)]
        return replace(self, levels=names, one_hot=len(common)).hashed()

    def hashed(self) -> "Column":
        """The same column, with no level's name in it."""
        loose = list(map(_loose_hash, self.levels))
        return replace(self, levels=list(map(levels.digest, self.levels)), loose_hashes=loose)

    @property
    def width(self) -> int:
        """How many inputs a category becomes: two levels share one, as +1 and -1."""
        return 1 if len(self.levels) == 2 else self.one_hot or len(self.levels)

    @property
    def is_unused(self) -> bool:
        return self.kind == "category" and not self.levels

    def numbers(self, series: Any, place: Place) -> Host:
        """A number or date column as float64, dates in seconds, with NaN for what is missing."""
        series = _typed(series)
        if _is_text(series):
            text = TextColumn.of(self.kind, _hashable(series), self.spelling.missing)
            return text.values(text.spelling(self.spelling.otherwise(Spelling("."))), place)
        holds = "date" if series.dtype.kind == "M" else "number"
        if holds != self.kind and series.notna().any():
            raise InputError(
                f"Column {series.name!r} held {self.kind}s in training, but now {holds}s. "
                f"Convert it to {self.kind}s."
            )
        if holds == "date":
            is_zoned = _is_zoned(series)
            if self.spelling.zoned not in (None, is_zoned) and series.notna().any():
                raise InputError(f"Column {series.name!r} {dates.zone_clash(is_zoned)}.")
            return dates.as_seconds(series)
        if series.dtype.kind == "m":
            series = series.dt.total_seconds()
        return without_marks(series.to_numpy(np.float64, na_value=np.nan), self.spelling)

    def converted(self, series: Any, place: Place) -> Any:
        """A number or date column as floats or datetimes."""
        values = self.numbers(series, place)
        return as_datetimes(values, self.spelling) if self.kind == "date" else values

    def codes(self, series: Any) -> Host:
        """Each cell's place among the levels, or -1 if it is missing or unseen."""
        codes, values = _hashable(series).factorize()
        if (
            self.levels
            and values.dtype.kind == "f"
            and (abs(values) > numerals.LARGEST_EXACT).any()
        ):
            raise InputError(
                f"Column {series.name!r} holds long ids as floats, which have lost their last "
                "digits. Pass them as integers or text; one row, as a frame or a dict."
            )
        is_exact = self.is_declared and series.dtype.name == "category"
        known = [self.code(name, is_exact) for name in levels.names_of(values)]
        result: Host = np.array([*known, -1])[codes]
        return result

    def code(self, name: str, is_exact: bool) -> int:
        key = str if self.loose_hashes is None else levels.digest
        for written in name, name.strip():
            if (code := self.exact_codes.get(key(written), -1)) >= 0 or is_exact:
                return code
        return self.loose_codes.get(key(levels.loosely(name)), -1)

    @cached_property
    def exact_codes(self) -> dict[str, int]:
        return {level: code for code, level in enumerate(self.levels)}

    @cached_property
    def loose_codes(self) -> dict[str, int]:
        keys = self.loose_hashes or list(map(levels.loosely, self.levels))
        counts = Counter(keys)
        return {key: code for code, key in enumerate(keys) if counts[key] == 1}


def as_datetimes(seconds: Host, spelling: Spelling) -> Any:
    import pandas as pd

    moments = np.round(seconds * 1e6).astype("datetime64[us]")
    return pd.to_datetime(moments, utc=bool(spelling.zoned))


def numeric_marks(spelling: Spelling) -> list[float]:
    """The numbers, such as -999, that the user named as marks for missing."""
    marks = []
    for mark in spelling.missing:
        with contextlib.suppress(ValueError):
            marks.append(float(mark))
    return marks


def without_marks(numbers: Host, spelling: Spelling) -> Host:
    marks = numeric_marks(spelling)
    return np.where(np.isin(numbers, marks), np.nan, numbers) if marks else numbers


def _loose_hash(name: str) -> str:
    return levels.digest(levels.loosely(name))


def _kind(series: Any) -> Kind:
    if series.dtype.name == "category":
        return "category"
    if series.dtype.kind == "c":
        raise InputError(f"Column {series.name!r} holds complex numbers. Split it into two.")
    present = series.dropna()
    present = present.iloc[:: max(1, len(present) // _GUESS_ROWS)]
    if not len(present):
        return "category"  # with no levels, so whatever it holds later is ignored
    if series.dtype.kind in "bfmM":
        return "date" if series.dtype.kind == "M" else "number"
    if series.dtype.kind in "iu":
        present = present[abs(present) > numerals.LARGEST_EXACT]
    cells = _hashable(present).tolist()
    if all(isinstance(cell, Integral) for cell in cells):
        return "category" if numerals.are_long_ids(list(set(cells))) else "number"
    if all(isinstance(cell, datetime.date | np.datetime64) for cell in cells):
        return "date"
    if all(isinstance(cell, Number | np.bool_ | datetime.timedelta) for cell in cells):
        return "number"
    texts = list(map(str, cells))
    kind = guess_kind(texts)
    return kind if kind == "category" or TextColumn.of(kind, present).cells else "category"


def _typed(series: Any) -> Any:
    """Objects as the one dtype that they all have, if there is one."""
    return series.astype(object).infer_objects() if series.dtype.kind == "O" else series


def _is_text(series: Any) -> bool:
    return series.dtype.kind not in "biufmM"


def _is_zoned(series: Any) -> bool:
    return getattr(series.dt, "tz", None) is not None


def _hashable(series: Any) -> Any:
    """`series`, unless its cells are lists or the like."""
    for cell in series if series.dtype == object else ():
        if not isinstance(cell, str) and (
            isinstance(cell, tuple) or not isinstance(cell, Hashable)
        ):
            raise InputError(
                f"Column {series.name!r} holds a {type(cell).__name__} in a cell. Spread it over "
                "several columns, or drop it."
            )
    return series
