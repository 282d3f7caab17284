"""A traced step as one LLVM module, with the layout of the memory that it works in.

One member's memory is its variables, followed by a private block for each shard.
"""

import functools
from collections.abc import Callable

from gpunn.engines.cpu.builder import Function, Index, Target
from gpunn.engines.cpu.caller import EXTRA_PARAMETERS, KernelCaller
from gpunn.engines.cpu.gather import call_field, write_gather
from gpunn.engines.cpu.kernels import write_update
from gpunn.engines.cpu.layout import CACHE_LINE, Slot, row_stride
from gpunn.engines.cpu.narrow import BY_ROW, NarrowBody
from gpunn.engines.cpu.runtime import flushing_denormals, write_worker
from gpunn.engines.cpu.sparse import RECORD_SIZE
from gpunn.engines.cpu.split import Split
from gpunn.engines.cpu.values import KernelBody
from gpunn.engines.trace.capture import StepTrace
from gpunn.engines.trace.fusion import Kernel, fuse, fuse_in_place
from gpunn.engines.trace.ir import SCALAR

TASK = ("i64 %memory", "i64 %call", "i64 %step", "i64 %task")  # the last is a shard, or a part


class Program:
    def __init__(self, trace: StepTrace, split: Split, target: Target) -> None:
        self.trace, self._split, self._target = trace, split, target
        self._caller = caller = KernelCaller(target, trace.variables, split.crew)
        self._shard = "%task" if split.shards > 1 else "0"
        kernels = [] if split.is_narrow else fuse(trace.gradients)
        for name in [*trace.scalars, "rate"]:
            caller.shared.place(("copy", name), SCALAR)
        if trace.is_sparse:
            caller.private.place("x", (split.rows, RECORD_SIZE))
        for name, (rows, columns) in (trace.rows | trace.sums).items():
            is_transposed = split.is_narrow and name in BY_ROW
            caller.private.place(name, (columns, rows) if is_transposed else (rows, columns))
        caller.place_arrays(kernels)
        self.size = caller.shared.size + split.shards * caller.private.size

        self._write_adjust()
        for name in trace.updates:
            self._write_update(name)
        phases = (self._write_for_crew if split.crew > 1 else self._write_for_shards)(kernels)
        write_worker(caller.module, [*phases, "adjust"], split.threads)
        library = caller.module.compiled()
        self.gradients = [library.function(phase, 4) for phase in phases]
        self.adjust, self.work = library.function("adjust", 4), library.function("work", 7)
        self.updates = {name: library.function(f"update_{name}", 4) for name in trace.updates}

    def slot(self, key: object, shard: int = 0) -> Slot:
        """Where an array lies in a member's memory."""
        shared, private = self._caller.shared, self._caller.private
        if key in shared.slots:
            return shared.slots[key]
        slot = private.slots[key]
        return Slot(shared.size + shard * private.size + slot.offset, slot.shape, slot.stride)

    def _task(self, name: str, write: Callable[[Function], None], owner: str = "0") -> str:
        """Define a function of TASK, which works in the private block of shard `owner`."""
        f, caller = Function(self._caller.module, *TASK), self._caller
        f.do("%shared = inttoptr i64 %memory to ptr")
        start = f.integer("add", f.integer("mul", owner, caller.private.size), caller.shared.size)
        f.do(f"%private = getelementptr {self._target.real}, ptr %shared, i64 {start}")
        with flushing_denormals(f):
            write(f)
        return caller.module.define(f, name)

    def _write_for_shards(self, kernels: list[Kernel]) -> list[str]:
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

        return [self._task("gradients", write, owner=self._shard)]

    def _write_for_crew(self, kernels: list[Kernel]) -> list[str]:
        def begin(f: Function) -> None:
            self._copy_scalars(f)
            self._gather(f, "0")

        return [self._task("begin", begin)] + [
            self._task(f"phase{index}", functools.partial(self._caller.call, kernel=kernel))
            for index, kernel in enumerate(kernels)
        ]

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
        """Update this task's share of the kernel's arrays, in whole cache lines."""
        caller, shards = self._caller, self._split.shards
        body = KernelBody(caller.module, kernel)
        body.f.parameters += ["i64 %from", "i64 %to"]
        write_update(body, shards, caller.private.size)
        keys = [
            ("copy", node.detail) if node.op == "input" and node.detail in copied else node.detail
            for node in body.buffers
        ]

        size = kernel.shape[0] * row_stride(kernel.shape[1], self._target)
        line = CACHE_LINE // self._target.itemsize
        with f.share(size, line, "%task", self._split.threads) as (start, stop):
            pointers = ", ".join(f"ptr {caller.pointer(f, key)}" for key in keys)
            f.do(f"call void @{caller.module.define(body.f)}({pointers}, i64 {start}, i64 {stop})")

    def _log_totals(self, f: Function) -> None:
        real, totals = self._target.real, self.trace.totals
        for index, name in enumerate(totals):
            total = "-0.0"
            for shard in range(self._split.shards):
                part = f.address("%shared", (Index("0", self.slot(name, shard).offset), 1))
                total = f.get(f"fadd {real} {total}, {f.load(part, real)}")
            place = (Index("%step"), len(totals)), (Index("0", index), 1)
            f.store(total, f.address(call_field(f, "log"), *place), real)


@functools.lru_cache(maxsize=32)
def compile_step(trace: StepTrace, split: Split, target: Target) -> Program:
    return Program(trace, split, target)
