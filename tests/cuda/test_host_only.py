"""What only an emulated machine can show: counts of work, and failures made to order."""

import re

import numpy as np
import pytest

import gpunn
from gpunn.backend import device as backend
from gpunn.engines.cuda import program
from gpunn.engines.cuda.engine import CudaEngine
from gpunn.sklearn import MLPClassifier
from tests.helpers import assert_same_training, blobs

pytestmark = [pytest.mark.cuda_host, pytest.mark.usefixtures("machine")]
SMALL = {"recipe": "plain", "hidden": 9, "epochs": 2, "batch_size": 50, "device": "cuda"}


@pytest.fixture(autouse=True)
def forget_which_programs_were_checked():
    program.generate.cache_clear()


@pytest.mark.parametrize("members", [1, 3])
def test_a_step_is_seven_launches_with_no_host_between_steps(machine, members, monkeypatch):
    take_steps, counted = CudaEngine._take_steps, []

    def counting(engine, program, steps):
        start = len(machine.events)
        take_steps(engine, program, steps)
        counted.append((steps, machine.events[start:]))

    monkeypatch.setattr(CudaEngine, "_take_steps", counting)
    options = {"hidden": 100, "batch_size": 200, "epochs": 1, "members": members}
    gpunn.train(*blobs(1000, 54, 7), engine="compiled", **SMALL | options)
    assert counted[-1] == (5, [("graph", 4 * 7), ("graph", 7)])


def test_data_goes_up_once_and_only_a_sample_of_device_data_comes_down(machine, monkeypatch):
    X, y = blobs(20_000, 60)
    X, options = X.astype("float32"), SMALL | {"engine": "eager", "epochs": 1, "batch_size": 5000}
    gpunn.train(X, y, **options)
    assert machine.events.count(("upload", X.nbytes)) == 1
    on_device = backend.cupy().asarray(X)
    machine.events.clear()
    monkeypatch.setattr("gpunn.tables.fitting._SAMPLE_CELLS", 60_000)
    gpunn.train(on_device, y, **options | {"recipe": "tabular"}).predict(on_device)
    sample, keys = 60_000 * 8, len(X) * 8
    assert sum(size for what, size in machine.events if what == "download") < sample + 2 * keys


def without_a_barrier(source):
    return re.sub(r"__syncthreads\(\);(\s+#pragma unroll 8)", r"\1", source)


def with_swapped_arguments(source):
    return source.replace("const real* y, const real* weight", "const real* weight, const real* y")


def with_a_mistyped_argument(source):
    return source.replace("const unsigned* keys", "const real* keys")


@pytest.mark.parametrize(
    ("damage", "symptom"),
    [
        (without_a_barrier, "disagree with the eager step"),
        (with_swapped_arguments, "disagree with the eager step"),
        (with_a_mistyped_argument, "takes arrays of"),
        (lambda source: source + "nonsense", "failed to build"),
    ],
)
def test_faulty_kernels_are_caught_before_they_train(machine, damage, symptom, monkeypatch):
    machine.edit_source = damage
    with pytest.raises(gpunn.CompileError, match=symptom):
        gpunn.train(*blobs(), engine="compiled", **SMALL)
    monkeypatch.setitem(gpunn.engines.choose._COMPILE_SECONDS, "cuda", 0)
    with pytest.warns(gpunn.GpunnWarning, match=symptom):
        model = gpunn.train(*blobs(), **SMALL)
    assert (model.device, model.engine) == ("cuda:0", "eager")
    assert_same_training(model, gpunn.train(*blobs(), **SMALL | {"device": "cpu"}))


def test_running_out_of_memory_is_clear_and_frees_everything(machine):
    before = machine.used
    machine.memory = before + 200_000
    with pytest.raises(gpunn.OutOfMemoryError, match=r"cuda:0.*batch_size") as kept:
        gpunn.train(*blobs(), engine="eager", **SMALL | {"hidden": 500})
    assert isinstance(kept.value, MemoryError) and machine.used <= before + 20_000
    assert gpunn.train(*blobs(), engine="eager", **SMALL).device == "cuda:0"


@pytest.mark.parametrize("engine", ["eager", "compiled"])
def test_another_gpu_can_be_chosen(machine, engine):
    X, y = blobs()
    on_first = backend.cupy().asarray(X)
    model = gpunn.train(on_first, y, engine=engine, **SMALL | {"device": "cuda:1"})
    assert (model.device, machine.current_device) == ("cuda:1", 0)
    assert model.predict(on_first).device.id == 0
    assert gpunn.available_devices() == ["cpu", "cuda:0", "cuda:1"]
    with pytest.raises(gpunn.DeviceUnavailableError, match="numbered 0 to 1"):
        model.to("cuda:2")


@pytest.mark.parametrize(
    ("status", "driver", "cause"),
    [(35, 0, "no NVIDIA driver"), (35, 1, "older"), (100, 1, "VISIBLE"), (3, 1, "forked")],
)
def test_each_reason_for_no_gpu_is_named(machine, status, driver, cause):
    machine.status, machine.driver = status, driver
    with pytest.raises(gpunn.DeviceUnavailableError, match=f"{cause}.*fallback=True"):
        gpunn.train(*blobs(), **SMALL)


def test_auto_takes_the_gpu_only_for_a_job_that_gains(machine):
    options = SMALL | {"device": "auto", "engine": "eager", "callback": lambda epoch: True}
    assert gpunn.train(*blobs(), **options).device == "cpu" and not machine.events
    large = {"hidden": (300, 300), "epochs": 10_000}
    assert gpunn.train(*blobs(), **options | large).device == "cuda:0"


def test_another_librarys_cuda_array_comes_in_through_dlpack():
    class Foreign:
        exported = backend.cupy().asarray(blobs()[0])

        def __array_namespace__(self): ...

        def __dlpack_device__(self):
            return 2, 0

    assert gpunn.train(Foreign(), blobs()[1], **SMALL | {"device": "auto"}).device == "cuda:0"


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("settings", [{"early_stopping": True}, {"solver": "lbfgs"}])
def test_estimators_run_on_the_gpu(settings):
    X, y = blobs(60)
    gpu, cpu = (
        MLPClassifier(5, max_iter=3, random_state=0, **settings | where).fit(X, y)
        for where in ({"device": "cuda", "engine": "compiled"}, {"device": "cpu"})
    )
    assert (gpu.device_, gpu.engine_) == ("cuda:0", "compiled")
    np.testing.assert_allclose(gpu.predict_proba(X), cpu.predict_proba(X), rtol=1e-8)


def test_compare_devices_times_every_gpu():
    comparison = gpunn.compare_devices(
        sizes=(5, 9, 3), rows=100, epochs=2, batch_size=50, repeats=1
    )
    assert [(t.device, t.agrees) for t in comparison.timings[::2]] == [
        ("cpu", True),
        ("cuda:0", True),
        ("cuda:1", True),
    ]
    assert comparison.machine["cuda:1"] == "Stand-in GPU"
