"""A fit learns what there is to learn, or says that it has not."""

import itertools
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from scipy.special import expit
from sklearn.datasets import load_digits

import gpunn
from tests.helpers import DATA, blobs, curve


def iris(name):
    X = pd.read_csv(DATA / f"iris_{name}.csv")
    return X, X.pop("species")


@pytest.mark.parametrize("seed", range(3))
def test_classic_learns_iris_in_centimetres_and_its_weights_act_on_those(seed):
    model, (X, y) = gpunn.train(*iris("train"), recipe="classic", seed=seed), iris("test")
    (W1, b1), (W2, b2) = model.weights
    outputs = expit(expit(X.to_numpy() @ W1 + b1) @ W2 + b2)
    assert np.mean(model.classes[outputs.argmax(axis=1)] == y) == model.score(X, y) >= 0.9
    np.testing.assert_allclose(model.encode(X), X, rtol=1e-6)


def test_classic_goes_on_from_unscaled_inputs_and_gives_intervals():
    X, y = iris("train")
    first = gpunn.train(X, y, recipe="classic")
    still = gpunn.train(X[::2], y[::2], start=first, learning_rate=1e-12, epochs=1)
    np.testing.assert_allclose(still.predict_proba(X), first.predict_proba(X), atol=1e-3)
    width = X.pop("petal_width") / 3
    low, high = gpunn.train(X, width, recipe="classic", validation=0.3).predict_interval(X)
    assert np.mean((low <= width) & (width <= high)) > 0.8 and np.mean(high - low) < 0.3


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_classic_learns_from_many_more_rows(form):
    X, y = load_digits(return_X_y=True)
    assert gpunn.train(form(X), y, recipe="classic", epochs=1500).score(X, y) > 0.7


@pytest.mark.parametrize("options", [{}, {"hidden": 16}])
@pytest.mark.parametrize("bits", [2, 3])
def test_a_truth_table_is_learned_whole(bits, options):
    X = np.array(list(itertools.product([0, 1], repeat=bits)))
    assert gpunn.train(X, X.sum(axis=1) % 2, **options).score(X, X.sum(axis=1) % 2) == 1


def test_a_truth_table_of_text_is_learned_whole():
    X = pd.DataFrame({"a": ["on", "on", "off", "off"], "b": ["up", "down", "up", "down"]})
    assert gpunn.train(X, [0, 1, 1, 0]).predict(X).tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize("epochs", [12, 20])
def test_a_short_run_is_not_given_up_before_it_starts_to_learn(epochs):
    X = np.random.default_rng(0).normal(size=(2400, 6))
    y = (X[:, :3] * X[:, 3:]).argmax(axis=1)
    model = gpunn.train(X[:400], y[:400], recipe="tabular", epochs=epochs)
    assert model.score(X[400:], y[400:]) > 0.7


def test_linear_with_a_hidden_layer_learns():
    assert gpunn.train(*curve(), recipe="linear", hidden=32).score(*curve(seed=1)) > 0.9


@pytest.mark.parametrize(
    ("digits", "options"),
    [
        (9, {"loss": "cross_entropy"}),
        (1, {"loss": "cross_entropy"}),
        (9, {"task": "classification"}),
    ],
)
def test_probabilities_are_no_classes_and_the_advice_works(digits, options):
    X, _ = curve()
    y = expit(2 * X[:, 0]).round(digits)
    with pytest.raises(gpunn.InputError, match="binary_cross_entropy"):
        gpunn.train(X, y, **options)
    assert gpunn.train(X, y, loss="binary_cross_entropy", recipe="linear").score(X, y) > 0.95


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (curve(), {"recipe": "tabular", "learning_rate": 1e-9}),
        (blobs(), {"recipe": "tabular", "learning_rate": 1e-9}),
        ((curve()[0], curve()[1] + 1e4), {"recipe": "plain"}),
        (curve(), {"recipe": "linear", "learning_rate": 1e-9, "loss": gpunn.Quantile(0.9)}),
    ],
)
def test_a_model_no_better_than_a_constant_says_so(data, options):
    with pytest.warns(gpunn.GpunnWarning, match="learned next to nothing") as caught:
        gpunn.train(*data, epochs=5, **options)
    assert caught[0].filename == __file__


def test_a_weak_signal_and_a_constant_target_get_no_such_warning():
    X, y = curve(2000)
    with warnings.catch_warnings(action="error"):
        gpunn.train(X, y + 3 * np.random.default_rng(1).normal(size=2000), recipe="linear")
        gpunn.train(X, np.full(2000, 0.5), recipe="linear", epochs=2)


@pytest.mark.parametrize("hidden", [10, 20, (8, 8)])
def test_classic_learns_at_other_widths(hidden):
    assert gpunn.train(*iris("train"), recipe="classic", hidden=hidden).score(*iris("train")) > 0.95
