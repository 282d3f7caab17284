"""The kernels of one module, and the memory that they pass arrays through."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from gpunn.engines.cpu import products, skipping
from gpunn.engines.cpu.builder import ZERO, Function, Index, Module, Target
from gpunn.engines.cpu.kernels import write_kernel
from gpunn.engines.cpu.layout import Layout
from gpunn.engines.cpu.routes import sides_to_skip, write_choice
from gpunn.engines.cpu.values import KernelBody
from gpunn.engines.trace.fusion import Kernel
from gpunn.engines.trace.ir import Node, Shape, name_of

EXTRA_PARAMETERS = ["ptr %workspace", "i1 %again", "i64 %part"]  # of a kernel, after its buffers


class KernelCaller:
    """Writes calls to kernels, and gives a place in memory to each array that they store."""

    def __init__(self, target: Target, variables: dict[str, Shape], crew: int = 1) -> None:
        self.module, self.target, self.crew = Module(target), target, crew
        self.shared, self.private = Layout(target), Layout(target)
        for name, shape in variables.items():
            self.shared.place(name, shape)

    def place_arrays(self, kernels: list[Kernel]) -> None:
        for kernel in kernels:
            for node in (*kernel.reads, *kernel.stores):
                if name_of(node) not in self.shared.slots:
                    self.private.place(name_of(node), node.shape)
        size = max((_workspace_size(kernel.head, self.target) for kernel in kernels), default=1)
        self.private.place("workspace", (self.crew, size), spare_rows=0)

    def pointer(self, f: Function, key: object, row: Index = ZERO) -> str:
        """An array's row, in a function that has `%shared` and `%private` pointers."""
        is_shared = key in self.shared.slots
        slot = (self.shared if is_shared else self.private).slots[key]
        base = "%shared" if is_shared else "%private"
        return f.address(base, (row, slot.stride), (Index("0", slot.offset), 1))

    def call(self, f: Function, kernel: Kernel, *, again: str = "") -> None:
        alike, sides = _Alike(kernel.form, kernel), tuple(sides_to_skip(kernel.head, self.target))
        function = _written(alike, sides, self.target, bool(again), self.crew)
        self.module.declarations |= function.module.declarations
        self.module.kernels |= function.module.kernels
        self.invoke(f, function, kernel.buffers, again)

    def invoke(self, f: Function, function: Function, buffers: list[Node], again: str) -> None:
        """In a crew, `%task` says which part to do."""
        part = "%task" if self.crew > 1 else "0"
        pointers = [self.pointer(f, name_of(node)) for node in buffers]
        pointers.append(self.pointer(f, "workspace", Index(part)))
        f.call(function, *pointers, again or 0, part)


@dataclass(frozen=True)
class _Alike:
    """A kernel that is equal to every other of its form."""

    form: Hashable
    kernel: Kernel = field(compare=False)


@functools.lru_cache(maxsize=256)
def _written(
    alike: _Alike, sides: tuple[int, ...], target: Target, accumulates: bool, crew: int
) -> Function:
    """Writing a kernel's text takes about as long as compiling it."""
    module, head = Module(target), alike.kernel.head

    def function(write: Callable[..., None], *arguments: object) -> Function:
        body = KernelBody(module, alike.kernel, accumulates=accumulates, crew=crew)
        write(body, *arguments)
        body.f.parameters += EXTRA_PARAMETERS
        return body.f

    dense = function(write_kernel)
    routes = {side: function(skipping.write_product, head, side) for side in sides}
    return function(write_choice, dense, routes) if routes else dense


def _workspace_size(head: Node | None, target: Target) -> int:
    if not (head and head.op == "matmul" and head.args[0].kind == "float"):
        return 1
    sizes = [skipping.workspace_size(head, side, target) for side in sides_to_skip(head, target)]
    return max([products.workspace_size(head, target), *sizes])
