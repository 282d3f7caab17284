"""The IR: a flat list of operations on arrays of fixed 2-D shape."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

Shape: TypeAlias = tuple[int, int]
# A graph has one float type, and uint is uint32. Sparse floats can only be a product's left side.
Kind: TypeAlias = Literal["float", "uint", "bool", "sparse"]

SCALAR: Shape = (1, 1)
COMPARISONS = {"less", "less_equal", "equal", "not_equal"}
ROW_REDUCTIONS = {"row_sum", "row_max"}
# `shift` moves columns, `take` picks rows by their ids, and `sum_by_id` adds rows up by theirs.
MOVES = {"shift", "take", "sum_by_id"}
HEADS = {"matmul", "column_sum", *MOVES}  # these read other places, so their operands are in memory
COSTLY = {"divide", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "sin", "cos", "pow"}


@dataclass(eq=False, slots=True)
class Node:
    """One operation. Operands broadcast along any axis of length 1.

    `detail` is an input's or output's name, a constant's value, which sides of a product are
    transposed, or the operand's column that a shift starts from. Columns beyond the operand are 0.
    """

    number: int
    op: str
    args: tuple["Node", ...]
    shape: Shape
    kind: Kind
    detail: Any = None

    def __str__(self) -> str:
        words = [f"%{arg.number}" for arg in self.args]
        if self.detail is not None:
            words.append(repr(self.detail))
        rows, columns = self.shape
        return f"%{self.number}: {self.kind}[{rows}, {columns}] = {self.op} {' '.join(words)}"


class Graph:
    """Nodes in the order they were made. Making the same node twice gives the first."""

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        self.outputs: dict[str, Node] = {}
        self._nodes: dict[tuple[Any, ...], Node] = {}

    def add(
        self, op: str, args: tuple[Node, ...], shape: Shape, kind: Kind, detail: Any = None
    ) -> Node:
        key = (op, args, shape, kind, repr(detail))  # repr tells 0.0 from -0.0
        if (node := self._nodes.get(key)) is None:
            node = self._nodes[key] = Node(len(self._nodes), op, args, shape, kind, detail)
        return node

    def live(self) -> list[Node]:
        """The nodes that some output needs."""
        return ancestors(self.outputs.values())

    def __str__(self) -> str:
        return "\n".join([f"graph {self.dtype}", *map(str, self.live())])


def ancestors(roots: Iterable[Node]) -> list[Node]:
    """`roots` and all that they are computed from, operands first."""
    found, pending = set(), list(roots)
    while pending:
        node = pending.pop()
        if node not in found:
            found.add(node)
            pending.extend(node.args)
    return sorted(found, key=lambda node: node.number)


def product_sizes(node: Node) -> tuple[int, int, int]:
    """(rows, columns, depth) of a matmul."""
    return *node.shape, node.args[0].shape[0 if node.detail[0] else 1]


def name_of(node: Node) -> object:
    """What a node's memory is found by: an input's or output's name, or else the node."""
    return node.detail if node.op in ("input", "output") else node


def sums_rows(node: Node | None) -> bool:
    """Whether it adds its operands' rows up."""
    if node is None:
        return False
    return node.op in ("column_sum", "sum_by_id") or (node.op == "matmul" and node.detail[0])
