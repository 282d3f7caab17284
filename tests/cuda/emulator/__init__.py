"""The real CuPy, with NVRTC's real PTX, on the CPU. Only NVIDIA's libraries are replaced.

machine.py, streams.py    the runtime: devices, memory, streams, graphs and the rules of capture
libraries.py              cuBLAS and Thrust, by NumPy
hooks.py                  puts that runtime where CuPy looks for NVIDIA's
ptx.py                    turns PTX into a table of instructions
block.cpp                 runs them, a block at a time; instructions.h says what each one does
memory.h                  checks each access for bounds, alignment, races and bank conflicts
"""

import contextlib
import functools
import importlib
import os
import sys

from gpunn.engines.cuda import blas
from tests.cuda.emulator import hooks, libraries, native
from tests.cuda.emulator.machine import Machine


@functools.cache
def install():
    """Give CuPy a machine that has no driver until it is switched on. This cannot be undone."""
    assert "cupy" not in sys.modules, "CuPy has already linked itself to the real runtime"
    from cupy_backends.cuda import libs
    from cupy_backends.cuda.api import driver, runtime

    os.environ["CUPY_COMPILE_WITH_PTX"] = "1"
    os.environ["CUPY_CACHE_DIR"] = str(native.CACHE / "ptx")
    os.environ["CUPY_ACCELERATORS"] = ""  # CUB comes as machine code
    machine = Machine()
    hooks.redirect([runtime, driver], machine)
    libs.cublas = sys.modules[f"{libs.__name__}.cublas"] = libraries.Cublas(machine)
    return machine


@contextlib.contextmanager
def switched_on():
    """Two GPUs, in working order, with nothing counted yet."""
    machine = install()
    thrust = importlib.import_module("cupy.cuda.thrust")
    thrust.argsort = functools.partial(libraries.argsort, machine)
    thrust.sort = functools.partial(libraries.sort, machine)
    blas._library = functools.partial(libraries.CublasLibrary, machine)
    machine.switch_on()
    try:
        yield machine
    finally:
        machine.switch_off()
