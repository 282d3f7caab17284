"""The three steps, on every array library."""

import copy
import pickle

import numpy as np
import pytest

import gpunn
from gpunn import nn
from tests.helpers import needed, shared
from tests.nn.parts import EVERY_LAYER, Gate, rows_with_ids

SIGMOID = nn.Activation("sigmoid")
CLASSIC = nn.Sequential(nn.Dense(5), SIGMOID, nn.Dense(3), SIGMOID)
X = np.random.default_rng(0).normal(size=(6, 4))


def article(name):
    table = np.loadtxt(shared("article") / name, delimiter=",", skiprows=1)
    return table[:, :4], table[:, 4:]


def descend(network, x, target, steps, *, jit=lambda step: step, keys=None, **settings):
    @jit
    def step(parameters, state, x, target, key):
        output, saved = nn.feedforward(network, parameters, x, key=key)
        gradients = nn.backprop(network, parameters, saved, output - target)
        return nn.adjust(parameters, gradients, state, **settings)

    parameters, state = nn.init(network, x, seed=0), None
    for key in keys or [None] * steps:
        parameters, state = step(parameters, state, x, target, key)
    return parameters


def jit_of(lib):
    return needed("jax").jit if "jax" in lib.xp.__name__ else lambda step: step


def test_the_published_network_reaches_its_accuracy():
    parameters = descend(CLASSIC, *article("train.csv"), 5000, optimizer="sgd", learning_rate=0.3)
    x, target = article("test.csv")
    output, _ = nn.feedforward(CLASSIC, parameters, x)
    assert np.mean(output.argmax(axis=1) == target.argmax(axis=1)) >= 0.96


def test_its_first_steps_are_the_textbooks_in_every_library(lib):
    x, target = X, np.eye(3)[np.arange(6) % 3]
    w1, b1, w2, b2 = nn.init(CLASSIC, x).values()
    for _ in range(3):
        hidden = 1 / (1 + np.exp(-x @ w1 - b1))
        output = 1 / (1 + np.exp(-hidden @ w2 - b2))
        delta2 = (output - target) * output * (1 - output)
        delta1 = delta2 @ w2.T * hidden * (1 - hidden)
        w1, b1 = w1 - 0.3 * x.T @ delta1, b1 - 0.3 * delta1.sum(axis=0)
        w2, b2 = w2 - 0.3 * hidden.T @ delta2, b2 - 0.3 * delta2.sum(axis=0)
    settings = {"optimizer": "sgd", "learning_rate": 0.3, "jit": jit_of(lib)}
    found = descend(CLASSIC, lib.put(x), lib.put(target), 3, **settings)
    for name, expected in {"0.weight": w1, "0.bias": b1, "2.weight": w2, "2.bias": b2}.items():
        np.testing.assert_allclose(lib.get(found[name]), expected, atol=1e-13, strict=True)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-10), ("float32", 1e-4)])
def test_every_layer_takes_the_same_steps_in_every_library(lib, dtype, tolerance):
    network, (x, y) = nn.Sequential(*EVERY_LAYER, nn.Dense(1)), rows_with_ids(20)
    x, target = x.astype(dtype), y[:, None].astype(dtype)
    settings = {"keys": [7, 8], "learning_rate": 0.01, "weight_decay": 0.1}
    settings["optimizer"] = gpunn.Adam(epsilon=0.01)
    found = descend(network, lib.put(x), lib.put(target), 2, jit=jit_of(lib), **settings)
    for name, expected in descend(network, x, target, 2, **settings).items():
        assert lib.get(found[name]).dtype == dtype
        np.testing.assert_allclose(lib.get(found[name]), expected, atol=tolerance, err_msg=name)


def test_adjust_is_pytorchs_adamw():
    torch, rng = needed("torch"), np.random.default_rng(0)
    parameters, state = {"w": rng.normal(size=(3, 2))}, None
    theirs = torch.tensor(parameters["w"], requires_grad=True)
    optimizer = torch.optim.AdamW([theirs], lr=0.1, weight_decay=0.3)
    for gradient in rng.normal(size=(4, 3, 2)):
        settings = {"learning_rate": 0.1, "weight_decay": 0.3}
        parameters, state = nn.adjust(parameters, {"w": gradient}, state, **settings)
        theirs.grad = torch.tensor(gradient)
        optimizer.step()
    np.testing.assert_allclose(parameters["w"], theirs.detach(), rtol=1e-12)


def test_they_change_nothing_that_they_are_given():
    network, (x, _) = nn.Sequential(EVERY_LAYER), rows_with_ids(9)
    parameters = nn.init(network, x)
    output, saved = nn.feedforward(network, parameters, x, key=1)
    gradients = nn.backprop(network, parameters, saved, output)
    _, state = nn.adjust(parameters, gradients)
    given = x, output, parameters, gradients, state
    before = copy.deepcopy(given)
    nn.feedforward(network, parameters, x, key=1)
    nn.backprop(network, parameters, saved, output, inputs=True)
    nn.adjust(parameters, gradients, state)
    np.testing.assert_equal(given, before)


def test_train_takes_these_very_steps():
    layers, (x, y) = [nn.Dense(5), nn.LayerNorm(), Gate()], rows_with_ids(30)
    options = {"recipe": "plain", "optimizer": "sgd", "schedule": "constant", "weight_decay": 0}
    options |= {"epochs": 3, "batch_size": 30, "validation": 0, "dtype": "float64", "seed": 0}
    model = gpunn.train(x, y, layers=layers, learning_rate=0.1, engine="compiled", **options)
    target = y[:, None]
    settings = {"optimizer": "sgd", "learning_rate": 0.1 / 30}
    for name, expected in descend(model.network, model.encode(x), target, 3, **settings).items():
        np.testing.assert_allclose(model.parameters[name], expected, atol=1e-10, err_msg=name)


def test_names_slices_and_printing():
    network = nn.Sequential(nn.Dense(3), SIGMOID, nn.Residual(nn.LayerNorm(), nn.Dense(3, False)))
    parameters = nn.init(network, X)
    shapes = {"0.weight": (4, 3), "0.bias": (3,), "2.0.weight": (3,), "2.0.bias": (3,)}
    assert {n: a.shape for n, a in parameters.items()} == shapes | {"2.1.weight": (3, 3)}
    hidden, _ = nn.feedforward(network[:2], parameters, X)
    np.testing.assert_allclose(hidden, 1 / (1 + np.exp(-X @ parameters["0.weight"])))
    whole, _ = nn.feedforward(network, parameters, X)
    np.testing.assert_array_equal(nn.feedforward(network[2:], parameters, hidden)[0], whole)
    assert str(network).splitlines() == [
        "Sequential(",
        "  0: Dense(3)",
        "  1: Activation('sigmoid')",
        "  2: Residual(",
        "    0: LayerNorm()",
        "    1: Dense(3, bias=False)",
        "  )",
        ")",
    ]
    assert pickle.loads(pickle.dumps(network)) == network != network[:2]


def test_dropout_needs_a_key_and_each_key_and_layer_drops_its_own():
    network, x = nn.Sequential(nn.Dropout(0.5), nn.Dropout(0.5)), np.ones((200, 100))
    np.testing.assert_array_equal(nn.feedforward(network, {}, x)[0], x)
    first, again, second = (nn.feedforward(network, {}, x, key=key)[0] for key in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert np.unique(first).tolist() == [0, 4] and first.mean() == pytest.approx(1, abs=0.05)
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.03


def test_a_sine_networks_gradient_keeps_its_size_through_depth():
    sine, x = nn.Activation("sine"), np.random.default_rng(0).uniform(-1, 1, (500, 2))
    hidden = [layer for _ in range(8) for layer in (nn.Dense(256, init="sine"), sine)]
    network = nn.Sequential(nn.Dense(256, init="sine_first"), sine, *hidden)
    parameters = nn.init(network, x)
    output, saved = nn.feedforward(network, parameters, x)
    d_output = np.random.default_rng(1).normal(size=output.shape)
    gradients = nn.backprop(network, parameters, saved, d_output)
    assert 0.7 < gradients["2.weight"].std() / gradients["16.weight"].std() < 1.4


def test_fouriers_scale_is_in_cycles():
    layer, x = nn.Fourier(2000, scale=3), np.linspace(0, 10, 4001)[:, None]
    waves, _ = nn.feedforward(layer, nn.init(layer, x), x)
    cycles = (np.diff(np.sign(waves[1:]), axis=0) != 0).sum(axis=0) / 2 / 10
    assert np.sqrt(np.mean(cycles**2)) == pytest.approx(3, rel=0.1)


def test_under_jit_a_bad_id_gives_its_row_nan():
    jax, layer = needed("jax"), nn.Embedding([3], 2)
    x = jax.numpy.asarray([[0.0], [3.0], [1.5], [2.0]])
    output = jax.jit(lambda p, x: nn.feedforward(layer, p, x)[0])(nn.init(layer, x), x)
    assert np.isnan(output).all(axis=1).tolist() == [False, True, True, False]


def test_a_layer_that_was_frozen_starts_as_if_it_were_new():
    parameters = nn.init(CLASSIC, X)
    gradients = {name: np.ones_like(array) for name, array in parameters.items()}
    moved, state = parameters, None
    for _ in range(3):
        moved, state = nn.adjust(moved, {"2.bias": gradients["2.bias"]}, state)
    moved, _ = nn.adjust(moved, gradients, state)
    np.testing.assert_allclose(moved["0.weight"], parameters["0.weight"] - 0.001)
    np.testing.assert_allclose(moved["2.bias"], -0.004)
