"""A compiled feedforward of all members in one native call."""

import functools
from typing import NamedTuple

import numpy as np

from gpunn.backend.device import Host
from gpunn.engines.cpu.builder import ZERO, Function, Index, Target
from gpunn.engines.cpu.caller import KernelCaller
from gpunn.engines.cpu.engine import host_target
from gpunn.engines.cpu.layout import CACHE_LINE, aligned_zeros
from gpunn.engines.cpu.runtime import TASK, copy_row, flushing_denormals, write_worker
from gpunn.engines.threads import ThreadPool, default_threads
from gpunn.engines.trace.capture import ForwardTrace, trace_forward
from gpunn.engines.trace.fusion import Kernel, fuse
from gpunn.interface import Forward

_TILES = {4: 1, 256: 32}  # for up to so many rows, how many to take at a time
_LARGE_TILE = 120  # a multiple of every height that products prefer
_THREAD_WORK = 2**25  # multiply-adds; with fewer, starting a thread does not repay


def tile_for(rows: int) -> int:
    return next((tile for most, tile in _TILES.items() if rows <= most), _LARGE_TILE)


class ForwardCall(NamedTuple):
    """What `work` works on, as int64s in memory. Each task has a private block."""

    private: int
    x: int
    result: int
    rows: int


class ForwardProgram:
    """`run` takes any number of members. `work` takes one, and shares its rows between `tasks`."""

    def __init__(self, trace: ForwardTrace, target: Target, tasks: int = 1) -> None:
        self.caller = caller = KernelCaller(target, trace.variables)
        self._trace, self.outputs = trace, trace.graph.outputs["result"].shape[1]
        kernels = fuse(trace.graph)
        caller.place_arrays(kernels)

        def write() -> None:
            self._write_forward(kernels)
            self._write_task(tasks)
            write_worker(caller.module, ["task"], tasks)

        library = caller.module.library((trace.text, tasks), write)
        self.run, self.work = library.function("forward", 7), library.function("work", 8)

    def _write_task(self, tasks: int) -> None:
        f, (tile_rows, inputs) = Function(self.caller.module, *TASK), self._trace.x
        call = f.get("inttoptr i64 %call to ptr")
        private, x, result, rows = (
            f.load(f.address(call, (ZERO.plus(index), 1), element="i64"), "i64")
            for index in range(len(ForwardCall._fields))
        )

        def moved(address: str, count: str, size: int) -> str:
            return f.integer("add", address, f.integer("mul", count, size * f.target.itemsize))

        tiles = f.integer("udiv", f.integer("add", rows, tile_rows - 1), tile_rows)
        with f.share_of(tiles, "%task", tasks) as own:
            first, last = (f.integer("smin", f.integer("mul", n, tile_rows), rows) for n in own)
            arguments = (
                *("%memory", moved(private, "%task", self.caller.private.size)),
                *(moved(x, first, inputs), moved(result, first, self.outputs)),
                *(1, f.integer("sub", last, first), rows),
            )
            f.do(f"call void @forward({', '.join(f'i64 {value}' for value in arguments)})")
        self.caller.module.define(f, "task")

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


compile_forward = functools.lru_cache(maxsize=32)(ForwardProgram)


class CompiledForward:
    """Call it with C-ordered rows, for (members, rows, outputs), from any number of threads."""

    def __init__(
        self, forward: Forward, members: list[dict[str, Host]], shape: tuple[int, int]
    ) -> None:
        self._forward, self._first, self._inputs = forward, members[0], shape[1]
        self._dtype, self._threads = next(iter(members[0].values())).dtype, default_threads()
        self._row_work = len(members) * sum(array.size for array in members[0].values())
        self._programs: dict[int, ForwardProgram] = {}  # by tile; they all read the same weights
        program = self._program(tile_for(shape[0]))
        self._shared = aligned_zeros(len(members), program.caller.shared.size, self._dtype)
        self._address = self._shared.ctypes.data
        for memory, parameters in zip(self._shared, members):
            for name, array in parameters.items():
                program.caller.shared.slots[name].view(memory)[...] = array

    def __call__(self, x: Host) -> Host:
        program = self._program(tile := tile_for(len(x)))
        result = np.empty((len(self._shared), len(x), program.outputs), self._dtype)

        def run(first: int, rows: int) -> None:
            scratch = np.empty(program.caller.private.size + CACHE_LINE, self._dtype)
            private = -(-scratch.ctypes.data // CACHE_LINE) * CACHE_LINE
            own = x[first : first + rows]
            arrays = self._address, private, own.ctypes.data, result[:, first:].ctypes.data
            program.run(*arrays, len(result), len(own), len(x))

        threads = min(self._threads, len(x) * self._row_work // _THREAD_WORK)
        if threads < 2:
            run(0, len(x))
        else:
            share = -(-len(x) // (tile * threads)) * tile
            calls = [functools.partial(run, first, share) for first in range(0, len(x), share)]
            ThreadPool(threads).run(calls)
        return result

    def _program(self, tile: int) -> ForwardProgram:
        if tile not in self._programs:
            trace = trace_forward(self._forward, self._first, (tile, self._inputs), self._dtype)
            self._programs[tile] = compile_forward(trace, host_target(self._dtype.itemsize))
        return self._programs[tile]
