"""The kernels of one module, and the memory that they pass arrays through."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass, field

from gpunn.engines.cpu.builder import ZERO, Function, Index, Module, Target
from gpunn.engines.cpu.kernels import write_kernel
from gpunn.engines.cpu.layout import Layout
from gpunn.engines.cpu.products import workspace_shape
from gpunn.engines.cpu.values import KernelBody
from gpunn.engines.trace.fusion import Kernel
from gpunn.engines.trace.ir import SCALAR, Node, Shape, name_of

EXTRA_PARAMETERS = ["ptr %workspace", "i1 %again"]  # of a kernel, after its buffers


class KernelCaller:
    """Writes calls to kernels, and gives a place in memory to each array that they store."""

    def __init__(self, target: Target, variables: dict[str, Shape]) -> None:
        self.module, self.target = Module(target), target
        self.shared, self.private = Layout(target), Layout(target)
        for name, shape in variables.items():
            self.shared.place(name, shape)

    def place_arrays(self, kernels: list[Kernel]) -> None:
        for kernel in kernels:
            for node in (*kernel.reads, *kernel.stores):
                if name_of(node) not in self.shared.slots:
                    self.private.place(name_of(node), node.shape)
        heads = [kernel.head for kernel in kernels if kernel.head and kernel.head.op == "matmul"]
        shapes = [workspace_shape(head, self.target) for head in heads]
        self.private.place("workspace", max(shapes, default=SCALAR))

    def pointer(self, f: Function, key: object, row: Index = ZERO) -> str:
        """An array's row, in a function that has `%shared` and `%private` pointers."""
        is_shared = key in self.shared.slots
        slot = (self.shared if is_shared else self.private).slots[key]
        base = "%shared" if is_shared else "%private"
        return f.address(base, (row, slot.stride), (Index("0", slot.offset), 1))

    def call(
        self, f: Function, kernel: Kernel, *, again: str = "", head_is_stored: bool = False
    ) -> None:
        function = _written(_Alike(kernel.form, kernel), self.target, bool(again), head_is_stored)
        self.module.declarations |= function.module.declarations
        self.invoke(f, function, kernel.buffers, again)

    def invoke(self, f: Function, function: Function, buffers: list[Node], again: str) -> None:
        keys = [*map(name_of, buffers), "workspace"]
        pointers = ", ".join(f"ptr {self.pointer(f, key)}" for key in keys)
        f.do(f"call void @{self.module.define(function)}({pointers}, i1 {again or 0})")


@dataclass(frozen=True)
class _Alike:
    """A kernel that is equal to every other of its form."""

    form: Hashable
    kernel: Kernel = field(compare=False)


@functools.lru_cache(maxsize=256)
def _written(alike: _Alike, target: Target, accumulates: bool, head_is_stored: bool) -> Function:
    """Writing a kernel's text takes about as long as compiling it."""
    body = KernelBody(Module(target), alike.kernel, accumulates=accumulates)
    write_kernel(body, head_is_stored=head_is_stored)
    body.f.parameters += EXTRA_PARAMETERS
    return body.f
