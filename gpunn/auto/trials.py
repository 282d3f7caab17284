"""The settings that `tune` tries."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpunn.auto.request import Request
from gpunn.backend.device import Host
from gpunn.training.config import Config

_SEARCHED = "learning_rate", "weight_decay", "dropout", "input_penalty"
_WIDE_SHARE = 0.25  # of the trials
_WIDENING = 2


@dataclass(eq=False)
class Trial:
    settings: dict[str, Any]
    epochs: int = 0
    best_epoch: int = 0
    score: float = np.nan  # on the held-out rows; NaN once it has diverged
    members: int = 0  # how many of the final model's have these settings

    @property
    def row(self) -> dict[str, Any]:
        return self.settings | {"epochs": self.epochs, "score": self.score, "members": self.members}


def ranked(trials: list[Trial]) -> list[Trial]:
    """The trials that have not diverged, the best first."""
    return sorted((t for t in trials if np.isfinite(t.score)), key=lambda trial: trial.score)


def with_a_member_for_each(config: Config, trials: list[Trial]) -> Config:
    """The trials must all have the same widths."""
    arrays: Any = {name: np.array([t.settings[name] for t in trials]) for name in _SEARCHED}
    return replace(config, members=len(trials), hidden=trials[0].settings["hidden"], **arrays)


def draw_trials(count: int, request: Request, usual: Config) -> list[list[Trial]]:
    """A list for each width. Its first trial has the recipe's settings, and the rest vary them."""
    rng = np.random.default_rng(request.seed)
    # If the recipe's members differ in a setting, the first member's stands for them.
    centre = {name: float(np.ravel(getattr(usual, name))[0]) for name in _SEARCHED}
    searched = [name for name in _SEARCHED if not request.gives(name)]
    may_widen = usual.hidden and not request.gives("hidden") and not request.pretrained
    wide_count = round(_WIDE_SHARE * count) if may_widen else 0
    by_width = []
    for size, widening in (count - wide_count, 1), (wide_count, _WIDENING):
        if not searched:
            size = min(size, 1)
        if not size:
            continue
        drawn = _draw_settings(size, centre, usual, rng)
        first = {"hidden": tuple(widening * width for width in usual.hidden), **centre}
        trials = [Trial(first)]
        for index in range(1, size):
            rounded = {name: float(f"{drawn[name][index]:.2g}") for name in searched}
            trials.append(Trial(first | rounded))
        by_width.append(trials)
    return by_width


def _draw_settings(
    size: int, centre: dict[str, float], usual: Config, rng: np.random.Generator
) -> dict[str, Host]:
    """A Latin hypercube: each setting covers its range evenly, in an order of its own."""
    rate, decay, dropout, penalty = ((rng.permutation(size) + 0.5) / size for _ in range(4))
    share_without_dropout = 0.2 if centre["dropout"] else 0.8 if usual.hidden else 1
    share_without_penalty = 0.4 if usual.multiplies_inputs else 1
    return {
        "learning_rate": centre["learning_rate"] * 0.3 * 10**rate,  # 0.3 to 3 times
        "weight_decay": (centre["weight_decay"] or 0.005) * 0.1 * 100**decay,  # 0.1 to 10 times
        "dropout": np.maximum(0, dropout - share_without_dropout) / 2,
        "input_penalty": np.where(penalty > share_without_penalty, 0.05 * 400 ** (penalty - 1), 0),
    }
