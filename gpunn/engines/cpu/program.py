"""A traced step as one LLVM module, with the layout of the memory that it works in.

One member's memory is its variables, followed by a private block for each shard.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from gpunn.engines.cpu.builder import Function, Index, Target
from gpunn.engines.cpu.caller import EXTRA_PARAMETERS, KernelCaller
from gpunn.engines.cpu.gather import call_field, write_gather
from gpunn.engines.cpu.kernels import write_update
from gpunn.engines.cpu.layout import CACHE_LINE, Slot, row_stride
from gpunn.engines.cpu.narrow import BY_ROW, NarrowBody
from gpunn.engines.cpu.runtime import (
    flushing_denormals,
    write_worker,
)
from gpunn.engines.cpu.values import KernelBody
from gpunn.engines.trace.capture import StepTrace
from gpunn.engines.trace.fusion import Kernel, fuse, fuse_in_place
from gpunn.engines.trace.ir import SCALAR, name_of

TASK = ("i64 %memory", "i64 %call", "i64 %step", "i64 %shard")


@dataclass(frozen=True)
class Split:
    """A batch goes to `shards` threads, each of which takes its rows in `passes` passes."""

    batch: int
    shards: int
    passes: int
    rows: int  # in each pass; any beyond the batch are absent
    style: Literal["narrow", "tiled", "blas"]


class BlasProduct(NamedTuple):
    left: Slot
    right: Slot
    out: Slot
    transposed: tuple[bool, bool]


class Program:
    def __init__(self, trace: StepTrace, split: Split, target: Target) -> None:
        self.trace, self._split, self._target = trace, split, target
        self._caller = caller = KernelCaller(target, trace.variables)
        is_narrow = split.style == "narrow"
        kernels = [] if is_narrow else fuse(trace.gradients)
        for name in [*trace.scalars, "rate"]:
            caller.shared.place(("copy", name), SCALAR)
        for name, (rows, columns) in (trace.rows | trace.sums).items():
            is_transposed = is_narrow and name in BY_ROW
            caller.private.place(name, (columns, rows) if is_transposed else (rows, columns))
        caller.place_arrays(kernels)
        self.size = caller.shared.size + split.shards * caller.private.size

        self._write_adjust()
        for name in trace.updates:
            self._write_update(name)
        if split.style == "blas":
            launches = self._write_launches(kernels)
        else:
            self._write_gradients(kernels)
            write_worker(caller.module, split.shards)
            launches = ["gradients"]
        library = caller.module.compiled()
        self.launches = [library.function(x, 4) if isinstance(x, str) else x for x in launches]
        self.adjust = library.function("adjust", 4)
        self.updates = {name: library.function(f"update_{name}", 4) for name in trace.updates}
        self.work = None if split.style == "blas" else library.function("work", 6)

    def slot(self, key: object, shard: int = 0) -> Slot:
        """Where an array lies in a member's memory."""
        shared, private = self._caller.shared, self._caller.private
        if key in shared.slots:
            return shared.slots[key]
        slot = private.slots[key]
        return Slot(shared.size + shard * private.size + slot.offset, slot.shape, slot.stride)

    def _task(self, name: str, write: Callable[[Function], None], owner: str = "%shard") -> str:
        """Define a function of TASK, which works in the private block of shard `owner`."""
        f, caller = Function(self._caller.module, *TASK), self._caller
        f.do("%shared = inttoptr i64 %memory to ptr")
        start = f.integer("add", f.integer("mul", owner, caller.private.size), caller.shared.size)
        f.do(f"%private = getelementptr {self._target.real}, ptr %shared, i64 {start}")
        with flushing_denormals(f):
            write(f)
        return caller.module.define(f, name)

    def _write_gradients(self, kernels: list[Kernel]) -> None:
        passes = self._split.passes

        def one_pass(f: Function, index: Index) -> None:
            self._gather(f, f.integer("add", f.integer("mul", "%shard", passes), index))
            again = f.integer("icmp ne", index, 0) if passes > 1 else ""
            if self._split.style == "narrow":
                body = NarrowBody(f.module, self.trace, accumulates=passes > 1)
                body.write()
                body.f.parameters += EXTRA_PARAMETERS
                self._caller.invoke(f, body.f, body.buffers, again)
            for kernel in kernels:
                self._caller.call(f, kernel, again=again)

        def write(f: Function) -> None:
            self._copy_scalars(f)
            f.loop(0, passes, 1, functools.partial(one_pass, f))

        self._task("gradients", write)

    def _write_launches(self, kernels: list[Kernel]) -> list[str | BlasProduct]:
        def begin(f: Function) -> None:
            self._copy_scalars(f)
            self._gather(f, "0")

        launches: list[str | BlasProduct] = [self._task("begin", begin)]
        for index, kernel in enumerate(kernels):
            head = kernel.head if kernel.head and kernel.head.op == "matmul" else None
            if head:
                left, right, out = (self.slot(name_of(n)) for n in (*head.args, kernel.stores[0]))
                launches.append(BlasProduct(left, right, out, head.detail))
            if not (head and kernel.is_bare):
                call = functools.partial(
                    self._caller.call, kernel=kernel, head_is_stored=bool(head)
                )
                launches.append(self._task(f"part{index}", call))
        return launches

    def _copy_scalars(self, f: Function) -> None:
        """Copy in this step's key, and the scalars that `adjust` will read."""
        pointer, real, step = self._caller.pointer, self._target.real, (Index("%step"), 1)
        key = f.load(f.address(call_field(f, "keys"), step, element="i32"), "i32")
        f.store(key, pointer(f, "key"), "i32")
        with f.when(f.integer("icmp eq", "%shard", 0)):
            sources = {name: pointer(f, name) for name in self.trace.scalars}
            sources["rate"] = f.address(call_field(f, "rates"), step)
            for name, source in sources.items():
                f.store(f.load(source, real), pointer(f, ("copy", name)), real)

    def _gather(self, f: Function, part: str) -> None:
        split = self._split
        gather = functools.partial(
            write_gather, f, self._caller, self.trace.rows, split.batch, part
        )
        # A batch that is the same at every step need be copied only once, if it stays whole.
        step = "%step" if split.passes == 1 else 0
        moves = f.integer("icmp ne", call_field(f, "order_stride", "i64"), 0)
        with f.when(f.get(f"or i1 {moves}, {f.integer('icmp eq', step, 0)}")):
            gather(transposed=split.style == "narrow")

    def _write_adjust(self) -> None:
        def write(f: Function) -> None:
            for kernel in fuse_in_place(self.trace.adjust):
                self._update_share(f, kernel, copied=[*self.trace.scalars, "rate"])
            with f.when(f.integer("icmp eq", "%shard", 0)):
                self._log_totals(f)

        self._task("adjust", write, owner="0")

    def _write_update(self, name: str) -> None:
        def write(f: Function) -> None:
            for kernel in fuse_in_place(self.trace.updates[name]):
                self._update_share(f, kernel, copied=["rate"])

        self._task(f"update_{name}", write, owner="0")

    def _update_share(self, f: Function, kernel: Kernel, copied: list[str]) -> None:
        """Update this shard's share of the kernel's arrays, in whole cache lines."""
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
        share = -(-size // (shards * line)) * line
        start = f.integer("mul", "%shard", share)
        stop = f.integer("smin", f.integer("add", start, share), size)
        with f.when(f.integer("icmp slt", start, stop)):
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
