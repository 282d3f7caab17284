"""A module on the current device, with its memory. Work goes to the current stream."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpunn.backend.device import Device, Host, cupy, is_fatal
from gpunn.engines.base import Stacked
from gpunn.engines.cuda.blas import WORKSPACE_BYTES, blas_for
from gpunn.engines.cuda.levels import BlasProduct
from gpunn.engines.cuda.memory import upload
from gpunn.engines.cuda.module import Launch, Module
from gpunn.engines.cuda.tasks import THREADS
from gpunn.engines.threads import default_threads
from gpunn.errors import CompileError, DeviceUnavailableError
from gpunn.interface import Array


@dataclass
class _Built:
    kernels: dict[str, Any]
    is_checked: bool = False


_built: weakref.WeakKeyDictionary[Module, dict[Device, _Built]] = weakref.WeakKeyDictionary()


class LoadedModule:
    def __init__(self, module: Module, device: Device, variables: Array = None) -> None:
        """`variables` may be an allocation to share with other modules of the same job."""
        self._module = module
        self._device = device
        by_device = _built.setdefault(module, {})
        if device not in by_device:
            with _as_compile_error():
                by_device[device] = _Built(_compiled(module, device))
        self._built = by_device[device]
        if variables is None:
            variables = cupy().empty(module.variables.size, module.dtype)
        self.variables = variables
        self._arena = cupy().empty(module.memory.size, module.dtype)
        self._blas = blas_for(device) if module.uses_blas else None
        self._workspace = cupy().empty(WORKSPACE_BYTES, np.uint8) if self._blas else None
        self.precision = "full"

    def check_once(self, check: Callable[[], None]) -> None:
        if not self._built.is_checked:
            with _as_compile_error():
                check()
            self._built.is_checked = True

    def allow_tf32(self) -> None:
        """Let products use TF32. Only those that go through our own cuBLAS handle can."""
        if self._blas and self._module.dtype == "float32" and self._device.has_tf32:
            self.precision = "mixed"

    def read(self, names: Iterable[str]) -> Stacked:
        return {name: self._array(name).get() for name in names}

    def write(self, values: Mapping[Any, Host]) -> None:
        upload([(self._array(key), array) for key, array in values.items()])

    def launch(self, launches: Iterable[Launch | BlasProduct], *arguments: Any) -> None:
        arguments = self.variables, self._arena, *arguments
        for launch in launches:
            if isinstance(launch, Launch):
                grid = launch.blocks, self._module.memory.members
                self._built.kernels[launch.name](grid, (THREADS,), arguments)
            else:
                self._multiply(list(map(self._array, launch.arrays)), launch.transposed)

    def captured(self, launches: Iterable[Launch | BlasProduct], stream: Any, call: Array) -> Any:
        """Capture launches in a graph, or return None. Plain launches give the same bits."""
        if self._module.uses_blas and not self._blas:  # CuPy cannot capture cuBLAS
            return None
        try:
            stream.begin_capture()
            try:
                with stream:
                    self.launch(launches, call)
            finally:  # or the stream would stay unusable
                graph = stream.end_capture()
        except RuntimeError:
            return None
        return graph

    def _multiply(self, arrays: list[Array], transposed: tuple[bool, bool]) -> None:
        if self._blas:
            uses_tf32 = self.precision == "mixed"
            self._blas.multiply(arrays, transposed, self._workspace, uses_tf32=uses_tf32)
        else:  # on stacks of matrices, CuPy never uses TF32
            left, right, result = arrays
            left = left.mT if transposed[0] else left
            right = right.mT if transposed[1] else right
            cupy().matmul(left, right, out=result)

    def _array(self, key: object) -> Array:
        if key in self._module.variables.slots:
            return self._module.variables.view(self.variables, key)
        return self._module.memory.view(self._arena, key)


def _compiled(module: Module, device: Device) -> dict[str, Any]:
    """Compile the kernels side by side, since NVRTC releases the GIL. The longest start first."""
    sources = module.sources

    def kernel(name: str) -> Any:
        with device.current():
            return cupy().RawModule(code=sources[name]).get_function(name)

    names = sorted(sources, key=lambda name: -len(sources[name]))
    with ThreadPoolExecutor(default_threads()) as pool:
        return dict(zip(names, pool.map(kernel, names)))


@contextlib.contextmanager
def _as_compile_error() -> Iterator[None]:
    try:
        yield
    except (CompileError, DeviceUnavailableError, MemoryError):
        raise
    except Exception as error:  # NVRTC, the driver and CuPy each have their own classes
        if is_fatal(error):  # so the eager engine could not run either
            raise
        raise CompileError(f"The CUDA kernels failed to build or run: {error}") from error
