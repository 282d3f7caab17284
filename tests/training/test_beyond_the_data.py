"""Rows unlike those that training saw."""

import numpy as np
import pandas as pd
import pytest

import gpunn


@pytest.mark.parametrize("seed", [0, 7, 12, 25])
def test_an_exponential_link_neither_diverges_nor_explodes_on_skewed_amounts(seed):
    rng = np.random.default_rng(seed)
    X = np.exp(2 * rng.normal(size=(4000, 4)))
    y = 3 * X[:, 0] * np.exp(0.1 * rng.normal(size=4000))
    model = gpunn.train(X[:1000], y[:1000], recipe="smooth", loss="tweedie")
    assert model.score(X[1000:], y[1000:]) > 0.8
    assert model.predict(1e9 * np.eye(4)).max() < 1e6 * y.max()
    steps = 1e-6 * np.eye(4)
    slopes = [(model.predict(X[:5] + h) - model.predict(X[:5] - h)) / 2e-6 for h in steps]
    np.testing.assert_allclose(model.jacobian(X[:5])[:, 0], np.transpose(slopes), atol=1e-4)


def dated(first, span, unit, trend=0.0):
    rng = np.random.default_rng(first)
    times = rng.integers(first, first + span, 300)
    X = pd.DataFrame({"date": pd.Timestamp("2024-03-25") + pd.to_timedelta(times, unit)})
    X["x"] = rng.normal(size=300)
    return X, 3 * X["x"] + trend * times + 0.3 * rng.normal(size=300)


@pytest.mark.parametrize("recipe", ["linear", "smooth", "tabular"])
@pytest.mark.parametrize(("span", "later", "unit"), [(14, 60, "D"), (14, 900, "D"), (9, 99, "h")])
def test_a_date_that_means_nothing_does_no_harm_later(recipe, span, later, unit):
    model = gpunn.train(*dated(0, span, unit), recipe=recipe)
    assert model.score(*dated(later, span, unit)) > 0.95


@pytest.mark.parametrize("validation", [None, 0])
def test_a_date_with_a_trend_is_followed(validation):
    model = gpunn.train(*dated(0, 30, "D", trend=0.5), recipe="linear", validation=validation)
    assert model.score(*dated(90, 30, "D", trend=0.5)) > 0.95


@pytest.mark.parametrize("zeros", [True, False])
def test_intervals_of_an_amount_that_is_never_negative_stop_at_zero(zeros):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 3))
    y = rng.gamma(2, 20, 2000) * (rng.normal(size=2000) < X[:, 0] if zeros else np.exp(X[:, 0] / 3))
    model = gpunn.train(X[:1000], y[:1000], recipe="linear")
    low, high = model.predict_interval(X[1000:])
    assert low.min() == 0 and (low <= model.predict(X[1000:])).all()
    assert np.mean((low <= y[1000:]) & (y[1000:] <= high)) > 0.86
