"""The one loop over epochs, for every engine, device and caller.

Python does not take each step. It hands the engine a block of rows, their order, and a learning
rate and a random key for each step. The engine then takes a fraction of a second's worth of steps,
each of which is `TrainingStep.gradients` and then `TrainingStep.adjust`, in `network/step.py`.
"""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from gpunn.backend.device import Host
from gpunn.engines.base import Stacked
from gpunn.errors import DivergenceError
from gpunn.model import Model
from gpunn.network.dropout import step_keys
from gpunn.network.schedules import Cyclic
from gpunn.seeds import generator
from gpunn.training import signals
from gpunn.training.config import Config
from gpunn.training.dataset import Dataset
from gpunn.training.divergence import DivergenceWatch
from gpunn.training.feed import Feed, Span
from gpunn.training.outcome import Outcome
from gpunn.training.own_parts import schedule_factors
from gpunn.training.plan import Plan
from gpunn.training.progress import Progress
from gpunn.training.source import Source
from gpunn.training.start import starting_variables
from gpunn.training.state import TrainState
from gpunn.training.stopping import has_stalled
from gpunn.training.validation import Validation

Hook: TypeAlias = Callable[[], bool | None] | None
# A call takes at most so many times the epochs that came before it. A run that diverges early
# then still has some good weights to return.
_CALL_GROWTH = 15


class Trainer:
    def __init__(self, config: Config, data: Dataset, state: TrainState | None = None) -> None:
        """Given a `state`, the run goes on from there."""
        self.config = config
        self.data = data
        self.plan = plan = Plan(config, data)
        with plan.device.current():
            start = starting_variables(plan)
            if state:
                state.adopt_variables(start)
            self.state = state or TrainState.new(start, config)
            self.engine = plan.start_engine(self.state.variables)
            self._steps_per_call = plan.steps_per_call(self.engine.name)
            self.validation = Validation(plan, self.engine) if plan.validates else None
        self._watch = DivergenceWatch(plan, self.state, start)
        self.outcome = Outcome(plan, self.engine, self.state, start)
        self._feed = Feed(plan.row_order(), plan.source, self._steps_per_call)
        self._dropout_seeds = _dropout_seeds(config)
        self._last_epoch = config.last_epoch or config.epochs
        self.last_totals: Stacked = {}  # of the epochs that ended last: (members, epochs, entries)

    @property
    def epochs_left(self) -> int:
        config, state = self.config, self.state
        is_out_of_patience = not state.active_members(config.patience).any()
        if is_out_of_patience or (config.stops_on_plateau and state.has_stalled):
            return 0
        return self._last_epoch - state.epoch

    def fit(
        self, after_epoch: Hook = None, after_steps: Hook = None, *, calibrates: bool = True
    ) -> Model:
        """`run`, and return the model. Any exception carries the best model so far."""
        with signals.attaching_model(self._model_after):
            try:
                last_weights = self.run(after_epoch, after_steps)
            except DivergenceError as error:
                rate = np.max(self.config.learning_rate)
                advice = "" if self.config.encodes else ", or scale the inputs and targets"
                error.args = (f"{error} Pass a learning_rate below {rate:g}{advice}.",)
                raise
            if self.validation and self.config.calibrates and calibrates:
                with self.plan.device.current():
                    self.state.temperature = self.validation.calibrate()
            return self.outcome.model(self.outcome.members(last_weights))

    def run(self, after_epoch: Hook = None, after_steps: Hook = None) -> Stacked:
        """Train until done, or until `after_epoch` returns True, and return the last weights.

        The hooks are called between the engine's calls, so they may save the state.
        """
        config, state = self.config, self.state
        steps_per_epoch = self.plan.batches.steps
        if after_epoch or self.validation or config.patience or config.keeps_average:
            epochs_per_call = 1  # Each epoch's end has work to do.
        else:
            epochs_per_call = max(1, self._steps_per_call // steps_per_epoch)

        progress = Progress(config.progress, config.title, state.epoch + self.epochs_left)
        with self.plan.device.current(), contextlib.closing(progress):
            is_asked_to_stop = False
            while self.epochs_left and not is_asked_to_stop:
                self._take_steps(epochs_per_call)
                if state.position % steps_per_epoch == 0:
                    self._end_epochs()
                    is_asked_to_stop = bool(after_epoch and after_epoch())
                progress.advance(state.epoch + state.position / steps_per_epoch, state.latest)
                if after_steps:
                    after_steps()
            last_weights: Stacked = self.engine.read(self.engine.job.parameters)
            self._watch.check_ending(self.engine, last_weights)
        return last_weights

    def snapshot(self) -> TrainState:
        with self.plan.device.current():
            return replace(self.state, variables=self.engine.read(self.state.variables))

    def source_for_model(self, *, held_out: bool) -> Source:
        """The training or validation rows, encoded as the finished model takes them."""
        data = self.data
        if data.rescaling:
            examples = data.validation_set if held_out and data.validation_set else data.examples
            return Source(replace(examples, encoding=data.encoding), self.plan.device)
        return self.validation.source if held_out and self.validation else self.plan.source

    def _take_steps(self, most_epochs: int) -> None:
        """One call of the engine."""
        state = self.state
        steps_per_epoch = self.plan.batches.steps
        done = state.epoch * steps_per_epoch + state.position
        block, order = self._feed.take(self._span(done, most_epochs))
        members, count, _ = order.shape
        steps = np.arange(count)
        rates = self._schedule_at(done + steps)
        keys = step_keys(self._dropout_seeds, (state.step + steps).astype(np.uint32))

        # The engine adds up the loss from each of these steps until the next.
        log_starts = steps if self.config.logs_each_step else steps[::steps_per_epoch]
        if done == 0:  # The first step is logged alone, to give the untrained network's loss.
            log_starts = np.union1d(log_starts, steps[:2])

        def prefetch() -> Host | None:
            return self._feed.prefetch(self._span(done + count, most_epochs))

        keys = np.broadcast_to(keys, (members, count))
        totals = self.engine.run(block, order, rates, keys, log_starts, meanwhile=prefetch)
        self._watch.check_steps(totals, epochs=(done + log_starts) // steps_per_epoch + 1)
        state.step += count
        state.position += count
        if state.totals:
            totals = {name: np.hstack([state.totals[name], totals[name]]) for name in totals}
        state.totals = totals

    def _span(self, steps_done: int, most_epochs: int) -> Span:
        """What the next call should cover."""
        epoch, step = divmod(steps_done, self.plan.batches.steps)
        if step:
            return Span(epoch, 1, step)
        epochs = min(most_epochs, self._last_epoch - epoch, max(1, _CALL_GROWTH * epoch))
        return Span(epoch, epochs, 0)

    def _end_epochs(self) -> None:
        """Record the epochs that just ended, validate, and keep the weights if they are best."""
        config, state = self.config, self.state
        steps_per_epoch = self.plan.batches.steps
        epochs = state.position // steps_per_epoch
        totals = {
            name: log.reshape(config.members, epochs, -1) for name, log in state.totals.items()
        }
        loss_sums = totals["loss"].sum(axis=2)
        mean_losses = loss_sums / totals["weight"].sum(axis=2)
        self._watch.check_epochs(mean_losses)
        factors = self._schedule_at((state.epoch + np.arange(epochs)) * steps_per_epoch)
        figures = {
            "loss": loss_sums if config.sums_loss else mean_losses,
            "learning_rate": np.full(config.members, config.learning_rate)[:, None] * factors,
        }

        if config.keeps_average:
            rate = config.ema_rate if state.epoch else 1  # The starting weights have no share.
            self.engine.update("average", np.full(config.members, rate))
        scores = mean_losses[:, -1]
        temperature = state.temperature
        if self.validation:
            held_out, temperature = self.validation.evaluate()
            figures |= {name: values[:, None] for name, values in held_out.items()}
            scores = held_out.get("validation_metric", held_out["validation_loss"])

        self.last_totals = totals
        state.epoch += epochs
        state.position = 0
        state.totals = {}
        is_best = state.record(figures, scores, state.active_members(config.patience))
        state.temperature = np.where(is_best, temperature, state.temperature)
        if self.validation and isinstance(config.schedule, Cyclic) and not config.patience:
            state.has_stalled = has_stalled(
                state.history, config.schedule, config.epochs, config.least_epochs
            )
        if is_best.any():
            self.engine.update("keep_best", is_best)

    def _schedule_at(self, steps: Host) -> Host:
        return schedule_factors(self.config.schedule, steps / self.plan.total_steps)

    def _model_after(self, error: BaseException) -> Model:
        if isinstance(error, DivergenceError):
            return self.outcome.model(self.outcome.members_before_divergence(self._watch))
        return self.outcome.model()


def _dropout_seeds(config: Config) -> Host:
    """As a column, with a row for each member. Without dropout, one unused seed serves them all."""
    if not np.any(config.dropout):
        return np.zeros((1, 1), np.uint32)
    generators = (generator(config.seed, "dropout", member) for member in range(config.members))
    return np.array([[rng.integers(2**32)] for rng in generators], np.uint32)
