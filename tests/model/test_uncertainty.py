"""Intervals and quantiles."""

import pickle
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pyarrow
import pytest
from sklearn.metrics import mean_pinball_loss

import gpunn
from gpunn.model.intervals import _COVERAGES, _quantiles, _Ridge
from gpunn.network.losses import Quantile
from gpunn.tables.records import read_records
from tests.formats.samples import FOLDER
from tests.helpers import blobs, curve
from tests.model.tables import QUICK


def uneven(rows, seed):
    """The noise is five times as large where the second input is positive."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(-2, 2, (rows, 3))
    return X, 10 + np.sin(2 * X[:, 0]) + np.where(X[:, 1] > 0, 1, 0.2) * rng.normal(size=rows)


def covered(model, X, y, coverage=0.9):
    low, high = model.predict_interval(X, coverage)
    return (low <= y) & (y <= high)


@pytest.mark.parametrize(
    "options",
    [{"recipe": "tabular", "epochs": 30}, {"hidden": 32, "validation": uneven(1000, 2)}],
    ids=["ensemble", "one network"],
)
def test_intervals_cover_new_rows_and_widen_with_the_noise(options, tmp_path):
    gpunn.train(*uneven(2000, 0), **options).save(tmp_path / "model")
    model, (X, y) = gpunn.load(tmp_path / "model"), uneven(10_000, 1)
    for coverage in 0.5, 0.9:
        assert abs(covered(model, X, y, coverage).mean() - coverage) < 0.035
    low, high = model.predict_interval(X)
    assert (low < model.predict(X)).all() and (model.predict(X) < high).all()
    is_noisy = X[:, 1] > 0
    assert (high - low)[is_noisy].mean() > 3 * (high - low)[~is_noisy].mean()
    assert abs(covered(model, X[is_noisy], y[is_noisy]).mean() - 0.9) < 0.05


@pytest.mark.parametrize("options", [{"members": 4}, {}], ids=["ensemble", "refitted"])
def test_intervals_widen_away_from_the_data(options):
    X, y = curve()
    model = gpunn.train(X, y, hidden=32, **options)
    near, far = (np.subtract(*model.predict_interval(rows)[::-1]) for rows in (X, X + 8))
    assert np.median(far) > 2 * np.median(near)


@pytest.mark.parametrize("rows", [9, 19, 20, 333])
def test_scores_are_taken_at_the_rank_of_one_row_more(rows):
    found = _quantiles(np.random.default_rng(0).permutation(rows) + 1.0, np.ones(rows))
    ranks = -(-(rows + 1) * (1000 * _COVERAGES).round() // 1000)
    np.testing.assert_array_equal(found, np.where(ranks <= rows, ranks, np.inf))


def test_no_rows_own_error_sets_its_spread():
    rng = np.random.default_rng(0)
    features, y = rng.random((60, 50)), rng.normal(size=(60, 1))
    y[0] += 50
    assert abs(_Ridge(features).fit(y)[1][0]) < 2


def test_intervals_follow_row_weights():
    (X, y), rng = curve(3000), np.random.default_rng(1)
    is_wild = rng.random(3000) < 0.5
    y = y + np.where(is_wild, 3, 0.3) * rng.normal(size=3000)
    model = gpunn.train(X, y, hidden=32, members=4, sample_weight=np.where(is_wild, 1e-3, 1))
    assert 0.85 < covered(model, X[~is_wild], y[~is_wild]).mean() < 0.95


def test_intervals_have_the_form_of_a_prediction_and_keep_amounts_positive():
    X, y = curve(600)
    frame, amounts = pd.DataFrame(X, columns=list("abcd")), np.maximum(np.c_[y, -y], 0)
    model = pickle.loads(pickle.dumps(gpunn.train(frame, amounts, loss="tweedie", **QUICK)))
    low, high = model.predict_interval(frame)
    assert low.shape == high.shape == (600, 2) and low.min() == 0
    np.testing.assert_allclose(
        model.predict_interval(frame.iloc[5].to_dict()), [low[5:6], high[5:6]]
    )
    assert model.predict_interval(frame[:0])[0].shape == (0, 2)


def test_what_is_stored_does_not_grow_with_the_rows():
    sizes = [
        sum(
            a.size
            for a in vars(
                gpunn.train(*curve(rows), recipe="smooth", **QUICK).fitted.intervals
            ).values()
        )
        for rows in (500, 20_000)
    ]
    assert sizes[0] == sizes[1] < 300


def test_misuse_of_intervals_says_what_to_do():
    X, y = curve(100)
    few = gpunn.train(X, y, validation=0.19, **QUICK)
    assert np.isfinite(few.predict_interval(X, 0.95)).all()
    for model, coverage, message in [
        (few, 0.99, r"at most 0\.95, not 0\.99.*at least 99 rows"),
        (few, 90, "a fraction such as 0.9"),
        (gpunn.train(*blobs(inputs=4), **QUICK), 0.9, "classes.*predict_proba"),
        (gpunn.train(X, y, recipe="plain", **QUICK), 0.9, "validation=0.2"),
        (gpunn.train(X, y, members=2, **QUICK).members[0], 0.9, "one member"),
        (gpunn.load(FOLDER / "1-ensemble.model"), 0.9, "0.1.0"),
    ]:
        with pytest.raises(gpunn.InputError, match=message):
            model.predict_interval(X, coverage)


def test_quantiles_hold_where_it_is_quiet_and_where_it_is_noisy(tmp_path):
    gpunn.train(*uneven(4000, 0), loss=Quantile([0.1, 0.5, 0.9])).save(tmp_path / "model")
    model, (X, y) = gpunn.load(tmp_path / "model"), uneven(20_000, 1)
    for half in X[:, 1] < 0, X[:, 1] > 0:
        shares = (y[half, None] <= model.predict(X[half])).mean(axis=0)
        np.testing.assert_allclose(shares, [0.1, 0.5, 0.9], atol=0.035)
    assert abs(covered(model, X, y, 0.95).mean() - 0.95) < 0.02
    assert model.score(X, y) == pytest.approx(
        1 - np.mean((model.predict(X)[:, 1] - y) ** 2) / y.var()
    )


def test_the_loss_is_the_pinball_loss_of_each_level_and_target():
    z, y = np.random.default_rng(0).normal(size=(2, 50, 6))
    each = [mean_pinball_loss(y[:, i], z[:, i], alpha=[0.2, 0.5, 0.7][i // 2]) for i in range(6)]
    assert Quantile([0.2, 0.5, 0.7]).value(z, y, np).mean() == pytest.approx(sum(each))


def test_quantiles_never_cross_and_keep_their_targets_apart():
    X, y = curve()
    levels = Quantile(np.array([0.49, 0.5, 0.51]))
    predicted = gpunn.train(X, np.c_[y, y + 1000], loss=levels, recipe="smooth", **QUICK).predict(
        5 * X
    )
    assert predicted.shape == (300, 2, 3) and (np.diff(predicted) >= 0).all()
    assert predicted[:, 0].max() < 500 < predicted[:, 1].min()
    assert gpunn.train(X, y, loss=Quantile(0.9), **QUICK).predict(X).shape == (300,)


def test_misuse_of_quantiles_is_refused():
    for levels in [], [0.9, 0.1], [10, 90], [0.5, 0.5], "median", None, [np.nan]:
        with pytest.raises(gpunn.InputError, match="must rise"):
            Quantile(levels)
    X, y = curve()
    model = gpunn.train(X, y, loss="quantile", **QUICK)
    assert gpunn.train(X, y, start=model, epochs=1).predict(X).shape == (300, 3)
    with pytest.raises(gpunn.InputError, match="does not suit the outputs"):
        gpunn.train(X, y, start=model, loss=Quantile([0.2, 0.5, 0.8]))
    with pytest.raises(gpunn.InputError, match="does not suit classification"):
        gpunn.train(X, y > 0, task="classification", loss="quantile")


def test_held_out_rows_correct_quantiles_that_training_left_too_close():
    model = gpunn.train(
        *uneven(6000, 0), loss="quantile", recipe="linear", epochs=2, learning_rate=1e-3
    )
    X, y = uneven(20_000, 1)
    np.testing.assert_allclose(
        (y[:, None] <= model.predict(X)).mean(axis=0), [0.1, 0.5, 0.9], atol=0.03
    )


def test_rows_that_most_members_learned_by_heart_do_not_narrow_the_intervals():
    X, y = curve(4600, inputs=60)
    y += np.random.default_rng(1).normal(size=len(y))
    model = gpunn.train(X[:600], y[:600], hidden=128, members=8, recipe="smooth", epochs=30)
    assert 0.87 < covered(model, X[600:], y[600:]).mean() < 0.95


def test_a_blank_that_training_never_saw_widens_an_interval_by_what_its_column_explains():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"a": rng.normal(size=5000), "noise": rng.normal(size=5000)})
    X["kind"] = rng.choice(list("pqrst"), 5000)
    y = X["a"] + X["kind"].map(ord) / 2 + rng.normal(0, 0.3, 5000)
    model, X, y = gpunn.train(X[:2000], y[:2000], hidden=32, members=4), X[2000:], y[2000:]
    for blank in {"a": np.nan}, {"kind": None}, {"noise": np.nan}:
        assert 0.85 < covered(model, X.assign(**blank), y).mean() < 0.96
    row = X.iloc[0].to_dict() | {"kind": "new"}
    np.testing.assert_allclose(
        model.predict_interval(row), np.array(model.predict_interval([row] * 2))[:, :1]
    )


def test_quantiles_of_amounts_that_span_decades_hold_among_the_small_ones():
    rng = np.random.default_rng(2)
    X = rng.normal(size=(15_000, 2))
    y = np.exp(2 * X[:, 0] + rng.normal(size=15_000))
    model = gpunn.train(X[:5000], y[:5000], loss="quantile", hidden=32, members=8)
    model, X, y = pickle.loads(pickle.dumps(model)), X[5000:], y[5000:]
    for half in X[:, 0] < 0, X[:, 0] > 0:
        shares = (y[half, None] <= model.predict(X[half])).mean(axis=0)
        np.testing.assert_allclose(shares, [0.1, 0.5, 0.9], atol=0.035)
    with pytest.raises(gpunn.InputError, match="does not suit the outputs"):
        gpunn.train(X, y, start=gpunn.train(X, y, loss=Quantile(0.9), **QUICK), loss="squared")


def test_rows_that_can_be_read_only_once_get_their_intervals():
    X, y = curve()
    X = pd.DataFrame(X, columns=list("abcd"))
    model, stream = gpunn.train(X, y, **QUICK), pyarrow.Table.from_pandas(X).to_reader()
    np.testing.assert_array_equal(model.predict_interval(stream), model.predict_interval(X))


def test_a_few_records_are_read_once_for_their_intervals(monkeypatch):
    X, y = curve()
    X = pd.DataFrame(X, columns=list("abcd"))
    model, reader = gpunn.train(X, y, recipe="smooth", **QUICK), Mock(wraps=read_records)
    monkeypatch.setattr("gpunn.model.api.read_records", reader)
    X.loc[0, "a"] = np.nan
    found = model.predict_interval(X[:2].to_dict("records"))
    assert reader.call_count == 1
    np.testing.assert_allclose(found, np.array(model.predict_interval(X))[:, :2])
