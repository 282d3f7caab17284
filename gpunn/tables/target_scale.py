"""The centre and scale that bring regression targets to a mean near 0 and a spread near 1."""

from dataclasses import replace

import numpy as np

from gpunn.backend.device import Host
from gpunn.backend.pool import Pool
from gpunn.network.losses import Loss, Quantile
from gpunn.tables.anonymity import rounded_up
from gpunn.tables.targets import Targets

_SAMPLE_ROWS = 100_000  # So many settle the targets' quantiles.
_DEVIATIONS_PER_MAD = 1.4826  # for a normal distribution; MAD is the median absolute deviation
_LEAST_SKEW = 1.4  # An amount reaches so many times further above its median than below it.
_WIDE_RATIO = 100  # of the 95th percentile to the 5th
_LEAST_CURVE_POINTS = 5
_LARGEST_CURVE_STEP = 3.0  # Neighbouring points of a curve differ in spread by a smaller factor.
_CONSTANT_SCALE = 1e-7  # It keeps a constant target's predictions at that constant.


def lowest_of(values: Host, pool: Pool) -> Host:
    """Each output's lowest target, ignoring missing ones."""
    return np.asarray(pool.reduce(np.fmin.reduce(values), np.fmin))


def spans_decades(values: Host, pool: Pool) -> list[int]:
    """The outputs that are never negative, and vary by a large factor."""
    is_never_negative = lowest_of(values, pool) >= 0
    (sample,) = pool.sample(values, most=_SAMPLE_ROWS)
    found = []
    for index in np.flatnonzero(is_never_negative & (sample > 0).any(axis=0)).tolist():
        column = sample[:, index].astype(np.float64)
        low, high = np.quantile(column[column > 0], [0.05, 0.95])
        if high / _WIDE_RATIO > low:
            found.append(index)
    return found


def stop_at_zero(values: Host, pool: Pool) -> list[int]:
    """The outputs that are never negative and crowd towards 0, as amounts do."""
    zeros = pool.sum((values == 0).sum(axis=0))
    (sample,) = pool.sample(values, most=_SAMPLE_ROWS)
    found = []
    for index in np.flatnonzero(lowest_of(values, pool) >= 0).tolist():
        if zeros[index] > 1 or _is_skewed(sample[:, index].astype(float)):
            found.append(index)
    return found


def with_scale(
    targets: Targets, values: Host, weight: Host, loss: Loss, pool: Pool, *, blurs: bool
) -> Targets:
    """With `blurs`, a centre that would be one row's own target is rounded."""
    values = values.astype(np.float64)
    if isinstance(loss, Quantile) and len(targets.spans_decades) == targets.width:
        # Unlike a mean, a quantile is the same on a logarithmic scale, where it is easier to learn.
        (sample,) = pool.sample(values, most=_SAMPLE_ROWS)
        targets = replace(targets, knee=np.array([_low_end(column) for column in sample.T]))
        values = targets.compressed(values)
    weight = weight[:, None] * ~np.isnan(values)  # A missing target has no weight.
    values = np.nan_to_num(values)

    # In units of the largest target, no square overflows or vanishes.
    unit = pool.reduce(abs(values).max(axis=0), np.maximum)
    unit = np.where(unit > 0, unit, 1)
    values = values / unit
    total_weight = np.maximum(pool.sum(weight.sum(axis=0)), 1e-300)

    def mean(cells: Host) -> Host:
        return np.asarray(pool.sum((weight * cells).sum(axis=0)) / total_weight)

    if loss.link == "exp":  # Rates must stay positive, so they are not centred.
        scale = mean(values)
        centre = np.zeros_like(scale)
    elif _is_robust(loss, targets.outputs):
        sample, sample_weight = pool.sample(values, weight, most=_SAMPLE_ROWS)
        centre, scale = np.transpose(list(map(_median_and_spread, sample.T, sample_weight.T)))
        if blurs:
            centre = np.where(scale > 0, rounded_up(centre * unit, scale * unit) / unit, centre)
    else:
        centre = mean(values)
        deviation = np.sqrt(mean((values - centre) ** 2))
        scale = _shared_along_a_curve(deviation * unit) / unit
    is_constant = scale <= 4 * np.finfo(float).eps * abs(centre)
    scale = np.where(is_constant, _CONSTANT_SCALE, scale)
    return replace(targets, centre=centre * unit, scale=scale * unit)


def _is_skewed(column: Host) -> bool:
    known = column[~np.isnan(column)]
    if not len(known):
        return False
    low, median, high = np.quantile(known, [0.05, 0.5, 0.95])
    return bool(high - median > _LEAST_SKEW * (median - low))


def _low_end(amounts: Host) -> float:
    positive = amounts[amounts > 0]
    return float(np.quantile(positive, 0.01)) if len(positive) else 1.0


def _shared_along_a_curve(scales: Host) -> Host:
    """Give outputs one scale if they look like the points of a curve, such as a spectrum.

    With a scale each, points that hardly vary would count as much as any other.
    """
    largest = scales.max()
    if len(scales) < _LEAST_CURVE_POINTS or not largest:
        return scales
    shares = scales / largest
    floor = max(0.05 * np.median(shares), 1e-300)
    steps = np.diff(np.log(np.maximum(shares, floor)))
    if abs(steps).max() >= np.log(_LARGEST_CURVE_STEP):
        return scales
    return np.full_like(scales, largest * np.sqrt(np.mean(shares**2)))


@np.errstate(all="ignore")
def _is_robust(loss: Loss, outputs: int) -> bool:
    """Whether an error 1,000 times larger has a gradient not much larger, as under Huber's loss."""
    errors = np.repeat([[1e3], [1e6]], outputs, axis=1)
    large, huge = abs(loss.slope(np.zeros_like(errors), errors, np)).max(axis=1)
    return bool(huge <= 30 * large)


def _median_and_spread(values: Host, weight: Host) -> tuple[float, float]:
    def median(values: Host, weight: Host) -> float:
        return float(np.quantile(values, 0.5, weights=weight, method="inverted_cdf"))

    centre = median(values, weight) if weight.any() else 0.0
    differs = (values != centre) & (weight > 0)  # Most targets may be equal.
    if not differs.any():
        return centre, 0.0
    return centre, _DEVIATIONS_PER_MAD * median(abs(values[differs] - centre), weight[differs])
