"""Group a graph's nodes into kernels: loops that keep their intermediate values in registers."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from gpunn.engines.trace.ir import (
    COSTLY,
    HEADS,
    ROW_REDUCTIONS,
    SCALAR,
    Graph,
    Node,
    Shape,
    ancestors,
)
from gpunn.errors import TraceError


@dataclass(eq=False)
class Kernel:
    """A product or column sum (`head`) with its elementwise tail, or else a pass over rows."""

    shape: Shape
    head: Node | None = None
    loads: list[Node] = field(default_factory=list)  # read from memory by `nodes`
    nodes: list[Node] = field(default_factory=list)  # computed here, operands first
    stores: list[Node] = field(default_factory=list)  # written to memory

    @property
    def reductions(self) -> list[Node]:
        return [node for node in self.nodes if node.op in ROW_REDUCTIONS]

    @property
    def reads(self) -> list[Node]:
        return [*(self.head.args if self.head else ()), *self.loads]

    @property
    def buffers(self) -> list[Node]:
        return list(dict.fromkeys([*self.reads, *self.stores]))

    @property
    def form(self) -> Hashable:
        """Equal for kernels that do the same to their buffers, whatever those are called."""
        computed = [*([self.head] if self.head else []), *self.nodes]
        place = {node: i for i, node in enumerate(dict.fromkeys([*self.reads, *computed]))}.get
        arrays = tuple((place(n), n.shape, n.kind, n.op == "constant") for n in self.buffers)
        steps = tuple(
            (n.op, n.shape, n.kind, n.op != "output" and repr(n.detail), *map(place, (n, *n.args)))
            for n in computed
        )
        return self.shape, arrays, steps, *(tuple(map(place, n)) for n in (self.loads, self.stores))

    @property
    def is_bare(self) -> bool:
        """Whether it only stores its head's value, in one place."""
        return len(self.stores) == 1 and all(node.op == "output" for node in self.nodes)


def fuse(graph: Graph) -> list[Kernel]:
    """Kernels that compute the graph's outputs when run in order."""
    nodes = graph.live()
    stored = set(graph.outputs.values())
    stored |= {arg for node in nodes if node.op in HEADS for arg in node.args}
    kernels, homes = _place(nodes, stored)

    # A value that crosses kernels is stored, unless it is cheap to compute again.
    for kernel in reversed(kernels):
        kernel.stores = [node for node in nodes if node in stored and homes.get(node) is kernel]
        _fill(kernel, homes, stored)
    return kernels


def fuse_in_place(graph: Graph) -> list[Kernel]:
    """Kernels for an elementwise graph whose outputs overwrite its inputs.

    Outputs that share an array share a kernel, so nothing is read after it is overwritten.
    The exception is a scalar that a larger array reads, which must be read from a copy.
    """
    groups: list[tuple[set[object], list[Node]]] = []
    for name, output in graph.outputs.items():
        arrays: set[object] = {name}
        for node in ancestors([output]):
            if node.op in HEADS | ROW_REDUCTIONS or node.shape not in (SCALAR, output.shape):
                raise TraceError(f"Only elementwise updates can be compiled, unlike {name}'s.")
            if node.op == "input" and node.shape == output.shape:
                arrays.add(node.detail)
        outputs = [output]
        for group in [group for group in groups if group[0] & arrays]:
            groups.remove(group)
            arrays, outputs = arrays | group[0], group[1] + outputs
        groups.append((arrays, outputs))

    kernels = [Kernel(outputs[0].shape, stores=outputs) for _, outputs in groups]
    for kernel in kernels:
        _fill(kernel, {}, set())
    return kernels


def _place(nodes: Iterable[Node], stored: set[Node]) -> tuple[list[Kernel], dict[Node, Kernel]]:
    """Give each node the latest kernel that feeds it, or a new one where that doesn't fit.

    Nodes that no kernel feeds get none, and are computed wherever they are used.
    """
    kernels: list[Kernel] = []
    homes: dict[Node, Kernel] = {}
    for node in nodes:
        latest = max((homes[a] for a in node.args if a in homes), key=kernels.index, default=None)
        reduces = node.op in ROW_REDUCTIONS
        shape = node.args[0].shape if reduces else node.shape
        if node.op in HEADS:
            kernels.append(latest := Kernel(shape, head=node))
        elif node.op == "input" or (latest is None and not reduces and node not in stored):
            continue
        elif latest is None or not _fits(latest, shape, reduces):
            kernels.append(latest := Kernel(shape))
        homes[node] = latest
    return kernels, homes


def _fits(kernel: Kernel, shape: Shape, reduces: bool) -> bool:
    if kernel.head:
        return shape == kernel.shape and not reduces
    return shape in (kernel.shape, (kernel.shape[0], 1))


def _fill(kernel: Kernel, homes: dict[Node, Kernel], stored: set[Node]) -> None:
    """Work back from the kernel's stores to its loads, adding those to `stored`."""

    def is_cheap(node: Node, depth: int = 4) -> bool:
        if node in stored or node not in homes:
            return True
        light = node.op not in COSTLY | HEADS | ROW_REDUCTIONS
        return light and depth > 0 and all(is_cheap(arg, depth - 1) for arg in node.args)

    def is_loaded(node: Node) -> bool:
        if homes.get(node, kernel) is kernel:
            return node.op == "input"
        return node in stored or (node.kind == "float" and not is_cheap(node))

    seen, pending = {kernel.head}, list(kernel.stores)
    while pending:
        node = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        if is_loaded(node):
            stored.add(node)
            kernel.loads.append(node)
        else:
            kernel.nodes.append(node)
            pending.extend(node.args)
    kernel.nodes.sort(key=lambda node: node.number)
