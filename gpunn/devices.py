"""Which device a job runs on. CuPy is imported, and a GPU touched, only when one is wanted."""

import contextlib
import functools
import importlib
import os
import re
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

import array_api_compat.numpy

from gpunn.errors import DeviceUnavailableError, GpunnWarning, InputError, OutOfMemoryError
from gpunn.interface import Namespace

CPU = "cpu"
_INSTALL = "install gpunn with its cuda13 extra, or with cuda12 for a CUDA 12 driver"
_YES, _NO = ("1", "true", "yes", "on"), ("0", "false", "no", "off")
_NOT_INITIALISED, _OLD_DRIVER, _NO_DEVICE = 3, 35, 100  # CUDA's status codes


def cupy() -> Any:
    return importlib.import_module("cupy")


def namespace(device: str) -> Namespace:
    if device == CPU:
        return array_api_compat.numpy
    return importlib.import_module("array_api_compat.cupy")


def available_devices() -> list[str]:
    """The devices that can train now: "cpu", then "cuda:0" and so on."""
    return [device for device, problem in diagnose().items() if problem is None]


def diagnose() -> dict[str, str | None]:
    """Each device, with the reason it cannot be used, or None if it can."""
    try:
        gpus = {f"cuda:{index}": _probe(index, os.getpid()) for index in range(gpu_count())}
    except DeviceUnavailableError as error:
        gpus = {"cuda": str(error)}
    return {CPU: None, **gpus}


def select(device: str, *, fallback: bool = False, worth_a_gpu: bool = True) -> str:
    """Turn a request into "cpu" or "cuda:N"."""
    fallback = environment_flag("GPUNN_CPU_FALLBACK", default=False) or fallback
    if device == "auto" and not worth_a_gpu:
        return CPU
    try:
        return require("cuda" if device == "auto" else device)
    except DeviceUnavailableError as error:
        if device == "auto":
            return CPU
        if fallback:
            _warn_once(f"Running on the CPU, since {device} cannot be used: {error}")
            return CPU
        raise DeviceUnavailableError(
            f"Cannot use {device}: {error} To run on the CPU when there is no GPU, pass "
            "fallback=True or set GPUNN_CPU_FALLBACK=1."
        ) from None


def environment_flag(name: str, *, default: bool) -> bool:
    value = os.environ.get(name, "").strip().lower()
    if value not in ("", *_YES, *_NO):
        raise InputError(f"{name} is {value!r}, which means nothing. Set it to true or false.")
    return value in _YES if value else default


def require(device: str) -> str:
    """Like `select`, with no way back to the CPU."""
    if not (isinstance(device, str) and re.fullmatch(r"cpu|cuda(:[0-9]+)?", device)):
        raise InputError(f'Unknown device {device!r}. Use "cpu", "cuda", "cuda:N" or "auto".')
    if device == CPU:
        return CPU
    count = gpu_count()
    index = _index(device) if ":" in device else cupy().cuda.runtime.getDevice()
    if index >= count:
        raise DeviceUnavailableError(f"the GPUs here are numbered 0 to {count - 1}.")
    if problem := _probe(index, os.getpid()):
        raise DeviceUnavailableError(problem)
    return f"cuda:{index}"


@contextlib.contextmanager
def using(device: str) -> Iterator[None]:
    """Make `device` current, and report running out of its memory as gpunn's own error."""
    try:
        with contextlib.nullcontext() if device == CPU else cupy().cuda.Device(_index(device)):
            yield
    except OutOfMemoryError:
        raise
    except MemoryError as error:
        traceback.clear_frames(error.__traceback__)  # frees the job's arrays, if the error is kept
        raise OutOfMemoryError(
            f"Ran out of memory on {device} ({error}). Use a smaller batch_size, narrower "
            "hidden layers or fewer members."
        ) from error


def free_bytes(device: str) -> int:
    if device == CPU:
        import psutil

        return int(psutil.virtual_memory().available)
    with using(device):
        unclaimed, _ = cupy().cuda.runtime.memGetInfo()
        pool = cupy().get_default_memory_pool()
        free = unclaimed + pool.free_bytes()
        return int(min(free, pool.get_limit() - pool.used_bytes()) if pool.get_limit() else free)


def synchronise(device: str) -> None:
    if device != CPU:
        cupy().cuda.Device(_index(device)).synchronize()


def gpu_name(device: str) -> str:
    return str(cupy().cuda.runtime.getDeviceProperties(_index(device))["name"].decode())


def default_threads() -> int:
    """The cores this process may use: by affinity, container quota and OMP_NUM_THREADS."""
    import joblib

    limit = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    cores = int(joblib.cpu_count())
    return min(cores, int(limit)) if limit.isdecimal() and int(limit) else cores


def gpu_count() -> int:
    try:
        runtime = cupy().cuda.runtime
    except ImportError as error:
        state = "is not installed" if error.name == "cupy" else f"fails to import ({error})"
        raise DeviceUnavailableError(f"CuPy {state}; {_INSTALL}.") from None
    try:
        return int(runtime.getDeviceCount())
    except runtime.CUDARuntimeError as error:
        if error.status == _OLD_DRIVER and runtime.driverGetVersion() == 0:
            cause = "no NVIDIA driver was found; install one, or use a machine with a GPU"
        elif error.status == _OLD_DRIVER:
            cause = "the NVIDIA driver is older than this CuPy; update it, or use the cuda12 extra"
        elif error.status == _NO_DEVICE:
            cause = "the driver sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES"
        elif error.status == _NOT_INITIALISED:
            cause = 'CUDA failed to start, as it does in a forked child; use the "spawn" method'
        else:
            cause = f"CUDA failed to start ({error}); check nvidia-smi"
        raise DeviceUnavailableError(f"{cause}.") from None


def _index(device: str) -> int:
    return int(device.removeprefix("cuda:"))


_proven: set[tuple[int, int]] = set()


def _probe(index: int, process: int) -> str | None:
    """Run a kernel and a product, since counting GPUs proves neither NVRTC nor cuBLAS."""
    if (index, process) not in _proven:  # failures are tried again: a full card may empty
        try:
            with cupy().cuda.Device(index):
                ones = cupy().ones((2, 2), dtype="float32")
                (ones @ ones + ones).get()
        except MemoryError:
            return "its memory is full; free some, or choose another GPU."
        except Exception as error:  # each missing library raises a class of its own
            return f"a test kernel failed ({error}); {_INSTALL}."
        _proven.add((index, process))
    return None


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, GpunnWarning, stacklevel=5)
