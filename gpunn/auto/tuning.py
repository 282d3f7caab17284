"""A search for better settings: trials train together as members, and the weak drop out."""

import math
import time
from dataclasses import replace

import numpy as np

from gpunn.auto.trials import Trial, draw_trials, ranked, with_a_member_for_each
from gpunn.errors import DivergenceError, InputError
from gpunn.model import Model
from gpunn.training import signals
from gpunn.training.checkpoint import Checkpoint
from gpunn.training.config import Config
from gpunn.training.dataset import Dataset, prepare
from gpunn.training.labelled import Labelled
from gpunn.training.stages import MAIN, Result, run_stages, saved_state
from gpunn.training.supervision import fit_supervised
from gpunn.training.trainer import Trainer

_ROUND_ENDS = 1 / 5, 7 / 15, 1  # of the epochs: where a cyclic schedule rests
_HELD_SHARE, _MOST_HELD = 0.25, 50_000
_DIVERGED = 10  # times the loss of an untrained network
_FINAL_COST = 5  # at most, in runs of the recipe's own settings
_USUAL = "untuned "  # begins the names of the stages of the recipe's own run
_COMBINED = 4  # settings; the single best on a few rows is mostly the luckiest


class Search:
    def __init__(self, given: Config, data: Labelled, checkpoint: Checkpoint | None) -> None:
        if given.validation == 0:
            raise InputError("tune needs rows to judge by. Drop validation=0, or use train.")
        self._given, self._data, self._checkpoint = given, data, checkpoint
        self._usual = data.resolve(given)
        self._trials: list[Trial] = []
        self._best_so_far: tuple[float, Model] | None = None

    def run(self, count: int, search_end: float = math.inf) -> Result:
        count = 1 if self._usual.is_solved else count  # solving has already tried its penalties
        shapes = draw_trials(count, self._given, self._usual)
        self._trials = [trial for trials in shapes for trial in trials]
        with signals.attaching_model(lambda _: self._best_model()):
            try:
                with signals.deadline(search_end):
                    finalists = self._finalists(shapes)
            except signals.OutOfTime:
                finalists = ranked(self._trials) or self._trials
            final = self._final(finalists)
            result = run_stages(final, prepare(self._data, final), self._checkpoint)
        return replace(result, model=self._with_trials(result.model))

    def run_until(self, end: float, count: int) -> Result:
        """`train`'s own model comes first, so that a whole one is in hand when time runs out."""
        has_usual = saved_state(self._checkpoint, _USUAL + MAIN)
        if self._is_settled and not has_usual:
            return self.run(count)
        began, config = time.monotonic(), self._usual
        usual = run_stages(config, prepare(self._data, config), self._checkpoint, _USUAL)
        seconds = time.monotonic() - began
        search_end = end - _FINAL_COST * seconds
        has_no_time = any(self._data.ranks.gather(time.monotonic() + seconds > search_end))
        if has_no_time and not self._is_settled:
            return usual
        try:
            return self.run(count, search_end)
        except signals.OutOfTime:
            return usual

    @property
    def _is_settled(self) -> bool:
        """Whether the final run has begun. The search must then end just where it did before."""
        return saved_state(self._checkpoint, MAIN) is not None

    def _finalists(self, shapes: list[list[Trial]]) -> list[Trial]:
        given, data = self._given, self._data
        held = given.validation or min(_HELD_SHARE, _MOST_HELD / data.count)
        config = data.resolve(replace(given, validation=held, callback=None))
        config = replace(config, members=1, rival_decay=0, stalls=False, may_diverge=True)
        rows = prepare(data, config)
        if not any(data.ranks.gather(len(rows.held[0]))):
            raise InputError("X has too few rows to hold any out. Use train.")
        finalists = [trial for trials in shapes for trial in self._rounds(trials, config, rows)]
        if not finalists:
            raise DivergenceError("Every trial diverged. Pass a lower learning_rate.")
        return ranked(finalists)

    def _rounds(self, trials: list[Trial], config: Config, rows: Dataset) -> list[Trial]:
        state = None
        for number, end in enumerate(_ROUND_ENDS, 1):
            own = with_a_member_for_each(config, trials)
            title = f"Round {number}, width {max(own.hidden, default=0)}"
            own = replace(own, last_epoch=max(1, round(end * config.epochs)), title=title)
            state = saved_state(self._checkpoint, title) or state
            trainer = Trainer(own, rows.shared_by(len(trials)), state)
            try:
                if self._is_settled and trainer.epochs_left:
                    raise signals.OutOfTime
                fit_supervised(trainer, self._checkpoint, title, calibrates=False)
            finally:
                self._record(trials, trainer)
            sound = ranked(trials)
            if end == 1 or not sound or trainer.state.has_stalled:
                break
            # The recipe's own settings always see the end, as the mark to beat.
            going = sound[: max(2, len(trials) // 2)] + [t for t in sound if t is self._trials[0]]
            places = [place for place, trial in enumerate(trials) if trial in going]
            state = trainer.snapshot().of_members(np.array(places))
            trials = [trials[place] for place in places]
        return sound

    def _record(self, trials: list[Trial], trainer: Trainer) -> None:
        state = trainer.state
        for member, trial in enumerate(trials):
            losses = state.history[member]["loss"]
            rows = len(trainer.data.training[0]) if trainer.config.sums_loss else 1
            is_sound = bool(losses) and losses[-1] / rows <= _DIVERGED * state.untrained_loss
            trial.score = float(state.best_score[member]) if is_sound else np.nan
            trial.epochs, trial.best_epoch = len(losses), int(state.best_epoch[member])
        best = ranked(trials)[:_COMBINED]
        if best and (self._best_so_far is None or best[0].score <= self._best_so_far[0]):
            fitted = trainer.model().fitted
            fitted = replace(fitted, members=[fitted.members[trials.index(t)] for t in best])
            self._best_so_far = best[0].score, Model(fitted, trainer.plan.device)

    def _final(self, finalists: list[Trial]) -> Config:
        """The best settings, afresh, so that each member can hold out other rows."""
        given, usual, hidden = self._given, self._usual, finalists[0].settings["hidden"]
        best = [trial for trial in finalists if trial.settings["hidden"] == hidden][:_COMBINED]
        # The time goes to width, or else to members; and to epochs, if they were all of use.
        is_wide = hidden != usual.hidden
        count = given.members or usual.members * (1 if is_wide or given.start else 2)
        stretch = 1.5 if is_wide else 2
        is_short = best[0].best_epoch > _ROUND_ENDS[1] * usual.epochs
        epochs = given.epochs or round(usual.epochs * (stretch if is_short else 1))
        chosen = [best[member * len(best) // count] for member in range(count)]
        for trial in chosen:
            trial.members += 1
        held = given.validation or usual.validation or _HELD_SHARE
        config = self._data.resolve(replace(given, epochs=epochs, members=count, validation=held))
        return with_a_member_for_each(config, chosen)

    def _best_model(self) -> Model | None:
        return self._with_trials(self._best_so_far[1]) if self._best_so_far else None

    def _with_trials(self, model: Model) -> Model:
        sound = ranked(self._trials)
        trials = sound + [trial for trial in self._trials if trial not in sound]
        return Model(replace(model.fitted, trials=[trial.row for trial in trials]), model.device)
