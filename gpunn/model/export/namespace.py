"""An Array API namespace that writes ONNX nodes, so that the maths is exported as it is written.

NumPy also does each operation on a sample row, which gives the result's shape and dtype. Composite
functions, such as `mean` and `clip`, are inherited from `gpunn.operators`.
"""

import math
from collections.abc import Callable, Collection, Sequence
from functools import partial
from numbers import Integral
from typing import Any, NoReturn

import array_api_compat.numpy as reference
import numpy as np
from onnx import helper, numpy_helper

from gpunn.backend.device import Host
from gpunn.errors import TraceError
from gpunn.operators import Composites, Operators, full_index

# The ONNX operator for each elementwise function of the Array API, and for `matmul`.
_OPERATORS = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "pow": "Pow",
    "negative": "Neg",
    "maximum": "Max",
    "minimum": "Min",
    "matmul": "MatMul",
    "less": "Less",
    "less_equal": "LessOrEqual",
    "equal": "Equal",
    "isnan": "IsNaN",
    "greater": "Greater",
    "greater_equal": "GreaterOrEqual",
    "logical_and": "And",
    "logical_or": "Or",
    "logical_xor": "Xor",
    "logical_not": "Not",
    "bitwise_and": "And",
    "bitwise_or": "Or",
    "bitwise_xor": "Xor",
    "bitwise_invert": "Not",
    "abs": "Abs",
    "sign": "Sign",
    "floor": "Floor",
    "round": "Round",
    "sqrt": "Sqrt",
    "exp": "Exp",
    "log": "Log",
    "tanh": "Tanh",
    "sin": "Sin",
}
# onnxruntime has these only in float32. Each operator's name is the function's, capitalised.
_FLOAT32_ONLY = {"tan", "asin", "acos", "atan", "sinh", "cosh", "acosh", "atanh", "ceil"}
_CREATORS = {"zeros", "ones", "full", "eye"}
_SMALL_CONSTANT = 64  # an array of up to this many numbers is not worth storing in float32


class Tensor(Operators):
    """A value in the graph. Its first axis has any number of rows, so that length is None."""

    xp: "Graph"
    device = "cpu"

    def __init__(self, xp: "Graph", name: str, sample: Host) -> None:
        self.xp = xp
        self.name = name
        self.sample = sample
        self.dtype = sample.dtype
        self.ndim = sample.ndim
        self.shape = (None, *sample.shape[1:])

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        return self.xp.astype(self, dtype)

    def take(self, indices: Any, axis: int) -> Any:
        return self.xp.take(self, indices, axis=axis)

    def __getitem__(self, key: Any) -> Any:
        return self.xp.getitem(self, key)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TraceError(
            "An array has no values while it is exported to ONNX, so it cannot be branched on or "
            "given to NumPy. Use xp's functions, such as xp.where, instead."
        )

    __bool__ = __float__ = __int__ = __array__ = __setitem__ = _refuse


class Graph(Composites):
    """The `xp` that exported code receives. NumPy's arrays become constants in it.

    It is also a `Library`, so scaling and decoding run on it as they do on a device.
    """

    float32, float64, bool = np.dtype("float32"), np.dtype("float64"), np.dtype("bool")
    int32, int64 = np.dtype("int32"), np.dtype("int64")
    finfo = staticmethod(reference.finfo)
    arange = staticmethod(reference.arange)

    def __init__(self, taken: Collection[str]) -> None:
        """`taken` are the names of the inputs and outputs, which no other value may have."""
        self.xp = self
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.rows: Any = None  # any vector with a value for each row, which gives their number
        # Other values' names start with more underscores than any taken name does.
        underscores = max(len(name) - len(name.lstrip("_")) for name in taken)
        self._prefix = "_" * (underscores + 1)

    def put(self, constant: Host) -> Host:
        """A constant stays a NumPy array until a node uses it. ONNX holds text as objects."""
        is_text = constant.dtype.kind in "SUT"
        return constant.astype(object) if is_text else constant

    def node(self, operator: str, operands: Sequence[Any], sample: Any, **attributes: Any) -> Any:
        """Add a node, and return its result. `sample` is that result for the sample row.

        If every operand is a constant, the sample is already the whole result, so no node is added.
        """
        if not _any_tensor(operands):
            return np.asarray(sample)
        names = [x.name if isinstance(x, Tensor) else self._constant(x) for x in operands]
        name = f"{self._prefix}{operator}{len(self.nodes)}"
        outputs = [name]
        if operator == "TopK":  # its second output is not used, but must have a name
            outputs.append(f"{name}.places")
        self.nodes.append(helper.make_node(operator, names, outputs, **attributes))
        return Tensor(self, name, np.asarray(sample))

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name in _OPERATORS or name in _FLOAT32_ONLY:
            return partial(self._elementwise, name)
        if name in _CREATORS:
            return partial(self._created, name)
        raise TraceError(
            f"xp.{name} cannot be exported to ONNX. Write it with the operations that "
            "docs/extending.md lists."
        )

    def astype(self, x: Any, dtype: Any, copy: Any = True) -> Any:
        if not isinstance(x, Tensor):
            return np.asarray(x, dtype)
        if x.dtype == dtype:
            return x
        to = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return self.node("Cast", [x], x.sample.astype(dtype), to=to)

    def asarray(self, x: Any, dtype: Any = None, device: Any = None) -> Any:
        return self.astype(x, dtype or np.result_type(_sample(x)))

    def where(self, condition: Any, a: Any, b: Any) -> Any:
        sample = np.where(*_samples(condition, a, b))
        a, b = self.astype(a, sample.dtype), self.astype(b, sample.dtype)
        return self.node("Where", [condition, a, b], sample)

    def take(self, x: Any, indices: Any, *, axis: int) -> Any:
        table, places = _samples(x, indices)
        return self.node("Gather", [x, indices], table.take(places, axis), axis=axis)

    def concat(self, parts: Sequence[Tensor], axis: int = 0) -> Any:
        return self.node("Concat", parts, np.concatenate(_samples(*parts), axis), axis=axis)

    def reshape(self, x: Any, shape: Sequence[int]) -> Any:
        """A tensor keeps its rows, so the first length in `shape` is ignored for one."""
        if not isinstance(x, Tensor):
            return np.reshape(x, shape)
        sample = x.sample.reshape(1, *shape[1:])
        if sample.shape == x.sample.shape:
            return x
        return self.node("Reshape", [x, np.array([-1, *sample.shape[1:]], np.int64)], sample)

    def sum(self, x: Any, axis: int | None = None, keepdims: Any = False) -> Any:
        return self._reduced("sum", x, axis, keepdims)

    def max(self, x: Any, axis: int | None = None, keepdims: Any = False) -> Any:
        return self._reduced("max", x, axis, keepdims)

    def argmax(self, x: Any, axis: int | None = None, keepdims: Any = False) -> Any:
        _require_within_rows("argmax", x, axis)
        sample = np.argmax(_sample(x), axis=axis, keepdims=keepdims).astype(np.int64)
        return self.node("ArgMax", [x], sample, axis=axis, keepdims=int(keepdims))

    def sort(self, x: Any, axis: int = -1) -> Any:
        _require_within_rows("sort", x, axis)
        sample = np.sort(_sample(x), axis=axis)
        count = np.array([sample.shape[axis]], np.int64)  # the smallest, when that is all of them
        return self.node("TopK", [x, count], sample, axis=axis, largest=0)

    def matrix_transpose(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x.mT
        if x.ndim < 3:
            raise TraceError("A transpose of rows cannot be exported to ONNX.")
        order = [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2]
        return self.node("Transpose", [x], x.sample.mT, perm=order)

    def getitem(self, x: Tensor, key: Any) -> Any:
        """Index by slices, integers and None. All the rows must be kept, and must stay first."""
        rows, *others = full_index(key, x.ndim)
        is_basic = all(isinstance(item, slice | Integral | None) for item in others)
        if rows != slice(None) or not is_basic:
            raise TraceError(f"Indexing by {key!r} cannot be exported to ONNX.")
        # Each axis is narrowed in turn. One reshape then drops or adds the axes of length 1.
        picked = x
        items = [item for item in others if item is not None]
        for axis, item in enumerate(items, start=1):
            every_place = np.arange(x.sample.shape[axis])
            places = np.atleast_1d(every_place[item])
            if not np.array_equal(places, every_place):
                picked = self.take(picked, places, axis=axis)
        return self.reshape(picked, (-1, *x.sample[key].shape[1:]))

    def full_like(self, x: Any, fill_value: float, dtype: Any = None) -> Any:
        if not isinstance(x, Tensor):
            return np.full_like(x, fill_value, dtype)
        shape = self.node("Shape", [x], np.array(x.sample.shape))
        sample = np.full_like(x.sample, fill_value, dtype)
        return self.node("Expand", [np.array(fill_value, sample.dtype), shape], sample)

    # ONNX or onnxruntime lacks these, at least in float64, so they are built from other operations.
    # The tracer and the tape have them as primitives, which is why `Composites` does not.

    def not_equal(self, a: Any, b: Any) -> Any:
        return ~self.equal(a, b)

    def cos(self, x: Any) -> Any:
        return self.sin(x + math.pi / 2)

    def expm1(self, x: Any) -> Any:
        return self.exp(x) - 1

    def log1p(self, x: Any) -> Any:
        return self.log(1 + x)

    def asinh(self, x: Any) -> Any:
        return self.sign(x) * self.log(self.abs(x) + self.sqrt(x * x + 1))

    @np.errstate(all="ignore")
    def _elementwise(self, name: str, *operands: Any) -> Any:
        sample = getattr(reference, name)(*_samples(*operands))
        if not _any_tensor(operands):
            return sample
        dtype = np.result_type(*_samples(*operands), sample)  # ONNX does no type promotion
        if name in _FLOAT32_ONLY:
            narrowed = self.astype(operands[0], np.float32)
            return self.node(name.title(), [narrowed], sample.astype(np.float32)).astype(dtype)
        if name.startswith(("logical", "bitwise")):
            if sample.dtype != bool:
                raise TraceError(f"xp.{name} can be exported to ONNX for booleans only.")
            dtype = sample.dtype
        elif dtype == np.bool_:  # ONNX does no arithmetic on booleans
            numbers = [self.astype(x, float) for x in operands]
            return self._elementwise(name, *numbers).astype(bool)
        return self.node(_OPERATORS[name], [self.astype(x, dtype) for x in operands], sample)

    def _created(self, name: str, shape: Any, *arguments: Any, **options: Any) -> Any:
        """Create a constant. If its shape has a tensor's rows, repeat one row that many times."""
        create = getattr(reference, name)
        has_rows = isinstance(shape, Sequence) and shape[0] is None
        if not has_rows:
            return create(shape, *arguments, **options)
        row = create((1, *shape[1:]), *arguments, **options)
        return self.take(row, self.zeros_like(self.rows, dtype=self.int64), axis=0)

    def _reduced(self, name: str, x: Any, axis: int | None, keepdims: Any) -> Any:
        if x.dtype == bool:  # ONNX reduces only numbers
            x = self.astype(x, self.int64)
        sample = getattr(np, name)(_sample(x), axis=axis, keepdims=keepdims)
        if not isinstance(x, Tensor):
            return sample
        _require_within_rows(name, x, axis)
        axes = np.array([axis], np.int64)
        return self.node(f"Reduce{name.title()}", [x, axes], sample, keepdims=int(keepdims))

    def _constant(self, value: Host) -> str:
        """Store an array in the graph, and return its name."""
        if value.dtype == np.float64 and value.size > _SMALL_CONSTANT:
            with np.errstate(over="ignore"):
                narrowed = value.astype(np.float32)
            if (narrowed == value).all():  # this is true of most weights, and halves the file
                stored = Tensor(self, self._constant(narrowed), narrowed)
                return str(self.astype(stored, self.float64).name)
        name = f"{self._prefix}{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(value, name))
        return name


def _require_within_rows(name: str, x: Any, axis: int | None) -> None:
    if isinstance(x, Tensor) and (axis is None or axis % x.ndim == 0):
        raise TraceError(f"xp.{name} over rows cannot be exported to ONNX.")


def _any_tensor(operands: Sequence[Any]) -> bool:
    return any(isinstance(x, Tensor) for x in operands)


def _sample(x: Any) -> Any:
    return x.sample if isinstance(x, Tensor) else x


def _samples(*operands: Any) -> list[Any]:
    return [_sample(x) for x in operands]
