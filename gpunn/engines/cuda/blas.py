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
_DATA_TYPES = {"float32": 0, "float64": 1}
_COMPUTE_TYPES, _COMPUTE_TF32 = {"float32": 68, "float64": 70}, 77
_ANY_ALGORITHM = -1
_pointer, _long = ctypes.c_void_p, ctypes.c_longlong


class Blas:
    """A handle on the current device. Any thread may use it."""

    def __init__(self, library: Any) -> None:
        self._library, self._handle, self._lock = library, _pointer(), new_lock()
        self._call("cublasCreate_v2", ctypes.pointer(self._handle))

    def multiply(
        self,
        arrays: list[Array],
        transposed: tuple[bool, bool],
        workspace: Array,
        *,
        uses_tf32: bool,
    ) -> None:
        """Each member's product, on the current stream. `arrays` ends with the result."""
        (left, right, result), (turns_left, turns_right) = arrays, transposed
        (members, rows, columns), dtype = result.shape, result.dtype.name
        depth = left.shape[1 if turns_left else 2]
        number = np.ctypeslib.as_ctypes_type(dtype)

        def described(array: Array) -> tuple[Any, ...]:
            _, height, width = array.shape
            return _pointer(array.data.ptr), _DATA_TYPES[dtype], width, _long(height * width)

        stream = _pointer(cupy().cuda.get_current_stream().ptr)
        room = _pointer(workspace.data.ptr), ctypes.c_size_t(workspace.nbytes)
        with self._lock:
            self._call("cublasSetStream_v2", self._handle, stream)  # this discards the workspace
            self._call("cublasSetWorkspace_v2", self._handle, *room)
            # cuBLAS reads our matrices as their transposes, so the operands change places.
            self._call(
                "cublasGemmStridedBatchedEx",
                *(self._handle, int(turns_right), int(turns_left), columns, rows, depth),
                *(ctypes.pointer(number(1)), *described(right), *described(left)),
                *(ctypes.pointer(number(0)), *described(result), members),
                *(_COMPUTE_TF32 if uses_tf32 else _COMPUTE_TYPES[dtype], _ANY_ALGORITHM),
            )

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise RuntimeError(f"{name} failed with status {status}")


def own_blas(device: Device) -> Blas | None:
    """Call it with that device current. Without a handle, products go through CuPy."""
    try:
        return _handle(device)
    except (ImportError, OSError, RuntimeError):
        return None


@functools.cache
def _handle(device: Device) -> Blas:
    """It is tried at once, so that a failure comes before any training."""
    blas, workspace = Blas(_library()), cupy().empty(WORKSPACE_BYTES, np.uint8)
    arrays = [device.put(np.ones((1, 8, 8), np.float32)) for _ in range(3)]
    for uses_tf32 in {False, device.has_tf32}:
        blas.multiply(arrays, (False, False), workspace, uses_tf32=uses_tf32)
    cupy().cuda.get_current_stream().synchronize()
    return blas


def _library() -> Any:
    """The same copy that CuPy loads."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
