"""The model that comes back is a good one, whatever the data's quirks and however training ends."""

import os
import signal
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, mean_pinball_loss, roc_auc_score

import gpunn
from tests.helpers import blobs, curve, flat

QUICK = {"recipe": "tabular", "hidden": (32, 32), "epochs": 40, "batch_size": 64}


class Pinball:
    """A user's loss, whose minimum is the 90% quantile."""

    link = "identity"

    def value(self, z, y, xp):
        return xp.sum(xp.maximum(0.9 * (y - z), 0.1 * (z - y)), axis=1, keepdims=True)

    def slope(self, z, y, xp):
        return xp.astype(z > y, z.dtype) - 0.9


def risky(rows, offset, slope, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, 4))
    risk = 1 / (1 + np.exp(offset - slope * X[:, 0]))
    return X, rng.random(rows) < risk, risk


def test_a_rare_class_is_ranked_almost_as_well_as_by_its_true_risk():
    X, y, risk = risky(24_000, 4.5, 1.2)
    found = gpunn.train(X[:4000], y[:4000], **QUICK).predict_proba(X[4000:])[:, 1]
    assert roc_auc_score(y[4000:], found) > roc_auc_score(y[4000:], risk[4000:]) - 0.04


def test_the_best_epoch_has_the_lowest_loss_and_is_returned_calibrated():
    X, y, _ = risky(2200, 0, 1)
    model = gpunn.train(X[:200], y[:200], validation=(X[200:], y[200:]), **QUICK | {"epochs": 150})
    losses = model.history["validation_loss"]
    assert model.best_epoch == np.argmin(losses) + 1 != np.argmin(model.history["validation_error"])
    p = model.predict_proba(X[200:]).astype(float)
    found, *others = (
        log_loss(y[200:], p**power / (p**power).sum(axis=1, keepdims=True))
        for power in (1, 0.85, 1.15)
    )
    assert found < min(others) and found == pytest.approx(min(losses), rel=0.01)


def test_a_users_own_loss_picks_the_epoch():
    X, y = curve(3000)
    y = y + np.random.default_rng(1).normal(size=3000)
    model = gpunn.train(X[:300], y[:300], validation=(X[300:], y[300:]), loss=Pinball(), **QUICK)
    losses, errors = model.history["validation_loss"], model.history["validation_error"]
    assert model.best_epoch == np.argmin(losses) + 1 != np.argmin(errors) + 1
    found = mean_pinball_loss(y[300:], model.predict(X[300:]), alpha=0.9)
    assert found == pytest.approx(min(losses) * model.fitted.targets.scale[0], rel=1e-5)


@pytest.mark.parametrize("validation", [None, 0])
def test_probabilities_have_no_floor(validation):
    X, y, risk = risky(6000, 6, 4)
    found = gpunn.train(X, y, validation=validation, **QUICK).predict_proba(X)[:, 1]
    assert found[risk < 1e-3].mean() < 2e-3


@pytest.mark.parametrize("options", [{}, {"recipe": "plain", "schedule": "cyclic"}])
def test_a_generous_limit_does_not_slow_the_start(options):
    X, y = curve(1000)
    stop = {"hidden": 32, "batch_size": 32, "callback": lambda epoch: epoch.number == 30}
    assert gpunn.train(X, y, epochs=10**6, **stop | options).score(X, y) > 0.9


@pytest.mark.parametrize("loss", ["absolute", gpunn.Huber(0.5), Pinball()])
def test_a_robust_loss_is_not_scaled_by_wild_targets(loss):
    X, truth = curve(1500)
    y = np.where(np.arange(1500) % 100 == 0, 1e6, truth)
    assert gpunn.train(X, y, loss=loss, **QUICK).score(X, truth) > 0.9


@pytest.mark.parametrize("size", [1e-200, 1e200])
def test_targets_whose_squares_do_not_fit_a_float(size):
    X, y = curve(800)
    assert gpunn.train(X, y * size, task="regression", **QUICK).score(X, y * size) > 0.95


@pytest.mark.parametrize("recipe", ["tabular", "plain"])
@pytest.mark.parametrize("scale", [2.0**-900, 2.0**900])
def test_only_the_ratios_of_weights_matter(recipe, scale):
    X, y = curve()
    weight, options = np.arange(300) % 5, {"recipe": recipe, "hidden": 8, "epochs": 5}
    found, expected = (gpunn.train(X, y, sample_weight=weight * s, **options) for s in (scale, 1))
    np.testing.assert_array_equal(flat(found), flat(expected))


@pytest.mark.parametrize("engine", ["eager", "compiled"])
@pytest.mark.parametrize("least", [1e-6, 1e-44])
def test_rows_of_almost_no_weight_teach_almost_nothing(engine, least):
    X, truth = curve(1600)
    is_stale = np.arange(1600) >= 800
    y, weight = np.where(is_stale, -3 * truth, truth), np.where(is_stale, least, 1)
    options = QUICK | {"sample_weight": weight, "shuffle": False, "engine": engine}
    model, never_misled = (gpunn.train(X, own, **options) for own in (y, truth))
    assert model.engine == engine and never_misled.score(X, truth) > 0.9
    assert model.score(X, truth) == pytest.approx(never_misled.score(X, truth), abs=0.002)


def repeated(*counts, first=0):
    return np.repeat(np.arange(len(counts)) + first, counts)


@pytest.mark.parametrize(
    "y",
    [
        *(np.random.default_rng(0).poisson(rate, 2000) for rate in (0.7, 1.5, 6)),
        np.random.default_rng(0).geometric(0.4, 500).astype(float),
        repeated(800, 20, 45, 60, 40, 20, 8, 2),
        repeated(400, 250, 160, 110, 80),
        repeated(900, 40, 30, 20, 10),
        repeated(350, 228, 148, 96, 62, 116),
        repeated(3000, 2000, 1500, 900, 500, 700, 200, 100, 80, 30, 250, 20, 40),
    ],
)
def test_counts_ask_for_the_task(y):
    with pytest.raises(gpunn.InputError, match=r'like counts.*task="regression"'):
        gpunn.train(np.ones((len(y), 1)), y)


@pytest.mark.parametrize(
    "y",
    [
        np.random.default_rng(0).integers(10, size=200),
        repeated(900, 80, 15, 5),
        repeated(900, 25, 25, 25, 25),
        repeated(100, 100, 100, 100, 100, 3),
        repeated(365, 488, 62, 5, 16, 30, 35, first=1),
        np.repeat([1, 2, 3, 5, 6, 7], [70, 76, 17, 13, 9, 29]),
        np.repeat([200, 301, 404, 500, 503], [500, 200, 80, 20, 5]),
    ],
)
def test_labels_just_work(y):
    assert gpunn.train(y[:, None], y, hidden=2, epochs=1).task == "classification"


def test_a_models_weights_bring_its_encoding_and_bare_ones_are_refused():
    X, y = curve(1200)
    X = pd.DataFrame(X, columns=list("abcd"))
    first = gpunn.train(X[:600], y[:600], **QUICK)
    is_late = (np.arange(1200) >= 600) & (X["a"] > 0.5)  # with another centre and scale
    still = QUICK | {"learning_rate": 1e-12}
    second = gpunn.train(X[is_late].iloc[:, ::-1], y[is_late], weights=first.weights, **still)
    np.testing.assert_allclose(second.predict(X), first.predict(X), atol=1e-4)
    with pytest.raises(gpunn.InputError, match="bare arrays"):
        gpunn.train(X, y, weights=list(first.weights), **QUICK)


def fail():
    raise ZeroDivisionError


@pytest.mark.parametrize(
    ("ending", "error"),
    [(fail, ZeroDivisionError), (lambda: os.kill(os.getpid(), signal.SIGTERM), SystemExit)],
)
def test_whatever_ends_training_carries_the_best_model(ending, error):
    X, y = curve(600)
    with pytest.raises(error) as caught:
        gpunn.train(X, y, callback=lambda epoch: epoch.number == 30 and ending(), **QUICK)
    stopped = gpunn.train(X, y, callback=lambda epoch: epoch.number == 30, **QUICK)
    np.testing.assert_array_equal(flat(caught.value.model), flat(stopped))
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_ctrl_c_as_a_small_tables_refit_starts_keeps_the_first_model():
    def interrupt(epoch):
        raise KeyboardInterrupt

    X, y = curve(200)
    with pytest.raises(KeyboardInterrupt) as caught:
        gpunn.train(X, y, hidden=32, callback=interrupt)
    assert caught.value.model.score(X, y) > 0.9


def test_compiled_code_is_freed_safely_from_a_reference_cycle():
    code = """
import gc
from gpunn.engines.cpu import jit
gc.disable()
code = jit.object_file("define void @f() {\\n ret void\\n}", jit.host())
for _ in range(20):
    cycle = [jit.Library([code], jit.host())]
    cycle.append(cycle)
    function = cycle[0].function("f", 0)
del cycle
gc.collect()
function()
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_calibrating_thousands_of_classes_holds_no_table_of_every_probability():
    X, y = blobs(100_000, classes=2000)
    tracemalloc.start()
    gpunn.train(
        X[:4000],
        y[:4000],
        task="classification",
        validation=(X[:20_000], y[:20_000]),
        recipe="tabular",
        hidden=4,
        epochs=1,
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000 * 2000 * 4
