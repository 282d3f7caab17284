"""Keeping locks usable in a forked child.

The child has only the thread that forked. A lock that any other thread held stays held for ever.
"""

import contextlib
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T", covariant=True)
Lock: TypeAlias = contextlib.AbstractContextManager[Any]


_turn = threading.RLock()  # forks take turns, and no lock is added during one
_by_thread: weakref.WeakKeyDictionary[threading.Thread, Lock] = weakref.WeakKeyDictionary()
_shared: list[Lock] = []
_held = contextlib.ExitStack()


def hold_across_forks(lock: Lock) -> None:
    """Make each fork wait for `lock`, so that no other thread has it at that moment."""
    _shared.append(lock)


def delaying_forks() -> Lock:
    """For work that calls BLAS, which hangs a fork that comes in the middle of a product."""
    if (thread := threading.current_thread()) not in _by_thread:
        with _turn:
            _by_thread[thread] = threading.RLock()
    return _by_thread[thread]


def _take_every_lock() -> None:
    _held.enter_context(_turn)
    # Threads' own come first, since a thread that has its own may yet need a shared one.
    for lock in [*_by_thread.values(), *_shared]:
        _held.enter_context(lock)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_take_every_lock, after_in_parent=_held.close, after_in_child=_held.close
    )


class cached_property(functools.cached_property[T]):
    """Python 3.11 computes these under one lock for all instances. Later versions take none."""

    if sys.version_info < (3, 12):

        def __init__(self, func: Callable[[Any], T]) -> None:
            super().__init__(func)
            self.lock = contextlib.nullcontext()
