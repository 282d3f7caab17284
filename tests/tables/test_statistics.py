"""Target statistics: of use where a level matters, harmless where it does not, and leak-free."""

import pickle

import numpy as np
import pandas as pd
import pytest

import gpunn
from gpunn.auto.api import fit
from gpunn.auto.candidates import Candidate
from gpunn.auto.checking import check_data
from gpunn.auto.request import Request
from gpunn.training.dataset import prepare

QUICK = {"recipe": "tabular", "hidden": 32, "epochs": 12, "batch_size": 64, "engine": "compiled"}


def table(rows, levels, effect, seed):
    rng = np.random.default_rng(seed)
    level, x = rng.integers(levels, size=rows), rng.normal(size=rows)
    y = x + effect * np.random.default_rng(99).normal(size=levels)[level] + rng.normal(size=rows)
    return pd.DataFrame({"x": x, "level": [f"l{n}" for n in level]}), y


def rmse(model, X, y):
    return np.sqrt(np.mean((model.predict(X) - y) ** 2))


def prepared(X, y, **options):
    request = Request.of(options)
    data = check_data(X, y, request)
    return prepare(data, Candidate(request).config_for(data))


def test_thousands_of_levels_of_pure_noise_do_no_harm():
    (X, y), (X_new, y_new) = table(9000, 2000, 0, 0), table(5000, 2000, 0, 1)
    model, without = (gpunn.train(own, y, **QUICK) for own in (X, X[["x"]]))
    assert rmse(model, X_new, y_new) < 1.02 * rmse(without, X_new, y_new)
    # Nor does going on with the same rows, whose targets are in the model's means.
    assert rmse(gpunn.train(X, y, start=model, epochs=12), X_new, y_new) < 1.02 * rmse(
        without, X_new, y_new
    )


def test_every_one_of_a_thousand_levels_is_learned_and_stored():
    (X, y), (X_new, y_new) = table(9000, 1000, 2, 0), table(3000, 1000, 2, 1)
    result = fit(X, y, QUICK)
    error = rmse(result.model, X_new, y_new)
    assert error < 1.2  # noise is 1, a mean of nine rows adds 0.06, and ignoring levels gives 2.2
    assert rmse(pickle.loads(pickle.dumps(result.model)), X_new, y_new) == error
    held = np.concatenate([own.predict(X.iloc[rows]) - y[rows] for rows, own in result.held_out])
    assert held.std() == pytest.approx(error, rel=0.06)  # with their own targets it is 0.85 of it


def test_a_rows_means_come_from_the_rows_outside_its_members_held_set():
    X, y = table(2400, 60, 1, 0)
    data = prepared(X, y)
    means = data.examples.encoding.whole(data.examples.table)[:, -2]
    assert len(np.unique(np.concatenate(data.held_out_rows))) == len(X)
    for held, training in zip(data.held_out_rows, data.training_rows):
        outside = pd.Series(y[training]).groupby(X["level"].to_numpy()[training]).mean()
        assert np.corrcoef(means[held], outside[X["level"].iloc[held]])[0, 1] > 0.9999


def test_a_level_seen_twice_is_stored_nowhere():
    X, y = table(600, 50, 1, 0)
    X.loc[:1, "level"], y[:2] = "twice", 50
    model = gpunn.train(X, y, **QUICK)
    rare, unseen = (model.predict({"x": 0.0, "level": name}) for name in ("twice", "never"))
    assert rare == unseen


def test_levels_are_counted_beyond_the_sample_that_types_the_columns(monkeypatch):
    monkeypatch.setattr("gpunn.tables.fitting._SAMPLE_CELLS", 1)
    X, y = table(9000, 2000, 0, 0)
    assert len(prepared(X, y).encoding.columns[1].levels) == (X["level"].value_counts() >= 3).sum()


def test_a_number_gets_means_only_if_its_neighbours_say_nothing_of_it():
    rng = np.random.default_rng(0)
    X = rng.integers(60, size=(8000, 2)) * 10.0
    effects = rng.normal(size=60)
    y = effects[(X[:, 0] / 10).astype(int)] + X[:, 1] / 200 + 0.5 * rng.normal(size=8000)
    model = gpunn.train(X, y, **QUICK)
    assert [statistic.column for statistic in model.fitted.encoding.statistics] == [0]
    assert rmse(model, X, y) < 0.55
    at, beside = model.predict([[200.0, 0], [200.000001, 0]])
    assert at == pytest.approx(beside, abs=1e-4)
