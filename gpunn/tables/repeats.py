"""Rows that belong together: a user's groups, copies of a row, and the cells of a table of counts.

Each is found from 64-bit keys, which are equal for equal rows in every process.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpunn.backend.arrays import is_sparse
from gpunn.backend.device import Host, device_of, to_host
from gpunn.backend.ranks import Ranks
from gpunn.errors import InputError
from gpunn.interface import Array
from gpunn.tables.frames import by_position, is_frame
from gpunn.tables.intake import Table, as_array_or_frame, check_row_order, take_rows
from gpunn.tables.levels import names_of

_CHUNK_CELLS = 2**18
_JUDGED_ROWS = 2**20  # of all ranks, picked by key so that repeats come along together
_CHANCE_ROWS = 2**16
_MOST_COPIES, _MOST_UNEVEN_COPIES = 16, 6  # of the average row
_MOST_BY_CHANCE = 0.25  # of the pairs of equal rows
_LEAST_AGREEMENT = 0.8  # of targets among equal inputs, from 0 for chance to 1 for always
_RARELY_EQUAL = 0.02  # targets that chance repeats less than this are amounts
_LEAST_MIXED = 0.2  # of a table of counts' rows are in cells with several outcomes
_MOST_OUTCOMES = 50
_FEW_CELLS, _LEAST_CELL = 32, 500  # each of so few is taken to have this many rows, or more
_MOST_STRAYS = 0.3  # rows that were not summed, for each further outcome of a cell
_PIECES, _PIECES_PER_ROW = 20_000, 8  # a table of counts is spread over the more of these


def keys_of_groups(given: Any, X: Any, rows: int) -> Host:
    import pandas as pd

    check_row_order(X, given, "groups")
    cells = as_array_or_frame(given, "groups")
    if cells.shape not in ((rows,), (rows, 1)):
        raise InputError(f"groups has shape {cells.shape}, but X has {rows:,} rows. Give one each.")
    series = cells.iloc[:, 0] if is_frame(cells) else pd.Series(to_host(cells).ravel())
    codes, values = series.factorize()
    if (codes < 0).any():
        raise InputError(f"groups at row {codes.argmin()} is missing. Give that row a group.")
    return np.asarray(pd.util.hash_array(np.array(names_of(values), object))[codes])


class Repeats:
    def __init__(self, table: Table, y: Host, rows: Host, ranks: Ranks) -> None:
        self._table, self._rows, self._ranks = table, rows, ranks
        self._x = np.concatenate([_keys(cells) for cells in _cells(table, rows)])
        self._y = np.concatenate([_keys(cells) for cells in _cells(y, rows)])
        share = min(1.0, _JUDGED_ROWS / sum(ranks.gather(len(rows))))
        self._is_judged = self._x / 2.0**64 <= share
        self._judged_x, self._judged_y = self._pooled(self._x), self._pooled(self._y)

    def copies(self) -> Host | None:
        """A key for each row that its copies share; None if rows repeat by chance, or never."""
        x, y = self._judged_x, self._judged_y
        counts = np.unique(both := _mixed(x) + y, return_counts=True)[1]
        if len(counts) in (1, len(both)) or _are_all_there_is(counts):
            return None
        chance = _pairs(y) / _pairs(np.zeros_like(y))
        agreement = (_pairs(both) / _pairs(x) - chance) / max(1 - chance, 1e-9)
        if agreement >= _LEAST_AGREEMENT:  # copies, unless y is a function of inputs that recur
            are_copies = not self._repeat_by_chance()
        else:  # separate events, unless amounts match to the last digit
            are_copies = chance < _RARELY_EQUAL
        return np.asarray(_mixed(self._x) + self._y) if are_copies else None

    def pieces(self, weight: Host) -> tuple[Host, Host] | None:
        """For a table of counts, how many rows each becomes, and what it then weighs in all."""
        x, y, weights = self._judged_x, self._judged_y, self._pooled(weight)
        if len(x) < sum(self._ranks.gather(len(weight))) or len(np.unique(y)) > _MOST_OUTCOMES:
            return None
        cells, cell_of, sizes = np.unique(x, return_inverse=True, return_counts=True)
        # Only the weights' ratios count, so one is taken to be the least step between them.
        steps = np.diff(np.unique(np.append(weights, 0)))
        one = steps[steps > 1e-6 * weights.min()].min()
        distinct, counts = len(np.unique(_mixed(x) + y)), weights / one
        strays = (
            _MOST_STRAYS * (distinct - len(cells)) if np.allclose(counts, counts.round()) else 0
        )
        if len(x) - distinct > strays or np.mean(sizes[cell_of] > 1) < _LEAST_MIXED:
            return None
        if len(cells) <= _FEW_CELLS:  # too few weights to tell one by, and little to overfit
            one = min(one, np.bincount(cell_of, weights).min() / _LEAST_CELL)
        # The largest cells are thinned, which keeps their rates and lets the others be heard.
        totals, room = np.bincount(cell_of, weights / one), max(_PIECES, _PIECES_PER_ROW * len(x))
        ordered = np.sort(totals)
        caps = (room - np.cumsum(ordered) + ordered) / np.arange(len(cells), 0, -1)
        own = weight / one * np.minimum(1, caps.max() / totals)[np.searchsorted(cells, self._x)]
        pieces = np.maximum(own, np.minimum(weight / one, _PIECES_PER_ROW))
        return np.maximum(1, pieces.round()).astype(np.intp), own

    def _repeat_by_chance(self) -> bool:
        """Whether inputs repeat nearly as often once each column is shuffled on its own."""
        if is_sparse(self._table):
            return False
        size = min(_CHANCE_ROWS, max(1000, 16 * _CHUNK_CELLS // self._table.shape[1]))
        rng = np.random.default_rng(0)
        rows = np.sort(rng.permutation(self._rows)[:size])
        cells = np.concatenate([to_host(part) for part in _cells(self._table, rows)])
        real, shuffled = (
            sum(self._ranks.gather(_pairs(_keys(own))))
            for own in (cells, rng.permuted(cells, axis=0))
        )
        return shuffled > _MOST_BY_CHANCE * real

    def _pooled(self, values: Host) -> Host:
        return np.concatenate(self._ranks.gather(values[self._is_judged]))


def _are_all_there_is(counts: Host) -> bool:
    """Whether rows recur so often, or as unevenly as in a draw, that new ones will be the same."""
    is_drawn = counts.var() > counts.mean() / 2 and counts.mean() > _MOST_UNEVEN_COPIES
    is_mostly_new = np.mean(counts == 1) > 0.5  # as where one class was oversampled
    return bool((is_drawn or counts.mean() > _MOST_COPIES) and not is_mostly_new)


def _pairs(keys: Host) -> float:
    """How many pairs of the keys are equal."""
    counts = np.unique(keys, return_counts=True)[1].astype(float)
    return float(counts @ (counts - 1) / 2)


def _cells(table: Table, rows: Host) -> Iterator[Array]:
    """64 bits for each cell, some rows at a time, on the device where they lie."""
    if is_sparse(table):  # one sum tells rows apart, and leaves them sparse
        table = table @ np.random.default_rng(0).normal(size=(table.shape[1], 1))
    size = max(1, _CHUNK_CELLS * (8 if is_frame(table) else 1) // table.shape[1])
    for start in range(0, len(rows), size):
        part = take_rows(table, rows[start : start + size])
        if is_frame(part) or part.dtype.kind not in "biuf":
            from pandas.util import hash_pandas_object

            frame = part if is_frame(part) else by_position(part)
            hashes = [hash_pandas_object(cells, index=False) for _, cells in frame.items()]
            yield np.stack(hashes, axis=1)
        else:
            yield (part.astype(np.float64, order="C") + 0.0).view(np.uint64)  # -0 becomes 0


def _keys(cells: Array) -> Host:
    device = device_of(cells)
    odd = device.put(_mixed(np.arange(1, cells.shape[1] + 1, dtype=np.uint64)) | 1)
    # The shift brings a round number's few telling bits down to where a product spreads them.
    return to_host(_mixed(device.xp.sum((cells ^ (cells >> 44)) * odd, axis=1)))


def _mixed(bits: Array) -> Array:
    """One to one, so that every bit depends on all the others (SplitMix64's finaliser)."""
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)
