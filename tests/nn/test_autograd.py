"""Hand-written and derived gradients against PyTorch's autograd, in float64."""

import numpy as np
import pytest
from hypothesis import given, settings

import gpunn
from gpunn import nn
from gpunn.network.activations import ACTIVATIONS
from tests.helpers import needed
from tests.nn.parts import GLU, Gate, WithNorm, in_torch, rows_with_ids, softmax, softsign
from tests.nn.trees import trees


def assert_matches_autograd(*layers, x=None):
    torch, rng, network = needed("torch"), np.random.default_rng(0), nn.Sequential(*layers)
    x = rows_with_ids(9)[0] if x is None else x
    start = nn.init(network, x)
    parameters = {n: np.asarray(a + 0.1 * rng.normal(size=a.shape)) for n, a in start.items()}
    output, saved = nn.feedforward(network, parameters, x)
    d_output = rng.normal(size=output.shape)
    gradients, d_x = nn.backprop(network, parameters, saved, d_output, inputs=True)

    leaves = {n: torch.tensor(a, requires_grad=True) for n, a in (parameters | {"x": x}).items()}
    theirs = in_torch(network, leaves, leaves["x"])
    np.testing.assert_allclose(output, theirs.detach(), rtol=1e-9, atol=1e-9)
    theirs.backward(torch.tensor(d_output))
    assert list(gradients) == list(parameters)
    for name, found in (gradients | {"x": d_x}).items():
        expected = np.zeros(found.shape) if leaves[name].grad is None else leaves[name].grad.numpy()
        np.testing.assert_allclose(found, expected, 1e-9, 1e-9, err_msg=name, strict=True)
    for name, found in nn.backprop(network, parameters, saved, d_output).items():
        np.testing.assert_allclose(found, gradients[name], rtol=1e-12, err_msg=name)


LAYERS = [
    nn.Dense(5),
    nn.Dense(1, bias=False),
    nn.LayerNorm(),
    nn.Fourier(6, scale=0.5),
    nn.Embedding([5, 3], 4),
    nn.Embedding([40], 1),
    nn.Residual(nn.LayerNorm(), nn.Dense(7), nn.Activation("tanh"), nn.Dense(4)),
    Gate(),
    GLU(3),
    WithNorm(),
]


@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: type(layer).__name__)
def test_every_layer(layer):
    assert_matches_autograd(layer)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_every_activation_as_written_and_as_derived(name):
    assert_matches_autograd(nn.Dense(5), nn.Activation(name))
    assert_matches_autograd(nn.Dense(5), nn.Activation(ACTIVATIONS[name]().value))


@settings(max_examples=40)
@given(layers=trees(most_width=9))
def test_random_trees(layers):
    assert_matches_autograd(*layers, nn.Dense(2))


def test_dropout_passes_gradients_through_the_values_that_it_kept():
    x, layer = np.random.default_rng(0).normal(size=(50, 40)), nn.Dropout(0.25)
    output, saved = nn.feedforward(layer, {}, x, key=3)
    _, d_x = nn.backprop(layer, {}, saved, np.ones_like(x), inputs=True)
    np.testing.assert_allclose(d_x, np.where(output == 0, 0, 4 / 3))


class Formula:
    """A layer of x and a vector v, which has a value for each column."""

    def __init__(self, formula):
        self.formula = formula

    def init(self, inputs, rng):
        v = rng.uniform(0.5, 1, inputs)
        return {"v": v}, self.formula(np.ones((2, inputs)), v, np).shape[1]

    def apply(self, parameters, x, xp):
        return self.formula(x, parameters["v"], xp)


OF_ONE = "abs sqrt exp expm1 log log1p log2 log10 sin cos tan sinh cosh tanh asin acos atan asinh"
FORMULAS = {
    **{
        name: lambda x, v, xp, name=name: getattr(xp, name)(v / (2 + x * x))
        for name in f"{OF_ONE} atanh square reciprocal negative".split()
    },
    **{
        name: lambda x, v, xp, name=name: getattr(xp, name)(x, v)
        for name in ["maximum", "minimum", "logaddexp", "hypot", "atan2", "divide", "subtract"]
    },
    **{
        name: lambda x, v, xp, name=name: x * getattr(xp, name)(x * v, axis=1, keepdims=True)
        for name in ["sum", "mean", "max", "min"]
    },
    "powers": lambda x, v, xp: (x * x + 1) ** v + 2**x + x**3 + xp.acosh(2 + x * x),
    "spread": lambda x, v, xp: x / xp.std(x * v, axis=1, keepdims=True),
    "where": lambda x, v, xp: xp.where(x > 0, x * v, xp.clip(x, -0.5, 0.5)) + xp.sign(x) * v,
    "vector": lambda x, v, xp: xp.stack([x @ v, x[:, -1] * v[0]], axis=1),
    "strides": lambda x, v, xp: x[:, ::2] * v[1::2],
    "reshape": lambda x, v, xp: xp.sum(xp.reshape(x * v, (x.shape[0], 2, 2)), axis=2),
    "outer": lambda x, v, xp: xp.reshape(x[:, :, None] * (x * v)[:, None, :], (x.shape[0], -1)),
    "order": lambda x, v, xp: xp.sort(x, axis=1) * xp.roll(xp.flip(x * v, axis=1), 1, axis=1),
    "running": lambda x, v, xp: xp.cumulative_sum(x * v, axis=1),
    "take": lambda x, v, xp: xp.take(x * v, xp.asarray([3, 0, 0]), axis=1),
    "best": lambda x, v, xp: xp.take_along_axis(x * v, xp.argmax(x, axis=1)[:, None], axis=1),
    "softmax": lambda x, v, xp: softmax(softsign(x * v, xp), xp),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_every_rule_for_deriving(name):
    x = np.random.default_rng(1).normal(size=(5, 4))
    assert_matches_autograd(Formula(FORMULAS[name]), x=x)


def test_a_models_forward_is_differentiable_and_agrees_with_its_jacobian():
    torch, rng = needed("torch"), np.random.default_rng(0)
    X = np.c_[rng.normal(size=200), rng.lognormal(size=200), rng.integers(30, size=200)]
    model = gpunn.train(X, np.c_[X[:, 0] * X[:, 1], X[:, 2]], epochs=3, members=2)
    X = X[:4] + 0.013
    x = torch.tensor(X, requires_grad=True)
    output = model.forward(x)
    np.testing.assert_allclose(output.detach(), model.predict(X), rtol=1e-7)
    (slopes,) = torch.autograd.grad(output[:, 0].sum(), x)
    np.testing.assert_allclose(slopes, model.jacobian(X)[:, 0], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, v, xp: v * xp.sqrt(xp.clip(x - 1, 0.0, None)),
        lambda x, v, xp: v * x / (xp.std(x, axis=1, keepdims=True) + 1e-2),
        lambda x, v, xp: v * (x**0 + x ** xp.arange(4, dtype=x.dtype)),
    ],
)
def test_a_gradient_is_finite_at_the_edges_where_pytorchs_is(formula):
    assert_matches_autograd(Formula(formula), x=np.array([[0.0, 0, 0, 0], [-1, 0, 4, 2]]))
