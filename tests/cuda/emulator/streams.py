"""Streams that put their work off for as long as CUDA may, so that a missing wait shows."""

from collections import deque


class Stream:
    def __init__(self):
        self._queue = deque()
        self.queued = 0  # ever
        self.captured = None  # the graph's work so far, during a capture

    @property
    def is_busy(self):
        return bool(self._queue)

    def add(self, work):
        if self.captured is not None:
            self.captured.append(work)
        else:
            self._queue.append(work)
            self.queued += 1

    def finish(self, count=None):
        """Do the first `count` pieces of work that were ever queued, or all."""
        while self._queue and (count is None or self.queued - len(self._queue) < count):
            try:
                self._queue.popleft()()
            except Exception:
                self._queue.clear()
                raise
