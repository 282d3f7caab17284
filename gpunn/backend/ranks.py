"""The processes that train one model together: one alone, or the ranks of an MPI communicator."""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np

from gpunn.backend.device import Host
from gpunn.errors import InputError, RankError

T = TypeVar("T")


class Ranks:
    """Every exchange starts with a roll call, which a failing rank answers with its error.

    So it need not know which exchange the others have reached, and none of them can hang.
    """

    def __init__(self, comm: Any = None) -> None:
        self.rank: int = 0 if comm is None else comm.Get_rank()
        self.size: int = 1 if comm is None else comm.Get_size()
        self._comm, self._has_failed = comm, False

    def gather(self, value: T) -> list[T]:
        """Every process's value, in rank order."""
        self._roll_call()
        return [value] if self.size == 1 else list(self._comm.allgather(value))

    def first(self, value: T) -> T:
        """Rank 0's value."""
        self._roll_call()
        return value if self.size == 1 else self._comm.bcast(None if self.rank else value)

    def sum(self, values: Host) -> Host:
        if self.size == 1:
            return values
        self._roll_call()
        self._comm.Allreduce(values, total := np.empty_like(values))
        return total

    def sum_each(self, arrays: dict[str, Host]) -> dict[str, Host]:
        """In one exchange."""
        total = self.sum(np.concatenate(list(arrays.values()), axis=None))
        parts = np.split(total, np.cumsum([array.size for array in arrays.values()])[:-1])
        return {name: part.reshape(arrays[name].shape) for name, part in zip(arrays, parts)}

    def require_same(self, values: dict[str, Any]) -> None:
        for other in self.gather(values):
            for name in (name for name in values if other[name] != values[name]):
                raise InputError(f"The ranks were given different {name}. Give them all the same.")

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """An error inside, on any process, ends the block on all of them."""
        try:
            yield
            self._roll_call()
        except BaseException as error:
            if not self._has_failed:
                self._roll_call(f"Rank {self.rank} failed with {type(error).__name__}: {error}")
            raise

    def _roll_call(self, failure: str = "") -> None:
        if self.size == 1:
            return
        self._comm.Allreduce(np.array([bool(failure)], np.int32), failures := np.zeros(1, np.int32))
        if failures[0]:
            self._has_failed = True
            messages = self._comm.allgather(failure)
            if not failure:
                raise RankError(next(filter(None, messages)))
