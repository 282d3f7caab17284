"""The one loop from a `Config` and data to a `Model`, for every engine, device and way in."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from gpunn.backend.device import Host
from gpunn.engines.base import Stacked
from gpunn.errors import DivergenceError, InputError
from gpunn.model import Model
from gpunn.model.fitted import Fitted, Member
from gpunn.network.dropout import step_keys
from gpunn.network.epoch import BEST, FORMER_BEST
from gpunn.network.schedules import Cyclic
from gpunn.network.training_aids import without_aids
from gpunn.seeds import generator
from gpunn.training import signals
from gpunn.training.config import Config
from gpunn.training.dataset import Dataset
from gpunn.training.divergence import DivergenceWatch, all_finite
from gpunn.training.feed import Feed, Span
from gpunn.training.order import RowOrder
from gpunn.training.own_parts import schedule_factors
from gpunn.training.plan import Plan
from gpunn.training.progress import Progress
from gpunn.training.source import Source
from gpunn.training.state import TrainState
from gpunn.training.stopping import has_stalled
from gpunn.training.validation import Validation

Hook: TypeAlias = Callable[[], bool | None] | None
_SALVAGE_ROWS = 256


class Trainer:
    def __init__(self, config: Config, data: Dataset, state: TrainState | None = None) -> None:
        self.config, self.data, self.plan = config, data, Plan(config, data)
        plan, members = self.plan, range(config.members)
        with plan.device.current():
            first = TrainState.start(plan)
            if state and any(
                state.variables[n].shape != a.shape
                for n, a in first.variables.items()
                if n in state.variables
            ):
                raise InputError(
                    "This checkpoint was made by an earlier gpunn, which read these columns as "
                    "other inputs. Finish the run with that release, or name another file."
                )
            self.state, self._start = state or first, first.variables
            # A run that 0.2.0 began may lack multipliers, which then start as usual.
            self.state.variables = first.variables | self.state.variables
            self.engine, self._steps_per_call = plan.start_engine(self.state.variables)
            self.validation = Validation(plan, self.engine) if plan.validates else None
        self._watch = DivergenceWatch(plan, self.state, self._start)
        self.order = RowOrder(
            config, data.training, plan.batches, data.ranks, plan.source.run_length
        )
        self._feed = Feed(self.order, plan.source, self._steps_per_call)
        seeds = (generator(config.seed, "dropout", m).integers(2**32) for m in members)
        self._seeds = np.fromiter(seeds if np.any(config.dropout) else [0], np.uint32)[:, None]
        self._last_epoch = config.last_epoch or config.epochs
        self.logs_each_step = False  # or else an engine sums steps, so that little comes out
        self.last_totals: Stacked = {}  # (members, epochs, sums), of the epochs that ended last

    @property
    def is_going(self) -> Host:
        """Which members have not run out of patience."""
        return self.state.stale_epochs < (self.config.patience or np.inf)

    @property
    def epochs_left(self) -> int:
        is_over = not self.is_going.any() or (self.config.stalls and self.state.has_stalled)
        return 0 if is_over else self._last_epoch - self.state.epoch

    def fit(
        self, after_epoch: Hook = None, after_steps: Hook = None, *, calibrates: bool = True
    ) -> Model:
        """`run`, and the model that comes of it: on the exception, if it ends in one."""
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
            return self.model(self.kept(last_weights))

    def run(self, after_epoch: Hook = None, after_steps: Hook = None) -> Stacked:
        """Train until done, or until `after_epoch` returns True, and return the last weights.

        Hooks see a whole state.
        """
        config, steps = self.config, self.plan.batches.steps
        sees_each = after_epoch or self.validation or config.patience or self.plan.judged
        most_epochs = 1 if sees_each else max(1, self._steps_per_call // steps)
        progress = Progress(config.progress, config.title, self.state.epoch + self.epochs_left)
        with self.plan.device.current(), contextlib.closing(progress):
            is_asked_to_stop = False
            while self.epochs_left and not is_asked_to_stop:
                self._take_steps(most_epochs)
                if self.state.position % steps == 0:
                    self._end_epochs()
                    is_asked_to_stop = bool(after_epoch and after_epoch())
                progress.advance(self.state.epoch + self.state.position / steps, self.latest)
                if after_steps:
                    after_steps()
            last_weights: Stacked = self.engine.read(self.engine.job.parameters)
            self._watch.check_ending(self.engine, last_weights)
        return last_weights

    def latest(self, name: str) -> float | None:
        """The mean over members of the last figure of this name in their histories."""
        figures = [history[name][-1] for history in self.state.history if history.get(name)]
        return sum(figures) / len(figures) if figures else None

    def snapshot(self) -> TrainState:
        with self.plan.device.current():
            return replace(self.state, variables=self.engine.read(self.state.variables))

    def model(self, members: list[Member] | None = None) -> Model:
        """What stopping now would give."""
        return self.model_for_later(members)()

    def model_for_later(self, members: list[Member] | None = None) -> Callable[[], Model]:
        """The weights are copied now. Histories only grow, so they are cut when asked for."""
        config, data, network = self.config, self.data, self.plan.network
        members, epochs = members or self.kept(), self.state.epoch
        temperatures = self.state.temperature.tolist()
        settings = config.loss.link, config.loss, data.encoding, data.targets, config.recipe
        engine, precision = self.engine.name, self.engine.precision
        device, rescaling = self.plan.device, data.rescaling

        def finished(member: Member, temperature: float) -> Member:
            parameters = network.tempered(without_aids(member.parameters), temperature)
            if rescaling:
                parameters = network.preceded_by(parameters, rescaling.centre, rescaling.factor)
            history = {name: values[:epochs] for name, values in member.history.items()}
            return Member(parameters, history, member.epoch)

        def model() -> Model:
            each = list(map(finished, members, temperatures))
            return Model(Fitted(network, each, *settings, engine, precision), device)

        return model

    def source_for_model(self, *, held_out: bool) -> Source:
        """The training or validation rows, as the finished model takes them."""
        data = self.data
        if data.rescaling:
            examples = data.pair if held_out and data.pair else data.examples
            return Source(replace(examples, encoding=data.encoding), self.plan.device)
        return self.validation.source if held_out and self.validation else self.plan.source

    def kept(self, last_weights: Stacked | None = None) -> list[Member]:
        """The best on held-out rows; with none, the latest, unless it is spoiled or was left."""
        state = self.state
        if self.validation and state.epoch:
            return self._members(BEST, state.best_epoch)
        copy = self.plan.judged if state.epoch else ""
        latest = self._members(copy, state.epoch, None if copy else last_weights)
        is_current = self.is_going | (len(latest) == 1)
        is_sound = is_current & [all_finite(member.parameters.values()) for member in latest]
        best = latest if all(is_sound) else self._members(BEST, state.best_epoch)
        return [own if ok else other for own, other, ok in zip(latest, best, is_sound)]

    def _take_steps(self, most_epochs: int) -> None:
        state, steps = self.state, self.plan.batches.steps
        done = state.epoch * steps + state.position
        block, order = self._feed.take(self._span(done, most_epochs))
        numbers = np.arange(order.shape[1])
        keys = step_keys(self._seeds, (state.step + numbers).astype(np.uint32))
        starts = numbers[:: 1 if self.logs_each_step else steps]
        if not done:  # the first step's loss is that of the untrained network
            starts = np.union1d(starts, numbers[:2])
        totals = self.engine.run(
            block,
            order,
            self._factors(done + numbers),
            np.broadcast_to(keys, order.shape[:2]),
            starts,
            meanwhile=lambda: self._feed.prepare(self._span(done + len(numbers), most_epochs)),
        )
        self._watch.check_steps(totals, epochs=(done + starts) // steps + 1)
        state.step += len(numbers)
        state.position += len(numbers)
        state.totals = {
            name: np.concatenate([state.totals.get(name, log[:, :0]), log], axis=1)
            for name, log in totals.items()
        }

    def _span(self, done: int, most_epochs: int) -> Span:
        epoch, step = divmod(done, self.plan.batches.steps)
        # Calls start short, so that a run that blows up early still has a model to show.
        epochs = 1 if step else min(most_epochs, self._last_epoch - epoch, max(1, 15 * epoch))
        return Span(epoch, epochs, step)

    def _end_epochs(self) -> None:
        config, state, engine, steps = self.config, self.state, self.engine, self.plan.batches.steps
        shape = config.members, state.position // steps, -1
        totals = {name: log.reshape(shape) for name, log in state.totals.items()}
        sums = totals["loss"].sum(axis=2)
        means = sums / totals["weight"].sum(axis=2)
        self._watch.check_epochs(means)
        factors = self._factors((state.epoch + np.arange(means.shape[1])) * steps)
        rates = np.full(config.members, config.learning_rate)[:, None] * factors
        columns = {"loss": sums if config.sums_loss else means, "learning_rate": rates}
        if self.plan.judged:
            engine.update(
                "average", np.full(config.members, config.averaging if state.epoch else 1)
            )
        scores, temperature = means[:, -1], state.temperature
        if self.validation:
            figures, temperature = self.validation.scores()
            columns |= {name: values[:, None] for name, values in figures.items()}
            scores = figures.get("validation_metric", figures["validation_loss"])
        state.epoch += means.shape[1]
        self.last_totals, state.totals, state.position = totals, {}, 0
        is_best = state.record(columns, scores, self.is_going)
        state.temperature = np.where(is_best, temperature, state.temperature)
        if self.validation and isinstance(config.schedule, Cyclic) and not config.patience:
            state.has_stalled = has_stalled(
                state.history, config.schedule, config.epochs, config.least_epochs
            )
        if is_best.any():
            engine.update("keep_best", is_best)

    def _factors(self, steps: Host) -> Host:
        t = steps / (self.config.epochs * self.plan.batches.steps)
        return schedule_factors(self.config.schedule, t)

    def _members(
        self, copy: str, epochs: Host | int, variables: Stacked | None = None
    ) -> list[Member]:
        names = self.engine.job.parameters
        with self.plan.device.current():
            stacked = variables or self.engine.read(copy + name for name in names)
        return [
            Member(
                {name: stacked[copy + name][member] for name in names},
                history,
                int(np.broadcast_to(epochs, self.config.members)[member]),
            )
            for member, history in enumerate(self.state.history)
        ]

    def _model_after(self, error: BaseException) -> Model:
        return self.model(self._salvaged() if isinstance(error, DivergenceError) else None)

    def _salvaged(self) -> list[Member]:
        """The best members after divergence. An epoch's last steps may have spoiled its weights
        without spoiling its mean loss, so each candidate must still beat the start."""
        rows, state = self.data.training[0], self.state

        def loss(member: Member) -> float:
            with self.plan.device.current():
                return self._watch.mean_loss(
                    member.parameters, rows[:: len(rows) // _SALVAGE_ROWS + 1]
                )

        later = (
            self._members(BEST, state.best_epoch),
            self._members(FORMER_BEST, state.former_epoch),
        )
        return [
            next((member for member in others if loss(member) <= loss(start)), start)
            for start, *others in zip(self._members("", 0, self._start), *later)
        ]
