"""Times of day and durations, as seconds. Each function takes folded text."""

import re
import statistics
from collections.abc import Iterable

from gpunn.tables.spelling import UnreadableError

_CLOCK = re.compile(
    r"(?:(?P<days>-?\d+) days?,? \+?|(?P<minus>-))?"  # as pandas and Python write durations
    r"(?P<first>\d{1,4})(?P<mark>[:.])(?P<second>[0-5]\d)(?:(?P=mark)(?P<third>[0-5]\d))?"
    r"(?P<fraction>[.,]\d+)?(?: ?(?P<half>[ap])\.?m\.?)?"
)
_FEW_HOURS = 4  # a column that stays under this holds durations, not times of day
_DAYS = re.compile(r"(-?\d+) days?")


def _match(text: str) -> re.Match[str] | None:
    match = _CLOCK.fullmatch(text)
    if match and match["mark"] == ".":  # 18.30 is a number, and 1.20.30 a version
        is_time = match["half"] or (match["third"] and len(match["first"]) == 2)
        return match if is_time and int(match["first"]) < 24 else None
    return None if match and match["half"] and int(match["first"]) > 12 else match


def is_clock(text: str) -> bool:
    return bool(_match(text) or _DAYS.fullmatch(text))


def minutes_first_evidence(texts: Iterable[str]) -> bool | None:
    """Whether 25:30 is minutes and seconds, if cells such as 1:02:10 beside it settle that."""
    matches = [match for text in texts if (match := _match(text)) and not match["half"]]
    short = [int(match["first"]) for match in matches if not match["third"]]
    hours = [int(match["first"]) for match in matches if match["third"]]
    if not (short and hours):
        return None
    if max(hours) < 24 < max(short) or max(hours) < min(_FEW_HOURS, statistics.median(short)):
        return True
    return False if min(hours) <= max(short) and max(hours) >= _FEW_HOURS else None


def minutes_first_by_custom(texts: Iterable[str]) -> bool | None:
    """For a column whose cells all have two fields, or all three; None for any other."""
    matches = [match for text in texts if (match := _match(text)) and not match["half"]]
    if len({bool(match["third"]) for match in matches}) != 1:
        return None
    longest = max(int(match["first"]) for match in matches)
    return longest < _FEW_HOURS if matches[0]["third"] else 24 < longest < 60


def seconds(text: str, minutes_first: bool | None) -> float:
    match = _match(text)
    if match is None:
        return 86_400 * int(text.split()[0])
    first, second = int(match["first"]), int(match["second"])
    if match["half"]:
        first = first % 12 + 12 * (match["half"] == "p")
    if match["third"] or match["half"] or match["days"]:
        minutes_first = False
    elif match["fraction"]:
        minutes_first = True
    elif minutes_first is None:
        raise UnreadableError("could start with hours or with minutes. Write it as 0:25:30")
    total = (60 * first + second) * (1 if minutes_first else 60) + int(match["third"] or 0)
    fraction = float((match["fraction"] or "0").replace(",", "."))
    return 86_400 * int(match["days"] or 0) + (-1 if match["minus"] else 1) * (total + fraction)
