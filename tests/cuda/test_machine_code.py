"""What NVRTC makes of the kernels for real cards, which it does with no GPU."""

import contextlib
import re
from unittest import mock

import numpy as np
import pytest

import gpunn
from gpunn.bench.workloads import WORKLOADS
from gpunn.engines.cuda.program import generate
from gpunn.engines.trace.capture import trace_evaluation, trace_step
from tests.cuda.test_on_cuda import CASES, SMALL
from tests.helpers import blobs, targets_for

pytestmark = pytest.mark.cuda_host
ARCHITECTURES = ["sm_75", "sm_90"]


def source_for(X, y, **options):
    with (
        mock.patch("gpunn.training.plan.start_engine", side_effect=StopIteration) as start,
        contextlib.suppress(StopIteration),
    ):
        gpunn.train(X, y, **options | {"device": "cpu"})
    job = start.call_args.args[0]
    evaluation = job.evaluate and trace_evaluation(job, job.batch)
    return generate(trace_step(job, job.batch), evaluation, job.members).module.source


def compiled(source, architecture):
    """The PTX, and the log."""
    nvrtc = pytest.importorskip("cupy_backends.cuda.libs.nvrtc")
    program = nvrtc.createProgram(source, "step.cu", [], [])
    cupys_own = ["--std=c++17", "-ftz=true", "--device-as-default-execution-space"]
    try:
        nvrtc.compileProgram(program, [f"-arch={architecture}", "--ptxas-options=-v", *cupys_own])
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program))
    return nvrtc.getPTX(program), nvrtc.getProgramLog(program)


def assert_no_spills(source, architecture):
    _, log = compiled(source, architecture)
    spills = re.findall(r"(\d+) bytes spill stores", log)
    assert set(spills) == {"0"} and len(spills) >= source.count("__global__")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("name", WORKLOADS)
def test_the_speed_workloads_compile_with_no_spills(name, architecture):
    workload = WORKLOADS[name]
    X, y = blobs(workload.batch_size, workload.sizes[0], workload.sizes[-1])
    source = source_for(X, y, **workload.options)
    assert_no_spills(source, architecture)
    assert not re.search(r"\d\.\d+(e-?\d+)?[^f\de]", source)  # which would be a double


@pytest.mark.parametrize(("case", "dtype"), list(zip(CASES, ["float32", "float64"] * 5)))
def test_every_option_compiles(case, dtype):
    kind, outputs, options = case
    y, task = targets_for(kind, 77, outputs, np.random.default_rng(0))
    source = source_for(blobs(77)[0], y, dtype=dtype, **SMALL | task | options)
    assert compiled(source, "sm_75")[0].count(b".entry") == source.count("__global__")


def test_a_large_product_does_eight_multiply_adds_for_each_shared_load():
    options = {"hidden": 256, "batch_size": 256, "members": 32, "recipe": "plain"}
    source = source_for(*blobs(256, 256, 256), task="classification", **options)
    for architecture in ARCHITECTURES:
        assert_no_spills(source, architecture)
    ptx, _ = compiled(source, "compute_90")
    stretches = re.split(r"\bbra\b|\$L\w+:", ptx.decode())  # of straight-line code
    loops = [text for text in stretches if "fma.rn" in text and "ld.shared" in text]
    assert len(loops) == 5  # two products forward, and three back
    for loop in loops:
        assert loop.count("fma.rn") >= 8 * loop.count("ld.shared")
    assert "ld.global.v4" in ptx.decode()
