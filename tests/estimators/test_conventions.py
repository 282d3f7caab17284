import pandas as pd
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from gpunn.sklearn import MLPClassifier, MLPRegressor, TabularClassifier, TabularRegressor
from tests.helpers import DATA, blobs, curve

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
# With these, tabular and smooth still race. linear is checked on its own.
QUICK = {"hidden": 8, "epochs": 6, "learning_rate": 0.05, "engine": "eager"}
QUICK_MLP = {"hidden_layer_sizes": (8,), "max_iter": 30, "learning_rate_init": 0.03}


def excepted(estimator):
    names = [f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")]
    is_tabular = type(estimator).__name__.startswith("Tabular")
    return dict.fromkeys(names if is_tabular else (), "repeating rows changes which are held out")


@parametrize_with_checks(
    [
        MLPClassifier(**QUICK_MLP),
        MLPRegressor(**QUICK_MLP),
        TabularClassifier(**QUICK),
        TabularRegressor(**QUICK),
        TabularRegressor(recipe="linear", members=2),
    ],
    expected_failed_checks=excepted,
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("estimator", "data"),
    [
        (MLPClassifier(learning_rate_init=0.01, random_state=0), blobs),
        (MLPRegressor(learning_rate_init=0.01, random_state=0), curve),
        (TabularClassifier(hidden=32, recipe="tabular", epochs=40), blobs),
        (TabularRegressor(hidden=32, recipe="smooth", epochs=200), curve),
    ],
)
def test_in_a_pipeline_searched_in_parallel(estimator, data):
    pipeline = make_pipeline(StandardScaler(), estimator)
    grid = {f"{pipeline.steps[1][0]}__dropout": [0.0, 0.1]}
    assert GridSearchCV(pipeline, grid, cv=2, n_jobs=2).fit(*data()).best_score_ > 0.85
    if data is blobs:
        assert CalibratedClassifierCV(estimator, cv=2).fit(*data()).score(*data(seed=1)) > 0.95


def test_raw_frames():
    X = pd.read_csv(DATA / "penguins.csv").sample(frac=1, random_state=0)
    y, model = X.pop("species"), TabularClassifier(hidden=32, recipe="tabular")
    assert cross_val_score(model, X, y, cv=2).min() > 0.95
    assert model.fit(X, y).feature_names_in_.tolist() == list(X)
    assert (model.predict(X.iloc[:, ::-1]) == model.predict(X)).all()
