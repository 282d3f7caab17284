"""An Array API namespace that records operations instead of doing them."""

import functools
import math
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from types import SimpleNamespace
from typing import Any

import numpy as np

from gpunn.engines.trace.ir import COMPARISONS, SCALAR, Graph, Kind, Node, Shape
from gpunn.engines.trace.traced import MATRIX, Axes, Traced
from gpunn.errors import TraceError
from gpunn.operators import Composites, full_index

_FLOAT_FUNCTIONS = {"abs", "floor", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "sin", "cos"}
_FLOAT_OPS = _FLOAT_FUNCTIONS | {"negative", "divide", "maximum", "minimum", "pow"}
_BIT_OPS = {"bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_left_shift", "bitwise_right_shift"}
_DIRECT_OPS = _FLOAT_OPS | _BIT_OPS | COMPARISONS | {"add", "subtract", "multiply"}
_KEEP_WHOLE = {"add", "subtract", "multiply", "negative", "abs", "maximum", "minimum"}
_SPARSE_USE = "Of sparse rows x, only x @ a and x.T @ a can be compiled."


class Tracer(Composites):
    """The `xp` that a traced function receives."""

    float32, float64 = np.dtype("float32"), np.dtype("float64")
    int32, int64 = np.dtype("int32"), np.dtype("int64")
    uint32, bool = np.dtype("uint32"), np.dtype("bool")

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

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name in _DIRECT_OPS:
            return functools.partial(self._elementwise, name)
        raise TraceError(f"xp.{name} cannot be compiled; docs/extending.md lists what can.")

    # Making and converting arrays

    def full(self, shape: Any, fill_value: float, dtype: Any = None, device: Any = None) -> Traced:
        lengths = (shape,) if isinstance(shape, Integral) else tuple(shape)
        if len(lengths) > 2:
            raise TraceError(f"An array of shape {shape} cannot be compiled, as it is no matrix.")
        *_, rows, columns = 1, 1, *lengths
        node = self._constant(fill_value, "float", (rows, columns))
        filled = Traced(self, node, MATRIX[2 - len(lengths) :])
        return filled if dtype is None else self.astype(filled, dtype)

    def full_like(self, x: Traced, fill_value: float, dtype: Any = None) -> Traced:
        kind = x.node.kind if dtype is None else self._kind(dtype)
        return Traced(self, self._constant(fill_value, kind, x.node.shape), x.axes)

    def arange(self, *bounds: int, dtype: Any = int64, device: Any = None) -> Any:
        wanted = range(*bounds)
        places = self._record("column_number", (), (1, len(wanted)), "uint").showing((1,))
        numbers = self.astype(places, dtype)
        return numbers if wanted == range(len(wanted)) else wanted.start + wanted.step * numbers

    def astype(self, x: Traced, dtype: Any, copy: Any = True) -> Traced:
        converted = Traced(self, self._node(x, self._kind(dtype)), x.axes)
        if np.dtype(dtype).kind != "i":
            return converted
        if x.node.kind == "float" and x.whole is None:
            converted = self.where(x < 0, -self.floor(-x), self.floor(x))
        return Traced(self, converted.node, x.axes, np.dtype(dtype))

    def asarray(self, x: Any, dtype: Any = None, device: Any = None) -> Traced:
        if not isinstance(x, Traced):
            x = Traced(self, self._node(x, _common_kind(x)), ())
        return x if dtype is None else self.astype(x, dtype)

    def finfo(self, like: Any) -> Any:
        return np.finfo(getattr(like, "dtype", like))

    # Shapes

    def reshape(self, x: Traced, shape: Sequence[int], copy: Any = None) -> Traced:
        """Only axes of length 1 can come and go."""
        size, others = math.prod(x.shape), -math.prod(shape)
        wanted = tuple(size // others if length == -1 else length for length in shape)
        if wanted == x.shape:
            return x
        for axes in MATRIX, (1,), (0,), ():
            if x.showing(axes).shape == wanted and math.prod(wanted) == size:
                return x.showing(axes)
        if wanted == x.node.shape[::-1] and 1 in wanted:
            return self.matrix_transpose(x.showing(MATRIX))
        raise TraceError(f"xp.reshape from {x.shape} to {tuple(shape)} cannot be compiled.")

    def broadcast_to(self, x: Traced, shape: Sequence[int]) -> Any:
        return x + self.zeros(shape, dtype=x.dtype)

    def matrix_transpose(self, x: Traced) -> Traced:
        """No memory holds a transpose, so a product must read it or make it."""
        node = x.node
        if node.op == "transpose" or node.shape == SCALAR:
            return Traced(self, node.args[0] if node.op == "transpose" else node)
        node = node if node.kind == "sparse" else self._node(x, "float")
        return self._record("transpose", (node,), node.shape[::-1], "float")

    def getitem(self, x: Traced, key: Any) -> Traced:
        """Neighbouring columns can be taken, and axes of length 1 added or dropped."""
        items, shape = full_index(key, x.ndim), []
        axes, result = iter(x.axes), x.showing(MATRIX)
        for item in items:
            if item is None:
                shape.append(1)
                continue
            axis = next(axes)
            every = range(x.node.shape[axis])
            taken = every[item] if isinstance(item, slice | Integral) else range(0)
            shape += [len(taken)] if isinstance(taken, range) else []
            taken = taken if isinstance(taken, range) else range(taken, taken + 1)
            if taken != every and (axis == 0 or taken.step != 1 or not taken):
                raise TraceError(
                    f"Indexing by {key!r} cannot be compiled. Only neighbouring columns can be "
                    "taken, as in x[:, 0] and x[:, 2:5]."
                )
            if taken != every:
                result = self._shifted(result, taken.start, len(taken))
        if len(shape) == x.ndim - 1 == 1:  # the axis that is left may be either, if it is 1 long
            return result.showing((1,) if isinstance(items[0], Integral) else (0,))
        return self.reshape(result, shape)

    def concat(self, arrays: Sequence[Traced], axis: int = 0) -> Any:
        if any(x.axes[axis] != 1 for x in arrays):
            raise TraceError("xp.concat can be compiled only along the columns, with axis=1.")
        width, start = sum(x.node.shape[1] for x in arrays), 0
        parts: list[Traced] = []
        for x in arrays:
            if (x.node.op, x.node.detail) != ("constant", 0) or (x is arrays[-1] and not parts):
                parts.append(self._shifted(self.astype(x, self.dtypes["float"]), -start, width))
            start += x.node.shape[1]
        return functools.reduce(self.add, parts).showing(arrays[0].axes)

    # Work across rows or columns

    def matmul(self, a: Traced, b: Traced) -> Traced:
        if not (isinstance(a, Traced) and isinstance(b, Traced)):
            raise TraceError(
                "A product with a NumPy array cannot be compiled. Make it a parameter."
            )
        if b.ndim == 1:
            return self.matmul(a, b[:, None])[..., 0]  # type: ignore[no-any-return]
        if a.ndim == 1:
            return self.matmul(a[None, :], b)[0, :]  # type: ignore[no-any-return]
        if a.shape[1] != b.shape[0]:
            raise TraceError(f"Cannot multiply matrices of shapes {a.shape} and {b.shape}.")
        flags = tuple(x.node.op == "transpose" for x in (a, b))
        args = tuple(x.node.args[0] if flag else x.node for x, flag in zip((a, b), flags))
        if args[1].kind == "sparse" or (args[0].kind == "sparse" and flags[1]):
            raise TraceError(_SPARSE_USE)
        args = tuple(
            n if n.kind == "sparse" else self._node(Traced(self, n), "float") for n in args
        )
        return self._record("matmul", args, (a.shape[0], b.shape[1]), "float", flags)

    def sum(self, x: Traced, axis: int | None = None, keepdims: Any = False) -> Traced:
        return self._reduced("sum", x, axis, keepdims)

    def max(self, x: Traced, axis: int | None = None, keepdims: Any = False) -> Traced:
        return self._reduced("max", x, axis, keepdims)

    def take(self, x: Traced, indices: Traced, axis: int | None = None) -> Any:
        if x.ndim == 1:
            return self.take(x[:, None], indices, axis=0)[:, 0]
        if (x.ndim, axis) != (2, 0) or getattr(indices, "axes", None) != (0,):
            raise TraceError("xp.take can be compiled only with axis=0, and an index for each row.")
        indices = self.where(indices < 0, indices + x.shape[0], indices)
        args = self._node(x, "float"), self._node(indices, "float")
        return self._record("take", args, (indices.shape[0], x.shape[1]), "float")

    def sum_by_id(self, values: Traced, ids: Traced, count: int) -> Traced:
        args = self._node(values, "float"), self._node(ids, "float")
        return self._record("sum_by_id", args, (count, values.shape[1]), "float")

    # Elementwise work. Most is spelled with a few operations, so that back ends need know no more.

    def where(self, condition: Traced, a: Any, b: Any) -> Traced:
        condition, a, b = self._aligned(condition, a, b)
        kind = _common_kind(a, b)
        args = (self._node(condition, "bool"), self._node(a, kind), self._node(b, kind))
        node = self.graph.add("where", args, _broadcast(args), kind)
        return Traced(self, node, _common_axes(condition, a, b), _common_whole(a, b))

    def zeros(self, shape: Any, dtype: Any = None, device: Any = None) -> Traced:
        return self.full(shape, 0, dtype)

    def ones(self, shape: Any, dtype: Any = None, device: Any = None) -> Traced:
        return self.full(shape, 1, dtype)

    def greater(self, a: Any, b: Any) -> Any:
        return self.less(b, a)

    def greater_equal(self, a: Any, b: Any) -> Any:
        return self.less_equal(b, a)

    def isnan(self, x: Traced) -> Any:
        return self.not_equal(x, x)

    def logical_and(self, a: Traced, b: Traced) -> Any:
        return self.bitwise_and(self.astype(a, self.bool), self.astype(b, self.bool))

    def logical_or(self, a: Traced, b: Traced) -> Any:
        return self.bitwise_or(self.astype(a, self.bool), self.astype(b, self.bool))

    def logical_not(self, x: Traced) -> Any:
        if x.node.kind != "bool":
            raise TraceError("~ and xp.logical_not can be compiled for booleans only.")
        return self.bitwise_xor(x, True)

    def sign(self, x: Traced) -> Traced:
        return self.where(x > 0, 1.0, self.where(x < 0, -1.0, x))

    def pow(self, x: Any, exponent: Any) -> Any:
        if isinstance(exponent, Real) and exponent in (1, 2, 3, 4):
            return x if exponent == 1 else self.multiply(x, self.pow(x, exponent - 1))
        return self._elementwise("pow", x, exponent)

    def _elementwise(self, op: str, *operands: Any) -> Traced:
        operands = self._aligned(*operands)
        kind = "float" if op in _FLOAT_OPS else _common_kind(*operands)
        if kind == ("float" if op in _BIT_OPS else "bool"):
            raise TraceError(f"xp.{op} cannot be compiled for {self.dtypes[kind]} arrays.")
        args = tuple(self._node(operand, kind) for operand in operands)
        node = self.graph.add(op, args, _broadcast(args), "bool" if op in COMPARISONS else kind)
        whole = _common_whole(*operands) if op in _KEEP_WHOLE else None
        return Traced(self, node, _common_axes(*operands), whole)

    def _aligned(self, *operands: Any) -> tuple[Any, ...]:
        """A vector that lies down a column is turned, if it meets columns, as broadcasting asks."""
        arrays = [x for x in operands if isinstance(x, Traced)]
        if not any(x.axes == MATRIX or x.node.shape[1] > 1 for x in arrays):
            return operands
        return tuple(
            self.reshape(x, (1, -1)).showing((1,)) if getattr(x, "axes", ()) == (0,) else x
            for x in operands
        )

    def _reduced(self, name: str, x: Traced, axis: int | None, keepdims: Any) -> Traced:
        reduced = x.axes if axis is None else (x.axes[axis],)
        node = self._node(x, "float")
        if 1 in reduced and node.shape[1] > 1:
            node = self.graph.add(f"row_{name}", (node,), (node.shape[0], 1), "float")
        if 0 in reduced and name != "sum":
            raise TraceError(f"xp.{name} can be compiled only within each row, with axis=1.")
        if 0 in reduced:
            node = self.graph.add("column_sum", (node,), (1, node.shape[1]), "float")
        return Traced(self, node, tuple(a for a in x.axes if keepdims or a not in reduced))

    def _shifted(self, x: Traced, first: int, width: int) -> Traced:
        if (first, width) == (0, x.node.shape[1]):
            return x
        node = self._node(x, "float")
        shifted = self._record("shift", (node,), (node.shape[0], width), "float", first)
        return (
            self.astype(shifted, self.bool)
            if x.node.kind == "bool"
            else Traced(self, shifted.node, whole=x.whole)
        )

    def _record(
        self, op: str, args: tuple[Node, ...], shape: Shape, kind: Kind, detail: Any = None
    ) -> Traced:
        return Traced(self, self.graph.add(op, args, shape, kind, detail))

    def _node(self, value: Any, kind: Kind) -> Node:
        if not isinstance(value, Traced):
            return self._constant(value, kind, SCALAR)
        node = value.node
        if node.op == "transpose":
            node = self._transposed(node.args[0])
        if node.kind == "sparse":
            raise TraceError(_SPARSE_USE)
        if node.kind == kind:
            return node
        if kind == "bool":
            return self.not_equal(value, 0).node  # type: ignore[no-any-return]
        if node.kind == "float":
            raise TraceError("A cast from float to uint32 cannot be compiled.")
        return self.graph.add("cast", (node,), node.shape, kind)

    def _transposed(self, node: Node) -> Node:
        if 1 in node.shape and node.kind == "float":  # a product with 1 turns a vector
            one, is_row = self._constant(1, "float", SCALAR), node.shape[0] == 1
            args = (node, one) if is_row else (one, node)
            return self.graph.add("matmul", args, node.shape[::-1], "float", (is_row, not is_row))
        if node.op != "matmul" or node.args[0].kind == "sparse":
            raise TraceError("A transpose can be compiled only as one side of a matrix product.")
        flags = not node.detail[1], not node.detail[0]
        return self.graph.add("matmul", node.args[::-1], node.shape[::-1], "float", flags)

    def _constant(self, value: Any, kind: Kind, shape: Shape) -> Node:
        if not isinstance(value, float | int | Real):
            raise TraceError(f"A trace takes Python numbers, but not a {type(value).__name__}.")
        return self.graph.add("constant", (), shape, kind, self.dtypes[kind].type(value).item())

    def _kind(self, dtype: Any) -> Kind:
        if np.dtype(dtype).kind == "i":
            return "float"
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


def _common_whole(*operands: Any) -> Any:
    """The dtype of whole numbers that these all are, or None."""
    dtypes = [getattr(x, "whole", None) for x in operands if not isinstance(x, int)]
    return dtypes[0] if dtypes and all(dtype is not None for dtype in dtypes) else None


def _common_axes(*operands: Any) -> Axes:
    arrays = [x for x in operands if isinstance(x, Traced)]
    by_row = [x for x in arrays if x.axes == (0,) and x.shape[0] > 1]
    return max((x.axes for x in by_row + arrays), key=len, default=())


def _broadcast(args: tuple[Node, ...]) -> Shape:
    if len(shapes := {arg.shape for arg in args} - {SCALAR}) <= 1:  # the usual case, fast
        return shapes.pop() if shapes else SCALAR
    rows, columns = max(arg.shape[0] for arg in args), max(arg.shape[1] for arg in args)
    if any(arg.shape[0] not in (1, rows) or arg.shape[1] not in (1, columns) for arg in args):
        raise TraceError(f"Shapes {[arg.shape for arg in args]} do not broadcast together.")
    return rows, columns
