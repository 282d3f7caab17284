"""Small jobs that between them use every kind of compiled kernel, compared with NumPy."""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gpunn import nn
from gpunn.auto.api import train
from gpunn.bench.agreement import relative_difference
from gpunn.bench.contests import describe_failure
from gpunn.bench.workloads import Workload
from gpunn.errors import GpunnWarning

_TOLERANCE = 0.02  # predictions may differ by this share of what training changed in them
_BLOCK = nn.Residual(nn.LayerNorm(), nn.Dense(48), nn.Activation("gelu"), nn.Dense(40))
_LAYERS = [nn.Embedding([9], 6), nn.Dense(40), _BLOCK, nn.Dropout(0.1)]
_JOBS: dict[str, tuple[Workload, dict[str, Any]]] = {
    "a tiny network": (Workload(120, (4, 5, 3), 120, 20, "classic"), {}),
    "an ensemble": (Workload(600, (13, 50, 33, 3), 100, 2, "tabular"), {"members": 3}),
    "other layers": (Workload(600, (13, 3), 100, 2), {"hidden": None, "layers": _LAYERS}),
    "float64": (Workload(600, (37, 101, 5), 128, 2), {"dtype": "float64"}),
    "wide layers": (Workload(1024, (600, 1024, 10), 512, 2), {}),
}


class Check(NamedTuple):
    job: str
    device: str
    problem: str | None  # None if it passed


def self_check(device: str) -> Iterator[Check]:
    for name, (work, options) in _JOBS.items():
        try:
            # Such short runs warn that they have learned little.
            with warnings.catch_warnings(action="ignore", category=GpunnWarning):
                error = _error(work, options, device)
            problem = None if error <= _TOLERANCE else f"it differs from NumPy's by {error:.0%}"
        except Exception as failure:  # the other jobs may still tell something
            problem = describe_failure(failure)
        yield Check(name, device, problem)


def _error(work: Workload, options: dict[str, Any], device: str) -> float:
    X, y = work.data()
    X[:, 0] = np.arange(len(X)) % 9  # these may be ids

    def predictions(**more: Any) -> Any:
        return train(X, y, progress=False, **work.options | options | more).predict_proba(X)

    found = predictions(device=device, engine="compiled")
    expected = predictions(device="cpu", engine="eager")
    untrained = predictions(device="cpu", engine="eager", epochs=1, learning_rate=1e-30)
    return relative_difference(found, expected, untrained)
