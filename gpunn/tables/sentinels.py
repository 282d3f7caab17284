"""Numbers, such as -999, that stand in a column for something other than an amount."""

import re

import numpy as np

from gpunn.backend.device import Host

_FAR = 12  # times the span of the column's other values
_LEAST_SHARE, _LEAST_COUNT = 0.005, 3  # anything rarer is only an outlier
_MOST_TOGETHER = 3  # as in -997, -998 and -999
_GAPS_TRIED = 4
_FEW_VALUES, _CODE = 10, re.compile(r"-?9+[6-9]|-?7{2,}|-?8{2,}|-\d{2,}")


def find_sentinels(values: Host, counts: Host) -> Host:
    """Which of a column's sorted distinct values are common, yet far from all the others."""
    is_sentinel = np.zeros(len(values), bool)
    least = max(_LEAST_COUNT, _LEAST_SHARE * counts.sum())
    start, stop = 0, len(values)
    outskirts: list[tuple[slice, float]] = []
    while len(outskirts) < _GAPS_TRIED and stop - start > 2:
        gaps = np.diff(values[start:stop])
        cut = start + int(gaps.argmax()) + 1
        if min(cut - start, stop - cut) > _MOST_TOGETHER:
            break
        # The side with fewer values is the odd one out; or else, the side farther from 0.
        if (cut - start, abs(values[cut])) < (stop - cut, abs(values[cut - 1])):
            outskirts.append((slice(start, cut), gaps.max()))
            start = cut
        else:
            outskirts.append((slice(cut, stop), gaps.max()))
            stop = cut
    # From the inside out, since whatever is no sentinel widens the span of the others.
    for part, gap in reversed(outskirts):
        margin = (stop - start) // 20
        span = values[stop - 1 - margin] - values[start + margin]
        # Among a few values, a far one is often just the highest dose.
        may_be_code = stop - start > _FEW_VALUES or _CODE.fullmatch(f"{values[part][0]:.0f}")
        if may_be_code and gap / _FAR > span and counts[part].sum() >= least:
            is_sentinel[part] = True
        else:
            start, stop = min(start, part.start), max(stop, part.stop)
    is_sentinel[start:stop] = False
    return is_sentinel
