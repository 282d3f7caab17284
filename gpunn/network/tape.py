"""Deriving a function's gradients by reverse-mode differentiation, on any array library.

The function gets a namespace that hands each operation to the real one, and notes it on a tape.
The tape is then read backwards. If the real namespace is the tracer, the result is compiled.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from array_api_compat import device

from gpunn.errors import TraceError
from gpunn.interface import Array, Namespace
from gpunn.network.derivatives import FLAT, RULES, Operation
from gpunn.operators import Composites, Operators

# Every library's operators take Python's numbers on either side, though not all its functions do.
_BY_OPERATOR: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "pow": operator.pow,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "getitem": operator.getitem,
}
_OTHER_NAMES = {  # NumPy's, for the standard's
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "concatenate": "concat",
    "power": "pow",
    "absolute": "abs",
}


def gradients_of(
    function: Callable[..., Array], arrays: Sequence[Array], d_result: Array, xp: Namespace
) -> list[Array]:
    """The gradient at each of `arrays`, given that at `function(*arrays, xp)`, or None for 1."""
    tape = Tape(xp)
    inputs = [Value(tape, array, varies=True) for array in arrays]
    result = function(*inputs, tape)
    d_result = xp.ones_like(_plain(result)) if d_result is None else d_result
    found = {id(result): d_result}
    for entry in reversed(tape.entries):
        if (d_output := found.pop(id(entry.result), None)) is None:
            continue
        if entry.name not in RULES:
            raise _underivable(f"xp.{entry.name}")
        for place, operand in enumerate(entry.operands):
            if isinstance(operand, Value) and operand.varies:
                gradient = RULES[entry.name](entry.operation, place, d_output, xp)
                is_first = id(operand) not in found
                found[id(operand)] = gradient if is_first else found[id(operand)] + gradient
    return [found[id(x)] if id(x) in found else xp.zeros_like(x.array) for x in inputs]


class Value(Operators):
    """A real array. It `varies` if it depends on those that gradients are wanted at."""

    def __init__(self, xp: "Tape", array: Array, *, varies: bool) -> None:
        self.xp, self.array, self.varies = xp, array, varies
        self.shape, self.ndim, self.dtype = tuple(array.shape), array.ndim, array.dtype
        self.device = device(array)

    def __getitem__(self, key: Any) -> Any:
        return self.xp.record("getitem", self, key)

    def __bool__(self) -> bool:
        return bool(self.array)

    def __len__(self) -> int:
        return int(self.shape[0])

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise _underivable("NumPy's or Python's own functions, or writing into an array,")

    __float__ = __array__ = __setitem__ = _refuse


@dataclass(frozen=True)
class _Entry:
    name: str
    operands: Sequence[Any]
    result: Value
    operation: Operation  # the same, with the real arrays


class Tape(Composites):
    def __init__(self, xp: Namespace) -> None:
        self._xp = xp
        self.entries: list[_Entry] = []

    def __getattr__(self, name: str) -> Any:
        name = _OTHER_NAMES.get(name, name)
        found = getattr(self._xp, name)
        is_function = (
            callable(found) and not hasattr(found, "dtype") and not isinstance(found, type)
        )
        return partial(self.record, name) if is_function else found

    def constant(self, array: Array) -> Value:
        return Value(self, array, varies=False)

    def concat(self, arrays: Sequence[Any], axis: int = 0) -> Any:
        return self.record("concat", *arrays, axis=axis)

    def matmul(self, a: Any, b: Any) -> Any:
        """A vector takes part as a matrix of one row or column."""
        if b.ndim == 1:
            return self.matmul(a, b[:, None])[..., 0]
        return self.matmul(a[None, :], b)[0, :] if a.ndim == 1 else self.record("matmul", a, b)

    def record(self, name: str, *operands: Any, **options: Any) -> Any:
        arrays, options = _plain(operands), _plain(options)
        function = _BY_OPERATOR.get(name) or getattr(self._xp, name)
        result = (
            function(list(arrays), **options) if name == "concat" else function(*arrays, **options)
        )
        varies = any(isinstance(x, Value) and x.varies for x in operands) and name not in FLAT
        if not hasattr(result, "shape"):
            if varies and isinstance(result, tuple | list):
                raise _underivable(f"xp.{name}")
            return result
        if any(isinstance(x, list | tuple) and _any_varies(x) for x in operands):
            raise _underivable(f"xp.{name}")
        value = Value(self, result, varies=varies and "float" in str(result.dtype))
        if value.varies:
            self.entries.append(_Entry(name, operands, value, Operation(arrays, options, result)))
        return value


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return type(value)(map(_plain, value))
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    return value.array if isinstance(value, Value) else value


def _any_varies(values: Sequence[Any]) -> bool:
    return any(isinstance(value, Value) and value.varies for value in values)


def _underivable(what: str) -> TraceError:
    return TraceError(
        f"The derivative of {what} cannot be derived. Use the operations that docs/extending.md "
        "lists, or write the slope or backward yourself."
    )
