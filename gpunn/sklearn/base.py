"""What `MLPClassifier` and `MLPRegressor` share: turning their parameters into a `Config`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse
from sklearn.model_selection import train_test_split
from sklearn.utils import assert_all_finite, check_random_state
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from gpunn.backend.arrays import adopt, is_on_gpu, on_host
from gpunn.backend.device import CPU, Host, device_of, to_host
from gpunn.backend.selection import device_name, select
from gpunn.engines.choose import Cost
from gpunn.engines.integers import ceil_div
from gpunn.errors import DivergenceError, InputError, warn
from gpunn.model.prediction import map_outputs
from gpunn.network.losses import Loss
from gpunn.network.network import perceptron
from gpunn.network.optimizers import SGD, Adam, Optimizer
from gpunn.network.own import as_activation
from gpunn.sklearn import incremental_fit
from gpunn.sklearn.descent import Descent
from gpunn.sklearn.gpu_arrays import beside, outline
from gpunn.sklearn.lbfgs import solve_lbfgs
from gpunn.sklearn.parameters import CONSTRAINTS, Parameters
from gpunn.sklearn.pickling import Versioned
from gpunn.tables.encoding import Encoding
from gpunn.tables.targets import Targets
from gpunn.tables.tasks import Task
from gpunn.training import checks, signals
from gpunn.training.config import Config
from gpunn.training.dataset import Dataset, Examples
from gpunn.training.source import BLOCK_BYTES
from gpunn.training.trainer import Trainer

_NOT_FINITE = (  # scikit-learn's words, which callers match
    "Solver produced non-finite parameter weights. The input data may contain large values and "
    "need to be preprocessed."
)


class BaseMLP(Parameters, Versioned, ABC):
    _parameter_constraints: ClassVar[dict[str, list[Any]]] = CONSTRAINTS
    _predicts_on = CPU
    _task: Task = "regression"
    # What partial_fit keeps only to save time. It holds no state that the next call needs.
    _checked_settings: Any = None
    _learner: Any = None
    _random_state: Any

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
            if isinstance(error, DivergenceError):
                advice = f"Lower learning_rate_init, now {self.learning_rate_init:g}, or scale X."
                error.args = (
                    f"{error} {advice if error.is_finite else f'{advice} {_NOT_FINITE}'}",
                )
            raise
        return self

    def _learn(self, X: Any, y: Any, sample_weight: Any, pair: Any, *, incremental: bool) -> None:
        settings = incremental_fit.settings_of(self) if incremental else None
        if settings is None or settings != self._checked_settings:
            self._check_parameters(pair, incremental=incremental)
            self._checked_settings, self._learner = settings, None
        hidden = self._hidden
        is_new = not (hasattr(self, "coefs_") and (incremental or self.warm_start))
        if not (incremental and not is_new and incremental_fit.are_plain(self, X, y)):
            X, y = self._checked(X, y, reset=is_new)
        y, self.n_outputs_ = self._encode(y, is_new=is_new, incremental=incremental)
        if sample_weight is not None:
            sample_weight = _check_sample_weight(
                on_host(sample_weight), outline(X) if is_on_gpu(X) else X, ensure_non_negative=True
            )

        dtype = (X if is_new else np.asarray(self.coefs_[0])).dtype
        dtype = "float32" if dtype == np.float32 and self.solver != "lbfgs" else "float64"
        sizes = (X.shape[1], *hidden, self.n_outputs_)
        self._seed(is_new)
        if is_new:
            self._begin(sizes, dtype)
        shapes = [np.shape(array) for array in (*self.coefs_, *self.intercepts_)]
        if shapes != [*pairwise(sizes), *zip(sizes[1:])]:
            raise InputError(
                f"coefs_ do not fit layers of {sizes}, or intercepts_ do not. Fit afresh, with no "
                "warm start."
            )
        weight = self._row_weights(y, sample_weight)
        if weight is not None:  # a batch of denormal weights would have no reciprocal
            weight = np.where(weight < np.finfo(dtype).tiny, 0, weight).astype(dtype)
        if not incremental:
            self.__dict__.pop("_solver", None)
        encoding = Encoding.as_given(X.shape[1], np.dtype(dtype).name)
        examples = Examples(X, encoding, y.astype(dtype), weight)
        if incremental:
            incremental_fit.take_one_epoch(self, examples, sizes)
        else:
            self._solve(examples, pair, hidden)

    def _check_parameters(self, pair: Any, *, incremental: bool) -> None:
        self._validate_params()
        if incremental and self.early_stopping:
            raise InputError("partial_fit does not support early_stopping=True.")
        if self.solver == "lbfgs" and (self.dropout or pair):
            raise InputError('dropout and X_val need solver="adam" or "sgd", not "lbfgs".')
        self._hidden = checks.widths("hidden", np.ravel(self.hidden_layer_sizes).tolist())
        select(self.device, fallback=self.fallback, worth_a_gpu=False)

    def _checked(self, X: Any, y: Any, *, reset: bool) -> tuple[Any, Any]:
        if is_on_gpu(X):  # its cells are checked as they are encoded
            return adopt(X), self._checked(outline(X), y, reset=reset)[1]
        floats, sparse = (np.float64, np.float32), scipy.sparse.issparse(X)
        rules = {"dtype": floats, "accept_sparse": "csr", "ensure_all_finite": sparse}
        X, y = validate_data(self, on_host(X), on_host(y), multi_output=True, reset=reset, **rules)
        return X, y.toarray() if scipy.sparse.issparse(y) else y

    def _seed(self, is_new: bool) -> None:
        if isinstance(self.random_state, Integral) and self._learner:
            self._random_state.seed(self.random_state)  # making a new one is slow
        elif self.random_state is not None:
            self._random_state = check_random_state(self.random_state)
        elif is_new or not hasattr(self, "_random_state"):  # our own, so that a pickle carries it
            self._random_state = np.random.RandomState(check_random_state(None).randint(2**31))

    def _begin(self, sizes: tuple[int, ...], dtype: str) -> None:
        """Start as scikit-learn does, drawing the same numbers in the same order."""
        Cost(sizes, sum(a * b for a, b in pairwise(sizes))).require_memory(
            np.dtype(dtype).itemsize, CPU
        )
        self.coefs_: list[Host] = []
        self.intercepts_: list[Host] = []
        for shape in pairwise(sizes):
            bound = math.sqrt((2 if self.activation in ("logistic", "sigmoid") else 6) / sum(shape))
            draw = partial(self._random_state.uniform, -bound, bound)
            self.coefs_.append(draw(shape).astype(dtype))
            self.intercepts_.append(draw(shape[1]).astype(dtype))
        self.n_layers_, self.n_iter_, self.t_ = len(sizes), 0, 0
        for name in "loss_curve_", "validation_scores_", "best_loss_", "_solver":
            self.__dict__.pop(name, None)

    def _solve(self, examples: Examples, pair: Any, hidden: tuple[int, ...]) -> None:
        dtype = examples.y.dtype.name
        rows, held = self._split(examples.y, is_needed=not pair)
        if pair:
            X, y = self._checked(*pair, reset=False)
            y, _ = self._encode(y, is_new=False, incremental=True)
            pair = Examples(X, examples.encoding, y.astype(dtype), None)
            held = np.arange(len(y), dtype=np.int32)
        targets = Targets(self._task, examples.y.shape[1], False, dtype, None)
        descent = Descent(self, rows)
        config = Config(
            **{name: getattr(self, name) for name in ("fallback", "engine", "dropout")},
            device=device_name(self.device),
            hidden=hidden,
            outputs=self.n_outputs_,
            activation=self._activation(),
            weights=checks.GivenWeights(self._weights(dtype), None),
            loss=self._loss(),
            l2=self.alpha,
            least_batch_weight=0,
            optimizer=self._optimizer(),
            learning_rate=self.learning_rate_init,
            schedule=descent,
            epochs=self.max_iter,
            batch_size=self._batch(len(rows), examples.table),
            row_order=descent.next_rows,
            scorer=descent.score,
            logs_each_step=True,
            seed=self._random_state.randint(2**31) if self.dropout else 0,
            dtype=dtype,
            progress=False,
        )
        try:
            trainer = Trainer(
                config, Dataset(examples, [rows], [held], pair, examples.encoding, targets)
            )
        except InputError:  # in scikit-learn's words, once our faster check fails
            for given in filter(None, (examples, pair)):
                assert_all_finite(on_host(given.table), input_name="X")
            raise
        self._predicts_on, self.engine_ = trainer.plan.device, trainer.engine.name
        self.device_ = str(trainer.plan.device)
        try:
            with trainer.plan.device.current(), signals.handled():
                if self.solver == "lbfgs":
                    solve_lbfgs(self, trainer)
                else:
                    descent.solve(trainer)
        finally:  # on Ctrl-C too
            weights = trainer.plan.network.weights(trainer.outcome.members()[0].parameters)
            self.coefs_, self.intercepts_ = map(list, zip(*weights))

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
            batches = ceil_div(rows, max(1, min(8192, BLOCK_BYTES // (8 * X.shape[1]))))
            return ceil_div(rows, batches) if batches else rows
        if self.batch_size != "auto" and int(self.batch_size) > rows:
            warn(f"batch_size is clipped to the {rows} training rows.", UserWarning)
        return min(rows, 200 if self.batch_size == "auto" else int(self.batch_size))

    def _activation(self) -> Any:
        name = "sigmoid" if self.activation == "logistic" else self.activation
        return as_activation(name)

    def _optimizer(self) -> Optimizer:
        if self.solver == "adam":
            settings = float(self.beta_1), float(self.beta_2), float(self.epsilon)
            return Adam(*settings, epsilon_after_correction=False)
        return SGD(float(self.momentum), self.nesterovs_momentum)

    def _weights(self, dtype: Any) -> list[tuple[Host, Host]]:
        pairs = zip(self.coefs_, self.intercepts_)
        return [(np.asarray(w, dtype), np.asarray(b, dtype)) for w, b in pairs]

    def _map(self, X: Any, finish: Callable[[Host], Host]) -> Any:
        """What `finish` makes of the raw outputs, from whatever `coefs_` holds now."""
        check_is_fitted(self)
        rules = {"accept_sparse": "csr", "dtype": (np.float64, np.float32), "reset": False}
        if is_on_gpu(X):
            checked = validate_data(self, outline(X), ensure_all_finite=False, **rules)
            table = self._predicts_on.beside(adopt(X))
        else:
            table = checked = validate_data(self, on_host(X), **rules)
        inputs, device = table.shape[1], self._predicts_on
        dtype = np.result_type(checked.dtype, np.asarray(self.coefs_[0]).dtype).name
        network = perceptron([inputs, *map(len, self.intercepts_)], self._activation())
        job = network, [network.named(self._weights(dtype))], Encoding.as_given(inputs, dtype)
        with (device_of(table) if device == CPU else device).current():
            return beside(map_outputs(*job, table, device, lambda x, z: finish(to_host(z[0]))), X)
