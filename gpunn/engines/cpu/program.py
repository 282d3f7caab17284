"""A traced step as one LLVM module, with the layout of the memory that it works in.

One member's memory is its variables, followed by a private block for each shard. A step is a list
of phases, and its threads wait for each other after every phase.
"""

import functools
from collections.abc import Callable

from gpunn.engines.cpu.bfloat16 import is_rounded
from gpunn.engines.cpu.builder import ZERO, Function, Index, Range, Target
from gpunn.engines.cpu.caller import EXTRA_PARAMETERS, KernelCaller
from gpunn.engines.cpu.gather import call_field, write_gather
from gpunn.engines.cpu.layout import CACHE_LINE, Slot, cache_line_elements, row_stride
from gpunn.engines.cpu.narrow import NarrowBody
from gpunn.engines.cpu.runtime import TASK, WORK_PARAMETERS, flushing_denormals, write_worker
from gpunn.engines.cpu.sparse import RECORD_SIZE
from gpunn.engines.cpu.split import Split
from gpunn.engines.cpu.sums import (
    Addends,
    merge_function,
    squares_function,
    write_table_update,
    write_update,
)
from gpunn.engines.cpu.values import KernelBody
from gpunn.engines.trace.capture import IDS, ROW_INPUTS, SUM, VALUES, StepTrace
from gpunn.engines.trace.fusion import Kernel, fuse, fuse_in_place
from gpunn.engines.trace.ir import SCALAR, Node
from gpunn.interface import SQUARED_NORM

_NORM = SUM + SQUARED_NORM


class Program:
    """A compiled step. `work` takes whole steps, and the other functions each run one task."""

    def __init__(self, trace: StepTrace, split: Split, target: Target) -> None:
        self.trace = trace
        self._split = split
        self._target = target
        self._caller = caller = KernelCaller(target, trace.variables, split.parts)
        kernels = [] if split.is_narrow else fuse(trace.gradients)
        is_mixed = any(is_rounded(kernel.head, target) for kernel in kernels)
        self.precision = "mixed" if is_mixed else "full"

        self._place_shared_arrays()
        self._place_private_arrays(kernels)
        self.size = caller.shared.size + split.shards * caller.private.size

        phases = ["gradients"]
        if split.parts > 1:  # gathering is a phase, and so is each kernel
            phases = [f"phase{index}" for index in range(1 + len(kernels))]
        library = caller.module.library((trace.text, split), lambda: self._write(phases, kernels))
        self.work = library.function("work", len(WORK_PARAMETERS))
        self.gradients = [library.function(phase, len(TASK)) for phase in phases]
        self.adjust = library.function("adjust", len(TASK))
        self.updates = {
            name: library.function(f"update_{name}", len(TASK)) for name in trace.updates
        }

    def slot(self, key: object, shard: int = 0) -> Slot:
        """Find an array in a member's memory."""
        shared = self._caller.shared
        private = self._caller.private
        if key in shared.slots:
            return shared.slots[key]
        slot = private.slots[key]
        return Slot(shared.size + shard * private.size + slot.offset, slot.shape, slot.stride)

    # Memory

    def _place_shared_arrays(self) -> None:
        trace = self.trace
        shared = self._caller.shared
        for name in [*trace.scalars, "rate"]:
            shared.place(("copy", name), SCALAR)
        shared.place(_NORM, (self._split.threads, CACHE_LINE))  # each task adds into its own row
        batch_rows = self._split.rows * self._split.shards
        int64_size = 8 // self._target.itemsize  # in elements
        for name in trace.tables:  # `merge_function` explains these arrays
            table_rows, width = trace.variables[name]
            shared.place(SUM + name, (batch_rows, width))
            shared.place(("ids", name), (1, (batch_rows + 1) * int64_size), spare_rows=0)
            shared.place(("count", name), (1, int64_size), spare_rows=0)
            shared.place(("places", name), (1, table_rows), spare_rows=0)

    def _place_private_arrays(self, kernels: list[Kernel]) -> None:
        private = self._caller.private
        if self.trace.is_sparse:
            private.place("x", (self._split.rows, RECORD_SIZE))
        for name, (rows, columns) in (self.trace.rows | self.trace.sums).items():
            is_transposed = self._split.is_narrow and name in ROW_INPUTS
            private.place(name, (columns, rows) if is_transposed else (rows, columns))
        self._caller.place_arrays(kernels)

    def _addends_of(self, name: str) -> Addends:
        if name == _NORM:
            return Addends(self._split.threads, self._caller.shared.slots[name].stride)
        if name in self.trace.sums:
            return Addends(self._split.shards, self._caller.private.size)
        return Addends()

    def _in_shard(self, f: Function, key: object, shard: int) -> str:
        return f.element_address("%shared", self.slot(key, shard).offset)

    # The module

    def _write(self, gradient_phases: list[str], kernels: list[Kernel]) -> None:
        self._define_task("adjust", self._write_adjust)
        for name in self.trace.updates:
            self._define_task(f"update_{name}", functools.partial(self._write_update, name))
        if self._split.parts > 1:
            self._define_split_kernels(gradient_phases, kernels)
        else:
            self._define_shard(gradient_phases[0], kernels)
        phases = list(gradient_phases)
        if self.trace.needs_norm or self.trace.tables:
            phases.append(self._define_task("between", self._write_merge_and_norm))
        write_worker(self._caller.module, [*phases, "adjust"], self._split.threads)

    def _define_task(self, name: str, write: Callable[[Function], None], shard: str = "0") -> str:
        """Define a function of TASK, which works in the private block of `shard`."""
        caller = self._caller
        f = Function(caller.module, *TASK)
        f.emit("%shared = inttoptr i64 %memory to ptr")
        start = f.integer("add", f.integer("mul", shard, caller.private.size), caller.shared.size)
        f.emit(f"%private = getelementptr {self._target.real}, ptr %shared, i64 {start}")
        with flushing_denormals(f):
            write(f)
        return caller.module.define(f, name)

    # The first half of a step

    def _define_shard(self, name: str, kernels: list[Kernel]) -> None:
        """Define one phase, in which each task computes the whole gradient of its shard."""
        passes = self._split.passes
        shard = "%task" if self._split.shards > 1 else "0"

        def one_pass(f: Function, index: Index) -> None:
            self._gather(f, f.integer("add", f.integer("mul", shard, passes), index))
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

        self._define_task(name, write, shard)

    def _define_split_kernels(self, phases: list[str], kernels: list[Kernel]) -> None:
        """Define a phase for gathering and one for each kernel. Each task does a part of it."""

        def gather(f: Function) -> None:
            self._copy_scalars(f)
            self._gather(f, "0")

        self._define_task(phases[0], gather)
        for phase, kernel in zip(phases[1:], kernels, strict=True):
            self._define_task(phase, functools.partial(self._caller.call, kernel=kernel))

    def _copy_scalars(self, f: Function) -> None:
        """Copy in this step's key, and the scalars that `adjust` will read."""
        pointer = self._caller.pointer
        real = self._target.real
        step = Index("%step")
        key = f.load_element(call_field(f, "keys"), step, "i32")
        f.store(key, pointer(f, "key"), "i32")
        with f.when(f.integer("icmp eq", "%task", 0)):
            sources = {name: pointer(f, name) for name in self.trace.scalars}
            sources["rate"] = f.element_address(call_field(f, "rates"), step)
            for name, source in sources.items():
                f.store(f.load(source, real), pointer(f, ("copy", name)), real)

    def _gather(self, f: Function, pass_number: str) -> None:
        split = self._split
        # If every step has the same batch, only the first copies it. But with several passes, each
        # overwrites the one before, so every step counts as the first.
        step = "%step" if split.passes == 1 else 0
        batch_changes = f.integer("icmp ne", call_field(f, "order_stride", "i64"), 0)
        is_first_step = f.integer("icmp eq", step, 0)
        with f.when(f.assign(f"or i1 {batch_changes}, {is_first_step}")):
            write_gather(
                f, self._caller, self.trace, split.batch, pass_number, transposed=split.is_narrow
            )

    # Between the halves

    def _write_merge_and_norm(self, f: Function) -> None:
        """Merge the tables' gradients, and sum the squares. Both need every shard's sums."""
        trace = self.trace
        caller = self._caller
        threads = self._split.threads
        total = caller.pointer(f, _NORM, Index("%task"))
        f.store("zeroinitializer", total)

        def add_squares(name: str, columns: int, rows: Range) -> None:
            function = squares_function(caller.module, columns, self._addends_of(name))
            f.call(function, caller.pointer(f, name), total, *rows)

        if trace.needs_norm:
            for name, (rows, columns) in trace.gradient_shapes.items():
                with f.share(rows, 1, "%task", threads) as task_rows:
                    add_squares(name, columns, task_rows)
        for index, name in enumerate(trace.tables):
            with f.when(f.integer("icmp eq", "%task", index % threads)):
                count = self._merge(f, name)
                if trace.needs_norm:
                    with f.when(f.integer("icmp sgt", count, 0)):
                        add_squares(SUM + name, trace.variables[name][1], (0, count))

    def _merge(self, f: Function, table: str) -> str:
        """Add a table's gradient up by id, and return how many ids there were."""
        caller = self._caller
        table_rows, width = self.trace.variables[table]
        merged = caller.pointer(f, SUM + table)
        ids = caller.pointer(f, ("ids", table))
        count = caller.pointer(f, ("count", table))
        places = caller.pointer(f, ("places", table))
        function = merge_function(caller.module, (self._split.rows, width), table_rows)
        f.store("0", count, "i64")
        for shard in range(self._split.shards):
            shard_values = self._in_shard(f, VALUES + table, shard)
            shard_ids = self._in_shard(f, IDS + table, shard)
            f.call(function, shard_values, shard_ids, merged, ids, count, places)
        return f.load(count, "i64")

    # The second half of a step, and updates between steps

    def _write_adjust(self, f: Function) -> None:
        for kernel in fuse_in_place(self.trace.adjust):
            self._update_share(f, kernel, copied=[*self.trace.scalars, "rate"])
        with f.when(f.integer("icmp eq", "%task", 0)):
            self._log_totals(f)

    def _write_update(self, name: str, f: Function) -> None:
        for kernel in fuse_in_place(self.trace.updates[name]):
            self._update_share(f, kernel, copied=["rate"])

    def _update_share(self, f: Function, kernel: Kernel, copied: list[str]) -> None:
        """Update this task's share of the arrays. Inputs in `copied` are read from their copies."""
        body = KernelBody(self._caller.module, kernel)

        def pointer(node: Node) -> str:
            is_copied = node.op == "input" and node.detail in copied
            return self._caller.pointer(f, ("copy", node.detail) if is_copied else node.detail)

        pointers = [pointer(node) for node in body.buffers]
        table_sums = [SUM + table for table in self.trace.tables]
        merged = next((node for node in kernel.loads if node.detail in table_sums), None)
        if merged is None:
            self._update_dense(f, body, pointers)
        else:
            self._update_table(f, body, pointers, merged)

    def _update_dense(self, f: Function, body: KernelBody, pointers: list[str]) -> None:
        """Tasks take whole cache lines, so that no two of them write to the same one."""
        write_update(body, self._addends_of)
        rows, columns = body.kernel.shape
        size = rows * row_stride(columns, self._target)
        line = cache_line_elements(self._target)
        with f.share(size, line, "%task", self._split.threads) as elements:
            f.call(body.f, *pointers, *elements)

    def _update_table(
        self, f: Function, body: KernelBody, pointers: list[str], merged: Node
    ) -> None:
        write_table_update(body, self._addends_of, merged)
        table = merged.detail.removeprefix(SUM)
        ids = self._caller.pointer(f, ("ids", table))
        count = f.load(self._caller.pointer(f, ("count", table)), "i64")
        with f.share_of(count, "%task", self._split.threads) as entries:
            f.call(body.f, *pointers, *entries, ids)

    def _log_totals(self, f: Function) -> None:
        totals = self.trace.totals
        for index, name in enumerate(totals):
            total = self._addends_of(name).total(f, self._in_shard(f, name, 0), f.broadcast)
            number = f.first_lane(total)
            log = call_field(f, "log")
            entry = f.address(log, (Index("%step"), len(totals)), (ZERO.plus(index), 1))
            f.store(number, entry, self._target.real)


@functools.lru_cache(maxsize=32)
def compile_step(trace: StepTrace, split: Split, target: Target) -> Program:
    return Program(trace, split, target)
