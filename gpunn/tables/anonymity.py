"""Keeping a value that only a row or two hold, such as an id, out of a model's statistics."""

import numpy as np

from gpunn.backend.device import Host

LEAST_COUNT = 3  # a value that fewer rows hold is never stored
_STEPS = 64  # rounding divides a spread into at least this many steps


def blurred(values: Host, counts: Host) -> Host:
    """Move each rare value a third of the way to its nearest neighbour.

    `values` are sorted and distinct. They keep their order, so their quantiles hardly change.
    """
    is_rare = counts < LEAST_COUNT
    if len(values) == 1:
        return np.where(is_rare, 0.0, values)
    thirds = np.diff(values / 3)  # dividing first cannot overflow
    step_up = np.append(thirds, np.inf)
    step_down = np.insert(thirds, 0, np.inf)
    step = np.where(step_up <= step_down, step_up, -step_down)
    return np.where(is_rare, values + step, values)


def rounded_up(values: Host, spread: Host) -> Host:
    """Round values up to a multiple of a power of two that is small beside `spread`."""
    size = np.where(spread > 0, spread, np.maximum(abs(values), 1))
    step = 2.0 ** np.floor(np.log2(size / _STEPS))
    return np.asarray(np.ceil(values / step) * step)
