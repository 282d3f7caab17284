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
from gpunn.engines.trace.ir import Node, Shape, is_dense_product, name_of

EXTRA_PARAMETERS = ["ptr %workspace", "i1 %again", "i64 %part"]  # of a kernel, after its buffers


class KernelCaller:
    """Writes calls to kernels, and gives a place in memory to each array that they store.

    Each kernel's work is split into `parts`, one for each thread that shares it.
    """

    def __init__(self, target: Target, variables: dict[str, Shape], parts: int = 1) -> None:
        self.module = Module(target)
        self.target = target
        self.parts = parts
        self.shared = Layout(target)  # the variables, which all shards read
        self.private = Layout(target)  # the arrays of which each shard has a copy
        for name, shape in variables.items():
            self.shared.place(name, shape)

    def place_arrays(self, kernels: list[Kernel]) -> None:
        for kernel in kernels:
            for node in kernel.buffers:
                if name_of(node) not in self.shared.slots:
                    self.private.place(name_of(node), node.shape)
        size = max((_workspace_size(kernel.head, self.target) for kernel in kernels), default=1)
        self.private.place("workspace", (self.parts, size), spare_rows=0)

    def pointer(self, f: Function, key: object, row: Index = ZERO) -> str:
        """Return the address of an array's row. `f` must have `%shared` and `%private`."""
        if key in self.shared.slots:
            base, slot = "%shared", self.shared.slots[key]
        else:
            base, slot = "%private", self.private.slots[key]
        return f.address(base, (row, slot.stride), (ZERO.plus(slot.offset), 1))

    def call(self, f: Function, kernel: Kernel, *, again: str = "") -> None:
        """`again` may name a flag. While it is true, the kernel adds to its outputs."""
        sides = tuple(sides_to_skip(kernel.head, self.target))
        key = _BySignature(kernel.signature, kernel)
        function = _kernel_function(key, sides, self.target, bool(again), self.parts)
        self.module.declarations |= function.module.declarations
        self.module.kernels |= function.module.kernels
        self.invoke(f, function, kernel.buffers, again)

    def invoke(self, f: Function, function: Function, buffers: list[Node], again: str) -> None:
        """Call a kernel's function. If kernels are split, the caller's `%task` is its part."""
        part = "%task" if self.parts > 1 else "0"
        pointers = [self.pointer(f, name_of(node)) for node in buffers]
        workspace = self.pointer(f, "workspace", Index(part))
        f.call(function, *pointers, workspace, again or 0, part)


@dataclass(frozen=True)
class _BySignature:
    """A kernel as a key of a cache, in which kernels with one signature are equal."""

    signature: Hashable
    kernel: Kernel = field(compare=False)


@functools.lru_cache(maxsize=256)  # writing a kernel's text takes about as long as compiling it
def _kernel_function(
    key: _BySignature, sides: tuple[int, ...], target: Target, accumulates: bool, parts: int
) -> Function:
    """Write a kernel. If it may skip the zeros of some `sides`, it chooses its route as it runs."""
    module = Module(target)

    def function(write: Callable[..., None], *arguments: object) -> Function:
        body = KernelBody(module, key.kernel, accumulates=accumulates, parts=parts)
        write(body, *arguments)
        body.f.parameters += EXTRA_PARAMETERS
        return body.f

    dense = function(write_kernel)
    routes = {side: function(skipping.write_product, key.kernel.head, side) for side in sides}
    return function(write_choice, dense, routes) if routes else dense


def _workspace_size(head: Node | None, target: Target) -> int:
    if not is_dense_product(head):
        return 1
    sizes = [skipping.workspace_size(head, side, target) for side in sides_to_skip(head, target)]
    return max([products.workspace_size(head, target), *sizes])
