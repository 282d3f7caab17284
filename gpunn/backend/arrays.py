"""Taking arrays from the library that a user passed them in, and giving results back in it."""

import sys
from importlib.util import find_spec
from typing import Any

import numpy as np
from array_api_compat import array_namespace, device, to_device

from gpunn.backend.device import CPU, cupy, device_of, is_instance, to_host
from gpunn.errors import InputError
from gpunn.interface import Array

_DLPACK_CPU, _DLPACK_CUDA = 1, 2


def is_sparse(array: Any) -> bool:
    return is_instance(array, "scipy.sparse", "sparray", "spmatrix")


def as_dense(array: Any) -> Any:
    return array.toarray() if is_sparse(array) else array


def _is_foreign(array: Any) -> bool:
    """An array of some library other than NumPy and CuPy."""
    if isinstance(array, np.ndarray | np.generic) or device_of(array) != CPU:
        return False
    return hasattr(array, "__array_namespace__") or is_instance(array, "torch", "Tensor")


def is_on_gpu(array: Any) -> bool:
    """Whether it is CuPy's, or `adopt` makes it so."""
    return device_of(array) != CPU or (_is_foreign(array) and _reader(array) not in (None, np))


def on_host(data: Any) -> Any:
    """Any library's array as NumPy's; the rest are left be."""
    return to_host(adopt(data)) if _is_foreign(data) or device_of(data) != CPU else data


def adopt(array: Any) -> Any:
    """Another library's array as NumPy's or CuPy's; the rest are left be.

    It is a view, unless it lies where neither can reach, as on MPS or ROCm. Then it is copied.
    """
    if not _is_foreign(array):
        return array
    reader = _reader(array)
    if is_instance(array, "torch", "Tensor"):
        if array.is_meta or array.layout != sys.modules["torch"].strided:
            raise InputError(
                "This tensor is sparse, or holds no values. Pass a dense one, or a SciPy matrix."
            )
        array = array.detach().resolve_neg()  # DLPack would drop a sign that is only a flag
        array = array if reader else array.cpu()
    if str(getattr(array, "dtype", "")).endswith("bfloat16"):
        xp = array_namespace(array)
        array = xp.astype(array, xp.float32)
    return reader.from_dlpack(array) if reader else np.asarray(array)


def like(result: Array, given: Any) -> Any:
    """`result` in the library and on the device of `given`, if both are numeric arrays."""
    if result.dtype.kind not in "biuf" or (device_of(given) is CPU and not _is_foreign(given)):
        return to_host(result)
    if not _is_foreign(given):
        return device_of(given).put(result)
    xp = array_namespace(given)
    if _reader(given):
        result = device_of(adopt(given[:1, ...])).put(result)
        converted = xp.from_dlpack(result)
    else:
        result = CPU.put(result)
        is_too_wide = result.dtype == np.float64 and given.dtype != xp.float64  # MPS has none
        converted = xp.asarray(result.astype(np.float32) if is_too_wide else result)
    # JAX narrows to 32 bits by default, which would make one label of two.
    is_narrowed = adopt(converted).dtype != result.dtype and not (result % 1).any()
    if is_narrowed and (adopt(converted) != result).any():
        return to_host(result)
    return converted if _reader(given) else to_device(converted, device(given))


def _reader(array: Any) -> Any:
    """NumPy or CuPy, if either can view this array where it lies."""
    try:
        place = array.__dlpack_device__()[0]
    except (AttributeError, ValueError, BufferError):  # DLPack has no name for where it is
        return None
    if place == _DLPACK_CUDA and find_spec("cupy"):
        return cupy()
    return np if place == _DLPACK_CPU else None
