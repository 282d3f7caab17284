"""scikit-learn estimators. `MLPClassifier` and `MLPRegressor` replace scikit-learn's own."""

from gpunn.public import pickle_by_public_name
from gpunn.sklearn.mlp import MLPClassifier, MLPRegressor
from gpunn.sklearn.tabular import TabularClassifier, TabularRegressor

__all__ = ["MLPClassifier", "MLPRegressor", "TabularClassifier", "TabularRegressor"]

pickle_by_public_name(__name__, [globals()[name] for name in __all__])
