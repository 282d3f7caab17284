"""Bad input gets a message that says what, where and what to do."""

import sys
import warnings

import numpy as np
import pandas as pd
import pytest

import gpunn
from tests.helpers import blobs

X, y = blobs(60)


def spoiled(array, index, value):
    array = array.astype(float if isinstance(value, float) else object)
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y": y[:-1]}, r"60 rows of inputs.*\(59,\)"),
        ({"X": X[:0], "y": y[:0]}, "no rows"),
        ({"X": X[:, :0]}, "no columns"),
        ({"X": X[:, 0]}, r"Reshape it to \(-1, 1\)"),
        ({"X": [[1, 2], [3]]}, "same length"),
        ({"X": X * 1j}, "complex"),
        ({"X": spoiled(X, (41, 2), -np.inf)}, "row 41, column 2: the value is -inf"),
        ({"X": spoiled(X, (41, 2), np.nan), "recipe": "plain"}, "row 41, column 2.*missing"),
        ({"X": spoiled(X, (41, 2), 1e300), "recipe": "plain"}, "row 41, column 2.*float64"),
        ({"X": spoiled(X, (41, 2), "oops")}, "row 41, column 2: 'oops' is not a number"),
        ({"y": spoiled(y, 7, np.nan)}, "y at row 7 is missing"),
        ({"y": spoiled(y.astype(str), 7, None)}, "y at row 7 is missing"),
        ({"y": spoiled(y, 7, np.inf)}, "y at row 7 is infinite"),
        ({"y": np.zeros(60)}, "only one class"),
        ({"y": np.arange(60)}, "every whole number from 0 to 59.*task="),
        ({"X": X[:5], "y": [3, 9, 27, 4, 4]}, "mostly distinct.*task="),
        ({"y": y.astype(str), "task": "regression"}, "holds text"),
        ({"y": X[:, 0], "recipe": "classic"}, r"reaches only \[0, 1\]"),
        ({"y": y - 1, "loss": "poisson"}, "row 0 is -1.*Poisson"),
        ({"y": X[:, 0], "task": "regression", "loss": "cross_entropy"}, "does not suit"),
        ({"y": np.ones((60, 2)), "task": "classification"}, "exactly one 1"),
        ({"epoch": 3}, "Did you mean 'epochs'"),
        ({"activation": "ReLU"}, "Did you mean 'relu'"),
        ({"activation": np.tanh}, r"must work when called as f\(z, xp\)"),
        ({"device": "gpu"}, "Unknown device"),
        ({"hidden": (4, 0)}, "hidden width"),
        ({"epochs": 2.5}, "whole number"),
        ({"dropout": 1}, "below 1"),
        ({"learning_rate": np.nan}, "above 0"),
        ({"dtype": np.float16}, "float32, float64"),
        ({"validation": (X[:, :2], y)}, "validation X has 2 columns"),
        ({"validation": (X, y + 1)}, "is 3, which is not among the classes"),
        ({"sample_weight": spoiled(y, 9, -1.0)}, "sample_weight at row 9"),
        ({"sample_weight": np.zeros(60)}, "Every row has a weight of zero"),
        ({"class_weight": {7: 2}}, "class_weight has 7"),
        ({"weights": [(np.ones((4, 3)), np.ones(3))], "recipe": "plain"}, "weights have shapes"),
        ({"hidden": (10**6, 10**6)}, "GiB of memory"),
        ({"comm": "world"}, "communicator"),
    ],
)
def test_refused_before_any_training(changes, message):
    def fail(epoch):
        pytest.fail("training began")

    with pytest.raises(gpunn.InputError, match=message) as caught:
        gpunn.train(**{"X": X, "y": y, "callback": fail} | changes)
    assert isinstance(caught.value, ValueError)


def test_many_scattered_whole_numbers_are_amounts():
    assert gpunn.train(X, np.arange(60) ** 2, epochs=1).task == "regression"


def test_prediction_checks_its_input():
    model = gpunn.train(X, X[:, 0], recipe="plain", epochs=1)
    with pytest.raises(gpunn.InputError, match="has 4 columns, but the model takes 5"):
        model.predict(X[:, 1:])
    with pytest.raises(gpunn.InputError, match="row 3, column 1"):
        model.predict(spoiled(X, (3, 1), np.nan))
    with pytest.raises(gpunn.InputError, match="Use predict"):
        model.predict_proba(X)


@pytest.mark.parametrize("by_environment", [False, True])
def test_a_missing_gpu_raises_unless_fallback_is_on_and_then_warns_once(
    by_environment, monkeypatch
):
    monkeypatch.setitem(sys.modules, "cupy", None)
    gpunn.backend.selection._warn_once.cache_clear()
    with pytest.raises(gpunn.DeviceUnavailableError, match=r"not installed.*cuda13 extra"):
        gpunn.train(X, y, device="cuda")
    assert gpunn.available_devices() == ["cpu"]
    monkeypatch.setenv("GPUNN_CPU_FALLBACK", str(int(by_environment)))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            model = gpunn.train(X, y, device="cuda", fallback=not by_environment, epochs=1)
    assert model.device == "cpu"
    assert [warning.category for warning in caught] == [gpunn.GpunnWarning]


def test_warnings_name_the_users_own_line():
    X, y = blobs()
    frame = pd.DataFrame(X).assign(colour=["red", "blue"] * (len(X) // 2), empty=np.nan)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        model = gpunn.train(frame, y, recipe="tabular", epochs=1, learning_rate=1e-9, members=1)
        model.predict(frame.assign(colour="green"))
    starts = [str(warning.message).split()[0] for warning in seen]
    assert starts == ["Left", "This", "Column"]
    assert {warning.filename for warning in seen} == {__file__}


def test_a_large_wrong_value_is_not_printed_whole():
    parameters = {"0.weight": np.zeros((30, 30)), "0.bias": np.zeros(30)}
    with pytest.raises(gpunn.InputError, match="start must be a Model") as error:
        gpunn.train(*blobs(), start=("network", parameters))
    assert len(str(error.value)) < 200
