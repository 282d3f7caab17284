"""A column of text: what it holds, how that is spelled, and its values."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np

from gpunn.backend.device import Host
from gpunn.forking import cached_property
from gpunn.tables import dates, numerals, times, units
from gpunn.tables.levels import FEW_LEVELS
from gpunn.tables.spelling import (
    MISSING,
    NO_VALUE,
    NO_VALUE_CELLS,
    Kind,
    Place,
    Spelling,
    UnreadableError,
    fold,
)

_MOST = 0.8  # With this share of numbers or dates in a column, its other cells are strays.
_FEW_VALUES = 10  # Up to this many different values may well be the levels of a category.
_LONGEST_NUMBER = 300  # digits; float64 overflows soon after


def guess_kind(cells: Sequence[str]) -> Kind:
    """Say what a column holds. A few stray words don't make a column of numbers a category."""
    filled = [text for text in map(fold, cells) if text not in NO_VALUE]
    distinct = set(filled)
    if not distinct:
        return "number" if set(map(fold, cells)) <= MISSING else "category"
    days = dates.dates_among(distinct)
    clocks = set(filter(times.is_clock, distinct))
    if clocks <= days and all(1 <= int(text.split(".")[1]) <= 12 for text in clocks):
        clocks = set()  # 18.01.02 is a date, unless something like 18.30.00 stands beside it.
    numbers = clocks | set(filter(numerals.is_number, distinct))
    if numbers == distinct:
        return "category" if _are_codes(numbers) else "number"
    if _dominate(numbers, filled, distinct):
        return "number"
    if _dominate(days, filled, distinct):
        return "date"
    return "number" if _are_measures(filled, distinct) else "category"


def _dominate(values: set[str], filled: list[str], distinct: set[str]) -> bool:
    """Return whether these numbers or dates are what the column holds, despite its other cells."""
    are_many = len(values) > _FEW_VALUES
    may_be_codes = all(map(str.isdecimal, values))
    if _fill_most(values, filled):
        return are_many or not may_be_codes
    # One stray, such as "<0.1", may be common.
    return len(values) >= _MOST * len(distinct) and are_many and not may_be_codes


def _fill_most(values: set[str], filled: list[str]) -> bool:
    return sum(text in values for text in filled) >= _MOST * len(filled)


def _are_measures(filled: list[str], distinct: set[str]) -> bool:
    """Return whether the cells are numbers with units.

    A few values that repeat, such as 36 months and 60 months, do better as levels.
    """
    splits = {text: units.split(text) for text in distinct}
    measures = {text: split for text, split in splits.items() if numerals.is_number(split.number)}
    suffixes = {(measure.multiplier, measure.unit) for measure in measures.values()}
    has_one_unit = len(measures) == len(distinct) and len(suffixes) == 1
    may_repeat = len(distinct) < max(3, len(filled))
    if may_repeat and len(distinct) <= (_FEW_VALUES if has_one_unit else FEW_LEVELS):
        return False
    return _fill_most(set(measures), filled) and units.are_of_one_kind(measures.values())


def _are_codes(numbers: set[str]) -> bool:
    if any(re.fullmatch(r"0\d{2,}", text) for text in numbers):  # A postcode may start with 0.
        return True
    if not all(map(str.isdecimal, numbers)):
        return False
    if any(len(text) > _LONGEST_NUMBER for text in numbers):
        return True
    return numerals.are_long_ids(list(set(map(int, numbers))))


@dataclass(frozen=True)
class TextColumn:
    """Numbers or dates as text. Each distinct cell is kept, and read, once."""

    kind: Kind
    cells: list[str]
    codes: Host  # each row's index in `cells`, or -1 if it is missing

    @classmethod
    def of(cls, kind: Kind, series: Any, missing: Sequence[str] = ()) -> "TextColumn":
        codes, distinct = series.factorize()
        cells = list(map(str, distinct.to_numpy(object)))
        gaps = NO_VALUE_CELLS
        if missing:
            gaps = gaps | set(filter(Spelling(missing=tuple(missing)).marks_missing, cells))
        is_filled = [cell not in gaps for cell in cells]
        flags = np.array(is_filled, bool)
        new_codes = np.where(flags, np.cumsum(flags) - 1, -1)
        new_codes = np.append(new_codes, -1)  # pandas' own code for a gap is -1, the last of these.
        return cls(kind, list(compress(cells, is_filled)), new_codes[codes])

    @cached_property
    def evidence(self) -> Spelling:
        """What the cells prove about their spelling."""
        if self.kind == "date":
            return dates.date_evidence(self.cells)
        return numerals.number_evidence(self.cells)

    @property
    def is_ambiguous(self) -> bool:
        """Whether the cells leave the order of dates, or the decimal mark, open."""
        return (self.evidence.day_first if self.kind == "date" else self.evidence.decimal) is None

    def spelling(self, known: Spelling | None = None, *, is_file: bool = False) -> Spelling:
        """Return the spelling to read the cells in. `known` is the one from training."""
        spelling = self._reconciled(known, is_file) if known else self.evidence
        if self.kind == "number" and spelling.minutes_first is None:
            clocks = [fold(cell) for cell in self.cells if ":" in cell]
            return replace(spelling, minutes_first=times.minutes_first_by_custom(clocks))
        return spelling

    def _reconciled(self, known: Spelling, is_file: bool) -> Spelling:
        """Use the cells' evidence only where it changes no value that `known` would give.

        A cell then reads the same whichever others are beside it. The exception is a file, if half
        of its cells prove that it is written in another way.
        """
        # A unit and a zone must agree with training's, and a few years prove no century.
        evidence = replace(self.evidence, unit=None, abbreviates=None)
        evidence = Spelling(first_year=known.first_year, zoned=known.zoned).otherwise(evidence)
        if known.day_first is not None:
            evidence = replace(evidence, year_first=None)
        if self._would_change_cells(known) and not (is_file and self.mostly_refute(known)):
            return known.otherwise(evidence)
        return evidence.otherwise(known)

    def contradictions(self, known: Spelling) -> Spelling:
        """Return the parts of the cells' evidence that are against `known`."""
        found = {}
        for name in "decimal", "day_first", "minutes_first":
            proven = getattr(self.evidence, name)
            if getattr(known, name) not in (None, proven):
                found[name] = proven
        return Spelling(**found)

    def mostly_refute(self, known: Spelling) -> bool:
        """Return whether half of the cells can be read only in a spelling other than `known`."""
        as_known, as_proven = self._both_readings(known)
        refuting = np.count_nonzero(np.isnan(as_known) & ~np.isnan(as_proven))
        return bool(2 * refuting >= len(self.cells))

    def _would_change_cells(self, known: Spelling) -> bool:
        if self.contradictions(known) == Spelling():
            return False
        as_known, as_proven = self._both_readings(known)
        return bool((abs(as_known - as_proven) > 0).any())  # Unlike !=, this passes over NaN.

    def _both_readings(self, known: Spelling) -> tuple[Host, Host]:
        """Read the cells in the known spelling, and in the one that they prove."""
        proven = self.contradictions(known).otherwise(known)
        return self._values_or_nan(known), self._values_or_nan(proven)

    def _values_or_nan(self, spelling: Spelling) -> Host:
        read = dates.read_date if self.kind == "date" else numerals.read_number
        spelling = spelling.otherwise(self.evidence)
        values = np.full(len(self.cells), np.nan)
        for index, cell in enumerate(self.cells):
            with contextlib.suppress(UnreadableError):
                values[index] = read(fold(cell), spelling)
        return values

    def values(self, spelling: Spelling, place: Place) -> Host:
        """Return float64 for each row, with dates in seconds and NaN for what is missing."""

        def place_of_first_row(cell_index: int) -> str:
            return place(int(np.argmax(self.codes == cell_index)))

        read = dates.read_dates if self.kind == "date" else numerals.read_numbers
        by_cell = read(self.cells, spelling, place_of_first_row)
        by_row: Host = np.append(by_cell, np.nan)[self.codes]
        return by_row
