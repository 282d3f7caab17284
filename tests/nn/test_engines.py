"""Any tree of layers gives the same model on every engine, and the same answers in ONNX."""

from dataclasses import replace
from unittest import mock

import numpy as np
import onnxruntime
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import gpunn
from gpunn import nn
from gpunn.engines.cpu import engine as cpu
from gpunn.engines.cpu import jit, split
from gpunn.engines.cuda import program
from tests.cuda.test_on_cuda import assert_matches_cpu, cupy  # noqa: F401 (a fixture)
from tests.engines.test_agreement import assert_engines_agree
from tests.nn.parts import EVERY_LAYER, GLU, WithNorm, rows_with_ids
from tests.nn.trees import trees

SHORT = {"recipe": "plain", "epochs": 2, "learning_rate": 3e-3, "validation": 0.2, "seed": 0}
SHORT["optimizer"] = gpunn.Adam(epsilon=1e-3)


@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
@settings(max_examples=12, phases=[Phase.generate])
@given(layers=trees(), batch_size=st.integers(1, 90), threads=st.integers(1, 3), data=st.data())
def test_compiled_for_the_cpu(vector_bytes, layers, batch_size, threads, data):
    splits_kernels, members = data.draw(st.booleans()), data.draw(st.integers(1, 2))
    l2_bytes = 2**9 if splits_kernels else jit.host().l2_bytes
    processor = replace(jit.host(), vector_bytes=vector_bytes, l2_bytes=l2_bytes)
    options = {"batch_size": batch_size, "threads": threads, "members": members}
    with (
        mock.patch.object(jit, "host", lambda: processor),
        mock.patch.multiple(split, _SHARD_WORK=1, _SHARD_ROWS=8, _SUMMING_ROWS=1, _PART_WORK=1),
    ):
        assert_engines_agree(*rows_with_ids(), layers=layers, dtype="float64", **SHORT | options)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_layer_in_one_large_batch(dtype):
    options = SHORT | {"batch_size": 900, "dtype": dtype, "weight_decay": 0.1, "threads": 2}
    assert_engines_agree(*rows_with_ids(1500), layers=EVERY_LAYER, **options)


def test_a_narrow_network_of_other_layers_puts_rows_along_the_lanes():
    layers = [nn.Fourier(2), WithNorm(), nn.Residual(nn.LayerNorm(), nn.Dropout(0.1), GLU(3))]
    with mock.patch.object(cpu, "compile_step", wraps=cpu.compile_step) as compile_step:
        assert_engines_agree(*rows_with_ids(300), layers=layers, dtype="float64", **SHORT)
    assert compile_step.call_args.args[1].is_narrow


@settings(max_examples=6, phases=[Phase.generate])
@given(layers=trees(), shared_bytes=st.sampled_from([0, program.SHARED_BYTES]))
def test_compiled_for_cuda(cupy, layers, shared_bytes):  # noqa: F811
    with mock.patch.object(program, "SHARED_BYTES", shared_bytes):
        options = SHORT | {"layers": layers, "batch_size": 20, "dtype": "float64"}
        assert_matches_cpu(*rows_with_ids(45), **options)


@settings(max_examples=20, phases=[Phase.generate])
@given(layers=trees())
def test_every_way_of_predicting(layers, tmp_path):
    X, y = rows_with_ids(50)
    model = gpunn.train(X, y, layers=layers, **SHORT | {"dtype": "float64", "engine": "eager"})
    expected = nn.feedforward(model.network, model.parameters, X)[0][:, 0]
    model.to_onnx(tmp_path / "model.onnx")
    (exported,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"X": X})
    one_by_one = [model.predict(X[row : row + 1])[0] for row in range(len(X))]
    with mock.patch("gpunn.engines.choose._COMPILE_SECONDS", 0):
        many = model.predict(np.tile(X, (40, 1)))[-len(X) :]
    for found in exported, one_by_one, many, model.predict(X), model.forward(X):
        np.testing.assert_allclose(found, expected, atol=1e-9)


class Formula:
    def __init__(self, formula):
        self.formula = formula

    def init(self, inputs, rng):
        return {"w": rng.normal(size=(inputs, inputs)), "v": rng.normal(size=inputs)}, inputs

    def apply(self, parameters, x, xp):
        return self.formula(x, parameters["w"], parameters["v"], xp)


@pytest.mark.parametrize("width", [3, 21])
@pytest.mark.parametrize(
    "formula",
    [
        lambda x, w, v, xp: xp.sum(x > 0, axis=1, keepdims=True) * x,
        lambda x, w, v, xp: xp.concat([xp.ones((x.shape[0], 1), dtype=x.dtype), x[:, 1:]], axis=1),
        lambda x, w, v, xp: x / xp.arange(1, x.shape[1] + 1) + 2.0 % (1 + x * x),
        lambda x, w, v, xp: x * xp.sum(w, axis=1) + x * (w @ v) + x * w[:, 0],
        lambda x, w, v, xp: x * xp.take(v, xp.astype(x[:, 0] > 0, xp.int32), axis=0)[:, None],
        lambda x, w, v, xp: x / (xp.std(x, axis=1, keepdims=True) + 0.1),
    ],
)
def test_listed_operations_are_compiled_and_exported(formula, width, tmp_path):
    (X, y), options = rows_with_ids(), SHORT | {"dtype": "float64"}
    options["layers"] = [nn.Dense(width), Formula(formula)]
    assert_engines_agree(X, y, **options)
    (model := gpunn.train(X, y, **options)).to_onnx(tmp_path / "model.onnx")
    (exported,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"X": X})
    np.testing.assert_allclose(exported, model.predict(X), atol=1e-9)
