"""A traced step as CUDA C source, with its launches and the layout of a member's memory.

A launch costs more than a small kernel's work, so kernels that don't depend on each other share
one, each with its own range of blocks. Members lie along the grid's second axis.
"""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpunn.engines.cuda.expressions import PRELUDE
from gpunn.engines.cuda.tasks import THREADS, Task, blocks_for, write_task
from gpunn.engines.trace.capture import StepTrace
from gpunn.engines.trace.fusion import Kernel, fuse, fuse_in_place
from gpunn.engines.trace.ir import SCALAR, Node, Shape, name_of, product_sizes

_ALIGNMENT = 64  # elements; at least the 256 bytes that cuBLAS likes
_BLAS_WORK = 2**28  # multiply-adds; from here, cuBLAS should repay the loss of the graph
_BLAS_DEPTH = 2**13  # our kernel does not split a long sum between blocks

# The C parameters of each kind of launch. `cursor` holds each member's step within the call.
PARAMETERS = {
    "gather": "real* arena, const real* x, const real* y, const real* weight, const int* order, "
    "const real* rates, const unsigned* keys, const int* cursor",
    "compute": "real* arena",
    "adjust": "real* arena, real* totals, int* cursor",
}


class Slot(NamedTuple):
    offset: int
    shape: Shape


@dataclass(frozen=True)
class Launch:
    name: str
    kind: str  # a key of PARAMETERS
    blocks: int


@dataclass(frozen=True)
class BlasProduct:
    left: Slot
    right: Slot
    out: Slot
    transposed: tuple[bool, bool]


class Program:
    """The order, keys and log of a call are laid out (steps, members, ...)."""

    def __init__(self, trace: StepTrace, members: int) -> None:
        self.trace, self._members, self._dtype = trace, members, trace.gradients.dtype
        self._sources = [PRELUDE.format(real="float" if self._dtype == "float32" else "double")]
        self.slots: dict[object, Slot] = {}
        self.size = 0
        kernels = fuse(trace.gradients)
        self._place(trace.variables | trace.rows)
        self._place({("copy", name): SCALAR for name in [*trace.scalars, "rate"]})
        self._place({name_of(node): node.shape for kernel in kernels for node in kernel.stores})

        self.gradients: list[Launch | BlasProduct] = [self._launch("gather", self._gather())]
        for level in _levels(kernels):
            self._add_level(level)
        changes = [self._task(k, [*trace.scalars, "rate"]) for k in fuse_in_place(trace.adjust)]
        self.adjust = self._launch("adjust", [*changes, self._log()])
        self.updates = {
            name: self._launch("compute", [self._task(k, ["rate"]) for k in fuse_in_place(graph)])
            for name, graph in trace.updates.items()
        }

    def source(self, size: int) -> str:
        """For members whose memory lies `size` elements apart."""
        return _indented("\n".join([f"#define MEMBER_SIZE {size}", *self._sources]))

    @property
    def uses_blas(self) -> bool:
        return any(isinstance(launch, BlasProduct) for launch in self.gradients)

    @property
    def launches(self) -> list[Launch]:
        every = [*self.gradients, self.adjust, *self.updates.values()]
        return [launch for launch in every if isinstance(launch, Launch)]

    def _place(self, shapes: Mapping[Any, Shape]) -> None:
        for key, shape in shapes.items():
            self.slots[key] = Slot(self.size, shape)
            self.size += blocks_for(shape[0] * shape[1], _ALIGNMENT) * _ALIGNMENT

    def _array(self, key: object) -> str:
        return f"(memory + {self.slots[key].offset})"

    def _task(
        self, kernel: Kernel, copied: Sequence[str] = (), *, head_is_stored: bool = False
    ) -> Task:
        def array(node: Node) -> str:
            is_copied = node.op == "input" and node.detail in copied
            return self._array(("copy", node.detail) if is_copied else name_of(node))

        return write_task(kernel, array, self._dtype, self._members, head_is_stored=head_is_stored)

    def _add_level(self, kernels: list[Kernel]) -> None:
        tasks = []
        for kernel in kernels:
            head = kernel.head if kernel.head and self._suits_blas(kernel.head) else None
            if head:
                left, right, out = (self.slots[name_of(n)] for n in (*head.args, kernel.stores[0]))
                self.gradients.append(BlasProduct(left, right, out, head.detail))
            if not (head and kernel.is_bare):
                tasks.append(self._task(kernel, head_is_stored=bool(head)))
        if tasks:
            self.gradients.append(self._launch("compute", tasks))

    def _suits_blas(self, head: Node) -> bool:
        if head.op != "matmul" or self._members > 1:  # cuBLAS would be a call for each member
            return False
        rows, columns, depth = product_sizes(head)
        return rows * columns * depth >= _BLAS_WORK or depth >= _BLAS_DEPTH

    def _launch(self, kind: str, tasks: list[Task]) -> Launch:
        name = f"{kind}{len(self._sources)}"
        ends = list(itertools.accumulate(task.blocks for task in tasks))
        branches = " else ".join(
            f"""if (blockIdx.x < {end}) {{
                const int block = blockIdx.x - {end - task.blocks};{task.code}
            }}"""
            for task, end in zip(tasks, ends)
        )
        self._sources.append(f"""
            extern "C" __global__ void __launch_bounds__({THREADS}) {name}({PARAMETERS[kind]}) {{
                __shared__ real shared[{max(1, *(task.shared for task in tasks))}];
                const int thread = threadIdx.x, member = blockIdx.y;
                real* const memory = arena + (size_t)member * MEMBER_SIZE;
                {branches}
            }}""")
        return Launch(name, kind, ends[-1])

    def _gather(self) -> list[Task]:
        """Copy in the batch, where an absent row is the first with no weight, and the scalars."""
        trace, tasks = self.trace, []
        step = f"((size_t)cursor[member] * {self._members} + member)"
        for name in "x", "y", "weight":
            batch, columns = trace.rows[name]
            value = f"{name}[(size_t)picked * {columns} + index % {columns}]"
            position = ""
            if name == "weight":
                value = f"batch[row] < 0 ? 0 : {value}"
                position = f"((unsigned*){self._array('position')})[row] = row;"
            code = f"""
                const size_t index = (size_t)block * {THREADS} + thread;
                if (index < {batch * columns}) {{
                    const int* const batch = order + {step} * {batch};
                    const int row = index / {columns};
                    const int picked = batch[row] >= 0 ? batch[row] : batch[0] >= 0 ? batch[0] : 0;
                    {self._array(name)}[index] = {value};
                    {position}
                }}"""
            tasks.append(Task(blocks_for(batch * columns), code))
        copies = [f"*{self._array(('copy', n))} = *{self._array(n)};" for n in trace.scalars]
        copies.append(f"*{self._array(('copy', 'rate'))} = rates[cursor[member]];")
        copies.append(f"*(unsigned*){self._array('key')} = keys[{step}];")
        return [*tasks, _on_one_thread(copies)]

    def _log(self) -> Task:
        totals = self.trace.totals
        entry = f"((size_t)cursor[member] * {self._members} + member) * {len(totals)}"
        lines = [f"totals[{entry} + {i}] = *{self._array(name)};" for i, name in enumerate(totals)]
        return _on_one_thread([*lines, "cursor[member] += 1;"])


def _on_one_thread(lines: list[str]) -> Task:
    return Task(1, "\n".join(["", "if (thread == 0) {", *lines, "}"]))


def _levels(kernels: list[Kernel]) -> list[list[Kernel]]:
    """Kernels grouped so that each needs only what earlier groups store."""
    ready_after: dict[Node, int] = {}
    levels: list[list[Kernel]] = []
    for kernel in kernels:
        level = max((ready_after.get(node, 0) for node in kernel.reads), default=0)
        if level == len(levels):
            levels.append([])
        levels[level].append(kernel)
        ready_after.update(dict.fromkeys(kernel.stores, level + 1))
    return levels


def _indented(source: str) -> str:
    """Lay the pieces out by their braces, for whoever reads a compiler's error."""
    lines, depth = [], 0
    for line in filter(None, map(str.strip, source.splitlines())):
        lines.append("    " * (depth - line.startswith("}")) + line)
        depth += line.count("{") - line.count("}")
    return "\n".join(lines) + "\n"


generate = functools.lru_cache(maxsize=32)(Program)
