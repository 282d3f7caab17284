"""An Array API namespace that writes ONNX nodes, so that the maths is exported as it is written.

Each operation is also done by NumPy, on a sample row, which settles its shape and dtype.
"""

import math
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NoReturn

import array_api_compat.numpy as reference
import numpy as np
from onnx import TensorProto, helper, numpy_helper

from gpunn.backend.device import Host
from gpunn.engines.trace.operators import Operators
from gpunn.errors import TraceError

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
    **{name: name.title() for name in ("floor", "round", "reciprocal")},
}
# onnxruntime has these in float32 alone.
_SINGLE = {"tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "ceil"}


class Tensor(Operators):
    """A value in the graph, whose first axis has any number of rows."""

    xp: "Graph"
    device = "cpu"

    def __init__(self, xp: "Graph", name: str, sample: Host) -> None:
        self.xp, self.name, self.sample = xp, name, sample
        self.dtype, self.ndim, self.shape = sample.dtype, sample.ndim, (None, *sample.shape[1:])

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        return self.xp.astype(self, dtype)

    def take(self, indices: Any, axis: int) -> "Tensor":
        return self.xp.take(self, indices, axis=axis)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TraceError(
            "An array has no values while it is exported to ONNX, so it cannot be indexed, "
            "branched on or given to NumPy. Use xp's functions, such as xp.where, instead."
        )

    __bool__ = __float__ = __int__ = __array__ = __getitem__ = __setitem__ = _refuse


class Graph:
    """The `xp` that exported code receives, and its device: NumPy's arrays become constants."""

    float32, float64, bool = np.dtype("float32"), np.dtype("float64"), np.dtype("bool")
    pi, e, inf, nan = math.pi, math.e, math.inf, math.nan
    finfo, arange = staticmethod(reference.finfo), staticmethod(reference.arange)
    put = staticmethod(np.asarray)

    def __init__(self, taken: Collection[str]) -> None:
        """`taken` are the names of the inputs and outputs."""
        self.xp, self._prefix = self, "_" * (1 + max(len(n) - len(n.lstrip("_")) for n in taken))
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def node(
        self, operator: str, operands: Sequence[Any], sample: Any, **attributes: Any
    ) -> Tensor:
        names = [x.name if isinstance(x, Tensor) else self._constant(x) for x in operands]
        name = f"{self._prefix}{operator}{len(self.nodes)}"
        outputs = [name, f"{name}.places"] if operator == "TopK" else [name]
        self.nodes.append(helper.make_node(operator, names, outputs, **attributes))
        return Tensor(self, name, np.asarray(sample))

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name in _OPERATORS or name in _SINGLE:
            return partial(self._elementwise, name)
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

    def where(self, condition: Any, a: Any, b: Any) -> Tensor:
        sample = np.where(*_samples(condition, a, b))
        return self.node(
            "Where", [condition, *(self.astype(x, sample.dtype) for x in (a, b))], sample
        )

    def take(self, x: Any, indices: Any, *, axis: int) -> Tensor:
        table, places = _samples(x, indices)
        return self.node("Gather", [x, indices], table.take(places, axis), axis=axis)

    def concat(self, parts: Sequence[Tensor], *, axis: int) -> Tensor:
        return self.node("Concat", parts, np.concatenate(_samples(*parts), axis), axis=axis)

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        """`shape` starts with -1, for the rows."""
        return self.node("Reshape", [x, np.array(shape, np.int64)], x.sample.reshape(shape))

    def sum(self, x: Tensor, *, axis: int | None = None, keepdims: Any = False) -> Tensor:
        return self._along_rows("ReduceSum", x, axis, keepdims)

    def max(self, x: Tensor, *, axis: int | None = None, keepdims: Any = False) -> Tensor:
        return self._along_rows("ReduceMax", x, axis, keepdims)

    def full_like(self, x: Tensor, fill_value: float, dtype: Any = None) -> Tensor:
        shape = self.node("Shape", [x], np.array(x.sample.shape))
        sample = np.full_like(x.sample, fill_value, dtype)
        return self.node("Expand", [np.array(fill_value, sample.dtype), shape], sample)

    # The rest is spelled with the operations above.

    def asarray(self, x: Any, dtype: Any = None, device: Any = None) -> Any:
        return self.astype(x, dtype or np.result_type(*_samples(x)))

    def ones_like(self, x: Tensor, dtype: Any = None) -> Tensor:
        return self.full_like(x, 1, dtype)

    def zeros_like(self, x: Tensor, dtype: Any = None) -> Tensor:
        return self.full_like(x, 0, dtype)

    def not_equal(self, a: Any, b: Any) -> Any:
        return ~self.equal(a, b)

    def remainder(self, a: Any, b: Any) -> Any:
        return a - self.floor(a / b) * b

    def square(self, x: Any) -> Any:
        return x * x

    def cos(self, x: Any) -> Any:
        return self.sin(x + math.pi / 2)

    def expm1(self, x: Any) -> Any:
        return self.exp(x) - 1

    def log1p(self, x: Any) -> Any:
        return self.log(1 + x)

    def logaddexp(self, a: Any, b: Any) -> Any:
        return self.maximum(a, b) + self.log1p(self.exp(-self.abs(a - b)))

    def clip(self, x: Any, min: Any = None, max: Any = None) -> Any:
        x = x if min is None else self.maximum(x, min)
        return x if max is None else self.minimum(x, max)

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

    def _along_rows(self, operator: str, x: Tensor, axis: int | None, keepdims: Any) -> Tensor:
        if axis not in (1, -1) or not keepdims:
            raise TraceError(f"{operator} cannot be exported to ONNX with {axis=} and {keepdims=}.")
        return self.node(operator, [x, np.array([1], np.int64)], x.sample[:, :1])

    def _constant(self, value: Host) -> str:
        with np.errstate(over="ignore"):
            is_single = (
                value.dtype == float and value.size > 64 and (value.astype("f4") == value).all()
            )
        if is_single:  # as most weights are, which halves the file
            return self.node("Cast", [value.astype("f4")], value, to=TensorProto.DOUBLE).name
        self.constants.append(
            numpy_helper.from_array(value, f"{self._prefix}{len(self.constants)}")
        )
        return str(self.constants[-1].name)


def _samples(*operands: Any) -> list[Any]:
    return [x.sample if isinstance(x, Tensor) else x for x in operands]
