"""Requests to stop, such as Ctrl-C, SIGTERM or a deadline, as exceptions that carry a model."""

import contextlib
import math
import signal
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from time import monotonic
from typing import Any, NoReturn

_NAMES = "SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK"  # Each system lacks one of the last two.
_REQUESTS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
_deadline = ContextVar("deadline", default=math.inf)


class OutOfTime(Exception):
    """Raised between steps, once the deadline has passed."""

    model: Any = None


@contextlib.contextmanager
def deadline(time: float) -> Iterator[None]:
    """Stop any training in this context once `time.monotonic` passes this time."""
    token = _deadline.set(time)
    try:
        yield
    finally:
        _deadline.reset(token)


def is_overdue() -> bool:
    return monotonic() > _deadline.get()


@contextlib.contextmanager
def attaching_model(best_so_far: Callable[[BaseException], Any]) -> Iterator[None]:
    """Give any exception from this context a `model`, unless `best_so_far` returns None."""
    try:
        yield
    except BaseException as error:
        if (model := best_so_far(error)) is not None:
            error.model = model  # type: ignore[attr-defined]
        raise


def raise_for(number: int, frame: object = None) -> NoReturn:
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


@contextlib.contextmanager
def handled(handler: Callable[[int, Any], None] = raise_for) -> Iterator[None]:
    """Take over the signals that would end the process. The program's own handlers stay."""
    is_main = threading.current_thread() is threading.main_thread()  # No other may set handlers.
    replaceable = signal.SIG_DFL, signal.default_int_handler, raise_for
    current = {number: signal.getsignal(number) for number in _REQUESTS if is_main}
    taken = {number: old for number, old in current.items() if old in replaceable}
    for number in taken:
        signal.signal(number, handler)
    try:
        yield
    finally:
        for number, old in taken.items():
            signal.signal(number, old)


@contextlib.contextmanager
def deferred() -> Iterator[list[int]]:
    """The first signal only goes on this list, to be acted on between steps. A second raises."""
    pending: list[int] = []

    def note(number: int, frame: object) -> None:
        if pending:
            raise_for(number)
        pending.append(number)

    with handled(note):
        yield pending
