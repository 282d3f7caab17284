"""Importances, slopes, and the inside of a model."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.sparse
from sklearn.metrics import log_loss

import gpunn
from gpunn import nn
from gpunn.backend.device import CPU
from gpunn.model.permuting import FirstLayerPermuter, Permuter, dense_permuter
from tests.helpers import Snake, blobs, curve
from tests.model.tables import QUICK, TASKS, mixed

STEPS = {"size": 1e-5, "income": 1e-6, "gappy": 1e-6, "coded": 1e-6, "shelf": 1e-6}


def answer(model, X):
    predicted = model.predict(X) if model.task == "regression" else model.predict_proba(X)
    return predicted.reshape(len(X), -1)


@pytest.mark.parametrize("task", TASKS)
def test_the_jacobian_matches_central_differences_through_the_encoding(task):
    (X, amounts), (target, options) = mixed(), TASKS[task]
    model = gpunn.train(X, target(amounts), **QUICK | options)
    rows = mixed(40, seed=1)[0]
    rows["shelf"] += np.linspace(0.1, 0.9, 40)
    rows.loc[:3, "income"] = 1e4  # past the end of its tail
    slopes = model.jacobian(rows[rows.columns[::-1]])
    assert slopes.shape == (40, answer(model, rows).shape[1], 10)
    second = pd.Timedelta(1, "s")
    for name, step in (STEPS | {"when": second}).items():
        up, down = (answer(model, rows.assign(**{name: rows[name] + s})) for s in (step, -step))
        expected, found = (
            (up - down) / 2 / (1 if name == "when" else step),
            slopes[..., list(X).index(name)],
        )
        # A date's waves are rounded to nine places, and a difference may straddle a ramp's end.
        tolerance = (1e-2 if name == "when" else 1e-5) * abs(expected).max()
        assert np.mean(abs(found - expected) <= tolerance) > 0.97 and found.any(), name
    assert not slopes[..., -3:].any() and not slopes[rows["gappy"].isna(), :, 2].any()


@pytest.mark.parametrize(
    "options", [{"recipe": "plain"}, {"recipe": "linear"}, {"activation": Snake()}]
)
def test_the_jacobian_of_an_array(options):
    X, y = curve()
    model, rows = gpunn.train(X, y, epochs=20, **options), curve(9, seed=1)[0]
    nudges = 1e-7 * np.eye(4)
    expected = [(model.predict(rows + h) - model.predict(rows - h)) / 2e-7 for h in nudges]
    np.testing.assert_allclose(model.jacobian(rows)[:, 0], np.transpose(expected), atol=1e-6)
    assert model.jacobian(rows[:0]).shape == (0, 1, 4)


@pytest.mark.parametrize("hidden", [(), (9, 3)])
def test_the_jacobian_of_more_outputs_than_the_last_layer_has_inputs(hidden):
    X, rows = curve()[0], curve(9, seed=1)[0]
    y = np.sin(X @ np.random.default_rng(0).normal(size=(4, 11)))
    model = gpunn.train(X, y, recipe="plain", hidden=hidden, members=2, epochs=5)
    nudges = 1e-7 * np.eye(4)
    expected = [(model.predict(rows + h) - model.predict(rows - h)) / 2e-7 for h in nudges]
    np.testing.assert_allclose(model.jacobian(rows), np.moveaxis(expected, 0, 2), atol=1e-6)


def test_the_jacobian_goes_through_a_backward_pass_that_works_in_place():
    class Doubled:
        is_surrogate = True  # or it would be checked against a `d_output` that it has changed

        def init(self, inputs, rng):
            return {}, inputs

        def apply(self, parameters, x, xp):
            return 2 * x

        def backward(self, parameters, x, d_output, xp):
            d_output *= 2
            return d_output, {}

    X, y = curve()
    model = gpunn.train(X, y, recipe="plain", layers=[nn.Dense(6), Doubled()], epochs=2)
    expected = 2 * model.parameters["0.weight"] @ model.parameters["2.weight"]
    np.testing.assert_allclose(model.jacobian(X[:2]), [expected.T] * 2, rtol=1e-5)


def test_on_a_kink_the_slope_is_the_mean_of_both_sides():
    X, y = mixed()
    model, rows = gpunn.train(X, y, **QUICK), X[:300]
    for name in "shelf", "gappy":
        up, down = (model.predict(rows.assign(**{name: rows[name] + s})) for s in (1e-7, -1e-7))
        found = model.jacobian(rows)[:, 0, list(X).index(name)]
        np.testing.assert_allclose(found, (up - down) / 2e-7, atol=1e-5 * abs(found).max())


def test_a_surrogate_drops_into_scipy():
    X = np.random.default_rng(0).uniform([0, 100], [1, 300], (400, 2))
    model = gpunn.train(
        X, (X[:, 0] - 0.3) ** 2 + (X[:, 1] / 200 - 1) ** 2, recipe="smooth", epochs=200
    )
    best = scipy.optimize.minimize(
        lambda x: model.predict([x])[0], [0.8, 150], jac=lambda x: model.jacobian([x])[0, 0]
    )
    np.testing.assert_allclose(best.x, [0.3, 200], rtol=0.1)


def planted(seed):
    rng, rows = np.random.default_rng(seed), 1500
    X = pd.DataFrame()
    for kind in "signal", "noise":
        X[f"number {kind}"] = rng.normal(size=rows)
        X[f"category {kind}"] = rng.choice(list("abcde"), rows)
        X[f"date {kind}"] = pd.Timestamp("2020") + pd.to_timedelta(
            rng.integers(900, size=rows), "D"
        )
    y = (
        X["number signal"]
        + 2 * (X["category signal"] == "b")
        + 2 * (X["date signal"].dt.day_of_week > 4)
    )
    return X, y + rng.normal(0, 0.3, rows)


@pytest.mark.parametrize("target", [lambda y: y, lambda y: y > 1], ids=["amounts", "classes"])
def test_importances_put_signal_far_above_noise(target, tmp_path):
    (X, y), (X_new, y_new) = planted(0), planted(1)
    gpunn.train(X, target(y), hidden=32, members=2).save(tmp_path / "model")
    rises = gpunn.load(tmp_path / "model").importances(X_new, target(y_new))
    assert rises.is_monotonic_decreasing and set(rises.index) == set(X)
    assert rises.filter(like="signal").min() > 20 * rises.filter(like="noise").abs().max()


@pytest.mark.parametrize(
    ("first", "permuter"),
    [
        (nn.Dense(3), FirstLayerPermuter),
        (nn.Dense(3, bias=False), FirstLayerPermuter),
        (nn.Dense(40), Permuter),
        (nn.LayerNorm(), Permuter),
    ],
)
def test_an_importance_is_the_weighted_rise_in_the_ensembles_loss(first, permuter):
    X, y = blobs(2)
    layers = [first, nn.Activation("tanh")]
    model = gpunn.train(*blobs(), recipe="tabular", layers=layers, members=3, epochs=9)
    assert type(dense_permuter(model.fitted, CPU, 1)) is permuter

    def loss(rows):
        return log_loss(y, model.predict_proba(rows), sample_weight=[1, 3], labels=[0, 1, 2])

    swapped = [np.where(np.arange(5) == column, X[::-1], X) for column in range(5)]
    found = model.importances(np.r_[X, X], np.r_[y, y], [1, 3, 0, 0]).sort_index()
    np.testing.assert_allclose(found, [loss(rows) - loss(X) for rows in swapped], atol=1e-5)


def test_sparse_rows_have_the_importances_of_dense_ones():
    X = scipy.sparse.random_array((400, 60), density=0.05, rng=0).tocsr()
    y = X[:, :3] @ [3.0, 2.0, 1.0]
    X.data[::50] = np.nan
    model = gpunn.train(X, y, hidden=16, epochs=40)
    sparse, dense = model.importances(X, y), model.importances(X.toarray(), y)
    np.testing.assert_allclose(sparse.sort_index(), dense.sort_index(), atol=1e-6)
    assert list(sparse.index[:2]) == [0, 1]


def test_a_stored_model_says_that_it_lacks_the_users_own_loss():
    class Own(gpunn.Huber):
        pass

    X, y = curve()
    model = pickle.loads(pickle.dumps(gpunn.train(X, y, loss=Own(), **QUICK)))
    with pytest.warns(gpunn.GpunnWarning, match="rises in Squared"):
        model.importances(X, y)


def test_importances_need_rows_to_permute():
    X, y = curve()
    with pytest.raises(gpunn.InputError, match="two rows"):
        gpunn.train(X, y, **QUICK).importances(X[:1], y[:1])


def test_weights_act_on_encode_and_features_are_each_members_last_hidden_layer():
    X, amounts = mixed(500)
    model = gpunn.train(X, amounts > 6, hidden=(7, 5), activation="tanh", members=2, epochs=3)
    hidden = []
    for member in model.members:
        a = model.encode(X)
        for matrix, bias in member.weights[:-1]:
            a = np.tanh(a @ matrix + bias)
        hidden.append(a)
        odds = np.exp(a @ member.weights[-1][0] + member.weights[-1][1])
        np.testing.assert_allclose(
            odds / odds.sum(1, keepdims=True), member.predict_proba(X), atol=1e-5
        )
    np.testing.assert_allclose(model.features(X), np.hstack(hidden), atol=1e-5)
    assert model.features(X.iloc[0]).shape == (1, 10)


def test_with_no_hidden_layer_the_features_are_the_inputs_and_never_the_users_own_array():
    X, y = curve()
    X = X.astype(np.float32)
    features = gpunn.train(X, y, recipe="plain", hidden=(), epochs=1).features(X)
    assert (features == X).all() and not np.shares_memory(features, X)
