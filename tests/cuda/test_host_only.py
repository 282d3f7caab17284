"""What only an emulated machine can show: counts of work, and failures made to order."""

import re
from collections import Counter

import numpy as np
import pytest
from sklearn.base import clone, is_classifier

import gpunn
from gpunn import nn
from gpunn.backend import device as backend
from gpunn.engines.cuda import forward, levels, program
from gpunn.sklearn import MLPClassifier, MLPRegressor, TabularClassifier, TabularRegressor
from tests.helpers import assert_same_training, blobs, flat
from tests.nn.parts import EVERY_LAYER, rows_with_ids

pytestmark = [pytest.mark.cuda_host, pytest.mark.usefixtures("machine")]
SMALL = {"recipe": "plain", "hidden": 9, "epochs": 2, "batch_size": 50, "device": "cuda"}
COMPILED = SMALL | {"engine": "compiled"}


@pytest.fixture(autouse=True)
def forget_which_programs_were_checked():
    program.generate.cache_clear()
    forward._generate.cache_clear()


@pytest.fixture
def in_many_blocks(monkeypatch):
    monkeypatch.setattr(program, "SHARED_BYTES", 0)


def counts_of_an_epoch(machine, X, y, **options):
    """And the model. The last epoch is the one counted, but it has no next order to upload."""
    seen = []
    model = gpunn.train(X, y, callback=lambda _: seen.append(machine.counts.copy()), **options)
    return seen[-2] - seen[-3], model


@pytest.mark.usefixtures("in_many_blocks")
def test_an_epoch_stays_on_the_device_whatever_the_members_and_rows(machine):
    options = COMPILED | {"recipe": "tabular", "hidden": (20, 12), "epochs": 4, "validation": 0.2}
    counts = {}
    for members, rows in (4, 200), (4, 500), (6, 200):
        X, y = blobs(rows)
        own = options | {"members": members}
        counts[members, rows], model = counts_of_an_epoch(machine, X, y, **own)
        expected = gpunn.train(X, y, **own | {"device": "cpu"})
        assert (model.device, model.engine) == ("cuda:0", "compiled")
        np.testing.assert_allclose(model.predict_proba(X), expected.predict_proba(X), atol=1e-4)
    for each in counts.values():
        assert each["uploads"] + each["downloads"] <= 6 and not each["captures"]
    assert counts[4, 200]["downloaded bytes"] == counts[4, 500]["downloaded bytes"] < 1000
    assert counts[4, 200]["kernels"] == counts[6, 200]["kernels"]
    assert counts[4, 500]["overlapped bytes"] == 4 * 400 * 4  # the next epoch's row order


def test_a_metric_on_the_host_leaves_device_rows_where_they_are(machine):
    X, y = blobs(400, 50)
    options = SMALL | {"hidden": 2, "epochs": 3, "validation": 0.25, "metric": "auc"}
    counts, _ = counts_of_an_epoch(machine, backend.cupy().asarray(X), y, **options)
    outputs, weights = 100 * 3 * 4, (51 * 2 + 3 * 3) * 4
    assert counts["downloaded bytes"] < outputs + weights + 100


@pytest.mark.usefixtures("in_many_blocks")
@pytest.mark.parametrize(
    ("options", "launches"),
    [
        ({"hidden": 100}, 3),
        ({"hidden": (16,) * 6, "dropout": 0.1}, 3),
        ({"hidden": None, "layers": EVERY_LAYER}, 4),
        ({"hidden": (20, 12), "recipe": "tabular", "members": 2, "validation": 0}, 4),
    ],
)
def test_a_step_is_a_few_launches_replayed_from_graphs(machine, options, launches):
    counts, _ = counts_of_an_epoch(
        machine, *rows_with_ids(250), **COMPILED | {"epochs": 3} | options
    )
    at_the_end = 2  # at most: the average, and keeping the best
    assert counts["replays"] == 2 and 0 <= counts["kernels"] - 5 * launches <= at_the_end


def test_cublas_is_replayed_from_graphs_for_all_members_at_once(machine, monkeypatch):
    monkeypatch.setattr(levels, "_BLAS_WORK", 2000)
    options = COMPILED | {"hidden": (64, 64), "members": 3, "epochs": 3}
    counts, _ = counts_of_an_epoch(machine, *blobs(200), **options)
    assert counts["replays"] == 1 and not counts["products"] and machine.counts["products"]


@pytest.mark.slow
def test_a_first_fit_compiles_only_the_winner_of_the_race(machine, monkeypatch):
    monkeypatch.setattr("gpunn.auto.recipes._epochs", lambda rows: 1)
    model = gpunn.train(*blobs(60), device="cuda")
    assert model.device == "cuda:0" and program.generate.cache_info().misses == 1


@pytest.mark.parametrize(("members", "epochs"), [(1, 5000), (300, 10)])
def test_a_tiny_network_takes_many_steps_in_one_launch(machine, members, epochs):
    X, y = blobs(120, 4)
    options = {"recipe": "classic", "members": members, "epochs": epochs, "learning_rate": 0.01}
    model = gpunn.train(X, y, device="cuda", engine="compiled", **options)
    assert machine.counts["kernels"] <= 30 and len(model.history["loss"]) == epochs
    assert_same_training(model, gpunn.train(X, y, device="cpu", **options))


@pytest.mark.usefixtures("in_many_blocks")
def test_streaming_keeps_its_graphs_and_uploads_while_it_trains(machine, monkeypatch):
    monkeypatch.setattr(backend.Device, "free_bytes", lambda device: 20_000)
    X, y = blobs(1000)
    counts, _ = counts_of_an_epoch(machine, X, y, **COMPILED | {"epochs": 3})
    assert counts["replays"] >= 5 and not counts["captures"]
    assert counts["overlapped bytes"] == 1000 * (5 + 3) * 4  # with y, a weight and the order


@pytest.mark.usefixtures("in_many_blocks")
def test_a_capture_that_fails_falls_back_to_plain_launches(machine):
    expected = gpunn.train(*blobs(), **COMPILED)
    machine.counts, machine.refuses_graphs = Counter(), True
    model = gpunn.train(*blobs(), **COMPILED)
    assert (model.engine, machine.counts["replays"]) == ("compiled", 0)
    np.testing.assert_array_equal(flat(model), flat(expected))


def test_prediction_is_compiled_for_all_members_at_once(machine):
    X, y = blobs()
    launches = []
    for members in 2, 5:
        model = gpunn.train(X, y, members=members, **SMALL | {"device": "cpu"}).to("cuda")
        model.predict(X)
        machine.counts.clear()
        assert (model.predict(X) == model.to("cpu").predict(X)).all()
        launches.append((machine.counts["kernels"], machine.counts["products"]))
    assert launches == [(1, 0)] * 2


def test_weights_go_up_once_for_any_number_of_predictions(machine):
    X, y = blobs()
    pool = backend.cupy().get_default_memory_pool()
    on_cpu, before = gpunn.train(X, y, members=2, **SMALL | {"device": "cpu"}), pool.used_bytes()
    (model := on_cpu.to("cuda")).predict(X[:1])
    machine.counts.clear()
    model.predict(X[:7])
    assert (machine.counts["uploads"], machine.counts["uploaded bytes"]) == (1, X[:7].size * 4)
    del model
    assert pool.used_bytes() <= before


@pytest.mark.parametrize("precision", ["full", "mixed"])
def test_the_self_check_is_as_strict_with_cublas(precision, monkeypatch):
    monkeypatch.setattr(levels, "_BLAS_WORK", 2000)
    options = COMPILED | {"hidden": (256, 256), "batch_size": 64, "epochs": 1}
    assert gpunn.train(*blobs(64, 64), precision=precision, **options).precision == precision
    program.generate.cache_clear()
    damage_kernels(monkeypatch, r"\)\.rate;", ").rate * 1.1f;")
    with pytest.raises(gpunn.CompileError, match="disagree"):
        gpunn.train(*blobs(64, 64), precision=precision, **options)


@pytest.mark.slow
def test_data_goes_up_once_unpinned_and_only_a_sample_of_device_data_comes_down(
    machine, monkeypatch
):
    X, y = blobs(20_000, 60)
    X, options = X.astype("float32"), SMALL | {"engine": "eager", "epochs": 1, "batch_size": 5000}
    gpunn.train(X, y, **options)
    assert X.nbytes < machine.counts["uploaded bytes"] < 1.1 * X.nbytes
    assert machine.counts["pinned bytes"] < 0.1 * X.nbytes
    on_device = backend.cupy().asarray(X)
    machine.counts.clear()
    monkeypatch.setattr("gpunn.tables.fitting._SAMPLE_CELLS", 60_000)
    # One epoch learns so little that a sample of outputs would come down too, to be looked at.
    monkeypatch.setattr("gpunn.training.stages.warn_if_useless", lambda *_: None)
    gpunn.train(on_device, y, **options | {"recipe": "tabular"}).predict(on_device)
    sample, keys = 60_000 * 8, len(X) * 8
    assert machine.counts["downloaded bytes"] < sample + 2 * keys


def damage_kernels(monkeypatch, pattern, replacement):
    build = backend.cupy().RawModule

    monkeypatch.setattr(
        backend.cupy(), "RawModule", lambda code: build(code=re.sub(pattern, replacement, code))
    )


@pytest.mark.parametrize(
    ("pattern", "replacement", "symptom"),
    [
        (r"__syncthreads\(\);", "", "race between threads"),
        (r"\*x, \*y, \*weight", "*x, *weight, *y", "disagree with NumPy"),
        (r"step\(cursor\).rate", "step(0).rate", "disagree with NumPy"),
        (r"cursor \* step_stride", "0", "disagree with NumPy"),
        (r"own < 0 && column", "false && column", "disagree with NumPy"),
        ("$", "nonsense", "failed to build"),
    ],
)
def test_faulty_kernels_are_caught_before_they_train(pattern, replacement, symptom, monkeypatch):
    damage_kernels(monkeypatch, pattern, replacement)
    with pytest.raises(gpunn.CompileError, match=symptom):
        gpunn.train(*blobs(), **COMPILED)
    with pytest.warns(gpunn.GpunnWarning, match=symptom):
        model = gpunn.train(*blobs(), **SMALL)
    assert (model.device, model.engine) == ("cuda:0", "eager")
    assert_same_training(model, gpunn.train(*blobs(), **SMALL | {"device": "cpu"}))


def test_a_faulty_forward_is_caught_before_it_predicts(monkeypatch):
    X, y = blobs()
    model = gpunn.train(X, y, **SMALL | {"device": "cpu"})
    damage_kernels(monkeypatch, r"min\(start \+ row", "min(start + row / 2")
    with pytest.warns(gpunn.GpunnWarning, match="Predicting eagerly.*disagree"):
        found = model.to("cuda").predict_proba(X)
    np.testing.assert_allclose(found, model.predict_proba(X))


def test_running_out_of_memory_is_clear_and_frees_everything(machine):
    pool = backend.cupy().get_default_memory_pool()
    before, machine.memory = pool.used_bytes(), machine.used + 200_000
    with pytest.raises(gpunn.OutOfMemoryError, match=r"cuda:0.*batch_size") as kept:
        gpunn.train(*blobs(), engine="eager", **SMALL | {"hidden": 500})
    assert isinstance(kept.value, MemoryError) and pool.used_bytes() <= before + 20_000
    assert gpunn.train(*blobs(), engine="eager", **SMALL).device == "cuda:0"


@pytest.mark.parametrize("engine", ["eager", "compiled"])
def test_another_gpu_can_be_chosen(machine, engine):
    X, y = blobs()
    backend.cupy().cuda.Device(0).use()
    on_first = backend.cupy().asarray(X)
    model = gpunn.train(on_first, y, engine=engine, **SMALL | {"device": "cuda:1"})
    assert (model.device, machine.getDevice()) == ("cuda:1", 0)
    assert model.predict(on_first).device.id == 0
    assert gpunn.available_devices() == ["cpu", "cuda:0", "cuda:1"]
    with pytest.raises(gpunn.DeviceUnavailableError, match="numbered 0 to 1"):
        model.to("cuda:2")


@pytest.mark.parametrize(
    ("status", "driver", "cause"),
    [(35, 0, "no NVIDIA driver"), (35, 1, "older"), (100, 1, "VISIBLE"), (3, 1, "forked")],
)
def test_each_reason_for_no_gpu_is_named(machine, status, driver, cause):
    machine.status, machine.driver_version = status, driver
    with pytest.raises(gpunn.DeviceUnavailableError, match=f"{cause}.*fallback=True"):
        gpunn.train(*blobs(), **SMALL)


def test_auto_takes_the_gpu_only_for_a_job_that_gains(machine):
    options = SMALL | {"device": "auto", "engine": "eager", "callback": lambda epoch: True}
    assert gpunn.train(*blobs(), **options).device == "cpu" and not machine.counts
    large = {"hidden": (300, 300), "epochs": 10_000}
    assert gpunn.train(*blobs(), **options | large).device == "cuda:0"


def test_another_librarys_cuda_array_comes_in_through_dlpack():
    class Foreign:
        exported = backend.cupy().asarray(blobs()[0])

        def __array_namespace__(self): ...

        def __dlpack_device__(self):
            return 2, 0

        def __dlpack__(self, **options):
            return self.exported.__dlpack__(**options)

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
    assert gpu._random_state.randint(2**31) == cpu._random_state.randint(2**31)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_an_order_made_ahead_leaves_no_trace_on_a_warm_start():
    X, y = blobs(60)
    settings = {"tol": 1, "n_iter_no_change": 1, "batch_size": 20, "engine": "compiled"}
    gpu, cpu = (
        MLPClassifier(5, random_state=np.random.RandomState(0), device=d, **settings).fit(X, y)
        for d in ("cuda", "cpu")
    )
    assert gpu.n_iter_ == 3
    np.testing.assert_allclose(gpu.partial_fit(X, y).coefs_[0], cpu.partial_fit(X, y).coefs_[0])


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    "estimator",
    [
        MLPClassifier(5, max_iter=2, random_state=0, early_stopping=True),
        MLPRegressor(hidden_layer_sizes=5, max_iter=2, random_state=0),
        TabularClassifier(hidden=5, epochs=2, dtype="float64", validation=0.2),
        TabularRegressor(hidden=5, epochs=2, dtype="float64", validation=0.2),
    ],
)
def test_estimators_take_and_give_cupy_arrays(estimator):
    cupy, (X, y) = backend.cupy(), blobs(60)
    data = X, y if is_classifier(estimator) else X[:, 0], 1.0 + np.arange(60) % 2
    on_device = list(map(cupy.asarray, data))
    gpu, cpu = clone(estimator).fit(*on_device), clone(estimator).fit(*data)
    assert (gpu.device_ if hasattr(gpu, "device_") else gpu.model_.device) == "cuda:0"
    assert gpu.n_features_in_ == 5
    for fitted in gpu, cpu:
        for method in {"predict", "predict_proba"} & set(dir(fitted)):
            found = getattr(fitted, method)(on_device[0])
            np.testing.assert_allclose(found.get(), getattr(cpu, method)(X), rtol=1e-7)
        assert fitted.score(*on_device) == pytest.approx(cpu.score(*data))
    with pytest.raises(ValueError, match="3 features"):
        gpu.predict(on_device[0][:, :3])
    on_device[0][7, 1] = np.inf
    for call in lambda: gpu.predict(on_device[0]), lambda: gpu.fit(*on_device):
        with pytest.raises(ValueError, match="inf"):
            call()


def test_compare_devices_times_every_gpu():
    comparison = gpunn.compare_devices(
        sizes=(5, 9, 3), rows=100, epochs=2, batch_size=50, repeats=1
    )
    assert [(t.device, t.agrees) for t in comparison.timings[::2]] == [
        ("cpu", True),
        ("cuda:0", True),
        ("cuda:1", True),
    ]
    assert comparison.machine["cuda:1"] == "Emulated GPU"


@pytest.mark.parametrize("width", [8, 120])
def test_a_learners_step_is_one_upload_and_one_launch_with_no_wait(machine, width):
    X, y = blobs(16)
    network = nn.Sequential(nn.Dense(width), nn.Activation("relu"), nn.Dense(width), nn.Dense(3))
    learner = nn.Learner(network, X, loss="cross_entropy", clip_norm=1, device="cuda")
    learner.step(X, y)
    before = machine.counts.copy()
    losses = [learner.step(X, y) for _ in range(3)]
    learner.learning_rate = 0.01
    losses.append(learner.step(X, y))
    counts = {name: n for name, n in (machine.counts - before).items() if "bytes" not in name}
    assert counts == {"uploads": 4, "replays": 4} and machine.stream(0).is_busy
    assert losses[3] < losses[0] and f"{sum(losses) / 4:.2f}" == f"{np.mean(losses):.2f}"
    assert machine.counts["kernels"] - before["kernels"] <= 1 + 5 * 4  # with the first step's
