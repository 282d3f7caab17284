"""Keeping locks usable in a forked child.

The child has only the thread that forked. A lock that any other thread held stays held for ever.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T", covariant=True)


def hold_across_forks(lock: contextlib.AbstractContextManager[Any]) -> None:
    """Make each fork wait for `lock`, so that no other thread has it at that moment."""

    def release() -> None:
        lock.__exit__(None, None, None)

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.__enter__, after_in_parent=release, after_in_child=release)


def in_each_child(reset: Callable[[], None]) -> Callable[[], None]:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)
    return reset


class cached_property(functools.cached_property[T]):
    """Python 3.11 computes these under one lock for all instances. Later versions take none."""

    if sys.version_info < (3, 12):

        def __init__(self, func: Callable[[Any], T]) -> None:
            super().__init__(func)
            self.lock = contextlib.nullcontext()
