"""Numbers with a unit, as in 39.1 mm, or abbreviated, as in 95.2K."""

import re
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from gpunn.tables.spelling import Spelling, UnreadableError, fold

_MULTIPLIERS = {
    **dict.fromkeys(("k", "thousand"), 1e3),
    **dict.fromkeys(("m", "mn", "million"), 1e6),
    **dict.fromkeys(("b", "bn", "billion"), 1e9),
    **dict.fromkeys(("t", "tn", "trillion"), 1e12),
}
# These tell a column of mixed units from one of codes, such as the seats 12A and 14C.
_COMMON_UNITS = {
    *("mg", "g", "kg", "t", "oz", "lb", "mm", "cm", "m", "km", "in", "ft", "mi", "mile", "ml", "l"),
    *("ms", "s", "sec", "min", "h", "hr", "hour", "day", "week", "month", "year", "yr", "w", "kw"),
    *("b", "kb", "mb", "gb", "tb", "hz", "khz", "mhz", "ghz", "°c", "°f", "usd", "eur", "gbp"),
}
_CURRENCY = r"usd|eur|gbp|jpy|cny|inr|chf|cad|aud|rs?\.?(?= )|rs\.?|kr\.?|[a-z]{1,2}\$|[₠-₿]"
_SUFFIXED = re.compile(
    r"(?P<number>.{0,40}?\d\.?) ?(?P<unit>(?:[^\W\d_]|[°‰/\"'])[-\w°/^·. ]{0,15})"
)
# What is dropped first, as in ~45, 95K+ and 45 (kg).
_TRIMMINGS = re.compile(r"^[~≈] ?|(?<=\d[a-z])\+$|[(\[](?=[^\W\d_]|°)|(?<=[^\W\d_])[)\]]$")
_PREFIXED = re.compile(rf"(?P<unit>{_CURRENCY}) ?(?P<number>-?\d.*)")
_NO_LETTERS = re.compile(r"[-+.,\d ]*")
# This leaves out a small m, which is more likely metres, and a K after a space, which is kelvins.
_PLAINLY_ABBREVIATED = re.compile(r"\d[kKM]\b|[$€£¥]|illion|thousand|[mb]n\b")


class Measure(NamedTuple):
    number: str
    multiplier: str  # such as the k of "1.2k views", or of "1.2k"
    unit: str


def split(text: str) -> Measure:
    """Split a folded text. One with no unit or multiplier is returned whole, as the number."""
    text = _TRIMMINGS.sub("", text)
    currency = ""
    if prefixed := _PREFIXED.fullmatch(text):
        text = prefixed["number"]
        currency = prefixed["unit"]
    suffixed = _SUFFIXED.fullmatch(text)
    if not suffixed or re.fullmatch(r"e\d+", suffixed["unit"]):  # The e5 of 1e5 is no unit.
        return Measure(text, "", currency)
    multiplier, _, unit = suffixed["unit"].partition(" ")
    if multiplier not in _MULTIPLIERS:
        multiplier, unit = "", suffixed["unit"]
    return Measure(suffixed["number"], multiplier, _singular(unit) or currency)


def are_of_one_kind(measures: Collection[Measure]) -> bool:
    """Return whether these have one unit, or several that are plainly units.

    A single letter that only some have may be part of a code, as in the bus lines 3 and 3A.
    """
    units = {measure.unit for measure in measures}
    named = list(units - {""})
    if len(units) == 1 or (len(named) == 1 and len(named[0]) > 1):
        return True
    suffixes = {measure.unit or measure.multiplier for measure in measures} - {""}
    return suffixes <= _COMMON_UNITS and any(len(suffix) > 1 for suffix in suffixes)


def unit_evidence(cells: Collection[str]) -> Spelling:
    """Return the unit that at least half of the cells have, and whether they are abbreviated."""
    with_letters = [cell for cell in cells if not _NO_LETTERS.fullmatch(cell)]
    measures = [split(fold(cell)) for cell in with_letters]
    with_multipliers = [cell for cell, measure in zip(with_letters, measures) if measure.multiplier]
    multipliers = {measure.multiplier for measure in measures} - {""}
    abbreviates = len(multipliers) > 1 or any(map(_PLAINLY_ABBREVIATED.search, with_multipliers))
    counts = Counter(_unit(measure, abbreviates) for measure in measures)
    commonest = max(counts, key=lambda unit: (counts[unit], unit), default="")
    has_unit = bool(commonest) and 2 * counts[commonest] >= len(cells)
    return Spelling(unit=commonest if has_unit else None, abbreviates=abbreviates or None)


def factor_of(measure: Measure, spelling: Spelling) -> float:
    """Return what to multiply the number by. Refuse a unit that is not the column's."""
    unit = _unit(measure, bool(spelling.abbreviates))
    if unit not in ("", spelling.unit):
        usual = f"are in {spelling.unit!r}" if spelling.unit else "have none"
        raise UnreadableError(
            f"is not a number like the rest of its column: it has the unit {unit!r}, and they "
            f"{usual}. Write them all alike; or, if the column holds categories, say so "
            "(--category, or pandas' category dtype)"
        )
    return _MULTIPLIERS.get(measure.multiplier, 1.0) if spelling.abbreviates else 1.0


def _unit(measure: Measure, abbreviates: bool) -> str:
    """In a column that does not abbreviate, what looks like a multiplier is part of the unit."""
    return measure.unit if abbreviates else f"{measure.multiplier} {measure.unit}".strip()


def _singular(unit: str) -> str:
    unit = unit.removesuffix(".")
    return unit.removesuffix("s") if len(unit) > 2 and unit.isalpha() else unit
