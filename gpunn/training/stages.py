"""The stages of one run: training, then intervals, then on a small table a refit on every row."""

from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from gpunn.backend.device import Host
from gpunn.model import Model
from gpunn.training import signals
from gpunn.training.baseline import warn_if_useless
from gpunn.training.calibration import calibrated
from gpunn.training.checkpoint import Checkpoint
from gpunn.training.config import Config
from gpunn.training.dataset import Dataset
from gpunn.training.state import TrainState
from gpunn.training.supervision import fit_supervised
from gpunn.training.trainer import Trainer
from gpunn.training.trends import with_trendless_dates_clipped

MAIN = "main"  # the stages' names in a checkpoint
_REFIT = "refit"
_MOST_EXCESS = 0.1  # A member whose loss is over the best by this share would spoil the average.


@dataclass(frozen=True)
class Result:
    model: Model
    held_out: list[tuple[Host, Model]]  # rows of X, each with a model that never trained on them


def run_stages(
    config: Config, data: Dataset, checkpoint: Checkpoint | None, prefix: str = ""
) -> Result:
    """`prefix` keeps these stages apart from those of another run in the same checkpoint."""
    holds_out = not data.validation_set and data.has_held_out_rows
    refits = config.refits and holds_out
    # If a refit follows, the first stage only finds the best epoch, so the user does not see it.
    first_config = replace(config, callback=None, progress=False) if refits else config
    trainer = Trainer(first_config, data, saved_state(checkpoint, prefix + MAIN))
    model = fit_supervised(trainer, checkpoint, prefix + MAIN)
    if config.compares_members:
        model = _without_poor_members(model, trainer.state.best_score)
    with signals.attaching_model(lambda _: model):
        model = Model(with_trendless_dates_clipped(model.fitted, trainer.plan), model.device)
        model = validated = Model(calibrated(model.fitted, trainer), model.device)
        held_out = _held_out(model, data) if holds_out else []
        if refits:
            last_epoch = max(1, model.best_epoch)
            config = replace(config, last_epoch=last_epoch, temperature=trainer.state.temperature)
            state = saved_state(checkpoint, prefix + _REFIT)
            trainer = Trainer(config, data.with_none_held_out(), state)
            model = fit_supervised(trainer, checkpoint, prefix + _REFIT)
        warn_if_useless(model.fitted, trainer)
    # A refit holds no rows out, so it keeps what the first stage learned from those.
    encoding, intervals = validated.fitted.encoding, validated.fitted.intervals
    fitted = replace(model.fitted, encoding=encoding, intervals=intervals)
    return Result(Model(fitted, model.device), held_out)


def saved_state(checkpoint: Checkpoint | None, stage: str) -> TrainState | None:
    return checkpoint.states.get(stage) if checkpoint else None


def _without_poor_members(model: Model, scores: Host) -> Model:
    """The members must all have been scored on the same held-out rows."""
    is_close = scores - scores.min() <= _MOST_EXCESS * abs(scores)
    members = list(compress(model.fitted.members, is_close))
    return Model(replace(model.fitted, members=members), model.device)


def _held_out(model: Model, data: Dataset) -> list[tuple[Host, Model]]:
    """Each member, with the rows that it held out."""
    encoding = data.examples.encoding
    parts = []
    for rows, member in zip(data.held_out_rows, model.members):
        if encoding.folds is None:
            parts.append((rows, member))
            continue
        # The model's target means include these rows' own targets. Their fold's means do not.
        folds = encoding.folds[rows]
        for fold in np.unique(folds):
            fitted = replace(member.fitted, encoding=encoding.of_fold(fold))
            parts.append((rows[folds == fold], Model(fitted, model.device)))
    return parts
