"""Which rows are held out."""

import numpy as np

from gpunn.backend.device import Host

_STRATIFIED_ROWS = 10**6  # beyond this, chance keeps classes in proportion


def hold_out(
    rows: Host, labels: Host | None, fraction: float, members: int, rng: np.random.Generator
) -> list[Host]:
    """For each member, equally many of `rows`, overlapping as little as they can.

    Classes keep their proportions, and each keeps at least one row to train on.
    """
    count = min(round(fraction * len(rows)), len(rows) - 1)
    if count <= 0:
        return [rows[:0]] * members
    candidates = rng.permutation(rows)
    if labels is not None:
        classes = labels[candidates]
        sizes = np.bincount(classes)
        if len(rows) <= _STRATIFIED_ROWS:
            # Spread each class evenly along the line, so that any stretch is a fair sample.
            by_class = np.argsort(classes, kind="stable")
            ranks = np.arange(len(rows)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
            spread = by_class[np.argsort((ranks + 0.5) / np.repeat(sizes, sizes), kind="stable")]
            candidates, classes = candidates[spread], classes[spread]
        keepers = np.zeros(len(sizes), np.int32)
        keepers[classes] = np.arange(len(classes), dtype=np.int32)
        candidates = np.delete(candidates, keepers[sizes > 0])
    count = min(count, len(candidates))
    starts = (member * len(candidates) // members for member in range(members))
    return [np.sort(candidates.take(np.arange(at, at + count), mode="wrap")) for at in starts]
