"""A user's own activation, loss, optimizer or schedule trains rightly, or is refused."""

from types import SimpleNamespace

import numpy as np
import pytest

import gpunn
from tests.helpers import Snake, assert_same_training, curve

X, y = curve()
PLAIN = {"recipe": "plain", "hidden": 8, "epochs": 3, "dtype": "float64"}


def loss(**changes):
    def value(z, y, xp):
        return xp.sum((z - y) ** 2, axis=1, keepdims=True) / 2

    parts = {"link": "identity", "value": value, "slope": lambda z, y, xp: z - y}
    return SimpleNamespace(**parts | changes)


def activation(value):
    return SimpleNamespace(value=value, slope=lambda z, a, xp: xp.ones_like(z))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": loss(value=lambda z, y, xp: (z - y) ** 2)}, "one loss for each row"),
        ({"loss": loss(value=lambda z, y, xp: xp.sum(z - y))}, "one loss for each row"),
        ({"loss": loss(slope=lambda z, y, xp: (z - y)[:, :1])}, "a slope for each output"),
        ({"loss": loss(link="linear")}, "identity, exp, sigmoid, softmax"),
        ({"activation": activation(lambda z, xp: z[:, :1])}, "one value for each element"),
        ({"activation": activation(lambda z, xp: z - xp.mean(z, axis=0))}, "other rows"),
        ({"optimizer": SimpleNamespace(moments=1, update=lambda g, *_: (-g, ()))}, "0 moments"),
        ({"schedule": SimpleNamespace(factor=lambda t, xp: 1 - 2 * t)}, "51% of the steps"),
        ({"weights": {"0.weight": np.ones((8, 4))}}, "is a dict"),
        ({"weights": np.ones(300)}, "sample_weight"),
        ({"lr": 0.1}, "Did you mean 'learning_rate'"),
        ({"clip": 1}, r"'clip'\. The choices"),
    ],
)
def test_a_part_that_would_mislead_is_refused_before_training(options, message):
    with pytest.raises(gpunn.InputError, match=message):
        gpunn.train(X, np.c_[y, -y], callback=lambda _: pytest.fail("began"), **PLAIN | options)


@pytest.mark.parametrize("make", [gpunn.Linear, gpunn.Cosine, gpunn.Exponential, gpunn.Cyclic])
def test_a_schedule_cannot_go_below_zero(make):
    with pytest.raises(gpunn.InputError, match="or more"):
        make(-1)


@pytest.mark.parametrize(
    ("slope", "message"),
    [
        (lambda z, y, xp: z - y - xp.sum(z - y, axis=0, keepdims=True) / 200, "sum over rows"),
        (lambda z, y, xp: z - y + z @ (z.T @ z) / 200, "sum over rows"),
        (lambda z, y, xp: z - y + (z @ z.T) @ z / 200, "pairs rows"),
        (lambda z, y, xp: (z - y) / z.shape[0], "number of rows"),
    ],
)
def test_a_loss_over_the_whole_batch_runs_only_eagerly(slope, message, monkeypatch):
    options = PLAIN | {"loss": loss(slope=slope, is_surrogate=True)}
    with pytest.raises(gpunn.TraceError, match=message):
        gpunn.train(X, y, engine="compiled", **options)
    monkeypatch.setattr("gpunn.engines.choose._COMPILE_SECONDS", 0)
    with pytest.warns(gpunn.GpunnWarning, match=message):
        assert gpunn.train(X, y, **options).engine == "eager"


def test_an_activation_that_changes_is_traced_again_whatever_its_modules_name():
    class Steep(Snake):
        __module__, factor = "gpunn_experiments", 1.0

        def value(self, z, xp):
            return self.factor * super().value(z, xp)

        def slope(self, z, a, xp):
            return self.factor * super().slope(z, a, xp)

    options = PLAIN | {"activation": Steep()}
    gpunn.train(X, y, engine="compiled", **options)
    options["activation"].factor = 3.0
    assert_same_training(*(gpunn.train(X, y, engine=e, **options) for e in ("compiled", "eager")))


def test_a_stack_of_images_gets_advice_that_works():
    with pytest.raises(gpunn.InputError, match=r"X\.reshape\(len\(X\), -1\)"):
        gpunn.train(np.ones((40, 28, 28)), np.arange(40) % 2)
