"""Finding the numeric columns that say nothing about the target when taken one at a time."""

import numpy as np

from gpunn.backend.device import Host, device_of, to_host
from gpunn.training.labelled import Labelled

_MOST_ROWS, _MOST_CELLS, _MOST_TARGETS = 4000, 2**20, 8
_BINS = 16
_BEYOND_CHANCE = 1.25  # times the best that any column does on shuffled targets


def idle_numbers(data: Labelled, seed: int) -> Host:
    """For each number and each date's wave, whether no step in it explains more than chance."""
    rng, ranks = np.random.default_rng([seed, data.ranks.rank]), data.ranks
    most = min(_MOST_ROWS, max(500, _MOST_CELLS // data.table.shape[1]))
    rows = np.sort(rng.permutation(data.kept)[: most // ranks.size + 1])
    with device_of(data.table).current():
        own = np.concatenate(list(map(to_host, data.encoding.numbers_of(data.table, rows))))
    y = data.raw.values[rows] if data.labels is None else data.labels[rows]
    numbers, y = map(np.concatenate, zip(*ranks.gather((own, y))))

    # In a random order, so that ties are broken by chance even in a table sorted by its target.
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(y))
    ranked = np.argsort(numbers[order], axis=0, kind="stable")
    y = _comparable(y[order], is_class=data.labels is not None)
    by_chance = _best_steps(ranked, rng.permutation(y)).max(initial=0)
    return np.asarray(_best_steps(ranked, y) <= _BEYOND_CHANCE * by_chance)


def _comparable(y: Host, *, is_class: bool) -> Host:
    """The commonest classes as flags, or numbers as ranks, which no wild target can sway."""
    if is_class:
        y = y[:, None] == np.argsort(-np.bincount(y), kind="stable")[:_MOST_TARGETS]
    else:
        columns = np.nan_to_num(y[:, :: -(-y.shape[1] // _MOST_TARGETS)].astype(float)).T
        y = np.stack([np.sort(own).searchsorted(own) for own in columns], axis=1)
    return np.asarray((y - y.mean(axis=0)) / np.maximum(y.std(axis=0), 1e-30), np.float32)


def _best_steps(ranked: Host, y: Host) -> Host:
    """For each column, the most of y's sum of squares that one cut explains."""
    rows = len(y)
    ends = np.unique(np.linspace(0, rows, _BINS + 1).astype(int))
    explained = np.zeros((len(ends) - 2, ranked.shape[1]))
    for target in y.T:
        explained += np.add.reduceat(target[ranked], ends[:-1]).cumsum(axis=0)[:-1] ** 2
    below = ends[1:-1, None]
    return np.asarray((explained * rows / (below * (rows - below))).max(axis=0, initial=0))
