"""The order in which rows are trained on."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpunn.backend.device import Host
from gpunn.backend.pool import Pool
from gpunn.engines.base import ABSENT
from gpunn.engines.integers import ceil_div
from gpunn.seeds import generator
from gpunn.training.config import Config

_RUNS_PER_WINDOW = 1024
_MANY_ROWS = 2**16  # From here, fetching each row once for all members saves time.
_DRAWS_PER_EPOCH = 2**64 + 0x9E3779B97F4A7C15  # Each epoch starts so far on in a member's stream.


def in_batches(rows: Sequence[Host], size: int) -> Host:
    """Each member's rows, unshuffled, as (members, batches, size)."""
    most_rows = max(1, *map(len, rows))
    batches = ceil_div(most_rows, size)
    order = np.full((len(rows), batches * size), ABSENT, np.int32)
    for member, member_rows in enumerate(rows):
        order[member, : len(member_rows)] = member_rows
    return order.reshape(len(rows), batches, size)


class Batches(NamedTuple):
    steps: int  # in an epoch
    size: int  # of this process's part of a batch
    first_position: int  # where that part starts in the whole batch

    @classmethod
    def of(cls, rows: int, batch_size: int, pool: Pool) -> "Batches":
        counts = pool.gather(rows)
        steps = ceil_div(sum(counts), batch_size)
        if not pool.is_shared:
            return cls(steps, min(batch_size, rows), 0)
        # Each process takes part in every step, even if all of its rows are held out.
        sizes = [max(1, ceil_div(count, steps)) for count in counts]
        return cls(steps, sizes[pool.index], sum(sizes[: pool.index]))


class RowOrder:
    """Deals each member's rows into batches. An epoch's order follows from its number alone.

    With a `run_length` above 1, runs of so many neighbouring rows are shuffled, and then the rows
    within windows of many runs. A file is then read in long pieces, and yet each batch is drawn
    from all over it.
    """

    def __init__(
        self, config: Config, rows: list[Host], batches: Batches, pool: Pool, run_length: int
    ) -> None:
        self._rows = rows
        self._batches = batches
        self._run_length = run_length
        # Usually only the last batch is short. If members or processes have different numbers of
        # rows, each spreads its rows over all the batches instead.
        lengths = list(map(len, rows))
        self._spreads_evenly = pool.is_shared or max(lengths) - min(lengths) > 1

        self._rows_in_epoch = config.row_order or (lambda member, epoch: rows[member])
        # Within one batch, the order changes nothing but rounding.
        if config.shuffle and batches.steps > 1 and not config.row_order:
            members = range(len(rows))
            self._generators = [generator(config.seed, "order", m, pool.index) for m in members]
            self._first_states = [rng.bit_generator.state for rng in self._generators]
            self._rows_in_epoch = self._shuffled_apart
            if len(rows) > 1 and min(lengths) >= _MANY_ROWS and not config.pretrained:
                self._share_one_order()

    def deal(self, first_epoch: int, epochs: int) -> Host:
        """The row numbers for some epochs, as (members, epochs * steps, batch size)."""
        members = len(self._rows)
        steps, size, _ = self._batches
        distinct_epochs = 1 if steps == 1 else epochs  # A single batch is the same in every epoch.
        order = np.full((members, distinct_epochs, steps * size), ABSENT, np.int32)
        for member, rows in enumerate(self._rows):
            places = self._places(len(rows))
            for offset in range(distinct_epochs):
                order[member, offset][places] = self._rows_in_epoch(member, first_epoch + offset)
        return np.broadcast_to(order.reshape(members, -1, size), (members, epochs * steps, size))

    def _places(self, rows: int) -> Host | slice:
        """Which of the places in an epoch's batches so many rows fill."""
        if not self._spreads_evenly:
            return slice(0, rows)
        steps, size, _ = self._batches
        rows_in_batch = np.diff(np.arange(steps + 1) * rows // steps)
        return (np.arange(size) < rows_in_batch[:, None]).ravel()

    def _shuffled_apart(self, member: int, epoch: int) -> Host:
        return self._shuffled(self._rows[member], member, epoch)

    def _share_one_order(self) -> None:
        """All members go through the rows in one order, each skipping those that it holds out."""
        row_count = max(rows[-1] for rows in self._rows) + 1
        is_trained_on = np.zeros((len(self._rows), row_count), bool)
        for member, rows in enumerate(self._rows):
            is_trained_on[member, rows] = True
        all_rows = np.flatnonzero(is_trained_on.any(axis=0)).astype(np.int32)

        @functools.lru_cache(maxsize=1)
        def order_of(epoch: int) -> Host:
            return self._shuffled(all_rows, 0, epoch)

        def rows_in_epoch(member: int, epoch: int) -> Host:
            order = order_of(epoch)
            return np.asarray(order[is_trained_on[member, order]])

        self._rows_in_epoch = rows_in_epoch

    def _shuffled(self, rows: Host, member: int, epoch: int) -> Host:
        rng = self._generators[member]
        rng.bit_generator.state = self._first_states[member]
        rng.bit_generator.advance(epoch * _DRAWS_PER_EPOCH)  # type: ignore[attr-defined]
        if not len(rows):
            return rows
        if self._run_length > 1:
            return self._shuffled_in_runs(rows, rng)
        # This is twice as fast as rng.permutation, which shows beside a small network's epoch.
        places = rng.choice(len(rows), len(rows), replace=False)
        has_every_row = rows[-1] == len(rows) - 1  # The rows are sorted.
        return places if has_every_row else rows.take(places)

    def _shuffled_in_runs(self, rows: Host, rng: np.random.Generator) -> Host:
        starts = rng.permutation(np.arange(0, len(rows), self._run_length))
        shuffled = np.concatenate([rows[start : start + self._run_length] for start in starts])
        windows = ceil_div(len(starts), _RUNS_PER_WINDOW)
        for window in np.array_split(shuffled, windows):
            rng.shuffle(window)
        return shuffled
