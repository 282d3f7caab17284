"""Putting pilots in order, from their losses on the same held-out rows.

The winner is the simplest pilot whose loss is within one standard error of the lowest.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpunn.backend.device import Host

# Below this share of a constant's loss, a table has so little noise that longer runs keep gaining.
_LITTLE_NOISE = 0.05


class Traits(NamedTuple):
    """How a recipe's pilot is run, and how it differs from the recipe's full run."""

    epoch_share: float = 0.3  # of the full run's epochs
    complexity: int = 1  # of pilots that do about as well, the one with the lowest wins
    # The share that is added to its loss. A full run of tabular has more members than its pilot,
    # and gains from that. The other recipes gain less.
    handicap: float = 0.0
    # With little noise, a longer run keeps improving. The full run's loss is then estimated as
    # the pilot's loss * second_half_ratio ** gain_exponent. smooth's exponent is about the median
    # of those measured, over smooth functions and networks of several sizes.
    gain_exponent: int = 0


_TRAITS = {
    "linear": Traits(epoch_share=0.25, complexity=0, handicap=0.03),
    "smooth": Traits(epoch_share=0.1, complexity=2, handicap=0.1, gain_exponent=5),
}


def traits_of(recipe: str) -> Traits:
    return _TRAITS.get(recipe, Traits())


@dataclass(frozen=True, eq=False)
class Score:
    """How one pilot did."""

    recipe: str
    row_losses: Host
    constant_loss: float  # the mean loss of predicting the same for every row
    # Its best validation loss at the end, over that at halfway. It is 1 if no longer run follows.
    second_half_ratio: float = 1.0
    is_linear: bool = False
    drops_columns: bool = False


def is_clearly_higher(losses: Host, others: Host) -> bool:
    """By more than one standard error of their differences, row by row."""
    differences = losses - others
    standard_error = differences.std() / np.sqrt(len(differences))
    return bool(differences.mean() > standard_error)


def ranked(scores: Sequence[Score]) -> list[Score]:
    """The winner, and then the others by their loss."""
    if not scores:
        return []
    losses = _expected_losses(scores)
    by_loss = sorted(scores, key=lambda score: losses[score].mean())
    lowest = losses[by_loss[0]]
    close = [score for score in by_loss if not is_clearly_higher(losses[score], lowest)]
    winner = min(close, key=lambda score: (traits_of(score.recipe).complexity, score.drops_columns))
    return [winner, *(score for score in by_loss if score is not winner)]


def _expected_losses(scores: Sequence[Score]) -> dict[Score, Host]:
    """Each pilot's row losses, adjusted for what its full run will add."""
    losses = {
        score: score.row_losses + traits_of(score.recipe).handicap * abs(score.row_losses)
        for score in scores
    }
    by_loss = sorted(scores, key=lambda score: losses[score].mean())
    leader = by_loss[0]
    # If a linear model leads, what it leaves is noise, and a longer run cannot learn that.
    if leader.is_linear or losses[leader].mean() >= _LITTLE_NOISE * leader.constant_loss:
        return losses
    best_of_each_recipe = {score.recipe: score for score in reversed(by_loss)}
    for recipe, score in best_of_each_recipe.items():
        losses[score] = losses[score] * score.second_half_ratio ** traits_of(recipe).gain_exponent
    return losses
