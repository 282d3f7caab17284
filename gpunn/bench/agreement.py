"""How far two runs of one job are apart, measured against how much the job learned."""

import math

import numpy as np

from gpunn.backend.device import Host

_ROUNDING = 5e-6  # even a job that learns nothing moves its predictions by this share of their size


def relative_difference(found: Host, expected: Host, untrained: Host) -> float:
    """Return the distance between two predictions, as a share of how far training moved `expected`.

    Against the predictions' own size, a wrong update would pass in any run that learns little.
    """
    expected = expected.astype(np.float64)
    difference = float(np.linalg.norm(found - expected))
    learned = float(np.linalg.norm(expected - untrained) + _ROUNDING * np.linalg.norm(expected))
    if learned == 0:
        return math.inf if difference else 0.0
    return difference / learned
