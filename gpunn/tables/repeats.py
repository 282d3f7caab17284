"""Rows with equal inputs, which a random validation split would treat wrongly.

Copies of a row must stay on one side of the split, or the validation loss would flatter. A table
of counts has one weighted row for each cell and outcome, where a cell is one combination of
inputs. Each such row stands for many, so it belongs on both sides.
"""

from typing import NamedTuple

import numpy as np

from gpunn.backend.arrays import is_sparse
from gpunn.backend.device import Host, to_host
from gpunn.backend.pool import Pool
from gpunn.tables.intake import Table
from gpunn.tables.row_keys import cell_bits, joint_keys, keys_of_cells, keys_of_rows

_SAMPLE_ROWS = 2**20

# Telling copies from rows that repeat naturally.
_SHUFFLED_ROWS = 2**16
_SHUFFLED_CELLS = 2**22
_MOST_COPIES = 16  # If the average row recurs more often, new rows will be among the old.
_MOST_UNEVEN_COPIES = 6  # The same holds from here, if the counts vary as in a random draw.
_MOST_BY_CHANCE = 0.25  # the share of equal pairs that may remain when the columns are shuffled
_LEAST_AGREEMENT = 0.8  # of the targets of equal inputs, from 0 for chance to 1 for always
_RARELY_EQUAL = 0.02  # Targets are amounts if two random rows match less often than this.

# Recognising a table of counts, and spreading it out.
_MOST_OUTCOMES = 50
_LEAST_MIXED = 0.2  # the share of its rows that are in cells with several rows
_MOST_UNSUMMED = 0.3  # repeated rows, for each outcome that a cell has beyond its first
_FEW_CELLS = 32
_LEAST_CELL_COUNT = 500  # Each of so few cells is taken to stand for this many rows, or more.
_SPREAD_ROWS = 20_000
_SPREAD_ROWS_PER_ROW = 8


class Spread(NamedTuple):
    """For each row of a table of counts."""

    copies: Host  # how many rows it becomes
    weight: Host  # the total weight of those


class Repeats:
    def __init__(self, table: Table, y: Host, rows: Host, pool: Pool) -> None:
        self._table = table
        self._rows = rows
        self._pool = pool
        self._x_keys = keys_of_rows(table, rows)
        self._y_keys = keys_of_rows(y, rows)
        # The sample is picked by key, so that equal rows are in it or out of it together.
        share = min(1.0, _SAMPLE_ROWS / pool.count(rows))
        self._is_in_sample = self._x_keys / 2.0**64 <= share
        self._x_sample = self._sample_of(self._x_keys)
        self._y_sample = self._sample_of(self._y_keys)

    def copies(self) -> Host | None:
        """A key for each row that its copies share. None if rows repeat naturally, or never."""
        x, y = self._x_sample, self._y_sample
        both = joint_keys(x, y)
        _, counts = np.unique(both, return_counts=True)
        if len(counts) in (1, len(both)) or _cover_all_possible_rows(counts):
            return None
        all_pairs = len(y) * (len(y) - 1) / 2
        chance = _equal_pairs(y) / all_pairs  # that two random rows have the same target
        given_equal_inputs = _equal_pairs(both) / _equal_pairs(x)
        agreement = (given_equal_inputs - chance) / max(1 - chance, 1e-9)
        if agreement >= _LEAST_AGREEMENT:
            # They are copies, unless y is a function of inputs that have few possible values.
            are_copies = not self._inputs_repeat_by_chance()
        else:
            # They are separate events, unless amounts match to the last digit.
            are_copies = chance < _RARELY_EQUAL
        return joint_keys(self._x_keys, self._y_keys) if are_copies else None

    def spread(self, weight: Host) -> Spread | None:
        """How to turn a table of counts back into rows. None if this is no such table."""
        x = self._x_sample
        all_weights = self._sample_of(weight)
        if len(x) < self._pool.count(weight):
            return None
        # Only the weights' ratios matter, so a count of one is taken to be their least step.
        steps = np.diff(np.unique(np.append(all_weights, 0)))
        unit = steps[steps > 1e-6 * all_weights.min()].min()
        if not _is_table_of_counts(x, self._y_sample, all_weights / unit):
            return None

        cells, cell_of_row = np.unique(x, return_inverse=True)
        if len(cells) <= _FEW_CELLS:  # So few weights do not show the unit, nor can they overfit.
            unit = min(unit, np.bincount(cell_of_row, all_weights).min() / _LEAST_CELL_COUNT)
        # The largest cells are thinned. That keeps their rates, and leaves room for the others.
        cell_counts = np.bincount(cell_of_row, all_weights / unit)
        room = max(_SPREAD_ROWS, _SPREAD_ROWS_PER_ROW * len(x))
        kept_shares = np.minimum(1, _cap(cell_counts, room) / cell_counts)
        counts = weight / unit
        thinned = counts * kept_shares[np.searchsorted(cells, self._x_keys)]
        copies = np.maximum(thinned, np.minimum(counts, _SPREAD_ROWS_PER_ROW))
        return Spread(np.maximum(1, copies.round()).astype(np.intp), thinned)

    def _inputs_repeat_by_chance(self) -> bool:
        """Whether inputs still repeat often once each column is shuffled on its own."""
        if is_sparse(self._table):
            return False
        size = min(_SHUFFLED_ROWS, max(1000, _SHUFFLED_CELLS // self._table.shape[1]))
        rng = np.random.default_rng(0)
        rows = np.sort(rng.permutation(self._rows)[:size])
        bits = np.concatenate([to_host(chunk) for chunk in cell_bits(self._table, rows)])

        def equal_pairs(bits: Host) -> float:
            return sum(self._pool.gather(_equal_pairs(keys_of_cells(bits))))

        return equal_pairs(rng.permuted(bits, axis=0)) > _MOST_BY_CHANCE * equal_pairs(bits)

    def _sample_of(self, values: Host) -> Host:
        return self._pool.concatenate(values[self._is_in_sample])


def _is_table_of_counts(x_keys: Host, y_keys: Host, counts: Host) -> bool:
    """Whether many cells have several outcomes, and hardly any outcome has two rows in a cell."""
    if len(np.unique(y_keys)) > _MOST_OUTCOMES:
        return False
    cells, cell_of_row, rows_in_cell = np.unique(x_keys, return_inverse=True, return_counts=True)
    distinct_rows = len(np.unique(joint_keys(x_keys, y_keys)))
    are_whole = np.allclose(counts, counts.round())
    allowed_repeats = _MOST_UNSUMMED * (distinct_rows - len(cells)) if are_whole else 0
    mixed_share = np.mean(rows_in_cell[cell_of_row] > 1)
    return bool(len(x_keys) - distinct_rows <= allowed_repeats and mixed_share >= _LEAST_MIXED)


def _cap(counts: Host, room: int) -> float:
    """The limit at which the counts, each cut to it, add up to `room`."""
    ordered = np.sort(counts)
    room_left = room - np.cumsum(ordered) + ordered
    return float((room_left / np.arange(len(counts), 0, -1)).max())


def _cover_all_possible_rows(counts: Host) -> bool:
    """Whether rows recur so often that new rows will be the same ones again."""
    if np.mean(counts == 1) > 0.5:  # Most rows are unique, as where one class was oversampled.
        return False
    is_like_a_draw = counts.var() > counts.mean() / 2
    return bool(counts.mean() > (_MOST_UNEVEN_COPIES if is_like_a_draw else _MOST_COPIES))


def _equal_pairs(keys: Host) -> float:
    counts = np.unique(keys, return_counts=True)[1].astype(float)
    return float(counts @ (counts - 1) / 2)
