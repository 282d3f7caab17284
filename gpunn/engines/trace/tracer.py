"""An Array API namespace that records operations instead of doing them."""

import math
from collections.abc import Callable
from functools import partial
from numbers import Real
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from gpunn.engines.trace.ir import COMPARISONS, SCALAR, Graph, Kind, Node, Shape
from gpunn.engines.trace.operators import Operators
from gpunn.errors import TraceError

_FLOAT_FUNCTIONS = {"abs", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "sin", "cos"}
_FLOAT_OPS = _FLOAT_FUNCTIONS | {"negative", "divide", "maximum", "minimum", "pow"}
_BIT_OPS = {"bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_left_shift", "bitwise_right_shift"}
_DIRECT_OPS = _FLOAT_OPS | _BIT_OPS | COMPARISONS | {"add", "subtract", "multiply"}
_SPARSE_USE = "Of sparse rows x, only x @ a and x.T @ a can be compiled."


class Traced(Operators):
    """An array that has a shape and a dtype, but no values yet."""

    xp: "Tracer"
    device = "trace"
    ndim = 2

    def __init__(self, xp: "Tracer", node: Node) -> None:
        self.xp, self.node, self.shape = xp, node, node.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.xp.dtypes[self.node.kind]

    @property
    def T(self) -> "Traced":
        return self.xp.matrix_transpose(self)

    mT = T

    def __bool__(self) -> NoReturn:
        raise TraceError(
            f"Cannot branch on a traced array of shape {self.shape}: it has no values until the "
            "compiled step runs. Use xp.where(condition, a, b) instead."
        )

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TraceError(
            f"Cannot index or read a traced array of shape {self.shape}: it has no values until "
            "the compiled step runs. Use xp's functions on the whole array instead."
        )

    __float__ = __int__ = __array__ = __getitem__ = __setitem__ = _refuse


class Tracer:
    """The `xp` that a traced function receives."""

    float32, float64 = np.dtype("float32"), np.dtype("float64")
    uint32, bool = np.dtype("uint32"), np.dtype("bool")
    pi, e, inf, nan = math.pi, math.e, math.inf, math.nan

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.graph = Graph(dtype.name)
        self.dtypes: dict[Kind, np.dtype[Any]] = {
            "float": dtype,
            "uint": self.uint32,
            "bool": self.bool,
            "sparse": dtype,
        }

    def input(self, name: str, shape: Shape, kind: Kind = "float") -> Traced:
        return self._record("input", (), shape, kind, name)

    def output(self, name: str, array: Traced) -> None:
        node = self._node(array, "float")
        self.graph.outputs[name] = self.graph.add("output", (node,), node.shape, "float", name)

    def __array_namespace_info__(self) -> SimpleNamespace:
        return SimpleNamespace(dtypes=lambda: {dtype.name: dtype for dtype in self.dtypes.values()})

    def __getattr__(self, name: str) -> Callable[..., Traced]:
        if name in _DIRECT_OPS:
            return partial(self._elementwise, name)
        raise TraceError(f"xp.{name} cannot be compiled; docs/extending.md lists what can.")

    def where(self, condition: Traced, a: Any, b: Any) -> Traced:
        kind = _common_kind(a, b)
        args = (self._node(condition, "bool"), self._node(a, kind), self._node(b, kind))
        return self._record("where", args, _broadcast(args), kind)

    def astype(self, x: Traced, dtype: Any, copy: Any = True) -> Traced:
        return Traced(self, self._node(x, self._kind(dtype)))

    def asarray(self, x: Any, dtype: Any = None, device: Any = None) -> Traced:
        return Traced(self, self._node(x, _common_kind(x) if dtype is None else self._kind(dtype)))

    def full_like(self, x: Traced, fill_value: float, dtype: Any = None) -> Traced:
        kind = x.node.kind if dtype is None else self._kind(dtype)
        return Traced(self, self._constant(fill_value, kind, x.shape))

    def arange(self, stop: int, *, dtype: Any, device: Any = None) -> Traced:
        """One row, which broadcasts as the standard's 1-D array would."""
        return self.astype(self._record("column_number", (), (1, stop), "uint"), dtype)

    def matrix_transpose(self, x: Traced) -> Traced:
        node = x.node if x.node.kind == "sparse" else self._node(x, "float")
        return self._record("transpose", (node,), x.shape[::-1], "float")

    def matmul(self, a: Traced, b: Traced) -> Traced:
        if a.shape[1] != b.shape[0]:
            raise TraceError(f"Cannot multiply matrices of shapes {a.shape} and {b.shape}.")
        flags = tuple(x.node.op == "transpose" for x in (a, b))
        args = tuple(x.node.args[0] if flag else x.node for x, flag in zip((a, b), flags))
        if args[1].kind == "sparse" or (args[0].kind == "sparse" and flags[1]):
            raise TraceError(_SPARSE_USE)
        return self._record("matmul", args, (a.shape[0], b.shape[1]), "float", flags)

    def sum(self, x: Traced, *, axis: int | None = None, keepdims: Any = False) -> Traced:
        if axis == 0 and keepdims:
            return self._record("column_sum", (self._node(x, "float"),), (1, x.shape[1]), "float")
        return self._along_rows("sum", x, axis, keepdims)

    def max(self, x: Traced, *, axis: int | None = None, keepdims: Any = False) -> Traced:
        return self._along_rows("max", x, axis, keepdims)

    # The rest is spelled with the operations above, so that the back ends need not know it.

    def ones_like(self, x: Traced, dtype: Any = None) -> Traced:
        return self.full_like(x, 1, dtype)

    def zeros_like(self, x: Traced, dtype: Any = None) -> Traced:
        return self.full_like(x, 0, dtype)

    def greater(self, a: Any, b: Any) -> Traced:
        return self.less(b, a)

    def greater_equal(self, a: Any, b: Any) -> Traced:
        return self.less_equal(b, a)

    def logical_and(self, a: Traced, b: Traced) -> Traced:
        return self.bitwise_and(self.astype(a, self.bool), self.astype(b, self.bool))

    def logical_or(self, a: Traced, b: Traced) -> Traced:
        return self.bitwise_or(self.astype(a, self.bool), self.astype(b, self.bool))

    def logical_not(self, x: Traced) -> Traced:
        if x.node.kind != "bool":
            raise TraceError("~ and xp.logical_not can be compiled for booleans only.")
        return self.bitwise_xor(x, True)

    def square(self, x: Traced) -> Traced:
        return self.multiply(x, x)

    def sign(self, x: Traced) -> Traced:
        return self.where(x > 0, 1.0, self.where(x < 0, -1.0, x))

    def clip(self, x: Traced, min: Any = None, max: Any = None) -> Traced:
        x = x if min is None else self.maximum(x, min)
        return x if max is None else self.minimum(x, max)

    def logaddexp(self, a: Any, b: Any) -> Traced:
        return self.add(self.maximum(a, b), self.log1p(self.exp(-self.abs(a - b))))

    def pow(self, x: Any, exponent: Any) -> Traced:
        if isinstance(exponent, Real) and exponent in (1, 2, 3, 4):
            return x if exponent == 1 else self.multiply(x, self.pow(x, exponent - 1))
        return self._elementwise("pow", x, exponent)

    def _elementwise(self, op: str, *operands: Any) -> Traced:
        kind = "float" if op in _FLOAT_OPS else _common_kind(*operands)
        if kind == ("float" if op in _BIT_OPS else "bool"):
            raise TraceError(f"xp.{op} cannot be compiled for {self.dtypes[kind]} arrays.")
        args = tuple(self._node(operand, kind) for operand in operands)
        return self._record(op, args, _broadcast(args), "bool" if op in COMPARISONS else kind)

    def _along_rows(self, name: str, x: Traced, axis: int | None, keepdims: Any) -> Traced:
        if axis not in (1, -1) or not keepdims:
            raise TraceError(f"xp.{name} cannot be compiled with {axis=} and {keepdims=}.")
        if x.shape[1] == 1:
            return x
        return self._record(f"row_{name}", (self._node(x, "float"),), (x.shape[0], 1), "float")

    def _record(
        self, op: str, args: tuple[Node, ...], shape: Shape, kind: Kind, detail: Any = None
    ) -> Traced:
        return Traced(self, self.graph.add(op, args, shape, kind, detail))

    def _node(self, value: Any, kind: Kind) -> Node:
        if not isinstance(value, Traced):
            return self._constant(value, kind, SCALAR)
        node = value.node
        if node.op == "transpose":
            raise TraceError("A transpose can be compiled only as one side of a matrix product.")
        if node.kind == "sparse":
            raise TraceError(_SPARSE_USE)
        if node.kind == kind:
            return node
        if kind == "bool":
            return self.not_equal(value, 0).node
        if node.kind == "float":
            raise TraceError("A cast from float to uint32 cannot be compiled.")
        return self.graph.add("cast", (node,), node.shape, kind)

    def _constant(self, value: Any, kind: Kind, shape: Shape) -> Node:
        if not isinstance(value, float | int | Real):
            raise TraceError(f"A trace takes Python numbers, but not a {type(value).__name__}.")
        return self.graph.add("constant", (), shape, kind, self.dtypes[kind].type(value).item())

    def _kind(self, dtype: Any) -> Kind:
        for kind, known in self.dtypes.items():
            if known == dtype:
                return kind
        raise TraceError(f"{dtype} arrays cannot be compiled into a {self.graph.dtype} step.")


def _common_kind(*operands: Any) -> Kind:
    if isinstance(operands[0], Traced) and operands[0].node.kind == "float":
        return "float"
    kinds = {operand.node.kind for operand in operands if isinstance(operand, Traced)}
    numbers = [operand for operand in operands if not isinstance(operand, Traced | bool)]
    if kinds == {"bool"} and not numbers:
        return "bool"
    if "uint" in kinds and "float" not in kinds and all(isinstance(n, int) for n in numbers):
        return "uint"
    return "float"


def _broadcast(args: tuple[Node, ...]) -> Shape:
    if len(shapes := {arg.shape for arg in args} - {SCALAR}) <= 1:  # the usual case, fast
        return shapes.pop() if shapes else SCALAR
    rows, columns = max(arg.shape[0] for arg in args), max(arg.shape[1] for arg in args)
    if any(arg.shape[0] not in (1, rows) or arg.shape[1] not in (1, columns) for arg in args):
        raise TraceError(f"Shapes {[arg.shape for arg in args]} do not broadcast together.")
    return rows, columns
