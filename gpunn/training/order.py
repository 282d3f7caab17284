"""The order in which rows are trained on."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gpunn.backend.device import Host
from gpunn.backend.ranks import Ranks
from gpunn.engines.base import ABSENT
from gpunn.seeds import generator
from gpunn.training.config import Config

_RUNS_PER_WINDOW = 1024
_SHARED_ROWS = 2**16
_EPOCH_DRAWS = 2**64 + 0x9E3779B97F4A7C15  # between the starts of epochs, in a member's stream


def in_batches(rows: Sequence[Host], size: int) -> Host:
    """Each member's rows as they come, as (members, batches, size)."""
    order = np.full((len(rows), -(-max(1, *map(len, rows)) // size) * size), ABSENT, np.int32)
    for own, places in zip(rows, order):
        places[: len(own)] = own
    return order.reshape(len(rows), -1, size)


class Batches(NamedTuple):
    steps: int  # in an epoch
    size: int  # of this process's part of a batch
    first_position: int  # where that part starts

    @classmethod
    def of(cls, rows: int, batch_size: int, ranks: Ranks) -> "Batches":
        counts = ranks.gather(rows)
        steps = -(-sum(counts) // batch_size)
        sizes = [max(1, -(-count // steps)) for count in counts]  # a rank may hold all its rows out
        size = sizes[ranks.rank] if ranks.size > 1 else min(batch_size, rows)
        return cls(steps, size, sum(sizes[: ranks.rank]))


class RowOrder:
    """Deals each member's rows into batches. An epoch's order follows from its number alone.

    With `run_length`, runs of that many neighbouring rows are shuffled, and then the rows within
    windows of many runs: a file is read in long pieces, yet each batch is drawn from all over it.
    """

    def __init__(
        self, config: Config, rows: list[Host], batches: Batches, ranks: Ranks, run_length: int
    ) -> None:
        self._rows, self._batches, self._run_length = rows, batches, run_length
        # Or else only the last batch is short.
        self._is_even = ranks.size > 1 or max(map(len, rows)) - min(map(len, rows)) > 1
        self.rows_for: Callable[[int, int], Host] = lambda member, epoch: rows[member]
        if config.shuffle and batches.steps > 1:  # order within one batch changes only rounding
            generators = [generator(config.seed, "order", m, ranks.rank) for m in range(len(rows))]
            self._streams = [(rng, rng.bit_generator.state) for rng in generators]
            self.rows_for = lambda member, epoch: self._shuffled(rows[member], member, epoch)
            if len(rows) > 1 and min(map(len, rows)) >= _SHARED_ROWS and not config.origin:
                self._shuffle_together()

    def deal(self, first: int, epochs: int) -> Host:
        """Some epochs, as (members, epochs * steps, batch)."""
        members, (steps, size, _) = len(self._rows), self._batches
        order = np.full((members, 1 if steps == 1 else epochs, steps * size), ABSENT, np.int32)
        for member, rows in enumerate(self._rows):
            places: Host | slice = slice(0, len(rows))
            if self._is_even:
                sizes = np.diff(np.arange(steps + 1) * len(rows) // steps)
                places = (np.arange(size) < sizes[:, None]).ravel()
            for epoch, own in enumerate(order[member], first):
                own[places] = self.rows_for(member, epoch)
        return np.broadcast_to(order.reshape(members, -1, size), (members, epochs * steps, size))

    def _shuffle_together(self) -> None:
        """All members go through the rows side by side, so each row is fetched once for all."""
        is_own = np.zeros((len(self._rows), max(rows[-1] for rows in self._rows) + 1), bool)
        for own, rows in zip(is_own, self._rows):
            own[rows] = True
        every = np.flatnonzero(is_own.any(axis=0)).astype(np.int32)
        order = functools.lru_cache(1)(lambda epoch: self._shuffled(every, 0, epoch))
        self.rows_for = lambda member, epoch: order(epoch)[is_own[member, order(epoch)]]

    def _shuffled(self, rows: Host, member: int, epoch: int) -> Host:
        rng, start = self._streams[member]
        rng.bit_generator.state = start
        rng.bit_generator.advance(epoch * _EPOCH_DRAWS)  # type: ignore[attr-defined]
        if self._run_length == 1 or not len(rows):
            # Twice as fast as rng.permutation, which shows beside a small network's epoch.
            places = rng.choice(len(rows), len(rows), replace=False)
            return places if rows[-1:].sum() == len(rows) - 1 else rows.take(places)  # as sorted
        starts = rng.permutation(np.arange(0, len(rows), self._run_length))
        shuffled = np.concatenate([rows[at : at + self._run_length] for at in starts])
        windows = -(-len(starts) // _RUNS_PER_WINDOW)
        for window in np.array_split(shuffled, windows):
            rng.shuffle(window)
        return shuffled
