"""Python's operators, for arrays that only record what is done to them."""

from collections.abc import Callable
from typing import Any


def _operator(name: str, *, swap: bool = False) -> Callable[..., Any]:
    def method(self: "Operators", *others: Any) -> Any:
        return getattr(self.xp, name)(*((*others, self) if swap else (self, *others)))

    return method


class Operators:
    """Each calls the function of `xp` that the standard names for it."""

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
    __mod__ = _operator("remainder")

    def __array_namespace__(self, api_version: str | None = None) -> Any:
        return self.xp
