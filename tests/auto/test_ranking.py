"""The race's rule, on made-up losses."""

import numpy as np
import pytest

from gpunn.auto.ranking import Score, ranked

WOBBLE = np.tile([0.5, -0.5], 50)  # added to 100 losses, it gives a standard error of 0.05


def score(recipe, loss, wobble=0, constant=2, **more):
    losses = np.full(100, float(loss)) + wobble * WOBBLE
    return Score(recipe, losses, constant, is_linear=recipe == "linear", **more)


def order(*scores):
    return [own.recipe for own in ranked(scores)]


@pytest.mark.parametrize(("line", "winner"), [(1.01, "linear"), (1.04, "tabular")])
def test_the_simplest_within_a_standard_error_wins(line, winner):
    assert order(score("tabular", 1), score("linear", line, wobble=1))[0] == winner


def test_the_others_follow_by_their_loss():
    scores = score("smooth", 0.5), score("linear", 1.5), score("tabular", 1)
    assert order(*scores) == ["smooth", "tabular", "linear"]


@pytest.mark.parametrize(("smooth", "winner"), [(0.93, "tabular"), (0.88, "smooth")])
def test_a_recipe_with_a_smaller_ensemble_needs_a_lead(smooth, winner):
    assert order(score("tabular", 1), score("smooth", smooth))[0] == winner


@pytest.mark.parametrize(("constant", "winner"), [(2, "tabular"), (100, "smooth")])
def test_a_pilot_that_is_still_gaining_wins_only_if_there_is_little_noise(constant, winner):
    gaining = score("smooth", 1.5, constant=constant, second_half_ratio=0.5)
    assert order(score("tabular", 1, constant=constant), gaining)[0] == winner


@pytest.mark.parametrize(("loss", "winner"), [(2.2, "smooth"), (10, "tabular")])
def test_a_gaining_pilot_may_come_from_behind_but_not_from_far_behind(loss, winner):
    """Measured on sin(ab) + c, where smooth ends ahead with widths (64, 64) and behind with 32."""
    gaining = score("smooth", loss, constant=300, second_half_ratio=0.73)
    assert order(score("tabular", 1, constant=300), gaining)[0] == winner


@pytest.mark.parametrize(("loss", "drops"), [(0.97, False), (0.9, True)])
def test_columns_are_dropped_only_for_a_clear_gain(loss, drops):
    scores = [score("tabular", loss, wobble=1, drops_columns=True), score("tabular", 1)]
    assert ranked(scores)[0].drops_columns == drops
