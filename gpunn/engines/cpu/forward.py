"""A compiled feedforward, for predicting many rows."""

import functools

import numpy as np

from gpunn.backend.device import Host
from gpunn.engines.cpu.builder import Function, Index, Target
from gpunn.engines.cpu.caller import KernelCaller
from gpunn.engines.cpu.engine import host_target
from gpunn.engines.cpu.layout import aligned_zeros
from gpunn.engines.cpu.runtime import copy_row, flushing_denormals
from gpunn.engines.threads import ThreadPool, default_threads
from gpunn.engines.trace.capture import ForwardTrace, trace_forward
from gpunn.engines.trace.fusion import fuse
from gpunn.errors import CompileError
from gpunn.interface import Arrays, Forward

_TILE_ROWS = 120  # a multiple of every tile height that products prefer
_WIDE_BYTES = 2**22  # packing such a matrix again for so few rows would not repay


class _Program:
    def __init__(self, trace: ForwardTrace, target: Target) -> None:
        self.caller = caller = KernelCaller(target, trace.variables)
        self.outputs = trace.graph.outputs["result"].shape[1]
        kernels = fuse(trace.graph)
        caller.place_arrays(kernels)
        names = ("shared", "private", "x", "result")
        f = Function(caller.module, *(f"i64 %{name}.at" for name in names), "i64 %rows")

        def tile(first: Index) -> None:
            # A short last tile computes on stale rows as well, and those go no further.
            count = f.integer("smin", f.integer("sub", "%rows", first), _TILE_ROWS)

            def copy(name: str, columns: int, row: Index) -> None:
                outside = f.address(f"%{name}", (first, columns), (row, columns))
                inside = caller.pointer(f, name, row)
                copy_row(f, *((outside, inside) if name == "x" else (inside, outside)), columns)

            f.loop(0, count, 1, functools.partial(copy, "x", trace.x[1]))
            for kernel in kernels:
                caller.call(f, kernel)
            f.loop(0, count, 1, functools.partial(copy, "result", self.outputs))

        for name in names:
            f.do(f"%{name} = inttoptr i64 %{name}.at to ptr")
        with flushing_denormals(f):
            f.loop(0, "%rows", _TILE_ROWS, tile)
        caller.module.define(f, "forward")
        self.run = caller.module.compiled().function("forward", 5)


_compile = functools.lru_cache(maxsize=32)(_Program)


class CompiledForward:
    """Call it with parameters shaped like those it was made for, and C-ordered rows."""

    def __init__(
        self, forward: Forward, parameters: Arrays, inputs: int, threads: int | None
    ) -> None:
        dtype = next(iter(parameters.values())).dtype
        trace = trace_forward(forward, parameters, (_TILE_ROWS, inputs), dtype)
        self._program = _compile(trace, host_target(dtype.itemsize))
        self._pool = ThreadPool(threads or default_threads())
        self._shared = aligned_zeros(1, self._program.caller.shared.size, dtype)[0]
        self._private = aligned_zeros(self._pool.threads, self._program.caller.private.size, dtype)

    def __call__(self, parameters: Arrays, x: Host) -> Host:
        for name, array in parameters.items():
            self._program.caller.shared.slots[name].view(self._shared)[...] = array
        result = np.empty((len(x), self._program.outputs), x.dtype)
        share = max(1, -(-len(x) // (_TILE_ROWS * self._pool.threads))) * _TILE_ROWS
        calls = []
        for private, first in zip(self._private, range(0, len(x), share)):
            arrays = self._shared, private, x[first:], result[first:]
            addresses = [array.ctypes.data for array in arrays]
            calls.append(
                functools.partial(self._program.run, *addresses, min(share, len(x) - first))
            )
        self._pool.run(calls)
        return result


def compile_forward(
    forward: Forward, parameters: Arrays, inputs: int, threads: int | None
) -> CompiledForward | None:
    """None where the eager function is the better one, or the only one."""
    if any(matrix.nbytes >= _WIDE_BYTES for matrix in parameters.values()):
        return None
    try:
        return CompiledForward(forward, parameters, inputs, threads)
    except CompileError:
        return None
