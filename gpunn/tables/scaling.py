"""Scaling of numeric inputs, in float64, on the device where they lie."""

import itertools
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from gpunn.backend.device import CPU, Host, device_of
from gpunn.forking import cached_property
from gpunn.interface import Array, Namespace
from gpunn.tables.anonymity import LEAST_COUNT, blurred, rounded_up
from gpunn.tables.sentinels import find_sentinels

_SQUASH = 3.0  # scaled values approach this bound smoothly
_FAR = 1e12  # squashes to the bound, and its square is finite
_RAMP_HEIGHT = 0.4  # low, so that a smooth column leads unless its ramps earn their place
_FEWEST_BINS, _MOST_BINS = 4, 32
_BIN_ROWS = 24
_MOST_RAMPS = 192
_LONG_TAIL = 8.0  # in scaled units, for the farthest of all but a few rows
_TAIL_ENDS = [0.005, 0.995]
_TAIL_HEIGHT = 6.0  # of the farthest row in training
_REACH = 2.0  # a row this many times as far out as any in training counts as no further
_MOST_TAILS = 32
_EDGE_DIGITS = 6  # narrower bins are only rounding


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

    def has_long_tail(self) -> bool:
        median, spread = self.median_and_spread()
        return bool(abs(self.quantiles(_TAIL_ENDS) - median).max() > _LONG_TAIL * spread)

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
    logged: Host = field(default_factory=_no_columns)  # the columns put on a logarithmic scale
    limited: Host = field(default_factory=_no_columns)  # the columns that are held within bounds
    limits: Host = field(default_factory=lambda: np.zeros(0))  # those bounds, in scaled units

    @classmethod
    def fit(
        cls, numbers: Host, *, squashes: bool, logs_tails: bool = False, blurs: bool = True
    ) -> "Scaling":
        """By the median and the interquartile range; or unsquashed, by the mean and deviation.

        With `logs_tails`, which is for unsquashed columns, one with a long tail is put on a
        logarithmic scale.
        """
        columns, measures, flagged, logged, marked, sentinels = [], [], [], [], [], []
        for index, cells in enumerate(numbers.T):
            values, counts = np.unique(cells[~np.isnan(cells)], return_counts=True)
            # A flag that was always up in training would only mislead once it dropped.
            if 0 < counts.sum() < len(cells):
                flagged.append(index)
            is_sentinel = find_sentinels(values, counts)
            marked += [index] * int(is_sentinel.sum())
            sentinels += values[is_sentinel].tolist()
            values, counts = values[~is_sentinel], counts[~is_sentinel]
            if not len(values):
                values, counts = np.zeros(1), np.ones(1, int)
            exact = _Distribution(values, counts)
            column = _Distribution(blurred(values, counts), counts) if blurs else exact
            columns.append(column)
            if logs_tails and column.has_long_tail():
                logged.append(index)
            if squashes or logged[-1:] == [index]:
                measures.append(column.median_and_spread())
            else:  # a mean of several rows gives none of them away
                measures.append(
                    (exact if counts.sum() >= LEAST_COUNT else column).mean_and_deviation()
                )
        centre, spread = np.array(measures, float).reshape(-1, 2).T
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
            np.array(logged, np.int64),
        )

    def held_within(self, numbers: Host, columns: Host, times: float = _REACH) -> "Scaling":
        """These columns go so many times as far as they do in `numbers`, or as far as before."""
        free = replace(self, limited=_no_columns(), limits=np.zeros(0))
        reach = times * abs(free._unsquashed(numbers, CPU)[:, columns]).max(axis=0)
        bounds = np.zeros(len(self.centre))
        bounds[self.limited] = self.limits
        bounds[columns] = np.maximum(bounds[columns], rounded_up(reach, reach))
        return replace(self, limited=np.flatnonzero(bounds), limits=bounds[bounds > 0])

    def set_free(self, columns: Host) -> "Scaling":
        stays = ~np.isin(self.limited, columns)
        return replace(self, limited=self.limited[stays], limits=self.limits[stays])

    @cached_property
    def sources(self) -> Host:
        """The column that each input is made from."""
        parts = self.flagged, self.marked, self.ramped, self.tailed
        return np.concatenate([np.arange(len(self.centre)), *parts])

    @property
    def width(self) -> int:
        return len(self.sources)

    @property
    def keeps_zeros(self) -> bool:
        return self.width == len(self.centre) + len(self.flagged) and not self.centre.any()

    @cached_property
    def _bounds(self) -> Host:
        bounds = np.full(len(self.centre), _FAR)
        bounds[self.limited] = self.limits
        return bounds

    @cached_property
    def _ramp_lines(self) -> tuple[Host, Host]:
        return self.bins.mean(axis=0), _RAMP_HEIGHT / np.diff(self.bins, axis=0)

    @cached_property
    def _radii(self) -> Host:
        """A value this near a sentinel counts as it, rather than as a wild one of the others."""
        radii = []
        for column, sentinel in zip(self.marked, self.sentinels):
            distances = abs(self.sentinels[self.marked == column] - sentinel)
            radii.append(min([abs(sentinel - self.centre[column]) / 2, *distances[distances > 0]]))
        return np.asarray(np.divide(radii, 2))

    @cached_property
    def _sentinels_by_column(self) -> list[Host]:
        """The value and radius of every column's first sentinel, then of its second, and so on."""
        turns = np.arange(len(self.marked)) - self.marked.searchsorted(self.marked)
        layers = np.zeros((turns.max(initial=-1) + 1, 2, len(self.centre)))
        layers[turns, :, self.marked] = np.stack([self.sentinels, self._radii], axis=1)
        return list(layers)

    def apply_to_cells(self, cells: Host, columns: Host) -> Host:
        """If it keeps zeros, the other cells can be scaled one by one."""
        z = _scaled(cells, 0.0, self.factor[columns])
        z = np.where(np.isin(columns, self.logged), np.asinh(z), z) if len(self.logged) else z
        z = np.clip(z, -self._bounds[columns], self._bounds[columns])
        return np.asarray(_squashed(z) if self.squashes else z)

    def apply(self, numbers: Array, dtype: Any, device: Any = None) -> Array:
        """`device` has an `xp`, and can `put` constants where `numbers` are."""
        device = device or device_of(numbers)
        xp, put = device.xp, device.put

        def columns(array: Array, which: Host) -> Array:
            return xp.take(array, put(which), axis=1)

        z, more = self._unsquashed(numbers, device), []
        if len(self.flagged):
            more.append(xp.isnan(columns(numbers, self.flagged)))
        if len(self.marked):
            distances = xp.abs(columns(numbers, self.marked) - put(self.sentinels))
            more.append(distances < put(self._radii))
        scaled = xp.astype(_squashed(z, xp) if self.squashes else z, dtype)
        if len(self.ramped):
            middle, slope = (xp.astype(put(array), dtype) for array in self._ramp_lines)
            ramps = (columns(scaled, self.ramped) - middle) * slope
            more.append(_clipped(ramps, _RAMP_HEIGHT / 2, xp))
        if len(self.tailed):
            tails = columns(z, self.tailed) / put(self.reaches)
            more.append(_clipped(tails, _REACH, xp) * _TAIL_HEIGHT)
        return xp.concat([scaled, *(xp.astype(part, dtype, copy=False) for part in more)], axis=1)

    def slopes(self, numbers: Host) -> Host:
        """Of each input that `apply` makes, by its source."""
        z = self._unsquashed(numbers, CPU)
        is_flat = np.isnan(numbers) | (abs(z) >= self._bounds)
        for sentinels, radii in self._sentinels_by_column:
            is_flat |= abs(numbers - sentinels) < radii
        d_z = np.where(is_flat, 0, self.factor)
        d_z[:, self.logged] /= np.cosh(z[:, self.logged])
        d_scaled = d_z * (1 + z * z / _SQUASH**2) ** -1.5 if self.squashes else d_z
        # Training rows lie on the ramps' ends, where each side counts for half.
        offsets = _squashed(z[:, self.ramped]) - self.bins[:, None]
        after_start, after_end = np.sign(offsets.round(13))
        d_ramps = d_scaled[:, self.ramped] * self._ramp_lines[1] * (after_start - after_end) / 2
        is_within = abs(z[:, self.tailed]) < _REACH * self.reaches
        d_tails = d_z[:, self.tailed] * is_within * (_TAIL_HEIGHT / self.reaches)
        d_flags = np.zeros((len(z), len(self.flagged) + len(self.marked)))
        return np.concatenate([d_scaled, d_flags, d_ramps, d_tails], axis=1)

    def _unsquashed(self, numbers: Array, device: Any) -> Array:
        xp, put = device.xp, device.put
        z = _scaled(numbers, put(self.centre), put(self.factor), xp)
        for sentinels, radii in self._sentinels_by_column:
            z = xp.where(xp.abs(numbers - put(sentinels)) < put(radii), 0.0, z)
        if len(self.logged):
            z = xp.where(put(np.isin(np.arange(len(self.centre)), self.logged)), xp.asinh(z), z)
        if len(self.limited):
            z = xp.minimum(xp.maximum(z, put(-self._bounds)), put(self._bounds))
        return z


@np.errstate(over="ignore", invalid="ignore")
def _scaled(numbers: Array, centre: Array, factor: Array, xp: Namespace = np) -> Array:
    z = (numbers - centre) * factor
    return _clipped(xp.where(xp.isnan(z), 0.0, z), _FAR, xp)


def _squashed(z: Array, xp: Namespace = np) -> Array:
    return z / xp.sqrt(1 + z * z / _SQUASH**2)


def _clipped(values: Array, bound: float, xp: Namespace) -> Array:
    return xp.minimum(xp.maximum(values, -bound), bound)


def _ramps(scaled: list[_Distribution], rows: int) -> tuple[Host, Host]:
    columns = [index for index, column in enumerate(scaled) if len(column.values) > 2]
    count = min(_MOST_BINS, _MOST_RAMPS // max(1, len(columns)), rows // _BIN_ROWS)
    ramps = []
    for column in columns if count >= _FEWEST_BINS else ():
        edges = _squashed(scaled[column].bin_edges(count))
        edges = edges[np.unique(edges.round(_EDGE_DIGITS), return_index=True)[1]]
        ramps += [(column, *ends) for ends in itertools.pairwise(edges) if len(edges) > 2]
    table = np.array(ramps, np.float64).reshape(-1, 3).T
    return table[0].astype(np.int64), table[1:]


def _tails(scaled: list[_Distribution]) -> tuple[Host, Host]:
    lengths = np.array([abs(column.quantiles(_TAIL_ENDS)).max() for column in scaled])
    longest = np.sort(np.argsort(-lengths, kind="stable")[:_MOST_TAILS])
    tailed = longest[lengths[longest] > _LONG_TAIL]
    return tailed, np.array([abs(scaled[column].values).max() for column in tailed], float)
