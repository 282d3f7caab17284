"""Which columns get target statistics, and fitting them so that no row sees its own target."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gpunn.backend.device import Host, to_host
from gpunn.backend.ranks import Ranks
from gpunn.tables.encoding import Encoding
from gpunn.tables.intake import Table
from gpunn.tables.levels import FEW_LEVELS, LEAST_COUNT
from gpunn.tables.split import FOLDS
from gpunn.tables.statistics import LevelSums, Statistic
from gpunn.tables.targets import Targets

_MOST_TARGETS = 8  # outputs or classes that each get a mean
_WILD = 5.0  # deviations; a target is clipped here, lest one row decide its level's mean
_FEW_VALUES, _ROWS_PER_VALUE = 16, 100  # a number with more values, this common, acts as a level
_MOST_CANDIDATES, _MOST_NUMBERS = 64, 8  # more are an image or a signal, and no table
_LEAST_ROUGHNESS = 3.0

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


class Tally:
    """The rows that statistics are learned from."""

    def __init__(
        self, table: Table, y: Host, weight: Host | None, rows: Host, folds: Host, ranks: Ranks
    ) -> None:
        self._table, self._rows, self._folds, self._ranks = table, rows, folds, ranks
        self._y, self._weight = y, weight

    def fit(
        self, encoding: Encoding, levels: Levels, targets: Targets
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
        stored, folded = (
            [Statistic(c, own.inputs(out_of_fold=flag), levels[c]) for c, own in sums.items()]
            for flag in (False, True)
        )
        training = replace(encoding, statistics=folded, folds=self._folds if sums else None)
        return replace(encoding, statistics=stored), training

    def without_own_folds(self, encoding: Encoding, targets: Targets) -> Encoding:
        """A model's encoding, to train further on. If these rows may be the very ones that it
        learned its statistics from, each fold's part in them is taken out again."""
        levels = {statistic.column: statistic.values for statistic in encoding.statistics}
        sums, folded = self._sums(encoding, levels, targets), []
        for statistic in encoding.statistics:
            own = sums[statistic.column]
            change = own.inputs(out_of_fold=True) - own.inputs(out_of_fold=False)
            sizes = statistic.inputs[0, :, -1]
            counts = np.expm1(2 * (sizes[:-1] - sizes[-1]))
            may_be_same = change.shape[2] == statistic.width and (own.counts > 0.8 * counts).all()
            inputs = statistic.inputs + (change if may_be_same else np.zeros((FOLDS, 1, 1), "f4"))
            folded.append(replace(statistic, inputs=inputs))
        return replace(encoding, statistics=folded, folds=self._folds if sums else None)

    def _sums(self, encoding: Encoding, levels: Levels, targets: Targets) -> dict[int, LevelSums]:
        if not levels:
            return {}
        rows = self._rows
        weight = np.ones(len(rows)) if self._weight is None else self._weight[rows].astype(float)
        y, sums = self._standard_targets(targets, weight), {}
        for column, codes in self._codes(encoding, levels):
            count = len(levels[column]) or len(encoding.columns[column].levels)
            own = LevelSums.of(codes, count, self._folds[rows], FOLDS, y, weight)
            sums[column] = LevelSums(self._ranks.sum(own.totals))
        return sums

    def _standard_targets(self, targets: Targets, weight: Host) -> Host:
        y, total = self._y[self._rows], self._ranks.sum
        count = targets.width if targets.classes is None else len(targets.classes)
        if targets.task == "classification":
            sizes = total(np.bincount(y[:, 0].astype(np.intp), weight, count))
            y = y == np.sort(np.argsort(-sizes, kind="stable")[:_MOST_TARGETS])[int(count == 2) :]
        else:
            y = y[:, np.linspace(0, count - 1, min(count, _MOST_TARGETS)).astype(int)]
        shares = weight / total(weight.sum(keepdims=True))

        def standard(y: Host) -> Host:
            mean = total(shares @ np.nan_to_num(y)) / np.maximum(total(shares @ (y == y)), 1e-30)
            y = np.nan_to_num(y - mean)  # so that a missing target pulls neither way
            return np.asarray(y / np.maximum(np.sqrt(total(shares @ (y * y))), 1e-30))

        return standard(y.astype(float).clip(-_WILD, _WILD))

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
