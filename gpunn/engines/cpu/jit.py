"""This processor, and LLVM text turned into functions that run on it."""

import ctypes
import functools
import sys
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpunn.backend.selection import environment_flag
from gpunn.errors import CompileError
from gpunn.forking import hold_across_forks

_USUAL_NEAR_BYTES, _USUAL_CACHE_BYTES, _MOST_CACHE_BYTES = 2**15, 2**19, 2**21


@dataclass(frozen=True)
class Processor:
    name: str
    features: str
    vector_bytes: int
    registers: int
    is_x86: bool
    near_bytes: int  # of a core's first-level cache of data
    cache_bytes: int  # of its second level

    @property
    def has_bfloat16(self) -> bool:
        return "+avx512bf16" in self.features.split(",")


@functools.cache
def _llvm() -> Any:
    try:
        import llvmlite.binding as llvm

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        llvm.check_jit_execution()
    except (ImportError, OSError) as error:
        raise CompileError(f"llvmlite cannot compile here: {error}") from error
    hold_across_forks(llvm.ffi.lib._lock)  # llvmlite takes it for every call
    return llvm


def host() -> Processor:
    """The processor to generate code for. GPUNN_AVX512=0 gives AVX2 code on an AVX-512 one."""
    return _host(environment_flag("GPUNN_AVX512", default=True))


@functools.cache
def _host(allow_avx512: bool) -> Processor:
    llvm = _llvm()
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:  # as on Apple's processors, whose name alone says what they have
        features = llvm.targets.FeatureMap()
    if not allow_avx512:
        features.update({name: False for name in features if name.startswith(("avx512", "avx10"))})
    is_x86 = llvm.get_process_triple().startswith("x86_64")  # the process may be emulated
    vector_bytes = 64 if features.get("avx512f") else 32 if features.get("avx") else 16
    registers = 16 if is_x86 and vector_bytes < 64 else 32
    name = llvm.get_host_cpu_name()
    caches = _cache_bytes(0, _USUAL_NEAR_BYTES), _cache_bytes(2, _USUAL_CACHE_BYTES)
    return Processor(name, features.flatten(), vector_bytes, registers, is_x86, *caches)


def _cache_bytes(index: int, usual: int) -> int:
    try:
        size = Path(f"/sys/devices/system/cpu/cpu0/cache/index{index}/size").read_text()
        # A very large one is shared between cores.
        return min(int(size.strip().removesuffix("K")) * 1024, _MOST_CACHE_BYTES)
    except (OSError, ValueError):
        return usual


def version() -> str:
    """Of all but the processor and gpunn that machine code depends on."""
    llvm = _llvm()
    return repr(
        (sys.modules["llvmlite"].__version__, llvm.llvm_version_info, llvm.get_process_triple())
    )


def object_file(source: str, processor: Processor) -> bytes:
    llvm, machine = _llvm(), _shared_machine(processor)
    try:
        with _new_context(llvm) as context, llvm.parse_assembly(source, context=context) as module:
            module.triple, module.data_layout = machine.triple, str(machine.target_data)
            module.verify()
            return bytes(machine.emit_object(module))
    except RuntimeError as error:
        raise CompileError(f"LLVM refused the generated code: {error}") from error


def _new_machine(processor: Processor) -> Any:
    llvm = _llvm()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=processor.name, features=processor.features, opt=2, jit=True
    )


_shared_machine = functools.cache(_new_machine)


class Library:
    """Linked object files. Their code lives as long as this object or any of its functions does."""

    def __init__(self, objects: Iterable[bytes], processor: Processor) -> None:
        llvm = _llvm()
        context = _new_context(llvm)
        owned = [context]
        # The garbage collector frees a cycle in any order, and LLVM crashes if its context goes
        # first. What a finalizer holds is never part of such a cycle.
        weakref.finalize(self, _close_latest_first, owned).atexit = False
        owned.append(empty := llvm.parse_assembly("", context=context))
        # The engine takes over the module and the machine.
        self._engine = owned[-1] = llvm.create_mcjit_compiler(empty, _new_machine(processor))
        for code in objects:
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def function(self, name: str, arguments: int) -> Callable[..., None]:
        """A function of addresses and integers. Calling it releases the GIL."""
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * arguments)
        function: Any = signature(self._engine.get_function_address(name))
        function.library = self  # its code must outlive it
        return function  # type: ignore[no-any-return]


def _new_context(llvm: Any) -> Any:
    """The global one never frees a constant or a type."""
    if llvm.llvm_version_info >= (16,):
        return llvm.create_context()
    # llvmlite 0.44 has opaque pointers only by a switch for the whole process, which breaks numba.
    return llvm.context.ContextRef(llvm.ffi.lib.LLVMPY_ContextCreate(True))


def _close_latest_first(resources: list[Any]) -> None:
    while resources:
        resources.pop().close()
