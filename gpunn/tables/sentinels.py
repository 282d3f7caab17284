"""Finding sentinels: numbers such as -999 that stand for "unknown", and not for an amount."""

import re
from typing import NamedTuple

import numpy as np

from gpunn.backend.device import Host

_FAR = 12  # a sentinel lies this many times as far from the other values as they span
_LEAST_SHARE = 0.005  # of the rows; a rarer value is only an outlier
_LEAST_COUNT = 3  # rows, for the same reason
_MOST_TOGETHER = 3  # sentinels beyond one gap, as in -997, -998 and -999
_GAPS_TRIED = 4
_TRIMMED = 20  # the span leaves out one in this many values at each end
# Among this few values a far one is often real, such as the highest dose. It must look like a code.
_FEW_VALUES = 10
_CODE = re.compile(r"-?9+[6-9]|-?7{2,}|-?8{2,}|-\d{2,}")  # such as 99, 997, 888 or -10


class _Cluster(NamedTuple):
    """A few values at one end of a column, which a gap separates from the others."""

    places: slice  # among the sorted distinct values
    gap: float


def find_sentinels(values: Host, counts: Host) -> Host:
    """Return which of a column's sorted distinct values are common, yet far from all the others."""
    least_count = max(_LEAST_COUNT, _LEAST_SHARE * counts.sum())
    is_sentinel = np.zeros(len(values), bool)
    clusters, start, stop = _outlying_clusters(values)

    # values[start:stop] are the ordinary values. Clusters are tested from the innermost outwards,
    # because one that is not a sentinel joins the ordinary values and widens their span.
    for places, gap in reversed(clusters):
        trimmed = (stop - start) // _TRIMMED
        span = values[stop - 1 - trimmed] - values[start + trimmed]
        is_far = gap / _FAR > span
        is_common = counts[places].sum() >= least_count
        may_be_code = stop - start > _FEW_VALUES or _CODE.fullmatch(f"{values[places][0]:.0f}")
        if is_far and is_common and may_be_code:
            is_sentinel[places] = True
        else:
            start = min(start, places.start)
            stop = max(stop, places.stop)
    is_sentinel[start:stop] = False
    return is_sentinel


def _outlying_clusters(values: Host) -> tuple[list[_Cluster], int, int]:
    """Cut small clusters off the ends at the widest gaps, the outermost first.

    Return them, with the start and stop of the values that remain.
    """
    clusters: list[_Cluster] = []
    start, stop = 0, len(values)
    while len(clusters) < _GAPS_TRIED and stop - start > 2:
        gaps = np.diff(values[start:stop])
        cut = start + int(gaps.argmax()) + 1
        count_below, count_above = cut - start, stop - cut
        if min(count_below, count_above) > _MOST_TOGETHER:
            break
        # The side with fewer values is cut off. In a tie, it is the side farther from 0.
        if count_below == count_above:
            cuts_below = abs(values[cut - 1]) > abs(values[cut])
        else:
            cuts_below = count_below < count_above
        if cuts_below:
            clusters.append(_Cluster(slice(start, cut), gaps.max()))
            start = cut
        else:
            clusters.append(_Cluster(slice(cut, stop), gaps.max()))
            stop = cut
    return clusters, start, stop
