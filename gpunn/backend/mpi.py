"""A pool whose processes are the ranks of an MPI communicator. No other file calls MPI."""

import contextlib
import platform
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from gpunn.backend.device import Host
from gpunn.backend.host import allowed_cores
from gpunn.backend.pool import ALONE, Neighbours, Pool
from gpunn.errors import InputError, RankError

T = TypeVar("T")


def pool_of(comm: Any) -> Pool:
    return ALONE if comm is None or comm.Get_size() == 1 else MpiPool(comm)


class MpiPool(Pool):
    """Before every exchange, the ranks tell each other whether one of them has failed.

    A rank that fails can therefore stop the others at whichever exchange they reach next, and
    none of them waits for ever.
    """

    def __init__(self, comm: Any) -> None:
        self.index = comm.Get_rank()
        self.size = comm.Get_size()
        self._comm = comm
        self._has_failed = False
        self._neighbours: Neighbours | None = None

    def gather(self, value: T) -> list[T]:
        self._share_failures()
        return list(self._comm.allgather(value))

    def first(self, value: T) -> T:
        self._share_failures()
        result: T = self._comm.bcast(value if self.index == 0 else None)
        return result

    def reduce(self, value: T, combine: Callable[[T, T], T]) -> T:
        self._share_failures()
        result: T = self._comm.allreduce(value, combine)
        return result

    def sum(self, values: Host) -> Host:
        self._share_failures()
        total = np.empty_like(values)
        self._comm.Allreduce(values, total)
        return total

    def require_same(self, values: dict[str, Any]) -> None:
        first = self.first(values)
        differing = [name for name in values if first[name] != values[name]]
        if names := self.reduce(differing, lambda ours, theirs: ours or theirs):
            raise InputError(f"The ranks were given different {names[0]}. Give them all the same.")

    def locate(self, index: int, place: str) -> str:
        return f"rank {index}, {place}"

    @property
    def neighbours(self) -> Neighbours:
        self._neighbours = self._neighbours or self._find_neighbours()
        return self._neighbours

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        try:
            yield
            self._share_failures()
        except BaseException as error:
            if not self._has_failed:
                cause = f"{type(error).__name__}: {error}"
                self._share_failures(f"Rank {self.index} failed with {cause}")
            raise

    def _find_neighbours(self) -> Neighbours:
        machine = platform.node()
        cores = allowed_cores()
        gathered = self.gather((machine, sum(1 << core for core in cores)))
        masks = {rank: mask for rank, (name, mask) in enumerate(gathered) if name == machine}
        users = Counter(core for mask in masks.values() for core in cores if mask >> core & 1)
        our_share_of_cores = sum(1 / count for count in users.values())
        place = list(masks).index(self.index)
        return Neighbours(len(masks), place, len(cores) / our_share_of_cores)

    def _share_failures(self, our_failure: str = "") -> None:
        """Raise RankError if another rank has failed and this one has not."""
        failures = np.zeros(1, np.int32)
        self._comm.Allreduce(np.array([bool(our_failure)], np.int32), failures)
        if not failures[0]:
            return
        self._has_failed = True
        messages = self._comm.allgather(our_failure)
        if not our_failure:
            raise RankError(next(filter(None, messages)))
