"""Checks against the real NVRTC and the real CuPy, neither of which needs a GPU to load."""

import contextlib
import functools
import inspect
import re
from unittest import mock

import numpy as np
import pytest

import gpunn
from gpunn.bench.workloads import WORKLOADS
from gpunn.engines.cuda.program import generate
from gpunn.engines.trace.capture import trace_evaluation, trace_step
from tests.cuda import standin
from tests.cuda.standin.runtime import CALLS
from tests.cuda.test_on_cuda import CASES, SMALL
from tests.helpers import blobs, targets_for

pytestmark = pytest.mark.cuda_host


def sources_for(X, y, **options):
    with (
        mock.patch("gpunn.training.plan.start_engine", side_effect=StopIteration) as start,
        contextlib.suppress(StopIteration),
    ):
        gpunn.train(X, y, **options | {"device": "cpu"})
    job = start.call_args.args[0]
    traces = [trace_step, trace_evaluation] if job.evaluate else [trace_step]
    programs = [generate(trace(job, job.batch), job.members) for trace in traces]
    return [program.source(program.size) for program in programs]


def nvrtc_log(source, architecture):
    nvrtc = pytest.importorskip("cupy_backends.cuda.libs.nvrtc")
    program = nvrtc.createProgram(source, "step.cu", [], [])
    cupys_own = ["--std=c++17", "-ftz=true", "--device-as-default-execution-space"]
    try:
        nvrtc.compileProgram(program, [f"-arch={architecture}", "--ptxas-options=-v", *cupys_own])
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program))
    assert len(nvrtc.getCUBIN(program)) > 1000
    return nvrtc.getProgramLog(program)


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_the_speed_workloads_compile_with_no_spills(name, architecture):
    workload = WORKLOADS[name]
    X, y = blobs(workload.batch_size, workload.sizes[0], workload.sizes[-1])
    (source,) = sources_for(X, y, **workload.options)
    spills = re.findall(r"(\d+) bytes spill stores", nvrtc_log(source, architecture))
    assert spills == ["0"] * source.count("__global__")
    assert "double" not in source and not re.search(r"\d\.\d+(e-?\d+)?[^f\de]", source)


@pytest.mark.parametrize(("case", "dtype"), list(zip(CASES, ["float32", "float64"] * 5)))
def test_every_option_compiles(case, dtype):
    kind, outputs, options = case
    y, task = targets_for(kind, 77, outputs, np.random.default_rng(0))
    for source in sources_for(blobs(77)[0], y, dtype=dtype, **SMALL | task | options):
        assert "error" not in nvrtc_log(source, "sm_75")


def real_signature(function):
    """Compiled functions have no signature, but their docstrings start with one."""
    with contextlib.suppress(ValueError, TypeError):
        if not inspect.ismethoddescriptor(function) or inspect.isfunction(function):
            return inspect.signature(function)
    header = re.match(r"\s*[\w.]+\((.*?)\)( ->.*)?$", function.__doc__.splitlines()[0])
    if header is None:
        return None
    untyped = re.sub(
        r"(\w+) (\w+)",
        r"\2",
        re.sub(r"(: [^,=]+|=[^,]+)", lambda m: "=0" * (m[0][0] == "="), header[1]),
    )
    return inspect.signature(eval(f"lambda {untyped}: 0"))


def test_the_stand_in_offers_nothing_that_cupy_lacks():
    cupy = pytest.importorskip("cupy")
    X, y = blobs(60)
    X[0, 0] = np.nan
    with standin.installed() as fake:
        gpunn.compare_devices(fake.asarray(X), y, hidden=3, epochs=1, dropout=0.1, repeats=1)
        model = gpunn.train(X, np.eye(3)[y], device="cuda", hidden=3, epochs=1, members=2)
        model.predict_members(fake.asarray(X))

    def real(name):
        aliases = {"__init__": None}
        parts = [part for part in name.split(".")[1:] if part not in aliases]
        return functools.reduce(getattr, parts, cupy)

    for module_name, module in standin.MODULES.items():
        for name, value in vars(module).items():
            if not name.startswith("_"):
                theirs = real(f"{module_name}.{name}")
                if isinstance(value, type) and value.__module__.startswith("tests."):
                    assert {n for n in vars(value) if n[0] != "_"} <= set(dir(theirs)), name

    bound = set()
    for name, positional, keywords in CALLS:
        function = real(name)
        if isinstance(function, cupy.ufunc):
            assert (positional, keywords) == (function.nin, ()), name
        elif signature := real_signature(function):
            count = positional - name.endswith("__init__")
            signature.bind(*[0] * count, **dict.fromkeys(keywords))
            bound.add(name.removeprefix("cupy."))
    essential = {"RawModule.__init__", "RawModule.get_function", "cuda.Graph.launch", "ndarray.set"}
    assert essential | {"cuda.Stream.__init__", "cuda.Stream.begin_capture", "zeros"} <= bound


def test_the_stand_in_refuses_what_cupy_refuses(machine):
    cupy = gpunn.backend.device.cupy()
    a, stream = cupy.ones((2, 2)), cupy.cuda.Stream(non_blocking=True)
    for mixed in lambda: a + np.ones(2), lambda: np.ones(2) * a, lambda: np.asarray(a):
        with pytest.raises(TypeError):
            mixed()
    with stream:
        with pytest.raises(RuntimeError, match="races"):
            a + 1
        stream.begin_capture()
        for uncapturable in a.get, stream.synchronize, lambda: a @ a, lambda: cupy.asarray([1]):
            with pytest.raises(RuntimeError, match="during stream capture"):
                uncapturable()
