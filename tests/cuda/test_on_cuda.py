"""The same tests on a real GPU (`-m gpu`) and under emulation (`-m cuda_host`)."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import gpunn
from gpunn import nn
from gpunn.backend import device as backend
from gpunn.engines.cuda import blas, forward, levels, products, program
from gpunn.training import source
from tests.helpers import (
    ROOT,
    Snake,
    assert_same_change,
    assert_same_training,
    blobs,
    curve,
    flat,
    targets_for,
)
from tests.nn.parts import EVERY_LAYER, rows_with_ids

SMALL = {"recipe": "plain", "hidden": 9, "epochs": 2, "batch_size": 50}


@pytest.fixture(
    params=[
        pytest.param("gpu", marks=pytest.mark.gpu),
        pytest.param("emulated", marks=pytest.mark.cuda_host),
    ]
)
def cupy(request):
    if request.param == "emulated":
        request.getfixturevalue("machine")
    program.generate.cache_clear()
    forward._generate.cache_clear()
    return backend.cupy()


@pytest.fixture
def in_many_blocks(monkeypatch):
    """As a network too large for one block is run."""
    monkeypatch.setattr(program, "SHARED_BYTES", 0)


@pytest.fixture(params=["eager", "one block", "slices", "tiles"])
def engine(request, monkeypatch):
    """Small networks, run in each of the ways that networks of some size are."""
    if request.param in ("slices", "tiles"):
        request.getfixturevalue("in_many_blocks")
    if request.param == "tiles":
        monkeypatch.setattr(levels, "_MOST_SLICED_WEIGHTS", 0)
    return "eager" if request.param == "eager" else "compiled"


def assert_matches_cpu(X, y, engine="compiled", **options):
    model = gpunn.train(X, y, device="cuda", engine=engine, **options)
    assert (model.device, model.engine) == ("cuda:0", engine)
    expected = gpunn.train(X, y, device="cpu", engine="eager", **options)
    assert_same_training(model, expected)
    assert_same_change(model, expected, X, y, **options)
    return model


@pytest.mark.parametrize("engine", ["one block", "slices", "tiles"], indirect=True)
def test_tables_of_similar_widths_share_one_module(cupy, engine):
    options = SMALL | {"recipe": "tabular", "members": 2, "dropout": 0}
    for columns in 37, 38, 40:  # flags, so that each makes one input
        X, y = blobs(90, columns)
        model = assert_matches_cpu(X > 0, y, engine, **options)
        assert model.members[0].parameters["0.weight"].shape == (columns, 9)
    assert program.generate.cache_info().misses == 1


CASES = [
    ("classes", 7, {"hidden": (33, 17), "activation": "relu", "dropout": 0.25}),
    (
        "classes",
        2,
        {"hidden": (1, 3), "activation": "sigmoid", "optimizer": "sgd", "batch_size": 7},
    ),
    ("classes", 3, {"recipe": "classic", "class_weight": "balanced"}),
    ("smoothed", 37, {"recipe": "tabular", "hidden": (19,), "members": 3, "dropout": 0.1}),
    ("multilabel", 5, {"activation": "gelu", "optimizer": "momentum", "schedule": "cosine"}),
    ("squared", 1, {"recipe": "tabular", "hidden": (70,), "weight_decay": 0.1}),
    ("absolute", 3, {"activation": "leaky_relu", "optimizer": "nesterov", "shuffle": False}),
    ("huber", 2, {"activation": Snake(), "sample_weight": np.arange(77) % 3}),
    ("poisson", 1, {"activation": "tanh", "validation": 0.2, "schedule": "exponential"}),
    ("squared", 4, {"activation": "silu", "hidden": (), "batch_size": 77}),
]


@pytest.mark.parametrize(("kind", "outputs", "options"), CASES)
def test_every_option_matches_the_cpu(cupy, engine, kind, outputs, options):
    rng = np.random.default_rng(0)
    y, task = targets_for(kind, 77, outputs, rng)
    options = SMALL | {"learning_rate": 0.01, "dtype": "float64"} | task | options
    assert_matches_cpu(rng.normal(size=(77, 11)), y, engine, **options)


@pytest.mark.parametrize("activation", ["identity", "selu", "mish"])
def test_float32_matches_the_cpu(cupy, activation):
    assert_matches_cpu(*blobs(), **SMALL, activation=activation, dropout=0.2, optimizer="momentum")


@pytest.mark.slow
def test_the_race_and_statistics_of_data_on_the_device_match_the_cpu(cupy, monkeypatch):
    monkeypatch.setattr("gpunn.auto.recipes._epochs", lambda rows: 1)
    monkeypatch.setattr("gpunn.auto.race._PILOT_ROWS", 100)
    rng = np.random.default_rng(0)
    X = np.c_[rng.integers(18, size=1000), rng.normal(size=1000)]
    X[::4, 1] = -999
    X, y = np.tile(X, (2, 1)), np.tile(rng.normal(size=18)[X[:, 0].astype(int)], 2)
    options = {"task": "regression", "dtype": "float64", "engine": "eager", "batch_size": 1000}
    options["members"] = 2
    for more in {"hidden": 8}, {"recipe": "linear"}, {"recipe": "tabular", "hidden": 8}:
        found = gpunn.train(cupy.asarray(X), y, **options | more)
        expected = gpunn.train(X, y, device="cpu", **options | more)
        assert (found.device, found.recipe) == ("cuda:0", expected.recipe)
        np.testing.assert_allclose(found.predict(X), expected.predict(X), atol=1e-6)
    assert found.fitted.encoding.statistics


@pytest.mark.parametrize(
    ("sizes", "batch", "dtype"),
    [
        ((70, 67, 35, 20), 131, "float32"),
        ((72, 132, 36, 24), 136, "float64"),
        ((9, 300, 258, 2), 37, "float32"),
        ((33, 33, 33, 33), 33, "float64"),
    ],
)
@pytest.mark.parametrize("most_sliced", [0, 2**18])
def test_the_largest_tiles_and_slices_match_the_cpu(
    cupy, sizes, batch, dtype, most_sliced, monkeypatch
):
    """Loads are of four, two or one number, as the sizes allow."""
    monkeypatch.setattr(products, "_LEAST_TILES", 1)
    monkeypatch.setattr(levels, "BUSY_BLOCKS", 1)
    monkeypatch.setattr(levels, "_MOST_SLICED_WEIGHTS", most_sliced)
    options = {"hidden": sizes[1:-1], "batch_size": batch, "dtype": dtype, "epochs": 1}
    X, y = blobs(batch + 20, sizes[0], sizes[-1])
    assert_matches_cpu(X, y, **SMALL | options, task="classification", optimizer="sgd", members=2)


def test_long_sums_match_the_cpu(cupy):
    options = {"hidden": 12, "batch_size": 1100, "dtype": "float64", "epochs": 1, "members": 2}
    assert_matches_cpu(*blobs(1300, 10), **SMALL | options)
    assert_matches_cpu(*blobs(30, 1030), **SMALL | options)
    assert_matches_cpu(*blobs(1100, 4), **SMALL | options | {"hidden": 4})  # padded in many parts


@pytest.fixture
def through_cublas(in_many_blocks, monkeypatch):
    monkeypatch.setattr(levels, "_BLAS_WORK", 2000)


@pytest.mark.usefixtures("through_cublas")
@pytest.mark.parametrize("has_a_handle", [True, False])
@pytest.mark.parametrize(("members", "dtype"), [(1, "float64"), (3, "float32")])
def test_products_through_cublas_match_the_cpu(cupy, members, dtype, has_a_handle, monkeypatch):
    if not has_a_handle:
        monkeypatch.setattr(blas, "_handle", blas._handle.__wrapped__)
        monkeypatch.setattr(blas.Blas, "multiply", mock.Mock(side_effect=RuntimeError))
    options = {"hidden": (31, 17), "members": members, "dtype": dtype, "optimizer": "momentum"}
    assert_matches_cpu(*blobs(), **SMALL | options, dropout=0.1)


@pytest.mark.usefixtures("through_cublas")
def test_only_mixed_precision_rounds_to_tf32(cupy):
    if int(cupy.cuda.Device().compute_capability) < 80:
        pytest.skip("this GPU has no TF32")
    X, y = blobs(128, 64)
    options = SMALL | {"hidden": (64, 64), "batch_size": 128, "epochs": 1, "activation": "tanh"}
    options |= {"optimizer": "sgd", "learning_rate": 1.0}
    exact = flat(gpunn.train(X, y, device="cpu", dtype="float64", **options))
    errors = {}
    for asked in "mixed", None:
        model = gpunn.train(X, y, device="cuda", precision=asked, **options)
        errors[pickle.loads(pickle.dumps(model)).precision] = abs(flat(model) - exact).max()
    assert errors["full"] < 1e-6 < 1e-5 < errors["mixed"] < 1e-2  # 2**-23 and 2**-10 of about 0.1
    for unable in {"device": "cpu"}, {"device": "cuda", "dtype": "float64"}:
        assert gpunn.train(X, y, precision="mixed", **options | unable).precision == "full"

    network, rows = nn.Sequential(nn.Dense(64), nn.Dense(64)), X.astype("float32")
    full, mixed = (nn.Learner(network, rows, device="cuda", precision=p) for p in ("full", "mixed"))
    losses = [float(learner.step(rows, rows)) for learner in (full, mixed)]
    assert (full.precision, mixed.precision) == ("full", "mixed")
    assert losses[0] != losses[1] and losses[0] == pytest.approx(losses[1], rel=1e-2)


def test_many_steps_repeat_to_the_bit(cupy, in_many_blocks):
    options = SMALL | {"batch_size": 7, "epochs": 1, "dropout": 0.2, "optimizer": "momentum"}
    first, second = (assert_matches_cpu(*blobs(), **options) for _ in range(2))
    np.testing.assert_array_equal(flat(first), flat(second))


@pytest.mark.parametrize("engine", ["eager", "compiled"])
def test_streaming_gives_the_same_bits_as_resident_data(cupy, engine, monkeypatch):
    def run():
        return gpunn.train(*blobs(280), device="cuda", engine=engine, validation=0.2, **SMALL)

    resident, fetches, fetch = run(), [], source.Source._block
    monkeypatch.setattr(backend.Device, "free_bytes", lambda device: 10_000)
    monkeypatch.setattr(source.Source, "_block", lambda *a: fetches.append(len(a[1])) or fetch(*a))
    np.testing.assert_array_equal(flat(run()), flat(resident))
    assert len(fetches) > 4 and max(fetches) <= 100


def test_device_arrays_go_in_and_come_out(cupy):
    X, y = curve()
    X[::9, 2] = np.nan
    options = {"hidden": 9, "epochs": 2, "dtype": "float64"}
    model = gpunn.train(cupy.asarray(X), cupy.asarray(y), **options)
    expected = gpunn.train(X, y, device="cpu", **options)
    assert model.device == "cuda:0"
    assert_same_training(model, expected)
    for predictor in model, expected:
        on_device = predictor.predict(cupy.asarray(X.T.copy()).T)
        assert isinstance(on_device, cupy.ndarray)
        np.testing.assert_allclose(on_device.get(), expected.predict(X))


@pytest.mark.parametrize("form", ["numbers", "text", "one_hot", "binary"])
def test_prediction_in_chunks_matches_the_cpu(cupy, form, monkeypatch):
    X, y = blobs()
    forms = {"numbers": y * 5, "text": y.astype(str), "one_hot": np.eye(3)[y], "binary": y > 0}
    on_cpu = gpunn.train(X, forms[form], device="cpu", members=2, dtype="float64", **SMALL)
    model = on_cpu.to("cuda")
    monkeypatch.setattr("gpunn.model.prediction.CHUNK_CELLS", 700)
    for rows in X, cupy.asarray(X):
        for method in "predict", "predict_members":
            found = backend.to_host(getattr(model, method)(rows))
            np.testing.assert_array_equal(found, getattr(on_cpu, method)(X))
    np.testing.assert_allclose(model.predict_proba(X), on_cpu.predict_proba(X))


def test_prediction_takes_any_number_of_passes(cupy, monkeypatch):
    monkeypatch.setattr(forward, "_MANY_ROWS", 128)
    X, y = curve()
    model = gpunn.train(X, y, device="cpu", members=3, activation="mish", **SMALL)
    for rows in X.astype("float32"), X[:0], X[:1]:
        found = model.to("cuda").predict_members(rows)
        np.testing.assert_allclose(found, model.predict_members(rows), atol=1e-5)


def test_threads_on_their_own_streams_can_share_a_model(cupy):
    X, y = curve(120)
    on_cpu = gpunn.train(X, y, device="cpu", members=2, **SMALL)
    model = on_cpu.to("cuda")

    def predict(rows):
        with cupy.cuda.Stream(non_blocking=True):
            return model.predict(rows)

    with ThreadPoolExecutor(4) as pool:
        found = np.concatenate(list(pool.map(predict, np.split(X, 12))))
    np.testing.assert_allclose(found, on_cpu.predict(X))


def test_a_learner_may_run_far_ahead_of_the_device(cupy):
    X, y = curve(150)
    network = nn.Sequential(nn.Dense(5), nn.Dense(1))
    on_gpu, on_cpu = (nn.Learner(network, X[:1], device=device) for device in ("cuda", "cpu"))
    found, expected = (
        [learner.step(X[row : row + 1], y[row : row + 1]) for row in range(150)]
        for learner in (on_gpu, on_cpu)
    )
    np.testing.assert_allclose(list(map(float, found)), expected)


def test_a_bad_cell_on_the_device_is_named(cupy):
    X, y = blobs()
    X[17, 3] = np.inf
    with pytest.raises(gpunn.InputError, match="row 17, column 3"):
        gpunn.train(cupy.asarray(X), y, device="cuda", **SMALL)


def test_divergence_is_reported(cupy):
    options = SMALL | {"optimizer": "sgd", "learning_rate": 1e4, "engine": "compiled"}
    with pytest.raises(gpunn.DivergenceError):
        gpunn.train(*curve(), device="cuda", **options)


LOAD_WITHOUT_CUPY = """
import pathlib, pickle, sys
sys.modules["cupy"] = None
import gpunn, numpy as np
folder = pathlib.Path(sys.argv[1])
X, expected = np.load(folder / "X.npy"), np.load(folder / "expected.npy")
for model in gpunn.load(folder / "model"), pickle.loads((folder / "pickle").read_bytes()):
    assert model.device == "cpu"
    np.testing.assert_allclose(model.predict_proba(X), expected, atol=1e-5)
"""


def test_saved_on_a_gpu_it_opens_with_no_cupy(cupy, tmp_path):
    X, y = blobs()
    model = gpunn.train(X, y, device="cuda", engine="compiled", **SMALL)
    model.save(tmp_path / "model")
    (tmp_path / "pickle").write_bytes(pickle.dumps(model))
    np.save(tmp_path / "X.npy", X)
    np.save(tmp_path / "expected.npy", model.predict_proba(X))
    subprocess.run([sys.executable, "-c", LOAD_WITHOUT_CUPY, tmp_path], check=True, cwd=ROOT)
    assert gpunn.load(tmp_path / "model", device="cuda").device == "cuda:0"


def test_quantiles_with_gaps_and_every_answer_about_them_match_the_cpus(cupy):
    X, y = curve(150)
    y = np.c_[y, np.where(X[:, 2] > 1, np.nan, X[:, 3])]
    options = SMALL | {"recipe": "smooth", "loss": "quantile", "validation": 0.3, "members": 2}
    model = assert_matches_cpu(X, y, dtype="float64", **options)
    on_cpu, rows = model.to("cpu"), cupy.asarray(X[:20])
    for name in "predict", "encode", "features", "jacobian":
        np.testing.assert_allclose(
            getattr(model, name)(rows).get(), getattr(on_cpu, name)(X[:20]), 1e-7, 1e-9
        )
    ends = [end.get() for end in model.predict_interval(rows)]
    np.testing.assert_allclose(ends, on_cpu.predict_interval(X[:20]))
    np.testing.assert_allclose(model.importances(rows, y[:20]), on_cpu.importances(X[:20], y[:20]))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["classic", "tabular", "digits", "wide"])
def test_the_speed_workloads_match_the_eager_engine(name):
    workload = gpunn.bench.workloads.WORKLOADS[name]
    options = workload.options | {"epochs": 1, "dtype": "float64", "device": "cuda"}
    X, y = workload.data()
    models = [gpunn.train(X, y, engine=engine, **options) for engine in ("compiled", "eager")]
    assert models[0].engine == "compiled"
    assert_same_training(*models)


@pytest.mark.gpu
def test_pytorch_tensors_stay_on_the_gpu():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    X, y = (torch.tensor(array, device="cuda") for array in blobs())
    model = gpunn.train(X.requires_grad_(), y, epochs=20)
    assert model.device == "cuda:0"
    assert (model.predict(X) == y).float().mean() > 0.95


def test_every_layer_matches_the_cpu(cupy, engine):
    X, y = rows_with_ids(60)
    options = {"recipe": "plain", "epochs": 2, "batch_size": 20, "members": 2, "validation": 0.2}
    options |= {"layers": EVERY_LAYER, "optimizer": gpunn.Adam(epsilon=1e-3)}
    model = assert_matches_cpu(X, y, engine, **options)
    np.testing.assert_allclose(model.predict(X), model.to("cpu").predict(X), atol=1e-5)


def test_a_learner_keeps_to_the_device_and_to_its_callers_stream(cupy):
    X, y = curve(12)
    network = nn.Sequential(nn.Dense(5), nn.Activation("sine"), nn.Dense(1))
    x, target = cupy.asarray(X), cupy.asarray(y)
    learner, expected = nn.Learner(network, x), nn.Learner(network, X)
    for stream in cupy.cuda.Stream.null, cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream.null:
        with stream:
            learner.step(x, target), expected.step(X, y)
            learner.step(X[:5], target[:5], cupy.ones(5)), expected.step(X[:5], y[:5])
    assert (learner.device, learner.engine) == ("cuda:0", "compiled")
    np.testing.assert_allclose(learner.predict(x).get(), expected.predict(X), atol=1e-12)
    found = learner.input_gradients(x, target).get()
    np.testing.assert_allclose(found, expected.input_gradients(X, y), atol=1e-12)

    learner.step(x * np.nan, target)
    learner.step(x, target), expected.step(X, y)
    with pytest.raises(gpunn.DivergenceError, match="1 of the steps"):
        learner.predict(X)
    np.testing.assert_allclose(learner.predict(X), expected.predict(X), atol=1e-12)


@pytest.mark.parametrize("are_rows_on_the_gpu", [False, True])
def test_a_solved_line_matches_the_cpu(cupy, are_rows_on_the_gpu):
    X, y = blobs(90)
    rows = cupy.asarray(X) if are_rows_on_the_gpu else X
    model = gpunn.train(rows, y, recipe="linear", members=2, device="cuda")
    expected = gpunn.train(X, y, recipe="linear", members=2, device="cpu")
    assert (model.device, model.engine, model.best_epoch) == ("cuda:0", "compiled", 1)
    np.testing.assert_allclose(model.predict_proba(X), expected.predict_proba(X), atol=1e-3)
