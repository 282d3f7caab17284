"""Bad input to `gpunn.nn` is refused before any work, with its place and a way out."""

from types import SimpleNamespace

import array_api_strict
import numpy as np
import pytest

import gpunn
from gpunn import nn
from tests.helpers import curve
from tests.nn.parts import Gate, rows_with_ids, softmax, softsign

NETWORK = nn.Sequential(nn.Dense(3), nn.Sequential(nn.Activation("tanh"), nn.Dense(2)))
X = np.ones((5, 4))
PARAMETERS = nn.init(NETWORK, X)
OUTPUT, SAVED = nn.feedforward(NETWORK, PARAMETERS, X)
GRADIENTS = nn.backprop(NETWORK, PARAMETERS, SAVED, OUTPUT)
IDS = nn.Embedding([3, 2], 2)


def own(**methods):
    return SimpleNamespace(**{"init": Gate().init, "apply": Gate().apply} | methods)


class Remembering(Gate):
    def init(self, inputs, rng):
        self.inputs = inputs
        return super().init(inputs, rng)


class Halved(nn.Residual):
    def forward(self, *arguments):
        output, saved = super().forward(*arguments)
        return output / 2, saved


def gate_backward(parameters, x, d_output, xp):
    gate = xp.tanh(x @ parameters["weight"])
    d_product = d_output * x * (1 - gate * gate)
    return d_output * gate + d_product @ parameters["weight"].T, {"weight": x.T @ d_product}


def with_wrong_weight(*arguments):
    d_x, gradients = gate_backward(*arguments)
    return d_x, {"weight": gradients["weight"].T}


def begin(*layers):
    return lambda: nn.init(nn.Sequential(*layers), X)


def with_ids(*row):
    return lambda: nn.feedforward(IDS, nn.init(IDS, X), np.array([[0, 0, 0, 0], row]))


CASES = {
    r"Layer 1\.1 \(Residual\) gets 3 columns, but its layers give 2": begin(
        nn.Dense(3), nn.Sequential(nn.LayerNorm(), nn.Residual(nn.Dense(2)))
    ),
    r"Layer 0 \(Dense\(3\)\) gets 2 columns.* shape is \(4, 3\)": lambda: nn.feedforward(
        NETWORK, PARAMETERS, X[:, :2]
    ),
    r"Layer 1\.1 .*'1\.1\.weight'.* there is none": lambda: nn.feedforward(
        NETWORK, nn.init(NETWORK[:1], X), X
    ),
    "x is array_api_strict's array, but 0.weight is numpy's": lambda: nn.feedforward(
        NETWORK, PARAMETERS, array_api_strict.asarray(X)
    ),
    "x is a list": lambda: nn.init(NETWORK, X.tolist()),
    r"its shape is \(4,\)": lambda: nn.feedforward(NETWORK, PARAMETERS, X[0]),
    "key must be a whole number": lambda: nn.feedforward(NETWORK, PARAMETERS, X, key=0.5),
    r"d_output has shape \(5, 1\)": lambda: nn.backprop(NETWORK, PARAMETERS, SAVED, OUTPUT[:, :1]),
    "saved must be the second": lambda: nn.backprop(NETWORK, PARAMETERS, OUTPUT, OUTPUT),
    "saved is from another network": lambda: nn.backprop(NETWORK[:1], PARAMETERS, SAVED, OUTPUT),
    "With inputs=True": lambda: nn.adjust(PARAMETERS, (GRADIENTS, X)),
    "no such parameter": lambda: nn.adjust(PARAMETERS, {"9.bias": X}),
    "'0.bias' has shape": lambda: nn.adjust(PARAMETERS, {"0.bias": X}),
    "Did you mean 'adam'": lambda: nn.adjust(PARAMETERS, GRADIENTS, optimizer="AdamW"),
    "learning_rate must be": lambda: nn.adjust(PARAMETERS, GRADIENTS, learning_rate=-1),
    "from another optimizer": lambda: nn.adjust(
        PARAMETERS, GRADIENTS, nn.adjust(PARAMETERS, GRADIENTS, optimizer="sgd")[1]
    ),
    "state must be None": lambda: nn.adjust(PARAMETERS, GRADIENTS, (PARAMETERS, {})),
    r"in nn\.Sequential": lambda: nn.init([nn.Dense(2)], X),
    r"Layer 0 \(Remembering\) sets self\.inputs in init": begin(Remembering()),
    "Halved replaces forward of gpunn's Residual": begin(Halved(nn.Dense(4))),
    r"must take init\(inputs, rng\)": begin(own(init=lambda inputs: ({}, inputs))),
    "d_x, gradients = backward": begin(own(backward=lambda p, x, d, xp: d)),
    "Dense takes only its own width": lambda: nn.Dense(4, 5),
    "Dense's width must be a whole number": lambda: nn.Dense(0),
    "Use one of: glorot": lambda: nn.Dense(2, init="xavier"),
    "from 0 to below 1": lambda: nn.Dropout(1),
    "must be even": lambda: nn.Fourier(3),
    r"as in \[1000, 50\]": lambda: nn.Embedding(1000, 8),
    "Did you mean 'relu'": lambda: nn.Activation("ReLU"),
    r"put it in nn\.Activation": begin("relu"),
    r"as in LayerNorm\(": begin(nn.LayerNorm),
    "Layer 1 .* must be the first layer": begin(nn.Dense(3), IDS),
    "needs 5 columns of ids, but gets 4": begin(nn.Embedding([2] * 5, 2)),
    "row 1, column 1: 2 is no id": with_ids(0, 2, 0, 0),
    "row 1, column 0: -1 is no id": with_ids(-1, 0, 0, 0),
    "row 1, column 0: 0.5 is no id": with_ids(0.5, 0, 0, 0),
    "row 1, column 0: nan is no id": with_ids(np.nan, 0, 0, 0),
    "Layer 0 .* a dict of arrays and its output's width": begin(own(init=lambda n, rng: {})),
    "the width that its init gives": begin(own(apply=lambda p, x, xp: x[:, :1])),
    "must work when called as apply": begin(own(apply=lambda p, x: x)),
    "depends on the other rows": begin(own(apply=lambda p, x, xp: x - xp.mean(x, axis=0))),
    "Layer 1 .*gradient at 'weight' is not the derivative": begin(
        nn.Dense(3), own(backward=with_wrong_weight)
    ),
    "slope is not the derivative": begin(
        nn.Activation(SimpleNamespace(value=softsign, slope=lambda z, a, xp: 1 - xp.abs(a)))
    ),
    "SimpleNamespace.slope is not the derivative": begin(
        nn.Activation(SimpleNamespace(value=softmax, slope=lambda z, a, xp: a * (1 - a)))
    ),
}


@pytest.mark.parametrize("message", CASES)
def test_the_error_says_what_and_where(message):
    with pytest.raises(gpunn.InputError, match=message):
        CASES[message]()


def test_a_right_backward_is_accepted_and_used():
    calls = []
    layer = own(backward=lambda *arguments: calls.append(1) or gate_backward(*arguments))
    parameters = nn.init(layer, X)
    output, saved = nn.feedforward(layer, parameters, X)
    calls.clear()
    found = nn.backprop(layer, parameters, saved, output)
    assert calls == [1]
    expected = nn.backprop(Gate(), parameters, nn.feedforward(Gate(), parameters, X)[1], output)
    np.testing.assert_allclose(found["weight"], expected["weight"])


def test_a_function_with_no_rule_is_named():
    layer = nn.Activation(lambda z, xp: xp.sinc(z))
    output, saved = nn.feedforward(layer, {}, X)
    with pytest.raises(gpunn.TraceError, match=r"xp\.sinc cannot be derived"):
        nn.backprop(layer, {}, saved, output, inputs=True)


def test_a_layer_that_cannot_be_compiled_says_why_and_runs_eagerly(monkeypatch):
    class Sorted(Gate):
        def apply(self, parameters, x, xp):
            return xp.sort(x @ parameters["weight"], axis=1)

    options = {"layers": [Sorted()], "recipe": "plain", "epochs": 2}
    with pytest.raises(gpunn.TraceError, match=r"In Sorted: xp\.sort cannot be compiled"):
        gpunn.train(*curve(), engine="compiled", **options)
    monkeypatch.setattr("gpunn.engines.choose._COMPILE_SECONDS", 0)
    with pytest.warns(gpunn.GpunnWarning, match=r"xp\.sort"):
        model = gpunn.train(*curve(), **options)
    assert model.engine == "eager" and model.predict(curve()[0][:1]).shape == (1,)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": [nn.Dense(3)], "hidden": 4}, "hidden"),
        ({"layers": [nn.Dense(3)], "activation": "relu"}, "activation"),
        ({"layers": [nn.Dense(3), nn.Residual(nn.Dense(2))]}, r"Layer 1 \(Residual\)"),
        ({"layers": [64, 64]}, "not a layer"),
        ({"layers": [nn.Embedding([4], 2)]}, "4 is no id"),
        ({"layers": [nn.Embedding([5, 3, 9], 2)]}, "is no id"),
        ({"loss": lambda output, y: output - y}, r"f\(output, y, xp\)"),
    ],
)
def test_train_refuses_before_any_training(options, message):
    with pytest.raises(gpunn.InputError, match=message):
        gpunn.train(*rows_with_ids(), callback=lambda _: pytest.fail("began"), **options)
