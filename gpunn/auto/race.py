"""Choosing a recipe. Each candidate gets a pilot: a short run, on a sample of the rows."""

from dataclasses import dataclass, replace

import numpy as np

from gpunn.auto.candidates import candidates
from gpunn.auto.judging import PilotSplit, pilot_splits, row_losses
from gpunn.auto.ranking import Score, is_clearly_higher, ranked, traits_of
from gpunn.errors import DivergenceError
from gpunn.model import Model
from gpunn.training.checkpoint import Checkpoint
from gpunn.training.config import Config
from gpunn.training.dataset import prepare
from gpunn.training.labelled import Labelled
from gpunn.training.signals import attaching_model
from gpunn.training.supervision import fit_supervised
from gpunn.training.trainer import Trainer
from gpunn.training.trends import with_idle_dates_held

_PILOT_ROWS, _PILOT_MEMBERS, _HELD_SHARE = 6000, 2, 0.2
_FEW_ROWS = 200  # up to so many, a pilot has enough members to hold every row out once


@dataclass(frozen=True)
class _Pilot:
    place: int  # among the candidates
    model: Model
    score: Score
    beats_a_constant: bool


def rank(given: Config, data: Labelled, checkpoint: Checkpoint | None) -> list[Config]:
    """The keywords with each candidate's recipe and loss filled in, the winner first."""
    entries = candidates(given, data)
    ranking = checkpoint.ranking if checkpoint else None
    if ranking is None:
        if checkpoint:
            checkpoint.write()  # so that a path that cannot be written costs no training
        ranking = _ranking(entries, data) if len(entries) > 1 else [0]
    if checkpoint:
        checkpoint.ranking = ranking
    return [entries[place] for place in ranking]


def _ranking(entries: list[Config], data: Labelled) -> list[int]:
    """More rows help a network more than a line, so a line must win again on larger samples."""
    rows, rivals = _PILOT_ROWS, dict(enumerate(entries))
    ranking = list(rivals)
    while pilots := _race(rivals, _sample(data, rows, entries[0].seed)):
        places = [pilot.place for pilot in pilots]
        ranking = places + [place for place in ranking if place not in places]
        winner = pilots[0]
        networks = [pilot for pilot in pilots if not pilot.score.is_a_line]
        has_seen_most_rows = 2 * rows >= data.count
        if not winner.score.is_a_line or not networks or has_seen_most_rows:
            break
        rivals = {pilot.place: entries[pilot.place] for pilot in (networks[0], winner)}
        rows *= 4
    return ranking


def _sample(data: Labelled, rows: int, seed: int) -> Labelled:
    """About so many rows, over all MPI ranks."""
    if rows >= data.count:
        return data
    rng, own_rows = np.random.default_rng([seed, data.ranks.rank]), len(data.kept)
    wanted = min(own_rows, max(2, round(rows / data.count * own_rows)))
    return data.take(np.sort(rng.choice(own_rows, wanted, replace=False)))


def _race(entries: dict[int, Config], sample: Labelled) -> list[_Pilot]:
    """A pilot of each entry, the winner first. Any that diverge or learn nothing are left out."""
    pilots: list[_Pilot] = []
    if not sample.can_hold_out:
        return pilots
    splits = pilot_splits(sample)
    in_units = len({entry.loss for entry in entries.values()}) > 1
    for place, entry in entries.items():
        try:
            with attaching_model(lambda _: _in_order(pilots)[0].model if pilots else None):
                tried = [_run(place, entry, split, in_units=in_units) for split in splits]
        except DivergenceError:
            continue
        runs = [run for run in tried if run]
        if any(run.beats_a_constant for run in runs):
            losses = np.concatenate([run.score.row_losses for run in runs])
            pilots.append(replace(runs[0], score=replace(runs[0].score, row_losses=losses)))
    return _in_order(pilots)


def _in_order(pilots: list[_Pilot]) -> list[_Pilot]:
    by_score = {pilot.score: pilot for pilot in pilots}
    return [by_score[score] for score in ranked(list(by_score))]


def _run(place: int, entry: Config, split: PilotSplit, *, in_units: bool) -> _Pilot | None:
    """None if there are too few rows to hold any out."""
    config = _shortened(entry, split.data)
    trainer = Trainer(config, prepare(split.data, config))
    if not trainer.validation:
        return None
    model = fit_supervised(trainer)
    fitted = with_idle_dates_held(model.fitted, trainer)
    losses, of_constant = row_losses(trainer, fitted, split.beyond, in_units=in_units)
    if not np.isfinite(losses).all():
        raise DivergenceError
    score = Score(
        config.recipe,
        losses,
        of_constant.mean(),
        # With the user's own epochs, no recipe has more of its run to come than another.
        second_half_ratio=1 if entry.epochs else _second_half_ratio(model),
        is_a_line=config.is_a_line,
        drops_columns=bool(config.muted),
    )
    return _Pilot(place, model, score, is_clearly_higher(of_constant, losses))


def _second_half_ratio(model: Model) -> float:
    best_so_far = np.minimum.accumulate(model.history["validation_loss"])
    at_halfway, at_end = best_so_far[(len(best_so_far) - 1) // 2], best_so_far[-1]
    return float(at_end / at_halfway) if at_end > 0 else 1


def _shortened(entry: Config, data: Labelled) -> Config:
    """The settings of this candidate's pilot."""
    usual = data.resolve(replace(entry, epochs=Config.epochs))
    epochs = max(2, round(usual.epochs * traits_of(usual.recipe).epoch_share))
    epochs = min(epochs, entry.epochs or epochs)
    pilot = replace(
        entry,
        members=_PILOT_MEMBERS if data.count > _FEW_ROWS else round(1 / _HELD_SHARE),
        validation=entry.validation if data.pair else _HELD_SHARE,
        metric="loss",
        callback=None,
        progress=False if entry.progress is False else None,
    )
    if not data.resolve(pilot).is_solved:
        patience = None if usual.stalls else max(10, epochs // 2)
        pilot = replace(pilot, epochs=epochs, patience=patience)
    return replace(data.resolve(pilot), is_pilot=True, title=f"Trying {usual.recipe}")
