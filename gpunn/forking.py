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


_forking = threading.RLock()  # forks take turns
_adding = threading.RLock()
# A thread may take these in this order, so a fork must too.
_outer: weakref.WeakSet[Lock] = weakref.WeakSet()
_by_thread: weakref.WeakKeyDictionary[threading.Thread, Lock] = weakref.WeakKeyDictionary()
_inner: list[Lock] = []
_held = contextlib.ExitStack()


def new_lock() -> Lock:
    """One for an object's state, which each fork waits for. Take several in the order of `id`."""
    with _forking:
        _outer.add(lock := threading.RLock())
    return lock


def delaying_forks() -> Lock:
    """For work that calls BLAS, which hangs a fork that comes in the middle of a product."""
    if (thread := threading.current_thread()) not in _by_thread:
        with _adding:
            _by_thread[thread] = threading.RLock()
    return _by_thread[thread]


def hold_across_forks(lock: Lock) -> None:
    """Make each fork wait for a library's lock, whose holder takes no other."""
    _inner.append(lock)


def _take_every_lock() -> None:
    _held.enter_context(_forking)
    for lock in [*sorted(_outer, key=id), _adding]:
        _held.enter_context(lock)
    for lock in [*_by_thread.values(), *_inner]:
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
