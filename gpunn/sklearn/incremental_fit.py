"""`partial_fit`, on a learner's compiled step. It is called often, so it repeats no slow check."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.utils import assert_all_finite

from gpunn.backend.arrays import on_host
from gpunn.backend.device import CPU, Device, device_of, to_host
from gpunn.backend.selection import beside_rows, select
from gpunn.network.guarded_step import GuardedStep
from gpunn.network.network import perceptron
from gpunn.network.training_aids import with_aids
from gpunn.nn.learner_state import LearnerState, Placement
from gpunn.nn.own_parts import check_own_layers
from gpunn.sklearn.descent import Descent
from gpunn.training.dataset import Examples

_SCALARS = {str, int, float, bool, type(None)}


def settings_of(estimator: Any) -> list[Any]:
    """Every parameter, in a form that is equal for as long as none has changed."""
    values = map(vars(estimator).get, estimator._parameter_constraints)
    return [
        (type(value), value) if type(value) in _SCALARS else repr([value, _attributes(value)])
        for value in values
    ]


def are_plain(estimator: Any, X: Any, y: Any) -> bool:
    """Whether scikit-learn's checks would change nothing."""
    if not (type(X) is type(y) is np.ndarray) or hasattr(estimator, "feature_names_in_"):
        return False
    has_shapes = y.ndim in (1, 2) and y.size > 0 and X.shape == (len(y), estimator.n_features_in_)
    return has_shapes and X.dtype.char in "fd" and y.dtype.kind in "biufU"


def take_one_epoch(estimator: Any, examples: Examples, sizes: tuple[int, ...]) -> None:
    X, y, home = examples.table, examples.y, device_of(examples.table)
    batch = estimator._batch(len(y), X)
    if estimator._learner is None or estimator._learner[:2] != (sizes, y.dtype):
        estimator._learner = sizes, y.dtype, _new_learner(estimator, sizes, y.dtype, batch, home)
    learner = estimator._learner[2]
    device = estimator._predicts_on = learner.placement.device
    if home != CPU and device.gpu is None:
        examples = replace(examples, table=to_host(X))
    with home.current():
        _require_finite("X", X)
        _require_finite("y", y)
        Descent(estimator, np.arange(len(y))).take_one_epoch(learner, examples, batch)
    estimator.device_, estimator.engine_ = str(device), learner.stepper.name


@np.errstate(all="ignore")
def _require_finite(name: str, array: Any) -> None:
    """In scikit-learn's words, once a quicker look has failed."""
    if not math.isfinite(array.sum()):
        assert_all_finite(on_host(array), input_name=name)


def _new_learner(
    estimator: Any, sizes: tuple[int, ...], dtype: Any, batch: int, home: Device
) -> LearnerState:
    wanted = beside_rows(estimator.device, home)
    device = select(wanted, fallback=estimator.fallback, worth_a_gpu=False)
    network = perceptron(sizes, estimator._activation())
    check_own_layers(network)
    network = with_aids(network, multiplies_inputs=False, has_dropout=bool(estimator.dropout))
    settings = {"learning_rate": 1, "l2": estimator.alpha, "dropout": estimator.dropout}
    variables = {name: np.full((1, 1), value, dtype) for name, value in settings.items() if value}
    step = GuardedStep.of(network, estimator._loss(), estimator._optimizer())
    return LearnerState(step, variables, Placement(device, estimator.engine, None, batch))


def _attributes(value: Any) -> Any:
    return getattr(value, "__dict__", None)
