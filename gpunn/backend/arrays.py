"""Taking arrays from the library that a user passed them in, and giving results back in it."""

from typing import Any

import numpy as np
from array_api_compat import array_namespace

from gpunn.backend.device import CPU, cupy, device_of, is_instance, to_host
from gpunn.interface import Array


def is_sparse(array: Any) -> bool:
    return is_instance(array, "scipy.sparse", "sparray", "spmatrix")


def _is_foreign(array: Any) -> bool:
    """An array of some library other than NumPy and CuPy."""
    if isinstance(array, np.ndarray | np.generic) or device_of(array) != CPU:
        return False
    return hasattr(array, "__array_namespace__") or is_instance(array, "torch", "Tensor")


def adopt(array: Any) -> Any:
    """View another library's array as NumPy's or CuPy's, where it lies; leave the rest be."""
    if not _is_foreign(array):
        return array
    if is_instance(array, "torch", "Tensor"):
        array = array.detach()
        array = array.float() if str(array.dtype) == "torch.bfloat16" else array
    on_cuda = array.__dlpack_device__()[0] == 2  # DLPack's kDLCUDA
    return cupy().from_dlpack(array) if on_cuda else np.from_dlpack(array)


def like(result: Array, given: Any) -> Any:
    """`result` in the library and on the device of `given`, if both are numeric arrays."""
    if result.dtype.kind not in "biuf" or (device_of(given) is CPU and not _is_foreign(given)):
        return to_host(result)
    result = device_of(adopt(given)).put(result)
    if not _is_foreign(given):
        return result
    converted = array_namespace(given).from_dlpack(result)
    # JAX narrows to 32 bits by default, which would make one label of two.
    is_narrowed = adopt(converted).dtype != result.dtype and not (result % 1).any()
    return to_host(result) if is_narrowed and (adopt(converted) != result).any() else converted
