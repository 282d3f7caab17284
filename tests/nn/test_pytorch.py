"""PyTorch's modules as networks, and its devices as places to train."""

import subprocess
import sys

import numpy as np
import pytest

import gpunn
from gpunn import nn
from tests.helpers import (
    TARGET_KINDS,
    assert_same_change,
    assert_same_training,
    blobs,
    curve,
    needed,
    targets_for,
)
from tests.model.tables import mixed
from tests.nn.parts import EVERY_LAYER, rows_with_ids


@pytest.fixture
def torch():
    return needed("torch")


def test_from_torch_gives_the_same_outputs(torch):
    t = torch.nn
    activations = [t.ReLU(), t.Sigmoid(), t.Tanh(), t.SELU(), t.SiLU(), t.Mish(), t.Identity()]
    activations += [t.LeakyReLU(0.2), t.GELU("tanh")]
    torch.manual_seed(0)
    blocks = [t.Sequential(t.Linear(6, 6), own, t.LayerNorm(6)) for own in activations]
    module = t.Sequential(t.Linear(4, 6, bias=False), t.Dropout(0.3), *blocks, t.Linear(6, 2))
    for tensor in module.eval().parameters():
        tensor.data += 0.1 * torch.randn(tensor.shape)
    x = torch.randn(20, 4)
    network, parameters = nn.from_torch(module)
    output, _ = nn.feedforward(network, parameters, x.numpy())
    np.testing.assert_allclose(output, module(x).detach(), atol=1e-5)
    assert list(parameters) == list(module.state_dict())


def test_from_torch_refuses_by_the_modules_name(torch):
    class Doubled(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    t = torch.nn
    for module in t.BatchNorm1d(4), t.GELU(), t.LayerNorm(4, eps=0.1), Doubled(4, 4):
        with pytest.raises(gpunn.InputError, match=f"{type(module).__name__} at 1.0 cannot"):
            nn.from_torch(t.Sequential(t.Linear(4, 4), t.Sequential(module)))


def assert_matches_numpy(X, y, device="torch:cpu", **options):
    options = {"epochs": 2, "seed": 0, "optimizer": gpunn.Adam(epsilon=1e-3)} | options
    model = gpunn.train(X, y, device=device, **options)
    assert (model.device, model.engine) == ("torch:cpu", "eager")
    expected = gpunn.train(X, y, device="cpu", engine="eager", **options)
    assert_same_training(model, expected)
    assert_same_change(model, expected, X, y, **options)
    return model


@pytest.mark.parametrize("kind", TARGET_KINDS)
def test_every_loss_trains_on_pytorch_as_on_numpy(kind, torch):
    rng = np.random.default_rng(0)
    y, task = targets_for(kind, 90, 3, rng)
    options = {"recipe": "tabular", "hidden": 9, "members": 2, "sample_weight": rng.random(90)}
    assert_matches_numpy(rng.normal(size=(90, 4)), y, dtype="float64", **options | task)


def test_the_maths_really_runs_in_pytorch(torch):
    seen = set()

    def relu(z, xp):
        seen.add(type(z))
        return xp.maximum(z, 0.0)

    model = gpunn.train(*curve(), activation=relu, recipe="plain", device=torch.device("cpu"))
    assert torch.Tensor in seen and model.device == "torch:cpu"
    seen.clear()
    assert model.score(*curve(seed=1)) > 0.9 and seen == {torch.Tensor}


def test_any_layers_and_tensors(torch):
    X, y = map(torch.tensor, rows_with_ids())
    model = assert_matches_numpy(X.requires_grad_(), y, layers=EVERY_LAYER, recipe="plain")
    assert isinstance(model.predict(X), torch.Tensor)


def test_a_raw_table_and_all_that_its_model_does(torch, tmp_path):
    X, y = mixed()
    model = gpunn.train(X, y, device="torch:cpu", epochs=3)
    model.save(tmp_path / "model")
    on_numpy = gpunn.load(tmp_path / "model")
    assert gpunn.load(tmp_path / "model", "torch:cpu").device == "torch:cpu"
    for method in "predict", "predict_interval", "jacobian", "features", "encode":
        found, expected = (getattr(own, method)(X) for own in (model, on_numpy))
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4, err_msg=method)
    found, expected = (own.importances(X, y).sort_index() for own in (model, on_numpy))
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_metric_and_a_checkpoint(torch, tmp_path):
    options = {"recipe": "tabular", "hidden": 8, "metric": "auc", "checkpoint": tmp_path / "run"}
    model = gpunn.train(*blobs(), device="torch:cpu", epochs=20, **options)
    assert model.score(*blobs(seed=1)) > 0.9 and (tmp_path / "run").exists()


@pytest.mark.parametrize("device", ["mps", "torch:cuda:1"])
def test_a_device_that_is_not_there_is_an_error_unless_fallback(device, torch):
    if torch.accelerator.is_available():
        pytest.skip("this machine has an accelerator")
    with pytest.raises(gpunn.DeviceUnavailableError, match="PyTorch"):
        gpunn.train(*curve(), device=device)
    with pytest.warns(gpunn.GpunnWarning, match="CPU"):
        assert gpunn.train(*curve(), device=device, fallback=True, epochs=1).device == "cpu"


def test_nothing_is_compiled_for_pytorch(torch):
    with pytest.raises(gpunn.GpunnError, match="eager"):
        gpunn.train(*curve(), device="torch:cpu", engine="compiled")


def test_back_ends_are_compared(torch):
    options = {"recipe": "plain", "epochs": 2}
    comparison = gpunn.compare_devices(*curve(), devices=["cpu", "torch:cpu"], repeats=1, **options)
    assert "torch:cpu" in str(comparison)


def test_pytorch_is_imported_only_when_asked_for():
    script = """
import sys, gpunn
from tests.helpers import curve
gpunn.train(*curve(), epochs=1, layers=[gpunn.nn.Dense(3)]).predict(curve()[0])
gpunn.available_devices()
assert "torch" not in sys.modules
sys.modules["torch"] = None
gpunn.train(*curve(), device="mps")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "DeviceUnavailableError" in done.stderr and "install torch" in done.stderr
