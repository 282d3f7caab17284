"""Robust scaling of numeric inputs, in float64, on the device where they lie."""

import itertools
from dataclasses import dataclass

import numpy as np

from gpunn.backend.device import Host, device_of, to_host
from gpunn.interface import Array, Namespace
from gpunn.tables.intake import take_rows

_SQUASH = 3.0  # scaled values approach this bound smoothly
_FAR = 1e12  # squashes to the bound, and its square is finite
_RAMP_HEIGHT = 0.4  # low, so that a smooth column leads unless its ramps earn their place
_FEWEST_BINS, _MOST_BINS = 4, 16
_BIN_ROWS = 40
_MOST_RAMPS = 192


@dataclass(frozen=True)
class Scaling:
    """Scaled columns, then indicators of missing cells, then ramps.

    A ramp rises across one quantile bin of a column and is flat outside it (Gorishniy et al.,
    2022). Ramps let a network learn the sharp thresholds that trees find easily.
    """

    centre: Host
    factor: Host  # 0 for a constant column
    flagged: Host  # the columns that had missing cells
    ramped: Host  # the column of each ramp
    bins: Host  # (2, ramps): where each starts and ends, in scaled units

    @classmethod
    def fit(cls, numbers: Array) -> "Scaling":
        """Centre on the median and divide by the interquartile range."""
        xp = device_of(numbers).xp
        low, centre, high = _quantiles(numbers, (0.25, 0.5, 0.75), xp)
        spread = to_host(high - low)
        if not spread.all():
            # Most cells are equal. Unlike the range, this measure ignores one wild cell.
            distances = xp.where(numbers == centre, xp.nan, xp.abs(numbers - centre))
            spread = np.where(spread > 0, spread, to_host(_quantiles(distances, (0.5,), xp)[0]))
        factor = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 1e-300)
        median = np.nan_to_num(to_host(centre))
        # A flag that was always up in training would only mislead once it dropped.
        is_missing = xp.isnan(numbers)
        flagged = np.flatnonzero(to_host(xp.any(is_missing, axis=0) & xp.any(~is_missing, axis=0)))
        return cls(median, factor, flagged, *_ramps(_squashed(numbers, median, factor, xp), xp))

    @property
    def width(self) -> int:
        return len(self.centre) + len(self.flagged) + len(self.ramped)

    def apply(self, numbers: Array, dtype: str) -> Array:
        device = device_of(numbers)
        xp = device.xp
        parts = [scaled := _squashed(numbers, self.centre, self.factor, xp).astype(dtype)]
        if len(self.flagged):
            flagged = xp.take(numbers, device.put(self.flagged), axis=1)
            parts.append(xp.isnan(flagged).astype(dtype))
        if len(self.ramped):
            middle, slope = self.bins.mean(axis=0), _RAMP_HEIGHT / np.diff(self.bins, axis=0)
            middle, slope = (device.put(array.astype(dtype)) for array in (middle, slope))
            ramps = (xp.take(scaled, device.put(self.ramped), axis=1) - middle) * slope
            parts.append(xp.minimum(xp.maximum(ramps, -_RAMP_HEIGHT / 2), _RAMP_HEIGHT / 2))
        return xp.concat(parts, axis=1)


@np.errstate(over="ignore")
def _squashed(numbers: Array, centre: Host, factor: Host, xp: Namespace) -> Array:
    device = device_of(numbers)
    z = (numbers - device.put(centre)) * device.put(factor)
    z = xp.minimum(xp.maximum(xp.where(xp.isnan(z), 0.0, z), -_FAR), _FAR)
    return z / xp.sqrt(1 + z * z / _SQUASH**2)


def _ramps(scaled: Array, xp: Namespace) -> tuple[Host, Host]:
    rows, ordered = scaled.shape[0], xp.sort(scaled, axis=0, stable=False)
    columns = np.flatnonzero(to_host(xp.sum(ordered[1:] != ordered[:-1], axis=0)) > 1)
    count = min(_MOST_BINS, _MOST_RAMPS // max(1, len(columns)), rows // _BIN_ROWS)
    ramps = []
    if count >= _FEWEST_BINS:
        ranks = np.linspace(0, rows - 1, count + 1).round().astype(np.int64)
        quantiles = to_host(take_rows(ordered, ranks)).round(6)  # narrower bins are only rounding
        for column in columns:
            edges = np.unique(quantiles[:, column])
            ramps += [(column, *ends) for ends in itertools.pairwise(edges) if len(edges) > 2]
    table = np.array(ramps, np.float64).reshape(-1, 3).T
    return table[0].astype(np.int64), table[1:]


def _quantiles(numbers: Array, shares: tuple[float, ...], xp: Namespace) -> list[Array]:
    """Per column, ignoring NaN. CuPy has no nanquantile."""
    ordered = xp.sort(numbers, axis=0, stable=False)  # NaN goes last
    last = xp.maximum(xp.sum(~xp.isnan(numbers), axis=0, keepdims=True) - 1, 0)
    results = []
    for share in shares:
        position = last * share
        below, above = (
            xp.take_along_axis(ordered, xp.astype(rounded(position), xp.int64), axis=0)
            for rounded in (xp.floor, xp.ceil)
        )
        results.append((below + (above - below) * (position % 1))[0, :])
    return results
