"""Vectors for the levels of two columns that interact, as users and items do in ratings.

A mean for each level cannot show that. These vectors' products can, and a network learns to
multiply them. They are fitted by alternating least squares.
"""

from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from gpunn.backend.device import Host
from gpunn.backend.ranks import Ranks
from gpunn.tables.anonymity import LEAST_COUNT
from gpunn.tables.split import FOLDS

ROWS_PER_LEVEL = 10  # with fewer on average, a level's vector would be mostly noise
_RANK = 8
_PRIOR = 3.0  # the pull of each vector towards 0, in rows
_SWEEPS, _SWEEPS_AGAIN = 12, 2  # from nothing, and from the vectors of nearly the same rows
_TESTED_LEVELS, _TESTED_ROWS = 1000, 100_000
_LEAST_GAIN = 0.1  # of the squared error that the levels' own means leave


class Ratings(NamedTuple):
    """This process's rows. Targets have a mean of 0 and a deviation of 1."""

    codes: Host  # (2, rows), with no -1
    y: Host
    weight: Host
    folds: Host

    def at(self, rows: Host) -> "Ratings":
        return Ratings(self.codes[:, rows], self.y[rows], self.weight[rows], self.folds[rows])


def gain_from_vectors(ratings: Ratings, levels: list[int], ranks: Ranks) -> float:
    """On held-out rows of the commonest levels; 0 if it is too small to be worth more inputs."""
    counts = _counts(ratings, levels, ranks)
    places = [np.argsort(np.argsort(-own, kind="stable")) for own in counts]
    ratings = ratings._replace(codes=np.stack([p[c] for p, c in zip(places, ratings.codes)]))
    rows = np.flatnonzero((ratings.codes < _TESTED_LEVELS).all(axis=0))
    ratings = ratings.at(rows[:: 1 + sum(ranks.gather(len(rows))) // _TESTED_ROWS])
    levels = [min(count, _TESTED_LEVELS) for count in levels]
    training, held = ratings.at(ratings.folds > 0), ratings.at(ratings.folds == 0)
    errors = []
    for rank, sweeps in (0, _SWEEPS_AGAIN), (_RANK, _SWEEPS // 2):
        tables = _fitted(training, _start(levels, rank), sweeps, ranks)
        first, second = (table[codes] for table, codes in zip(tables, held.codes))
        predicted = (first[:, :-1] * second[:, :-1]).sum(axis=1) + first[:, -1] + second[:, -1]
        errors.append(sum(ranks.gather(float(held.weight @ (predicted - held.y) ** 2))))
    gain = 1 - errors[1] / errors[0] if errors[0] else 0.0
    return gain if gain > _LEAST_GAIN else 0.0


def vectors_of(ratings: Ratings, levels: list[int], ranks: Ranks) -> list[Host]:
    """For each column, (1 + folds, levels + 1, rank): from all rows, then without each fold.

    The last level is any unknown one. It has 0, as do levels whose vector would give a row away.
    """
    whole = _fitted(ratings, _start(levels, _RANK), _SWEEPS, ranks)
    outside = (ratings.at(ratings.folds != fold) for fold in range(FOLDS))
    versions = [whole, *(_fitted(own, whole, _SWEEPS_AGAIN, ranks) for own in outside)]
    found = []
    for column, counts in enumerate(_counts(ratings, levels, ranks)):
        vectors = np.stack([tables[column][:, :-1] for tables in versions])
        vectors *= (counts >= LEAST_COUNT)[:, None] / max(vectors.std(), 1e-30)
        found.append(np.pad(vectors, ((0, 0), (0, 1), (0, 0))).astype(np.float32))
    return found


def _counts(ratings: Ratings, levels: list[int], ranks: Ranks) -> list[Host]:
    return [ranks.sum(np.bincount(own, None, count)) for own, count in zip(ratings.codes, levels)]


def _start(levels: list[int], rank: int) -> list[Host]:
    """For each column, a row for each level: its vector, and then its own effect."""
    rng = np.random.default_rng(0)
    return [np.pad(0.3 * rng.normal(size=(count, rank)), ((0, 0), (0, 1))) for count in levels]


def _fitted(ratings: Ratings, start: list[Host], sweeps: int, ranks: Ranks) -> list[Host]:
    tables, size = list(start), start[0].shape[1]
    for own, other in [(0, 1), (1, 0)] * sweeps:
        inputs = tables[other].T[:, ratings.codes[other]]
        y, codes, count = ratings.y - inputs[-1], ratings.codes[own], len(tables[own])
        inputs = np.vstack([inputs[:-1], np.ones_like(y), y])
        weighted, sums = inputs * ratings.weight, np.zeros((count, size + 1, size + 1))
        for i, j in combinations_with_replacement(range(size + 1), 2):
            sums[:, i, j] = sums[:, j, i] = np.bincount(codes, weighted[i] * inputs[j], count)
        sums = ranks.sum(sums)
        squares, products = sums[:, :-1, :-1] + _PRIOR * np.eye(size), sums[:, :-1, -1:]
        tables[own] = np.linalg.solve(squares, products)[..., 0]
    return tables
