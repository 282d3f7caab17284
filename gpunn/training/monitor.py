"""`train`'s observer: the history, each member's best epoch, patience and the callback."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from gpunn.arrays import Host
from gpunn.engines.base import Engine, Stacked
from gpunn.model import Model
from gpunn.training.divergence import all_finite, mean_losses
from gpunn.training.progress import Progress
from gpunn.training.validation import Scores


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
class Snapshot:
    """One member at one moment."""

    parameters: dict[str, Host]
    epoch: int
    score: float = np.inf
    temperature: float = 1.0


class Monitor:
    def __init__(
        self,
        engine: Engine,
        progress: Progress,
        *,
        validate: Callable[[Stacked], Scores] | None,
        averaging: float,
        summed: bool,
        patience: int | None,
        report: Callable[["Monitor", float, float | None, float], bool] | None,
    ) -> None:
        self._engine, self._progress, self._validate = engine, progress, validate
        self._summed = summed
        self._patience, self._report = patience, report
        self.needs_each_epoch = bool(validate or patience or report or averaging < 1)
        self._averaging = averaging
        self._average: Stacked | None = None
        members = range(engine.job.members)
        self.epoch = 0
        self.histories: list[dict[str, list[float]]] = [{} for _ in members]
        for history in self.histories:
            history.update(loss=[], learning_rate=[])
            if validate:
                history.update(validation_loss=[], validation_error=[])
        self.best = [Snapshot(_member(engine.job.parameters, m), 0) for m in members]
        self._start, self._previous = list(self.best), list(self.best)
        self._stale = [0 for _ in members]

    def steps_ended(self, count: int) -> None:
        self._progress.advance(count)

    def epochs_ended(self, totals: dict[str, Host], rates: Host) -> bool:
        self.epoch += len(rates)
        means = mean_losses(totals)
        scores = means[:, -1]
        columns = {"loss": totals["loss"].sum(axis=2) if self._summed else means}
        parameters = self._engine.read(self._engine.job.parameters)
        if self._averaging < 1:
            past = self._average or parameters
            parameters = {n: a + self._averaging * (parameters[n] - a) for n, a in past.items()}
            self._average = parameters
        held_out = self._validate(parameters) if self._validate else None
        if held_out:
            columns["validation_loss"] = held_out.loss[:, None]
            columns["validation_error"] = held_out.error[:, None]
            scores = held_out.loss

        first_rates = rates[:, 0].tolist()
        for member, history in enumerate(self.histories):
            if not self._has_stopped(member):
                history["learning_rate"] += first_rates
                for name, values in columns.items():
                    history[name] += values[member].tolist()
                temperature = float(held_out.temperature[member]) if held_out else 1.0
                own = _member(parameters, member)
                self._consider(member, Snapshot(own, self.epoch, scores[member], temperature))

        loss = float(columns["loss"][:, -1].mean())
        validation_loss = float(held_out.loss.mean()) if held_out else None
        self._progress.describe(loss, validation_loss)
        is_asked_to_stop = bool(
            self._report and self._report(self, loss, validation_loss, first_rates[-1])
        )
        return is_asked_to_stop or all(map(self._has_stopped, range(len(self.best))))

    def result(self) -> list[Snapshot]:
        """The members to return if training ends now: the best on held-out rows, or the latest."""
        if self._validate and self.epoch:
            return self.best
        latest = self._average or self._engine.read(self._engine.job.parameters)
        if not all_finite(latest):
            return self.best
        stopped_early = [self._has_stopped(m) and len(self.best) > 1 for m in range(len(self.best))]
        return [
            best if stopped else Snapshot(_member(latest, member), self.epoch)
            for member, (best, stopped) in enumerate(zip(self.best, stopped_early))
        ]

    def salvage(self, loss: Callable[[Stacked], float]) -> list[Snapshot]:
        """The best members after divergence. An epoch's last steps may have spoiled its weights
        without spoiling its mean loss, so each candidate must still beat the start."""

        def measure(snapshot: Snapshot) -> float:
            return loss({name: array[None] for name, array in snapshot.parameters.items()})

        return [
            next((found for found in later if measure(found) <= measure(start)), start)
            for start, *later in zip(self._start, self.best, self._previous)
        ]

    def _has_stopped(self, member: int) -> bool:
        return self._patience is not None and self._stale[member] >= self._patience

    def _consider(self, member: int, snapshot: Snapshot) -> None:
        best = self.best[member].score
        self._stale[member] = 0 if snapshot.score < best else self._stale[member] + 1
        if snapshot.score <= best and all_finite(snapshot.parameters):  # the latest of ties
            self._previous[member], self.best[member] = self.best[member], snapshot


def _member(parameters: Stacked, member: int) -> dict[str, Host]:
    return {name: array[member] for name, array in parameters.items()}
