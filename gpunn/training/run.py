"""Carrying out a plan: one run of the loop, and the model that comes of it however it ends."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from gpunn import devices
from gpunn.arrays import Host
from gpunn.errors import DivergenceError
from gpunn.model import Model
from gpunn.model.fitted import Fitted, Member
from gpunn.network.passes import as_layers
from gpunn.training.loop import run_epochs
from gpunn.training.monitor import Epoch, Monitor, Snapshot
from gpunn.training.plan import Plan
from gpunn.training.progress import Progress
from gpunn.training.safeguards import look_at_ending, sample_losses
from gpunn.training.validation import TEMPERATURES, HeldOut, refined_temperature, score

_SALVAGE_ROWS = 256


@dataclass(frozen=True)
class Outcome:
    model: Model
    held_out: list[tuple[Host, Model]]  # rows of X, each with a model that never trained on them
    factors: list[float]  # that calibrated each member's probabilities


def carry_out(plan: Plan, rehearsal: Outcome | None = None) -> Outcome:
    """After a `rehearsal`, stop at its best epoch and keep its calibration."""
    with devices.using(plan.device):
        return _Run(plan, rehearsal).finish()


class _Run:
    def __init__(self, plan: Plan, rehearsal: Outcome | None) -> None:
        self._plan, self._data, self._team = plan, plan.data, plan.team
        self._source = plan.source(plan.data.examples)
        self._engine = plan.engine()
        self._held = self._held_out()
        self._factors = rehearsal.factors if rehearsal else [1.0] * plan.options.members
        data = plan.data
        has_odds = data.targets.task != "regression" and data.loss.link in ("softmax", "sigmoid")
        self._temperatures = TEMPERATURES if data.recipe.is_tabular and has_odds else np.ones(1)
        self._epochs = rehearsal.model.best_epoch if rehearsal else plan.data.recipe.epochs

    def finish(self) -> Outcome:
        plan, engine, source = self._plan, self._engine, self._source
        course, watch = plan.course(self._epochs, engine), plan.watch(engine, source)
        progress = Progress(not self._team.rank and plan.options.progress, self._epochs, plan.steps)
        monitor = self._monitor(progress)
        try:
            run_epochs(engine, source, course, watch, monitor)
            look_at_ending(engine, plan.step, source, plan.rows, watch, self._team)
            kept = monitor.result()
            factors = self._calibration(kept)
        except DivergenceError as error:
            rows = [plan.rows[0][:: max(1, len(plan.rows[0]) // _SALVAGE_ROWS)]]
            kept = monitor.salvage(lambda own: sample_losses(plan.step, own, source, rows)[0])
            error.model = self._model(kept, monitor)
            raise
        except BaseException as error:
            error.model = self._model(monitor.result(), monitor)  # type: ignore[attr-defined]
            raise
        finally:
            progress.close()
        model = self._model(kept, monitor, factors)
        if self._team.size > 1:  # unlike processors may have rounded differently
            model = Model(self._team.gather(model.fitted)[0], plan.device)
        held = (
            [] if self._data.pair or not self._held else list(zip(self._data.held, model.members))
        )
        return Outcome(model, held, factors)

    def _held_out(self) -> HeldOut | None:
        data = self._data
        if not sum(self._team.gather(len(data.held[0]))):
            return None
        return HeldOut(
            self._plan.step.network.outputs,
            self._engine.job.parameters,
            self._plan.source(data.pair) if data.pair else self._source,
            data.held,
            epochs=data.recipe.epochs,
            may_compile=self._engine.name == "compiled",
            threads=self._plan.threads,
        )

    def _monitor(self, progress: Progress) -> Monitor:
        data, team, options, held = self._data, self._team, self._plan.options, self._held

        def report(monitor: Monitor, loss: float, held_out: float | None, rate: float) -> bool:
            def model() -> Model:
                return self._model(monitor.result(), monitor)

            epoch = Epoch(monitor.epoch, loss, held_out, rate, model)
            return any(team.gather(bool(options.callback and options.callback(epoch))))

        return Monitor(
            self._engine,
            progress,
            validate=None
            if held is None
            else partial(score, held, data.loss, data.targets.task, self._temperatures, team),
            averaging=data.recipe.averaging,
            summed=data.recipe.is_classic,
            patience=options.patience,
            report=report if any(team.gather(options.callback is not None)) else None,
        )

    def _calibration(self, snapshots: list[Snapshot]) -> list[float]:
        if not self._held or len(self._temperatures) == 1:
            return self._factors
        stacked = {
            n: np.stack([s.parameters[n] for s in snapshots]) for n in snapshots[0].parameters
        }
        loss, team = self._data.loss, self._team
        return [
            1 / refined_temperature(self._held, member, stacked, loss, snapshot.temperature, team)
            for member, snapshot in enumerate(snapshots)
        ]

    def _model(
        self, snapshots: list[Snapshot], monitor: Monitor, factors: list[float] | None = None
    ) -> Model:
        """Consults no other rank, as none can be after an error."""
        data, members = self._data, []
        factors = factors or [f / s.temperature for f, s in zip(self._factors, snapshots)]
        for snapshot, history, factor in zip(snapshots, monitor.histories, factors):
            *layers, (weights, bias) = as_layers(snapshot.parameters)
            layers = [(np.array(w), np.array(b)) for w, b in layers]
            history = {name: list(values) for name, values in history.items()}
            last = weights * factor, bias * factor
            members.append(Member([*layers, last], history, snapshot.epoch))
        activation, link = data.recipe.activation, data.loss.link
        fitted = Fitted(members, activation, link, data.encoding, data.targets, self._engine.name)
        return Model(fitted, self._plan.device)
