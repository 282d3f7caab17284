"""Elementwise nodes as CUDA C statements."""

import math
from collections.abc import Callable, Iterable

from gpunn.engines.trace.fusion import Kernel
from gpunn.engines.trace.ir import Node

_TYPES = {"float": "real", "uint": "unsigned", "bool": "bool"}
_OPERATORS = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "divide": "/",
    "less": "<",
    "less_equal": "<=",
    "equal": "==",
    "not_equal": "!=",
    "bitwise_and": "&",
    "bitwise_or": "|",
    "bitwise_xor": "^",
    "bitwise_left_shift": "<<",
    "bitwise_right_shift": ">>",
}


def variable(node: Node) -> str:
    return f"v{node.number}"


class Statements:
    """Writes a kernel's nodes at the C variables `row` and `column`.

    `array` gives the C expression for a pointer to a node's memory.
    """

    def __init__(self, kernel: Kernel, array: Callable[[Node], str], dtype: str) -> None:
        self._kernel = kernel
        self._array = array
        self._suffix = "f" if dtype == "float32" else ""

    def compute(self, wanted: Iterable[Node], known: Iterable[Node] = ()) -> str:
        """Declare a variable for each of `wanted`, and for what they need that is not `known`."""
        lines = []
        declared = set(known)

        def declare(node: Node) -> None:
            if node in declared:
                return
            declared.add(node)
            if node in self._kernel.loads:
                value = self._element(node)
            else:
                for arg in node.args:
                    declare(arg)
                value = self._expression(node)
            lines.append(f"const {_TYPES[node.kind]} {variable(node)} = {value};")

        for node in wanted:
            declare(node)
        return "\n".join(lines)

    def store(self, nodes: list[Node], known: Iterable[Node] = ()) -> str:
        """Every load comes before any store, since an update overwrites its own inputs."""
        stores = [f"{self._element(node)} = {variable(node)};" for node in nodes]
        return "\n".join([self.compute(nodes, known), *stores])

    def _element(self, node: Node) -> str:
        rows, columns = node.shape
        terms = []  # an axis of length 1 is broadcast, so it has no term
        if rows > 1:
            terms.append(f"(size_t)row * {columns}")
        if columns > 1:
            terms.append("column")
        return f"{self._array(node)}[{' + '.join(terms) or 0}]"

    def _expression(self, node: Node) -> str:
        args = [variable(arg) for arg in node.args]
        match node.op:
            case "constant":
                return self._literal(node)
            case "column_number":
                return "(unsigned)column" if node.shape[1] > 1 else "0u"
            case "output" | "cast":
                return f"({_TYPES[node.kind]}){args[0]}"
            case "negative":
                return f"-{args[0]}"
            case "where":
                return "{} ? {} : {}".format(*args)
            case "maximum" | "minimum":
                return f"{node.op}({', '.join(args)})"
            case op if op in _OPERATORS:
                return f"{args[0]} {_OPERATORS[op]} {args[1]}"
        function = "fabs" if node.op == "abs" else node.op
        return f"{function}{self._suffix}({', '.join(args)})"

    def _literal(self, node: Node) -> str:
        value = node.detail
        if node.kind != "float":
            return f"{int(value)}u"
        if math.isfinite(value):
            return f"{value!r}{self._suffix}"  # without its f, a literal forces double arithmetic
        if math.isnan(value):
            return "NOT_A_NUMBER"
        return "INFINITE" if value > 0 else "-INFINITE"
