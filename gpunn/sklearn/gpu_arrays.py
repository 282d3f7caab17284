"""Arrays on a GPU, which scikit-learn's own checks and metrics cannot read."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpunn.backend.arrays import is_on_gpu, like, on_host
from gpunn.backend.device import Host
from gpunn.tables.intake import as_table


def beside(result: Host, X: Any) -> Any:
    """Numbers go to the GPU that `X` is on, if it is on one."""
    return like(result, X) if is_on_gpu(X) else np.asarray(result)


def outline(X: Any) -> Any:
    """For scikit-learn to check in place of `X`: its shape and dtype, with no cells to copy."""
    table = as_table(X)
    dtype = np.float32 if table.dtype == np.float32 else np.float64
    return np.broadcast_to(np.zeros((), dtype), table.shape)


def scored(metric: Callable[..., Any], y: Any, predicted: Any, weights: Any) -> float:
    return float(metric(on_host(y), on_host(predicted), sample_weight=on_host(weights)))
