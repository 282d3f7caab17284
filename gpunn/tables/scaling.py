"""Scaling of numeric inputs, in float64, on the device where they lie."""

import itertools
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpunn.backend.device import Host, device_of
from gpunn.interface import Array
from gpunn.tables.sentinels import find_sentinels

_SQUASH = 3.0  # scaled values approach this bound smoothly
_FAR = 1e12  # squashes to the bound, and its square is finite
_RAMP_HEIGHT = 0.4  # low, so that a smooth column leads unless its ramps earn their place
_FEWEST_BINS, _MOST_BINS = 4, 32
_BIN_ROWS = 24
_MOST_RAMPS = 192
_LONG_TAIL = 8.0  # in scaled units, for the farthest of all but a few rows
_TAIL_HEIGHT = 6.0  # of the farthest row in training; a row twice as far gains no more
_MOST_TAILS = 32


def _no_columns() -> Host:
    return np.zeros(0, np.int64)


class _Distribution(NamedTuple):
    """A column's sorted distinct values, and how often each occurs."""

    values: Host
    counts: Host

    def quantiles(self, shares: Host | list[float]) -> Host:
        ends = np.cumsum(self.counts)
        places = np.multiply(shares, ends[-1] - 1)
        below, above = (
            self.values[ends.searchsorted(p(places), "right")] for p in (np.floor, np.ceil)
        )
        return np.asarray(below + (above - below) * (places % 1))

    def median_and_spread(self) -> tuple[float, float]:
        """The spread is the interquartile range."""
        low, median, high = self.quantiles([0.25, 0.5, 0.75])
        if low < high or len(self.values) == 1:
            return median, high - low
        # Most cells are equal. Unlike the range, this measure ignores one wild cell.
        others = self.values != median
        distances = np.repeat(abs(self.values[others] - median), self.counts[others])
        return median, np.median(distances)

    def mean_and_deviation(self) -> tuple[float, float]:
        unit = max(abs(self.values).max(), 1e-300)  # in these units, no square overflows
        values, shares = self.values / unit, self.counts / self.counts.sum()
        mean = values @ shares
        return mean * unit, np.sqrt((values - mean) ** 2 @ shares) * unit

    def bin_edges(self, bins: int) -> Host:
        """Quantiles, but no one value, such as a 0 in most rows, takes up more than a bin."""
        counts = self.counts
        while (most := -(-counts.sum() // bins)) < counts.max():
            counts = np.minimum(counts, most)
        ends = np.cumsum(counts)
        ranks = np.linspace(0, ends[-1] - 1, bins + 1).round()
        return np.asarray(self.values[ends.searchsorted(ranks, "right")])


@dataclass(frozen=True)
class Scaling:
    """Scaled columns; then indicators of missing cells and of sentinels; then ramps, and tails.

    A ramp rises across one quantile bin of a column and is flat outside it (Gorishniy et al.,
    2022). Ramps let a network learn the sharp thresholds that trees find easily. A tail is a
    column once more, unsquashed, so that its far values keep their proportions.
    """

    centre: Host
    factor: Host  # 0 for a constant column
    flagged: Host = field(default_factory=_no_columns)  # the columns that had missing cells
    ramped: Host = field(default_factory=_no_columns)  # the column of each ramp
    bins: Host = field(default_factory=lambda: np.zeros((2, 0)))  # ramps' ends, once squashed
    marked: Host = field(default_factory=_no_columns)  # the column of each sentinel
    sentinels: Host = field(default_factory=lambda: np.zeros(0))
    tailed: Host = field(default_factory=_no_columns)  # the column of each tail
    reaches: Host = field(default_factory=lambda: np.zeros(0))  # of the tails, in scaled units
    squashes: bool = True

    @classmethod
    def fit(cls, numbers: Host, *, squashes: bool) -> "Scaling":
        """By the median and the interquartile range; or unsquashed, by the mean and deviation."""
        columns, flagged, marked, sentinels = [], [], [], []
        for index, cells in enumerate(numbers.T):
            values, counts = np.unique(cells[~np.isnan(cells)], return_counts=True)
            # A flag that was always up in training would only mislead once it dropped.
            if 0 < counts.sum() < len(cells):
                flagged.append(index)
            is_sentinel = find_sentinels(values, counts)
            marked += [index] * int(is_sentinel.sum())
            sentinels += values[is_sentinel].tolist()
            own = (values[~is_sentinel], counts[~is_sentinel]) if len(values) else ([0.0], [1])
            columns.append(_Distribution(*map(np.asarray, own)))
        measure = _Distribution.median_and_spread if squashes else _Distribution.mean_and_deviation
        centre, spread = np.array(list(map(measure, columns)), float).reshape(-1, 2).T
        factor = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 1e-300)
        scaled = [
            _Distribution(_scaled(column.values, centre[index], factor[index]), column.counts)
            for index, column in enumerate(columns if squashes else ())
        ]
        return cls(
            centre,
            factor,
            np.array(flagged, np.int64),
            *_ramps(scaled, len(numbers)),
            np.array(marked, np.int64),
            np.array(sentinels, float),
            *_tails(scaled),
            squashes,
        )

    @property
    def width(self) -> int:
        return sum(map(len, (self.centre, self.flagged, self.marked, self.ramped, self.tailed)))

    @property
    def keeps_zeros(self) -> bool:
        return self.width == len(self.centre) + len(self.flagged) and not self.centre.any()

    @cached_property
    def _ramp_lines(self) -> tuple[Host, Host]:
        return self.bins.mean(axis=0), _RAMP_HEIGHT / np.diff(self.bins, axis=0)

    @cached_property
    def _sentinel_ranges(self) -> list[tuple[int, float, float]]:
        """A value near a sentinel counts as it, rather than as a wild one of the others."""
        ranges = []
        for column, sentinel in zip(self.marked.tolist(), self.sentinels.tolist()):
            distances = abs(self.sentinels[self.marked == column] - sentinel)
            to_centre = abs(sentinel - self.centre[column]) / 2
            ranges.append(
                (column, sentinel, float(min([to_centre, *distances[distances > 0]])) / 2)
            )
        return ranges

    def apply_to_cells(self, cells: Host, columns: Host) -> Host:
        """If it keeps zeros, the other cells can be scaled one by one."""
        z = _scaled(cells, 0.0, self.factor[columns])
        return np.asarray(_squashed(z) if self.squashes else z)

    def apply(self, numbers: Array, dtype: str) -> Array:
        device = device_of(numbers)
        xp = device.xp

        def columns(array: Array, which: Host) -> Array:
            return array.take(device.put(which), axis=1)

        z, more = _scaled(numbers, device.put(self.centre), device.put(self.factor)), []
        if len(self.flagged):
            more.append(xp.isnan(columns(numbers, self.flagged)))
        for column, sentinel, radius in self._sentinel_ranges:
            more.append(xp.abs(numbers[:, column : column + 1] - sentinel) < radius)
            z[:, column] = xp.where(more[-1][:, 0], 0.0, z[:, column])
        scaled = (_squashed(z) if self.squashes else z).astype(dtype)
        if len(self.ramped):
            middle, slope = (device.put(array.astype(dtype)) for array in self._ramp_lines)
            more.append(_clipped((columns(scaled, self.ramped) - middle) * slope, _RAMP_HEIGHT / 2))
        if len(self.tailed):
            more.append(
                _clipped(columns(z, self.tailed) / device.put(self.reaches), 2) * _TAIL_HEIGHT
            )
        return xp.concat([scaled, *(part.astype(dtype, copy=False) for part in more)], axis=1)


@np.errstate(over="ignore", invalid="ignore")
def _scaled(numbers: Array, centre: Array, factor: Array) -> Array:
    xp, z = device_of(numbers).xp, (numbers - centre) * factor
    return _clipped(xp.where(xp.isnan(z), 0.0, z), _FAR)


def _squashed(z: Array) -> Array:
    return z / device_of(z).xp.sqrt(1 + z * z / _SQUASH**2)


def _clipped(values: Array, bound: float) -> Array:
    xp = device_of(values).xp
    return xp.minimum(xp.maximum(values, -bound), bound)


def _ramps(scaled: list[_Distribution], rows: int) -> tuple[Host, Host]:
    columns = [index for index, column in enumerate(scaled) if len(column.values) > 2]
    count = min(_MOST_BINS, _MOST_RAMPS // max(1, len(columns)), rows // _BIN_ROWS)
    ramps = []
    for column in columns if count >= _FEWEST_BINS else ():
        # Narrower bins are only rounding.
        edges = np.unique(_squashed(scaled[column].bin_edges(count)).round(6))
        ramps += [(column, *ends) for ends in itertools.pairwise(edges) if len(edges) > 2]
    table = np.array(ramps, np.float64).reshape(-1, 3).T
    return table[0].astype(np.int64), table[1:]


def _tails(scaled: list[_Distribution]) -> tuple[Host, Host]:
    lengths = np.array([abs(column.quantiles([0.005, 0.995])).max() for column in scaled])
    longest = np.sort(np.argsort(-lengths, kind="stable")[:_MOST_TAILS])
    tailed = longest[lengths[longest] > _LONG_TAIL]
    return tailed, np.array([abs(scaled[column].values).max() for column in tailed], float)
