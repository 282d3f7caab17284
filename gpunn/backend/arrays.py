"""Taking arrays from the library that a user passed them in, and giving results back in it."""

import sys
from importlib.util import find_spec
from typing import Any

import array_api_compat
import numpy as np
from array_api_compat import array_namespace, to_device

from gpunn.backend.device import CPU, cupy, device_of, is_instance, to_host
from gpunn.errors import InputError
from gpunn.interface import Array

# These are DLPack's numbers for kinds of device.
_DLPACK_CPU = 1
_DLPACK_CUDA = 2


def is_sparse(array: Any) -> bool:
    return is_instance(array, "scipy.sparse", "sparray", "spmatrix")


def as_dense(array: Any) -> Any:
    return array.toarray() if is_sparse(array) else array


def _is_foreign(array: Any) -> bool:
    """Whether this is an array of some library other than NumPy and CuPy."""
    if isinstance(array, np.ndarray | np.generic) or device_of(array) != CPU:
        return False
    return hasattr(array, "__array_namespace__") or is_instance(array, "torch", "Tensor")


def is_on_gpu(array: Any) -> bool:
    """Whether an array is CuPy's, or `adopt` would make it so."""
    if device_of(array) != CPU:
        return True
    return _is_foreign(array) and _viewing_library(array) not in (None, np)


def on_host(data: Any) -> Any:
    """Convert any library's array to NumPy's. Anything else is returned as it is."""
    return to_host(adopt(data)) if _is_foreign(data) or device_of(data) != CPU else data


def adopt(array: Any) -> Any:
    """Convert another library's array to NumPy's or CuPy's. Anything else is returned as it is.

    The result is a view, unless the array lies where neither can reach, as on MPS or ROCm.
    """
    if not _is_foreign(array):
        return array
    library = _viewing_library(array)
    if is_instance(array, "torch", "Tensor"):
        if array.is_meta or array.layout != sys.modules["torch"].strided:
            raise InputError(
                "This tensor is sparse, or holds no values. Pass a dense one, or a SciPy matrix."
            )
        array = array.detach().resolve_neg()  # DLPack would drop a sign that is only a flag
        if library is None:
            array = array.cpu()
    if str(getattr(array, "dtype", "")).endswith("bfloat16"):
        xp = array_namespace(array)
        array = xp.astype(array, xp.float32)
    return library.from_dlpack(array) if library else np.asarray(array)


def like(result: Array, given: Any) -> Any:
    """Return `result` in the library and on the device of `given`, if both are numeric arrays."""
    if result.dtype.kind not in "biuf":
        return to_host(result)
    if _is_foreign(given):
        return _like_foreign(result, given)
    device = device_of(given)
    return to_host(result) if device is CPU else device.put(result)


def _like_foreign(result: Array, given: Any) -> Any:
    xp = array_namespace(given)
    is_viewable = _viewing_library(given) is not None
    if is_viewable:
        result = device_of(adopt(given[:1, ...])).put(result)
        converted = xp.from_dlpack(result)
    else:
        result = CPU.put(result)
        is_too_wide = result.dtype == np.float64 and given.dtype != xp.float64  # MPS has no float64
        converted = xp.asarray(result.astype(np.float32) if is_too_wide else result)
    if _changes_whole_numbers(result, adopt(converted)):
        return to_host(result)
    return converted if is_viewable else to_device(converted, array_api_compat.device(given))


def _changes_whole_numbers(before: Array, after: Array) -> bool:
    """JAX narrows to 32 bits by default, which could turn two large labels into one."""
    if after.dtype == before.dtype or (before % 1).any():
        return False
    return bool((after != before).any())


def _viewing_library(array: Any) -> Any:
    """Return NumPy or CuPy if one of them can view this array where it lies, and else None."""
    try:
        place = array.__dlpack_device__()[0]
    except (AttributeError, ValueError, BufferError):  # DLPack has no name for where it is
        return None
    if place == _DLPACK_CUDA and find_spec("cupy"):
        return cupy()
    return np if place == _DLPACK_CPU else None
