"""One column of a frame: what it holds, and its cells as numbers or category codes."""

import contextlib
import datetime
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from numbers import Integral, Number
from typing import Any

import numpy as np

from gpunn.backend.device import Host
from gpunn.errors import InputError
from gpunn.forking import cached_property
from gpunn.tables import dates, levels, numerals
from gpunn.tables.anonymity import LEAST_COUNT
from gpunn.tables.spelling import Kind, Place, Spelling, fold
from gpunn.tables.text import TextColumn, guess_kind

_GUESS_ROWS = 5000  # About this many cells decide what a column holds.
_FIRST_ROWS = 20  # are searched for a known level before the whole column is
_SECONDS_PER_YEAR = 365.2425 * 86_400


@dataclass(frozen=True)
class Column:
    """What training learned about a column. All but `kind` and `spelling` concern categories."""

    kind: Kind
    levels: list[str] = field(default_factory=list)  # their names, or the hashes of those
    spelling: Spelling = field(default_factory=Spelling)
    is_declared: bool = False  # whether it had pandas' category dtype in training
    loose_hashes: list[str] | None = None  # hashes of `loosely(name)`; None if names are stored
    one_hot: int | None = None  # how many levels, from the first, have an input each; None for all
    first_two_share: bool | None = None  # `is_pair`, if the number of levels does not decide it
    spellings: dict[str, int] = field(default_factory=dict)  # codes of the levels' other spellings

    @classmethod
    def fit(cls, series: Any, place: Place) -> "Column":
        """Learn from a pandas Series of training rows."""
        kind = _kind(series)
        if kind == "category":
            column = cls(kind, is_declared=series.dtype.name == "category")
            return column.with_levels(count_names(series))
        series = _with_inferred_dtype(series)
        if _is_text(series):
            spelling = TextColumn.of(kind, series).spelling()
        else:
            spelling = Spelling(zoned=_is_zoned(series) if series.dtype.kind == "M" else None)
        if kind == "date" and spelling.first_year is None:
            # Two-digit years that come later will stand for the century around these dates.
            seconds = cls(kind, spelling=spelling).numbers(series, place)
            middle = 1970 + (np.nanmin(seconds) + np.nanmax(seconds)) / 2 / _SECONDS_PER_YEAR
            spelling = replace(spelling, first_year=int(middle) - 50)
        return cls(kind, spelling=spelling)

    def with_levels(self, written: Counter[str], *, keeps_rare: bool = False) -> "Column":
        """Choose the levels afresh. `written` counts each name as it was written."""
        counts = self._tidied(written)
        repeated = levels.commonest(counts, LEAST_COUNT)
        are_mostly_rare = 2 * sum(counts[name] for name in repeated) < counts.total()
        column = replace(self, loose_hashes=None, one_hot=None, spellings={})
        # Hashed levels are sorted by hash, since the order of the names would reveal something.
        if not levels.are_few(counts):
            common = sorted(repeated[: levels.FEW_LEVELS], key=_loose_hash)
            others = sorted(repeated[levels.FEW_LEVELS :], key=_loose_hash)
            column = replace(column, levels=common + others, one_hot=len(common)).hashed()
        elif are_mostly_rare and not keeps_rare:
            # A tiny table needs its rare levels, but their names stay hidden.
            column = replace(column, levels=sorted(counts, key=_loose_hash)).hashed()
        else:
            names = sorted(counts if keeps_rare else repeated, key=lambda name: (fold(name), name))
            column = replace(column, levels=names)
        return column.with_spellings(written)

    def with_new_levels(self, written: Counter[str]) -> "Column":
        """Add levels for the names that are new. The old levels keep their codes and inputs."""
        repeated = levels.commonest(self._tidied(written), LEAST_COUNT)
        names = [name for name in repeated if self.code(name, self.is_declared) < 0]
        names = names[: levels.MAX_LEVELS - len(self.levels)]
        if not names:
            return self.with_spellings(written)
        count = len(self.levels) + len(names)
        column = self
        if column.loose_hashes is None and count > levels.FEW_LEVELS:
            column = column.hashed()
        if column.loose_hashes is not None:
            column = replace(column, loose_hashes=[*column.loose_hashes, *map(_loose_hash, names)])
        old_one_hot = self.one_hot or len(self.levels)
        return replace(
            column,
            levels=[*column.levels, *map(column._key, names)],
            one_hot=max(old_one_hot, min(count, levels.FEW_LEVELS)),
            first_two_share=self.is_pair,
        ).with_spellings(written)

    def with_spellings(self, names: Iterable[str]) -> "Column":
        """Remember which level each of these names is, for an ONNX graph to look up."""
        others = (name for name in names if self._key(name) not in self.exact_codes)
        codes = {self._key(name): self.code(name, is_exact=False) for name in others}
        known = {key: code for key, code in sorted(codes.items()) if code >= 0}
        return replace(self, spellings=self.spellings | known)

    def _tidied(self, written: Counter[str]) -> Counter[str]:
        return written if self.is_declared else levels.tidied(written)

    def _key(self, name: str) -> str:
        """Return a name in the form that levels are stored in."""
        return name if self.loose_hashes is None else levels.digest(name)

    def hashed(self) -> "Column":
        """Return the same column, with a hash in place of each level's name."""
        loose = list(map(_loose_hash, self.levels))
        names = list(map(levels.digest, self.levels))
        spellings = {levels.digest(name): code for name, code in self.spellings.items()}
        return replace(self, levels=names, loose_hashes=loose, spellings=spellings)

    @property
    def is_pair(self) -> bool:
        """Whether the first two levels share one input, as -1 and +1."""
        return len(self.levels) == 2 if self.first_two_share is None else self.first_two_share

    @property
    def width(self) -> int:
        """How many inputs a category becomes."""
        one_hot = self.one_hot or len(self.levels)
        return one_hot - 1 if self.is_pair else one_hot

    @property
    def is_unused(self) -> bool:
        return self.kind == "category" and not self.levels

    def takes_as_given(self, dtype: Any) -> bool:
        """Return whether `numbers` would only cast cells of this dtype."""
        is_plain = isinstance(dtype, np.dtype) and dtype.kind in "biuf"
        return is_plain and self.kind == "number" and not self.spelling.missing

    def numbers(self, series: Any, place: Place) -> Host:
        """Convert a number or date column to float64, with dates in seconds and NaN if missing."""
        series = _with_inferred_dtype(series)
        if _is_text(series):
            return self._read_text(_hashable(series), place)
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

    def _read_text(self, series: Any, place: Place) -> Host:
        # A float among text is already a number, whatever decimal mark the text has.
        is_float = np.zeros(len(series), bool)
        if self.kind == "number" and series.dtype == object:
            is_float[:] = [isinstance(cell, float) for cell in series]
        cells = series.mask(is_float) if is_float.any() else series
        text = TextColumn.of(self.kind, cells, self.spelling.missing)
        known = self.spelling.otherwise(Spelling("."))
        values = text.values(text.spelling(known), place)
        if is_float.any():
            values[is_float] = without_marks(series[is_float].to_numpy(float), self.spelling)
        return values

    def converted(self, series: Any, place: Place) -> Any:
        """Convert a number column to floats, or a date column to datetimes."""
        values = self.numbers(series, place)
        return as_datetimes(values, self.spelling) if self.kind == "date" else values

    def codes(self, series: Any) -> Host:
        """Return each cell's index among the levels, or -1 if it is missing or unseen."""
        codes, values = _hashable(series).factorize()
        has_lost_digits = values.dtype.kind == "f" and (abs(values) > numerals.LARGEST_EXACT).any()
        if self.levels and has_lost_digits:
            raise InputError(
                f"Column {series.name!r} holds long ids as floats, which have lost their last "
                "digits. Pass them as integers or text; one row, as a frame or a dict."
            )
        is_exact = self.is_exact_for(series.dtype)
        known = [self.code(name, is_exact) for name in levels.names_of(values)]
        result: Host = np.array([*known, -1])[codes]  # A missing cell's -1 picks the last.
        return result

    def knows_any(self, series: Any) -> bool:
        """Return whether some cell is a level. The first nearly always is, so search from there."""
        first = series.array[0]
        if isinstance(first, str) and self.code(first, self.is_exact_for(series.dtype)) >= 0:
            return True
        return any((self.codes(part) >= 0).any() for part in (series.iloc[:_FIRST_ROWS], series))

    def is_exact_for(self, dtype: Any) -> bool:
        """Return whether cells of this dtype, which may be None, must match levels exactly."""
        return self.is_declared and dtype is not None and dtype.name == "category"

    def code(self, name: str, is_exact: bool) -> int:
        """Return a name's index among the levels, or -1.

        Unless `is_exact`, case and spacing may differ. A date matches however it is written.
        """
        for written in (name,) if is_exact else (name, name.strip()):
            if (code := self.exact_codes.get(self._key(written), -1)) >= 0:
                return code
        if is_exact and not dates.standard_date(fold(name)):
            return -1
        return self.loose_codes.get(self._key(levels.loosely(name)), -1)

    @cached_property
    def exact_codes(self) -> dict[str, int]:
        return {level: code for code, level in enumerate(self.levels)}

    @cached_property
    def loose_codes(self) -> dict[str, int]:
        """The codes by loose form, without any form that two levels share."""
        keys = self.loose_hashes or list(map(levels.loosely, self.levels))
        counts = Counter(keys)
        return {key: code for code, key in enumerate(keys) if counts[key] == 1}


def count_names(series: Any) -> Counter[str]:
    return levels.count_names(_hashable(series))


def as_datetimes(seconds: Host, spelling: Spelling) -> Any:
    import pandas as pd

    moments = np.round(seconds * 1e6).astype("datetime64[us]")
    return pd.to_datetime(moments, utc=bool(spelling.zoned))


def numeric_marks(spelling: Spelling) -> list[float]:
    """Return the numbers, such as -999, that the user named as marks for missing."""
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
        return "category"  # It gets no levels, so whatever it holds later is ignored.
    if series.dtype.kind in "bfmM":
        return "date" if series.dtype.kind == "M" else "number"
    if series.dtype.kind in "iu":  # Only integers this large can be long ids.
        present = present[abs(present) > numerals.LARGEST_EXACT]
    cells = _hashable(present).tolist()
    if all(isinstance(cell, Integral) for cell in cells):
        return "category" if numerals.are_long_ids(list(set(cells))) else "number"
    if all(isinstance(cell, datetime.date | np.datetime64) for cell in cells):
        return "date"
    if all(isinstance(cell, Number | np.bool_ | datetime.timedelta) for cell in cells):
        return "number"
    kind = guess_kind(list(map(str, cells)))
    if kind != "category" and not TextColumn.of(kind, present).cells:  # All are NA or its like.
        return "category"
    return kind


def _with_inferred_dtype(series: Any) -> Any:
    """Convert objects to the dtype that they all have, if there is one."""
    return series.astype(object).infer_objects() if series.dtype.kind == "O" else series


def _is_text(series: Any) -> bool:
    return series.dtype.kind not in "biufmM"


def _is_zoned(series: Any) -> bool:
    return getattr(series.dt, "tz", None) is not None


def _hashable(series: Any) -> Any:
    """Return `series`, after refusing any cell that is a list or the like."""
    if series.dtype != object:
        return series
    for cell in series:
        if isinstance(cell, str):
            continue
        if isinstance(cell, tuple) or not isinstance(cell, Hashable):
            raise InputError(
                f"Column {series.name!r} holds a {type(cell).__name__} in a cell. Spread it over "
                "several columns, or drop it."
            )
    return series
