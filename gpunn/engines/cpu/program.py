"""A traced step as one LLVM module, with the layout of the memory that it works in.

One member's memory is its variables, followed by a private block for each shard.
"""

import functools
from collections.abc import Callable

from gpunn.engines.cpu.bfloat16 import is_rounded
from gpunn.engines.cpu.builder import ZERO, Function, Index, Range, Target
from gpunn.engines.cpu.caller import EXTRA_PARAMETERS, KernelCaller
from gpunn.engines.cpu.gather import call_field, write_gather
from gpunn.engines.cpu.layout import CACHE_LINE, Slot, row_stride
from gpunn.engines.cpu.narrow import BY_ROW, NarrowBody
from gpunn.engines.cpu.runtime import TASK, flushing_denormals, write_worker
from gpunn.engines.cpu.sparse import RECORD_SIZE
from gpunn.engines.cpu.split import Split
from gpunn.engines.cpu.sums import Parts, merging, squaring, write_table_update, write_update
from gpunn.engines.cpu.values import KernelBody
from gpunn.engines.trace.capture import IDS, SUM, VALUES, StepTrace
from gpunn.engines.trace.fusion import Kernel, fuse, fuse_in_place
from gpunn.engines.trace.ir import SCALAR, Node
from gpunn.interface import SQUARED_NORM

_NORM = SUM + SQUARED_NORM


class Program:
    def __init__(self, trace: StepTrace, split: Split, target: Target) -> None:
        self.trace, self._split, self._target = trace, split, target
        self._caller = caller = KernelCaller(target, trace.variables, split.crew)
        self._shard = "%task" if split.shards > 1 else "0"
        kernels = [] if split.is_narrow else fuse(trace.gradients)
        is_mixed = any(is_rounded(kernel.head, target) for kernel in kernels)
        self.precision = "mixed" if is_mixed else "full"
        for name in [*trace.scalars, "rate"]:
            caller.shared.place(("copy", name), SCALAR)
        self._place_for_sums()
        if trace.is_sparse:
            caller.private.place("x", (split.rows, RECORD_SIZE))
        for name, (rows, columns) in (trace.rows | trace.sums).items():
            is_transposed = split.is_narrow and name in BY_ROW
            caller.private.place(name, (columns, rows) if is_transposed else (rows, columns))
        caller.place_arrays(kernels)
        self.size = caller.shared.size + split.shards * caller.private.size

        phases = ["gradients"]
        if split.crew > 1:  # its threads wait for each other after every kernel
            phases = [f"phase{index}" for index in range(1 + len(kernels))]
        library = caller.module.library((trace.text, split), lambda: self._write(phases, kernels))
        self.gradients = [library.function(phase, 4) for phase in phases]
        self.adjust, self.work = library.function("adjust", 4), library.function("work", 8)
        self.updates = {name: library.function(f"update_{name}", 4) for name in trace.updates}

    def slot(self, key: object, shard: int = 0) -> Slot:
        """Where an array lies in a member's memory."""
        shared, private = self._caller.shared, self._caller.private
        if key in shared.slots:
            return shared.slots[key]
        slot = private.slots[key]
        return Slot(shared.size + shard * private.size + slot.offset, slot.shape, slot.stride)

    def _write(self, phases: list[str], kernels: list[Kernel]) -> None:
        self._write_adjust()
        for name in self.trace.updates:
            self._write_update(name)
        (self._write_for_crew if self._split.crew > 1 else self._write_for_shards)(phases, kernels)
        needs_all_sums = self.trace.measures or self.trace.tables
        between = [self._task("between", self._write_between)] if needs_all_sums else []
        write_worker(self._caller.module, [*phases, *between, "adjust"], self._split.threads)

    def _task(self, name: str, write: Callable[[Function], None], owner: str = "0") -> str:
        """Define a function of TASK, which works in the private block of shard `owner`."""
        f, caller = Function(self._caller.module, *TASK), self._caller
        f.do("%shared = inttoptr i64 %memory to ptr")
        start = f.integer("add", f.integer("mul", owner, caller.private.size), caller.shared.size)
        f.do(f"%private = getelementptr {self._target.real}, ptr %shared, i64 {start}")
        with flushing_denormals(f):
            write(f)
        return caller.module.define(f, name)

    def _write_for_shards(self, phases: list[str], kernels: list[Kernel]) -> None:
        passes = self._split.passes

        def one_pass(f: Function, index: Index) -> None:
            self._gather(f, f.integer("add", f.integer("mul", self._shard, passes), index))
            again = f.integer("icmp ne", index, 0) if passes > 1 else ""
            if self._split.is_narrow:
                body = NarrowBody(f.module, self.trace, accumulates=passes > 1)
                body.write()
                body.f.parameters += EXTRA_PARAMETERS
                self._caller.invoke(f, body.f, body.buffers, again)
            for kernel in kernels:
                self._caller.call(f, kernel, again=again)

        def write(f: Function) -> None:
            self._copy_scalars(f)
            f.loop(0, passes, 1, functools.partial(one_pass, f))

        self._task(phases[0], write, owner=self._shard)

    def _write_for_crew(self, phases: list[str], kernels: list[Kernel]) -> None:
        def begin(f: Function) -> None:
            self._copy_scalars(f)
            self._gather(f, "0")

        self._task(phases[0], begin)
        for phase, kernel in zip(phases[1:], kernels, strict=True):
            self._task(phase, functools.partial(self._caller.call, kernel=kernel))

    def _copy_scalars(self, f: Function) -> None:
        """Copy in this step's key, and the scalars that `adjust` will read."""
        pointer, real, step = self._caller.pointer, self._target.real, (Index("%step"), 1)
        key = f.load(f.address(call_field(f, "keys"), step, element="i32"), "i32")
        f.store(key, pointer(f, "key"), "i32")
        with f.when(f.integer("icmp eq", "%task", 0)):
            sources = {name: pointer(f, name) for name in self.trace.scalars}
            sources["rate"] = f.address(call_field(f, "rates"), step)
            for name, source in sources.items():
                f.store(f.load(source, real), pointer(f, ("copy", name)), real)

    def _gather(self, f: Function, part: str) -> None:
        split = self._split
        gather = functools.partial(write_gather, f, self._caller, self.trace, split.batch, part)
        # A batch that is the same at every step need be copied only once, if it stays whole.
        step = "%step" if split.passes == 1 else 0
        moves = f.integer("icmp ne", call_field(f, "order_stride", "i64"), 0)
        with f.when(f.get(f"or i1 {moves}, {f.integer('icmp eq', step, 0)}")):
            gather(transposed=split.is_narrow)

    def _place_for_sums(self) -> None:
        trace, shared = self.trace, self._caller.shared
        shared.place(_NORM, (self._split.threads, CACHE_LINE))  # a part for each task
        rows, words = self._split.rows * self._split.shards, 8 // self._target.itemsize
        for name in trace.tables:
            levels, width = trace.variables[name]
            shared.place(SUM + name, (rows, width))
            lists = {"ids": (rows + 1) * words, "count": words, "places": levels}
            for kind, length in lists.items():
                shared.place((kind, name), (1, length), spare_rows=0)

    def _write_between(self, f: Function) -> None:
        """What needs every shard's sums, and is needed by all of `adjust`."""
        trace, caller, threads = self.trace, self._caller, self._split.threads
        total = caller.pointer(f, _NORM, Index("%task"))
        f.store("zeroinitializer", total)

        def add_squares(name: str, columns: int, rows: Range) -> None:
            function = squaring(caller.module, columns, self._parts_of(name))
            f.call(function, caller.pointer(f, name), total, *rows)

        for name, (rows, columns) in trace.gradient_shapes.items() if trace.measures else ():
            with f.share(rows, 1, "%task", threads) as own:
                add_squares(name, columns, own)
        for index, name in enumerate(trace.tables):
            with f.when(f.integer("icmp eq", "%task", index % threads)):
                count = self._merge(f, name)
                if trace.measures:
                    with f.when(f.integer("icmp sgt", count, 0)):
                        add_squares(SUM + name, trace.variables[name][1], (0, count))

    def _merge(self, f: Function, table: str) -> str:
        """Add a table's gradient up by id, and return how many ids there were."""
        caller, (levels, width) = self._caller, self.trace.variables[table]
        keys = SUM + table, ("ids", table), ("count", table), ("places", table)
        merged, ids, count, places = (caller.pointer(f, key) for key in keys)
        function = merging(caller.module, (self._split.rows, width), levels)
        f.store("0", count, "i64")
        for shard in range(self._split.shards):
            own = (self._in_shard(f, prefix + table, shard) for prefix in (VALUES, IDS))
            f.call(function, *own, merged, ids, count, places)
        return f.load(count, "i64")

    def _write_adjust(self) -> None:
        def write(f: Function) -> None:
            for kernel in fuse_in_place(self.trace.adjust):
                self._update_share(f, kernel, copied=[*self.trace.scalars, "rate"])
            with f.when(f.integer("icmp eq", "%task", 0)):
                self._log_totals(f)

        self._task("adjust", write)

    def _write_update(self, name: str) -> None:
        def write(f: Function) -> None:
            for kernel in fuse_in_place(self.trace.updates[name]):
                self._update_share(f, kernel, copied=["rate"])

        self._task(f"update_{name}", write)

    def _update_share(self, f: Function, kernel: Kernel, copied: list[str]) -> None:
        """Update this task's share of the arrays' cache lines, or of a table's ids."""
        caller, threads = self._caller, self._split.threads
        body = KernelBody(caller.module, kernel)
        keys = [
            ("copy", node.detail) if node.op == "input" and node.detail in copied else node.detail
            for node in body.buffers
        ]
        pointers = [caller.pointer(f, key) for key in keys]

        def parts_of(node: Node) -> Parts:
            return self._parts_of(node.detail)

        tables = {SUM + name: name for name in self.trace.tables}
        if merged := next((node for node in kernel.loads if node.detail in tables), None):
            write_table_update(body, parts_of, merged)
            ids, count = (caller.pointer(f, (k, tables[merged.detail])) for k in ("ids", "count"))
            with f.share_of(f.load(count, "i64"), "%task", threads) as own:
                f.call(body.f, *pointers, *own, ids)
            return
        write_update(body, parts_of)
        size = kernel.shape[0] * row_stride(kernel.shape[1], self._target)
        with f.share(size, CACHE_LINE // self._target.itemsize, "%task", threads) as own:
            f.call(body.f, *pointers, *own)

    def _parts_of(self, name: str) -> Parts:
        if name == _NORM:
            return Parts(self._split.threads, self._caller.shared.slots[name].stride)
        is_by_shard = name in self.trace.sums
        return Parts(self._split.shards, self._caller.private.size) if is_by_shard else Parts()

    def _in_shard(self, f: Function, key: object, shard: int) -> str:
        return f.address("%shared", (ZERO.plus(self.slot(key, shard).offset), 1))

    def _log_totals(self, f: Function) -> None:
        totals, vector = self.trace.totals, self._target.vector()
        for index, name in enumerate(totals):
            total = self._parts_of(name).total(f, self._in_shard(f, name, 0), f.broadcast)
            place = (Index("%step"), len(totals)), (Index("0", index), 1)
            number = f.get(f"extractelement {vector} {total}, i32 0")
            f.store(number, f.address(call_field(f, "log"), *place), self._target.real)


@functools.lru_cache(maxsize=32)
def compile_step(trace: StepTrace, split: Split, target: Target) -> Program:
    return Program(trace, split, target)
