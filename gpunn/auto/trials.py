"""The settings that `tune` tries."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpunn.training.config import Config
from gpunn.training.state import PER_MEMBER

_WIDE_SHARE, _WIDER = 0.25, 2  # of the trials are this many times as wide


@dataclass(eq=False)
class Trial:
    settings: dict[str, Any]
    epochs: int = 0
    best_epoch: int = 0
    score: float = np.nan  # on the held-out rows; NaN once it has diverged
    members: int = 0  # of the final model

    @property
    def row(self) -> dict[str, Any]:
        return self.settings | {"epochs": self.epochs, "score": self.score, "members": self.members}


def ranked(trials: list[Trial]) -> list[Trial]:
    """Those that have not diverged, the best first."""
    return sorted((t for t in trials if np.isfinite(t.score)), key=lambda trial: trial.score)


def with_a_member_for_each(config: Config, trials: list[Trial]) -> Config:
    arrays: Any = {name: np.array([t.settings[name] for t in trials]) for name in PER_MEMBER}
    return replace(config, members=len(trials), hidden=trials[0].settings["hidden"], **arrays)


def draw_trials(count: int, given: Config, usual: Config) -> list[list[Trial]]:
    """For each shape, the recipe's own settings, and then others spread evenly around them."""
    rng, own = np.random.default_rng(given.seed), {n: getattr(usual, n) for n in PER_MEMBER}
    searched = [name for name in PER_MEMBER if getattr(given, name) is None]
    may_widen = usual.hidden and given.hidden is None and not given.origin
    wide, shapes = round(_WIDE_SHARE * count) if may_widen else 0, []
    never_penalised = 0.4 if usual.multiplies_inputs else 1
    for size, times in (count - wide, 1), (wide, _WIDER):
        size = size if searched else min(size, 1)
        rate, decay, dropout, penalty = ((rng.permutation(size) + 0.5) / size for _ in range(4))
        never_dropping = 0.2 if usual.dropout else 0.8 if usual.hidden else 1  # of the trials
        drawn = {
            "learning_rate": usual.learning_rate * 0.3 * 10**rate,
            "weight_decay": (usual.weight_decay or 0.005) * 0.1 * 100**decay,
            "dropout": np.maximum(0, dropout - never_dropping) / 2,
            "input_penalty": np.where(penalty > never_penalised, 0.05 * 400 ** (penalty - 1), 0),
        }
        first = {"hidden": tuple(times * width for width in usual.hidden), **own}
        changes = [{n: float(f"{drawn[n][i]:.2g}") for n in searched if i} for i in range(size)]
        shapes.append([Trial(first | change) for change in changes])
    return [trials for trials in shapes if trials]
