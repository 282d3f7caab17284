import importlib.util
import os
import shutil
import sys

import pytest

import gpunn
from tests.cuda import emulator
from tests.libraries import lib  # noqa: F401 (a fixture)

WITH_GPU_TESTS = {"test_on_cuda.py", "test_gradients.py", "test_steps.py", "test_learner.py"}

if importlib.util.find_spec("hypothesis"):  # a GPU machine may have little but pytest
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
    )
    settings.load_profile("seeded")


def pytest_configure(config):
    # For the workers of `pytest -n`, whose BLAS threads would spin against each other's.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # So would PyTorch's.
    os.environ["GPUNN_CACHE"] = "0"  # tests change the generator's constants, which no key holds
    # A process has the real CUDA or the emulated one, and must choose before CuPy is imported.
    wants_emulator = "cuda_host" in config.option.markexpr or not _has_a_gpu()
    config.is_emulated = wants_emulator and config.option.markexpr != "gpu" and _can_emulate()
    if config.is_emulated:
        emulator.install()


def _has_a_gpu():
    try:
        return importlib.import_module("cupy_backends.cuda.api.runtime").getDeviceCount() > 0
    except (ImportError, RuntimeError):
        return False


def _can_emulate():
    return sys.platform == "linux" and shutil.which("g++") and importlib.util.find_spec("cupy")


def pytest_ignore_collect(collection_path, config):
    """`pytest -m gpu` needs none of the dev extra, so it leaves other modules unimported."""
    if config.option.markexpr == "gpu" and collection_path.is_file():
        return collection_path.name not in WITH_GPU_TESTS or None
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and gpunn.available_devices() == ["cpu"]:
        pytest.skip(
            f"no usable GPU: {next(filter(None, gpunn.backend.selection.diagnose().values()))}"
        )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.get_closest_marker("cuda_host") and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"CI must not skip this: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def no_fallback_from_the_environment(monkeypatch):
    monkeypatch.delenv("GPUNN_CPU_FALLBACK", raising=False)


@pytest.fixture
def machine(request):
    """An emulated machine with two GPUs."""
    if not request.config.is_emulated:
        pytest.skip("needs Linux, g++ and CuPy; on a machine with a GPU, run pytest -m cuda_host")
    with emulator.switched_on() as machine:
        yield machine
