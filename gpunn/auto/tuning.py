"""A search for better settings, by successive halving.

Trials train together as the members of one run, and the worse half stops after each round. The
best settings are then trained afresh, as an ensemble.
"""

import math
import time
from dataclasses import replace

import numpy as np

from gpunn.auto.candidates import Candidate
from gpunn.auto.recipes import MOST_HELD_OUT_ROWS
from gpunn.auto.trials import Trial, draw_trials, ranked, with_a_member_for_each
from gpunn.errors import DivergenceError, InputError
from gpunn.model import Model
from gpunn.training import signals
from gpunn.training.checked_data import CheckedData
from gpunn.training.checkpoint import Checkpoint
from gpunn.training.config import Config
from gpunn.training.dataset import Dataset, prepare
from gpunn.training.stages import MAIN, Result, run_stages, saved_state
from gpunn.training.supervision import fit_supervised
from gpunn.training.trainer import Trainer

_ROUND_ENDS = 1 / 5, 7 / 15, 1  # as shares of the epochs; a cyclic schedule's rate is 0 there
_HELD_OUT_SHARE = 0.25
_DIVERGED = 10  # times the loss of an untrained network
_FINAL_COST = 5  # The final run takes at most so many times as long as an untuned one.
_UNTUNED = "untuned "  # It begins the names of an untuned run's stages, in a checkpoint.
_COMBINED = 4  # So many settings are kept, since the very best on a few rows is mostly luck.


class Search:
    def __init__(
        self, candidate: Candidate, data: CheckedData, checkpoint: Checkpoint | None
    ) -> None:
        if candidate.request.validation == 0:
            raise InputError("tune needs rows to judge by. Drop validation=0, or use train.")
        self._candidate = candidate
        self._request = candidate.request
        self._data = data
        self._checkpoint = checkpoint
        self._untuned = candidate.config_for(data)
        self._trials: list[Trial] = []
        self._best_score = math.inf
        self._best_model: Model | None = None

    def run(self, count: int, search_deadline: float = math.inf) -> Result:
        """Try `count` settings. At the deadline, the best so far go on to the final run."""
        if self._untuned.is_solved:  # Solving has already tried its penalties.
            count = 1
        by_width = draw_trials(count, self._request, self._untuned)
        self._trials = [trial for trials in by_width for trial in trials]
        with signals.attaching_model(lambda _: self._best_so_far()):
            try:
                with signals.deadline(search_deadline):
                    finalists = self._search(by_width)
            except signals.OutOfTime:
                finalists = ranked(self._trials) or self._trials
            config = self._final_config(finalists)
            result = run_stages(config, prepare(self._data, config), self._checkpoint)
        return replace(result, model=self._with_trials(result.model))

    def run_until(self, deadline: float, count: int) -> Result:
        """Train an untuned model first, so that a finished one is in hand when time runs out."""
        if self._has_begun_final_run and not saved_state(self._checkpoint, _UNTUNED + MAIN):
            return self.run(count)
        began = time.monotonic()
        dataset = prepare(self._data, self._untuned)
        untuned = run_stages(self._untuned, dataset, self._checkpoint, _UNTUNED)
        seconds = time.monotonic() - began
        search_deadline = deadline - _FINAL_COST * seconds
        has_no_time = self._data.pool.any(time.monotonic() + seconds > search_deadline)
        if has_no_time and not self._has_begun_final_run:
            return untuned
        try:
            return self.run(count, search_deadline)
        except signals.OutOfTime:
            return untuned

    @property
    def _has_begun_final_run(self) -> bool:
        """If so, a resumed search must end just where it did before, to pick the same settings."""
        return saved_state(self._checkpoint, MAIN) is not None

    def _search(self, by_width: list[list[Trial]]) -> list[Trial]:
        """The trials that reach the last round, the best first."""
        data = self._data
        share = min(_HELD_OUT_SHARE, MOST_HELD_OUT_ROWS / data.count)
        validation = self._request.validation or share
        config = self._candidate.config_for(data, validation=validation, callback=None)
        config = replace(config, members=1, compares_members=False)
        config = replace(config, stops_on_plateau=False, may_diverge=True)
        dataset = prepare(data, config)
        if not dataset.has_held_out_rows:
            raise InputError("X has too few rows to hold any out. Use train.")
        finalists = []
        for trials in by_width:
            finalists += self._run_rounds(trials, config, dataset)
        if not finalists:
            raise DivergenceError("Every trial diverged. Pass a lower learning_rate.")
        return ranked(finalists)

    def _run_rounds(self, trials: list[Trial], config: Config, dataset: Dataset) -> list[Trial]:
        state = None
        for number, end in enumerate(_ROUND_ENDS, 1):
            round_config = with_a_member_for_each(config, trials)
            title = f"Round {number}, width {max(round_config.hidden, default=0)}"
            last_epoch = max(1, round(end * config.epochs))
            round_config = replace(round_config, last_epoch=last_epoch, title=title)
            state = saved_state(self._checkpoint, title) or state
            trainer = Trainer(round_config, dataset.shared_by(len(trials)), state)
            try:
                if self._has_begun_final_run and trainer.epochs_left:
                    raise signals.OutOfTime
                fit_supervised(trainer, self._checkpoint, title, calibrates=False)
            finally:
                self._record(trials, trainer)
            best_first = ranked(trials)
            if end == 1 or not best_first or trainer.state.has_stalled:
                break
            survivors = best_first[: max(2, len(trials) // 2)]
            if self._trials[0] in best_first:  # The recipe's own settings are the mark to beat.
                survivors.append(self._trials[0])
            places = [place for place, trial in enumerate(trials) if trial in survivors]
            state = trainer.snapshot().of_members(np.array(places))
            trials = [trials[place] for place in places]
        return best_first

    def _record(self, trials: list[Trial], trainer: Trainer) -> None:
        """Note each trial's score, and keep a model of the best ones in case the search is cut."""
        state = trainer.state
        rows_in_loss = len(trainer.data.training_rows[0]) if trainer.config.sums_loss else 1
        for member, trial in enumerate(trials):
            losses = state.history[member]["loss"]
            is_sound = losses and losses[-1] / rows_in_loss <= _DIVERGED * state.untrained_loss
            trial.score = float(state.best_score[member]) if is_sound else np.nan
            trial.epochs = len(losses)
            trial.best_epoch = int(state.best_epoch[member])
        best = ranked(trials)[:_COMBINED]
        if best and best[0].score <= self._best_score:
            fitted = trainer.outcome.model().fitted
            members = [fitted.members[trials.index(trial)] for trial in best]
            self._best_score = best[0].score
            self._best_model = Model(replace(fitted, members=members), trainer.plan.device)

    def _final_config(self, finalists: list[Trial]) -> Config:
        """The best settings start afresh, so that each member can hold out different rows."""
        request, untuned = self._request, self._untuned
        hidden = finalists[0].settings["hidden"]
        best = [trial for trial in finalists if trial.settings["hidden"] == hidden][:_COMBINED]
        # The extra time goes to width, or else to more members.
        is_wide = hidden != untuned.hidden
        members = untuned.members if is_wide or request.start else 2 * untuned.members
        members = request.members or members
        # It also goes to more epochs, if the best trial was still improving in the last round.
        epochs = untuned.epochs
        if not request.epochs and best[0].best_epoch > _ROUND_ENDS[-2] * epochs:
            epochs = round(epochs * (1.5 if is_wide else 2))
        chosen = [best[member * len(best) // members] for member in range(members)]
        for trial in chosen:
            trial.members += 1
        validation = request.validation or untuned.held_out_share or _HELD_OUT_SHARE
        config = self._candidate.config_for(
            self._data, epochs=epochs, members=members, validation=validation
        )
        return with_a_member_for_each(config, chosen)

    def _best_so_far(self) -> Model | None:
        return self._with_trials(self._best_model) if self._best_model else None

    def _with_trials(self, model: Model) -> Model:
        best_first = ranked(self._trials)
        diverged = [trial for trial in self._trials if trial not in best_first]
        rows = [trial.row for trial in best_first + diverged]
        return Model(replace(model.fitted, trials=rows), model.device)
