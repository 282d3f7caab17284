"""The CPU and a GPU. CuPy is imported, and a GPU touched, only when one is wanted."""

import contextlib
import importlib
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import array_api_compat.numpy
import numpy as np
from numpy.typing import NDArray

from gpunn.backend.blas import blas_threads
from gpunn.backend.host import free_memory
from gpunn.errors import DeviceUnavailableError, OutOfMemoryError
from gpunn.interface import Array, Namespace

Host: TypeAlias = NDArray[Any]
# CUDA's statuses for a kernel that crashed, as at an illegal address. Every later call fails too.
_FATAL_STATUSES = {700, 702, 710, 714, 715, 716, 717, 718, 719}
_FIRST_WITH_TF32 = 80  # the compute capability of Ampere


def cupy() -> Any:
    import cupy

    return cupy


@dataclass(frozen=True)
class Device:
    gpu: int | None = None  # CUDA's number for it, or None for the CPU

    def __str__(self) -> str:
        return "cpu" if self.gpu is None else f"cuda:{self.gpu}"

    @property
    def xp(self) -> Namespace:
        if self.gpu is None:
            return array_api_compat.numpy
        return importlib.import_module("array_api_compat.cupy")

    @property
    def can_compile(self) -> bool:
        return True

    @property
    def has_float64(self) -> bool:
        return True

    @property
    def has_tf32(self) -> bool:
        if self.gpu is None:
            return False
        return int(cupy().cuda.Device(self.gpu).compute_capability) >= _FIRST_WITH_TF32

    def limited_to(self, threads: int | None) -> contextlib.AbstractContextManager[None]:
        """Limit the threads of this device's array library."""
        return blas_threads(threads if self.gpu is None else None)

    def put(self, array: Array) -> Array:
        """Return `array` in C order on this device, copied only if need be."""
        if self.gpu is None:
            return np.ascontiguousarray(to_host(array))
        with self.current():
            home = device_of(array)
            if home == self:
                return cupy().ascontiguousarray(array)
            if home != CPU:
                return self._copied_from_another_gpu(array)
            # cupy.asarray would go through a pinned copy, which its pool then keeps.
            array = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
            copy = cupy().empty(array.shape, array.dtype)
            copy.set(array)
            return copy

    def _copied_from_another_gpu(self, array: Array) -> Array:
        """Each GPU's stream must wait for the other's, which CuPy's own copy does not arrange."""
        home = device_of(array)
        stream = cupy().cuda.get_current_stream()
        with home.current():
            source = cupy().ascontiguousarray(array)
            home_stream = cupy().cuda.get_current_stream()
            written = home_stream.record()
        stream.wait_event(written)
        copy = cupy().empty_like(source)
        copy.data.copy_from_device_async(source.data, source.nbytes, stream)
        copied = stream.record()
        with home.current():
            home_stream.wait_event(copied)
        return copy

    def beside(self, table: Any) -> Any:
        """Move a table to this GPU if it lies on another one. Otherwise leave it where it is."""
        return table if self == CPU or device_of(table) in (CPU, self) else self.put(table)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Work on this device, and report its failures as gpunn's own errors."""
        try:
            former = None if self.gpu is None else _switch_to(self.gpu)
            try:
                yield
            finally:
                if former is not None:
                    cupy().cuda.runtime.setDevice(former)
        except MemoryError as error:
            traceback.clear_frames(error.__traceback__)  # or a kept error would keep the arrays
            if isinstance(error, OutOfMemoryError):
                raise
            raise OutOfMemoryError(
                f"Ran out of memory on {self} ({error}). Use a smaller batch_size, narrower "
                "hidden layers or fewer members."
            ) from error
        except RuntimeError as error:
            if self.gpu is None or not is_fatal(error):
                raise
            raise DeviceUnavailableError(
                f"A kernel crashed on {self} ({error}), and CUDA cannot be used again in this "
                "process. Restart Python. If no kernel of your own had run, please report this, "
                'and pass engine="eager" until it is fixed.'
            ) from error

    def free_bytes(self) -> int:
        if self.gpu is None:
            return free_memory()
        with self.current():
            unclaimed, _ = cupy().cuda.runtime.memGetInfo()
            pool = cupy().get_default_memory_pool()
            free = unclaimed + pool.free_bytes()
            limit = pool.get_limit()  # 0 means that there is none
            return int(min(free, limit - pool.used_bytes()) if limit else free)

    def synchronise(self) -> None:
        if self.gpu is not None:
            with self.current():
                cupy().cuda.runtime.deviceSynchronize()

    def product_name(self) -> str:
        return str(cupy().cuda.runtime.getDeviceProperties(self.gpu)["name"].decode())


CPU = Device()


def _switch_to(gpu: int) -> int | None:
    """Make a GPU current, and return the one to go back to, if any.

    Going back to one that this thread has not used would open it, which takes its memory or fails.
    """
    cuda = cupy().cuda
    current = cuda.runtime.getDevice()
    former = current if cuda.driver.ctxGetCurrent() else None
    if former == gpu:
        return None
    cuda.runtime.setDevice(gpu)
    return former


def is_fatal(error: BaseException) -> bool:
    return getattr(error, "status", None) in _FATAL_STATUSES


def is_instance(value: Any, module: str, *classes: str) -> bool:
    """Test for classes of `module` without importing it. If it is not loaded, none can exist."""
    if type(value) is np.ndarray:  # the usual case, which must be fast
        return False
    loaded = sys.modules.get(module)
    if loaded is None:
        return False
    return isinstance(value, tuple(getattr(loaded, name) for name in classes))


def device_of(array: Any) -> Device:
    return Device(array.device.id) if is_instance(array, "cupy", "ndarray") else CPU


def to_host(array: Array) -> Host:
    if is_instance(array, "torch", "Tensor"):
        return np.asarray(array.numpy(force=True))
    return np.asarray(array if device_of(array) is CPU else array.get())
