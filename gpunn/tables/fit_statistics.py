"""Which columns get target statistics, and fitting them so that no row sees its own target."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import combinations, product

import numpy as np

from gpunn.backend.device import Host, to_host
from gpunn.backend.ranks import Ranks
from gpunn.forking import cached_property
from gpunn.tables.anonymity import LEAST_COUNT
from gpunn.tables.encoding import Encoding
from gpunn.tables.factors import ROWS_PER_LEVEL, Ratings, gain_from_vectors, vectors_of
from gpunn.tables.intake import Table
from gpunn.tables.levels import FEW_LEVELS
from gpunn.tables.split import FOLDS
from gpunn.tables.statistics import LevelSums, Statistic
from gpunn.tables.targets import Targets

_MOST_TARGETS = 8  # outputs or classes that each get a mean
_WILD = 5.0  # deviations; a target is clipped here, lest one row decide its level's mean
_FEW_VALUES, _ROWS_PER_VALUE = 16, 100  # a number with more values, this common, acts as a level
_MOST_CANDIDATES, _MOST_NUMBERS = 64, 8  # more are an image or a signal, and no table
_LEAST_ROUGHNESS = 3.0
_MOST_TESTED = 3  # outputs or classes, for two ids that interact
_FEW_IDS, _MOST_IDS = 100, 3  # whole numbers with fewer values are amounts; columns to pair up

Levels = dict[int, Host]  # by column: a numeric one's values, or nothing for a category


def many_levels(encoding: Encoding) -> Levels:
    return {i: np.zeros(0) for i, c in enumerate(encoding.columns) if len(c.levels) > FEW_LEVELS}


def repeating_numbers(encoding: Encoding, sample: Host, rows: int) -> Levels:
    """`sample` has the numbers of some of the `rows` rows."""
    found: Levels = {}
    for index, cells in zip(encoding.numeric, sample.T):
        values = np.unique(cells[~np.isnan(cells)])
        is_number = encoding.columns[index].kind == "number"
        if is_number and _FEW_VALUES < len(values) < min(rows / _ROWS_PER_VALUE, len(cells) / 4):
            found[index] = values
    return found if len(found) <= _MOST_CANDIDATES else {}


def likely_ids(encoding: Encoding, sample: Host, rows: int) -> Levels:
    """The few categories or whole numbers with the most levels, if those repeat often enough."""
    found = many_levels(encoding)
    for index, cells in zip(encoding.numeric, sample.T):
        if encoding.columns[index].kind == "number" and not np.nan_to_num(cells % 1).any():
            values, counts = np.unique(cells[~np.isnan(cells)], return_counts=True)
            if len(common := values[counts >= LEAST_COUNT]) > _FEW_IDS:
                found[index] = common
    sizes = {column: _level_count(encoding, found, column) for column in found}
    repeated = [index for index, size in sizes.items() if ROWS_PER_LEVEL * size <= rows]
    return {i: found[i] for i in sorted(repeated, key=lambda index: -sizes[index])[:_MOST_IDS]}


def _level_count(encoding: Encoding, levels: Levels, column: int) -> int:
    return len(levels[column]) or len(encoding.columns[column].levels)


class Tally:
    """The rows that statistics are learned from."""

    def __init__(
        self, table: Table, y: Host, weight: Host | None, rows: Host, folds: Host, ranks: Ranks
    ) -> None:
        self._table, self._rows, self._folds, self._ranks = table, rows, folds, ranks
        self._y, self._weight = y, weight

    def fit(
        self, encoding: Encoding, levels: Levels, ids: Levels, targets: Targets
    ) -> tuple[Encoding, Encoding]:
        """The encoding for the model, and the one to train on."""
        sums, roughness = self._sums(encoding, levels, targets), {}
        for column in (column for column, values in levels.copy().items() if len(values)):
            is_common = sums[column].counts >= LEAST_COUNT
            levels[column] = levels[column][is_common]
            sums[column] = LevelSums(sums[column].totals[:, is_common])
            roughness[column] = sums[column].roughness() if is_common.sum() > _FEW_VALUES else -99
        for place, column in enumerate(sorted(roughness, key=roughness.__getitem__, reverse=True)):
            if place >= _MOST_NUMBERS or roughness[column] < _LEAST_ROUGHNESS:
                del sums[column]
        vectors = self._vectors(encoding, ids, targets)
        levels |= (paired := {column: ids[column] for column in vectors})
        sums |= self._sums(encoding, paired, targets)

        def statistic(column: int, *, out_of_fold: bool) -> Statistic:
            means = sums[column].statistic(column, levels[column], out_of_fold=out_of_fold)
            if column not in vectors:
                return means
            versions = vectors[column][1:] if out_of_fold else vectors[column][:1]
            return replace(means, inputs=np.dstack([means.inputs, versions]))

        stored, folded = ([statistic(c, out_of_fold=flag) for c in sums] for flag in (False, True))
        return self._encodings(encoding, stored, folded)

    def _vectors(self, encoding: Encoding, ids: Levels, targets: Targets) -> dict[int, Host]:
        """For the two columns of ids that interact the most, if any do."""
        if len(ids) < 2:
            return {}
        codes = dict(self._codes(encoding, ids))
        y = self._standard(self._picked(targets)[1])[0][:, :_MOST_TESTED]

        def job(pair: tuple[int, int], target: int) -> tuple[Ratings, list[int], Ranks]:
            both = np.stack([codes[column] for column in pair])
            ratings = Ratings(both, y[:, target], self._row_weights, self._folds[self._rows])
            sizes = [_level_count(encoding, ids, column) for column in pair]
            return ratings.at(np.flatnonzero(both.min(axis=0) >= 0)), sizes, self._ranks

        choices = product(combinations(ids, 2), range(y.shape[1]))
        gain, pair, target = max((gain_from_vectors(*job(*own)), *own) for own in choices)
        return dict(zip(pair, vectors_of(*job(pair, target)))) if gain else {}

    def extend(
        self, encoding: Encoding, targets: Targets, predict: Callable[[Host], Host] | None
    ) -> tuple[Encoding, Encoding]:
        """As `fit`, for a model that has its own statistics.

        Where its errors differ from level to level, a column gets their means as further inputs.
        `predict` gives some of its outputs for every row of the table.
        """
        levels = many_levels(encoding) | {own.column: own.values for own in encoding.statistics}
        if not levels:
            return encoding, encoding
        outputs, y = self._picked(targets)
        errors = y - predict(outputs)[self._rows] if predict else np.zeros_like(y)
        (y, y_spread), (errors, error_spread) = self._standard(y), self._standard(errors)
        codes = dict(self._codes(encoding, levels))
        sums = {
            column: self._level_sums(encoding, levels, column, codes[column], y) for column in codes
        }
        stored = list(encoding.statistics)
        folded = [own.without_folds_of(sums[own.column]) for own in stored]
        for column, own in codes.items():
            is_common = (sums[column].counts >= LEAST_COUNT)[:, None]
            of_errors = self._level_sums(encoding, levels, column, own, errors)
            of_errors = LevelSums(of_errors.totals * is_common)
            if not of_errors.differ_beyond_chance():
                continue
            for statistics, flag in (stored, False), (folded, True):
                new = of_errors.statistic(column, levels[column], out_of_fold=flag)
                *_, prior, unit = new.known_evidence()
                of_targets = LevelSums(sums[column].totals * is_common)
                evidence = of_targets.evidence(prior, unit * error_spread / y_spread)
                # A level's size is left out, so that one with no new rows keeps its prediction.
                statistics.append(replace(new, inputs=new.inputs[..., :-1], evidence=evidence))
        return self._encodings(encoding, stored, folded)

    def _encodings(
        self, encoding: Encoding, stored: list[Statistic], folded: list[Statistic]
    ) -> tuple[Encoding, Encoding]:
        training = replace(encoding, statistics=folded, folds=self._folds if folded else None)
        return replace(encoding, statistics=stored), training

    def _sums(self, encoding: Encoding, levels: Levels, targets: Targets) -> dict[int, LevelSums]:
        if not levels:
            return {}
        y, _ = self._standard(self._picked(targets)[1])
        return {
            column: self._level_sums(encoding, levels, column, codes, y)
            for column, codes in self._codes(encoding, levels)
        }

    def _level_sums(
        self, encoding: Encoding, levels: Levels, column: int, codes: Host, y: Host
    ) -> LevelSums:
        count = _level_count(encoding, levels, column)
        own = LevelSums.of(codes, count, self._folds[self._rows], FOLDS, y, self._row_weights)
        return LevelSums(self._ranks.sum(own.totals))

    @cached_property
    def _row_weights(self) -> Host:
        weight = self._weight
        return np.ones(len(self._rows)) if weight is None else weight[self._rows].astype(float)

    def _picked(self, targets: Targets) -> tuple[Host, Host]:
        """The outputs or classes that get a mean, and each row's target for them."""
        y = self._y[self._rows]
        count = targets.width if targets.classes is None else len(targets.classes)
        if targets.task == "classification":
            sizes = self._ranks.sum(np.bincount(y[:, 0].astype(np.intp), self._row_weights, count))
            classes = np.sort(np.argsort(-sizes, kind="stable")[:_MOST_TARGETS])[int(count == 2) :]
            return classes, (y == classes).astype(float)
        outputs = np.linspace(0, count - 1, min(count, _MOST_TARGETS)).astype(int)
        return outputs, y[:, outputs].astype(float)

    def _standard(self, y: Host) -> tuple[Host, Host]:
        """With mean 0 and deviation 1, and the deviation that it had."""
        total, y = self._ranks.sum, y.clip(-_WILD, _WILD)
        shares = self._row_weights / total(self._row_weights.sum(keepdims=True))
        mean = total(shares @ np.nan_to_num(y)) / np.maximum(total(shares @ (y == y)), 1e-30)
        y = np.nan_to_num(y - mean)  # so that a missing target pulls neither way
        spread = np.maximum(np.sqrt(total(shares @ (y * y))), 1e-30)
        return y / spread, spread

    def _codes(self, encoding: Encoding, levels: Levels) -> Iterator[tuple[int, Host]]:
        rows, start = self._rows, 0
        codes = {  # of every numeric column at once, so they are kept narrow
            column: np.empty(len(rows), np.min_scalar_type(-len(values) - 1))
            for column, values in levels.items()
            if len(values)
        }
        for numbers in encoding.numbers_of(self._table, rows) if codes else ():
            for column, own in codes.items():
                cells, values = to_host(numbers[:, encoding.numeric.index(column)]), levels[column]
                found = np.searchsorted(values[:-1], cells)
                own[start : start + len(cells)] = np.where(values[found] == cells, found, -1)
            start += len(numbers)
        for column in levels:
            if column in codes:
                yield column, codes.pop(column).astype(np.int32)
            else:
                yield column, encoding.columns[column].codes(self._table.iloc[:, column])[rows]
