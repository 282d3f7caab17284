"""The compiled CPU engine against the eager one."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import scipy.sparse
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import gpunn
from gpunn.engines.cpu import engine as cpu
from gpunn.engines.cpu import jit, split, tiling
from gpunn.network.activations import ACTIVATIONS
from gpunn.network.network import Network
from gpunn.network.optimizers import OPTIMIZERS
from gpunn.network.schedules import SCHEDULES
from tests.helpers import (
    TARGET_KINDS,
    Snake,
    assert_same_change,
    assert_same_training,
    blobs,
    flat,
    targets_for,
)


def assert_engines_agree(X, y, *, may_tie=False, **options):
    eager, compiled = (
        gpunn.train(X, y, device="cpu", engine=engine, **options)
        for engine in ("eager", "compiled")
    )
    assert (eager.engine, compiled.engine, compiled.device) == ("eager", "compiled", "cpu")
    for member in compiled.fitted.members + eager.fitted.members if may_tie else ():
        member.history.pop("validation_error", None)  # rounding picks among equal probabilities
    assert_same_training(compiled, eager)
    assert_same_change(compiled, eager, X, y, **options)


OPTIONS = {
    "hidden": st.lists(st.integers(1, 70), max_size=3),
    "batch_size": st.integers(1, 90),
    "activation": st.sampled_from([*ACTIVATIONS, Snake()]),
    # Adam's usual epsilon would turn a gradient that is only rounding into a full step.
    "optimizer": st.sampled_from([*list(OPTIMIZERS)[:3], gpunn.Adam(epsilon=1e-3)]),
    "schedule": st.sampled_from(list(SCHEDULES)),
    "recipe": st.sampled_from(["plain", "tabular", "classic"]),
    "dropout": st.sampled_from([0, 0.3]),
    "weight_decay": st.sampled_from([0, 0.1]),
    "validation": st.sampled_from([0, 0.25]),
    "shuffle": st.booleans(),
    "members": st.sampled_from([1, 1, 3]),
    "threads": st.integers(1, 4),
    "seed": st.integers(0, 99),
}


@pytest.mark.parametrize(
    ("dtype", "lanes"),
    [
        ("float32", 4),
        ("float32", 8),
        ("float32", 16),
        ("float64", 2),
        ("float64", 4),
        ("float64", 8),
    ],
)
@settings(max_examples=14, phases=[Phase.generate])
@given(
    options=st.fixed_dictionaries(OPTIONS),
    kind=st.sampled_from(TARGET_KINDS),
    inputs=st.integers(1, 40),
    outputs=st.integers(1, 45),
    weighted=st.booleans(),
)
def test_compiled_equals_eager(dtype, lanes, options, kind, inputs, outputs, weighted):
    if kind == "poisson":  # e^z really diverges from a large start, or under plain descent
        options |= {"recipe": "tabular", "optimizer": gpunn.Adam(epsilon=1e-3)}
    rng = np.random.default_rng([options["seed"], lanes])
    y, task = targets_for(kind, 101, outputs, rng)
    vector_bytes = lanes * np.dtype(dtype).itemsize
    processor = replace(
        jit.host(), vector_bytes=vector_bytes, registers=16 + vector_bytes // 64 * 16
    )
    with (
        mock.patch.object(jit, "host", lambda: processor),
        mock.patch.multiple(split, _SHARD_WORK=1, _SHARD_ROWS=8, _SUMMING_ROWS=1),
        # With so little learned, the temperatures tie. test_whole_recipe.py checks them.
        mock.patch.object(Network, "tempered", lambda self, parameters, temperature: parameters),
    ):
        assert_engines_agree(
            rng.normal(size=(101, inputs)),
            y,
            epochs=2,
            learning_rate=2e-4 if options["recipe"] == "classic" else 3e-3,
            dtype=dtype,
            may_tie=dtype == "float32" and kind in ("classes", "smoothed"),
            sample_weight=rng.integers(3, size=101) if weighted else None,
            **options | task,
        )


@pytest.mark.parametrize("kind", TARGET_KINDS)
def test_every_loss_in_large_steps(kind):
    rng = np.random.default_rng(0)
    y, task = targets_for(kind, 200, 37, rng)
    options = {"recipe": "plain", "hidden": (19, 1, 9), "activation": "tanh", "dtype": "float64"}
    X = rng.normal(size=(200, 3))
    assert_engines_agree(X, y, learning_rate=0.05, batch_size=33, epochs=3, **options | task)


@pytest.mark.parametrize("activation", [*ACTIVATIONS, Snake()])
def test_every_activation_in_large_steps(activation):
    options = {"recipe": "plain", "hidden": (21, 13), "dropout": 0.2, "dtype": "float64"}
    assert_engines_agree(*blobs(), activation=activation, learning_rate=0.05, epochs=3, **options)


@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("smoothed", {"recipe": "tabular", "batch_size": 1001, "threads": 3, "dtype": "float64"}),
        ("multilabel", {"recipe": "classic", "learning_rate": 1e-3}),
        ("huber", {"recipe": "plain", "batch_size": 19, "dropout": 0.2, "activation": Snake()}),
    ],
)
def test_narrow_networks_put_rows_along_the_lanes(kind, options, vector_bytes, monkeypatch):
    processor = replace(jit.host(), vector_bytes=vector_bytes)
    monkeypatch.setattr(jit, "host", lambda: processor)
    monkeypatch.setattr(split, "_SHARD_WORK", 1)
    rng = np.random.default_rng(0)
    y, task = targets_for(kind, 1300, 3, rng)
    with mock.patch.object(cpu, "compile_step", wraps=cpu.compile_step) as compile_step:
        assert_engines_agree(
            rng.normal(size=(1300, 1)), y, hidden=(3, 2), epochs=3, **options | task
        )
    assert compile_step.call_args.args[1].is_narrow


@pytest.mark.parametrize("threads", [1, 3])
def test_a_large_batch_is_taken_in_passes_with_packed_panels(threads):
    options = {"hidden": (301, 130), "batch_size": 1111, "dropout": 0.1, "dtype": "float64"}
    assert_engines_agree(*blobs(1500, 200), recipe="plain", epochs=2, threads=threads, **options)


@pytest.fixture
def splits(monkeypatch):
    """Of each compiled step."""
    seen, compile_step = [], cpu.compile_step
    monkeypatch.setattr(cpu, "compile_step", lambda *a: seen.append(a[1]) or compile_step(*a))
    return seen


def pretend(monkeypatch, **facts):
    processor = replace(jit.host(), **facts)
    monkeypatch.setattr(jit, "host", lambda: processor)
    monkeypatch.setattr(split, "_PART_WORK", 1)


@pytest.mark.parametrize(("vector_bytes", "registers"), [(16, 32), (32, 16), (64, 32)])
def test_wide_layers_are_blocked_and_shared_with_the_same_bits(
    vector_bytes, registers, splits, monkeypatch
):
    monkeypatch.setattr(tiling, "_BLOCK_DEPTH", 48)
    options = {"hidden": (270, 101), "batch_size": 131, "dropout": 0.1, "dtype": "float64"}
    options |= {"recipe": "tabular", "epochs": 2, "validation": 0.2}
    X, y = blobs(400, 70)
    pretend(monkeypatch, vector_bytes=vector_bytes, registers=registers, l2_bytes=2**16)
    assert_engines_agree(X, y, threads=6, **options)
    assert (splits[0].parts, splits[0].shards) == (6, 1)
    shared, alone = (gpunn.train(X, y, engine="compiled", threads=n, **options) for n in (6, 1))
    np.testing.assert_array_equal(flat(shared), flat(alone))


@pytest.mark.parametrize("splits_kernels", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"recipe": "plain", "hidden": 270, "validation": 0.2},
        {"recipe": "tabular", "hidden": (21, 5), "members": 2, "validation": 0.2},
        {"recipe": "linear", "members": 1, "dtype": "float32"},
    ],
)
def test_sparse_products_match_eager_and_dense_ones(options, splits_kernels, splits, monkeypatch):
    if splits_kernels:
        pretend(monkeypatch, l2_bytes=2**9)
    monkeypatch.setattr(split, "_SHARD_WORK", 1)
    X = scipy.sparse.random_array((300, 150), density=0.02, format="csr", rng=0)
    assert (np.diff(X.indptr) == 0).any()
    y, options = np.arange(300) % 3, {"dtype": "float64", "epochs": 3, "batch_size": 100} | options
    with mock.patch.object(cpu, "trace_step", wraps=cpu.trace_step) as trace_step:
        assert_engines_agree(X, y, threads=6, **options)
    assert trace_step.call_args.args[0].is_sparse and splits[0].threads > 1
    assert (splits[0].parts > 1) == splits_kernels
    found = gpunn.train(X, y, engine="compiled", **options)
    monkeypatch.setattr("gpunn.tables.encoding.Encoding.keeps_sparse", lambda *_: False)
    assert_same_training(found, gpunn.train(X, y, engine="eager", **options))


@pytest.mark.parametrize(
    ("members", "threads", "per_member"), [(1, 128, 8), (3, 2, 1), (8, 7, 1), (8, 12, 2), (2, 3, 3)]
)
def test_threads_are_filled_but_shards_stay_worth_summing(members, threads, per_member, splits):
    options = {"recipe": "plain", "hidden": (64, 64), "batch_size": 256, "dtype": "float64"}
    with mock.patch.object(
        cpu.ThreadPool, "run", autospec=True, side_effect=cpu.ThreadPool.run
    ) as run:
        assert_engines_agree(*blobs(2048), epochs=1, members=members, threads=threads, **options)
    assert splits[0].threads == per_member
    calls = len(run.call_args_list[0].args[1])
    assert calls == 8 if threads == 128 else calls % threads == 0


def test_the_same_bits_whatever_the_timing_and_wherever_calls_end(monkeypatch):
    def run():
        options = {"hidden": (64, 64), "dropout": 0.1, "threads": 4, "engine": "compiled"}
        return flat(gpunn.train(*blobs(1000), recipe="plain", epochs=20, device="cpu", **options))

    first = run()
    np.testing.assert_array_equal(run(), first)
    monkeypatch.setattr("gpunn.engines.choose._CALL_SECONDS", 0)
    np.testing.assert_array_equal(run(), first)
