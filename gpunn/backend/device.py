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
from gpunn.errors import OutOfMemoryError
from gpunn.interface import Array, Namespace

Host: TypeAlias = NDArray[Any]


def cupy() -> Any:
    return importlib.import_module("cupy")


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

    def limited_to(self, threads: int | None) -> contextlib.AbstractContextManager[None]:
        """Hold its array library to so many threads."""
        return blas_threads(threads if self.gpu is None else None)

    def put(self, array: Array) -> Array:
        """`array` in C order on this device, copied only if need be."""
        if self.gpu is None:
            return np.ascontiguousarray(to_host(array))
        with self.current():
            if device_of(array) != CPU:
                return cupy().ascontiguousarray(cupy().asarray(array))
            # cupy.asarray would go through a pinned copy, which its pool then keeps.
            array = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
            copy = cupy().empty(array.shape, array.dtype)
            copy.set(array)
            return copy

    def beside(self, table: Any) -> Any:
        """`table`, moved if it lies on one GPU and this is another."""
        return table if self == CPU or device_of(table) in (CPU, self) else self.put(table)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Work on this device, and report running out of its memory as gpunn's own error."""
        try:
            with contextlib.nullcontext() if self.gpu is None else cupy().cuda.Device(self.gpu):
                yield
        except MemoryError as error:
            traceback.clear_frames(error.__traceback__)  # or a kept error would keep the arrays
            if isinstance(error, OutOfMemoryError):
                raise
            raise OutOfMemoryError(
                f"Ran out of memory on {self} ({error}). Use a smaller batch_size, narrower "
                "hidden layers or fewer members."
            ) from error

    def free_bytes(self) -> int:
        if self.gpu is None:
            return free_memory()
        with self.current():
            unclaimed, _ = cupy().cuda.runtime.memGetInfo()
            pool = cupy().get_default_memory_pool()
            free, limit = unclaimed + pool.free_bytes(), pool.get_limit()
            return int(min(free, limit - pool.used_bytes()) if limit else free)

    def synchronise(self) -> None:
        if self.gpu is not None:
            cupy().cuda.Device(self.gpu).synchronize()

    def product_name(self) -> str:
        return str(cupy().cuda.runtime.getDeviceProperties(self.gpu)["name"].decode())


CPU = Device()


def is_instance(value: Any, module: str, *classes: str) -> bool:
    """Never imports `module`: unless someone else has, `value` cannot be from it."""
    loaded = None if type(value) is np.ndarray else sys.modules.get(module)  # the usual case, fast
    return loaded is not None and isinstance(value, tuple(getattr(loaded, c) for c in classes))


def device_of(array: Any) -> Device:
    return Device(array.device.id) if is_instance(array, "cupy", "ndarray") else CPU


def to_host(array: Array) -> Host:
    if is_instance(array, "torch", "Tensor"):
        return np.asarray(array.numpy(force=True))
    return np.asarray(array if device_of(array) is CPU else array.get())
