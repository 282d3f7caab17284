"""Telling when more epochs will not help, under a cyclic schedule."""

import numpy as np

from gpunn.network.schedules import Cyclic

History = dict[str, list[float]]
_LEAST_GAIN = 0.002  # of the score, in a cycle
_CLEARLY_WORSE, _EPOCHS_IN_A_ROW = 0.015, 3


def has_stalled(histories: list[History], schedule: Cyclic, epochs: int, least_epochs: int) -> bool:
    """Members are judged together, since one's few held-out rows are a noisy guide."""
    name = "validation_metric" if "validation_metric" in histories[0] else "validation_loss"
    scores, losses = (np.mean([own[n] for own in histories], axis=0) for n in (name, "loss"))
    done, best = len(scores), int(scores.argmin()) + 1
    ends = sorted({max(1, round(end * epochs)) for end in schedule.ends()})
    if done in ends[1:] and done >= least_epochs:
        before = scores[: ends[ends.index(done) - 1]].min()
        if scores.min() > before - _LEAST_GAIN * abs(before):
            return True
    latest, margin = scores[-_EPOCHS_IN_A_ROW:], _CLEARLY_WORSE * abs(scores.min())
    is_worse, is_recovering = latest.min() > scores.min() + margin, latest[-1] < latest[0] - margin
    # A high rate raises both losses. Overfitting raises only the held-out one.
    # An epoch's training loss lags behind its end, so the epoch after the best counts too.
    held_out = np.mean([own["validation_loss"][-1] for own in histories])
    overfits = losses[-1] < min(held_out, *losses[: best + 1])
    return bool(done >= 2 * best and is_worse and overfits and not is_recovering)
