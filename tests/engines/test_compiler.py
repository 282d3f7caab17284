import re

import numpy as np
import pytest

import gpunn
from gpunn.engines.cpu import jit
from gpunn.engines.cpu.forward import CompiledForward
from gpunn.engines.cpu.program import compile_step
from gpunn.engines.trace.fusion import fuse
from gpunn.engines.trace.tracer import Tracer
from tests.helpers import ROOT, blobs, flat

QUICK = {"recipe": "plain", "hidden": 9, "epochs": 2, "device": "cpu"}
FUNCTIONS = {
    name: lambda x, xp, name=name: getattr(xp, name)(x)
    for name in ["exp", "expm1", "log", "log1p", "tanh", "sqrt", "abs", "sin", "sign", "square"]
} | {
    "clip": lambda x, xp: xp.clip(x, -1.0, 2.0),
    "maximum": lambda x, xp: xp.maximum(0.5, x) + xp.minimum(xp.ones_like(x) * 3, x),
    "powers": lambda x, xp: xp.tanh(x) ** 3 + 2 ** xp.tanh(x),
    "logic": lambda x, xp: xp.where(~(x > 1) & (x != 0) | (x == 3), x, -x),
    "logaddexp": lambda x, xp: xp.logaddexp(x, 0.0),
}


def compiled(function, x):
    parameters = {"unused": np.zeros((x.shape[1], 64), x.dtype)}
    return CompiledForward(lambda _, x, xp: function(x, xp), [parameters], x.shape)(x)[0]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_vector_maths_matches_numpy_to_a_few_last_places(name, dtype):
    sizes = np.concatenate([np.geomspace(1e-15, 80, 2000), [0, 1, 3, 1e4, np.inf, np.nan]])
    x = np.stack([sizes, -sizes, sizes / 3], axis=1).astype(dtype)
    with np.errstate(all="ignore"):
        expected = FUNCTIONS[name](x.astype(np.longdouble), np).astype(dtype)
    eps = np.finfo(dtype).eps
    cancels = 4 * eps if name == "powers" else 0
    np.testing.assert_allclose(compiled(FUNCTIONS[name], x), expected, 4 * eps, cancels)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["sin", "cos"])
def test_waves_stay_accurate_for_any_angle(name, dtype):
    rng, largest = np.random.default_rng(0), np.finfo(dtype).max / 2
    near_zeros = np.arange(6000) * (np.pi / 2)
    sizes = np.concatenate(
        [np.geomspace(1, 1e7, 20_000), np.geomspace(1, largest, 2000), near_zeros]
    )
    x = np.stack([sizes, -sizes, rng.permutation(sizes)], axis=1).astype(dtype)
    found, eps = compiled(lambda x, xp: getattr(xp, name)(x), x), np.finfo(dtype).eps
    np.testing.assert_allclose(found, getattr(np, name)(x.astype(float)), 2 * eps, eps / 1000)


@pytest.mark.parametrize("columns", [2, 7, 8, 9, 33, 101])
def test_padding_never_reaches_a_reduction(columns):
    def function(x, xp):
        logs = xp.log(x)  # minus infinity in the padding
        return xp.sum(logs, axis=1, keepdims=True) + xp.max(-logs, axis=1, keepdims=True)

    x = np.random.default_rng(0).uniform(2, 3, (5, columns))
    np.testing.assert_allclose(compiled(function, x), function(x, np))


def test_a_layer_is_one_kernel_and_prints_readably():
    xp = Tracer(np.dtype("float32"))
    xp.output("a", xp.tanh(xp.input("x", (8, 3)) @ xp.input("w", (3, 2))))
    (kernel,) = fuse(xp.graph)
    assert [node.op for node in [kernel.head, *kernel.nodes]] == ["matmul", "tanh", "output"]
    assert "%3: float[8, 2] = tanh %2" in str(xp.graph)


class Custom:
    is_surrogate = True

    def __init__(self, value):
        self.value = value

    def slope(self, z, a, xp):
        return xp.where(z > 0, 1.0, 0.5)


@pytest.mark.parametrize(
    ("value", "named"),
    [
        (lambda z, xp: xp.atan(z), "xp.atan"),
        (lambda z, xp: z if xp.sum(z * z) else -z, "Cannot branch"),
        (lambda z, xp: np.tanh(z), "ufunc"),
        (lambda z, xp: z[:, ::-1], "Indexing by"),
        (lambda z, xp: z * np.ones(9), "ndarray"),
    ],
)
def test_what_cannot_be_traced_is_named_and_auto_runs_it_eagerly(value, named, monkeypatch):
    with pytest.raises(gpunn.TraceError, match=named):
        gpunn.train(*blobs(), activation=Custom(value), engine="compiled", **QUICK)
    monkeypatch.setattr("gpunn.engines.choose._COMPILE_SECONDS", 0)
    with pytest.warns(gpunn.GpunnWarning, match=named):
        model = gpunn.train(*blobs(), activation=Custom(value), **QUICK)
    assert (model.engine, flat(model).dtype) == ("eager", np.float32)


@pytest.mark.parametrize("read", [bool, float, int, np.asarray])
def test_a_traced_array_has_no_values(read):
    with pytest.raises(gpunn.TraceError, match="no values"):
        read(Tracer(np.dtype("float32")).input("x", (1, 1)))


def test_without_llvm_auto_warns_and_compiled_raises(monkeypatch):
    def refuse():
        raise gpunn.CompileError("llvmlite cannot compile here")

    monkeypatch.setattr(jit, "host", refuse)
    monkeypatch.setattr("gpunn.engines.choose._COMPILE_SECONDS", 0)
    with pytest.warns(gpunn.GpunnWarning, match="llvmlite"):
        assert gpunn.train(*blobs(), **QUICK).engine == "eager"
    with pytest.raises(gpunn.CompileError):
        gpunn.train(*blobs(), engine="compiled", **QUICK)


def test_a_failure_to_link_is_a_compile_error(monkeypatch):
    code = jit.object_file("define void @f() {\n ret void\n}", jit.host())
    with pytest.raises(gpunn.CompileError, match="g is missing"):
        jit.Library([code], jit.host()).function("g", 0)
    with pytest.raises(gpunn.CompileError, match="not valid"):
        jit.Library([b"no object file"], jit.host())

    def refuse(*_):
        raise RuntimeError("no executable memory")

    monkeypatch.setattr(jit._llvm(), "create_mcjit_compiler", refuse)
    with pytest.raises(gpunn.CompileError, match="no executable memory"):
        jit.Library([code], jit.host())


def test_code_is_cached_by_what_the_trace_says():
    slope = 0.25
    activation = Custom(lambda z, xp: xp.maximum(z, slope * z))

    def run(rows=300, **options):
        misses = compile_step.cache_info().misses
        model = gpunn.train(
            *blobs(rows), activation=activation, engine="compiled", **QUICK | options
        )
        return flat(model), compile_step.cache_info().misses - misses

    first, compiles = run()
    assert compiles == 1  # though the last batch is short
    assert run(451, learning_rate=0.1, seed=3, epochs=1)[1] == 0
    slope = 0.5  # the same object, which now does something else
    second, compiles = run()
    assert compiles == 1 and not np.allclose(first, second)


def test_the_callers_denormals_survive():
    gpunn.train(*blobs(), engine="compiled", **QUICK)
    assert (np.float32([1e-38]) / 100).view(np.uint32) > 0


def test_engines_name_no_network_maths():
    words = "relu|gelu|softmax|sigmoid|adam|sgd|momentum|entropy|bias|biases|dropout|layernorm"
    for path in (ROOT / "gpunn" / "engines").rglob("*.py"):
        assert not re.findall(rf"\b(?:{words})\b", path.read_text().lower()), path
