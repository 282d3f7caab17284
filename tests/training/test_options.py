"""`metric`, and one list of options for every way in."""

import inspect

import numpy as np
import pytest
from sklearn import metrics

import gpunn
from gpunn.sklearn import TabularClassifier, TabularRegressor
from tests.helpers import blobs, curve, flat

NOISY = {"hidden": 32, "epochs": 25, "batch_size": 32, "learning_rate": 0.02, "dtype": "float64"}


def data(task, seed):
    X, y = curve(150, seed=seed)
    y = y + np.random.default_rng(seed + 9).normal(size=150)
    return X, y * 100 if task == "regression" else np.array(["a", "b", "c"])[
        np.digitize(y, [0.5, 1.5])
    ]


@pytest.mark.parametrize("engine", ["eager", "compiled"])
@pytest.mark.parametrize(
    ("metric", "task", "expected"),
    [
        ("error", "classification", lambda m, X, y: 1 - m.score(X, y)),
        (
            "auc",
            "classification",
            lambda m, X, y: 1 - metrics.roc_auc_score(y, m.predict_proba(X), multi_class="ovr"),
        ),
        (
            "balanced_error",
            "classification",
            lambda m, X, y: 1 - metrics.balanced_accuracy_score(y, m.predict(X)),
        ),
        (
            metrics.log_loss,
            "classification",
            lambda m, X, y: metrics.log_loss(y, m.predict_proba(X)),
        ),
        ("rmse", "regression", lambda m, X, y: metrics.root_mean_squared_error(y, m.predict(X))),
        ("mae", "regression", lambda m, X, y: metrics.mean_absolute_error(y, m.predict(X))),
        (metrics.max_error, "regression", lambda m, X, y: metrics.max_error(y, m.predict(X))),
    ],
)
def test_the_metric_picks_the_epoch(engine, metric, task, expected):
    pair, options = data(task, 1), NOISY | {"recipe": "plain", "engine": engine}
    options["learning_rate"] *= 20 if task == "regression" else 1
    model = gpunn.train(*data(task, 0), validation=pair, metric=metric, **options)
    scores = model.history["validation_metric"]
    assert model.engine == engine and scores[model.best_epoch - 1] == min(scores) < scores[-1]
    assert min(scores) == pytest.approx(expected(model, *pair), rel=1e-9)


def test_a_function_gets_targets_in_the_users_units():
    pair = data("regression", 1)
    model = gpunn.train(*data("regression", 0), validation=pair, metric=metrics.max_error, **NOISY)
    expected = metrics.max_error(pair[1], model.predict(pair[0]))
    assert min(model.history["validation_metric"]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "rmse"}, "does not suit classification"),
        ({"metric": "AUC"}, "Did you mean 'auc'"),
        ({"metric": "auc", "validation": 0}, "needs rows to judge by"),
    ],
)
def test_a_metric_that_cannot_work_is_refused(options, message):
    with pytest.raises(gpunn.InputError, match=message):
        gpunn.train(*blobs(), **options)


def test_every_option_is_in_the_help_and_in_the_estimators():
    options = set(inspect.signature(gpunn.train).parameters) - {"X", "y"}
    assert len(options) > 30 and all(
        f"\n        {name}: " in gpunn.train.__doc__ for name in options
    )
    elsewhere = {"sample_weight", "groups", "task", "seed", "comm"}
    assert set(TabularClassifier().get_params()) == options - elsewhere | {"random_state"}
    assert set(TabularClassifier().get_params()) - set(TabularRegressor().get_params()) == {
        "class_weight"
    }
    chosen = {
        "optimizer": "nesterov",
        "schedule": "linear",
        "shuffle": False,
        "metric": "mae",
    } | NOISY
    estimator = TabularRegressor(**chosen).fit(*curve())
    np.testing.assert_array_equal(flat(estimator.model_), flat(gpunn.train(*curve(), **chosen)))


def test_input_penalty_mutes_idle_inputs():
    X = np.random.default_rng(0).normal(size=(100, 20))

    def idle(penalty):
        model = gpunn.train(
            X, X[:, 0] > 0, hidden=8, epochs=60, validation=0, input_penalty=penalty
        )
        sizes = abs(model.weights[0][0]).mean(axis=1)
        return sizes[1:20].mean() / sizes[0]

    assert idle(0.5) < 0.5 * idle(0)
    with pytest.raises(gpunn.InputError, match="no meaning"):
        gpunn.train(X, X[:, 0], recipe="plain", input_penalty=0.1)
