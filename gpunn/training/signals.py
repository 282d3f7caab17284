"""Making a request to stop, such as a scheduler's SIGTERM, an exception that can carry a model."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import NoReturn

_REQUESTS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


@contextlib.contextmanager
def termination_raised() -> Iterator[None]:
    """A signal that would kill the process raises SystemExit. The program's own handlers stay."""
    is_main = threading.current_thread() is threading.main_thread()
    taken = [s for s in _REQUESTS if is_main and signal.getsignal(s) == signal.SIG_DFL]
    for number in taken:
        signal.signal(number, _exit)
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)


def _exit(number: int, frame: object) -> NoReturn:
    raise SystemExit(128 + number)
