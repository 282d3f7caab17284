"""Times of day and durations, as seconds. Each function takes text that has been folded."""

import re
import statistics
from collections.abc import Iterable

from gpunn.tables.spelling import UnreadableError

_CLOCK = re.compile(
    r"(?:(?P<days>-?\d+) days?,? \+?|(?P<minus>-))?"  # as pandas and Python write durations
    r"(?P<first>\d{1,4})(?P<mark>[:.])(?P<second>[0-5]\d)(?:(?P=mark)(?P<third>[0-5]\d))?"
    r"(?P<fraction>[.,]\d+)?(?: ?(?P<meridiem>[ap])\.?m\.?)?"
)
_WHOLE_DAYS = re.compile(r"(-?\d+) days?")
_FEW_HOURS = 4  # A column that stays under this holds durations, not times of day.
_SECONDS_PER_DAY = 86_400


def is_clock(text: str) -> bool:
    return bool(_match_clock(text) or _WHOLE_DAYS.fullmatch(text))


def minutes_first_evidence(texts: Iterable[str]) -> bool | None:
    """Return whether 25:30 is minutes and seconds, if cells such as 1:02:10 beside it show that."""
    unknown, hours = _first_fields(texts)
    if not (unknown and hours):
        return None
    are_too_large_for_hours = max(hours) < 24 < max(unknown)
    hours_are_few = max(hours) < min(_FEW_HOURS, statistics.median(unknown))
    if are_too_large_for_hours or hours_are_few:
        return True
    if min(hours) <= max(unknown) and max(hours) >= _FEW_HOURS:
        return False
    return None


def minutes_first_by_custom(texts: Iterable[str]) -> bool | None:
    """Guess the same for a column whose times all have two fields, or all have three."""
    unknown, hours = _first_fields(texts)
    if unknown and not hours:
        return 24 < max(unknown) < 60
    if hours and not unknown:
        return max(hours) < _FEW_HOURS
    return None


def seconds(text: str, minutes_first: bool | None) -> float:
    """Convert a text that `is_clock` accepts."""
    match = _match_clock(text)
    if match is None:
        return _SECONDS_PER_DAY * int(text.split()[0])
    first, second = int(match["first"]), int(match["second"])
    if match["meridiem"]:
        first = first % 12 + (12 if match["meridiem"] == "p" else 0)
    if match["third"] or match["meridiem"] or match["days"]:
        total = 3600 * first + 60 * second + int(match["third"] or 0)
    elif match["fraction"] or minutes_first:
        total = 60 * first + second
    elif minutes_first is None:
        raise UnreadableError("could start with hours or with minutes. Write it as 0:25:30")
    else:
        total = 3600 * first + 60 * second
    fraction = float((match["fraction"] or "0").replace(",", "."))
    sign = -1 if match["minus"] else 1
    return _SECONDS_PER_DAY * int(match["days"] or 0) + sign * (total + fraction)


def _match_clock(text: str) -> re.Match[str] | None:
    match = _CLOCK.fullmatch(text)
    if match is None:
        return None
    if match["mark"] == ".":  # 18.30 is a number and 1.20.30 a version, but 18.30.00 is a time.
        is_time = match["meridiem"] or (match["third"] and len(match["first"]) == 2)
        return match if is_time and int(match["first"]) < 24 else None
    return None if match["meridiem"] and int(match["first"]) > 12 else match


def _first_fields(texts: Iterable[str]) -> tuple[list[int], list[int]]:
    """Return the first numbers of the times with two fields, and of those with three."""
    matches = [match for text in texts if (match := _match_clock(text)) and not match["meridiem"]]
    of_two = [int(match["first"]) for match in matches if not match["third"]]
    of_three = [int(match["first"]) for match in matches if match["third"]]
    return of_two, of_three
