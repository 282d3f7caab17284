"""Two emulated GPUs, of which one may be busy, full, slow in float64, or have crashed."""

import warnings

import numpy as np
import pytest

import gpunn
from gpunn import nn
from gpunn.backend import device as backend
from gpunn.engines.cuda import program
from gpunn.sklearn import MLPClassifier
from tests.helpers import blobs, curve

pytestmark = [pytest.mark.cuda_host, pytest.mark.usefixtures("machine")]
SMALL = {"recipe": "plain", "hidden": 9, "epochs": 2, "batch_size": 50}
NO_MEMORY, TAKEN, ILLEGAL_ADDRESS = 2, 46, 700


@pytest.fixture(autouse=True)
def with_no_gpu_proven(monkeypatch):
    monkeypatch.setattr("gpunn.backend.selection._proven", set())


@pytest.mark.parametrize("has_own_stream", [False, True])
def test_a_copy_between_gpus_waits_for_the_source_and_is_waited_for(has_own_stream):
    cupy, (X, y) = backend.cupy(), curve()
    on_cpu = gpunn.train(X, y, device="cpu", **SMALL)
    model, expected = on_cpu.to("cuda:1"), on_cpu.predict(X + 1)
    cupy.cuda.Device(0).use()
    rows = cupy.asarray(X)
    cupy.cuda.Stream.null.synchronize()
    with cupy.cuda.Stream(non_blocking=True) if has_own_stream else cupy.cuda.Stream.null:
        rows += 1
        found = model.predict(rows)
        copy = backend.Device(1).put(rows)
        rows *= 0
        np.testing.assert_allclose(found.get(), expected)
    np.testing.assert_array_equal(copy.get(), X + 1)


@pytest.mark.parametrize("engine", ["eager", "compiled"])
def test_choosing_one_gpu_opens_no_other(machine, engine):
    machine.refusals[0] = TAKEN
    X, y = curve()
    model = gpunn.train(X, y, device="cuda:1", engine=engine, **SMALL)
    learner = nn.Learner([nn.Dense(1)], X, device="cuda:1", engine=engine)
    assert learner.step(X, y) > 0 and len(model.predict(X)) == len(learner.predict(X))
    assert (model.device, model.engine, machine.contexts) == ("cuda:1", engine, {1})


@pytest.mark.parametrize(
    ("status", "cause"), [(TAKEN, "another process"), (NO_MEMORY, "memory is full")]
)
def test_a_gpu_that_cannot_be_opened_says_why(machine, status, cause):
    machine.refusals[0] = status
    with pytest.raises(gpunn.DeviceUnavailableError, match=cause) as caught:
        gpunn.train(*blobs(), device="cuda:0", **SMALL)
    assert "install" not in str(caught.value)
    assert gpunn.available_devices() == ["cpu", "cuda:1"]


def test_a_crashed_kernel_is_not_followed_by_the_eager_engine(machine):
    assert gpunn.available_devices()[1] == "cuda:0"
    program.generate.cache_clear()
    machine.crash = ILLEGAL_ADDRESS
    with pytest.raises(gpunn.DeviceUnavailableError, match=r"crashed on cuda:0.*Restart"):
        gpunn.train(*blobs(), device="cuda", **SMALL)


@pytest.mark.parametrize(("slowdown", "device"), [(2, "cuda:0"), (64, "cpu")])
def test_auto_asks_the_card_how_slow_its_float64_is(machine, slowdown, device):
    machine.attributes[87] = slowdown
    stop_at_once = {"tol": 1e9, "n_iter_no_change": 1, "max_iter": 4000, "engine": "eager"}
    with warnings.catch_warnings(action="ignore"):
        fitted = MLPClassifier((300, 300), **stop_at_once).fit(*blobs(200))
    assert fitted.device_ == device
