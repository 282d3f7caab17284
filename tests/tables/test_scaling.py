"""Scaling that loses nothing."""

import numpy as np
import pytest

import gpunn
from gpunn.tables.scaling import Scaling
from tests.helpers import curve
from tests.tables.test_statistics import prepared


@pytest.mark.parametrize("squashes", [True, False])
@pytest.mark.parametrize("codes", [[-999], [9999], [-999, -998], [-9999, 99999]])
@pytest.mark.parametrize("share", [0.02, 0.3, 0.8])
@pytest.mark.parametrize("values", ["normal", "lognormal", "flags"])
def test_a_sentinel_leaves_the_rest_of_its_column_as_it_would_be(squashes, codes, share, values):
    rng = np.random.default_rng(0)
    clean = (rng.random(1000) < 0.4) * 1.0 if values == "flags" else getattr(rng, values)(size=1000)
    coded = np.r_[clean, rng.choice(codes, round(1000 * share / (1 - share)))][:, None]
    found, expected = (Scaling.fit(own, squashes=squashes) for own in (coded, coded[:1000]))
    encoded = found.apply(coded, "float64")
    np.testing.assert_allclose(encoded[:1000, 0], expected.apply(coded[:1000], "float64")[:, 0])
    np.testing.assert_array_equal(encoded[:, 1 : 1 + len(codes)], coded == codes)


@pytest.mark.parametrize(
    "values",
    [[0, 1], [1, 2, 4, 8, 16, 32], [1, 10, 100, 1000], [0, 1, 5, 100], [0, 1000, 1010, 1020]],
)
def test_ordinary_values_are_no_sentinels(values):
    assert not len(Scaling.fit(np.tile(values, 50)[:, None] * 1.0, squashes=True).sentinels)


def test_a_spike_swallows_one_ramp_at_most():
    rng = np.random.default_rng(0)
    x = np.where(rng.random(5000) < 0.95, 0, rng.uniform(1, 9, 5000))
    assert len(Scaling.fit(x[:, None], squashes=True).ramped) >= 30


def test_tabular_keeps_the_proportions_of_a_long_tail():
    rng = np.random.default_rng(0)
    x = rng.lognormal(0, 2, (1000, 1))
    model = gpunn.train(x, 3 * x[:, 0] - 5, recipe="tabular")
    assert model.score(x, 3 * x[:, 0] - 5) > 0.95


def test_a_curve_shares_one_scale_and_other_outputs_do_not():
    X, y = curve()
    along = y[:, None] * np.exp(-np.linspace(0, 4, 20))
    scale = prepared(X, along).targets.scale
    np.testing.assert_allclose(scale, np.sqrt(along.var(axis=0).mean()))
    unlike = y[:, None] * [1, 1000, 1, 0.01, 5, 1]
    np.testing.assert_allclose(prepared(X, unlike).targets.scale, unlike.std(axis=0))


def test_a_target_that_spans_decades_is_right_at_every_size_and_adds_up():
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (3000, 2))
    mean = np.exp(4 * X[:, 0] + 2 * X[:, 1] ** 2)
    y = mean * rng.gamma(400, 1 / 400, 3000)
    model = gpunn.train(X[:800], y[:800])
    predicted = model.predict(X[800:])
    assert np.median(abs(predicted / mean[800:] - 1)) < 0.05
    assert predicted.sum() == pytest.approx(y[800:].sum(), rel=0.03)
    squared = gpunn.train(X[:800], y[:800], recipe="linear")
    assert squared.predict(X).min() == 0


def test_float64_input_gets_slopes_by_finite_differences():
    X, y = curve()
    model = gpunn.train(X, y, recipe="smooth", epochs=100)
    fine, coarse = ((model.predict(X[:9] + h) - model.predict(X[:9] - h)) / h for h in (1e-8, 1e-3))
    np.testing.assert_allclose(fine, coarse, atol=1e-4)
    assert abs(coarse).min() > 0.01


def test_only_the_output_that_spans_decades_has_a_floor():
    X, _ = curve()
    predicted = gpunn.train(X, np.c_[np.exp(3 * X[:, 0]), X[:, 1]], recipe="linear").predict(X)
    assert predicted[:, 0].min() == 0 and predicted[:, 1].min() < -1


def test_a_value_near_a_sentinel_counts_as_it():
    scaling = Scaling.fit(np.r_[np.linspace(1000, 1020, 99), np.zeros(30)][:, None], squashes=False)
    np.testing.assert_array_equal(scaling.apply(np.array([[0.0], [1]]), "float64"), [[0, 1]] * 2)
