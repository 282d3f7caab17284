"""Python threads that carry native calls, and a limit on BLAS's own."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from gpunn.forking import in_each_child

_blas_lock = threading.Lock()


@in_each_child
def _renew_blas_lock() -> None:
    global _blas_lock
    _blas_lock = threading.Lock()


def default_threads(sharers: float = 1) -> int:
    """This process's share of the cores that its affinity and its container's quota allow, up to
    OMP_NUM_THREADS."""
    import joblib

    limit = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    cores = max(1, int(joblib.cpu_count() / sharers + 1e-9))
    return min(cores, int(limit)) if limit.isdecimal() and int(limit) else cores


class ThreadPool:
    """The calling thread and its helpers. Each job has its own, so none outlives a fork."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._pool = ThreadPoolExecutor(max(1, threads - 1), "gpunn")

    def run(self, calls: Sequence[Callable[[], object]]) -> None:
        """Make every call, each on whichever thread is free."""
        pending = iter(calls)

        def drain() -> None:
            for call in pending:
                call()

        helpers = [self._pool.submit(drain) for _ in range(min(self.threads, len(calls)) - 1)]
        try:
            drain()
        finally:  # on Ctrl-C too: the helpers are still writing to the caller's memory
            if started := [helper for helper in helpers if not helper.cancel()]:
                wait(started)
        for helper in started:
            helper.result()


@functools.cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def blas_threads(threads: int | None) -> Iterator[None]:
    """Hold BLAS to a user's thread count. That is process-wide, so such jobs take turns."""
    if threads is None:
        yield
        return
    with _blas_lock, _blas().limit(limits=threads):
        yield
