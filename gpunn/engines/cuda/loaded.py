"""A module on the current device, with its memory. Work goes to the current stream."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from gpunn.backend.device import Device, Host, cupy
from gpunn.engines.base import Stacked
from gpunn.engines.cuda.levels import BlasProduct
from gpunn.engines.cuda.module import Launch, Module
from gpunn.engines.cuda.tasks import THREADS
from gpunn.errors import CompileError
from gpunn.interface import Array

_checked: weakref.WeakKeyDictionary[Module, set[Device]] = weakref.WeakKeyDictionary()


class LoadedModule:
    def __init__(self, module: Module, arena: Array = None) -> None:
        self._module, self._memory = module, module.memory
        with _as_compile_error():
            compiled = cupy().RawModule(code=module.source)
            self._kernels = {name: compiled.get_function(name) for name in module.kernels}
        self.arena = cupy().empty(self._memory.size, module.dtype) if arena is None else arena

    def check_once(self, device: Device, check: Callable[[], None]) -> None:
        if device not in _checked.setdefault(self._module, set()):
            with _as_compile_error():
                check()
            _checked[self._module].add(device)

    def read(self, names: Iterable[str]) -> Stacked:
        return {name: self._array(name).get() for name in names}

    def write(self, values: Mapping[Any, Host]) -> None:
        for key, array in values.items():
            target = self._array(key)
            array = np.broadcast_to(array, target.shape)
            target.set(np.ascontiguousarray(array, target.dtype))

    def launch(self, launches: Iterable[Launch | BlasProduct], *arguments: Any) -> None:
        for launch in launches:
            if isinstance(launch, Launch):
                grid = launch.blocks, self._memory.members
                self._kernels[launch.name](grid, (THREADS,), (self.arena, *arguments))
            else:
                *operands, out = (self._array(key)[0] for key in launch.arrays)
                left, right = (m.T if t else m for m, t in zip(operands, launch.transposed))
                cupy().matmul(left, right, out=out)

    def captured(self, launches: Iterable[Launch | BlasProduct], stream: Any, call: Array) -> Any:
        """A graph of these launches, or None. Plain launches are slower, and give the same bits."""
        if self._module.uses_blas:  # CuPy cannot capture cuBLAS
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

    def _array(self, key: object) -> Array:
        return self._memory.view(self.arena, key)


@contextlib.contextmanager
def _as_compile_error() -> Iterator[None]:
    try:
        yield
    except (CompileError, MemoryError):
        raise
    except Exception as error:  # NVRTC, the driver and CuPy each have their own classes
        raise CompileError(f"The CUDA kernels failed to build or run: {error}") from error
