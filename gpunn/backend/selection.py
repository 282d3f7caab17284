"""Which device a job runs on, and why one cannot be used."""

import functools
import os
import re
from typing import Any

import numpy as np

from gpunn.backend.device import CPU, Device, cupy, is_instance
from gpunn.backend.pytorch import require_torch
from gpunn.errors import DeviceUnavailableError, InputError, warn

_INSTALL = "install gpunn with its cuda13 extra, or with cuda12 for a CUDA 12 driver"
_YES = ("1", "true", "yes", "on")
_NO = ("0", "false", "no", "off")

# These are CUDA's numbers for its errors.
_NO_MEMORY = 2
_NOT_INITIALISED = 3
_OLD_DRIVER = 35
_TAKEN = 46
_NO_DEVICE = 100

_FLOAT64_SLOWDOWN = 87  # the attribute cudaDevAttrSingleToDoublePrecisionPerfRatio


def available_devices() -> list[str]:
    """The devices that can train now: "cpu", then "cuda:0" and so on."""
    return [device for device, problem in diagnose().items() if problem is None]


def diagnose() -> dict[str, str | None]:
    """Map each device's name to the reason that it cannot be used, or to None if it can."""
    try:
        gpus = {f"cuda:{index}": _probe(index, os.getpid()) for index in range(gpu_count())}
    except DeviceUnavailableError as error:
        gpus = {"cuda": str(error)}
    return {"cpu": None, **gpus}


def select(
    device: Any, *, fallback: bool = False, worth_a_gpu: bool = True, place: int | None = None
) -> Device:
    """Return the device for a request: "cpu", "cuda", "cuda:N", one of PyTorch's, or "auto".

    Processes that share a machine take its GPUs in turn, by their `place` among each other.
    """
    device = device_name(device)
    fallback = environment_flag("GPUNN_CPU_FALLBACK", default=False) or fallback
    if device == "auto" and not worth_a_gpu:
        return CPU
    try:
        if place is not None and device in ("auto", "cuda"):
            return require(f"cuda:{place % gpu_count()}")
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


def beside_rows(device: Any, home: Device) -> Any:
    """If the rows are on a GPU, their `home`, turn a request for "auto" or "cuda" into that GPU."""
    return str(home) if device in ("auto", "cuda") and home != CPU else device


def environment_flag(name: str, *, default: bool) -> bool:
    value = os.environ.get(name, "").strip().lower()
    if value not in ("", *_YES, *_NO):
        raise InputError(f"{name} is {value!r}, which means nothing. Set it to true or false.")
    return value in _YES if value else default


def device_name(device: Any) -> Any:
    """Give a PyTorch device, or "mps", its name that starts with "torch:"."""
    is_pytorch = is_instance(device, "torch", "device") or str(device).startswith("mps")
    return f"torch:{device}" if is_pytorch else device


def require(device: Any) -> Device:
    """Return the named device, or raise an error. Unlike `select`, this never falls back."""
    device = device_name(device)
    if isinstance(device, str) and device.startswith("torch:"):
        return require_torch(device.removeprefix("torch:"))
    if not (isinstance(device, str) and re.fullmatch(r"cpu|cuda(:[0-9]+)?", device)):
        raise InputError(
            f'Unknown device {device!r}. Use "cpu", "cuda", "cuda:N" or "auto"; or one of '
            'PyTorch\'s, such as "torch:cpu" or "mps".'
        )
    if device == "cpu":
        return CPU
    count = gpu_count()
    index = int(device.removeprefix("cuda:")) if ":" in device else cupy().cuda.runtime.getDevice()
    if index >= count:
        raise DeviceUnavailableError(f"the GPUs here are numbered 0 to {count - 1}.")
    if problem := _probe(index, os.getpid()):
        raise DeviceUnavailableError(problem)
    return Device(index)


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


def float64_slowdown() -> int:
    """Return how many times slower the GPU is in float64, or 1 with no GPU. This opens no GPU."""
    try:
        gpu_count()
    except DeviceUnavailableError:
        return 1
    runtime = cupy().cuda.runtime
    return int(runtime.deviceGetAttribute(_FLOAT64_SLOWDOWN, runtime.getDevice()))


_proven: set[tuple[int, int]] = set()  # each GPU that has worked, with the process that tried it


def _probe(index: int, process: int) -> str | None:
    """Return why a GPU cannot be used, or None. This tries both NVRTC and cuBLAS on it."""
    if (index, process) not in _proven:  # failures are tried again: a full card may empty
        try:
            with Device(index).current():
                ones = Device(index).put(np.ones((2, 2), np.float32))
                (ones @ ones + ones).get()
        except DeviceUnavailableError as error:
            return str(error)
        except Exception as error:  # each missing library raises a class of its own
            status = getattr(error, "status", None)
            if isinstance(error, MemoryError) or status == _NO_MEMORY:
                return "its memory is full; free some, or choose another GPU."
            if status == _TAKEN:
                return "another process has it to itself; wait for that, or choose another GPU."
            return f"a test kernel failed ({error}); {_INSTALL}."
        _proven.add((index, process))
    return None


@functools.cache
def _warn_once(message: str) -> None:
    warn(message)
