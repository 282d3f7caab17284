"""scikit-learn estimators. `MLPClassifier` and `MLPRegressor` replace scikit-learn's own."""

from gpunn.sklearn.mlp import MLPClassifier, MLPRegressor
from gpunn.sklearn.tabular import TabularClassifier, TabularRegressor

__all__ = ["MLPClassifier", "MLPRegressor", "TabularClassifier", "TabularRegressor"]

for _name in __all__:  # so that a pickle names only what is public
    globals()[_name].__module__ = __name__
