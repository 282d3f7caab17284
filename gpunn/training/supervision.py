"""Running a trainer as `train` does: with a callback and a checkpoint, and stopping on request."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from gpunn.forking import cached_property
from gpunn.model import Model
from gpunn.training import signals
from gpunn.training.checkpoint import Checkpoint
from gpunn.training.trainer import Trainer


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


def fit_supervised(
    trainer: Trainer,
    checkpoint: Checkpoint | None = None,
    stage: str = "",
    *,
    calibrates: bool = True,
) -> Model:
    """The checkpoint keeps this trainer's state under the name `stage`."""
    config, pool = trainer.config, trainer.data.pool
    supervisor = _Supervisor(trainer, checkpoint, stage)
    supervisor.save()  # A path that cannot be written then fails before any training.
    has_callback = pool.any(config.callback is not None)
    with signals.deferred() as received:
        model = trainer.fit(
            after_epoch=supervisor.call_back if has_callback else None,
            after_steps=lambda: supervisor.save_or_stop(received),
            calibrates=calibrates,
        )
    with signals.attaching_model(lambda _: model):
        if received:  # The signal came after the last step.
            signals.raise_for(received[0])
        # Every process takes the first one's model, since their processors may round differently.
        fitted = pool.first(model).fitted
    # A model that is sent between processes loses a loss that is the user's own.
    return Model(replace(fitted, loss=config.loss), trainer.plan.device)


class _Supervisor:
    """The trainer's hooks. Processes share each decision to stop, so that they stop together."""

    def __init__(self, trainer: Trainer, checkpoint: Checkpoint | None, stage: str) -> None:
        self._trainer = trainer
        self._checkpoint = checkpoint
        self._stage = stage
        self._pool = trainer.data.pool
        self._callback_said_stop = False

    def save(self) -> None:
        if self._checkpoint:
            self._checkpoint.save(self._stage, self._trainer.snapshot())

    def call_back(self) -> bool:
        """Give the callback this epoch, and return whether it asks to stop."""
        state, callback = self._trainer.state, self._trainer.config.callback
        copy_weights = functools.cache(self._trainer.outcome.model_for_later)
        epoch = Epoch(
            number=state.epoch,
            loss=state.latest("loss") or 0.0,
            validation_loss=state.latest("validation_loss"),
            learning_rate=state.latest("learning_rate") or 0.0,
            _copy_weights=copy_weights,
        )
        try:
            self._callback_said_stop = self._pool.any(callback and callback(epoch))
        except BaseException:
            self.save()
            raise
        # If the callback kept the epoch, it may ask for its model after the weights have moved on.
        # Copying them is slow, so it is done only in that case.
        kept_epoch = weakref.ref(epoch)
        del epoch
        if kept_epoch():
            copy_weights()
        return self._callback_said_stop

    def save_or_stop(self, received: list[int]) -> None:
        """Call it between steps, with the signals that have been `received`."""
        our_signal = received[0] if received else 0
        signal, is_overdue = max(self._pool.gather((our_signal, signals.is_overdue())))
        has_epochs_left = self._trainer.epochs_left > 0
        is_ending = signal or is_overdue or self._callback_said_stop or not has_epochs_left
        if self._checkpoint and (is_ending or self._checkpoint.is_due):
            self.save()
        if signal:
            signals.raise_for(signal)
        if is_overdue and has_epochs_left:
            raise signals.OutOfTime
