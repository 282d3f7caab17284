"""The constructor parameters of the MLP estimators, and the values that each may take."""

from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.utils._param_validation import HasMethods, Interval, Options, StrOptions

from gpunn.engines.choose import ENGINES
from gpunn.network.activations import ACTIVATIONS

_COUNT = Interval(Integral, 1, None, closed="left")
_POSITIVE = Interval(Real, 0, None, closed="neither")
_NOT_NEGATIVE = Interval(Real, 0, None, closed="left")
_FRACTION = Interval(Real, 0, 1, closed="left")

CONSTRAINTS: dict[str, list[Any]] = {
    "hidden_layer_sizes": ["array-like", _COUNT],
    "activation": [StrOptions({"logistic", *ACTIVATIONS}), HasMethods(["value"]), callable],
    "solver": [StrOptions({"adam", "sgd", "lbfgs"})],
    "batch_size": [StrOptions({"auto"}), _COUNT],
    "learning_rate": [StrOptions({"constant", "invscaling", "adaptive"})],
    "momentum": [Interval(Real, 0, 1, closed="both")],
    "n_iter_no_change": [_COUNT, Options(Real, {np.inf})],
    "random_state": ["random_state"],
    "verbose": ["verbose"],
    "device": [object],
    "engine": [StrOptions(set(ENGINES))],
    **{name: [_COUNT] for name in ("max_iter", "max_fun")},
    **{name: [_POSITIVE] for name in ("learning_rate_init", "epsilon")},
    **{name: [_NOT_NEGATIVE] for name in ("alpha", "power_t", "tol")},
    **{name: [_FRACTION] for name in ("validation_fraction", "beta_1", "beta_2", "dropout")},
    **{
        name: ["boolean"]
        for name in ("shuffle", "warm_start", "nesterovs_momentum", "early_stopping", "fallback")
    },
}


@dataclass(eq=False, repr=False)
class Parameters:
    """scikit-learn's parameters, with its defaults, and then gpunn's."""

    hidden_layer_sizes: Any = (100,)
    activation: Any = "relu"
    _: KW_ONLY
    solver: str = "adam"
    alpha: float = 0.0001
    batch_size: int | str = "auto"
    learning_rate: str = "constant"
    learning_rate_init: float = 0.001
    power_t: float = 0.5
    max_iter: int = 200
    shuffle: bool = True
    random_state: Any = None
    tol: float = 1e-4
    verbose: bool | int = False
    warm_start: bool = False
    momentum: float = 0.9
    nesterovs_momentum: bool = True
    early_stopping: bool = False
    validation_fraction: float = 0.1
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-8
    n_iter_no_change: float = 10
    max_fun: int = 15000

    device: str = "auto"
    fallback: bool = False
    engine: str = "auto"
    dropout: float = 0.0


@dataclass(eq=False, repr=False)
class LossParameter:
    """A class of its own, since the regressor takes `loss` as its first positional parameter."""

    loss: str = "squared_error"
