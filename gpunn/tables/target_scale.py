"""The centre and scale that bring regression targets to about 0 and 1."""

from dataclasses import replace

import numpy as np

from gpunn.backend.device import Host
from gpunn.backend.ranks import Ranks
from gpunn.network.losses import Loss, Quantile
from gpunn.tables.anonymity import rounded_up
from gpunn.tables.targets import Targets

_SAMPLE_ROWS = 100_000  # settle the targets' median
_NORMAL_DEVIATIONS = 1.4826  # in a median absolute deviation
_SKEW = 1.4  # how much further an amount reaches above its median than below
_DECADES = 100  # from the 5th percentile to the 95th
_CURVE_POINTS, _CURVE_STEP = 5, 3.0  # along a curve, the spread changes less than this at a time


def lowest_of(values: Host, ranks: Ranks) -> Host:
    """For each output, over the targets that are there."""
    return np.asarray(ranks.fold(np.fmin.reduce(values), np.fmin))


def spans_decades(values: Host, ranks: Ranks) -> list[int]:
    """The outputs that are never negative, and vary by a large factor."""
    lowest = lowest_of(values, ranks)
    (sample,) = ranks.sampled(values, most=_SAMPLE_ROWS)
    found = []
    for index in np.flatnonzero((lowest >= 0) & (sample > 0).any(axis=0)).tolist():
        column = sample[:, index].astype(np.float64)
        low, high = np.quantile(column[column > 0], [0.05, 0.95])
        found += [index] * bool(high / _DECADES > low)
    return found


def stop_at_zero(values: Host, ranks: Ranks) -> list[int]:
    """The outputs that are never negative and crowd towards 0, as amounts do."""
    zeros = ranks.sum((values == 0).sum(axis=0))
    (sample,) = ranks.sampled(values, most=_SAMPLE_ROWS)
    found = []
    for index in np.flatnonzero(lowest_of(values, ranks) >= 0).tolist():
        known = sample[~np.isnan(sample[:, index].astype(float)), index].astype(float)
        low, median, high = np.quantile(known, [0.05, 0.5, 0.95]) if len(known) else (0, 0, 0)
        found += [index] * bool(zeros[index] > 1 or high - median > _SKEW * (median - low))
    return found


def with_scale(
    targets: Targets, values: Host, weight: Host, loss: Loss, ranks: Ranks, *, blurs: bool
) -> Targets:
    values = values.astype(np.float64)
    if isinstance(loss, Quantile) and len(targets.spans_decades) == targets.width:
        # Unlike a mean, a quantile is the same on a logarithmic scale, where it is easier to learn.
        (sample,) = ranks.sampled(values, most=_SAMPLE_ROWS)
        targets = replace(targets, knee=np.array([_low_end(column) for column in sample.T]))
        values = targets.compressed(values)
    weight, values = weight[:, None] * (values == values), np.nan_to_num(values)  # for each cell
    # In units of the largest, no square overflows or vanishes.
    unit = ranks.fold(abs(values).max(axis=0), np.maximum)
    unit = np.where(unit > 0, unit, 1)
    values = values / unit
    total = np.maximum(ranks.sum(weight.sum(axis=0)), 1e-300)
    centre = ranks.sum((weight * values).sum(axis=0)) / total
    if loss.link == "exp":  # rates must stay positive
        centre, scale = np.zeros_like(centre), centre
    elif _is_robust(loss, targets.outputs):
        values, weight = ranks.sampled(values, weight, most=_SAMPLE_ROWS)
        centre, scale = np.transpose(list(map(_median_and_spread, values.T, weight.T)))
        if blurs:  # a median is one row's own target
            centre = np.where(scale > 0, rounded_up(centre * unit, scale * unit) / unit, centre)
    else:
        scale = np.sqrt(ranks.sum((weight * (values - centre) ** 2).sum(axis=0)) / total)
        scale = _pooled_along_a_curve(scale * unit) / unit
    is_constant = scale <= 4 * np.finfo(float).eps * abs(centre)
    return replace(targets, centre=centre * unit, scale=np.where(is_constant, 1e-7, scale) * unit)


def _low_end(amounts: Host) -> float:
    return float(np.quantile(amounts[amounts > 0], 0.01)) if (amounts > 0).any() else 1.0


def _pooled_along_a_curve(scales: Host) -> Host:
    """Outputs in one unit share a scale, or those that hardly vary would count as much as any."""
    largest = scales.max()
    if len(scales) < _CURVE_POINTS or not largest:
        return scales
    shares = scales / largest
    steps = np.diff(np.log(np.maximum(shares, max(0.05 * np.median(shares), 1e-300))))
    is_curve = abs(steps).max() < np.log(_CURVE_STEP)
    return np.full_like(scales, largest * np.sqrt(np.mean(shares**2))) if is_curve else scales


@np.errstate(all="ignore")
def _is_robust(loss: Loss, outputs: int) -> bool:
    """Whether a wild target pulls hardly harder than a far one, as under Huber's loss."""
    errors = np.repeat([[1e3], [1e6]], outputs, axis=1)
    far, wild = abs(loss.slope(np.zeros_like(errors), errors, np)).max(axis=1)
    return bool(wild <= 30 * far)


def _median_and_spread(values: Host, weight: Host) -> tuple[float, float]:
    def median(values: Host, weight: Host) -> float:
        return float(np.quantile(values, 0.5, weights=weight, method="inverted_cdf"))

    centre = median(values, weight) if weight.any() else 0.0
    differs = (values != centre) & (weight > 0)  # most targets may be equal
    if not differs.any():
        return centre, 0.0
    return centre, _NORMAL_DEVIATIONS * median(abs(values[differs] - centre), weight[differs])
