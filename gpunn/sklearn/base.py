"""What `MLPClassifier` and `MLPRegressor` share: turning their parameters into a job."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse
from sklearn.base import BaseEstimator
from sklearn.model_selection import train_test_split
from sklearn.utils import assert_all_finite, check_random_state
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from gpunn import devices
from gpunn.arrays import Host, to_host
from gpunn.engines.base import Job, Stacked
from gpunn.engines.choose import Cost, start_engine
from gpunn.errors import DivergenceError, InputError
from gpunn.model.prediction import map_outputs
from gpunn.network.activations import ACTIVATIONS
from gpunn.network.losses import Loss, Squared
from gpunn.network.optimizers import SGD, Adam, Optimizer
from gpunn.network.passes import Network, as_layers, as_parameters
from gpunn.network.step import TrainingStep
from gpunn.sklearn.parameters import CONSTRAINTS, Parameters
from gpunn.sklearn.solvers import Descent, Problem, Resumable, solve_lbfgs
from gpunn.tables.encoding import Encoding
from gpunn.training.divergence import all_finite
from gpunn.training.options import Options
from gpunn.training.safeguards import look_at_ending, watch_over
from gpunn.training.source import BLOCK_BYTES, Source
from gpunn.training.team import Team
from gpunn.training.validation import HeldOut

_NOT_FINITE = (  # scikit-learn's words, which callers match
    "Solver produced non-finite parameter weights. The input data may contain large values and "
    "need to be preprocessed."
)


class BaseMLP(Parameters, BaseEstimator, ABC):  # type: ignore[misc]
    _parameter_constraints: ClassVar[dict[str, list[Any]]] = CONSTRAINTS
    _predicts_on = devices.CPU

    @abstractmethod
    def _encode(self, y: Any, *, is_new: bool, incremental: bool) -> tuple[Host, int]:
        """y as the network takes it, and the number of outputs."""

    @abstractmethod
    def _loss(self) -> Loss: ...

    @abstractmethod
    def _validation_score(self, z: Host, y: Host, weight: Host) -> float: ...

    def _row_weights(self, y: Host, sample_weight: Host | None) -> Host | None:
        return sample_weight

    def _strata(self, y: Host) -> Host | None:
        return None

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, *, X_val: Any = None, y_val: Any = None
    ) -> Self:
        """Train. `X_val` and `y_val` turn early stopping on, with these rows to judge it by."""
        if (X_val is None) != (y_val is None):
            raise InputError("X_val and y_val go together. Pass both, or neither.")
        pair = None if X_val is None else (X_val, y_val)
        return self._fit(X, y, sample_weight, pair, incremental=False)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coefs_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        state.pop("_predicts_on", None)  # a pickle must open where there is no GPU
        return state

    def _has_steps(self) -> bool:
        if self.solver == "lbfgs":
            raise AttributeError('partial_fit needs solver="adam" or "sgd", not "lbfgs".')
        return True

    def _fit(self, X: Any, y: Any, sample_weight: Any, pair: Any, *, incremental: bool) -> Self:
        before = dict(self.__dict__)
        try:
            self._learn(X, y, sample_weight, pair, incremental=incremental)
        except Exception as error:  # a failed fit leaves the old model, or none
            self.__dict__.clear()
            self.__dict__.update(before)
            if isinstance(error, DivergenceError) and "finite" in str(error):
                error.args = (f"{error} {_NOT_FINITE}",)
            raise
        return self

    def _learn(self, X: Any, y: Any, sample_weight: Any, pair: Any, *, incremental: bool) -> None:
        self._validate_params()
        if incremental and self.early_stopping:
            raise InputError("partial_fit does not support early_stopping=True.")
        if self.solver == "lbfgs" and (self.dropout or pair):
            raise InputError('dropout and X_val need solver="adam" or "sgd", not "lbfgs".')
        hidden = Options.checked({"hidden": np.ravel(self.hidden_layer_sizes).tolist()}).hidden
        devices.select(self.device, fallback=self.fallback, worth_a_gpu=False)
        is_new = not (hasattr(self, "coefs_") and (incremental or self.warm_start))
        X, y = self._checked(X, y, reset=is_new)
        y, self.n_outputs_ = self._encode(y, is_new=is_new, incremental=incremental)
        if sample_weight is not None:
            sample_weight = _check_sample_weight(sample_weight, X, ensure_non_negative=True)

        dtype = (X if is_new else np.asarray(self.coefs_[0])).dtype
        dtype = "float32" if dtype == np.float32 and self.solver != "lbfgs" else "float64"
        sizes = (X.shape[1], *hidden, self.n_outputs_)
        self._seed(is_new)
        if is_new:
            self._begin(sizes, dtype)
        elif [np.shape(w) for w in self.coefs_] != list(pairwise(sizes)):
            raise InputError(
                f"coefs_ do not fit layers of {sizes}. Fit afresh, with no warm start."
            )
        weight = self._row_weights(y, sample_weight)
        if weight is not None:  # a batch of denormal weights would have no reciprocal
            weight = np.where(weight < np.finfo(dtype).tiny, 0, weight).astype(dtype)
        examples = X, y.astype(dtype), weight
        self._solve(examples, pair, sizes, incremental)

    def _checked(self, X: Any, y: Any, *, reset: bool) -> tuple[Any, Any]:
        floats, sparse = (np.float64, np.float32), scipy.sparse.issparse(X)
        checks = {"dtype": floats, "accept_sparse": "csr", "ensure_all_finite": sparse}
        X, y = validate_data(self, X, y, multi_output=True, reset=reset, **checks)
        return X, y.toarray() if scipy.sparse.issparse(y) else y

    def _seed(self, is_new: bool) -> None:
        if self.random_state is not None:
            self._random_state = check_random_state(self.random_state)
        elif is_new or not hasattr(self, "_random_state"):  # our own, so that a pickle carries it
            self._random_state = np.random.RandomState(check_random_state(None).randint(2**31))

    def _begin(self, sizes: tuple[int, ...], dtype: str) -> None:
        """Start as scikit-learn does, drawing the same numbers in the same order."""
        Cost(sizes, 1, 1).require_memory(np.dtype(dtype).itemsize, devices.CPU)
        self.coefs_, self.intercepts_ = [], []
        for shape in pairwise(sizes):
            bound = math.sqrt((2 if self.activation in ("logistic", "sigmoid") else 6) / sum(shape))
            draw = partial(self._random_state.uniform, -bound, bound)
            self.coefs_.append(draw(shape).astype(dtype))
            self.intercepts_.append(draw(shape[1]).astype(dtype))
        self.n_layers_, self.n_iter_, self.t_ = len(sizes), 0, 0
        for name in "loss_curve_", "validation_scores_", "best_loss_", "_resumable":
            self.__dict__.pop(name, None)

    def _solve(self, examples: Any, pair: Any, sizes: tuple[int, ...], incremental: bool) -> None:
        X, y, weight = examples
        rows, held = self._split(y, is_needed=not pair)
        batch = self._batch(len(rows), X)
        cost = Cost(sizes, batch, 1)
        steps = (1 if incremental else self.max_iter) * -(-len(rows) // batch)
        device = devices.select(
            self.device, fallback=self.fallback, worth_a_gpu=cost.repays_a_gpu(steps)
        )
        with devices.using(device):
            cost.require_memory(y.itemsize, device)
            source = _source(X, y, weight, device)
            if not (incremental and hasattr(self, "_resumable")):
                self._resumable = Resumable()
            step, job = self._job(batch, y, may_be_empty=weight is not None and not weight.all())
            engine = start_engine(
                job, self.engine, device, None, cost.repays_compiling(steps, device)
            )
            self.device_ = self._predicts_on = device
            self.engine_ = engine.name
            advice = (
                f"Lower learning_rate_init, now {self.learning_rate_init:g}, or scale the data."
            )
            watch = watch_over(step, job.parameters, source, rows, advice, Team())
            divisor = sizes[-1] if isinstance(step.loss, Squared) else 1
            problem = Problem(engine, step, source, rows, watch, self.alpha, divisor)
            if self.solver == "lbfgs":
                solve_lbfgs(self, problem)
                self._keep(engine.read(job.parameters))
                return
            validate = self._validator(problem, held, pair)
            self._descend(problem, validate, cost.steps_per_call(engine.name, device), incremental)

    def _split(self, y: Host, *, is_needed: bool) -> tuple[Host, Host]:
        rows = np.arange(len(y), dtype=np.int32)
        if not (is_needed and self.early_stopping and self.solver != "lbfgs"):
            return rows, rows[:0]
        rows, held = train_test_split(
            rows,
            test_size=self.validation_fraction,
            random_state=self._random_state,
            stratify=self._strata(y),
        )
        if len(held) < 2:
            raise InputError("The validation set is too small. Raise validation_fraction.")
        return rows, held

    def _batch(self, rows: int, X: Any) -> int:
        if self.solver == "lbfgs":  # any size gives the same sum
            batches = -(-rows // max(1, min(8192, BLOCK_BYTES // (8 * X.shape[1]))))
            return -(-rows // batches) if batches else rows
        if self.batch_size != "auto" and int(self.batch_size) > rows:
            warnings.warn(f"batch_size is clipped to the {rows} training rows.", stacklevel=2)
        return min(rows, 200 if self.batch_size == "auto" else int(self.batch_size))

    def _network(self) -> Network:
        name = "sigmoid" if self.activation == "logistic" else self.activation
        return Network(ACTIVATIONS[name]() if isinstance(name, str) else name, len(self.coefs_))

    def _layers(self, dtype: Any) -> list[tuple[Host, Host]]:
        pairs = zip(self.coefs_, self.intercepts_)
        return [(np.asarray(w, dtype), np.asarray(b, dtype)) for w, b in pairs]

    def _job(self, batch: int, y: Host, *, may_be_empty: bool) -> tuple[TrainingStep, Job]:
        optimizer: Optimizer = SGD(float(self.momentum), self.nesterovs_momentum)
        if self.solver == "adam":
            settings = float(self.beta_1), float(self.beta_2), float(self.epsilon)
            optimizer = Adam(*settings, epsilon_after_correction=False)
        step = TrainingStep(
            self._network(),
            self._loss(),
            optimizer,
            dropout=float(self.dropout),
            penalised=self.alpha > 0,
            may_be_empty=may_be_empty,
        )
        parameters = {name: a[None] for name, a in as_parameters(self._layers(y.dtype)).items()}
        state = step.start(parameters, np)
        if state.keys() == self._resumable.state.keys():  # or else the solver has been changed
            state = self._resumable.state
        state = state | {"l2": np.full((1, 1, 1), self.alpha, y.dtype)}
        return step, Job(step, parameters, state, batch, len(self.coefs_[0]), y.shape[1])

    def _validator(
        self, problem: Problem, rows: Host, pair: Any
    ) -> Callable[[Stacked], float] | None:
        source, engine = problem.source, problem.engine
        if pair:
            X, y = self._checked(*pair, reset=False)
            y = self._encode(y, is_new=False, incremental=True)[0].astype(source.y.dtype)
            source, rows = _source(X, y, None, source.device), np.arange(len(y))
        if not len(rows):
            return None
        held = HeldOut(
            problem.step.network.outputs,
            engine.job.parameters,
            source,
            [rows],
            epochs=self.max_iter,
            may_compile=engine.name == "compiled",
        )
        return lambda p: self._validation_score(held.outputs(p, 0), held.y[0], held.weight[0][:, 0])

    def _descend(
        self,
        problem: Problem,
        validate: Callable[[Stacked], float] | None,
        steps_per_call: int,
        incremental: bool,
    ) -> None:
        # An earlier best score was on other rows, and would shut this run's weights out.
        if validate or getattr(self, "best_loss_", None) is None:
            self._no_improvement_count = 0
            self.best_loss_ = None if validate else np.inf
            self.best_validation_score_ = -np.inf if validate else None
        self.loss_curve_: list[float] = getattr(self, "loss_curve_", [])
        scores = getattr(self, "validation_scores_", None) or []
        self.validation_scores_: list[float] | None = scores if validate else None

        engine, descent = problem.engine, Descent(self, problem, validate)
        try:
            descent.solve(steps_per_call, incremental=incremental)
        except KeyboardInterrupt:
            if all_finite(latest := descent.best or engine.read(engine.job.parameters)):
                self._keep(latest)
            raise
        latest = look_at_ending(
            engine, problem.step, problem.source, [problem.rows], problem.watch, Team()
        )
        self._keep(descent.best or latest)
        self._resumable.state = engine.read(name for name in engine.job.state if name != "l2")

    def _keep(self, parameters: Stacked) -> None:
        layers = as_layers({name: array[0] for name, array in parameters.items()})
        self.coefs_, self.intercepts_ = [w for w, _ in layers], [b for _, b in layers]

    def _map(self, X: Any, finish: Callable[[Host], Host]) -> Host:
        """What `finish` makes of the raw outputs, from whatever `coefs_` holds now."""
        check_is_fitted(self)
        X = validate_data(self, X, accept_sparse="csr", dtype=(np.float64, np.float32), reset=False)
        dtype = np.result_type(X.dtype, np.asarray(self.coefs_[0]).dtype).name
        with devices.using(self._predicts_on):
            outputs = map_outputs(
                self._network(),
                [self._layers(dtype)],
                Encoding.as_given(X.shape[1], dtype),
                X,
                self._predicts_on,
                lambda outputs: finish(to_host(outputs[0])),
            )
        return to_host(outputs)


def _source(X: Any, y: Host, weight: Host | None, device: str) -> Source:
    try:
        return Source(X, Encoding.as_given(X.shape[1], y.dtype.name), y, weight, device)
    except InputError:
        assert_all_finite(X, input_name="X")  # in scikit-learn's words, once our faster check fails
        raise
