"""`gpunn.train`'s default recipe as estimators, which take raw data frames."""

from dataclasses import dataclass, make_dataclass
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import check_array, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from gpunn.auto.api import train
from gpunn.auto.request import OPTIONS, Request
from gpunn.backend.arrays import is_on_gpu, on_host
from gpunn.backend.device import Host, to_host
from gpunn.errors import InputError
from gpunn.model import Model
from gpunn.sklearn.gpu_arrays import beside, outline, scored
from gpunn.sklearn.pickling import Versioned
from gpunn.tables.frames import as_frame, as_record, is_frame
from gpunn.tables.intake import as_array_or_frame, check_row_order
from gpunn.tables.names import column_names
from gpunn.tables.raw_targets import RawTargets
from gpunn.tables.tasks import Task

# fit takes the first three, and the seed is random_state. A communicator cannot be cloned.
_NOT_SHARED = {"sample_weight", "groups", "task", "class_weight", "seed", "comm"}
_DEFAULTS = {name: getattr(Request, name) for name in OPTIONS if name not in _NOT_SHARED}
_Parameters: Any = make_dataclass(
    "Parameters",
    [(name, Any, v) for name, v in (_DEFAULTS | {"progress": False, "random_state": 0}).items()],
    eq=False,
    repr=False,
    kw_only=True,
)


class _Tabular(_Parameters, Versioned):  # type: ignore[misc]
    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.input_tags.string = True
        return tags

    def _train(self, X: Any, y: Any, task: Task, pair: tuple[Any, Any], **by_row: Any) -> None:
        options = self.get_params(deep=False)
        seed = options.pop("random_state")
        # The same call must go on from its checkpoint, so it cannot draw a new seed.
        is_resumable = seed is None and self.checkpoint
        if not (isinstance(seed, Integral) or is_resumable):
            seed = check_random_state(seed).randint(2**31)
        if pair[0] is not None or pair[1] is not None:
            options["validation"] = pair
        table = self._table(X, reset=True)
        self.model_ = train(table, y, task=task, seed=seed, **by_row, **options)

    def _predicted(self, X: Any) -> Host:
        table = self._table(X, reset=False)
        return to_host(self._in_float64().predict(table))

    def _in_float64(self) -> Model:
        """In float32, a row's last digits depend on its neighbours, which scikit-learn forbids."""
        return self.model_._in_float64()

    def _table(self, X: Any, *, reset: bool) -> Any:
        if not reset:
            check_is_fitted(self, "model_")
            if not isinstance(X, np.ndarray | list) and as_record(X) is not None:
                return X  # one row, or columns, by name
        if is_on_gpu(X):
            self._table(outline(X), reset=reset)
            return as_array_or_frame(X, "X")
        is_ours = isinstance(X, list | np.ma.MaskedArray) or as_frame(X) is not None
        table = as_array_or_frame(X, "X") if is_ours else on_host(X)
        if not is_frame(table):
            checks = {"dtype": None, "accept_sparse": "csr", "ensure_all_finite": False}
            table = check_array(table, input_name="X", estimator=self, **checks)
        if reset or not column_names(table):  # with names, the model matches columns itself
            validate_data(self, table, reset=reset, skip_check_array=True)
        return table


@dataclass(eq=False, repr=False, kw_only=True)
class TabularClassifier(ClassifierMixin, _Tabular):  # type: ignore[misc]
    """Parameters are those of `gpunn.train`, with `random_state` for `seed`. See `model_`."""

    class_weight: Any = None

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        X_val: Any = None,
        y_val: Any = None,
    ) -> Self:
        is_declared = str(getattr(y, "dtype", "")) == "category"
        y = column_or_1d(_checked_targets(X, y), warn=True)
        if not is_declared:
            check_classification_targets(y)
        self._train(
            X, y, "classification", (X_val, y_val), sample_weight=sample_weight, groups=groups
        )
        classes = np.asarray(self.model_.classes)  # a start model's may be longer than any in y
        self.classes_ = classes if y.dtype.kind == "U" else classes.astype(y.dtype)
        return self

    def predict(self, X: Any) -> Any:
        return beside(self._predicted(X).astype(self.classes_.dtype), X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        check_row_order(X, sample_weight, "sample_weight")
        return scored(accuracy_score, _checked_targets(X, y), self.predict(X), sample_weight)

    def predict_proba(self, X: Any) -> Any:
        table = self._table(X, reset=False)
        return beside(self._in_float64().predict_proba(table), X)


class TabularRegressor(RegressorMixin, _Tabular):  # type: ignore[misc]
    """Parameters are those of `gpunn.train`, with `random_state` for `seed`. See `model_`."""

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        X_val: Any = None,
        y_val: Any = None,
    ) -> Self:
        if y is None:
            raise InputError("This estimator requires y to be passed, but the target y is None.")
        rules = {"ensure_2d": False, "ensure_all_finite": "allow-nan", "input_name": "y"}
        checked = check_array(_checked_targets(X, y), **rules)
        has_names = column_names(as_frame(y)) and checked.ndim > 1
        self._train(
            X,
            y if has_names else checked,
            "regression",
            (X_val, y_val),
            sample_weight=sample_weight,
            groups=groups,
        )
        return self

    def predict(self, X: Any) -> Any:
        return beside(self._predicted(X), X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        check_is_fitted(self, "model_")
        check_row_order(X, sample_weight, "sample_weight")
        targets = self.model_.fitted.targets
        truth = targets.aligned(RawTargets.of(y, X, len(as_array_or_frame(y, "y"))))
        predicted = targets.best_guess(self._predicted(X)).reshape(truth.shape)
        weight = (
            np.ones(len(truth)) if sample_weight is None else np.asarray(on_host(sample_weight))
        )
        columns = zip(truth.T, predicted.T, (truth == truth).T)
        scores = [r2_score(y[k], p[k], sample_weight=weight[k]) for y, p, k in columns if k.any()]
        return float(np.mean(scores))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


def _checked_targets(X: Any, y: Any) -> Any:
    """`y` as `train` takes it, where scikit-learn's conversions would hide or lose something."""
    if not isinstance(y, list | np.ma.MaskedArray) and as_frame(y) is None:
        return on_host(y)
    raw = RawTargets.of(y, X, len(as_array_or_frame(y, "y")))
    return raw.values[:, 0] if raw.is_flat else raw.values
