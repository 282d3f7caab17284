"""Scaling of numeric columns, in float64, on the device where they lie.

A column is centred and scaled to give `z`, and is then usually squashed, which bounds outliers
smoothly. A column may also give further inputs. `Scaling.apply` returns them all in this order:

1. The scaled columns.
2. A flag for each column that had missing cells in training.
3. A flag for each sentinel, such as -999.
4. Ramps. A ramp rises across one quantile bin of a column and is flat outside it (Gorishniy et al.,
   2022). Ramps let a network learn the sharp thresholds that trees find easily.
5. Tails. A tail is an unsquashed copy of a long-tailed column, in which far values keep their
   proportions.
"""

import itertools
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gpunn.backend.device import CPU, Host, device_of
from gpunn.forking import cached_property
from gpunn.interface import Array, Namespace
from gpunn.tables.anonymity import LEAST_COUNT, blurred, rounded_up
from gpunn.tables.distribution import Distribution
from gpunn.tables.library import Library
from gpunn.tables.sentinels import find_sentinels

_SQUASH = 3.0  # squashed values approach this bound
_LARGEST_Z = 1e12  # this squashes to the bound, and its square is still finite
_REACH = 2.0  # a bounded value goes at most this many times as far out as any in training

_RAMP_HEIGHT = 0.4  # this is low, so that the network prefers the column itself where it is smooth
_FEWEST_BINS = 4  # if a column would get fewer, the table has no ramps
_MOST_BINS = 32  # for one column
_MOST_RAMPS = 192  # for the whole table
_ROWS_PER_BIN = 24  # at least
_EDGE_DIGITS = 6  # bin edges that agree to this many decimals differ only by rounding
_KINK_DIGITS = 13  # a value that agrees with a ramp's end to this many decimals lies on it

_TAIL_QUANTILES = [0.005, 0.995]  # a tail is measured here, so that a few outliers do not make one
_LONG_TAIL = 8.0  # spreads from the median
_TAIL_HEIGHT = 6.0  # the input that the farthest row in training gives
_MOST_TAILS = 32  # for the whole table


def _no_columns() -> Host:
    return np.zeros(0, np.int64)


def _no_values() -> Host:
    return np.zeros(0)


@dataclass(frozen=True)
class Scaling:
    """How numeric columns become inputs. The names of these fields are keys in a model's file."""

    centre: Host
    factor: Host  # z = (value - centre) * factor; a constant column has a factor of 0
    flagged: Host = field(default_factory=_no_columns)  # the columns that had missing cells
    ramped: Host = field(default_factory=_no_columns)  # the column of each ramp
    bins: Host = field(default_factory=lambda: np.zeros((2, 0)))  # each ramp's ends, squashed
    marked: Host = field(default_factory=_no_columns)  # the column of each sentinel
    sentinels: Host = field(default_factory=_no_values)  # the value of each sentinel
    tailed: Host = field(default_factory=_no_columns)  # the column of each tail
    reaches: Host = field(default_factory=_no_values)  # each tail's largest |z| in training
    squashes: bool = True
    logged: Host = field(default_factory=_no_columns)  # the columns that use asinh(z) for z
    limited: Host = field(default_factory=_no_columns)  # the columns whose |z| has a bound
    limits: Host = field(default_factory=_no_values)  # those bounds

    @classmethod
    def fit(
        cls, numbers: Host, *, squashes: bool, logs_tails: bool = False, blurs: bool = True
    ) -> "Scaling":
        """Fit a scaling to (rows, columns) numbers, in which a missing cell is NaN.

        Args:
            squashes: Scale by the median and the interquartile range, squash, and add ramps and
                tails. Otherwise, scale by the mean and the standard deviation.
            logs_tails: Put long-tailed columns on a logarithmic scale. This replaces squashing.
            blurs: Keep values that only a row or two hold out of the result.
        """
        distributions, measures = [], []
        flagged, logged, marked, sentinels = [], [], [], []
        for index, cells in enumerate(numbers.T):
            values, counts = np.unique(cells[~np.isnan(cells)], return_counts=True)
            # An empty column gets no flag: the network would never have seen that flag at 0.
            if 0 < counts.sum() < len(cells):
                flagged.append(index)

            is_sentinel = find_sentinels(values, counts)
            for sentinel in values[is_sentinel].tolist():
                marked.append(index)
                sentinels.append(sentinel)
            values, counts = values[~is_sentinel], counts[~is_sentinel]
            if not len(values):
                values, counts = np.zeros(1), np.ones(1, int)

            exact = Distribution(values, counts)
            distribution = Distribution(blurred(values, counts), counts) if blurs else exact
            distributions.append(distribution)
            is_logged = logs_tails and _has_long_tail(distribution)
            if is_logged:
                logged.append(index)

            if squashes or is_logged:
                measures.append(distribution.median_and_spread())
            elif counts.sum() >= LEAST_COUNT:  # a mean of several rows reveals none of them
                measures.append(exact.mean_and_deviation())
            else:
                measures.append(distribution.mean_and_deviation())

        centre, spread = np.array(measures, float).reshape(-1, 2).T
        factor = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 1e-300)
        scaling = cls(
            centre,
            factor,
            flagged=np.array(flagged, np.int64),
            marked=np.array(marked, np.int64),
            sentinels=np.array(sentinels, float),
            squashes=squashes,
            logged=np.array(logged, np.int64),
        )
        return scaling._with_ramps_and_tails(distributions, len(numbers)) if squashes else scaling

    def _with_ramps_and_tails(self, columns: list[Distribution], rows: int) -> "Scaling":
        scaled = [
            Distribution(_scaled(values, centre, factor), counts)
            for (values, counts), centre, factor in zip(columns, self.centre, self.factor)
        ]
        ramped, bins = _fit_ramps(scaled, rows)
        tailed, reaches = _fit_tails(scaled)
        return replace(self, ramped=ramped, bins=bins, tailed=tailed, reaches=reaches)

    def bounded(self, numbers: Host, columns: Host, times: float = _REACH) -> "Scaling":
        """Bound these columns at `times` their largest |z| in `numbers`. No bound is tightened."""
        unbounded = replace(self, limited=_no_columns(), limits=_no_values())
        z = unbounded._unsquashed(numbers, CPU)
        reach = times * abs(z[:, columns]).max(axis=0)
        bounds = np.zeros(len(self.centre))  # here 0 stands for no bound
        bounds[self.limited] = self.limits
        bounds[columns] = np.maximum(bounds[columns], rounded_up(reach, reach))
        return replace(self, limited=np.flatnonzero(bounds), limits=bounds[bounds > 0])

    def unbounded(self, columns: Host) -> "Scaling":
        """Remove the bounds of these columns."""
        is_kept = ~np.isin(self.limited, columns)
        return replace(self, limited=self.limited[is_kept], limits=self.limits[is_kept])

    @cached_property
    def sources(self) -> Host:
        """The column that each input is made from."""
        every_column = np.arange(len(self.centre))
        return np.concatenate([every_column, self.flagged, self.marked, self.ramped, self.tailed])

    @property
    def width(self) -> int:
        return len(self.sources)

    @property
    def keeps_zeros(self) -> bool:
        """Whether a cell of 0 gives only inputs of 0, so that a sparse matrix can stay sparse."""
        adds_only_flags = self.width == len(self.centre) + len(self.flagged)
        return adds_only_flags and not self.centre.any()

    def apply(self, numbers: Array, dtype: Any, library: Library | None = None) -> Array:
        """Return the inputs for (rows, columns) numbers. By default, compute where those lie."""
        library = library or device_of(numbers)
        xp, put = library.xp, library.put

        def columns(array: Array, which: Host) -> Array:
            return xp.take(array, put(which), axis=1)

        z = self._unsquashed(numbers, library)
        scaled = xp.astype(_squashed(z, xp) if self.squashes else z, dtype)
        extras = []
        if len(self.flagged):
            extras.append(xp.isnan(columns(numbers, self.flagged)))
        if len(self.marked):
            distances = xp.abs(columns(numbers, self.marked) - put(self.sentinels))
            extras.append(distances < put(self._sentinel_radii))
        if len(self.ramped):
            middles = xp.astype(put(self._ramp_middles), dtype)
            slopes = xp.astype(put(self._ramp_slopes), dtype)
            ramps = (columns(scaled, self.ramped) - middles) * slopes
            extras.append(_clipped(ramps, _RAMP_HEIGHT / 2, xp))
        if len(self.tailed):
            tails = columns(z, self.tailed) / put(self.reaches)
            extras.append(_clipped(tails, _REACH, xp) * _TAIL_HEIGHT)
        extras = [xp.astype(part, dtype, copy=False) for part in extras]
        return xp.concat([scaled, *extras], axis=1)

    def apply_to_cells(self, cells: Host, columns: Host) -> Host:
        """Scale the stored cells of a sparse matrix, given each one's column. See `keeps_zeros`."""
        z = _scaled(cells, 0.0, self.factor[columns])
        if len(self.logged):
            z = np.where(self._is_logged[columns], np.asinh(z), z)
        z = np.clip(z, -self._bounds[columns], self._bounds[columns])
        return np.asarray(_squashed(z) if self.squashes else z)

    def slopes(self, numbers: Host) -> Host:
        """Return the derivative of each input that `apply` makes, by its source column."""
        z = self._unsquashed(numbers, CPU)
        is_flat = np.isnan(numbers) | (abs(z) >= self._bounds)
        for sentinels, radii in self._sentinel_passes:
            is_flat |= abs(numbers - sentinels) < radii
        d_z = np.where(is_flat, 0, self.factor)
        d_z[:, self.logged] /= np.cosh(z[:, self.logged])
        d_scaled = d_z * (1 + z * z / _SQUASH**2) ** -1.5 if self.squashes else d_z

        d_flags = np.zeros((len(z), len(self.flagged) + len(self.marked)))

        # Some training rows lie on a ramp's end. They get the mean slope of its two sides.
        from_ends = _squashed(z[:, self.ramped]) - self.bins[:, None]  # (2, rows, ramps)
        side_of_start, side_of_end = np.sign(from_ends.round(_KINK_DIGITS))
        rising_sides = side_of_start - side_of_end  # 2 inside the bin, 1 on an end, 0 outside
        d_ramps = d_scaled[:, self.ramped] * self._ramp_slopes * rising_sides / 2

        is_unclipped = abs(z[:, self.tailed]) < _REACH * self.reaches
        d_tails = d_z[:, self.tailed] * is_unclipped * (_TAIL_HEIGHT / self.reaches)
        return np.concatenate([d_scaled, d_flags, d_ramps, d_tails], axis=1)

    def _unsquashed(self, numbers: Array, library: Library) -> Array:
        """Return `z`. It is 0 for a missing cell or a sentinel."""
        xp, put = library.xp, library.put
        z = _scaled(numbers, put(self.centre), put(self.factor), xp)
        for sentinels, radii in self._sentinel_passes:
            is_sentinel = xp.abs(numbers - put(sentinels)) < put(radii)
            z = xp.where(is_sentinel, 0.0, z)
        if len(self.logged):
            z = xp.where(put(self._is_logged), xp.asinh(z), z)
        if len(self.limited):
            z = xp.minimum(xp.maximum(z, put(-self._bounds)), put(self._bounds))
        return z

    @cached_property
    def _is_logged(self) -> Host:
        return np.isin(np.arange(len(self.centre)), self.logged)

    @cached_property
    def _bounds(self) -> Host:
        """The largest |z| of every column."""
        bounds = np.full(len(self.centre), _LARGEST_Z)
        bounds[self.limited] = self.limits
        return bounds

    @cached_property
    def _ramp_middles(self) -> Host:
        return np.asarray(self.bins.mean(axis=0))

    @cached_property
    def _ramp_slopes(self) -> Host:
        return _RAMP_HEIGHT / np.diff(self.bins, axis=0)

    @cached_property
    def _sentinel_radii(self) -> Host:
        """How near each sentinel a new value must be to count as it, and not as an outlier.

        A radius goes a quarter of the way to the column's centre, and at most halfway to another
        sentinel.
        """
        radii = []
        for column, sentinel in zip(self.marked, self.sentinels):
            to_centre = abs(sentinel - self.centre[column])
            distances = abs(self.sentinels[self.marked == column] - sentinel)
            to_others = distances[distances > 0]
            radii.append(min([to_centre / 2, *to_others]) / 2)
        return np.array(radii, float)

    @cached_property
    def _sentinel_passes(self) -> list[tuple[Host, Host]]:
        """The sentinels and their radii, arranged so that all columns can be tested at once.

        Pass k has every column's k-th sentinel. A column that has none has a radius of 0.
        """
        first_of_column = self.marked.searchsorted(self.marked)
        passes = np.arange(len(self.marked)) - first_of_column
        shape = passes.max(initial=-1) + 1, len(self.centre)
        sentinels, radii = np.zeros(shape), np.zeros(shape)
        sentinels[passes, self.marked] = self.sentinels
        radii[passes, self.marked] = self._sentinel_radii
        return list(zip(sentinels, radii))


@np.errstate(over="ignore", invalid="ignore")
def _scaled(numbers: Array, centre: Array, factor: Array, xp: Namespace = np) -> Array:
    z = (numbers - centre) * factor
    return _clipped(xp.where(xp.isnan(z), 0.0, z), _LARGEST_Z, xp)


def _squashed(z: Array, xp: Namespace = np) -> Array:
    return z / xp.sqrt(1 + z * z / _SQUASH**2)


def _clipped(values: Array, bound: float, xp: Namespace) -> Array:
    return xp.minimum(xp.maximum(values, -bound), bound)


def _has_long_tail(column: Distribution) -> bool:
    median, spread = column.median_and_spread()
    length = abs(column.quantiles(_TAIL_QUANTILES) - median).max()
    return bool(length > _LONG_TAIL * spread)


def _fit_ramps(scaled: list[Distribution], rows: int) -> tuple[Host, Host]:
    """Return each ramp's column, and its two ends as a (2, ramps) array."""
    columns = [index for index, column in enumerate(scaled) if len(column.values) > 2]
    bins = min(_MOST_BINS, _MOST_RAMPS // max(1, len(columns)), rows // _ROWS_PER_BIN)
    if bins < _FEWEST_BINS:
        columns = []
    ramped, ends = [], []
    for column in columns:
        edges = _squashed(scaled[column].bin_edges(bins))
        _, distinct = np.unique(edges.round(_EDGE_DIGITS), return_index=True)
        if len(distinct) <= 2:  # a single ramp would only repeat the column
            continue
        for start, end in itertools.pairwise(edges[distinct]):
            ramped.append(column)
            ends.append((start, end))
    return np.array(ramped, np.int64), np.array(ends, np.float64).reshape(-1, 2).T


def _fit_tails(scaled: list[Distribution]) -> tuple[Host, Host]:
    """Return the columns with the longest tails, and the largest |z| of each."""
    lengths = np.array([abs(column.quantiles(_TAIL_QUANTILES)).max() for column in scaled])
    longest_first = np.argsort(-lengths, kind="stable")
    candidates = np.sort(longest_first[:_MOST_TAILS])
    tailed = candidates[lengths[candidates] > _LONG_TAIL]
    reaches = [abs(scaled[column].values).max() for column in tailed]
    return tailed, np.array(reaches, float)
