"""Fitting target statistics, so that no training row's inputs depend on its own target."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import combinations, product
from typing import NamedTuple

import numpy as np

from gpunn.backend.device import Host, to_host
from gpunn.backend.pool import Pool
from gpunn.forking import cached_property
from gpunn.tables.anonymity import LEAST_COUNT
from gpunn.tables.encoding import Encoding
from gpunn.tables.factors import Ratings, gain_from_vectors, vectors_of
from gpunn.tables.intake import Table
from gpunn.tables.split import FOLDS
from gpunn.tables.statistic_columns import FEW_VALUES, Levels, large_categories, level_count
from gpunn.tables.statistics import LevelSums, Statistic
from gpunn.tables.targets import Targets

_MOST_TARGETS = 8  # So many outputs or classes each get a mean.
_MOST_TESTED_TARGETS = 3  # So many are tested for an interaction between two ids.
_TARGET_LIMIT = 5.0  # Targets are clipped here, or one row could decide its level's mean.
_MOST_NUMBERS = 8  # So many numeric columns may get statistics.
_LEAST_ROUGHNESS = 3.0  # in standard errors


class Encodings(NamedTuple):
    for_new_rows: Encoding  # Its statistics come from all training rows. The model keeps it.
    for_training: Encoding  # Each row's statistics leave out the fold that the row is in.


class StatisticsFitter:
    """Learns from these `rows` of the table. `y`, `weight` and `folds` cover the whole table."""

    def __init__(
        self,
        table: Table,
        y: Host,
        targets: Targets,
        weight: Host | None,
        rows: Host,
        folds: Host,
        pool: Pool,
    ) -> None:
        self._table = table
        self._y = y
        self._targets = targets
        self._weight = weight
        self._rows = rows
        self._folds = folds
        self._pool = pool

    def fit(self, encoding: Encoding, levels: Levels, ids: Levels) -> Encodings:
        """Give means to the columns in `levels`, and vectors to two of `ids` if they interact."""
        levels, sums = _without_smooth_numbers(levels, self._target_sums(encoding, levels))
        vectors = self._vectors(encoding, ids)
        interacting = {column: ids[column] for column in vectors}
        levels |= interacting
        sums |= self._target_sums(encoding, interacting)

        def statistic(column: int, *, out_of_fold: bool) -> Statistic:
            means = sums[column].statistic(column, levels[column], out_of_fold=out_of_fold)
            if column not in vectors:
                return means
            versions = vectors[column][1:] if out_of_fold else vectors[column][:1]
            return replace(means, inputs=np.dstack([means.inputs, versions]))

        from_all_rows = [statistic(column, out_of_fold=False) for column in sums]
        out_of_fold = [statistic(column, out_of_fold=True) for column in sums]
        return self._encodings(encoding, from_all_rows, out_of_fold)

    def extend(self, encoding: Encoding, predict: Callable[[Host], Host] | None) -> Encodings:
        """Like `fit`, for a trained model that has statistics already. Those stay as they are.

        Where the model's errors differ from level to level, a column gets their means as further
        inputs. `predict` takes the numbers of some outputs, and gives them for every row.
        """
        levels = large_categories(encoding)
        levels |= {statistic.column: statistic.values for statistic in encoding.statistics}
        if not levels:
            return Encodings(encoding, encoding)
        outputs, y = self._picked_targets()
        errors = y - predict(outputs)[self._rows] if predict else np.zeros_like(y)
        y, y_deviation = self._standardised(y)
        errors, error_deviation = self._standardised(errors)
        codes = dict(self._codes(encoding, levels))
        sizes = {column: level_count(encoding, levels, column) for column in codes}
        sums = {column: self._level_sums(codes[column], sizes[column], y) for column in codes}

        from_all_rows = list(encoding.statistics)
        out_of_fold = [old.without_folds_of(sums[old.column]) for old in from_all_rows]
        for column in codes:
            is_common = (sums[column].counts >= LEAST_COUNT)[:, None]
            error_sums = self._level_sums(codes[column], sizes[column], errors)
            error_sums = LevelSums(error_sums.totals * is_common)
            if not error_sums.differ_beyond_chance():
                continue
            target_sums = LevelSums(sums[column].totals * is_common)
            for statistics, leaves_out_folds in (from_all_rows, False), (out_of_fold, True):
                new = error_sums.statistic(column, levels[column], out_of_fold=leaves_out_folds)
                of_errors = new.known_evidence()
                unit = of_errors.unit * error_deviation / y_deviation
                evidence = target_sums.evidence(of_errors.prior, unit)
                # A level's size is left out, so that one with no new rows keeps its prediction.
                statistics.append(replace(new, inputs=new.inputs[..., :-1], evidence=evidence))
        return self._encodings(encoding, from_all_rows, out_of_fold)

    def _vectors(self, encoding: Encoding, ids: Levels) -> dict[int, Host]:
        """Vectors for the two columns of ids that interact the most, if any do."""
        if len(ids) < 2:
            return {}
        codes = dict(self._codes(encoding, ids))
        _, y = self._picked_targets()
        y, _ = self._standardised(y)

        def ratings(pair: tuple[int, int], target: int) -> Ratings:
            both = np.stack([codes[column] for column in pair])
            sizes = [level_count(encoding, ids, column) for column in pair]
            folds = self._folds[self._rows]
            every_row = Ratings(both, y[:, target], self._row_weights, folds, sizes)
            return every_row.take(np.flatnonzero(both.min(axis=0) >= 0))

        tested_targets = range(min(y.shape[1], _MOST_TESTED_TARGETS))
        gain, pair, target = max(
            (gain_from_vectors(ratings(pair, target), self._pool), pair, target)
            for pair, target in product(combinations(ids, 2), tested_targets)
        )
        if not gain:
            return {}
        return dict(zip(pair, vectors_of(ratings(pair, target), self._pool)))

    def _encodings(
        self, encoding: Encoding, from_all_rows: list[Statistic], out_of_fold: list[Statistic]
    ) -> Encodings:
        folds = self._folds if out_of_fold else None
        return Encodings(
            for_new_rows=replace(encoding, statistics=from_all_rows),
            for_training=replace(encoding, statistics=out_of_fold, folds=folds),
        )

    def _target_sums(self, encoding: Encoding, levels: Levels) -> dict[int, LevelSums]:
        if not levels:
            return {}
        _, y = self._picked_targets()
        y, _ = self._standardised(y)
        return {
            column: self._level_sums(codes, level_count(encoding, levels, column), y)
            for column, codes in self._codes(encoding, levels)
        }

    def _level_sums(self, codes: Host, levels: int, y: Host) -> LevelSums:
        sums = LevelSums.of(codes, levels, self._folds[self._rows], FOLDS, y, self._row_weights)
        return LevelSums(self._pool.sum(sums.totals))

    @cached_property
    def _row_weights(self) -> Host:
        if self._weight is None:
            return np.ones(len(self._rows))
        return self._weight[self._rows].astype(float)

    def _picked_targets(self) -> tuple[Host, Host]:
        """The numbers of the outputs or classes that get a mean, and each row's target for them."""
        targets = self._targets
        y = self._y[self._rows]
        count = targets.width if targets.classes is None else len(targets.classes)
        if targets.task != "classification":
            outputs = np.linspace(0, count - 1, min(count, _MOST_TARGETS)).astype(int)
            return outputs, y[:, outputs].astype(float)
        sizes = self._pool.sum(np.bincount(y[:, 0].astype(np.intp), self._row_weights, count))
        classes = np.sort(np.argsort(-sizes, kind="stable")[:_MOST_TARGETS])
        if count == 2:  # One class's mean gives the other's.
            classes = classes[1:]
        return classes, (y == classes).astype(float)

    def _standardised(self, y: Host) -> tuple[Host, Host]:
        """`y` with a mean of 0 and a deviation of 1, and the deviation that it had."""
        total = self._pool.sum
        y = y.clip(-_TARGET_LIMIT, _TARGET_LIMIT)
        shares = self._row_weights / total(self._row_weights.sum(keepdims=True))
        known_share = np.maximum(total(shares @ ~np.isnan(y)), 1e-30)
        mean = total(shares @ np.nan_to_num(y)) / known_share
        y = np.nan_to_num(y - mean)  # A missing target then pulls neither way.
        deviation = np.maximum(np.sqrt(total(shares @ (y * y))), 1e-30)
        return y / deviation, deviation

    def _codes(self, encoding: Encoding, levels: Levels) -> Iterator[tuple[int, Host]]:
        """Each column, with each row's level in it. An unknown level is -1."""
        of_numbers = self._codes_of_numbers(encoding, levels)
        for column in levels:
            if column in of_numbers:
                yield column, of_numbers.pop(column).astype(np.int32)
            else:
                codes = encoding.columns[column].codes(self._table.iloc[:, column])
                yield column, codes[self._rows]

    def _codes_of_numbers(self, encoding: Encoding, levels: Levels) -> dict[int, Host]:
        """One pass reads all the numeric columns, so their codes are kept in narrow types."""
        codes = {
            column: np.empty(len(self._rows), np.min_scalar_type(-len(values) - 1))
            for column, values in levels.items()
            if len(values)
        }
        if not codes:
            return codes
        start = 0
        for numbers in encoding.numbers_of(self._table, self._rows):
            chunk = slice(start, start + len(numbers))
            for column in codes:
                cells = to_host(numbers[:, encoding.numeric.index(column)])
                places = np.searchsorted(levels[column][:-1], cells)
                codes[column][chunk] = np.where(levels[column][places] == cells, places, -1)
            start = chunk.stop
        return codes


def _without_smooth_numbers(
    levels: Levels, sums: dict[int, LevelSums]
) -> tuple[Levels, dict[int, LevelSums]]:
    """Keep the categories, and the few numbers whose mean target jumps from value to value.

    Those numbers lose their rare values.
    """
    levels, sums = dict(levels), dict(sums)
    numbers = [column for column, values in levels.items() if len(values)]
    roughness = {}
    for column in numbers:
        is_common = sums[column].counts >= LEAST_COUNT
        levels[column] = levels[column][is_common]
        sums[column] = LevelSums(sums[column].totals[:, is_common])
        if is_common.sum() > FEW_VALUES:
            roughness[column] = sums[column].roughness()
    rough = [column for column in roughness if roughness[column] >= _LEAST_ROUGHNESS]
    roughest = sorted(rough, key=roughness.__getitem__, reverse=True)[:_MOST_NUMBERS]
    for column in set(numbers) - set(roughest):
        del levels[column], sums[column]
    return levels, sums
