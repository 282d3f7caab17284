"""Running the trainer as `train` does: with a callback, a checkpoint and an ear for signals."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from gpunn.backend.device import Host
from gpunn.model import Model
from gpunn.training import signals
from gpunn.training.checkpoint import Checkpoint
from gpunn.training.config import Config
from gpunn.training.dataset import Dataset
from gpunn.training.trainer import Trainer


@dataclass(frozen=True)
class Epoch:
    """What a callback is told. For an ensemble, losses are means over its members."""

    number: int  # from 1
    loss: float
    validation_loss: float | None
    learning_rate: float
    _model: Callable[[], Model] = field(repr=False)

    @property
    def model(self) -> Model:
        """The model that stopping now would return."""
        return self._model()


@dataclass(frozen=True)
class Result:
    model: Model
    held_out: list[tuple[Host, Model]]  # rows of X, each with a model that never trained on them


def run_stages(config: Config, data: Dataset, checkpoint: Checkpoint | None) -> Result:
    holds_out = not data.pair and any(data.ranks.gather(len(data.held[0])))
    refits = config.refits and holds_out
    first = replace(config, callback=None, progress=False) if refits else config
    model, temperature = run_stage("main", first, data, checkpoint)
    held_out = list(zip(data.held, model.members)) if holds_out else []
    if refits:  # on every row, for as long as was best, and with the same calibration
        config = replace(config, last_epoch=max(1, model.best_epoch))
        try:
            model, _ = run_stage("refit", config, data.with_none_held(), checkpoint, temperature)
        except BaseException as error:
            error.model = model  # type: ignore[attr-defined]
            raise
    return Result(model, held_out)


def run_stage(
    name: str,
    config: Config,
    data: Dataset,
    checkpoint: Checkpoint | None,
    temperature: Host | None = None,
) -> tuple[Model, Host]:
    """The model, and its members' temperatures."""
    ranks, trainer = (
        data.ranks,
        Trainer(config, data, checkpoint.states.get(name) if checkpoint else None),
    )
    if temperature is not None:
        trainer.state.temperature = temperature
    is_stopping = False

    def save() -> None:
        if checkpoint:
            checkpoint.save(name, trainer.snapshot())

    def after_epoch() -> bool:
        nonlocal is_stopping
        loss, held_out, rate = map(trainer.latest, ("loss", "validation_loss", "learning_rate"))
        epoch = Epoch(trainer.state.epoch, loss or 0.0, held_out, rate or 0.0, trainer.model)
        try:
            is_stopping = any(ranks.gather(bool(config.callback and config.callback(epoch))))
        except BaseException:
            save()
            raise
        return is_stopping

    def after_steps() -> None:
        number = max(ranks.gather(pending[0] if pending else 0))
        if checkpoint and (number or is_stopping or not trainer.epochs_left or checkpoint.is_due):
            save()
        if number:
            signals.raise_for(number)

    save()  # so that a path that cannot be written costs no training
    has_callback = any(ranks.gather(config.callback is not None))
    with signals.deferred() as pending:
        model = trainer.fit(after_epoch if has_callback else None, after_steps)
    try:
        if pending:
            signals.raise_for(pending[0])
        fitted = ranks.first(model).fitted  # unlike processors may have rounded differently
    except BaseException as error:
        error.model = model  # type: ignore[attr-defined]
        raise
    return Model(replace(fitted, loss=config.loss), trainer.plan.device), trainer.state.temperature
