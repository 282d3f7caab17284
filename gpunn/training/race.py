"""Choosing a recipe: short pilot runs on the same held-out rows, judged row by row."""

import math
from dataclasses import dataclass, replace

import numpy as np

from gpunn.backend.device import CPU, Host
from gpunn.errors import DivergenceError
from gpunn.model import Model
from gpunn.network.containers import Sequential
from gpunn.network.layers import Fourier
from gpunn.network.links import LINKS
from gpunn.network.losses import Tweedie
from gpunn.network.network import first_product
from gpunn.network.step import as_targets
from gpunn.training.checkpoint import Checkpoint
from gpunn.training.config import Config
from gpunn.training.dataset import prepare
from gpunn.training.labelled import Labelled
from gpunn.training.recipes import RACED
from gpunn.training.stages import finish
from gpunn.training.trainer import Trainer
from gpunn.training.validation import POOLED_ROWS

# In 0.2.0, each of these called the race off.
_SETTLING_IN_FORMAT_2 = (
    *("hidden", "activation", "optimizer", "learning_rate", "schedule", "weight_decay"),
    *("dropout", "input_penalty", "epochs", "batch_size", "members"),
)
_PILOT_ROWS, _PILOT_MEMBERS, _HELD_SHARE = 6000, 2, 0.2
_STANDARD_ERRORS = 2.0  # by which a challenger must lead
_CHUNK_CELLS = 2**20  # of outputs
_ROUT = 0.5  # of the holder's loss; a few rows with huge errors must not hide such a lead
_STILL_LEARNING = 0.87  # of its loss at halfway, by a pilot's end


@dataclass(frozen=True)
class _Pilot:
    place: int  # among the entries
    config: Config
    model: Model
    losses: Host  # of each held-out row, on every rank, times its weight
    squared_errors: Host  # likewise, in the user's units, where pilots' losses differ
    has_learned: bool  # or else its lead over another says nothing of its recipe

    def beats(self, holder: "_Pilot") -> bool:
        is_alike = self.config.loss == holder.config.loss
        own, other = (p.losses if is_alike else p.squared_errors for p in (self, holder))
        ours, theirs, gains = own.mean(), other.mean(), other - own
        has_more_to_come = 2 * self.config.pilot_share < holder.config.pilot_share
        if has_more_to_come and 0 < self._progress_since(1 / 2) < _STILL_LEARNING:
            # Its run will be about four times as long again, and should gain as much again.
            return bool(ours * self._progress_since(1 / 4) < theirs)
        is_clear = gains.mean() > _STANDARD_ERRORS * gains.std() / np.sqrt(len(gains))
        is_usual = np.mean(gains > 0) > 0.5  # or else a few wild rows may be all of its lead
        share = self.config.race_margin if is_clear else _ROUT if is_usual else _ROUT**3
        return bool(theirs - ours > (1 - share) * abs(theirs))

    def _progress_since(self, share: float) -> float:
        """Its best held-out loss, over the best in this first share of its epochs."""
        curve = self.model.history["validation_loss"]
        return min(curve) / max(min(curve[: math.ceil(share * len(curve))]), 1e-30)


def rank(given: Config, data: Labelled, checkpoint: Checkpoint | None) -> list[Config]:
    """The keywords with each candidate's recipe and loss filled in, the winner first."""
    entries = _entries(given, data)
    ranking = checkpoint.ranking if checkpoint else None
    if ranking is None:
        if checkpoint:
            checkpoint.write()  # so that a path that cannot be written costs no training
        ranking = _ranking(entries, data) if len(entries) > 1 else [0]
    if checkpoint:
        checkpoint.ranking = ranking
    return [entries[place] for place in ranking]


def _entries(given: Config, data: Labelled) -> list[Config]:
    """What to choose among. The first holds unless another clearly beats it."""
    if given.start or given.weights or (given.resumes_format_2 and _had_no_race(given)):
        return [given]
    is_auto = given.recipe in (None, "auto")
    entries = []
    for recipe in _recipes_for(given) if is_auto else [given.recipe]:
        entry = replace(given, recipe=recipe)
        if _may_take_logs(given, data) and (is_auto or not data.resolve(entry).is_a_line):
            entries.append(replace(entry, loss=Tweedie()))
        entries.append(entry)
    return entries


def _recipes_for(given: Config) -> list[str]:
    """Those that have a use for every keyword."""
    if given.input_penalty:
        return ["tabular"]
    if given.layers and not _takes_ramps(given.layers):
        return ["smooth"]
    needs_hidden_layers = not given.is_a_line or given.activation
    return [recipe for recipe in RACED if not (needs_hidden_layers and recipe == "linear")]


def _takes_ramps(layers: Sequential) -> bool:
    """Whether the first layer is content with the many inputs that `tabular` makes of a column."""
    product = first_product(layers)
    return product is not None and not isinstance(product[1], Fourier)


def _had_no_race(given: Config) -> bool:
    is_settled = any(getattr(given, name) is not None for name in _SETTLING_IN_FORMAT_2)
    return is_settled or given.validation == 0


def _may_take_logs(given: Config, data: Labelled) -> bool:
    return len(data.targets.spans_decades) == data.targets.width and not given.loss


def _ranking(entries: list[Config], data: Labelled) -> list[int]:
    """More rows help a network more than a line, so a line must win again on larger samples."""
    rows, rivals = _PILOT_ROWS, dict(enumerate(entries))
    ranking: list[int] = []
    while pilots := _race(rivals, _sample(data, rows, entries[0].seed)):
        leaders = _leaders(pilots)
        by_loss = sorted(
            pilots, key=lambda pilot: (pilot.squared_errors.mean(), pilot.losses.mean())
        )
        places = [pilot.place for pilot in (leaders[-1], *by_loss)]
        ranking = list(dict.fromkeys(places + ranking))
        networks = [leader for leader in leaders if not leader.config.is_a_line]
        if not leaders[-1].config.is_a_line or not networks or 2 * rows >= data.count:
            break
        rows, rivals = 4 * rows, {p.place: entries[p.place] for p in (networks[-1], leaders[-1])}
    return ranking or list(range(len(entries)))


def _leaders(pilots: list[_Pilot]) -> list[_Pilot]:
    """Each pilot that took the lead, in turn."""
    leaders = pilots[:1]
    for pilot in pilots[1:]:
        if pilot.has_learned and pilot.beats(leaders[-1]):
            leaders.append(pilot)
    return leaders


def _sample(data: Labelled, rows: int, seed: int) -> Labelled:
    if (share := rows / data.count) >= 1:
        return data
    rng, own = np.random.default_rng([seed, data.ranks.rank]), len(data.kept)
    return data.take(np.sort(rng.choice(own, min(own, max(2, round(share * own))), replace=False)))


def _race(entries: dict[int, Config], data: Labelled) -> list[_Pilot]:
    """A pilot of each entry, but for those that diverge."""
    pilots: list[_Pilot] = []
    if not data.can_hold_out:
        return pilots
    for place, entry in entries.items():
        try:
            config = _shortened(entry, data)
            trainer = Trainer(config, prepare(data, config))
            if not trainer.validation:  # too few rows to hold any out
                return []
            pilot = _pilot(place, trainer, finish(trainer))
        except DivergenceError:
            continue
        except BaseException as error:
            if pilots:
                error.model = _leaders(pilots)[-1].model  # type: ignore[attr-defined]
            raise
        if np.isfinite(pilot.losses).all():
            pilots.append(pilot)
    return pilots


def _shortened(entry: Config, data: Labelled) -> Config:
    usual = data.resolve(replace(entry, epochs=Config.epochs))
    epochs = max(2, round(usual.epochs * usual.pilot_share))
    epochs = min(epochs, entry.epochs or epochs)
    pilot = replace(
        entry,
        epochs=epochs,
        patience=None if usual.stalls else max(10, epochs // 2),
        members=_PILOT_MEMBERS,
        validation=entry.validation if data.pair else _HELD_SHARE,
        is_pilot=True,
        metric="loss",
        callback=None,
        progress=False if entry.progress is False else None,
    )
    # With the user's own epochs, no recipe has more of its run to come than another.
    share = 1 if entry.epochs else usual.pilot_share
    return replace(data.resolve(pilot), pilot_share=share, title=f"Trying {usual.recipe}")


@np.errstate(all="ignore")
def _pilot(place: int, trainer: Trainer, model: Model) -> _Pilot:
    data, validation, loss, each = trainer.data, trainer.validation, trainer.plan.step.loss, []
    assert validation

    def losses(z: Host, y: Host) -> Host:
        return np.asarray(loss.value(z, as_targets(y, z, CPU.xp), CPU.xp))

    def squared_errors(z: Host, y: Host) -> Host:
        if not data.targets.spans_decades:  # then all entries have the same loss
            return np.zeros((len(z), 1))
        predicted, truth = map(data.targets.decode, (LINKS[loss.link](z, CPU.xp), y))
        errors = np.where(np.isnan(y), 0, (predicted - truth).reshape(y.shape))
        return np.asarray((errors * errors).sum(axis=1, keepdims=True))

    def by_row(parameters: dict[str, Host], rows: Host) -> Host:
        with trainer.plan.device.current():
            outputs = validation.outputs(parameters, rows)
        z, y, weight = (array.astype(np.float64) for array in outputs)
        columns = losses(z, y), squared_errors(z, y), losses(np.zeros_like(z), y)
        return np.asarray(weight * np.hstack(columns))

    for parameters, rows in zip(model.fitted.parameters, data.held):
        chunks = np.array_split(rows, 1 + len(rows) * trainer.config.outputs // _CHUNK_CELLS)
        each.append(np.concatenate([by_row(parameters, chunk) for chunk in chunks]))
    own = np.mean(each, axis=0) if data.pair else np.concatenate(each)
    trained, in_units, untrained = data.ranks.pooled(*own.T, most=POOLED_ROWS)
    return _Pilot(
        place, trainer.config, model, trained, in_units, trained.mean() < untrained.mean()
    )
