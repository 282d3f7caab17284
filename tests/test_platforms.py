"""Other libraries' arrays, containers, clusters, and what other systems do differently."""

import copy
import functools
import os
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import gpunn
from gpunn import files
from gpunn.backend import host, mpi
from gpunn.backend.device import CPU
from gpunn.engines import threads
from gpunn.engines.cpu import jit
from gpunn.interface import Rows
from gpunn.network.activations import Mish
from gpunn.network.losses import CrossEntropy
from gpunn.network.network import perceptron
from gpunn.network.optimizers import Adam
from gpunn.network.step import TrainingStep
from gpunn.network.training_aids import with_aids
from gpunn.sklearn import MLPRegressor, TabularRegressor
from tests.helpers import assert_same_training, blobs, curve, flat, needed

QUICK = {"recipe": "tabular", "hidden": 6, "epochs": 3}
GIB = 2**30


@pytest.mark.parametrize("place", [8, 10, None], ids=["MPS", "ROCm", "unnamed"])
def test_a_tensor_out_of_reach_is_copied_to_the_host(place):
    torch = needed("torch")

    class Elsewhere(torch.Tensor):
        def __dlpack_device__(self):
            if place is None:
                raise ValueError("Unknown device type")
            return place, 0

        def __dlpack__(self, **options):
            raise BufferError("not on the CPU")

        def __array__(self, *arguments, **options):
            raise TypeError("Use Tensor.cpu() first")

        def cpu(self):
            with torch._C.DisableTorchFunctionSubclass():
                return self.as_subclass(torch.Tensor)

    X, y = (array.astype(np.float32) for array in curve())
    tensors = [torch.tensor(array).as_subclass(Elsewhere) for array in (X, y)]
    model = gpunn.train(*tensors, **QUICK)
    np.testing.assert_array_equal(flat(model), flat(gpunn.train(X, y, **QUICK)))
    predicted = model.predict(tensors[0])
    assert predicted.dtype == torch.float32
    np.testing.assert_allclose(predicted.numpy(), model.predict(X), rtol=1e-6)
    for estimator in MLPRegressor(tol=1, random_state=0), TabularRegressor(**QUICK):
        assert estimator.fit(*tensors).score(*tensors) == estimator.fit(X, y).score(X, y)


def test_odd_tensors_are_read_as_their_values():
    torch, jnp, (X, y) = needed("torch"), needed("jax.numpy"), curve()
    X = (X * 8).round().astype(np.float32)  # which bfloat16 holds exactly
    model, rows = TabularRegressor(**QUICK).fit(X, y), torch.tensor(X)
    flagged = torch.complex(rows, -rows).conj().imag
    for odd in flagged, rows.bfloat16().requires_grad_(), jnp.asarray(X, jnp.bfloat16):
        np.testing.assert_allclose(model.model_.predict(odd), model.model_.predict(X), 1e-5, 1e-6)
        np.testing.assert_array_equal(model.predict(odd), model.predict(X))


def test_a_tensor_with_no_plain_values_says_what_to_pass():
    torch = needed("torch")
    for X in torch.ones(9, 2, device="meta"), torch.eye(9).to_sparse():
        with pytest.raises(gpunn.InputError, match="Pass a dense one"):
            gpunn.train(X, np.arange(9) % 2)


@pytest.mark.parametrize("module", ["torch", "jax.numpy"])
def test_predictions_come_back_in_the_library_that_asked(module):
    xp, (X, y) = needed(module), blobs()
    rows = xp.asarray(X.astype(np.float32))
    model = gpunn.train(rows, xp.asarray(y), hidden=16)
    assert type(model.predict(rows)) is type(rows) and model.score(rows, y) > 0.95
    long = gpunn.train(rows, 2**60 + y, hidden=16, task="classification")
    assert set(np.asarray(long.predict(rows)).tolist()) == {2**60, 2**60 + 1, 2**60 + 2}


def test_a_step_with_dropout_runs_under_jax_jit():
    jax, rng = needed("jax"), np.random.default_rng(0)
    network = with_aids(perceptron((4, 9, 3), Mish()), multiplies_inputs=True, has_dropout=True)
    step = TrainingStep(network, CrossEntropy(), Adam())
    shapes = {name: declared.matrix_shape for name, declared in network.parameters.items()}
    variables = {name: rng.normal(size=shape).astype("f4") for name, shape in shapes.items()}
    variables["dropout"] = np.float32([[0.4]])
    x, y = rng.normal(size=(6, 4)).astype("f4"), rng.integers(3, size=(6, 1)).astype("f4")
    rows = Rows(x, y, np.ones_like(y), np.arange(6, dtype="u4")[:, None], np.uint32([[2**32 - 5]]))
    found = jax.jit(functools.partial(step.gradients, xp=jax.numpy))(variables, rows)
    for name, expected in step.gradients(variables, rows, CPU.xp).items():
        np.testing.assert_allclose(found[name], expected, atol=1e-5)


CONTAINERS = {
    "docker, version 2": {
        "proc/self/cgroup": "0::/\n",
        "sys/fs/cgroup/memory.max": GIB,
        "sys/fs/cgroup/memory.current": GIB - 1000,
        "sys/fs/cgroup/memory.stat": "anon 5\nactive_file 200\ninactive_file 30\n",
    },
    "a batch job, whose limit is above it": {
        "proc/self/cgroup": "0::/job/step\n",
        "sys/fs/cgroup/job/step/memory.max": "max\n",
        "sys/fs/cgroup/job/memory.max": GIB,
        "sys/fs/cgroup/job/memory.current": GIB - 1230,
    },
    "docker, version 1": {
        "proc/self/cgroup": "5:cpu:/other\n4:memory:/docker/abc\n0::/\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": GIB,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": GIB - 1200,
        "sys/fs/cgroup/memory/memory.stat": "inactive_file 7\ntotal_inactive_file 30\n",
    },
}


@pytest.mark.parametrize("kind", CONTAINERS)
def test_memory_checks_respect_a_containers_limit(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(host, "_ROOT", tmp_path)
    assert host.free_memory() > GIB / 10
    for name, content in CONTAINERS[kind].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(content))
    assert host.free_memory() == 1230
    with pytest.raises(gpunn.OutOfMemoryError, match="narrower"):
        gpunn.train(*blobs(), hidden=(2000, 2000))


class Mirror:
    """Rank 0 of a communicator whose other ranks say just what it does."""

    def __init__(self, size):
        self.size = size

    def Get_rank(self):
        return 0

    def Get_size(self):
        return self.size

    def allgather(self, value):
        return [copy.deepcopy(value) for _ in range(self.size)]

    def allreduce(self, value, combine):
        return functools.reduce(combine, (value for _ in range(self.size)))

    def Allreduce(self, values, total):
        total[...] = values * self.size

    def bcast(self, value):
        return value


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        ([("here", 0xFF)] * 3, 2),  # all four may use the same eight cores
        ([("here", 0xFF00), ("here", 0xFF0000)], 8),  # each is bound to its own
        ([("here", 0x0F), ("there", 0xFF)], 6),
        ([("here", 0xFF)] * 20, 1),
    ],
)
def test_ranks_share_out_the_cores_that_affinity_allows(others, expected, monkeypatch):
    monkeypatch.setattr(mpi, "allowed_cores", lambda: set(range(8)))
    monkeypatch.setattr(mpi.platform, "node", lambda: "here")
    monkeypatch.setattr("joblib.cpu_count", lambda: 8)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    comm = Mirror(1 + len(others))
    comm.allgather = lambda own: [own, *others]
    assert threads.default_threads(mpi.MpiPool(comm).neighbours.processes_per_core) == expected


@pytest.mark.parametrize("kind", ["amounts", "classes"])
def test_a_ranks_memory_does_not_grow_with_the_ranks(kind, monkeypatch):
    limits = "fitting._POOLED_TARGETS", "fitting._SAMPLE_CELLS", "target_scale._SAMPLE_ROWS"
    for limit in *limits, "split._MOST_POOLED_GROUPS", "repeats._SAMPLE_ROWS":
        monkeypatch.setattr(f"gpunn.tables.{limit}", 8000)
    monkeypatch.setattr("gpunn.training.validation.POOLED_ROWS", 8000)
    X, y = curve(4000)
    X = pd.DataFrame(X).assign(shop=[f"shop {n % 900}" for n in range(4000)])
    options = {"hidden": 4, "epochs": 1, "engine": "eager", "groups": np.arange(4000) // 2}
    options |= {"loss": "huber"} if kind == "amounts" else {"metric": "auc"}

    def peak(size):
        tracemalloc.start()
        more = {"comm": Mirror(size), "batch_size": 500 * size, "validation": 0.5}
        gpunn.train(X, y if kind == "amounts" else y > 0, **options | more)
        bytes_held = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return bytes_held

    peak(2)
    assert peak(400) < 1.5 * peak(8)


def test_a_processor_that_lists_no_features_still_compiles(monkeypatch):
    def refuse():
        raise RuntimeError("failed to get host cpu features.")

    monkeypatch.setattr(jit._llvm(), "get_host_cpu_features", refuse)
    monkeypatch.setattr(jit, "_host", functools.cache(jit._host.__wrapped__))
    monkeypatch.setattr(jit._llvm(), "get_host_cpu_name", lambda: "generic")
    eager, compiled = (gpunn.train(*blobs(), engine=e, **QUICK) for e in ("eager", "compiled"))
    assert (compiled.engine, jit.host().vector_bytes) == ("compiled", 16)
    assert_same_training(compiled, eager)


def test_on_windows_a_file_that_is_open_for_a_moment_is_still_replaced(tmp_path, monkeypatch):
    waits = []

    def replace(draft, destination):
        if len(waits) < 2:
            raise PermissionError(13, "Access is denied")
        os.replace(draft, destination)

    monkeypatch.setattr(files, "_IS_WINDOWS", True)
    monkeypatch.setattr(files, "time", SimpleNamespace(sleep=waits.append))
    monkeypatch.setattr(Path, "replace", replace)
    (tmp_path / "model").write_text("old")
    files.write_atomically(tmp_path / "model", b"new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["new"]
