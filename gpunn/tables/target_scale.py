"""The centre and scale that bring regression targets to about 0 and 1."""

from dataclasses import replace

import numpy as np

from gpunn.backend.device import Host
from gpunn.backend.ranks import Ranks
from gpunn.network.losses import Loss
from gpunn.tables.targets import Targets

_SAMPLE_ROWS = 100_000  # settle the targets' median
_NORMAL_DEVIATIONS = 1.4826  # in a median absolute deviation


def with_scale(targets: Targets, values: Host, weight: Host, loss: Loss, ranks: Ranks) -> Targets:
    # In units of the largest, no square overflows or vanishes.
    unit = np.max(ranks.gather(abs(values.astype(np.float64)).max(axis=0)), axis=0)
    unit = np.where(unit > 0, unit, 1)
    values = values / unit
    total = ranks.sum(weight.sum(keepdims=True))
    centre = ranks.sum(weight @ values) / total
    if loss.link == "exp":  # rates must stay positive
        centre, scale = np.zeros_like(centre), centre
    elif _is_robust(loss, values.shape[1]):
        every = slice(None, None, max(1, len(values) // _SAMPLE_ROWS))
        values, weight = map(np.concatenate, zip(*ranks.gather((values[every], weight[every]))))
        centre, scale = np.transpose([_median_and_spread(column, weight) for column in values.T])
    else:
        scale = np.sqrt(ranks.sum(weight @ (values - centre) ** 2) / total)
    is_constant = scale <= 4 * np.finfo(float).eps * abs(centre)
    return replace(targets, centre=centre * unit, scale=np.where(is_constant, 1e-7, scale) * unit)


@np.errstate(all="ignore")
def _is_robust(loss: Loss, outputs: int) -> bool:
    """Whether a wild target pulls hardly harder than a far one, as under Huber's loss."""
    errors = np.repeat([[1e3], [1e6]], outputs, axis=1)
    far, wild = abs(loss.slope(np.zeros_like(errors), errors, np)).max(axis=1)
    return bool(wild <= 30 * far)


def _median_and_spread(values: Host, weight: Host) -> tuple[float, float]:
    def median(values: Host, weight: Host) -> float:
        return float(np.quantile(values, 0.5, weights=weight, method="inverted_cdf"))

    centre = median(values, weight)
    differs = values != centre  # most targets may be equal
    if not differs.any():
        return centre, 0.0
    return centre, _NORMAL_DEVIATIONS * median(abs(values[differs] - centre), weight[differs])
