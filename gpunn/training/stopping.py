"""Telling when more epochs will not help, under a cyclic schedule."""

import numpy as np

from gpunn.backend.device import Host
from gpunn.network.schedules import Cyclic
from gpunn.training.state import History

_LEAST_GAIN = 0.002  # the share by which a cycle must lower the score
_CLEARLY_WORSE = 0.015  # as a share of the best score
_EPOCHS_IN_A_ROW = 3


def has_stalled(histories: list[History], schedule: Cyclic, epochs: int, least_epochs: int) -> bool:
    """Members are averaged, since one member's few held-out rows are a noisy guide."""

    def mean_of(name: str) -> Host:
        return np.asarray(np.mean([history[name] for history in histories], axis=0))

    scores = mean_of(
        "validation_metric" if "validation_metric" in histories[0] else "validation_loss"
    )
    cycle_ends = sorted({max(1, round(end * epochs)) for end in schedule.ends()})
    if len(scores) >= least_epochs and _cycle_gained_nothing(scores, cycle_ends):
        return True
    held_out_loss = np.mean([history["validation_loss"][-1] for history in histories])
    return _is_overfitting(scores, mean_of("loss"), float(held_out_loss))


def _cycle_gained_nothing(scores: Host, cycle_ends: list[int]) -> bool:
    """Whether a cycle has just ended, with no better score than the earlier cycles had."""
    if len(scores) not in cycle_ends[1:]:
        return False
    cycle_start = cycle_ends[cycle_ends.index(len(scores)) - 1]
    best_before = scores[:cycle_start].min()
    return bool(scores.min() > best_before - _LEAST_GAIN * abs(best_before))


def _is_overfitting(scores: Host, training_losses: Host, held_out_loss: float) -> bool:
    best_epoch = int(scores.argmin()) + 1
    if len(scores) < 2 * best_epoch:
        return False
    margin = _CLEARLY_WORSE * abs(scores.min())
    recent = scores[-_EPOCHS_IN_A_ROW:]
    is_worse = recent.min() > scores.min() + margin
    is_recovering = recent[-1] < recent[0] - margin
    # A high rate raises both losses, but overfitting raises only the held-out one. A training loss
    # is a mean over its epoch, so the best weights show in the epoch after the best.
    fits_better = training_losses[-1] < min(held_out_loss, *training_losses[: best_epoch + 1])
    return bool(is_worse and fits_better and not is_recovering)
