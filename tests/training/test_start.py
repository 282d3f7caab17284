"""`start` learns what new rows bring, from the very function that its model was."""

import pickle

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import gpunn
from tests.helpers import curve

QUICK = {"recipe": "tabular", "hidden": 32, "engine": "compiled"}
STILL = {"learning_rate": 1e-20, "epochs": 1}


def shops(names, seed, *, has_more=False):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"size": np.nan, "shop": rng.choice(list(names), 600), "offer": 0})
    X["x"] = rng.normal(size=600)
    y = X["shop"].map({"a": 0, "b": 1, "c": 2, "d": 5, "e": -5}) + X["x"]
    if has_more:
        X["offer"], X["size"] = rng.integers(2, size=600), rng.normal(size=600)
        y += 4 * X["offer"] + 3 * X["size"]
        X.loc[::4, "x"], y[::4] = np.nan, y[::4] - X["x"][::4] + 6
    return X, y + 0.2 * rng.normal(size=600)


@pytest.mark.parametrize("names", ["a", "ab", "abc"])
@pytest.mark.filterwarnings("ignore:Left out of training")
def test_new_levels_and_columns_start_with_no_effect_and_are_then_learned(names, tmp_path):
    old = gpunn.train(*shops(names, 0), **QUICK)
    (X, y), (X_new, y_new) = (shops("abcde", seed, has_more=True) for seed in (1, 2))
    still = gpunn.train(X, y, start=old, **STILL)
    np.testing.assert_allclose(still.predict(X_new), old.predict(X_new), atol=1e-5)
    new = pickle.loads(pickle.dumps(gpunn.train(X, y, start=old)))
    assert old.score(X_new, y_new) < 0.2 and new.score(X_new, y_new) > 0.95
    new.to_onnx(tmp_path / "new.onnx")
    cells = {name: X_new[name].to_numpy(object if name == "shop" else float) for name in X_new}
    exported = onnxruntime.InferenceSession(tmp_path / "new.onnx").run(None, cells)[0]
    np.testing.assert_allclose(exported, new.predict(X_new), atol=1e-5)


def ids(levels, effects, seed, rows=4000):
    rng = np.random.default_rng(seed)
    level, x = rng.choice(levels, rows), rng.normal(size=rows)
    X = pd.DataFrame({"id": [f"id{number}" for number in level], "x": x})
    return X, effects[level] + x + 0.5 * rng.normal(size=rows)


def rmse(model, X, y):
    return np.sqrt(np.mean((model.predict(X) - y) ** 2))


@pytest.mark.parametrize(("before", "change"), [(200, "new"), (20, "new"), (200, "moved")])
@pytest.mark.filterwarnings("ignore:Column 'id' holds no value that training saw")
def test_many_levels_that_are_new_or_have_moved_are_learned(before, change):
    effects, moved = 2 * np.random.default_rng(9).normal(size=(2, 400))
    old = gpunn.train(*ids(range(before), effects, 0), **QUICK)
    later = (range(100, 400), effects) if change == "new" else (range(200), moved)
    X, y = ids(*later, 2)
    still = gpunn.train(*ids(*later, 1), start=old, **STILL)
    np.testing.assert_allclose(still.predict(X), old.predict(X), atol=1e-5)
    new = gpunn.train(*ids(*later, 1), start=old)
    assert rmse(old, X, y) > 1.5 and rmse(new, X, y) < 0.65
    if change == "new" and before == 200:  # those that the new rows lack are not forgotten
        assert rmse(new, *ids(range(100), effects, 3)) < 0.7


@pytest.mark.parametrize("is_stored", [True, False])
@pytest.mark.parametrize("rows", [slice(1800), slice(1000), slice(1000, 3000), slice(4000)])
def test_old_rows_among_the_new_do_not_see_their_own_targets(rows, is_stored):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.integers(400, size=(9000, 3))).map("s{}".format)
    X["x"] = rng.normal(size=9000)
    y = X["x"] + rng.normal(size=9000)
    old = gpunn.train(X[:2000], y[:2000], epochs=20, **QUICK)
    for statistic in () if is_stored else old.fitted.encoding.statistics:  # as in format 2
        object.__setattr__(statistic, "evidence", None)
    new = gpunn.train(X[rows], y[rows], start=old, epochs=40)
    assert rmse(new, X[4000:], y[4000:]) < 1.03 * rmse(old, X[4000:], y[4000:])


@pytest.mark.parametrize(
    "options",
    [
        {"recipe": "smooth", "hidden": (9, 7)},
        {"recipe": "plain", "hidden": (8, 4), "activation": "tanh"},
        {"recipe": "linear", "members": 1, "loss": "poisson"},
    ],
)
def test_a_models_own_weights_bring_its_widths_activation_and_loss(options):
    X, y = curve()
    first = gpunn.train(X, np.exp(y), epochs=20, **options)
    second = gpunn.train(X, np.exp(y), weights=first.weights, **STILL)
    np.testing.assert_allclose(second.predict(X), first.predict(X), atol=1e-5)


@pytest.mark.parametrize("recipe", ["tabular", "smooth"])
def test_a_column_that_was_as_good_as_constant_is_learned(recipe):
    X, y = curve(600)
    old = gpunn.train(X * [1, 1, 1e-3, 1], y, recipe=recipe, hidden=32)
    new = gpunn.train(X * [1, 1, 3, 1], y + 2 * X[:, 2], start=old)
    X, y = curve(seed=1)
    assert new.score(X * [1, 1, 3, 1], y + 2 * X[:, 2]) > 0.95
