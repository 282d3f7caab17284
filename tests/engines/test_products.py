"""The CPU's products that skip zeros, and those that round to bfloat16."""

import platform
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import gpunn
from gpunn import nn
from gpunn.engines.cpu import bfloat16, caller, jit, program, routes, skipping, split
from gpunn.engines.cpu.builder import Function, Target
from gpunn.engines.cpu.layout import aligned_zeros
from gpunn.engines.cpu.vector_math import VectorMath
from gpunn.engines.trace.fusion import fuse
from gpunn.engines.trace.tracer import Tracer
from tests.helpers import blobs, flat

pytestmark = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="x86 only")
PRODUCTS = {
    "sizes": st.tuples(st.integers(2, 150), st.integers(2, 300), st.integers(1, 200)),
    "transposed": st.sampled_from([(False, False), (True, False), (False, True)]),
    "parts": st.sampled_from([1, 3, 4]),
}


@pytest.fixture(autouse=True)
def fresh_code():
    """These tests change how code is written, which no cache's key holds."""
    caches = caller._kernel_function, program.compile_step
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


def real_digits():
    from sklearn.datasets import load_digits  # Arm's test environment lacks it

    return load_digits(return_X_y=True)


def target_of(vector_bytes, dtype="float32", **more):
    facts = {"vector_bytes": vector_bytes, "l1_bytes": 2**15, "l2_bytes": 2**17}
    processor = replace(jit.host(), registers=32 if vector_bytes == 64 else 16, **facts)
    itemsize = np.dtype(dtype).itemsize
    return Target(processor, itemsize, vector_bytes // itemsize, **more)


def multiplied(left, right, transposed, parts, target):
    """1 + left @ right, in memory that is otherwise full of NaN."""
    caller._kernel_function.cache_clear()
    xp, arrays = Tracer(left.dtype), {"left": left, "right": right}
    stored = {name: a.T if flag else a for (name, a), flag in zip(arrays.items(), transposed)}
    a, b = (xp.input(name, array.shape) for name, array in stored.items())
    xp.output("result", (a.T if transposed[0] else a) @ (b.T if transposed[1] else b) + 1)
    (kernel,), calls = fuse(xp.graph), caller.KernelCaller(target, {}, parts)
    calls.place_arrays([kernel])
    f = Function(calls.module, "i64 %memory", "i64 %task")
    f.emit("%private = inttoptr i64 %memory to ptr")
    calls.call(f, kernel)
    run = calls.module.library(None, lambda: calls.module.define(f, "run")).function("run", 2)
    memory, beyond = aligned_zeros(2, calls.private.size, left.dtype)
    memory[:] = np.nan
    for name, array in stored.items():
        calls.private.slots[name].view(memory)[...] = array
    for task in range(parts):
        run(memory.ctypes.data, task)
    assert not beyond.any()
    return calls.private.slots["result"].view(memory).copy()


def always_skip(patch, sides):
    patch.setattr(caller, "sides_to_skip", lambda *_: sides)
    patch.setattr(routes, "_sampled_density", lambda body, _: body.f.constant(0))


@pytest.mark.parametrize(
    ("vector_bytes", "dtype"), [(64, "float32"), (32, "float32"), (64, "float64"), (16, "float64")]
)
@settings(max_examples=6, phases=[Phase.generate])
@given(**PRODUCTS, side=st.sampled_from([1, 0]), density=st.sampled_from([0.4, 0.02, 1]))
def test_skipping_gives_the_bits_of_a_dense_product(
    vector_bytes, dtype, sizes, transposed, parts, side, density
):
    rng, (rows, columns, depth) = np.random.default_rng(sizes), sizes
    columns -= columns % 16 * (columns > 16 and rows % 2)  # with no padding, nothing is spoiled
    operands = [rng.normal(size=shape).astype(dtype) for shape in [(rows, depth), (depth, columns)]]
    operands[side] *= rng.random(operands[side].shape) < density
    found = []
    for sides in [side], []:
        with pytest.MonkeyPatch.context() as patch:
            always_skip(patch, sides)
            patch.setattr(skipping, "_CHUNK_SIZE", 64)
            found.append(multiplied(*operands, transposed, parts, target_of(vector_bytes, dtype)))
    np.testing.assert_array_equal(*found)
    np.testing.assert_allclose(found[0], 1 + operands[0] @ operands[1], atol=1e-4)


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_zero_does_not_hide_an_infinity(side, bad, monkeypatch):
    always_skip(monkeypatch, [side])
    operands = [np.ones((128, 128), "float32") for _ in range(2)]
    operands[side][:] = 0
    operands[1 - side][70, 70] = bad
    with np.errstate(invalid="ignore"):
        expected = 1 + (operands[0][:, :, None] * operands[1]).sum(axis=1)
    found = multiplied(*operands, (True, False), 1, target_of(32))
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(("densities", "route"), [((1, 1), None), ((0.1, 0.5), 0), ((1, 0.3), 1)])
def test_a_product_skips_the_sparser_operand_or_none(densities, route, monkeypatch):
    def mark(body, product, side):
        first = body.address(body.kernel.stores[0], skipping.ZERO, skipping.ZERO)
        body.f.store(body.f.constant(-1 - side), first)

    monkeypatch.setattr(skipping, "write_product", mark)
    rng = np.random.default_rng(0)
    left, right = (np.float32(rng.random((256, 256)) < density) for density in densities)
    found = multiplied(left, right, (True, False), 1, target_of(32))[0, 0]
    assert found == (257 if route is None else -1 - route)


@pytest.mark.parametrize("threads", [1, 3])
def test_training_on_pixels_has_the_same_bits_with_and_without_skipping(threads, monkeypatch):
    X, y = real_digits()
    options = {"recipe": "plain", "hidden": (200, 200, 200), "batch_size": 700, "epochs": 1}
    options |= {"engine": "compiled", "threads": threads, "dropout": 0.2}
    written, write = [], skipping.write_product
    monkeypatch.setattr(skipping, "write_product", lambda *a: written.append(a[2]) or write(*a))
    skipped = gpunn.train(X / 16, y, **options)
    assert set(written) == {0, 1}
    program.compile_step.cache_clear()
    monkeypatch.setattr(caller, "sides_to_skip", lambda *_: [])
    np.testing.assert_array_equal(flat(skipped), flat(gpunn.train(X / 16, y, **options)))


def rounded(array):
    """To bfloat16's eight significant bits."""
    fraction, exponent = np.frexp(array.astype(float))
    return np.ldexp(np.rint(fraction * 256) / 256, exponent)


def emulated_products(f, left, right, total):
    """What the instruction does, for a processor that lacks it."""
    real, whole = f.target.vector(), f.target.vector("uint")
    for op, operand in ("and", -(2**16)), ("shl", 16):
        factors = []
        for pairs in left, right:
            bits = f.assign(f"bitcast {real} {pairs} to {whole}")
            half = f.assign(f"{op} {whole} {bits}, {f.constant(operand, 'uint')}")
            factors.append(f.assign(f"bitcast {whole} {half} to {real}"))
        total = VectorMath(f).multiply_add(*factors, total)
    return total


@pytest.fixture
def has_bfloat16(monkeypatch):
    if not jit.host().has_bfloat16:
        monkeypatch.setattr(jit.Processor, "has_bfloat16", True)
        monkeypatch.setattr(bfloat16, "add_products", emulated_products)


@pytest.mark.parametrize("transposed", [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize(("sizes", "parts"), [((65, 70, 77), 1), ((131, 300, 1100), 4)])
def test_mixed_products_are_those_of_rounded_operands(sizes, parts, transposed, has_bfloat16):
    rng, (rows, columns, depth) = np.random.default_rng(0), sizes
    left, right = (np.float32(rng.normal(size=s)) for s in [(rows, depth), (depth, columns)])
    left[0, :2] = 1 + 2**-8, 1 + 3 * 2**-8  # ties
    left.view("uint32")[1, 0] = 0x7FFFFFFF  # a NaN that a carry would flag into 0
    found = multiplied(left, right, transposed, parts, target_of(64, is_mixed=True))
    np.testing.assert_allclose(found, 1 + rounded(left) @ rounded(right), atol=2e-4)
    assert np.nanmax(abs(found - 1 - left @ right)) > 0.02


@pytest.mark.parametrize("splits_kernels", [False, True])
def test_mixed_precision_learns_real_digits_as_well(splits_kernels, has_bfloat16, monkeypatch):
    if splits_kernels:
        processor = replace(jit.host(), l2_bytes=2**16)
        monkeypatch.setattr(jit, "host", lambda: processor)
        monkeypatch.setattr(split, "_PART_WORK", 1)
    X, y = real_digits()
    options = {"recipe": "plain", "hidden": (128, 128), "epochs": 30, "engine": "compiled"}
    mixed, *full = (
        gpunn.train(X[:1200] / 16, y[:1200], precision=precision, seed=seed, threads=2, **options)
        for precision, seed in [("mixed", 0), ("full", 0), ("full", 1), ("full", 2), ("full", 3)]
    )
    assert (mixed.precision, full[0].precision) == ("mixed", "full")
    assert mixed.history["loss"] != full[0].history["loss"]
    assert mixed.history["loss"][-1] <= max(model.history["loss"][-1] for model in full)
    score, *scores = (np.mean(model.predict(X[1200:] / 16) == y[1200:]) for model in (mixed, *full))
    assert score >= min(scores) > 0.9


def test_precision_says_what_ran(has_bfloat16, monkeypatch):
    X, y = blobs(200, 70)
    options = {"recipe": "plain", "epochs": 1, "engine": "compiled", "precision": "mixed"}
    for unable in {"hidden": 9}, {"dtype": "float64"}, {"engine": "eager"}:
        assert gpunn.train(X, y, **options | unable).precision == "full"
    rows = X.astype("float32")
    learner = nn.Learner(nn.Sequential(nn.Dense(70)), rows, precision="mixed", threads=1)
    weight = learner.parameters["0.weight"]
    expected = 0.5 * ((rounded(rows) @ rounded(weight) - rows) ** 2).sum(axis=1).mean()
    assert learner.step(rows, rows) == pytest.approx(expected, rel=1e-6)
    assert learner.precision == "mixed"
    monkeypatch.setattr(jit.Processor, "has_bfloat16", False)
    assert gpunn.train(X, y, **options).precision == "full"
