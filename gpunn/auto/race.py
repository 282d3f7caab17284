"""Choosing a recipe: a short pilot run of each candidate, judged on the same held-out rows."""

from dataclasses import dataclass, replace

import numpy as np

from gpunn.auto.candidates import candidates
from gpunn.auto.judging import Heat, heats_of, row_losses
from gpunn.backend.device import Host
from gpunn.errors import DivergenceError
from gpunn.model import Model
from gpunn.training.checkpoint import Checkpoint
from gpunn.training.config import Config
from gpunn.training.dataset import prepare
from gpunn.training.labelled import Labelled
from gpunn.training.signals import attaching_model
from gpunn.training.stages import finish
from gpunn.training.trainer import Trainer
from gpunn.training.trends import with_idle_dates_held

_PILOT_ROWS, _PILOT_MEMBERS, _HELD_SHARE = 6000, 2, 0.2
_FEW_ROWS = 200  # up to so many, a pilot has enough members to hold every row out once
_LITTLE_NOISE = 0.05  # of a constant's loss


@dataclass(frozen=True)
class _Pilot:
    place: int  # among the candidates
    config: Config
    model: Model
    losses: Host  # of the rows that it is judged on, with its recipe's handicap
    constant_loss: float
    has_learned: bool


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
    ranking: list[int] = []
    while pilots := _race(rivals, _sample(data, rows, entries[0].seed)):
        ranking = list(dict.fromkeys([pilot.place for pilot in pilots] + ranking))
        networks = [pilot for pilot in pilots if not pilot.config.is_a_line]
        if not pilots[0].config.is_a_line or not networks or 2 * rows >= data.count:
            break
        rows, rivals = 4 * rows, {p.place: entries[p.place] for p in (networks[0], pilots[0])}
    return list(dict.fromkeys([*ranking, *range(len(entries))]))


def _sample(data: Labelled, rows: int, seed: int) -> Labelled:
    if (share := rows / data.count) >= 1:
        return data
    rng, own = np.random.default_rng([seed, data.ranks.rank]), len(data.kept)
    return data.take(np.sort(rng.choice(own, min(own, max(2, round(share * own))), replace=False)))


def _race(entries: dict[int, Config], sample: Labelled) -> list[_Pilot]:
    """A pilot of each entry, but for those that diverge or learn nothing; the winner first."""
    pilots: list[_Pilot] = []
    if not sample.can_hold_out:
        return pilots
    heats, in_units = heats_of(sample), len({entry.loss for entry in entries.values()}) > 1
    for place, entry in entries.items():
        try:
            with attaching_model(lambda _: _in_order(pilots)[0].model if pilots else None):
                tried = [_run(place, entry, heat, in_units=in_units) for heat in heats]
        except DivergenceError:
            continue
        runs = [run for run in tried if run]
        if any(run.has_learned for run in runs):
            pilots.append(replace(runs[0], losses=np.concatenate([run.losses for run in runs])))
    return _in_order(pilots)


def _run(place: int, entry: Config, heat: Heat, *, in_units: bool) -> _Pilot | None:
    config = _shortened(entry, heat.data)
    trainer = Trainer(config, prepare(heat.data, config))
    if not trainer.validation:  # too few rows to hold any out
        return None
    model = finish(trainer)
    fitted = with_idle_dates_held(model.fitted, trainer)
    losses, of_constant = row_losses(trainer, fitted, heat.edge, in_units=in_units)
    if not np.isfinite(losses).all():
        raise DivergenceError
    has_learned = _is_clearly_higher(of_constant, losses)
    losses = losses + config.handicap * abs(losses)
    return _Pilot(place, config, model, losses, of_constant.mean(), has_learned)


def _is_clearly_higher(losses: Host, others: Host) -> bool:
    """By more than a standard error, on the same rows."""
    excess = losses - others
    return bool(excess.mean() > excess.std() / np.sqrt(len(excess)))


def _in_order(pilots: list[_Pilot]) -> list[_Pilot]:
    """The simplest that is not clearly worse than the best, and then the others by their loss."""
    if not pilots:
        return []
    # A longer run cannot learn noise, and noise is what a line leaves if it leads.
    leader = min(pilots, key=_mean_loss)
    if _mean_loss(leader) < _LITTLE_NOISE * leader.constant_loss and not leader.config.is_a_line:
        best_of_each = {p.config.recipe: p for p in sorted(pilots, key=_mean_loss, reverse=True)}
        pilots = [_projected(p) if p is best_of_each[p.config.recipe] else p for p in pilots]
    by_loss = sorted(pilots, key=_mean_loss)
    close = [p for p in by_loss if not _is_clearly_higher(p.losses, by_loss[0].losses)]
    winner = min(close, key=lambda pilot: (pilot.config.preference, bool(pilot.config.muted)))
    return sorted(by_loss, key=lambda pilot: pilot is not winner)


def _mean_loss(pilot: _Pilot) -> float:
    return float(pilot.losses.mean())


def _projected(pilot: _Pilot) -> _Pilot:
    """With the losses that its full run should reach."""
    curve = np.minimum.accumulate(pilot.model.history["validation_loss"])
    second_half = curve[-1] / curve[(len(curve) - 1) // 2] if curve[-1] > 0 else 1
    return replace(pilot, losses=pilot.losses * second_half**pilot.config.halves_to_come)


def _shortened(entry: Config, data: Labelled) -> Config:
    held = entry.validation if data.pair else _HELD_SHARE
    usual = data.resolve(replace(entry, epochs=Config.epochs))
    epochs = max(2, round(usual.epochs * usual.pilot_share))
    epochs = min(epochs, entry.epochs or epochs)
    pilot = replace(
        entry,
        members=_PILOT_MEMBERS if data.count > _FEW_ROWS else round(1 / _HELD_SHARE),
        validation=held,
        metric="loss",
        callback=None,
        progress=False if entry.progress is False else None,
    )
    if not data.resolve(pilot).is_solved:
        pilot = replace(
            pilot, epochs=epochs, patience=None if usual.stalls else max(10, epochs // 2)
        )
    config = replace(data.resolve(pilot), is_pilot=True, title=f"Trying {usual.recipe}")
    # With the user's own epochs, no recipe has more of its run to come than another.
    return replace(config, halves_to_come=0) if entry.epochs else config
