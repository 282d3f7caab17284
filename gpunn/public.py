"""Pickles that name classes by their public names, so that they open after the source has moved.

Setting a class's `__module__` would do the same, but would hide its source from editors.
"""

import copyreg
import functools
import importlib
from collections.abc import Callable, Iterable
from typing import Any


class _Call:
    """It is unpickled as the result of a call."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.function, self.arguments = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


class _Constructor(_Call):
    """Makes an empty instance: directly for `copy`, and by the public name in a pickle."""

    def __init__(self, module: str, kind: type) -> None:
        by_name = _Call(getattr, _Call(importlib.import_module, module), kind.__name__)
        super().__init__(functools.partial, object.__new__, by_name)
        self._kind = kind

    def __call__(self) -> Any:
        return object.__new__(self._kind)


def pickle_by_public_name(module: str, public: Iterable[Any]) -> None:
    """Of the things that `module` offers, this concerns classes other than exceptions."""
    for kind in public:
        if isinstance(kind, type) and not issubclass(kind, BaseException):
            copyreg.pickle(kind, functools.partial(_reduced, _Constructor(module, kind)))


def _reduced(constructor: _Constructor, instance: Any) -> tuple[Any, ...]:
    return constructor, (), instance.__getstate__()
