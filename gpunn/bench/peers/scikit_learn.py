"""scikit-learn's MLP."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.neural_network import MLPClassifier

from gpunn.backend.device import Host
from gpunn.bench.peers import Fit
from gpunn.bench.workloads import Workload


def trainer(work: Workload, X: Host, y: Host, device: str, kind: Any = MLPClassifier) -> Fit:
    settings: dict[str, Any] = {"batch_size": work.batch_size, "max_iter": work.epochs}
    settings |= {"alpha": 0, "n_iter_no_change": np.inf, "random_state": 0}
    if work.recipe == "classic":  # the nearest that it offers
        settings |= {"activation": "logistic", "solver": "sgd", "learning_rate_init": 0.3}
        settings |= {"momentum": 0, "shuffle": False}
    estimator = kind(work.sizes[1:-1], **settings)

    def fit() -> Callable[[], Host]:
        with warnings.catch_warnings(action="ignore"):  # that it has not converged
            return functools.partial(estimator.fit(X, y).predict, X)

    return fit
