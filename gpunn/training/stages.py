"""Running the trainer as `train` does: with a callback, a checkpoint and an ear for signals."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import compress

import numpy as np

from gpunn.backend.device import Host
from gpunn.forking import cached_property
from gpunn.model import Model
from gpunn.training import signals
from gpunn.training.baseline import warn_if_useless
from gpunn.training.checkpoint import Checkpoint
from gpunn.training.config import Config
from gpunn.training.dataset import Dataset
from gpunn.training.held_out import calibrated
from gpunn.training.state import TrainState
from gpunn.training.trainer import Trainer
from gpunn.training.trends import with_idle_dates_held

MAIN = "main"  # the name of a run's first stage
_CLOSE = 0.1  # of the best rival's score; one further off would only spoil their average


@dataclass(frozen=True)
class Epoch:
    """What a callback is told: the epoch's `number`, its `loss`, `validation_loss` and
    `learning_rate`, and the `model` that stopping now would return.

    For an ensemble, losses are means over its members.
    """

    number: int  # from 1
    loss: float
    validation_loss: float | None
    learning_rate: float
    _copy_weights: Callable[[], Callable[[], Model]] = field(repr=False)

    @cached_property
    def model(self) -> Model:
        return self._copy_weights()()


@dataclass(frozen=True)
class Result:
    model: Model
    held_out: list[tuple[Host, Model]]  # rows of X, each with a model that never trained on them


def run_stages(
    config: Config, data: Dataset, checkpoint: Checkpoint | None, prefix: str = ""
) -> Result:
    """`prefix` keeps its stages apart from those of another run in the same checkpoint."""
    main, refit = prefix + MAIN, prefix + "refit"
    holds_out = not data.pair and any(data.ranks.gather(len(data.held[0])))
    refits = config.refits and holds_out
    first = replace(config, callback=None, progress=False) if refits else config
    trainer = Trainer(first, data, saved_state(checkpoint, main))
    model = finish(trainer, checkpoint, main)
    if config.rival_decay:
        scores = trainer.state.best_score
        close = list(compress(model.fitted.members, scores - scores.min() <= _CLOSE * abs(scores)))
        model = Model(replace(model.fitted, members=close), model.device)
    with signals.attaching_model(lambda _: model):
        model = Model(with_idle_dates_held(model.fitted, trainer), model.device)
        model = Model(calibrated(model.fitted, trainer), model.device)
        encoding = model.fitted.encoding
        held_out, intervals = _held_out(model, data) if holds_out else [], model.fitted.intervals
        if refits:  # on every row, for as long as was best, and with the same calibration
            config = replace(config, last_epoch=max(1, model.best_epoch))
            temperature = trainer.state.temperature
            trainer = Trainer(config, data.with_none_held(), saved_state(checkpoint, refit))
            trainer.state.temperature = temperature
            model = finish(trainer, checkpoint, refit)
        warn_if_useless(model.fitted, trainer)
    fitted = replace(model.fitted, encoding=encoding, intervals=intervals)
    return Result(Model(fitted, model.device), held_out)


def saved_state(checkpoint: Checkpoint | None, stage: str) -> TrainState | None:
    return checkpoint.states.get(stage) if checkpoint else None


def _held_out(model: Model, data: Dataset) -> list[tuple[Host, Model]]:
    encoding, parts = data.examples.encoding, []
    for rows, member in zip(data.held, model.members):
        if encoding.folds is None:
            parts.append((rows, member))
            continue
        for fold in np.unique(encoding.folds[rows]):  # the model's own statistics would flatter
            fitted = replace(member.fitted, encoding=encoding.of_fold(fold))
            parts.append((rows[encoding.folds[rows] == fold], Model(fitted, model.device)))
    return parts


def finish(
    trainer: Trainer,
    checkpoint: Checkpoint | None = None,
    stage: str = "",
    *,
    calibrates: bool = True,
) -> Model:
    config, ranks, is_stopping = trainer.config, trainer.data.ranks, False

    def save() -> None:
        if checkpoint:
            checkpoint.save(stage, trainer.snapshot())

    def after_epoch() -> bool:
        nonlocal is_stopping
        loss, held_out, rate = map(trainer.latest, ("loss", "validation_loss", "learning_rate"))
        copy_weights = functools.cache(trainer.model_for_later)
        epoch = Epoch(trainer.state.epoch, loss or 0.0, held_out, rate or 0.0, copy_weights)
        kept = weakref.ref(epoch)
        try:
            is_stopping = any(ranks.gather(bool(config.callback and config.callback(epoch))))
        except BaseException:
            save()
            raise
        del epoch
        if kept():  # copying is slow, so it is done only for an epoch that may yet be asked
            copy_weights()
        return is_stopping

    def after_steps() -> None:
        requests = ranks.gather((pending[0] if pending else 0, signals.is_overdue()))
        number, is_overdue = max(requests)
        is_ending = number or is_overdue or is_stopping or not trainer.epochs_left
        if checkpoint and (is_ending or checkpoint.is_due):
            save()
        if number:
            signals.raise_for(number)
        if is_overdue and trainer.epochs_left:
            raise signals.OutOfTime

    save()  # so that a path that cannot be written costs no training
    has_callback = any(ranks.gather(config.callback is not None))
    with signals.deferred() as pending:
        model = trainer.fit(
            after_epoch if has_callback else None, after_steps, calibrates=calibrates
        )
    with signals.attaching_model(lambda _: model):
        if pending:
            signals.raise_for(pending[0])
        fitted = ranks.first(model).fitted  # unlike processors may have rounded differently
    return Model(replace(fitted, loss=config.loss), trainer.plan.device)
