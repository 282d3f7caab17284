"""A compiled feedforward of all members in one native call."""

import functools

import numpy as np

from gpunn.backend.device import Host
from gpunn.engines.cpu.builder import Function, Index, Target
from gpunn.engines.cpu.caller import KernelCaller
from gpunn.engines.cpu.engine import host_target
from gpunn.engines.cpu.layout import CACHE_LINE, aligned_zeros
from gpunn.engines.cpu.runtime import copy_row, flushing_denormals
from gpunn.engines.threads import ThreadPool, default_threads
from gpunn.engines.trace.capture import ForwardTrace, trace_forward
from gpunn.engines.trace.fusion import Kernel, fuse
from gpunn.engines.trace.ir import ancestors, name_of
from gpunn.interface import Forward

_TILE_ROWS = 120  # a multiple of every tile height that products prefer


class _Program:
    """`prepare` computes, once, what depends on one member's parameters alone."""

    def __init__(self, trace: ForwardTrace, target: Target) -> None:
        self.caller = caller = KernelCaller(target, trace.variables)
        self._trace, self.outputs = trace, trace.graph.outputs["result"].shape[1]
        kernels = fuse(trace.graph)
        constant = [k for k in kernels if "x" not in map(name_of, ancestors(k.stores))]
        for node in (node for kernel in constant for node in kernel.stores):
            caller.shared.place(name_of(node), node.shape)
        caller.place_arrays(kernels)

        f = self._function("shared", "private")
        for kernel in constant:
            caller.call(f, kernel)
        caller.module.define(f, "prepare")
        self._write_forward([kernel for kernel in kernels if kernel not in constant])
        library = caller.module.compiled()
        self.prepare, self.run = library.function("prepare", 2), library.function("forward", 7)

    def _function(self, *pointers: str) -> Function:
        f = Function(self.caller.module, *(f"i64 %{name}.at" for name in pointers))
        for name in pointers:
            f.do(f"%{name} = inttoptr i64 %{name}.at to ptr")
        return f

    def _write_forward(self, kernels: list[Kernel]) -> None:
        """For `rows` rows, of the `all_rows` that each member has in the result."""
        caller, (tile_rows, inputs) = self.caller, self._trace.x
        f = self._function("first_member", "private", "x", "result")
        f.parameters += ["i64 %members", "i64 %rows", "i64 %all_rows"]

        def member(number: Index) -> None:
            offset = f.integer("mul", number, caller.shared.size)
            f.do(f"%shared = getelementptr {f.target.real}, ptr %first_member, i64 {offset}")
            own_rows = Index(f.integer("mul", number, "%all_rows"))
            result = f.address("%result", (own_rows, self.outputs))
            f.loop(0, "%rows", tile_rows, functools.partial(tile, result))

        def tile(result: str, first: Index) -> None:
            def copy_in(row: Index) -> None:
                source = f.address("%x", (first, inputs), (row, inputs))
                copy_row(f, source, caller.pointer(f, "x", row), inputs)

            def copy_out(row: Index) -> None:
                target = f.address(result, (first, self.outputs), (row, self.outputs))
                copy_row(f, caller.pointer(f, "result", row), target, self.outputs)

            # A short last tile computes on stale rows as well, and those go no further.
            count = f.integer("smin", f.integer("sub", "%rows", first), tile_rows)
            f.loop(0, count, 1, copy_in)
            for kernel in kernels:
                caller.call(f, kernel)
            f.loop(0, count, 1, copy_out)

        with flushing_denormals(f):
            f.loop(0, "%members", 1, member)
        caller.module.define(f, "forward")


_compile = functools.lru_cache(maxsize=32)(_Program)


class CompiledForward:
    """Call it with C-ordered rows, for (members, rows, outputs). One made for a single row may be
    called from any number of threads."""

    def __init__(
        self, forward: Forward, members: list[dict[str, Host]], shape: tuple[int, int]
    ) -> None:
        self._dtype = dtype = next(iter(members[0].values())).dtype
        trace = trace_forward(
            forward, members[0], (1 if shape[0] == 1 else _TILE_ROWS, shape[1]), dtype
        )
        self._program = program = _compile(trace, host_target(dtype.itemsize))
        self._pool = ThreadPool(default_threads()) if shape[0] > 1 else None
        self._shared = aligned_zeros(len(members), program.caller.shared.size, dtype)
        self._address = self._shared.ctypes.data
        private = aligned_zeros(1, program.caller.private.size, dtype)
        for memory, parameters in zip(self._shared, members):
            for name, array in parameters.items():
                program.caller.shared.slots[name].view(memory)[...] = array
            program.prepare(memory.ctypes.data, private.ctypes.data)

    def __call__(self, x: Host) -> Host:
        result = np.empty((len(self._shared), len(x), self._program.outputs), self._dtype)
        if self._pool is None:
            self._run(x, result, len(x))
            return result
        share = max(1, -(-len(x) // (_TILE_ROWS * self._pool.threads))) * _TILE_ROWS
        self._pool.run(
            [
                functools.partial(self._run, x[first : first + share], result[:, first:], len(x))
                for first in range(0, len(x), share)
            ]
        )
        return result

    def _run(self, x: Host, result: Host, all_rows: int) -> None:
        scratch = np.empty(self._program.caller.private.size + CACHE_LINE, self._dtype)
        private = -(-scratch.ctypes.data // CACHE_LINE) * CACHE_LINE
        arrays = self._address, private, x.ctypes.data, result.ctypes.data
        self._program.run(*arrays, len(result), len(x), all_rows)
