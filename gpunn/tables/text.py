"""A column of text: what it holds, how that is spelled, and its values."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from gpunn.backend.device import Host
from gpunn.tables import dates, numerals, times
from gpunn.tables.spelling import MISSING, NO_VALUE, NO_VALUE_CELLS, Kind, Place, Spelling, fold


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
    return "category"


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
        return cls(kind, list(itertools.compress(cells, is_filled.tolist())), codes)

    @cached_property
    def evidence(self) -> Spelling:
        """What the cells prove about their own spelling."""
        find = dates.date_evidence if self.kind == "date" else numerals.number_evidence
        return find(self.cells)

    def spelling(self, known: Spelling) -> Spelling:
        """The cells' own clear evidence, and `known` for what they leave open."""
        # A zone must agree with training's, and a few two-digit years prove no century.
        binding = Spelling(first_year=known.first_year, zoned=known.zoned)
        spelling = binding.otherwise(self.evidence).otherwise(known)
        if self.kind == "number" and spelling.minutes_first is None:
            timed = [fold(cell) for cell in self.cells if ":" in cell]
            return replace(spelling, minutes_first=times.minutes_first_by_custom(timed))
        return spelling

    def values(self, spelling: Spelling, place: Place) -> Host:
        """float64 for each row, dates in seconds, with NaN for what is missing."""
        read = dates.read_dates if self.kind == "date" else numerals.read_numbers
        values = read(self.cells, spelling, lambda i: place(int(np.argmax(self.codes == i))))
        by_row: Host = np.append(values, np.nan)[self.codes]
        return by_row
