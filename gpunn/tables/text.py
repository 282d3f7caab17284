"""A column of text: what it holds, how that is spelled, and its values."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress, product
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


def guess_kind(cells: Sequence[str]) -> Kind:
    """What a column holds. A few stray words don't make a column of numbers a category."""
    filled = [text for text in map(fold, cells) if text not in NO_VALUE]
    distinct = set(filled)
    if not distinct:
        return "number" if set(map(fold, cells)) <= MISSING else "category"
    days = dates.dates_among(distinct)
    timed = set(filter(times.is_clock, distinct))
    if timed <= days and all(1 <= int(text.split(".")[1]) <= 12 for text in timed):
        timed = set()  # 18.01.02 is a date, unless something like 18.30.00 stands beside it
    numbers = timed | set(filter(numerals.is_number, distinct))
    if numbers == distinct:
        return "category" if _are_codes(numbers) else "number"
    for kind, fitting in ("number", numbers), ("date", days):
        is_many, is_measured = len(fitting) > 10, not all(map(str.isdecimal, fitting))
        fills_most = sum(text in fitting for text in filled) >= 0.8 * len(filled)
        is_most = len(fitting) >= 0.8 * len(distinct)  # as beside a common "<0.1"
        if (fills_most and (is_many or is_measured)) or (is_most and is_many and is_measured):
            return "number" if kind == "number" else "date"
    return "number" if _are_measures(filled) else "category"


def _are_measures(filled: list[str]) -> bool:
    """Numbers with units. A few that repeat, such as 36 months and 60 months, do well as levels."""
    distinct = set(filled)
    measures = {text: units.split(text) for text in distinct}
    measures = {text: own for text, own in measures.items() if numerals.is_number(own.number)}
    has_one_unit = len(measures) == len(distinct) and len({m[1:] for m in measures.values()}) == 1
    repeat = len(distinct) < max(3, len(filled))
    if repeat and len(distinct) <= (10 if has_one_unit else FEW_LEVELS):
        return False
    fills_most = sum(text in measures for text in filled) >= 0.8 * len(filled)
    return fills_most and units.are_of_one_kind(measures.values())


def _are_codes(numbers: set[str]) -> bool:
    if any(re.fullmatch(r"0\d{2,}", text) for text in numbers):  # such as a postcode
        return True
    if not all(map(str.isdecimal, numbers)):
        return False
    return any(len(text) > 300 for text in numbers) or numerals.are_long_ids(
        list(set(map(int, numbers)))
    )


@dataclass(frozen=True)
class TextColumn:
    """Numbers or dates as text. Each distinct cell is kept, and read, once."""

    kind: Kind
    cells: list[str]
    codes: Host  # each row's place in `cells`, or -1 if it is missing

    @classmethod
    def of(cls, kind: Kind, series: Any, missing: Sequence[str] = ()) -> "TextColumn":
        codes, distinct = series.factorize()
        column = cls.of_distinct(kind, list(map(str, distinct.to_numpy(object))), missing)
        return replace(column, codes=np.append(column.codes, -1)[codes])

    @classmethod
    def of_distinct(cls, kind: Kind, cells: list[str], missing: Sequence[str]) -> "TextColumn":
        marks = Spelling(missing=tuple(missing))
        gaps = NO_VALUE_CELLS | set(filter(marks.marks_missing, cells if missing else ()))
        is_filled = np.array([cell not in gaps for cell in cells], bool)
        codes = np.where(is_filled, np.cumsum(is_filled) - 1, -1)
        return cls(kind, list(compress(cells, is_filled.tolist())), codes)

    @cached_property
    def evidence(self) -> Spelling:
        """What the cells prove about their own spelling."""
        find = dates.date_evidence if self.kind == "date" else numerals.number_evidence
        return find(self.cells)

    def spelling(self, known: Spelling | None = None, *, is_file: bool = False) -> Spelling:
        """With `known` from training, a cell reads the same whichever others are beside it.

        The exception is a file half of whose cells prove that it is written in another way.
        """
        spelling = self.evidence
        if known:
            # A zone and a unit must agree with training's, and a few years prove no century.
            spelling = replace(spelling, unit=None, abbreviates=None)
            if known.day_first is not None:
                spelling = replace(spelling, year_first=None)
            spelling = Spelling(first_year=known.first_year, zoned=known.zoned).otherwise(spelling)
            if self._would_change_cells(known) and not (is_file and self.mostly_refute(known)):
                spelling = known.otherwise(spelling)
            spelling = spelling.otherwise(known)
        if self.kind == "number" and spelling.minutes_first is None:
            timed = [fold(cell) for cell in self.cells if ":" in cell]
            return replace(spelling, minutes_first=times.minutes_first_by_custom(timed))
        return spelling

    def contradictions(self, known: Spelling) -> Spelling:
        """Where the cells' own evidence is against `known`."""
        own, other = vars(self.evidence), vars(known)
        names = "decimal", "day_first", "minutes_first"
        return Spelling(**{n: own[n] for n in names if other[n] not in (None, own[n])})

    def mostly_refute(self, known: Spelling) -> bool:
        as_known, as_own = self._both_readings(known)
        return bool(2 * np.count_nonzero(np.isnan(as_known) & ~np.isnan(as_own)) >= len(as_own))

    def _would_change_cells(self, known: Spelling) -> bool:
        if self.contradictions(known) == Spelling():
            return False
        as_known, as_own = self._both_readings(known)
        return bool((abs(as_known - as_own) > 0).any())

    def _both_readings(self, known: Spelling) -> Host:
        """Each cell in the known spelling, and in the cells' own; NaN where it cannot be read."""
        read = dates.read_date if self.kind == "date" else numerals.read_number
        spellings = known, self.contradictions(known).otherwise(known)
        values = np.full((2, len(self.cells)), np.nan)
        for (row, spelling), (place, cell) in product(enumerate(spellings), enumerate(self.cells)):
            with contextlib.suppress(UnreadableError):
                values[row, place] = read(fold(cell), spelling.otherwise(self.evidence))
        return values

    def values(self, spelling: Spelling, place: Place) -> Host:
        """float64 for each row, dates in seconds, with NaN for what is missing."""
        read = dates.read_dates if self.kind == "date" else numerals.read_numbers
        values = read(self.cells, spelling, lambda i: place(int(np.argmax(self.codes == i))))
        by_row: Host = np.append(values, np.nan)[self.codes]
        return by_row
