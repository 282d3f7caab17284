"""Which rows are held out, and the folds that target statistics leave out in turn."""

from typing import NamedTuple

import numpy as np

from gpunn.backend.device import Host
from gpunn.backend.pool import Pool
from gpunn.errors import InputError

FOLDS = 8  # The default has as many members, so each holds out exactly one fold.
_MOST_POOLED_GROUPS = 10**6  # More keys than this are too many to send between processes.
_MOST_STRATIFIED_ROWS = 10**6  # With more rows, chance keeps the classes in proportion.


class Split(NamedTuple):
    is_held_out: list[Host]  # for each member, a flag for each row
    folds: Host  # each row's fold

    def take(self, rows: Host) -> "Split":
        return Split([flags[rows] for flags in self.is_held_out], self.folds[rows])


def split_rows(
    rows: int, labels: Host | None, fraction: float, members: int, rng: np.random.Generator
) -> Split:
    """Each member holds out a stretch of one shuffled order, so they overlap as little as they can.

    Classes keep their proportions, and each class keeps at least one row to train on.
    """
    order = _stratified_order(rows, labels, rng)
    fold_starts = [fold * len(order) // FOLDS for fold in range(FOLDS + 1)]
    folds = (np.arange(rows) % FOLDS).astype(np.int8)  # for the rows that are not in `order`
    for fold in range(FOLDS):
        folds[order[fold_starts[fold] :]] = fold

    count = min(round(fraction * rows), rows - 1, len(order))
    is_held_out = []
    for member in range(members):
        if fraction == 1 / FOLDS and count:
            start = fold_starts[member % FOLDS]
            stop = max(fold_starts[member % FOLDS + 1], start + 1)
        else:
            start = member * len(order) // members
            stop = start + count
        flags = np.zeros(rows, bool)
        flags[order.take(np.arange(start, stop), mode="wrap")] = True
        is_held_out.append(flags)
    return Split(is_held_out, folds)


def split_groups(
    groups: Host, labels: Host | None, fraction: float, members: int, seed: int, pool: Pool
) -> Split:
    """Like `split_rows`, but rows with the same key in `groups` stay together."""
    rng = np.random.default_rng(seed)  # the same in every process, since a group may span several
    if labels is None:
        labels = np.zeros(len(groups), np.int32)
    keys, first_rows = np.unique(groups, return_index=True)
    if pool.is_shared and pool.count(keys) > _MOST_POOLED_GROUPS:
        # Keys are hashes, so they fill a fixed number of buckets evenly.
        buckets = split_rows(_MOST_POOLED_GROUPS, None, fraction, members, rng)
        return buckets.take(groups % _MOST_POOLED_GROUPS)

    classes = pool.concatenate(labels[first_rows])
    keys, first_places = np.unique(pool.concatenate(keys), return_index=True)
    if fraction:
        if len(keys) < 2:
            raise InputError(
                "All rows are in one group, so none can be held out. Pass validation=0."
            )
        fraction = max(fraction, 1 / len(keys))  # At least one group is held out.
    of_groups = split_rows(len(keys), classes[first_places], fraction, members, rng)
    return of_groups.take(np.searchsorted(keys, groups))


def _stratified_order(rows: int, labels: Host | None, rng: np.random.Generator) -> Host:
    """The rows that may be held out, ordered so that any stretch of them is a fair sample."""
    order = rng.permutation(np.arange(rows, dtype=np.int32))
    if labels is None or not labels.any():
        return order
    classes = labels[order]
    sizes = np.bincount(classes)
    if rows <= _MOST_STRATIFIED_ROWS:
        # Spread each class's rows evenly from 0 to 1, and then merge the classes.
        by_class = np.argsort(classes, kind="stable")
        place_in_class = np.arange(rows) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        positions = (place_in_class + 0.5) / np.repeat(sizes, sizes)
        merged = by_class[np.argsort(positions, kind="stable")]
        order, classes = order[merged], classes[merged]
    # The last row of each class is always trained on.
    last_of_class = np.zeros(len(sizes), np.int32)
    last_of_class[classes] = np.arange(rows, dtype=np.int32)
    return np.delete(order, last_of_class[sizes > 0])
