"""Python threads that carry native calls."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait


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
