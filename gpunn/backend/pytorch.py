"""PyTorch's devices, which the eager engine runs on. PyTorch is imported only if one is used."""

import contextlib
import importlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpunn.backend.device import CPU, Device, to_host
from gpunn.errors import DeviceUnavailableError, InputError
from gpunn.interface import Array, Namespace


def torch() -> Any:
    return importlib.import_module("torch")


@dataclass(frozen=True)
class TorchDevice(Device):
    name: str = "cpu"  # as PyTorch spells it

    def __str__(self) -> str:
        return f"torch:{self.name}"

    @property
    def xp(self) -> Namespace:
        return importlib.import_module("array_api_compat.torch")

    @property
    def can_compile(self) -> bool:
        return False

    @property
    def has_float64(self) -> bool:
        return not self.name.startswith("mps")

    def put(self, array: Array) -> Array:
        if isinstance(array, torch().Tensor):
            return array.to(self.name)
        array = to_host(array)
        dtype = array.dtype.newbyteorder("=")
        if dtype == np.uint32:  # PyTorch cannot compute with those
            dtype = np.dtype(np.int64)
        if dtype == np.float64 and not self.has_float64:
            dtype = np.dtype(np.float32)
        return torch().from_numpy(np.require(array, dtype, ["C", "W", "A"])).to(self.name)

    def beside(self, table: Any) -> Any:
        return table

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        with super().current():
            try:
                yield
            except torch().OutOfMemoryError as error:
                raise MemoryError(str(error)) from error

    @contextlib.contextmanager
    def limited_to(self, threads: int | None) -> Iterator[None]:
        usual = torch().get_num_threads()
        torch().set_num_threads(threads or usual)
        try:
            yield
        finally:
            torch().set_num_threads(usual)

    def free_bytes(self) -> int:
        if self.name.startswith("cuda"):
            return int(torch().cuda.mem_get_info(self.name)[0])
        return CPU.free_bytes()  # Apple's GPUs share it

    def synchronise(self) -> None:
        """Fetching a small result waits for all earlier work, on any of PyTorch's back ends."""
        to_host(self.put(np.zeros(1, np.float32)) + 0)

    def product_name(self) -> str:
        is_card = self.name.startswith("cuda")
        name = torch().cuda.get_device_name(self.name) if is_card else self.name
        return f"{name}, PyTorch {torch().__version__}"


def require_torch(name: str) -> TorchDevice:
    """Return the device that PyTorch calls `name`, after checking that a product runs on it."""
    if not re.fullmatch(r"[a-z]+(:[0-9]+)?", name):
        raise InputError(f'Unknown device "torch:{name}". Use one such as "torch:cuda:1".')
    try:
        torch().device(name)
    except ImportError:
        raise DeviceUnavailableError("PyTorch is not installed; install torch.") from None
    except RuntimeError:
        raise InputError(f'PyTorch has no device {name!r}. Use "cpu", "cuda" or "mps".') from None
    try:
        ones = TorchDevice(name=name).put(np.ones((2, 2), np.float32))
        to_host(ones @ ones)
    except Exception as error:  # each missing back end raises a class of its own
        reason = str(error).splitlines()[0].split(". ")[0].rstrip(".")
        raise DeviceUnavailableError(f"PyTorch cannot use it here ({reason}).") from None
    return TorchDevice(name=str(ones.device))
