"""Choosing a recipe: short pilot runs on the same held-out rows, judged row by row."""

from dataclasses import dataclass, replace

import numpy as np

from gpunn.backend.device import CPU, Host
from gpunn.errors import DivergenceError
from gpunn.model import Model
from gpunn.network.links import LINKS
from gpunn.network.losses import Tweedie
from gpunn.network.step import as_targets
from gpunn.training.checkpoint import Checkpoint
from gpunn.training.config import Config
from gpunn.training.dataset import prepare
from gpunn.training.labelled import Labelled
from gpunn.training.recipes import RACED
from gpunn.training.stages import finish
from gpunn.training.trainer import Trainer
from gpunn.training.validation import POOLED_ROWS

# Whoever sets one of these has a network in mind.
_SETTLING = (
    *("hidden", "activation", "optimizer", "learning_rate", "schedule", "weight_decay"),
    *("dropout", "input_penalty", "epochs", "batch_size", "members", "weights", "start"),
)
_PILOT_ROWS, _PILOT_MEMBERS, _HELD_SHARE = 6000, 2, 0.2
_STANDARD_ERRORS = 2.0  # by which a challenger must lead
_ROUT = 0.5  # of the holder's loss; a few rows with huge errors must not hide such a lead
_STILL_LEARNING = 0.87  # of its loss at halfway, by a pilot's end


@dataclass(frozen=True)
class _Pilot:
    place: int  # among the entries
    config: Config
    model: Model
    losses: Host  # of each held-out row, on every rank, times its weight

    def beats(self, holder: "_Pilot") -> bool:
        ours, theirs, gains = self.losses.mean(), holder.losses.mean(), holder.losses - self.losses
        curve = self.model.history["validation_loss"]
        progress = min(curve) / max(min(curve[: (len(curve) + 1) // 2]), 1e-30)
        if 0 < progress < _STILL_LEARNING and self.config.pilot_share < holder.config.pilot_share:
            return bool(ours * progress**2 < theirs)  # it has two more doublings still to come
        is_clear = gains.mean() > _STANDARD_ERRORS * gains.std() / np.sqrt(len(gains))
        is_usual = np.mean(gains > 0) > 0.5  # or else a few wild rows may be all of its lead
        share = self.config.race_margin if is_clear else _ROUT if is_usual else _ROUT**3
        return bool(theirs - ours > (1 - share) * abs(theirs))


def choose(given: Config, data: Labelled, checkpoint: Checkpoint | None) -> Config:
    """The keywords, with the winner's recipe and loss filled in."""
    entries = _entries(given, data)
    winner = checkpoint.winner if checkpoint else None
    if winner is None:
        winner = _winner(entries, data) if len(entries) > 1 else 0
    if checkpoint:
        checkpoint.winner = winner
    return entries[winner]


def _entries(given: Config, data: Labelled) -> list[Config]:
    """What to choose among. The first holds unless another clearly beats it."""
    if given.validation == 0 or any(getattr(given, name) is not None for name in _SETTLING):
        return [given]
    is_auto = given.recipe in (None, "auto")
    entries = []
    for recipe in RACED if is_auto else [given.recipe]:
        entry = replace(given, recipe=recipe)
        if _may_take_logs(given, data) and (is_auto or data.resolve(entry).hidden):
            entries.append(replace(entry, loss=Tweedie()))
        entries.append(entry)
    return entries


def _may_take_logs(given: Config, data: Labelled) -> bool:
    return len(data.targets.spans_decades) == data.targets.width and not given.loss


def _winner(entries: list[Config], data: Labelled) -> int:
    """More rows help a network more than a line, so a line must win again on larger samples."""
    rows, rivals = _PILOT_ROWS, dict(enumerate(entries))
    is_in_units = entries[0].loss != entries[-1].loss
    while leaders := _race(rivals, _sample(data, rows, entries[0].seed), is_in_units):
        networks = [leader for leader in leaders if leader.config.hidden]
        if leaders[-1].config.hidden or not networks or 2 * rows >= data.count:
            return leaders[-1].place
        rows, rivals = 4 * rows, {p.place: entries[p.place] for p in (networks[-1], leaders[-1])}
    return 0


def _sample(data: Labelled, rows: int, seed: int) -> Labelled:
    if (share := rows / data.count) >= 1:
        return data
    rng, own = np.random.default_rng([seed, data.ranks.rank]), len(data.kept)
    return data.take(np.sort(rng.choice(own, min(own, max(2, round(share * own))), replace=False)))


def _race(entries: dict[int, Config], data: Labelled, is_in_units: bool) -> list[_Pilot]:
    """Each pilot that took the lead, in turn."""
    leaders: list[_Pilot] = []
    for place, entry in entries.items():
        try:
            config = _shortened(entry, data)
            trainer = Trainer(config, prepare(data, config))
            if not trainer.validation:  # too few rows to hold any out
                return []
            model = finish(trainer)
            pilot = _Pilot(place, config, model, _row_losses(trainer, model, is_in_units))
        except DivergenceError:
            continue
        except BaseException as error:
            if leaders:
                error.model = leaders[-1].model  # type: ignore[attr-defined]
            raise
        if not leaders or pilot.beats(leaders[-1]):
            leaders.append(pilot)
    return leaders


def _shortened(entry: Config, data: Labelled) -> Config:
    usual = data.resolve(entry)
    epochs = max(2, round(usual.epochs * usual.pilot_share))
    pilot = replace(
        entry,
        epochs=epochs,
        patience=None if usual.stalls else max(10, epochs // 2),
        members=_PILOT_MEMBERS,
        validation=entry.validation if data.pair else _HELD_SHARE,
        metric="loss",
        callback=None,
        progress=False,
    )
    return data.resolve(pilot)


@np.errstate(all="ignore")
def _row_losses(trainer: Trainer, model: Model, is_in_units: bool) -> Host:
    assert trainer.validation
    data, loss, each = trainer.data, trainer.plan.step.loss, []
    for member, rows in zip(model.fitted.members, data.held):
        with trainer.plan.device.current():
            outputs = trainer.validation.outputs(member.parameters, rows)
        z, y, weight = (array.astype(np.float64) for array in outputs)
        if is_in_units:
            predicted, truth = map(data.targets.decode, (LINKS[loss.link](z, CPU.xp), y))
            errors = np.where(np.isnan(y), 0, (predicted - truth).reshape(y.shape))
            each.append(weight * (errors * errors).sum(axis=1, keepdims=True))
        else:
            each.append(weight * loss.value(z, as_targets(y, z, CPU.xp), CPU.xp))
    own = np.mean(each, axis=0) if data.pair else np.concatenate(each)
    return data.ranks.pooled(own.ravel(), most=POOLED_ROWS)[0]
