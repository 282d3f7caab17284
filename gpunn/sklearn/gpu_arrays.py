"""Arrays on a GPU, which scikit-learn's own checks and metrics cannot read."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpunn.backend.arrays import adopt, like
from gpunn.backend.device import Host, to_host
from gpunn.tables.intake import as_table

_ON_CUDA = 2  # DLPack's kDLCUDA


def is_on_gpu(data: Any) -> bool:
    return (
        hasattr(type(data), "__cuda_array_interface__") and data.__dlpack_device__()[0] == _ON_CUDA
    )


def on_host(data: Any) -> Any:
    return to_host(adopt(data)) if is_on_gpu(data) else data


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
