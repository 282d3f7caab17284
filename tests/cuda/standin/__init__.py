"""A strict stand-in for CuPy. Arrays are NumPy's underneath, and kernels run on the CPU.

The real array-api-compat is imported on top of it, so gpunn's code runs unchanged.
"""

import contextlib
import sys
import types

import numpy as np

from gpunn.backend import selection
from tests.cuda.standin import arrays, kernels
from tests.cuda.standin import runtime as cuda
from tests.cuda.standin.runtime import machine

__all__ = ["installed", "machine"]


def _module(name, **members):
    module = types.ModuleType(name)
    vars(module).update(members)
    return module


def _public(name, **members):
    recorded = {
        key: cuda.recorded(f"{name}.{key}", value)
        if isinstance(value, types.FunctionType)
        else value
        for key, value in members.items()
    }
    return _module(name, **recorded)


_runtime = _public(
    "cupy.cuda.runtime",
    CUDARuntimeError=cuda.CUDARuntimeError,
    getDeviceCount=cuda.get_device_count,
    getDevice=lambda: machine.current_device,
    getDeviceProperties=lambda device: {"name": b"Stand-in GPU"},
    driverGetVersion=lambda: machine.driver,
    memGetInfo=lambda: (machine.memory - machine.used, machine.memory),
)
_cuda = _public(
    "cupy.cuda",
    runtime=_runtime,
    Device=cuda.Device,
    Stream=cuda.Stream,
    Graph=cuda.Graph,
    get_current_stream=lambda: machine.current_stream,
)
_TYPES = "bool_ int8 int16 int32 int64 uint8 uint16 uint32 uint64 intp float32 float64 complex64"
cupy = _public(
    "cupy",
    __version__="stand-in",
    cuda=_cuda,
    linalg=_module("cupy.linalg", lstsq=None, __all__=[]),
    fft=_module("cupy.fft", __all__=[]),
    ndarray=arrays.ndarray,
    RawModule=kernels.RawModule,
    RawKernel=kernels.RawKernel,
    get_default_memory_pool=lambda: cuda.MemoryPool(),
    **{name: getattr(np, name) for name in f"{_TYPES} complex128 integer dtype finfo nan".split()},
    **arrays.FUNCTIONS,
)
MODULES = {
    "cupy": cupy,
    "cupy.cuda": _cuda,
    "cupy.cuda.runtime": _runtime,
    "cupy.cuda.device": _module("cupy.cuda.device", Device=cuda.Device),
    "cupy.linalg": cupy.linalg,
    "cupy.fft": cupy.fft,
}
_compat = {}


def _take(*prefixes):
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith(prefixes)}


@contextlib.contextmanager
def installed():
    """Make `import cupy` give the stand-in, on a fresh machine with two GPUs."""
    real = _take("array_api_compat.cupy")
    real |= {name: sys.modules.pop(name) for name in MODULES if name in sys.modules}
    sys.modules.update(MODULES | _compat)
    machine.reset()
    selection._proven.clear()
    try:
        yield cupy
    finally:
        _compat.update(_take("array_api_compat.cupy"))
        for name in MODULES:
            del sys.modules[name]
        sys.modules.update(real)
        selection._proven.clear()
