"""Moving arrays between the host, a GPU and the library that a user passed them in."""

import sys
from typing import Any, TypeAlias

import numpy as np
from array_api_compat import array_namespace
from numpy.typing import NDArray

from gpunn import devices
from gpunn.interface import Array

Host: TypeAlias = NDArray[Any]


def is_instance(value: Any, module: str, *classes: str) -> bool:
    """Never imports `module`: unless someone else has, `value` cannot be from it."""
    loaded = None if type(value) is np.ndarray else sys.modules.get(module)  # the usual case, fast
    return loaded is not None and isinstance(value, tuple(getattr(loaded, c) for c in classes))


def is_sparse(array: Any) -> bool:
    return is_instance(array, "scipy.sparse", "sparray", "spmatrix")


def _is_cupy(array: Any) -> bool:
    return is_instance(array, "cupy", "ndarray")


def _is_foreign(array: Any) -> bool:
    """An array of some library other than NumPy and CuPy."""
    if isinstance(array, np.ndarray | np.generic) or _is_cupy(array):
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
    return devices.cupy().from_dlpack(array) if on_cuda else np.from_dlpack(array)


def device_of(array: Any) -> str:
    return f"cuda:{array.device.id}" if _is_cupy(array) else devices.CPU


def to_host(array: Array) -> Host:
    return np.asarray(array.get() if _is_cupy(array) else array)


def beside(table: Any, device: str) -> Any:
    """`table`, moved if it lies on one GPU and `device` is another."""
    is_near = device == devices.CPU or device_of(table) in (devices.CPU, device)
    return table if is_near else to_device(table, device)


def to_device(array: Array, device: str) -> Array:
    """`array` in C order on `device`, copied only if need be."""
    if device == devices.CPU:
        return np.ascontiguousarray(to_host(array))
    with devices.using(device):
        return devices.cupy().ascontiguousarray(devices.cupy().asarray(array))


def like(result: Array, model: Any) -> Any:
    """`result` in the library and on the device of `model`, if both are numeric arrays."""
    if not (_is_cupy(model) or _is_foreign(model)):
        return to_host(result)
    if result.dtype.kind not in "biuf":
        return result
    result = to_device(result, device_of(adopt(model)))
    if _is_cupy(model):
        return result
    converted = array_namespace(model).from_dlpack(result)
    # JAX narrows to 32 bits by default, which would make one label of two.
    is_narrowed = adopt(converted).dtype != result.dtype and not (result % 1).any()
    return to_host(result) if is_narrowed and (adopt(converted) != result).any() else converted
