"""Which rows are held out, and the folds that target statistics leave out in turn."""

from typing import NamedTuple

import numpy as np

from gpunn.backend.device import Host
from gpunn.backend.ranks import Ranks
from gpunn.errors import InputError

FOLDS = 8  # as many as the default has members, so that each holds out exactly one
_SHARED_GROUPS = 10**6  # ranks that have more don't tell each other their keys
_STRATIFIED_ROWS = 10**6  # beyond this, chance keeps classes in proportion


class Split(NamedTuple):
    held: list[Host]  # for each member, whether it holds out each row
    folds: Host  # each row's

    def at(self, places: Host) -> "Split":
        return Split([held[places] for held in self.held], self.folds[places])


def split_rows(
    rows: int, labels: Host | None, fraction: float, members: int, rng: np.random.Generator
) -> Split:
    """Members hold out about equally many rows, which overlap as little as they can.

    Classes keep their proportions, and each keeps at least one row to train on.
    """
    line = _in_line(rows, labels, rng)
    folds = (np.arange(rows) % FOLDS).astype(np.int8)
    for fold in range(FOLDS):
        folds[line[fold * len(line) // FOLDS :]] = fold
    count = min(round(fraction * rows), rows - 1, len(line))
    held = [np.zeros(rows, bool) for _ in range(members)]
    for member, own in enumerate(held):
        start = member * len(line) // members
        places = np.arange(start, start + count)
        if fraction == 1 / FOLDS and count:
            start, stop = ((member % FOLDS + end) * len(line) // FOLDS for end in (0, 1))
            places = np.arange(start, max(stop, start + 1))
        own[line.take(places, mode="wrap")] = True
    return Split(held, folds)


def split_groups(
    groups: Host, labels: Host | None, fraction: float, members: int, seed: int, ranks: Ranks
) -> Split:
    """`split_rows` of whole groups, which may span ranks. `groups` has each row's key."""
    labels = np.zeros(len(groups), np.int32) if labels is None else labels
    own, first = np.unique(groups, return_index=True)
    if ranks.size > 1 and sum(ranks.gather(len(own))) > _SHARED_GROUPS:
        buckets = split_rows(_SHARED_GROUPS, None, fraction, members, np.random.default_rng(seed))
        return buckets.at(groups % _SHARED_GROUPS)  # keys are hashes, so these fill evenly
    keys, classes = map(np.concatenate, zip(*ranks.gather((own, labels[first]))))
    keys, first = np.unique(keys, return_index=True)
    if fraction and len(keys) < 2:
        raise InputError("All rows are in one group, so none can be held out. Pass validation=0.")
    fraction = fraction and max(fraction, 1 / len(keys))  # a few groups still spare one
    whole = split_rows(len(keys), classes[first], fraction, members, np.random.default_rng(seed))
    return whole.at(np.searchsorted(keys, groups))


def _in_line(rows: int, labels: Host | None, rng: np.random.Generator) -> Host:
    """The rows that may be held out, such that any stretch of them is a fair sample."""
    line = rng.permutation(np.arange(rows, dtype=np.int32))
    if labels is None or not labels.any():
        return line
    classes = labels[line]
    sizes = np.bincount(classes)
    if rows <= _STRATIFIED_ROWS:
        by_class = np.argsort(classes, kind="stable")
        ranks = np.arange(rows) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        spread = by_class[np.argsort((ranks + 0.5) / np.repeat(sizes, sizes), kind="stable")]
        line, classes = line[spread], classes[spread]
    keepers = np.zeros(len(sizes), np.int32)
    keepers[classes] = np.arange(rows, dtype=np.int32)
    return np.delete(line, keepers[sizes > 0])
