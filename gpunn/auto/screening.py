"""Finding the numeric columns that say nothing about the target when taken one at a time."""

import numpy as np

from gpunn.backend.device import Host, device_of, to_host
from gpunn.engines.integers import ceil_div
from gpunn.training.checked_data import CheckedData

_LEAST_ROWS = 500
_MOST_ROWS = 4000
_MOST_CELLS = 2**20
_MOST_TARGETS = 8
_BINS = 16
_BEYOND_CHANCE = 1.25  # A column must beat the best gain on shuffled targets by this factor.


def uninformative_numbers(data: CheckedData, seed: int) -> Host:
    """For each numeric input, whether its best single split explains no more than chance would."""
    numbers, y = _sample(data, seed)
    # Shuffling breaks ties by chance, even in a table that is sorted by its target.
    rng = np.random.default_rng(seed)
    shuffled = rng.permutation(len(y))
    sorted_rows = np.argsort(numbers[shuffled], axis=0, kind="stable")
    y = _standardised(y[shuffled], are_classes=data.targets.task == "classification")
    by_chance = _best_split_gains(sorted_rows, rng.permutation(y)).max(initial=0)
    return np.asarray(_best_split_gains(sorted_rows, y) <= _BEYOND_CHANCE * by_chance)


def _sample(data: CheckedData, seed: int) -> tuple[Host, Host]:
    pool = data.pool
    most = min(_MOST_ROWS, max(_LEAST_ROWS, _MOST_CELLS // data.table.shape[1]))
    rows = np.sort(pool.generator(seed).permutation(data.rows)[: most // pool.size + 1])
    with device_of(data.table).current():
        numbers = np.concatenate(list(map(to_host, data.encoding.numbers_of(data.table, rows))))
    labels = data.labels
    y = data.y.values if labels is None else labels
    return pool.concatenate(numbers), pool.concatenate(y[rows])


def _standardised(y: Host, *, are_classes: bool) -> Host:
    """The commonest classes become flags. Numbers become their ranks, which outliers can't sway."""
    if are_classes:
        commonest = np.argsort(-np.bincount(y), kind="stable")[:_MOST_TARGETS]
        y = y[:, None] == commonest
    else:
        step = ceil_div(y.shape[1], _MOST_TARGETS)
        columns = np.nan_to_num(y[:, ::step].astype(float)).T
        y = np.stack([np.sort(column).searchsorted(column) for column in columns], axis=1)
    return np.asarray((y - y.mean(axis=0)) / np.maximum(y.std(axis=0), 1e-30), np.float32)


def _best_split_gains(sorted_rows: Host, y: Host) -> Host:
    """For each column, the most of y's sum of squares that a decision stump explains."""
    rows = len(y)
    edges = np.unique(np.linspace(0, rows, _BINS + 1).astype(int))
    rows_below = edges[1:-1, None]
    squares = np.zeros((len(rows_below), sorted_rows.shape[1]))
    for target in y.T:
        bin_sums = np.add.reduceat(target[sorted_rows], edges[:-1])
        squares += bin_sums.cumsum(axis=0)[:-1] ** 2
    gains = squares * rows / (rows_below * (rows - rows_below))
    return np.asarray(gains.max(axis=0, initial=0))
