"""A compiled feedforward of all members in one native call."""

import functools
from typing import NamedTuple

import numpy as np

from gpunn.backend.device import Host
from gpunn.engines.cpu.builder import Function, Index, Target
from gpunn.engines.cpu.caller import KernelCaller
from gpunn.engines.cpu.engine import host_target
from gpunn.engines.cpu.layout import CACHE_LINE, aligned_zeros
from gpunn.engines.cpu.runtime import (
    TASK,
    WORK_PARAMETERS,
    copy_row,
    flushing_denormals,
    write_worker,
)
from gpunn.engines.integers import ceil_div, round_up
from gpunn.engines.threads import ThreadPool, default_threads
from gpunn.engines.trace.capture import ForwardTrace, trace_forward
from gpunn.engines.trace.fusion import Kernel, fuse
from gpunn.interface import Forward

_TILES = {4: 1, 256: 32}  # up to 4 rows are taken one at a time, and up to 256 in tiles of 32
_LARGE_TILE = 120  # a multiple of every height that products prefer
_THREAD_WORK = 2**25  # with fewer multiply-adds, a thread costs more to start than it saves
_POINTERS = "first_member", "private", "x", "result"  # the first parameters of `forward`
_COUNTS = "members", "rows", "all_rows"  # its other parameters


def tile_for(rows: int) -> int:
    """Choose how many of these rows go through the kernels at a time."""
    for most_rows, tile in _TILES.items():
        if rows <= most_rows:
            return tile
    return _LARGE_TILE


class ForwardCall(NamedTuple):
    """What `work` works on. These lie in memory as int64s."""

    private: int  # the address of the first task's private block, which the others' blocks follow
    x: int
    result: int
    rows: int


class ForwardProgram:
    """`run` takes any number of members. `work` takes one, and shares its rows between `tasks`."""

    def __init__(self, trace: ForwardTrace, target: Target, tasks: int = 1) -> None:
        self.caller = caller = KernelCaller(target, trace.variables)
        self.outputs = trace.graph.outputs["result"].shape[1]
        self._tile_rows, self._inputs = trace.x
        kernels = fuse(trace.graph)
        caller.place_arrays(kernels)

        def write() -> None:
            self._write_forward(kernels)
            self._write_task(tasks)
            write_worker(caller.module, ["task"], tasks)

        library = caller.module.library((trace.text, tasks), write)
        self.run = library.function("forward", len(_POINTERS + _COUNTS))
        self.work = library.function("work", len(WORK_PARAMETERS))

    def _write_task(self, tasks: int) -> None:
        f = Function(self.caller.module, *TASK)
        tile_rows = self._tile_rows
        call = f.assign("inttoptr i64 %call to ptr")
        private, x, result, rows = (
            f.load_element(call, index, "i64") for index in range(len(ForwardCall._fields))
        )

        def advanced(address: str, count: str, stride: int) -> str:
            return f.integer("add", address, f.integer("mul", count, stride * f.target.itemsize))

        tiles = f.integer("udiv", f.integer("add", rows, tile_rows - 1), tile_rows)
        with f.share_of(tiles, "%task", tasks) as (first_tile, last_tile):
            first = f.integer("smin", f.integer("mul", first_tile, tile_rows), rows)
            last = f.integer("smin", f.integer("mul", last_tile, tile_rows), rows)
            pointers = (
                "%memory",
                advanced(private, "%task", self.caller.private.size),
                advanced(x, first, self._inputs),
                advanced(result, first, self.outputs),
            )
            f.call_with_integers("@forward", *pointers, 1, f.integer("sub", last, first), rows)
        self.caller.module.define(f, "task")

    def _write_forward(self, kernels: list[Kernel]) -> None:
        """Define a function that computes `rows` of the `all_rows` in each member's result."""
        caller = self.caller
        f = Function(caller.module, *(f"i64 %{name}.at" for name in _POINTERS))
        f.parameters += [f"i64 %{name}" for name in _COUNTS]
        for name in _POINTERS:
            f.emit(f"%{name} = inttoptr i64 %{name}.at to ptr")

        def member(number: Index) -> None:
            offset = f.integer("mul", number, caller.shared.size)
            f.emit(f"%shared = getelementptr {f.target.real}, ptr %first_member, i64 {offset}")
            rows_before = Index(f.integer("mul", number, "%all_rows"))
            result = f.address("%result", (rows_before, self.outputs))
            f.loop(0, "%rows", self._tile_rows, functools.partial(tile, result))

        def tile(result: str, first: Index) -> None:
            def copy_in(row: Index) -> None:
                source = f.address("%x", (first, self._inputs), (row, self._inputs))
                copy_row(f, source, caller.pointer(f, "x", row), self._inputs)

            def copy_out(row: Index) -> None:
                destination = f.address(result, (first, self.outputs), (row, self.outputs))
                copy_row(f, caller.pointer(f, "result", row), destination, self.outputs)

            # A short last tile computes on stale rows as well, but does not copy them out.
            count = f.integer("smin", f.integer("sub", "%rows", first), self._tile_rows)
            f.loop(0, count, 1, copy_in)
            for kernel in kernels:
                caller.call(f, kernel)
            f.loop(0, count, 1, copy_out)

        with flushing_denormals(f):
            f.loop(0, "%members", 1, member)
        caller.module.define(f, "forward")


compile_forward = functools.lru_cache(maxsize=32)(ForwardProgram)


class CompiledForward:
    """A function from C-ordered rows to (members, rows, outputs). Any thread may call it."""

    def __init__(
        self, forward: Forward, members: list[dict[str, Host]], shape: tuple[int, int]
    ) -> None:
        rows, self._inputs = shape
        self._forward = forward
        self._first_member = members[0]
        self._dtype = next(iter(members[0].values())).dtype
        self._threads = default_threads()
        self._row_work = len(members) * sum(array.size for array in members[0].values())
        self._programs: dict[int, ForwardProgram] = {}  # by tile; they all read the same weights
        layout = self._program(tile_for(rows)).caller.shared
        self._shared = aligned_zeros(len(members), layout.size, self._dtype)
        self._address = self._shared.ctypes.data
        for memory, parameters in zip(self._shared, members):
            for name, array in parameters.items():
                layout.slots[name].view(memory)[...] = array

    def __call__(self, x: Host) -> Host:
        tile = tile_for(len(x))
        program = self._program(tile)
        result = np.empty((len(self._shared), len(x), program.outputs), self._dtype)

        def run(first: int, rows: int) -> None:
            scratch = np.empty(program.caller.private.size + CACHE_LINE, self._dtype)
            private = round_up(scratch.ctypes.data, CACHE_LINE)
            part = x[first : first + rows]
            pointers = self._address, private, part.ctypes.data, result[:, first:].ctypes.data
            program.run(*pointers, len(result), len(part), len(x))

        threads = min(self._threads, len(x) * self._row_work // _THREAD_WORK)
        if threads < 2:
            run(0, len(x))
        else:
            share = round_up(ceil_div(len(x), threads), tile)
            calls = [functools.partial(run, first, share) for first in range(0, len(x), share)]
            ThreadPool(threads).run(calls)
        return result

    def _program(self, tile: int) -> ForwardProgram:
        if tile not in self._programs:
            shape = tile, self._inputs
            trace = trace_forward(self._forward, self._first_member, shape, self._dtype)
            self._programs[tile] = compile_forward(trace, host_target(self._dtype.itemsize))
        return self._programs[tile]
