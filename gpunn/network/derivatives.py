"""For each array operation, how a gradient at its result becomes one at an operand."""

import math
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple, TypeAlias

from array_api_compat import device

from gpunn.errors import TraceError
from gpunn.interface import Array, Namespace
from gpunn.network.sums import sum_by_id
from gpunn.operators import full_index


class Operation(NamedTuple):
    operands: Sequence[Any]
    options: dict[str, Any]
    result: Array

    def option(self, name: str, place: int, default: Any = None) -> Any:
        """One that may have been given by name, or at this place among the operands."""
        is_there = place < len(self.operands)
        return self.operands[place] if is_there else self.options.get(name, default)


# From an operation, an operand's place and the gradient at the result, to that at the operand.
Rule: TypeAlias = Callable[[Operation, int, Array, Namespace], Array]

# The slope of these is 0 wherever there is one.
FLAT = {"sign", "floor", "ceil", "round", "trunc", "full_like", "empty_like"}

# The slope of y = f(x).
_SLOPES: dict[str, Callable[[Array, Array, Namespace], Array]] = {
    "negative": lambda x, y, xp: -1.0,
    "abs": lambda x, y, xp: xp.astype(x > 0, x.dtype) - xp.astype(x < 0, x.dtype),
    "sqrt": lambda x, y, xp: 0.5 / y,
    "exp": lambda x, y, xp: y,
    "expm1": lambda x, y, xp: y + 1,
    "log": lambda x, y, xp: 1 / x,
    "log1p": lambda x, y, xp: 1 / (1 + x),
    "sin": lambda x, y, xp: xp.cos(x),
    "cos": lambda x, y, xp: -xp.sin(x),
    "tan": lambda x, y, xp: 1 + y * y,
    "sinh": lambda x, y, xp: xp.cosh(x),
    "cosh": lambda x, y, xp: xp.sinh(x),
    "tanh": lambda x, y, xp: 1 - y * y,
    "asin": lambda x, y, xp: 1 / xp.sqrt(1 - x * x),
    "acos": lambda x, y, xp: -1 / xp.sqrt(1 - x * x),
    "atan": lambda x, y, xp: 1 / (1 + x * x),
    "asinh": lambda x, y, xp: 1 / xp.sqrt(x * x + 1),
    "acosh": lambda x, y, xp: 1 / xp.sqrt(x * x - 1),
    "atanh": lambda x, y, xp: 1 / (1 - x * x),
}


def _power_by_base(d: Array, a: Array, b: Array, y: Array, xp: Namespace) -> Array:
    # Where b is 0 the slope is too, but 0 ** -1 would make it NaN.
    lower = (b - 1 if b else 1) if isinstance(b, Real) else xp.where(b == 0, 1.0, b - 1)
    return d * b * a**lower


def _power_by_exponent(d: Array, a: Array, b: Array, y: Array, xp: Namespace) -> Array:
    return d * y * (math.log(a) if isinstance(a, Real) else xp.log(xp.where(a == 0, 1.0, a)))


# For y = f(a, b), and a gradient d at y: the gradient at a, and that at b.
_PAIRS: dict[str, tuple[Callable[..., Array], Callable[..., Array]]] = {
    "add": (lambda d, a, b, y, xp: d, lambda d, a, b, y, xp: d),
    "subtract": (lambda d, a, b, y, xp: d, lambda d, a, b, y, xp: -d),
    "multiply": (lambda d, a, b, y, xp: d * b, lambda d, a, b, y, xp: d * a),
    "divide": (lambda d, a, b, y, xp: d / b, lambda d, a, b, y, xp: -d * y / b),
    "pow": (_power_by_base, _power_by_exponent),
    "maximum": (
        lambda d, a, b, y, xp: _to_larger(d, a, b, xp),
        lambda d, a, b, y, xp: _to_larger(d, b, a, xp),
    ),
    "minimum": (
        lambda d, a, b, y, xp: _to_larger(d, b, a, xp),
        lambda d, a, b, y, xp: _to_larger(d, a, b, xp),
    ),
    "hypot": (lambda d, a, b, y, xp: d * a / y, lambda d, a, b, y, xp: d * b / y),
    "atan2": (
        lambda d, a, b, y, xp: d * b / (a * a + b * b),
        lambda d, a, b, y, xp: -d * a / (a * a + b * b),
    ),
}


def _to_larger(d: Array, a: Array, b: Array, xp: Namespace) -> Array:
    """All of d where a is the larger, and half in a tie, as at the start of an output of zeros.

    Multiplying by 0 would not do, since d may be infinite where a has no part in the result.
    """
    return xp.where(a > b, d, xp.where(a == b, 0.5 * d, 0.0))


def _of_one(name: str) -> Rule:
    return lambda op, place, d, xp: d * _SLOPES[name](op.operands[0], op.result, xp)


def _of_pair(name: str) -> Rule:
    def rule(op: Operation, place: int, d: Array, xp: Namespace) -> Array:
        gradient = _PAIRS[name][place](d, *op.operands, op.result, xp)
        return _unbroadcast(gradient, op.operands[place].shape, xp)

    return rule


def _unbroadcast(gradient: Array, shape: tuple[int, ...], xp: Namespace) -> Array:
    """An operand that was repeated along an axis gets the sum along it."""
    while gradient.ndim > len(shape):
        gradient = xp.sum(gradient, axis=0)
    for axis, length in enumerate(shape):
        if length == 1 and gradient.shape[axis] != 1:
            gradient = xp.sum(gradient, axis=axis, keepdims=True)
    return gradient


def _where(op: Operation, place: int, d: Array, xp: Namespace) -> Array:
    sides = (d, 0.0) if place == 1 else (0.0, d)
    return _unbroadcast(xp.where(op.operands[0], *sides), op.operands[place].shape, xp)


def _matmul(op: Operation, place: int, d: Array, xp: Namespace) -> Array:
    a, b = op.operands
    gradient = xp.matrix_transpose(a) @ d if place else d @ xp.matrix_transpose(b)
    return _unbroadcast(gradient, op.operands[place].shape, xp)


def _with_reduced_axes(op: Operation, reduced: Array, xp: Namespace) -> Array:
    """As if `keepdims` had been set."""
    shape, axes = op.operands[0].shape, _reduced_axes(op)
    return xp.reshape(reduced, tuple(1 if i in axes else n for i, n in enumerate(shape)))


def _reduced_axes(op: Operation) -> tuple[int, ...]:
    axis, ndim = op.option("axis", 1), op.operands[0].ndim
    axes = range(ndim) if axis is None else [axis] if isinstance(axis, Integral) else axis
    return tuple(int(number) % ndim for number in axes)


def _sum(op: Operation, place: int, d: Array, xp: Namespace) -> Array:
    return _with_reduced_axes(op, d, xp) + xp.zeros_like(op.operands[0])


def _max(op: Operation, place: int, d: Array, xp: Namespace) -> Array:
    is_largest = xp.astype(op.operands[0] == _with_reduced_axes(op, op.result, xp), d.dtype)
    ties = xp.sum(is_largest, axis=op.option("axis", 1), keepdims=True)
    return is_largest * (_with_reduced_axes(op, d, xp) / ties)


def _along(x: Array, axis: int, part: slice) -> Array:
    return x[(*(slice(None),) * (axis % x.ndim), part, ...)]


def _concat(op: Operation, place: int, d: Array, xp: Namespace) -> Array:
    axis = op.options["axis"]
    start = sum(part.shape[axis] for part in op.operands[:place])
    return _along(d, axis, slice(start, start + op.operands[place].shape[axis]))


def _getitem(op: Operation, place: int, d: Array, xp: Namespace) -> Array:
    """The gradient goes back to the elements that were taken, with zeros around them."""
    x, key = op.operands
    items = [item for item in full_index(key, x.ndim) if item is not None]
    if not all(isinstance(item, slice | Integral) for item in items):
        raise TraceError(
            "The derivative of indexing by an array cannot be derived. Use xp.take or xp.where."
        )
    taken = [range(length)[item] for length, item in zip(x.shape, items)]
    taken = [places if isinstance(places, range) else range(places, places + 1) for places in taken]
    d = xp.reshape(d, tuple(map(len, taken)))
    for axis, (places, length) in enumerate(zip(taken, x.shape)):
        if places.step != 1:
            ids = xp.asarray(list(places), device=device(d))
            d = _scattered(d, ids, length, axis, xp)
        elif len(places) < length:
            d = _padded(d, places.start, length - places.stop, axis, xp)
    return d


def _padded(x: Array, before: int, after: int, axis: int, xp: Namespace) -> Array:
    def zeros(length: int) -> list[Array]:
        shape = (*x.shape[:axis], length, *x.shape[axis + 1 :])
        return [xp.zeros(shape, dtype=x.dtype, device=device(x))] if length else []

    return xp.concat([*zeros(before), x, *zeros(after)], axis=axis)


def _scattered(d: Array, ids: Array, count: int, axis: int, xp: Namespace) -> Array:
    ids = xp.where(ids < 0, ids + count, ids)
    if d.ndim == 1:
        return sum_by_id(d[:, None], ids, count, xp)[:, 0]
    if (d.ndim, axis) == (2, 0):
        return sum_by_id(d, ids, count, xp)
    moved = xp.moveaxis(d, axis, 0)
    sums = sum_by_id(xp.reshape(moved, (moved.shape[0], -1)), ids, count, xp)
    return xp.moveaxis(xp.reshape(sums, (count, *moved.shape[1:])), 0, axis)


def _take(op: Operation, place: int, d: Array, xp: Namespace) -> Array:
    x, ids = op.operands[:2]
    axis = op.option("axis", 2, 0) % x.ndim
    return _scattered(d, ids, x.shape[axis], axis, xp)


def _roll(op: Operation, place: int, d: Array, xp: Namespace) -> Array:
    return xp.roll(d, -op.option("shift", 1), axis=op.option("axis", 2))


def _cumulative_sum(op: Operation, place: int, d: Array, xp: Namespace) -> Array:
    axis = op.option("axis", 1) or 0
    from_the_end = xp.flip(xp.cumulative_sum(xp.flip(d, axis=axis), axis=axis), axis=axis)
    return _along(from_the_end, axis, slice(int(op.option("include_initial", 3, False)), None))


def _sort(op: Operation, place: int, d: Array, xp: Namespace) -> Array:
    axis = op.option("axis", 1, -1)
    order = xp.argsort(op.operands[0], **op.options | {"axis": axis})
    return xp.take_along_axis(d, xp.argsort(order, axis=axis), axis=axis)


RULES: dict[str, Rule] = {
    **{name: _of_one(name) for name in _SLOPES},
    **{name: _of_pair(name) for name in _PAIRS},
    "where": _where,
    "matmul": _matmul,
    "sum": _sum,
    "max": _max,
    "concat": _concat,
    "getitem": _getitem,
    "take": _take,
    "roll": _roll,
    "sort": _sort,
    "cumulative_sum": _cumulative_sum,
    "flip": lambda op, place, d, xp: xp.flip(d, axis=op.option("axis", 1)),
    "matrix_transpose": lambda op, place, d, xp: xp.matrix_transpose(d),
    "reshape": lambda op, place, d, xp: xp.reshape(d, op.operands[0].shape),
    "broadcast_to": lambda op, place, d, xp: _unbroadcast(d, op.operands[0].shape, xp),
    "astype": lambda op, place, d, xp: xp.astype(d, op.operands[0].dtype),
    "asarray": lambda op, place, d, xp: xp.astype(d, op.operands[0].dtype),
}
