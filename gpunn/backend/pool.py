"""Combining values over the processes that share a job's rows."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gpunn.backend.device import Host

T = TypeVar("T")


class Neighbours(NamedTuple):
    """The pool's processes on this machine, including this one."""

    size: int = 1
    place: int | None = None  # this process's number among them, or None if it trains alone
    processes_per_core: float = 1.0  # averaged over the cores that this process may use


class Pool:
    """Turns a value computed from this process's rows into the value for all rows.

    Code that is written against a pool works for any number of processes. This class is for one
    process that has every row. `MpiPool` replaces the methods that exchange values.
    """

    index = 0  # of this process
    size = 1

    def gather(self, value: T) -> list[T]:
        """Every process's value, in order. The list grows with the pool, so keep values small."""
        return [value]

    def first(self, value: T) -> T:
        """The first process's value."""
        return value

    def reduce(self, value: T, combine: Callable[[T, T], T]) -> T:
        """Every process's value, combined two at a time, so that no process holds them all."""
        return value

    def sum(self, values: Host) -> Host:
        """The elementwise sum of every process's array."""
        return values

    def require_same(self, values: dict[str, Any]) -> None:
        """Raise an error that names the first of these values on which processes disagree."""

    def locate(self, index: int, place: str) -> str:
        """Describe a place in the rows of process `index`, for a message."""
        return place

    @property
    def neighbours(self) -> Neighbours:
        return Neighbours()

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """An error inside this block, in any process, ends the block in all of them."""
        yield

    # The rest are shorthands for those above.

    @property
    def is_shared(self) -> bool:
        return self.size > 1

    def count(self, rows: Host) -> int:
        """The total length of every process's array."""
        return sum(self.gather(len(rows)))

    def any(self, condition: object) -> bool:
        return any(self.gather(bool(condition)))

    def all(self, condition: object) -> bool:
        return all(self.gather(bool(condition)))

    def concatenate(self, rows: Host) -> Host:
        return np.concatenate(self.gather(rows))

    def sample(self, *arrays: Host, most: int) -> list[Host]:
        """Concatenate each array over the processes, thinned evenly to about `most` rows."""
        step = max(1, self.count(arrays[0]) // most)
        return [self.concatenate(rows[::step]) for rows in arrays]

    def concatenate_within(self, *arrays: Host, most: int) -> list[Host]:
        """Like `sample`, but it never thins the rows to fewer than one process already holds."""
        largest_share = max(self.gather(len(arrays[0])))
        return self.sample(*arrays, most=max(most, largest_share))

    def sum_each(self, arrays: dict[str, Host]) -> dict[str, Host]:
        """`sum` of several arrays, in one exchange."""
        total = self.sum(np.concatenate(list(arrays.values()), axis=None))
        ends = np.cumsum([array.size for array in arrays.values()])
        parts = np.split(total, ends[:-1])
        return {name: part.reshape(arrays[name].shape) for name, part in zip(arrays, parts)}

    def generator(self, seed: int) -> np.random.Generator:
        """A random generator that gives each process different numbers."""
        return np.random.default_rng([seed, self.index])

    def choose(self, rows: Host, most: int, rng: np.random.Generator) -> Host:
        """This process's part of a random choice of about `most` rows from all processes."""
        share = most / self.count(rows)
        if share >= 1:
            return rows
        return np.sort(rng.choice(rows, round(share * len(rows)), replace=False))


ALONE = Pool()
