"""One of several targets may be missing, and then adds nothing."""

import numpy as np
import pandas as pd
import pytest

import gpunn
from gpunn.network import losses
from gpunn.sklearn import TabularRegressor
from tests.helpers import assert_same_training, curve


def with_gaps(y, share=0.4):
    return np.where(np.random.default_rng(5).random(y.shape) < share, np.nan, y)


@pytest.mark.parametrize(
    "name", [name for name in losses.LOSSES if name not in ("cross_entropy", "quantile")]
)
def test_the_loss_is_that_of_the_cells_that_are_there(name):
    rng, loss = np.random.default_rng(0), losses.LOSSES[name]()
    z, y = rng.normal(size=(20, 3)), with_gaps(rng.random((20, 3)))
    cells = z.reshape(-1, 1), y.reshape(-1, 1), np
    value, slope = (
        np.nan_to_num(f(*cells)).reshape(20, 3) * ~np.isnan(y) for f in (loss.value, loss.slope)
    )
    skipping = losses.SkippingGaps(loss)
    np.testing.assert_allclose(skipping.value(z, y, np)[:, 0], value.sum(axis=1), atol=1e-12)
    np.testing.assert_allclose(skipping.slope(z, y, np), slope)


@pytest.mark.parametrize("loss", ["squared", "tweedie", "binary_cross_entropy", "quantile"])
@pytest.mark.parametrize("hidden", [3, 40])
def test_it_compiles_like_the_rest(loss, hidden):
    X, y = curve()
    y = with_gaps(np.c_[y > 0, y > 1])
    options = {"loss": loss, "hidden": hidden, "epochs": 3, "dtype": "float64", "recipe": "smooth"}
    eager, compiled = (gpunn.train(X, y, engine=e, **options) for e in ("eager", "compiled"))
    assert (eager.engine, compiled.engine) == ("eager", "compiled")
    assert_same_training(compiled, eager)


def test_each_output_learns_from_the_rows_that_have_it():
    def data(seed):
        X, y = curve(1000, seed=seed)
        frame = pd.DataFrame(X).assign(shop=[f"shop {n}" for n in np.arange(1000) % 50])
        return frame, np.c_[100 + y, 200 + 30 * X[:, 2]] + np.random.default_rng(seed).random(
            (1000, 2)
        ) / 5

    (X, y), (X_new, y_new) = data(0), data(1)
    model = gpunn.train(X, pd.DataFrame(with_gaps(y)).astype("Float64"))
    predicted, (low, high) = model.predict(X_new), model.predict_interval(X_new)
    assert abs(predicted[:, 0] - y_new[:, 0]).mean() < 0.2
    assert abs(predicted[:, 1] - y_new[:, 1]).mean() < 0.2 * 30
    np.testing.assert_allclose(((low <= y_new) & (y_new <= high)).mean(axis=0), 0.9, atol=0.06)
    assert set(model.importances(X_new, with_gaps(y_new)).index[:3]) == {"0", "1", "2"}


def test_scores_and_validation_errors_count_only_what_is_there():
    X, y = curve()
    y = with_gaps(np.c_[y, 2 * y])
    model = gpunn.train(X, y, recipe="plain", validation=(X, y), metric="mae", epochs=5)
    errors = model.predict(X) - y
    assert min(model.history["validation_metric"]) == pytest.approx(np.nanmean(abs(errors)), 1e-5)
    expected = 1 - np.mean(np.nanmean(errors**2, axis=0) / np.nanvar(y, axis=0))
    assert model.score(X, y) == pytest.approx(expected)
    estimator = TabularRegressor(hidden=8, epochs=5).fit(X, y)
    assert estimator.score(X, y) == pytest.approx(estimator.model_.score(X, y))


def test_a_missing_label_is_not_a_no():
    X, _ = curve(800)
    y = X[:, :2] > [-1, 0]
    model = gpunn.train(X, with_gaps(y, 0.7), hidden=16, metric="auc")
    assert model.task == "multilabel" and model.score(X, y) > 0.85
    np.testing.assert_allclose(model.predict_proba(X).mean(axis=0), y.mean(axis=0), atol=0.05)
    assert model.score(X, with_gaps(model.predict(X))) == 1


@pytest.mark.parametrize(
    ("y", "message"),
    [
        ([[0.5], [np.nan], [2.0]], "row 1 is missing"),
        ([[0.5, None], [1.0, None], [2.0, None]], "column 1 is missing in every row"),
        ([[1, 0], [0, 1], [np.nan, 0]], "row 2, column 0.*one-hot"),
    ],
)
def test_gaps_that_leave_nothing_to_learn_are_refused(y, message):
    with pytest.raises(gpunn.InputError, match=message):
        gpunn.train(np.eye(3), y)
