"""Choosing a recipe. Each candidate gets a pilot: a short run, on a sample of the rows.

`candidates.py` lists who takes part, `pilot_losses.py` scores them, and `ranking.py` has the rule
that picks the winner.
"""

from dataclasses import dataclass, replace

import numpy as np

from gpunn.auto.candidates import Candidate, candidates
from gpunn.auto.pilot_losses import PilotSplit, pilot_splits, row_losses
from gpunn.auto.ranking import Score, is_clearly_higher, ranked, traits_of
from gpunn.auto.request import Request
from gpunn.errors import DivergenceError
from gpunn.model import Model
from gpunn.training.checked_data import CheckedData
from gpunn.training.checkpoint import Checkpoint
from gpunn.training.config import Config
from gpunn.training.dataset import prepare
from gpunn.training.signals import attaching_model
from gpunn.training.supervision import fit_supervised
from gpunn.training.trainer import Trainer
from gpunn.training.trends import with_trendless_dates_clipped

_PILOT_ROWS = 6000
_PILOT_MEMBERS = 2
_HELD_OUT_SHARE = 0.2
_FEW_ROWS = 200  # With so few, a pilot has enough members to hold every row out once.


@dataclass(frozen=True)
class _Pilot:
    place: int  # among the candidates
    model: Model
    score: Score
    beats_a_constant: bool


def rank(request: Request, data: CheckedData, checkpoint: Checkpoint | None) -> list[Candidate]:
    """The candidates, with the winner first."""
    entries = candidates(request, data)
    ranking = checkpoint.ranking if checkpoint else None
    if ranking is None:
        if checkpoint:
            checkpoint.write()  # A path that cannot be written then fails before any training.
        ranking = _ranking(entries, data, request.seed) if len(entries) > 1 else [0]
    if checkpoint:
        checkpoint.ranking = ranking
    return [entries[place] for place in ranking]


def _ranking(entries: list[Candidate], data: CheckedData, seed: int) -> list[int]:
    """More rows favour a network, so a linear model must win again on larger samples."""
    rows = _PILOT_ROWS
    rivals = dict(enumerate(entries))
    ranking = list(rivals)
    while pilots := _race(rivals, _sample(data, rows, seed)):
        places = [pilot.place for pilot in pilots]
        ranking = places + [place for place in ranking if place not in places]
        winner = pilots[0]
        networks = [pilot for pilot in pilots if not pilot.score.is_linear]
        has_seen_most_rows = 2 * rows >= data.count
        if not winner.score.is_linear or not networks or has_seen_most_rows:
            break
        rivals = {pilot.place: entries[pilot.place] for pilot in (networks[0], winner)}
        rows *= 4
    return ranking


def _sample(data: CheckedData, rows: int, seed: int) -> CheckedData:
    """About so many rows, over all processes."""
    if rows >= data.count:
        return data
    our_rows = len(data.rows)
    wanted = min(our_rows, max(2, round(rows / data.count * our_rows)))
    return data.take(np.sort(data.pool.generator(seed).choice(our_rows, wanted, replace=False)))


def _race(entries: dict[int, Candidate], sample: CheckedData) -> list[_Pilot]:
    """A pilot of each entry, the winner first. Any that diverge or learn nothing are left out."""
    pilots: list[_Pilot] = []
    if not sample.can_hold_out:
        return pilots
    splits = pilot_splits(sample)
    losses_differ = len({entry.request.loss for entry in entries.values()}) > 1
    for place, entry in entries.items():
        try:
            with attaching_model(lambda _: _in_order(pilots)[0].model if pilots else None):
                tried = [_run(place, entry, split, in_units=losses_differ) for split in splits]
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


def _run(place: int, entry: Candidate, split: PilotSplit, *, in_units: bool) -> _Pilot | None:
    """None if there are too few rows to hold any out."""
    config = _pilot_config(entry, split.data)
    trainer = Trainer(config, prepare(split.data, config))
    if not trainer.validation:
        return None
    model = fit_supervised(trainer)
    fitted = with_trendless_dates_clipped(model.fitted, trainer.plan)
    losses, of_constant = row_losses(trainer, fitted, split.beyond, in_units=in_units)
    if not np.isfinite(losses).all():
        raise DivergenceError
    score = Score(
        config.recipe,
        losses,
        of_constant.mean(),
        # With the user's own epochs, no recipe has more of its run to come than another.
        second_half_ratio=1 if entry.request.epochs else _second_half_ratio(model),
        is_linear=config.is_linear,
        drops_columns=bool(entry.dropped_numbers),
    )
    return _Pilot(place, model, score, is_clearly_higher(of_constant, losses))


def _second_half_ratio(model: Model) -> float:
    best_so_far = np.minimum.accumulate(model.history["validation_loss"])
    at_halfway = best_so_far[(len(best_so_far) - 1) // 2]
    at_end = best_so_far[-1]
    return float(at_end / at_halfway) if at_end > 0 else 1


def _pilot_config(entry: Candidate, data: CheckedData) -> Config:
    request = entry.request
    config = entry.config_for(
        data,
        traits_of(request.recipe or "").epoch_share,
        members=_PILOT_MEMBERS if data.count > _FEW_ROWS else round(1 / _HELD_OUT_SHARE),
        validation=request.validation if data.validation_set else _HELD_OUT_SHARE,
        metric="loss",
    )
    return replace(
        config,
        patience=None if config.stops_on_plateau else max(10, config.epochs // 2),
        callback=None,
        progress=False if request.progress is False else None,
        prefers_cpu=True,
        title=f"Trying {config.recipe}",
    )
