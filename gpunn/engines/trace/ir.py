"""The IR: a flat list of operations on arrays of fixed 2-D shape."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias, TypeGuard

Shape: TypeAlias = tuple[int, int]
# A graph has one float type, and uint is uint32. Sparse floats can only be a product's left side.
Kind: TypeAlias = Literal["float", "uint", "bool", "sparse"]

SCALAR: Shape = (1, 1)
COMPARISONS = {"less", "less_equal", "equal", "not_equal"}
ROW_REDUCTIONS = {"row_sum", "row_max"}
# `shift` moves columns, `take` picks rows by their ids, and `sum_by_id` adds rows up by theirs.
MOVES = {"shift", "take", "sum_by_id"}
# Each of these starts a kernel. They are not elementwise, so their operands must be in memory.
HEADS = {"matmul", "column_sum", *MOVES}
# These take many instructions, so a result is stored rather than computed twice.
COSTLY = {"divide", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "sin", "cos", "pow"}


@dataclass(eq=False, slots=True)
class Node:
    """One operation. Operands broadcast along any axis of length 1.

    `detail` depends on the operation:

    - For an input or an output, it is the name.
    - For a constant, it is the value.
    - For a product, it is a pair that says whether the left and the right operand are transposed.
    - For a shift, it is the operand's column that comes first. Columns beyond the operand are 0.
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
        """List the nodes that some output needs, operands first."""
        return ancestors(self.outputs.values())

    def __str__(self) -> str:
        return "\n".join([f"graph {self.dtype}", *map(str, self.live())])


def ancestors(roots: Iterable[Node]) -> list[Node]:
    """List `roots` and all that they are computed from, operands first."""
    found = set()
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node not in found:
            found.add(node)
            pending.extend(node.args)
    return sorted(found, key=lambda node: node.number)


class ProductSizes(NamedTuple):
    rows: int
    columns: int
    depth: int  # the number of terms in each sum


def product_sizes(product: Node) -> ProductSizes:
    left_rows, left_columns = product.args[0].shape
    return ProductSizes(*product.shape, left_rows if transposes_left(product) else left_columns)


def transposes_left(node: Node) -> bool:
    """Whether a node is a product of the form a.T @ b, which sums over the rows of both."""
    return node.op == "matmul" and node.detail[0]


def transposes_right(node: Node) -> bool:
    """Whether a node is a product of the form a @ b.T."""
    return node.op == "matmul" and node.detail[1]


def is_dense_product(node: Node | None) -> TypeGuard[Node]:
    return node is not None and node.op == "matmul" and node.args[0].kind != "sparse"


def name_of(node: Node) -> object:
    """Return the key of a node's memory: an input's or output's name, or else the node itself."""
    return node.detail if node.op in ("input", "output") else node


def sums_rows(node: Node | None) -> bool:
    """Whether a node adds up the rows of its operands."""
    return node is not None and (node.op in ("column_sum", "sum_by_id") or transposes_left(node))
