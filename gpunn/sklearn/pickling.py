"""Estimators whose pickles say their format, and open in every later release."""

from typing import Any

from sklearn.base import BaseEstimator

from gpunn.model import migrations
from gpunn.storage import FORMAT_VERSION, check_version


class Versioned(BaseEstimator):  # type: ignore[misc]
    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__(), _gpunn_format=FORMAT_VERSION)
        state.pop("_predicts_on", None)  # a pickle must open where there is no GPU
        state.pop("_learner", None)
        state.pop("_checked_settings", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version("This pickle", version := state.pop("_gpunn_format", 1))
        migrations.upgrade_estimator(state, version)
        super().__setstate__(state)  # a parameter that it lacks has its class's default
