"""Kinds of table on which something simple does well, held against scikit-learn or the noise."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LassoCV, LinearRegression, LogisticRegressionCV, RidgeCV
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gpunn
from gpunn.auto import resolve
from tests.helpers import curve, flat

TESTED = 1000


def error(model, X, y):
    return np.sqrt(np.mean((model.predict(X[-TESTED:]) - y[-TESTED:]) ** 2))


def trained(X, y, **options):
    return gpunn.train(X[:-TESTED], y[:-TESTED], **options)


def collinear(rows):
    """The target lies along two directions in which the columns hardly vary."""
    rng = np.random.default_rng(1)
    parts = rng.normal(size=(rows + TESTED, 4)) * [9, 2, 0.1, 0.04]
    X = parts @ rng.normal(size=(4, 40)) + 0.01 * rng.normal(size=(len(parts), 40))
    return X, 10 * parts[:, 2] + 30 * parts[:, 3] + 0.1 * rng.normal(size=len(X))


def few_of_many(rows):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(rows + TESTED, 400))
    return X, X[:, 5:11] @ [3, -2, 2, 1, -1, 1] + 0.5 * rng.normal(size=len(X))


def long_tailed(rows):
    rng = np.random.default_rng(1)
    X = rng.pareto(1.2, size=(rows + TESTED, 3))
    return X, 5 * X[:, 1] * rng.uniform(0.9, 1.1, len(X))


@pytest.mark.parametrize(
    ("kind", "rows", "obvious"),
    [
        (collinear, 150, RidgeCV(np.logspace(-6, 2))),
        (collinear, 25, RidgeCV(np.logspace(-6, 2))),
        (few_of_many, 120, LassoCV()),
        (long_tailed, 700, LinearRegression()),
    ],
)
def test_the_default_is_near_the_right_kind_of_line(kind, rows, obvious):
    X, y = kind(rows)
    obvious = make_pipeline(StandardScaler(), obvious).fit(X[:rows], y[:rows])
    assert error(trained(X, y), X, y) < 1.25 * error(obvious, X, y)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:lbfgs")
def test_a_line_is_solved_for_classes_too():
    X, y = collinear(300)
    y = np.digitize(y + np.random.default_rng(0).normal(0, 0.4, len(y)), [-0.7, 0.7])
    obvious = LogisticRegressionCV(scoring="neg_log_loss", max_iter=2000).fit(X[:300], y[:300])
    ours, theirs = (log_loss(y[300:], m.predict_proba(X[300:])) for m in (trained(X, y), obvious))
    assert ours < 1.1 * theirs


@pytest.mark.parametrize("validation", [None, "pair"])
def test_a_solved_line_heeds_weights_gaps_and_a_pair(validation):
    rng = np.random.default_rng(0)
    X, slopes = rng.normal(size=(300, 3)), np.array([[1.0, 0], [2, -1], [0, 3]])
    y, weight = X @ slopes + 7, np.ones(300)
    y[::3], weight[::3] = -y[::3], 1e-7
    y[1::5, 1] = np.nan
    pair = validation and (X[:40] + 1, (X[:40] + 1) @ slopes + 7)
    model = gpunn.train(X, y, recipe="linear", sample_weight=weight, validation=pair)
    assert len(model.history["loss"]) == 1
    np.testing.assert_allclose(model.predict(X), X @ slopes + 7, atol=0.05)


def test_a_line_descends_from_a_solution_on_a_sample_or_if_asked(monkeypatch):
    X, y = collinear(2000)
    assert len(trained(X, y, recipe="linear", epochs=3).history["loss"]) == 3
    monkeypatch.setattr(resolve, "_SOLVED_WORK", 500 * 240)
    model = trained(X, y, recipe="linear")
    assert len(model.history["loss"]) > 1 and error(model, X, y) < 0.13  # the noise is 0.1


def test_a_trend_is_followed_though_a_network_fits_the_past_better():
    rng = np.random.default_rng(1)
    days, x = np.r_[:600, rng.integers(600, 900, TESTED)], rng.normal(size=600 + TESTED)
    X = pd.DataFrame({"day": pd.Timestamp("2021-05-01") + pd.to_timedelta(days, "D"), "x": x})
    y = 0.1 * days + 2 * abs(x) + 0.5 * rng.normal(size=len(x))
    assert error(trained(X, y), X, y) < 2.5  # to stop at the last day would cost 17


@pytest.mark.parametrize("seed", [0, 2])
def test_what_happens_only_on_the_latest_dates_is_learned(seed):
    rng = np.random.default_rng(seed)
    days, x = rng.integers(365, size=1000 + TESTED), rng.normal(size=1000 + TESTED)
    X = pd.DataFrame({"day": pd.Timestamp("2023-01-01") + pd.to_timedelta(days, "D"), "x": x})
    y = 5 * (days >= 334) + x + 0.3 * rng.normal(size=len(x))
    assert error(trained(X, y), X, y) < 0.5  # a line's is about 1


def test_a_small_table_that_no_line_fits_gets_a_network():
    losses = []
    for rng in map(np.random.default_rng, range(4)):
        X = rng.normal(size=(80 + TESTED, 4))
        y = rng.random(len(X)) < np.where(X[:, 0] * X[:, 1] > 0, 0.9, 0.1)
        losses.append(log_loss(y[80:], trained(X, y).predict_proba(X[80:])))
    assert np.mean(losses) < 0.6  # a constant's is 0.69


def test_a_few_steps_are_found_among_many_idle_columns(tmp_path):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(900 + TESTED, 90))
    X[::7, 50] = np.nan
    y = 3.0 * (X[:, 4] > 0.5) * (X[:, 8] < 0.2) + 0.2 * rng.normal(size=len(X))
    model = trained(X, y, checkpoint=tmp_path / "run")
    assert model.recipe == "tabular" and error(model, X, y) < 0.4  # a constant's is 1.2
    assert set(np.flatnonzero(abs(model.jacobian(X[:50])).sum(axis=(0, 1)))) == {4, 8}
    np.testing.assert_array_equal(flat(trained(X, y, checkpoint=tmp_path / "run")), flat(model))


def test_columns_that_matter_only_together_are_kept():
    rng = np.random.default_rng(1)
    X = rng.normal(size=(900 + TESTED, 12))
    y = X[:, 0] + 2 * X[:, 1] * X[:, 2]
    assert error(trained(X, y), X, y) < 0.7  # without them, it is 2


def ratings(form, interaction=1.0):
    rng = np.random.default_rng(1)
    users, items = rng.integers(150, size=(2, 6000 + TESTED))
    tastes, traits = rng.normal(size=(2, 150, 2))
    y = interaction * (tastes[users] * traits[items]).sum(axis=1) + tastes[users, 0] / 2
    return pd.DataFrame({"user": users, "item": items}).map(form), y + 0.3 * rng.normal(size=len(y))


@pytest.mark.parametrize("form", ["id{}".format, int])
def test_two_ids_that_interact_are_learned_and_saved(form, tmp_path):
    X, y = ratings(form)
    model = trained(X, y)
    assert error(model, X, y) < 0.4 * y.std()  # the noise alone gives 0.2
    low, high = model.predict_interval(X[-TESTED:], 0.8)
    assert 0.75 < np.mean((low < y[-TESTED:]) & (y[-TESTED:] < high)) < 0.9

    model.save(tmp_path / "model")
    opened, expected = gpunn.load(tmp_path / "model"), model.predict(X[:5])
    np.testing.assert_allclose(opened.predict(X.iloc[0].to_dict()), expected[:1], atol=1e-4)
    model.to_onnx(tmp_path / "model.onnx")
    assert model.importances(X[-TESTED:], y[-TESTED:]).min() > 0.1
    more = X[:3000].replace({"user": {form(3): form(777)}})
    assert error(gpunn.train(more, y[:3000], start=opened, epochs=3), X, y) < 0.5 * y.std()


def test_ids_that_do_not_interact_get_no_more_inputs():
    X, y = ratings("id{}".format, interaction=0)
    model = trained(X, y, recipe="tabular", epochs=3)
    assert [statistic.width for statistic in model.fitted.encoding.statistics] == [2, 2]


@pytest.mark.parametrize("recipe", ["tabular", "smooth", "linear"])
def test_eighty_rows_give_intervals_whichever_recipe_wins(recipe):
    X, y = curve(80)
    low, high = gpunn.train(X, y, recipe=recipe).predict_interval(X)
    assert (low < high).all()
