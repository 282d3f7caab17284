"""Keeping a value that only a row or two hold, such as an id, out of a model's statistics."""

import numpy as np

from gpunn.backend.device import Host

LEAST_COUNT = 3  # rows; a value that fewer hold is never stored
_STEPS = 64


def blurred(values: Host, counts: Host) -> Host:
    """Sorted distinct values, with each rare one moved a third of the way to its nearest neighbour.

    Their order is kept, so their medians and quantiles are nearly the same.
    """
    if len(values) == 1:
        return np.where(counts < LEAST_COUNT, 0.0, values)
    thirds = np.diff(values / 3)
    up, down = np.append(thirds, np.inf), np.insert(thirds, 0, np.inf)
    return np.where(counts < LEAST_COUNT, values + np.where(up <= down, up, -down), values)


def rounded_up(values: Host, spread: Host) -> Host:
    """To a round step that is small beside `spread`."""
    step = 2.0 ** np.floor(
        np.log2(np.where(spread > 0, spread, np.maximum(abs(values), 1)) / _STEPS)
    )
    return np.asarray(np.ceil(values / step) * step)
