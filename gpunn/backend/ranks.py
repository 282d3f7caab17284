"""The processes that train one model together: one alone, or the ranks of an MPI communicator."""

import contextlib
import platform
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gpunn.backend.device import Host
from gpunn.backend.host import allowed_cores
from gpunn.errors import InputError, RankError
from gpunn.forking import cached_property

T = TypeVar("T")


class Neighbours(NamedTuple):
    """The ranks on this one's machine, itself included."""

    size: int = 1
    place: int | None = None  # of this one among them; None for a process that trains alone
    on_own_cores: float = 1.0  # how many, on average, may run on each of the cores that it may


class Ranks:
    """Every exchange starts with a roll call, which a failing rank answers with its error.

    So it need not know which exchange the others have reached, and none of them can hang.
    """

    def __init__(self, comm: Any = None) -> None:
        self.rank: int = 0 if comm is None else comm.Get_rank()
        self.size: int = 1 if comm is None else comm.Get_size()
        self._comm, self._has_failed = comm, False

    def gather(self, value: T) -> list[T]:
        """Every process's value, in rank order. That grows with the ranks, so keep it small."""
        self._roll_call()
        return [value] if self.size == 1 else list(self._comm.allgather(value))

    def first(self, value: T) -> T:
        """Rank 0's value."""
        self._roll_call()
        return value if self.size == 1 else self._comm.bcast(None if self.rank else value)

    def fold(self, value: T, combine: Callable[[T, T], T]) -> T:
        """Every process's value, combined two at a time, so that no rank holds them all."""
        self._roll_call()
        return value if self.size == 1 else self._comm.allreduce(value, combine)

    def sampled(self, *arrays: Host, most: int) -> list[Host]:
        """Every process's rows, thinned evenly to about `most` in all."""
        every = max(1, sum(self.gather(len(arrays[0]))) // most)
        return list(map(np.concatenate, zip(*self.gather([rows[::every] for rows in arrays]))))

    def pooled(self, *arrays: Host, most: int) -> list[Host]:
        """`sampled`, but never to fewer rows than the largest share, so one process keeps all."""
        return self.sampled(*arrays, most=max(most, *self.gather(len(arrays[0]))))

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
        first = self.first(values)
        differing = [name for name in values if first[name] != values[name]]
        for name in self.fold(differing, lambda ours, theirs: ours or theirs):
            raise InputError(f"The ranks were given different {name}. Give them all the same.")

    @cached_property
    def neighbours(self) -> Neighbours:
        if self.size == 1:
            return Neighbours()
        machine, cores = platform.node(), allowed_cores()
        each = self.gather((machine, sum(1 << core for core in cores)))
        masks = {rank: mask for rank, (name, mask) in enumerate(each) if name == machine}
        claims = Counter(core for mask in masks.values() for core in cores if mask >> core & 1)
        share = sum(1 / count for count in claims.values())
        return Neighbours(len(masks), list(masks).index(self.rank), len(cores) / share)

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
