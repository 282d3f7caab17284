"""Large products, through a cuBLAS handle of our own.

CuPy's calls of cuBLAS cannot be captured in a graph, and cannot choose TF32 call by call.
"""

import ctypes
import functools
from typing import Any

import numpy as np

from gpunn.backend.device import Device, cupy
from gpunn.forking import new_lock
from gpunn.interface import Array

WORKSPACE_BYTES = 2**25  # as NVIDIA advises for an H100; with none, cuBLAS allocates in the graph
# These are values of cuBLAS's enumerations.
_DATA_TYPES = {"float32": 0, "float64": 1}
_COMPUTE_TYPES = {"float32": 68, "float64": 70}
_COMPUTE_TF32 = 77
_ANY_ALGORITHM = -1


class Blas:
    """A handle on the current device. Any thread may use it."""

    def __init__(self, library: Any) -> None:
        self._library = library
        self._handle = ctypes.c_void_p()
        self._lock = new_lock()
        self._call("cublasCreate_v2", ctypes.pointer(self._handle))

    def multiply(
        self,
        arrays: list[Array],
        transposed: tuple[bool, bool],
        workspace: Array,
        *,
        uses_tf32: bool,
    ) -> None:
        """Queue each member's product on the current stream. `arrays` ends with the result."""
        left, right, result = arrays
        left_transposed, right_transposed = transposed
        members, rows, columns = result.shape
        depth = left.shape[1 if left_transposed else 2]
        dtype = result.dtype.name
        number = np.ctypeslib.as_ctypes_type(dtype)

        def described(array: Array) -> tuple[Any, ...]:
            _, height, width = array.shape
            member_stride = ctypes.c_longlong(height * width)
            return ctypes.c_void_p(array.data.ptr), _DATA_TYPES[dtype], width, member_stride

        stream = ctypes.c_void_p(cupy().cuda.get_current_stream().ptr)
        room = ctypes.c_void_p(workspace.data.ptr), ctypes.c_size_t(workspace.nbytes)
        with self._lock:
            self._call("cublasSetStream_v2", self._handle, stream)  # this discards the workspace
            self._call("cublasSetWorkspace_v2", self._handle, *room)
            # cuBLAS reads our matrices as their transposes, so the operands change places.
            self._call(
                "cublasGemmStridedBatchedEx",
                self._handle,
                int(right_transposed),
                int(left_transposed),
                columns,
                rows,
                depth,
                ctypes.pointer(number(1)),  # alpha
                *described(right),
                *described(left),
                ctypes.pointer(number(0)),  # beta
                *described(result),
                members,
                _COMPUTE_TF32 if uses_tf32 else _COMPUTE_TYPES[dtype],
                _ANY_ALGORITHM,
            )

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise RuntimeError(f"{name} failed with status {status}")


def blas_for(device: Device) -> Blas | None:
    """Return a handle on this device, which must be current, or None if none can be made."""
    try:
        return _handle(device)
    except (ImportError, OSError, RuntimeError):
        return None


@functools.cache
def _handle(device: Device) -> Blas:
    """Make a handle and try a product, so that any failure comes before training starts."""
    blas = Blas(_library())
    workspace = cupy().empty(WORKSPACE_BYTES, np.uint8)
    arrays = [device.put(np.ones((1, 8, 8), np.float32)) for _ in range(3)]
    for uses_tf32 in {False, device.has_tf32}:
        blas.multiply(arrays, (False, False), workspace, uses_tf32=uses_tf32)
    cupy().cuda.get_current_stream().synchronize()
    return blas


def _library() -> Any:
    """Load the same copy of cuBLAS that CuPy does."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
