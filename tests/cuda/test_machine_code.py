"""What NVRTC makes of the kernels for real cards, which it does with no GPU."""

import contextlib
import re
from collections import Counter
from unittest import mock

import numpy as np
import pytest

import gpunn
from gpunn.bench.workloads import WORKLOADS
from gpunn.engines.cuda.padding import Padding
from gpunn.engines.cuda.program import program_for
from tests.cuda.emulator import native
from tests.cuda.test_on_cuda import CASES, SMALL
from tests.helpers import blobs, targets_for

pytestmark = pytest.mark.cuda_host
ARCHITECTURES = ["sm_75", "sm_90"]


def sources_for(X, y, **options):
    with (
        mock.patch("gpunn.training.plan.start_engine", side_effect=StopIteration) as start,
        contextlib.suppress(StopIteration),
    ):
        gpunn.train(X, y, **options | {"device": "cpu"})
    return program_for(Padding(start.call_args.args[0]).job).module.sources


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


def first_rows(workload):
    return blobs(workload.batch_size, workload.sizes[0], workload.sizes[-1])


def sources_of(name):
    if name == "default":
        return sources_for(*blobs(3000, 30), recipe="tabular")
    return sources_for(*first_rows(WORKLOADS[name]), **WORKLOADS[name].options)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("name", [*WORKLOADS, "default"])
def test_the_speed_workloads_compile_with_no_spills(name, architecture):
    """Static shared memory that would not fit a T4 fails to compile."""
    for source in sources_of(name).values():
        _, log = compiled(source, architecture)
        assert set(re.findall(r"(\d+) bytes spill stores", log)) == {"0"}
        assert not re.search(r"\d\.\d+(e-?\d+)?[^f\de]", source)  # which would be a double


@pytest.mark.parametrize(("case", "dtype"), list(zip(CASES, ["float32", "float64"] * 5)))
def test_every_option_compiles(case, dtype):
    kind, outputs, options = case
    y, task = targets_for(kind, 77, outputs, np.random.default_rng(0))
    for source in sources_for(blobs(77)[0], y, dtype=dtype, **SMALL | task | options).values():
        assert compiled(source, "sm_75")[0].count(b".entry") == 1


@pytest.mark.parametrize("name", ["tabular", "digits", "default"])
def test_products_do_several_multiply_adds_for_each_load(name):
    counts = Counter()
    for source in sources_of(name).values():
        ptx, _ = compiled(source, "compute_90")
        for stretch in re.split(r"\bbra\b|\$L\w+:", ptx.decode()):  # of straight-line code
            if stretch.count("fma.rn") >= 32 and "ex2" not in stretch:
                counts.update(re.findall(r"fma\.rn|ld\.shared|ld\.global", stretch))
    assert not counts["ld.shared"] and counts["fma.rn"] >= 4 * counts["ld.global"] > 0


@pytest.mark.usefixtures("machine")
@pytest.mark.parametrize("name", ["classic", "tabular", "digits"])
def test_no_bank_conflict_is_over_two_way(name):
    workload = WORKLOADS[name]
    one_step = {"device": "cuda", "engine": "compiled", "epochs": 1}
    with mock.patch("gpunn.engines.cuda.engine.check_engine"):
        native.interpreter().take_worst_conflict(1)
        gpunn.train(*first_rows(workload), **workload.options | one_step)
    assert native.interpreter().take_worst_conflict(0) <= 2
