"""Vectors for the levels of two columns that interact, as users and items do in ratings.

A mean target for each level cannot show an interaction. The dot product of two levels' vectors
can, and a network learns to multiply them. This is matrix factorisation, fitted by alternating
least squares. Each column has a table with a row for each level: its vector, and then its bias.
"""

from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from gpunn.backend.device import Host
from gpunn.backend.pool import Pool
from gpunn.tables.anonymity import LEAST_COUNT
from gpunn.tables.split import FOLDS

ROWS_PER_LEVEL = 10  # With fewer on average, a level's vector would be mostly noise.
_VECTOR_LENGTH = 8
_RIDGE_PENALTY = 3.0  # It pulls each vector towards 0 as hard as so many rows would.
_SWEEPS = 12
_WARM_SWEEPS = 2  # These are enough when starting from the vectors of nearly the same rows.
_TESTED_LEVELS = 1000
_TESTED_ROWS = 100_000
_LEAST_GAIN = 0.1  # as a share of the squared error that the biases alone leave


class Ratings(NamedTuple):
    """Rows of two ids and a target. The targets have a mean of 0 and a deviation of 1."""

    codes: Host  # (2, rows); no level is unknown
    y: Host
    weight: Host
    folds: Host
    levels: list[int]  # how many each of the two columns has

    def take(self, rows: Host) -> "Ratings":
        by_row = self.y[rows], self.weight[rows], self.folds[rows]
        return Ratings(self.codes[:, rows], *by_row, self.levels)


def gain_from_vectors(ratings: Ratings, pool: Pool) -> float:
    """The share of the held-out error that vectors remove, or 0 if it is not worth more inputs."""
    ratings = _of_commonest_levels(ratings, pool)
    training = ratings.take(ratings.folds > 0)
    held_out = ratings.take(ratings.folds == 0)

    def held_out_error(length: int, sweeps: int) -> float:
        tables = _fit(training, _random_tables(ratings.levels, length), sweeps, pool)
        first, second = (table[codes] for table, codes in zip(tables, held_out.codes))
        products = (first[:, :-1] * second[:, :-1]).sum(axis=1)
        errors = products + first[:, -1] + second[:, -1] - held_out.y
        return sum(pool.gather(float(held_out.weight @ errors**2)))

    with_biases = held_out_error(0, _WARM_SWEEPS)
    with_vectors = held_out_error(_VECTOR_LENGTH, _SWEEPS // 2)
    gain = 1 - with_vectors / with_biases if with_biases else 0.0
    return gain if gain > _LEAST_GAIN else 0.0


def vectors_of(ratings: Ratings, pool: Pool) -> list[Host]:
    """Each column's vectors, as (1 + folds, levels + 1, length).

    The first version is fitted on all rows, and each other one leaves out a fold. The last level
    stands for any unknown one, and its vector is 0.
    """
    on_all_rows = _fit(ratings, _random_tables(ratings.levels, _VECTOR_LENGTH), _SWEEPS, pool)
    versions = [on_all_rows]
    for fold in range(FOLDS):
        others = ratings.take(ratings.folds != fold)
        versions.append(_fit(others, on_all_rows, _WARM_SWEEPS, pool))
    by_column = []
    for column, counts in enumerate(_level_counts(ratings, pool)):
        vectors = np.stack([tables[column][:, :-1] for tables in versions])
        is_common = counts >= LEAST_COUNT  # A rare level's vector would give its rows away.
        vectors *= is_common[:, None] / max(vectors.std(), 1e-30)
        by_column.append(np.pad(vectors, ((0, 0), (0, 1), (0, 0))).astype(np.float32))
    return by_column


def _of_commonest_levels(ratings: Ratings, pool: Pool) -> Ratings:
    """A sample that is quick to fit, with the levels numbered again from the commonest."""
    renumbered = []
    for codes, counts in zip(ratings.codes, _level_counts(ratings, pool)):
        commonest_first = np.argsort(-counts, kind="stable")
        renumbered.append(np.argsort(commonest_first)[codes])
    levels = [min(count, _TESTED_LEVELS) for count in ratings.levels]
    ratings = ratings._replace(codes=np.stack(renumbered), levels=levels)
    rows = np.flatnonzero((ratings.codes < _TESTED_LEVELS).all(axis=0))
    step = 1 + pool.count(rows) // _TESTED_ROWS
    return ratings.take(rows[::step])


def _level_counts(ratings: Ratings, pool: Pool) -> list[Host]:
    columns = zip(ratings.codes, ratings.levels)
    return [pool.sum(np.bincount(codes, minlength=levels)) for codes, levels in columns]


def _random_tables(levels: list[int], length: int) -> list[Host]:
    rng = np.random.default_rng(0)
    vectors = [0.3 * rng.normal(size=(count, length)) for count in levels]
    return [np.column_stack([table, np.zeros(len(table))]) for table in vectors]


def _fit(ratings: Ratings, start: list[Host], sweeps: int, pool: Pool) -> list[Host]:
    first, second = start
    for _ in range(sweeps):
        first = _solve_column(ratings, 0, second, pool)
        second = _solve_column(ratings, 1, first, pool)
    return [first, second]


def _solve_column(ratings: Ratings, column: int, other_table: Host, pool: Pool) -> Host:
    """With the other column's table fixed, each level of this one is a small ridge regression."""
    codes, levels = ratings.codes[column], ratings.levels[column]
    unknowns = other_table.shape[1]
    others = other_table.T[:, ratings.codes[1 - column]]
    residuals = ratings.y - others[-1]
    # The regression's inputs, and then its target. Their products give the normal equations.
    terms = np.vstack([others[:-1], np.ones_like(residuals), residuals])
    weighted = terms * ratings.weight
    sums = np.zeros((levels, unknowns + 1, unknowns + 1))
    for i, j in combinations_with_replacement(range(unknowns + 1), 2):
        sums[:, i, j] = sums[:, j, i] = np.bincount(codes, weighted[i] * terms[j], levels)
    sums = pool.sum(sums)
    gram = sums[:, :-1, :-1] + _RIDGE_PENALTY * np.eye(unknowns)
    return np.linalg.solve(gram, sums[:, :-1, -1:])[..., 0]
