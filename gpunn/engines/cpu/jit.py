"""Describing this processor, and turning LLVM text into functions that run on it."""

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

_DEFAULT_L1_BYTES = 2**15  # only Linux tells the sizes of the caches
_DEFAULT_L2_BYTES = 2**19
_MOST_CACHE_BYTES = 2**21  # a larger cache is shared between cores, so one core gets only a part


@dataclass(frozen=True)
class Processor:
    name: str
    features: str
    vector_bytes: int
    registers: int
    is_x86: bool
    l1_bytes: int  # the size of a core's first-level data cache
    l2_bytes: int  # the size of its second-level cache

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
    """Describe the processor to generate code for. GPUNN_AVX512=0 limits it to AVX2."""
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
    if features.get("avx512f"):
        vector_bytes = 64
    elif features.get("avx"):
        vector_bytes = 32
    else:
        vector_bytes = 16
    return Processor(
        name=llvm.get_host_cpu_name(),
        features=features.flatten(),
        vector_bytes=vector_bytes,
        registers=16 if is_x86 and vector_bytes < 64 else 32,
        is_x86=is_x86,
        l1_bytes=_cache_bytes("index0", _DEFAULT_L1_BYTES),
        l2_bytes=_cache_bytes("index2", _DEFAULT_L2_BYTES),
    )


def _cache_bytes(folder: str, default: int) -> int:
    try:
        size = Path(f"/sys/devices/system/cpu/cpu0/cache/{folder}/size").read_text()
        return min(int(size.strip().removesuffix("K")) * 1024, _MOST_CACHE_BYTES)
    except (OSError, ValueError):
        return default


def version() -> str:
    """Identify llvmlite, LLVM and the platform, since cached machine code depends on them."""
    llvm = _llvm()
    return repr(
        (sys.modules["llvmlite"].__version__, llvm.llvm_version_info, llvm.get_process_triple())
    )


def object_file(source: str, processor: Processor) -> bytes:
    llvm = _llvm()
    machine = _shared_machine(processor)
    try:
        with _new_context(llvm) as context, llvm.parse_assembly(source, context=context) as module:
            module.triple = machine.triple
            module.data_layout = str(machine.target_data)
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
        empty = llvm.parse_assembly("", context=context)
        try:
            self._engine = llvm.create_mcjit_compiler(empty, _new_machine(processor))
            owned.append(self._engine)  # it has taken over the module and the machine
            for code in objects:
                parsed = llvm.ObjectFileRef.from_data(code)
                if not parsed:  # adding it would crash the process
                    raise RuntimeError("an object file is not valid")
                self._engine.add_object_file(parsed)
            self._engine.finalize_object()
        except RuntimeError as error:
            empty.detach()  # LLVM frees the module, even if no engine was made
            raise CompileError(f"LLVM could not link the generated code: {error}") from error

    def function(self, name: str, arguments: int) -> Callable[..., None]:
        """Return a function of addresses and integers. Calling it releases the GIL."""
        address = self._engine.get_function_address(name)
        if not address:
            raise CompileError(f"LLVM could not link the generated code: {name} is missing")
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * arguments)
        function: Any = signature(address)
        function.library = self  # its code must outlive it
        return function  # type: ignore[no-any-return]


def _new_context(llvm: Any) -> Any:
    """Make an LLVM context, since the global one never frees a constant or a type."""
    if llvm.llvm_version_info >= (16,):
        return llvm.create_context()
    # llvmlite 0.44 has opaque pointers only by a switch for the whole process, which breaks numba.
    return llvm.context.ContextRef(llvm.ffi.lib.LLVMPY_ContextCreate(True))


def _close_latest_first(resources: list[Any]) -> None:
    while resources:
        resources.pop().close()
