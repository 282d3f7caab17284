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

_MOST_RECOMPUTED_DEPTH = 4  # a value at the end of a longer chain of operations is stored


@dataclass(eq=False)
class Kernel:
    """A product, column sum or move (the `head`), followed by an elementwise epilogue.

    A kernel with no head is a pass over rows, which may also reduce each row.
    """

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
        return [*self.head.args, *self.loads] if self.head else list(self.loads)

    @property
    def buffers(self) -> list[Node]:
        return list(dict.fromkeys([*self.reads, *self.stores]))

    @property
    def signature(self) -> Hashable:
        """A key that is equal for kernels that differ only in the names of their buffers."""
        computed = [self.head, *self.nodes] if self.head else self.nodes
        distinct = dict.fromkeys([*self.reads, *computed])
        numbers = {node: number for number, node in enumerate(distinct)}

        def numbered(nodes: Iterable[Node]) -> tuple[int | None, ...]:
            return tuple(map(numbers.get, nodes))

        def describe_buffer(node: Node) -> Hashable:
            return numbers.get(node), node.shape, node.kind, node.op == "constant"

        def describe_operation(node: Node) -> Hashable:
            detail = None if node.op == "output" else repr(node.detail)
            return numbers[node], node.op, node.shape, node.kind, detail, numbered(node.args)

        buffers = tuple(map(describe_buffer, self.buffers))
        operations = tuple(map(describe_operation, computed))
        return self.shape, buffers, operations, numbered(self.loads), numbered(self.stores)

    @property
    def has_epilogue(self) -> bool:
        """Whether the kernel does more than store its head's value in one place."""
        return len(self.stores) != 1 or any(node.op != "output" for node in self.nodes)


def fuse(graph: Graph) -> list[Kernel]:
    """Return kernels that compute the graph's outputs when they are run in order."""
    nodes = graph.live()
    stored = set(graph.outputs.values())
    stored |= {arg for node in nodes if node.op in HEADS for arg in node.args}
    kernels, homes = _assign_kernels(nodes, stored)

    # A value that crosses kernels is stored, unless it is cheap to compute again. Later kernels
    # go first, since what they decide to load is what earlier ones must store.
    for kernel in reversed(kernels):
        kernel.stores = [node for node in nodes if node in stored and homes.get(node) is kernel]
        _collect_nodes(kernel, homes, stored)
    return kernels


def fuse_in_place(graph: Graph) -> list[Kernel]:
    """Return kernels for an elementwise graph whose outputs overwrite its inputs.

    Outputs that share an array share a kernel, so nothing is read after it is overwritten.
    The exception is a scalar that a larger array reads, which must be read from a copy.
    """
    groups: list[tuple[set[str], list[Node]]] = []  # the arrays that some outputs touch, and those
    for output in graph.outputs.values():
        arrays = _arrays_touched(output)
        outputs = [output]
        overlapping = [group for group in groups if not arrays.isdisjoint(group[0])]
        for group_arrays, group_outputs in overlapping:
            groups.remove((group_arrays, group_outputs))
            arrays = arrays | group_arrays
            outputs = group_outputs + outputs
        groups.append((arrays, outputs))

    kernels = [Kernel(outputs[0].shape, stores=outputs) for _, outputs in groups]
    for kernel in kernels:
        _collect_nodes(kernel, homes={}, stored=set())
    return kernels


def _arrays_touched(output: Node) -> set[str]:
    """Name an elementwise output, and the inputs of its shape that it depends on."""
    name = output.detail
    arrays = {name}
    for node in ancestors([output]):
        if node.op in HEADS | ROW_REDUCTIONS or node.shape not in (SCALAR, output.shape):
            raise TraceError(f"Only elementwise updates can be compiled, unlike {name}'s.")
        if node.op == "input" and node.shape == output.shape:
            arrays.add(node.detail)
    return arrays


def _assign_kernels(
    nodes: Iterable[Node], stored: set[Node]
) -> tuple[list[Kernel], dict[Node, Kernel]]:
    """Return the kernels, and each node's home: the kernel that first computes it.

    A node joins the latest kernel that feeds it, or starts a new one if it does not fit there.
    A node that no kernel feeds has no home, and is computed wherever it is used.
    """
    kernels: list[Kernel] = []
    homes: dict[Node, Kernel] = {}
    for node in nodes:
        if node.op == "input":
            continue
        feeders = [homes[arg] for arg in node.args if arg in homes]
        home = max(feeders, key=kernels.index, default=None)
        reduces = node.op in ROW_REDUCTIONS
        shape = node.args[0].shape if reduces else node.shape
        if node.op in HEADS:
            home = Kernel(shape, head=node)
            kernels.append(home)
        elif home is None and not reduces and node not in stored:
            continue
        elif home is None or not _fits(home, shape, reduces):
            home = Kernel(shape)
            kernels.append(home)
        homes[node] = home
    return kernels, homes


def _fits(kernel: Kernel, shape: Shape, reduces: bool) -> bool:
    if kernel.head:
        return shape == kernel.shape and not reduces
    return shape in (kernel.shape, (kernel.shape[0], 1))


def _collect_nodes(kernel: Kernel, homes: dict[Node, Kernel], stored: set[Node]) -> None:
    """Work back from the kernel's stores to its loads, and add those loads to `stored`."""

    def is_cheap(node: Node, depth: int = _MOST_RECOMPUTED_DEPTH) -> bool:
        if node in stored or node not in homes:
            return True
        if depth == 0 or node.op in COSTLY | HEADS | ROW_REDUCTIONS:
            return False
        return all(is_cheap(arg, depth - 1) for arg in node.args)

    def is_loaded(node: Node) -> bool:
        if node not in homes or homes[node] is kernel:
            return node.op == "input"
        return node in stored or (node.kind == "float" and not is_cheap(node))

    seen = {kernel.head}
    pending = list(kernel.stores)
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
