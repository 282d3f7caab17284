"""A limit on the threads of NumPy's BLAS."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

from gpunn.forking import delaying_forks

_blas_lock = threading.Lock()


@functools.cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def blas_threads(threads: int | None) -> Iterator[None]:
    """Hold BLAS to a user's thread count. That is process-wide, so such jobs take turns."""
    with delaying_forks():
        if threads is None:
            yield
            return
        with _blas_lock, _blas().limit(limits=threads):
            yield
