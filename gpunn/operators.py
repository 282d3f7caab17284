"""Python's operators and the composite Array API functions, written once.

Three namespaces record operations and inherit these: the compiler's tracer, the tape that derives
gradients, and the ONNX graph.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any


def _operator(name: str) -> Callable[..., Any]:
    """Make a method that calls `xp.<name>(self, ...)`."""

    def method(self: "Operators", *others: Any, **options: Any) -> Any:
        return getattr(self.xp, name)(self, *others, **options)

    return method


def _reflected(name: str) -> Callable[..., Any]:
    """Make a method that calls `xp.<name>(other, self)`."""

    def method(self: "Operators", other: Any) -> Any:
        return getattr(self.xp, name)(other, self)

    return method


class Operators:
    """Python's operators for an array. Each calls its function in `xp`."""

    __array_ufunc__ = None  # this makes NumPy's values defer to the reflected operators
    xp: Any

    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _operator("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _operator("divide"), _reflected("divide")
    __mod__, __rmod__ = _operator("remainder"), _reflected("remainder")
    __pow__, __rpow__ = _operator("pow"), _reflected("pow")
    __matmul__, __rmatmul__ = _operator("matmul"), _reflected("matmul")
    __pos__ = _operator("positive")
    __neg__ = _operator("negative")
    __abs__ = _operator("abs")

    __lt__, __gt__ = _operator("less"), _operator("greater")
    __le__, __ge__ = _operator("less_equal"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")

    __and__, __rand__ = _operator("bitwise_and"), _reflected("bitwise_and")
    __or__, __ror__ = _operator("bitwise_or"), _reflected("bitwise_or")
    __xor__ = _operator("bitwise_xor")
    __invert__ = _operator("logical_not")
    __lshift__, __rshift__ = _operator("bitwise_left_shift"), _operator("bitwise_right_shift")

    @property
    def T(self) -> Any:
        return self.xp.matrix_transpose(self)

    mT = T

    def __array_namespace__(self, api_version: str | None = None) -> Any:
        return self.xp


class Composites:
    """Functions of the Array API standard, written in terms of simpler ones."""

    pi = math.pi
    e = math.e
    inf = math.inf
    nan = math.nan
    newaxis = None

    def __getattr__(self, name: str) -> Any:
        """Look up one of the simpler functions. Each namespace supplies its own."""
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
        larger = self.where(a > b, a, b)
        smaller = self.where(a > b, b, a)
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
        """Where all values are equal, the derivative is 0 as in PyTorch, and not NaN."""
        variance = self.var(x, **options)
        is_zero = variance == 0
        root = self.sqrt(self.where(is_zero, 1.0, variance))
        return self.where(is_zero, 0.0, root)

    def stack(self, arrays: Sequence[Any], axis: int = 0) -> Any:
        return self.concat([self.expand_dims(x, axis=axis) for x in arrays], axis=axis)

    def expand_dims(self, x: Any, axis: int = 0) -> Any:
        return _index_along(x, axis % (x.ndim + 1), None)

    def squeeze(self, x: Any, axis: int) -> Any:
        return _index_along(x, axis % x.ndim, 0)

    def take_along_axis(self, x: Any, indices: Any, axis: int = -1) -> Any:
        """Take one column from each row, such as a chosen action's value, by masking the others.

        Any other use is passed on to the namespace's own function, if it has one.
        """
        is_one_per_row = x.ndim == 2 and axis in (1, -1) and indices.shape[1:] == (1,)
        if not is_one_per_row:
            return self.__getattr__("take_along_axis")(x, indices, axis=axis)
        columns = self.arange(x.shape[1], dtype=indices.dtype, device=x.device)
        indices = self.where(indices < 0, indices + x.shape[1], indices)
        return self.sum(self.where(columns == indices, x, 0.0), axis=1, keepdims=True)


def full_index(key: Any, ndim: int) -> list[Any]:
    """Write an index out in full: each axis that it omits, or covers by `...`, gets a `:`."""
    items = list(key) if isinstance(key, tuple) else [key]
    if not any(item is ... for item in items):
        items.append(...)
    indexed_axes = sum(item is not None and item is not ... for item in items)
    full: list[Any] = []
    for item in items:
        if item is ...:
            full += [slice(None)] * (ndim - indexed_axes)
        else:
            full.append(item)
    return full


def _index_along(x: Any, axis: int, item: int | None) -> Any:
    earlier_axes = [slice(None)] * axis
    return x[(*earlier_axes, item, ...)]


def _count(x: Any, axis: int | tuple[int, ...] | None) -> int:
    """Return how many elements a reduction along `axis` combines."""
    if axis is None:
        return int(math.prod(x.shape))
    axes = axis if isinstance(axis, tuple) else (axis,)
    return int(math.prod(x.shape[index] for index in axes))
