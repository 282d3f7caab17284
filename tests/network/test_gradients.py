"""Every derivative against finite differences, on each Array API library."""

import numpy as np
import pytest

from gpunn.interface import Rows
from gpunn.network import losses, metrics
from gpunn.network.activations import ACTIVATIONS
from gpunn.network.dropout import dropout_mask
from gpunn.network.network import perceptron
from gpunn.network.optimizers import SGD, Adam
from gpunn.network.schedules import SCHEDULES
from gpunn.network.step import TrainingStep
from gpunn.network.training_aids import with_aids

H = 1e-6
LOSSES = [kind() for kind in losses.LOSSES.values()] + [
    losses.CrossEntropy(0.1),
    losses.BinaryCrossEntropy(0.2),
    losses.Huber(0.3),
    losses.SigmoidSquared(),
]


def numerical_gradient(function, at):
    gradient = np.zeros_like(at)
    for index in np.ndindex(at.shape):
        nudge = np.zeros_like(at)
        nudge[index] = H
        gradient[index] = (function(at + nudge) - function(at - nudge)) / (2 * H)
    return gradient


def softplus(z):
    return np.logaddexp(0, z)


TEXTBOOK = {
    "identity": lambda z: z,
    "sigmoid": lambda z: (1 + np.tanh(z / 2)) / 2,
    "tanh": lambda z: np.sinh(z) / np.cosh(z),
    "relu": lambda z: z * (z > 0),
    "leaky_relu": lambda z: np.maximum(z, 0.01 * z),
    "selu": lambda z: 1.0507009873554805 * np.where(z > 0, z, 1.6732632423543772 * np.expm1(z)),
    "silu": lambda z: z * np.exp(-softplus(-z)),
    "gelu": lambda z: z / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z**3))),
    "mish": lambda z: z * np.tanh(softplus(z)),
    "sine": lambda z: np.exp(1j * z).imag,
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_and_slope_match_the_textbook_formula(name, lib):
    f, formula, z = ACTIVATIONS[name](), TEXTBOOK[name], np.linspace(-40, 40, 400)[None]
    a = f.value(lib.put(z), lib.xp)
    np.testing.assert_allclose(lib.get(a), formula(z), atol=1e-12)
    expected = (formula(z + H) - formula(z - H)) / (2 * H)
    np.testing.assert_allclose(lib.get(f.slope(lib.put(z), a, lib.xp)), expected, atol=1e-7)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_stays_float32_and_finite_far_from_zero(name, lib):
    f, z = ACTIVATIONS[name](), lib.put(np.float32([[-1e6, -100, 0, 100, 1e6]]))
    with np.errstate(over="ignore"):
        a = f.value(z, lib.xp)
        results = lib.get(a), lib.get(f.slope(z, a, lib.xp))
    assert all(r.dtype == np.float32 and np.isfinite(r).all() for r in results)


@pytest.mark.parametrize("loss", LOSSES, ids=repr)
def test_loss_slope_matches_central_difference(loss, lib):
    z, y = np.random.default_rng(0).normal(size=(4, 3)), lib.put(np.eye(3)[[0, 2, 1, 2]])
    expected = numerical_gradient(lambda z: lib.get(loss.value(lib.put(z), y, lib.xp)).sum(), z)
    np.testing.assert_allclose(lib.get(loss.slope(lib.put(z), y, lib.xp)), expected, atol=1e-7)


@pytest.mark.parametrize(
    ("loss", "z", "y", "expected"),
    [
        (losses.CrossEntropy(), [0, np.log(3)], [1, 0], np.log(4)),
        (losses.CrossEntropy(), [1000, -1000], [0, 1], 2000),
        (losses.CrossEntropy(0.2), [0, np.log(3)], [1, 0], 0.9 * np.log(4) + 0.1 * np.log(4 / 3)),
        (losses.BinaryCrossEntropy(), [np.log(3), -1000], [0, 1], np.log(4) + 1000),
        (losses.Squared(), [1, 5], [0, 2], 5),
        (losses.Absolute(), [1, -5], [0, 2], 8),
        (losses.Huber(2), [1, -5], [0, 2], 0.5 + 2 * (7 - 1)),
        (losses.Poisson(), [np.log(3), 0], [3, 0], 1),
    ],
)
def test_loss_values_worked_by_hand(loss, z, y, expected, lib):
    value = loss.value(lib.put(np.float64([z])), lib.put(np.float64([y])), lib.xp)
    assert lib.get(value).item() == pytest.approx(expected)


def test_backprop_matches_central_difference_with_dropout_weights_and_multipliers(lib):
    rng = np.random.default_rng(0)
    parameters = {"0.multiplier": rng.normal(size=(3, 1))}
    for depth, shape in enumerate([(3, 4), (4, 2), (2, 3)]):
        parameters[f"{2 * depth}.weight"] = rng.normal(size=shape)
        parameters[f"{2 * depth}.bias"] = rng.normal(size=(1, shape[1]))
    labels, positions = np.float64([[0], [2], [1], [2]]), np.arange(4, dtype="u4")[:, None]
    arrays = rng.normal(size=(4, 3)), labels, rng.random((4, 1)), positions, np.uint32([[7]])
    rows = Rows(*map(lib.put, arrays))
    network = with_aids(perceptron((3, 4, 2, 3), "silu"), multiplies_inputs=True, has_dropout=True)
    step, variables = (
        TrainingStep(network, losses.CrossEntropy(), SGD()),
        parameters | {"dropout": [[0.3]]},
    )

    def sums(changes):
        return step.gradients(
            {n: lib.put(a) for n, a in (variables | changes).items()}, rows, lib.xp
        )

    for name, array in parameters.items():
        expected = numerical_gradient(lambda a, n=name: lib.get(sums({n: a})["loss"]).item(), array)
        np.testing.assert_allclose(lib.get(sums({})[name]), expected, atol=1e-7, err_msg=name)


def descend(lib, optimizer, gradients, weight=2.0, weight_decay=0.0, **settings):
    """Where a parameter that starts at 1 ends, at a rate of 0.1."""
    step = TrainingStep(perceptron((1, 1), None), losses.Squared(), optimizer, **settings)
    values = dict.fromkeys(step.optimizer_shapes, 0.0) | {"0.weight": 1.0, "0.bias": 1.0}
    values |= {"learning_rate": 0.2, "weight_decay": weight_decay}
    variables = {name: lib.put([[float(value)]]) for name, value in values.items()}
    for gradient in gradients:
        sums = dict.fromkeys(["0.weight", "0.bias"], lib.put([[2 * gradient]]))
        sums["weight"] = lib.put([[weight]])
        variables |= step.adjust(variables, sums, lib.put([[0.5]]), lib.xp)
    return lib.get(variables["0.bias"]).item()


def test_updates_worked_by_hand(lib):
    assert descend(lib, SGD(), [1.0, 2.0]) == pytest.approx(0.7)
    assert descend(lib, SGD(), [1.0], sums_loss=True) == pytest.approx(0.8)
    assert descend(lib, SGD(0.5), [1.0, 2.0]) == pytest.approx(1 - 0.1 - 0.25)
    assert descend(lib, SGD(0.5, nesterov=True), [1.0, 2.0]) == pytest.approx(1 - 0.15 - 0.325)
    assert descend(lib, SGD(), [1.0], weight_decay=0.5) == pytest.approx(0.95 - 0.1)
    with np.errstate(all="ignore"):
        assert descend(lib, Adam(), [0.0], weight=0.0, may_be_empty=True) == 1


def test_adam_follows_the_papers_algorithm(lib):
    gradients, theta, m, v = [0.5, -2.0, 1e-3, 0.3], 1.0, 0.0, 0.0
    for t, g in enumerate(gradients, 1):
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        theta -= 0.1 * (m / (1 - 0.9**t)) / ((v / (1 - 0.999**t)) ** 0.5 + 0.01)
    assert descend(lib, Adam(epsilon=0.01), gradients) == pytest.approx(theta, rel=1e-12)


def murmur(bits):
    for shift, multiplier in (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1):
        bits %= 2**32
        bits = (bits ^ bits >> shift) * multiplier
    return bits


def test_dropout_drops_its_share_independently(lib):
    def mask(key, depth):
        arrays = [[0.25]], np.uint32([[key + depth]]), np.arange(400, dtype="u4")[:, None]
        return lib.get(dropout_mask(*map(lib.put, arrays), lib.put(np.ones((400, 250))), lib.xp))

    first = mask(1, 0)
    assert np.unique(first).tolist() == [0, 4 / 3]
    for row, unit in np.ndindex(3, 250):
        bits = murmur(murmur(murmur(1) + row) + unit * 0x9E3779B9)
        assert (first[row, unit] > 0) == (bits >> 8 >= 0.25 * 2**24)
    assert first.mean() == pytest.approx(1, abs=0.01)
    for other in mask(77, 0), mask(1, 1), np.roll(first, 1, 0), np.roll(first, 1, 1):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.02


@pytest.mark.parametrize(
    ("name", "t", "expected"),
    [
        ("constant", [0, 0.5, 1], [1, 1, 1]),
        ("linear", [0, 0.25, 1], [1, 0.75, 0]),
        ("cosine", [0, 1 / 3, 1], [1, 0.75, 0]),
        ("exponential", [0, 0.5, 1], [1, 0.1, 0.01]),
        ("cyclic", [0, 1 / 15, (2**3.5 - 1) / 15, 1], [1e-3, 1e-3, 1, 1e-3]),
    ],
)
def test_schedule_landmarks(name, t, expected, lib):
    factors = SCHEDULES[name]().factor(lib.put(np.float64(t)), lib.xp)
    np.testing.assert_allclose(lib.get(factors), expected, atol=1e-12)


def test_metrics_match_scikit_learns(lib):
    theirs = pytest.importorskip("sklearn.metrics")
    rng = np.random.default_rng(0)
    labels, weight = rng.integers(3, size=60), rng.random(60)
    y = np.eye(3)[labels]
    p = rng.random((60, 3)).round(1) + 0.15 * y + [0, 0.01, 0.02]  # ties within a column
    arrays = lib.put(p), lib.put(y), lib.put(weight[:, None]), lib.xp
    expected = {
        metrics.auc: theirs.roc_auc_score(y, p, sample_weight=weight),
        metrics.r_squared: theirs.r2_score(y, p, sample_weight=weight),
        metrics.balanced_error: 1
        - theirs.balanced_accuracy_score(labels, p.argmax(axis=1), sample_weight=weight),
    }
    for metric, value in expected.items():
        assert metric(*arrays) == pytest.approx(value), metric
    by_row = {
        metrics.wrong_class: theirs.zero_one_loss(labels, p.argmax(axis=1)),
        metrics.wrong_labels: theirs.hamming_loss(y, p > 0.5),
        metrics.squared_error: theirs.mean_squared_error(y, p),
        metrics.absolute_error: theirs.mean_absolute_error(y, p),
    }
    for metric, value in by_row.items():
        assert lib.get(metric(*arrays[:2], lib.xp)).mean() == pytest.approx(value), metric
