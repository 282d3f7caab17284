"""The `tabular` recipe, from raw numbers to predictions, against the docs in plain NumPy."""

from itertools import pairwise

import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax

import gpunn
from tests.helpers import blurred

EPOCHS, BATCH, HIDDEN = 50, 64, (96, 96, 96)
GOLDEN = np.uint32(0x9E3779B9)


def encoder(X):
    X = blurred(X)
    low, median, high = np.percentile(X, [25, 50, 75], axis=0)

    def squashed(X):
        z = (X - median) / (high - low)
        return z / np.sqrt(1 + (z / 3) ** 2)

    ranks = np.linspace(0, len(X) - 1, min(32, len(X) // 24) + 1).round().astype(int)
    edges = np.sort(squashed(X), axis=0)[ranks]

    def encode(X):
        z = squashed(X)
        ramps = [
            0.4 * np.clip((z[:, j] - a) / (b - a), 0, 1) - 0.2
            for j in range(X.shape[1])
            for a, b in pairwise(edges[:, j])
        ]
        return np.column_stack([z, *ramps])

    return encode


def generator(purpose):
    return np.random.default_rng(np.random.SeedSequence(0, spawn_key=(purpose, 0, 0)))


def scramble(bits):
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def mask(step, layer, shape):
    key = scramble(np.uint32([generator(2).integers(2**32)]) + np.uint32([step]) * GOLDEN)
    rows = scramble(scramble(key + layer) + np.arange(shape[0], dtype=np.uint32))
    bits = scramble(rows[:, None] + np.arange(shape[1], dtype=np.uint32) * GOLDEN)
    return (bits >> 8 >= 0.1 * 2**24) / 0.9


def forward(p, x, step=None):
    """The output, and each layer's input and the slope that led to it."""
    inputs, slopes = [x * p["scale"]], []
    for i in range(len(HIDDEN)):
        z = inputs[-1] @ p["W", i] + p["b", i]
        gate, kept = np.tanh(np.logaddexp(0, z)), 1 if step is None else mask(step, i, z.shape)
        inputs.append(z * gate * kept)
        slopes.append((gate + z * (1 - gate**2) / (1 + np.exp(-z))) * kept)
    return inputs[-1] @ p["W", len(HIDDEN)] + p["b", len(HIDDEN)], inputs, slopes


def train_by_hand(x, y, rate, slope):
    """Yield each epoch's average of the weights."""
    rng, sizes = generator(0), [x.shape[1], *HIDDEN, y.shape[1]]
    p, ratios = {"scale": np.ones(sizes[0])}, {"scale": 96}
    for i, (a, b) in enumerate(pairwise(sizes)):
        is_hidden = i < len(HIDDEN)
        p["W", i] = rng.standard_normal((a, b)) / a**0.5 if is_hidden else np.zeros((a, b))
        p["b", i] = rng.standard_normal(b) if is_hidden else np.zeros(b)
        ratios |= {("W", i): (256 / a) ** 0.5, ("b", i): 1.6}
    m, s, average = dict.fromkeys(p, 0), dict.fromkeys(p, 0), None
    starts = range(0, len(x), BATCH)
    for step, start in enumerate([*starts] * EPOCHS):
        rows, t = slice(start, start + BATCH), step / (len(starts) * EPOCHS)
        now = rate * max(1e-3, (1 - np.cos(2 * np.pi * np.log2(1 + 15 * t))) / 2)
        z, inputs, slopes = forward(p, x[rows], step)
        d, g = slope(z, y[rows]) / len(z), {}
        for i in reversed(range(len(sizes) - 1)):
            g["W", i], g["b", i] = inputs[i].T @ d, d.sum(axis=0)
            d = d @ p["W", i].T * (slopes[i - 1] if i else x[rows])
        g["scale"] = d.sum(axis=0)
        for k in p:
            m[k], s[k] = 0.9 * m[k] + 0.1 * g[k], 0.95 * s[k] + 0.05 * g[k] ** 2
            mean, square = m[k] / (1 - 0.9 ** (step + 1)), s[k] / (1 - 0.95 ** (step + 1))
            decayed = p[k] * (1 if k == "scale" else 1 - 0.2 * now)
            p[k] = decayed - now * ratios[k] * mean / (np.sqrt(square) + 1e-8)
        if start == starts[-1]:
            share = 40 / EPOCHS
            average = {k: (1 - share) * (average or p)[k] + share * p[k] for k in p}
            yield average


def noisy(rows, seed, noise=1):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, 3))
    return X * [1, 50, 0.1] + 7, X[:, 0] * X[:, 1] + X[:, 2] + noise * rng.normal(size=rows)


def ours(engine, X, y, pair):
    options = {"epochs": EPOCHS, "shuffle": False, "dtype": "float64", "device": "cpu"}
    options |= {"members": 1, "patience": EPOCHS}
    model = gpunn.train(X, y, recipe="tabular", validation=pair, engine=engine, **options)
    assert model.engine == engine
    return model


@pytest.mark.parametrize("engine", ["eager", "compiled"])
def test_classes(engine):
    (X, y), (X_val, y_val) = (
        (X, np.digitize(y, [-1, 1])) for X, y in (noisy(400, 0), noisy(90, 1, 1.6))
    )
    encode, one_hot = encoder(X), np.eye(3)
    averages = train_by_hand(encode(X), one_hot[y], 0.0025, lambda z, y: softmax(z, 1) - y)
    outputs = [forward(p, encode(X_val))[0] for p in averages]

    def loss(z, wanted=one_hot[y_val]):
        return -(wanted * log_softmax(z, 1)).sum(axis=1).mean()

    losses = [min(loss(z / 2 ** (k / 2)) for k in range(-2, 5)) for z in outputs]
    best = outputs[np.argmin(losses)]
    doubting = minimize_scalar(
        lambda t: loss(best / t) + loss(best / t, 1 / 3) / 91, bounds=(0.2, 9)
    )

    model = ours(engine, X, y, (X_val, y_val))
    np.testing.assert_allclose(model.history["validation_loss"], losses, rtol=1e-7)
    errors = [(z.argmax(axis=1) != y_val).mean() for z in outputs]
    np.testing.assert_allclose(model.history["validation_error"], errors)
    assert model.best_epoch == np.argmin(losses) + 1 < EPOCHS
    assert doubting.x > 1.15  # or a missing temperature would not show
    odds = np.diff(np.log(model.predict_proba(X_val)), axis=1)
    temperatures = np.diff(best, axis=1) / odds
    np.testing.assert_allclose(temperatures, temperatures[0, 0], rtol=1e-5)
    assert abs(np.log2(temperatures[0, 0] / doubting.x)) < 1 / 12  # half a step of the search


@pytest.mark.parametrize("engine", ["eager", "compiled"])
def test_numbers(engine):
    (X, y), (X_val, y_val) = noisy(400, 0), noisy(90, 1)
    encode, scaled = encoder(X), (y[:, None] - y.mean()) / y.std()
    averages = train_by_hand(encode(X), scaled, 0.004, lambda z, y: z - y)
    predictions = [forward(p, encode(X_val))[0][:, 0] * y.std() + y.mean() for p in averages]
    losses = [((p - y_val) ** 2).mean() / y.var() / 2 for p in predictions]

    model = ours(engine, X, y, (X_val, y_val))
    np.testing.assert_allclose(model.history["validation_loss"], losses, rtol=1e-7)
    assert model.best_epoch == np.argmin(losses) + 1 < EPOCHS
    np.testing.assert_allclose(model.predict(X_val), predictions[np.argmin(losses)], atol=1e-7)
