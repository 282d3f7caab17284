"""Python threads that carry native calls."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait


def default_threads(sharers: float = 1) -> int:
    """Return this process's share of the usable cores, up to OMP_NUM_THREADS."""
    import joblib  # it knows a container's CPU quota, which the standard library does not

    share = joblib.cpu_count() / sharers
    cores = max(1, int(share + 1e-9))  # rounding may leave a whole share just below its value
    limit = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if limit.isdecimal() and int(limit) > 0:
        return min(cores, int(limit))
    return cores


class ThreadPool:
    """The calling thread and some helpers. Each job makes a new pool, since a fork loses them."""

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
            started = [helper for helper in helpers if not helper.cancel()]
            if started:
                wait(started)
        for helper in started:
            helper.result()
