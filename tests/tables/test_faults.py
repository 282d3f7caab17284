"""Inputs that quietly ruin an unprepared MLP, and must not ruin the default recipe.

A rate far too high, Ctrl-C, infinities and missing labels are in tests/training.
"""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_breast_cancer, load_diabetes, load_wine
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import log_loss

import gpunn
from tests.helpers import blobs, curve

QUICK = {"recipe": "tabular", "hidden": (32, 32), "epochs": 100}


def held_out_score(X, y, **options):
    return gpunn.train(X[::2], y[::2], **QUICK | options).score(X[1::2], y[1::2])


def with_wild_cell(X):
    X = X.copy()
    X[4, 0] = -999999
    return X


@pytest.mark.parametrize(
    "spoil",
    [
        lambda X: np.c_[X, np.random.default_rng(1).uniform(1.6e9, 1.7e9, len(X))],
        lambda X: np.c_[X, np.full(len(X), 2024)],
        with_wild_cell,
    ],
)
@pytest.mark.parametrize("data", [blobs, curve])
def test_a_huge_or_constant_column_or_a_wild_cell_does_no_harm(data, spoil):
    X, y = data(1200)
    assert held_out_score(spoil(X), y) > held_out_score(X, y) - 0.02 > 0.93


def test_a_wild_cell_does_not_flatten_a_column_that_is_mostly_zero():
    y = np.arange(1200) % 7 == 0
    assert held_out_score(with_wild_cell(y[:, None] * 1.0), y) == 1


@pytest.mark.parametrize("as_dates", [False, True])
def test_timestamps_a_minute_apart_stay_apart(as_dates):
    minutes = np.random.default_rng(0).integers(4, size=400)
    seconds = 1_700_000_000 + 60 * minutes
    X = pd.DataFrame({"when": pd.to_datetime(seconds, unit="s") if as_dates else seconds})
    assert held_out_score(X, minutes) == 1


@pytest.mark.parametrize(("offset", "size"), [(1e6, 1), (0, 1e6), (1e-4, 1e-5)])
def test_targets_of_any_size(offset, size):
    X, y = curve(1200)
    assert held_out_score(X, offset + size * y) > 0.98


@pytest.mark.parametrize("load", [load_wine, load_breast_cancer])
def test_a_small_table_is_not_hurt_by_the_held_out_part(load):
    X, y = load(return_X_y=True)
    X, y = (a[np.random.default_rng(0).permutation(len(y))] for a in (X, y))
    rows = min(200, len(y) // 2)
    default, without = (
        gpunn.train(X[:rows], y[:rows], **options).score(X[rows:], y[rows:])
        for options in ({}, {"validation": 0})
    )
    assert default >= max(0.94, without - 0.02)


def test_a_small_noisy_table_is_not_overfitted():
    X, y = load_diabetes(return_X_y=True)
    linear = LinearRegression().fit(X[:250], y[:250]).score(X[250:], y[250:])
    assert gpunn.train(X[:250], y[:250]).score(X[250:], y[250:]) > linear - 0.1


@pytest.mark.parametrize("options", [{}, {"validation": 0.5}])
def test_ten_rows_and_a_class_of_one_train(options):
    X, y = blobs(10, classes=2)
    X[9], y[9] = 30, 2
    model = gpunn.train(X, y, **options)
    assert model.classes.tolist() == [0, 1, 2] and model.predict(X[9:]) == [2]


def test_whole_batches_of_weightless_rows_are_absent():
    X, y = blobs(600)
    options = QUICK | {"batch_size": 20, "shuffle": False, "epochs": 3}
    weighted = gpunn.train(X, y, sample_weight=np.arange(600) >= 300, **options)
    without = gpunn.train(X[300:], y[300:], **options)
    np.testing.assert_array_equal(weighted.predict_proba(X), without.predict_proba(X))


def test_an_integer_categorical_is_a_category():
    codes = np.arange(1200) // 2 % 25
    X, y = pd.DataFrame({"code": pd.Categorical(codes)}), codes % 2
    model = gpunn.train(X, y, **QUICK)
    assert model.weights[0][0].shape[0] == 25 and model.score(X, y) == 1


def test_probabilities_are_usable_as_they_are():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(8000, 3))
    y = rng.random(8000) < 1 / (1 + np.exp(-6 * X[:, 0]))
    found, best = (
        log_loss(y[4000:], model.predict_proba(X[4000:]))
        for model in (
            gpunn.train(X[:4000], y[:4000], **QUICK),
            LogisticRegression().fit(X[:4000], y[:4000]),
        )
    )
    assert found < 1.1 * best
