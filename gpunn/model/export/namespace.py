"""An Array API namespace that writes ONNX nodes, so that the maths is exported as it is written.

Each operation is also done by NumPy, on a sample row, which settles its shape and dtype.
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
    **{name: name.title() for name in ("abs", "sign", "sqrt", "exp", "log", "tanh", "sin")},
    **{name: name.title() for name in ("floor", "round")},
}
# onnxruntime has these in float32 alone.
_SINGLE = {"tan", "asin", "acos", "atan", "sinh", "cosh", "acosh", "atanh", "ceil"}


class Tensor(Operators):
    """A value in the graph, whose first axis has any number of rows."""

    xp: "Graph"
    device = "cpu"

    def __init__(self, xp: "Graph", name: str, sample: Host) -> None:
        self.xp, self.name, self.sample = xp, name, sample
        self.dtype, self.ndim, self.shape = sample.dtype, sample.ndim, (None, *sample.shape[1:])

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
    """The `xp` that exported code receives, and its device: NumPy's arrays become constants."""

    float32, float64, bool = np.dtype("float32"), np.dtype("float64"), np.dtype("bool")
    int32, int64 = np.dtype("int32"), np.dtype("int64")
    finfo, arange = staticmethod(reference.finfo), staticmethod(reference.arange)
    put = staticmethod(np.asarray)

    def __init__(self, taken: Collection[str]) -> None:
        """`taken` are the names of the inputs and outputs."""
        self.xp, self._prefix = self, "_" * (1 + max(len(n) - len(n.lstrip("_")) for n in taken))
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.rows: Any = None  # any vector with a value for each row

    def node(self, operator: str, operands: Sequence[Any], sample: Any, **attributes: Any) -> Any:
        if not any(isinstance(x, Tensor) for x in operands):  # work on parameters alone is done now
            return np.asarray(sample)
        names = [x.name if isinstance(x, Tensor) else self._constant(x) for x in operands]
        name = f"{self._prefix}{operator}{len(self.nodes)}"
        outputs = [name, f"{name}.places"] if operator == "TopK" else [name]
        self.nodes.append(helper.make_node(operator, names, outputs, **attributes))
        return Tensor(self, name, np.asarray(sample))

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name in _OPERATORS or name in _SINGLE:
            return partial(self._elementwise, name)
        if name in ("zeros", "ones", "full", "eye"):
            return partial(self._made, name)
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

    def where(self, condition: Any, a: Any, b: Any) -> Any:
        sample = np.where(*_samples(condition, a, b))
        return self.node(
            "Where", [condition, *(self.astype(x, sample.dtype) for x in (a, b))], sample
        )

    def take(self, x: Any, indices: Any, *, axis: int) -> Any:
        table, places = _samples(x, indices)
        return self.node("Gather", [x, indices], table.take(places, axis), axis=axis)

    def concat(self, parts: Sequence[Tensor], axis: int = 0) -> Any:
        return self.node("Concat", parts, np.concatenate(_samples(*parts), axis), axis=axis)

    def reshape(self, x: Any, shape: Sequence[int]) -> Any:
        """A tensor's first length is that of its rows, however it is given."""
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

    def matrix_transpose(self, x: Any) -> Any:
        if isinstance(x, Tensor):
            raise TraceError("A transpose of rows cannot be exported to ONNX.")
        return x.mT

    def getitem(self, x: Tensor, key: Any) -> Any:
        """All the rows must be kept, and stay first."""
        rows, *others = full_index(key, x.ndim)
        if rows != slice(None) or not all(isinstance(i, slice | Integral | None) for i in others):
            raise TraceError(f"Indexing by {key!r} cannot be exported to ONNX.")
        picked = x
        for axis, item in enumerate((item for item in others if item is not None), 1):
            if item != slice(None):
                places = np.atleast_1d(np.arange(x.sample.shape[axis])[item])
                picked = self.take(picked, places, axis=axis)
        return self.reshape(picked, (-1, *x.sample[key].shape[1:]))

    def full_like(self, x: Any, fill_value: float, dtype: Any = None) -> Any:
        if not isinstance(x, Tensor):
            return np.full_like(x, fill_value, dtype)
        shape = self.node("Shape", [x], np.array(x.sample.shape))
        sample = np.full_like(x.sample, fill_value, dtype)
        return self.node("Expand", [np.array(fill_value, sample.dtype), shape], sample)

    # The rest is spelled with the operations above.

    def asarray(self, x: Any, dtype: Any = None, device: Any = None) -> Any:
        return self.astype(x, dtype or np.result_type(*_samples(x)))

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
        if not any(isinstance(x, Tensor) for x in operands):
            return sample
        dtype = np.result_type(*_samples(*operands), sample)
        if name in _SINGLE:
            single = self.astype(operands[0], np.float32)
            return self.node(name.title(), [single], sample.astype(np.float32)).astype(dtype)
        if name.startswith(("logical", "bitwise")):
            if sample.dtype != bool:
                raise TraceError(f"xp.{name} can be exported to ONNX for booleans only.")
            dtype = sample.dtype
        elif dtype == np.bool_:  # ONNX does no arithmetic on booleans
            numbers = [self.astype(x, float) for x in operands]
            return self._elementwise(name, *numbers).astype(bool)
        return self.node(_OPERATORS[name], [self.astype(x, dtype) for x in operands], sample)

    def _made(self, name: str, shape: Any, *arguments: Any, **options: Any) -> Any:
        if not (isinstance(shape, Sequence) and shape[0] is None):
            return getattr(reference, name)(shape, *arguments, **options)
        row = getattr(reference, name)((1, *shape[1:]), *arguments, **options)
        return self.take(row, self.zeros_like(self.rows, dtype=self.int64), axis=0)

    def _reduced(self, name: str, x: Any, axis: int | None, keepdims: Any) -> Any:
        x = self.astype(x, self.int64) if x.dtype == bool else x  # ONNX reduces only numbers
        sample = getattr(np, name)(*_samples(x), axis=axis, keepdims=keepdims)
        if not isinstance(x, Tensor):
            return sample
        if axis is None or axis % x.ndim == 0:
            raise TraceError(f"xp.{name} over rows cannot be exported to ONNX.")
        axes = np.array([axis], np.int64)
        return self.node(f"Reduce{name.title()}", [x, axes], sample, keepdims=int(keepdims))

    def _constant(self, value: Host) -> str:
        with np.errstate(over="ignore"):
            is_single = (
                value.dtype == float and value.size > 64 and (value.astype("f4") == value).all()
            )
        if is_single:  # as most weights are, which halves the file
            single = Tensor(self, self._constant(value.astype("f4")), value.astype("f4"))
            return str(self.astype(single, self.float64).name)
        self.constants.append(
            numpy_helper.from_array(value, f"{self._prefix}{len(self.constants)}")
        )
        return str(self.constants[-1].name)


def _samples(*operands: Any) -> list[Any]:
    return [x.sample if isinstance(x, Tensor) else x for x in operands]
