"""What the namespaces that record share: the tracer, the tape of derivatives, and ONNX's."""

import math
from collections.abc import Callable, Sequence
from typing import Any


def _operator(name: str, *, swap: bool = False) -> Callable[..., Any]:
    def method(self: "Operators", *others: Any, **options: Any) -> Any:
        return getattr(self.xp, name)(*((*others, self) if swap else (self, *others)), **options)

    return method


class Operators:
    """Python's operators for an array. Each calls its function in `xp`."""

    __array_ufunc__ = None  # makes NumPy's values defer to our reflected operators
    xp: Any

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swap=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swap=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swap=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", swap=True)
    __lt__, __gt__ = _operator("less"), _operator("greater")
    __le__, __ge__ = _operator("less_equal"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")
    __and__, __or__ = _operator("bitwise_and"), _operator("bitwise_or")
    __xor__, __invert__ = _operator("bitwise_xor"), _operator("logical_not")
    __lshift__, __rshift__ = _operator("bitwise_left_shift"), _operator("bitwise_right_shift")
    __neg__, __abs__, __matmul__ = _operator("negative"), _operator("abs"), _operator("matmul")
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", swap=True)
    __pos__ = _operator("positive")
    __rand__, __ror__ = _operator("bitwise_and", swap=True), _operator("bitwise_or", swap=True)
    __rmatmul__ = _operator("matmul", swap=True)

    @property
    def T(self) -> Any:
        return self.xp.matrix_transpose(self)

    mT = T

    def __array_namespace__(self, api_version: str | None = None) -> Any:
        return self.xp


class Composites:
    """Functions of the standard, spelled with simpler ones. A namespace inherits them."""

    pi, e, inf, nan, newaxis = math.pi, math.e, math.inf, math.nan, None

    def __getattr__(self, name: str) -> Any:
        raise NotImplementedError

    def ones_like(self, x: Any, dtype: Any = None) -> Any:
        return self.full_like(x, 1, dtype=dtype)

    def zeros_like(self, x: Any, dtype: Any = None) -> Any:
        return self.full_like(x, 0, dtype=dtype)

    def positive(self, x: Any) -> Any:
        return x

    def square(self, x: Any) -> Any:
        return x * x

    def reciprocal(self, x: Any) -> Any:
        return 1 / x

    def log2(self, x: Any) -> Any:
        return self.log(x) / math.log(2)

    def log10(self, x: Any) -> Any:
        return self.log(x) / math.log(10)

    def remainder(self, a: Any, b: Any) -> Any:
        return a - self.floor(a / b) * b

    def clip(self, x: Any, min: Any = None, max: Any = None) -> Any:
        x = x if min is None else self.maximum(x, min)
        return x if max is None else self.minimum(x, max)

    def logaddexp(self, a: Any, b: Any) -> Any:
        larger, smaller = self.where(a > b, a, b), self.where(a > b, b, a)
        return larger + self.log1p(self.exp(smaller - larger))

    def min(self, x: Any, axis: int | None = None, keepdims: bool = False) -> Any:
        return -self.max(-x, axis=axis, keepdims=keepdims)

    def mean(self, x: Any, axis: int | None = None, keepdims: bool = False) -> Any:
        return self.sum(x, axis=axis, keepdims=keepdims) / _count(x, axis)

    def var(
        self, x: Any, axis: int | None = None, correction: float = 0, keepdims: bool = False
    ) -> Any:
        centred = x - self.mean(x, axis=axis, keepdims=True)
        squares = self.sum(centred * centred, axis=axis, keepdims=keepdims)
        return squares / (_count(x, axis) - correction)

    def std(self, x: Any, **options: Any) -> Any:
        """Where all values are equal its slope is 0, as PyTorch's is, and not NaN."""
        variance = self.var(x, **options)
        return self.where(variance == 0, 0.0, self.sqrt(self.where(variance == 0, 1.0, variance)))

    def stack(self, arrays: Sequence[Any], axis: int = 0) -> Any:
        return self.concat([self.expand_dims(x, axis=axis) for x in arrays], axis=axis)

    def expand_dims(self, x: Any, axis: int = 0) -> Any:
        before = (slice(None),) * (axis % (x.ndim + 1))
        return x[(*before, None, ...)]

    def squeeze(self, x: Any, axis: int) -> Any:
        return x[(*(slice(None),) * (axis % x.ndim), 0, ...)]

    def take_along_axis(self, x: Any, indices: Any, axis: int = -1) -> Any:
        """Of one column for each row, such as the action that was taken."""
        if x.ndim != 2 or axis not in (1, -1) or indices.shape[1:] != (1,):
            return self.__getattr__("take_along_axis")(x, indices, axis=axis)
        columns = self.arange(x.shape[1], dtype=indices.dtype, device=x.device)
        is_taken = columns == self.where(indices < 0, indices + x.shape[1], indices)
        return self.sum(self.where(is_taken, x, 0.0), axis=1, keepdims=True)


def full_index(key: Any, ndim: int) -> list[Any]:
    """An index with its `...` written out, and a slice for each axis that it leaves off."""
    items = list(key) if isinstance(key, tuple) else [key]
    if not any(item is ... for item in items):
        items.append(...)
    rest = [slice(None)] * (ndim - sum(item is not None and item is not ... for item in items))
    return [own for item in items for own in (rest if item is ... else [item])]


def _count(x: Any, axis: Any) -> int:
    axes = range(x.ndim) if axis is None else axis if isinstance(axis, tuple) else [axis]
    return int(math.prod(x.shape[own] for own in axes))
