"""An Array API namespace that records operations instead of doing them."""

import functools
import math
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from types import SimpleNamespace
from typing import Any

import numpy as np

from gpunn.engines.trace.ir import (
    COMPARISONS,
    SCALAR,
    Graph,
    Kind,
    Node,
    Shape,
    is_dense_product,
    transposes_left,
    transposes_right,
)
from gpunn.engines.trace.traced import COLUMN_VECTOR, MATRIX, ROW_VECTOR, Axes, Traced
from gpunn.errors import TraceError
from gpunn.operators import Composites, full_index

_FLOAT_FUNCTIONS = {"abs", "floor", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "sin", "cos"}
_FLOAT_OPS = _FLOAT_FUNCTIONS | {"negative", "divide", "maximum", "minimum", "pow"}
_BIT_OPS = {"bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_left_shift", "bitwise_right_shift"}
_DIRECT_OPS = _FLOAT_OPS | _BIT_OPS | COMPARISONS | {"add", "subtract", "multiply"}
_INTEGER_PRESERVING_OPS = {"add", "subtract", "multiply", "negative", "abs", "maximum", "minimum"}
_UNROLLED_POWERS = (1, 2, 3, 4)  # these are recorded as multiplications
_SPARSE_USE = "Of sparse rows x, only x @ a and x.T @ a can be compiled."


class Tracer(Composites):
    """The `xp` that a traced function receives."""

    float32 = np.dtype("float32")
    float64 = np.dtype("float64")
    int32 = np.dtype("int32")
    int64 = np.dtype("int64")
    uint32 = np.dtype("uint32")
    bool = np.dtype("bool")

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
        rows, columns = (1,) * (2 - len(lengths)) + lengths
        node = self._constant(fill_value, "float", (rows, columns))
        axes = {0: (), 1: ROW_VECTOR, 2: MATRIX}[len(lengths)]
        filled = Traced(self, node, axes)
        return filled if dtype is None else self.astype(filled, dtype)

    def full_like(self, x: Traced, fill_value: float, dtype: Any = None) -> Traced:
        kind = x.node.kind if dtype is None else self._kind(dtype)
        return Traced(self, self._constant(fill_value, kind, x.node.shape), x.axes)

    def arange(self, *bounds: int, dtype: Any = int64, device: Any = None) -> Any:
        wanted = range(*bounds)
        places = self._record("column_number", (), (1, len(wanted)), "uint")
        numbers = self.astype(places.showing(ROW_VECTOR), dtype)
        if wanted == range(len(wanted)):
            return numbers
        return wanted.start + wanted.step * numbers

    def astype(self, x: Traced, dtype: Any, copy: Any = True) -> Traced:
        converted = Traced(self, self._node(x, self._kind(dtype)), x.axes)
        if np.dtype(dtype).kind != "i":
            return converted
        if x.node.kind == "float" and x.int_dtype is None:  # truncate towards zero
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
        """Add or drop axes of length 1. No other change of shape can be compiled."""
        size = math.prod(x.shape)
        known_size = math.prod(length for length in shape if length != -1)
        wanted = tuple(size // known_size if length == -1 else length for length in shape)
        if wanted == x.shape:
            return x
        for axes in MATRIX, ROW_VECTOR, COLUMN_VECTOR, ():
            if x.showing(axes).shape == wanted and math.prod(wanted) == size:
                return x.showing(axes)
        if wanted == x.node.shape[::-1] and 1 in wanted:
            return self.matrix_transpose(x.showing(MATRIX))
        raise TraceError(f"xp.reshape from {x.shape} to {tuple(shape)} cannot be compiled.")

    def broadcast_to(self, x: Traced, shape: Sequence[int]) -> Any:
        return x + self.zeros(shape, dtype=x.dtype)

    def matrix_transpose(self, x: Traced) -> Traced:
        """Record a transpose. It is never stored, but is folded into a product later on."""
        node = x.node
        if node.op == "transpose":
            return Traced(self, node.args[0])
        if node.shape == SCALAR:
            return Traced(self, node)
        node = self._product_operand(node)
        return self._record("transpose", (node,), node.shape[::-1], "float")

    def getitem(self, x: Traced, key: Any) -> Traced:
        """Take neighbouring columns, and add or drop axes of length 1."""
        items = full_index(key, x.ndim)
        axes = iter(x.axes)
        result = x.showing(MATRIX)
        shape = []
        for item in items:
            if item is None:
                shape.append(1)
                continue
            axis = next(axes)
            everything = range(x.node.shape[axis])
            taken = _positions(everything, item)
            if isinstance(item, slice):
                shape.append(len(taken))
            if taken == everything:
                continue
            if axis == 0 or taken.step != 1 or not taken:
                raise TraceError(
                    f"Indexing by {key!r} cannot be compiled. Only neighbouring columns can be "
                    "taken, as in x[:, 0] and x[:, 2:5]."
                )
            result = self._shifted(result, taken.start, len(taken))
        if x.ndim == 2 and len(shape) == 1:
            # From a length of 1, `reshape` could not tell which axis is left.
            return result.showing(ROW_VECTOR if isinstance(items[0], Integral) else COLUMN_VECTOR)
        return self.reshape(result, shape)

    def concat(self, arrays: Sequence[Traced], axis: int = 0) -> Any:
        """Shift each array to its columns of the result, and add them up."""
        if any(x.axes[axis] != 1 for x in arrays):
            raise TraceError("xp.concat can be compiled only along the columns, with axis=1.")
        width = sum(x.node.shape[1] for x in arrays)
        start = 0
        parts: list[Traced] = []
        for x in arrays:
            is_zero = x.node.op == "constant" and x.node.detail == 0
            is_last_chance = x is arrays[-1] and not parts  # the sum needs at least one part
            if not is_zero or is_last_chance:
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
        left_transposed = a.node.op == "transpose"
        right_transposed = b.node.op == "transpose"
        left = a.node.args[0] if left_transposed else a.node
        right = b.node.args[0] if right_transposed else b.node
        if right.kind == "sparse" or (left.kind == "sparse" and right_transposed):
            raise TraceError(_SPARSE_USE)
        args = self._product_operand(left), self._product_operand(right)
        transposed = left_transposed, right_transposed
        return self._record("matmul", args, (a.shape[0], b.shape[1]), "float", transposed)

    def sum(self, x: Traced, axis: int | None = None, keepdims: Any = False) -> Traced:
        return self._reduced("sum", x, axis, keepdims)

    def max(self, x: Traced, axis: int | None = None, keepdims: Any = False) -> Traced:
        return self._reduced("max", x, axis, keepdims)

    def take(self, x: Traced, indices: Traced, axis: int | None = None) -> Any:
        if x.ndim == 1:
            return self.take(x[:, None], indices, axis=0)[:, 0]
        if x.ndim != 2 or axis != 0 or getattr(indices, "axes", None) != COLUMN_VECTOR:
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
        return Traced(self, node, _common_axes(condition, a, b), _common_int_dtype(a, b))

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
        if isinstance(exponent, Real) and exponent in _UNROLLED_POWERS:
            return x if exponent == 1 else self.multiply(x, self.pow(x, exponent - 1))
        return self._elementwise("pow", x, exponent)

    def _elementwise(self, op: str, *operands: Any) -> Traced:
        operands = self._aligned(*operands)
        kind = "float" if op in _FLOAT_OPS else _common_kind(*operands)
        unsupported_kind = "float" if op in _BIT_OPS else "bool"
        if kind == unsupported_kind:
            raise TraceError(f"xp.{op} cannot be compiled for {self.dtypes[kind]} arrays.")
        args = tuple(self._node(operand, kind) for operand in operands)
        node = self.graph.add(op, args, _broadcast(args), "bool" if op in COMPARISONS else kind)
        int_dtype = _common_int_dtype(*operands) if op in _INTEGER_PRESERVING_OPS else None
        return Traced(self, node, _common_axes(*operands), int_dtype)

    def _aligned(self, *operands: Any) -> tuple[Any, ...]:
        """Turn column vectors into rows if an operand has columns, as broadcasting requires."""
        arrays = [x for x in operands if isinstance(x, Traced)]
        if not any(x.axes == MATRIX or x.node.shape[1] > 1 for x in arrays):
            return operands
        aligned = []
        for x in operands:
            if isinstance(x, Traced) and x.axes == COLUMN_VECTOR:
                x = self.reshape(x, (1, -1)).showing(ROW_VECTOR)
            aligned.append(x)
        return tuple(aligned)

    def _reduced(self, name: str, x: Traced, axis: int | None, keepdims: Any) -> Traced:
        reduced = x.axes if axis is None else (x.axes[axis],)
        node = self._node(x, "float")
        if 1 in reduced and node.shape[1] > 1:
            node = self.graph.add(f"row_{name}", (node,), (node.shape[0], 1), "float")
        if 0 in reduced:
            if name != "sum":
                raise TraceError(f"xp.{name} can be compiled only within each row, with axis=1.")
            node = self.graph.add("column_sum", (node,), (1, node.shape[1]), "float")
        return Traced(self, node, tuple(a for a in x.axes if keepdims or a not in reduced))

    def _shifted(self, x: Traced, first: int, width: int) -> Traced:
        """Take `width` columns, starting at column `first`. Those that lie outside x are 0."""
        if first == 0 and width == x.node.shape[1]:
            return x
        node = self._node(x, "float")
        shifted = self._record("shift", (node,), (node.shape[0], width), "float", first)
        if x.node.kind == "bool":
            return self.astype(shifted, self.bool)
        return Traced(self, shifted.node, int_dtype=x.int_dtype)

    def _product_operand(self, node: Node) -> Node:
        return node if node.kind == "sparse" else self._node(Traced(self, node), "float")

    def _record(
        self, op: str, args: tuple[Node, ...], shape: Shape, kind: Kind, detail: Any = None
    ) -> Traced:
        return Traced(self, self.graph.add(op, args, shape, kind, detail))

    def _node(self, value: Any, kind: Kind) -> Node:
        """Convert an array or a Python number into a dense node of this kind."""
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
        """Compute a node's transpose as a product, since back ends have no other way to."""
        shape = node.shape[::-1]
        if 1 in node.shape and node.kind == "float":
            one = self._constant(1, "float", SCALAR)
            if node.shape[0] == 1:
                return self.graph.add("matmul", (node, one), shape, "float", (True, False))
            return self.graph.add("matmul", (one, node), shape, "float", (False, True))
        if not is_dense_product(node):
            raise TraceError("A transpose can be compiled only as one side of a matrix product.")
        # (a @ b).T is b.T @ a.T.
        left, right = node.args
        transposed = not transposes_right(node), not transposes_left(node)
        return self.graph.add("matmul", (right, left), shape, "float", transposed)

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


def _positions(everything: range, item: Any) -> range:
    """Return the positions that a slice or an integer picks. Any other index picks none."""
    if isinstance(item, slice):
        return everything[item]
    if isinstance(item, Integral):
        position = everything[int(item)]
        return range(position, position + 1)
    return range(0)


def _common_kind(*operands: Any) -> Kind:
    """Return the kind that these arrays and Python numbers are promoted to."""
    if isinstance(operands[0], Traced) and operands[0].node.kind == "float":  # the usual case
        return "float"
    kinds = {operand.node.kind for operand in operands if isinstance(operand, Traced)}
    numbers = [operand for operand in operands if not isinstance(operand, Traced | bool)]
    if kinds == {"bool"} and not numbers:
        return "bool"
    if "uint" in kinds and "float" not in kinds and all(isinstance(n, int) for n in numbers):
        return "uint"
    return "float"


def _common_int_dtype(*operands: Any) -> Any:
    """Return the first array's integer dtype if every operand is an integer, and else None."""
    dtypes = [getattr(x, "int_dtype", None) for x in operands if not isinstance(x, int)]
    return dtypes[0] if dtypes and all(dtype is not None for dtype in dtypes) else None


def _common_axes(*operands: Any) -> Axes:
    """Return the axes of the operand that has most. Among vectors, a long column comes first."""
    arrays = [x for x in operands if isinstance(x, Traced)]
    columns = [x for x in arrays if x.axes == COLUMN_VECTOR and x.shape[0] > 1]
    return max((x.axes for x in columns + arrays), key=len, default=())


def _broadcast(args: tuple[Node, ...]) -> Shape:
    shapes = {arg.shape for arg in args} - {SCALAR}
    if len(shapes) <= 1:  # the usual case needs no more work
        return shapes.pop() if shapes else SCALAR
    rows = max(arg.shape[0] for arg in args)
    columns = max(arg.shape[1] for arg in args)
    if any(arg.shape[0] not in (1, rows) or arg.shape[1] not in (1, columns) for arg in args):
        raise TraceError(f"Shapes {[arg.shape for arg in args]} do not broadcast together.")
    return rows, columns
