"""Drop-in replacements for `sklearn.neural_network`'s estimators."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import column_or_1d
from sklearn.utils._param_validation import StrOptions
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import type_of_target, unique_labels

from gpunn.backend.arrays import on_host
from gpunn.backend.device import CPU, Host
from gpunn.errors import InputError
from gpunn.network import losses, metrics
from gpunn.network.links import LINKS, predictions
from gpunn.sklearn.base import BaseMLP
from gpunn.sklearn.gpu_arrays import scored
from gpunn.sklearn.parameters import CONSTRAINTS, LossParameter
from gpunn.tables.tasks import Task
from gpunn.tables.weights import by_class


@dataclass(eq=False, repr=False)
class MLPClassifier(ClassifierMixin, BaseMLP):  # type: ignore[misc]
    """scikit-learn's `MLPClassifier`, with each of its parameters and fitted attributes.

    Further parameters are `device`, `fallback`, `engine`, `dropout` and `class_weight`, as in
    `gpunn.train`. After fitting, `device_` and `engine_` say what ran.
    """

    _: KW_ONLY
    class_weight: Any = None

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = CONSTRAINTS | {
        "class_weight": [dict, StrOptions({"balanced"}), None]
    }

    @available_if(BaseMLP._has_steps)  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, classes: Any = None) -> Self:
        """One epoch on these rows. The first call must list all the `classes`."""
        classes = on_host(classes)
        if classes is None and not hasattr(self, "classes_"):
            raise InputError("classes must be passed on the first call to partial_fit.")
        if isinstance(self.class_weight, str):
            raise InputError("One chunk cannot balance all the classes. Give class_weight a dict.")
        if not hasattr(self, "classes_"):
            self.classes_ = unique_labels(classes)
        elif classes is not None and not np.array_equal(self.classes_, np.unique(classes)):
            raise InputError(f"classes is {classes}, but was {self.classes_} in an earlier call.")
        return self._fit(X, y, sample_weight, None, incremental=True)

    def predict(self, X: Any) -> Any:
        def labels(z: Host) -> Host:
            if self._is_multilabel:
                return (z > 0).astype(int)
            chosen: Host = self.classes_.take(self._class_numbers(z), mode="clip")
            return chosen

        return self._map(X, labels)

    def predict_proba(self, X: Any) -> Any:
        """A column for each of `classes_`."""
        return self._map(X, self._probabilities)

    def predict_log_proba(self, X: Any) -> Any:
        """Finite even where a probability rounds to 0."""

        def logarithms(z: Host) -> Host:
            probabilities = self._probabilities(z)
            if self._is_multilabel:
                exact = -losses.softplus(-z, np)
            else:
                exact = losses.log_softmax(np.hstack([0 * z, z]) if z.shape[1] == 1 else z, np)
            is_normal = probabilities > np.finfo(z.dtype).smallest_normal
            return np.where(is_normal, np.log(probabilities), exact[:, : len(self.classes_)])

        return self._map(X, logarithms)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        return scored(accuracy_score, y, self.predict(X), sample_weight)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    @property
    def _is_multilabel(self) -> bool:
        return self.out_activation_ == "logistic" and self.n_outputs_ > 1

    @property
    def _task(self) -> Task:  # type: ignore[override]
        return "multilabel" if self._is_multilabel else "classification"

    def _probabilities(self, z: Host) -> Host:
        if len(self.classes_) == 1:
            return np.ones_like(z)
        return np.asarray(predictions(z, self._loss().link, self._task, np))

    def _class_numbers(self, z: Host) -> Host:
        numbers: Host = z.argmax(axis=1) if z.shape[1] > 1 else (z[:, 0] > 0).astype(int)
        return numbers

    def _encode(self, y: Any, *, is_new: bool, incremental: bool) -> tuple[Host, int]:
        if y.ndim == 2 and y.shape[1] == 1:
            y = column_or_1d(y, warn=True)
        if y.ndim == 2 and type_of_target(y) != "multilabel-indicator":
            raise InputError(
                "Multioutput target data is not supported: use a 0/1 column per label."
            )
        # unique_labels also refuses targets that are no classes, but it is slow for small chunks.
        is_known = not is_new and y.ndim == 1 and y.dtype == self.classes_.dtype
        present = np.unique(y) if is_known else unique_labels(y)
        if is_new and not incremental:
            self.classes_ = present
        elif not incremental and set(present) != set(self.classes_):
            raise InputError(
                "warm_start can only be used where `y` has the same classes as in the previous "
                f"call to fit. Previously got {self.classes_}, `y` has {present}"
            )
        elif unknown := sorted(set(present.tolist()) - set(self.classes_.tolist())):
            raise InputError(f"`y` has classes not in `self.classes_`: {unknown}.")
        has_one_label = y.ndim == 1 and len(self.classes_) > 2
        if is_new:
            self.out_activation_ = "softmax" if has_one_label else "logistic"
        elif self._is_multilabel != (y.ndim == 2):
            raise InputError("y must have the form that it had before: labels, or 0/1 columns.")
        if y.ndim == 2:
            return y, y.shape[1]
        return np.searchsorted(self.classes_, y)[:, None], len(
            self.classes_
        ) if has_one_label else 1

    def _loss(self) -> losses.Loss:
        is_softmax = self.out_activation_ == "softmax"
        return losses.CrossEntropy() if is_softmax else losses.BinaryCrossEntropy()

    def _row_weights(self, y: Host, sample_weight: Host | None) -> Host | None:
        if self.class_weight is None:
            return sample_weight
        if self._is_multilabel:
            raise InputError("class_weight has no meaning for multilabel y. Use sample_weight.")
        totals = np.bincount(y[:, 0], sample_weight, len(self.classes_))
        weights = by_class(self.class_weight, self.classes_, totals)[y[:, 0]]
        return weights if sample_weight is None else weights * sample_weight

    def _strata(self, y: Host) -> Host | None:
        return y.astype(bool) if self.n_outputs_ == 1 else None

    def _validation_score(self, z: Host, y: Host, weight: Host) -> float:
        predicted = z > 0 if self._is_multilabel else self._class_numbers(z)[:, None]
        return metrics.accuracy(predicted, y, weight.astype(float), CPU.xp)


@dataclass(eq=False, repr=False)
class MLPRegressor(RegressorMixin, BaseMLP, LossParameter):  # type: ignore[misc]
    """scikit-learn's `MLPRegressor`, with each of its parameters and fitted attributes.

    Further parameters are `device`, `fallback`, `engine` and `dropout`, as in `gpunn.train`.
    After fitting, `device_` and `engine_` say what ran.
    """

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = CONSTRAINTS | {
        "loss": [StrOptions({"squared_error", "poisson"})]
    }

    @available_if(BaseMLP._has_steps)  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """One epoch on these rows."""
        return self._fit(X, y, sample_weight, None, incremental=True)

    def predict(self, X: Any) -> Any:
        values = self._map(X, lambda z: LINKS[self.out_activation_](z, np))
        return values[:, 0] if values.shape[1] == 1 else values

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        return scored(r2_score, y, self.predict(X), sample_weight)

    def _encode(self, y: Any, *, is_new: bool, incremental: bool) -> tuple[Host, int]:
        if y.ndim == 2 and y.shape[1] == 1:
            y = column_or_1d(y, warn=True)
        y = y.astype(np.float64).reshape(len(y), -1)
        if self.loss == "poisson" and y.min() < 0:
            row = (y < 0).any(axis=1).argmax()
            raise InputError(f"y is negative at row {row}, but the Poisson loss needs counts.")
        self.out_activation_ = self._loss().link
        return y, y.shape[1]

    def _loss(self) -> losses.Loss:
        return losses.Poisson() if self.loss == "poisson" else losses.Squared()

    def _validation_score(self, z: Host, y: Host, weight: Host) -> float:
        predicted = LINKS[self.out_activation_](z, np)
        score = metrics.r_squared(predicted.astype(float), y.astype(float), weight, CPU.xp)
        return score if np.isfinite(score) else -np.inf
