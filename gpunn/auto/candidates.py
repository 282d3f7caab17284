"""What the race chooses among: the user's keywords, with each recipe that has a use for them."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpunn.auto.recipes import RACED
from gpunn.auto.request import Request
from gpunn.auto.resolve import DataShape, resolve
from gpunn.auto.screening import uninformative_numbers
from gpunn.network.containers import Sequential
from gpunn.network.layers import Fourier
from gpunn.network.losses import Tweedie
from gpunn.network.network import first_product
from gpunn.training.checked_data import CheckedData
from gpunn.training.config import Config

# Release 0.2.0 held no race if the user gave any of these.
_NO_RACE_IN_FORMAT_2 = (
    *("hidden", "activation", "optimizer", "learning_rate", "schedule", "weight_decay"),
    *("dropout", "input_penalty", "epochs", "batch_size", "members"),
)
_LEAST_UNINFORMATIVE = 0.75  # A network copes by itself with a smaller share of useless numbers.


class Candidate(NamedTuple):
    request: Request
    dropped_numbers: tuple[int, ...] = ()

    def config_for(self, data: CheckedData, epoch_share: float = 1, **changes: Any) -> Config:
        """The settings of a run of this candidate. `changes` act as further keywords."""
        config = resolve(replace(self.request, **changes), DataShape.of(data), epoch_share)
        return replace(config, dropped_numbers=self.dropped_numbers)


def candidates(request: Request, data: CheckedData) -> list[Candidate]:
    """A checkpoint names its winner by its place in this list, so new kinds go at the end."""
    if request.gives("start", "weights") or (data.resumes_format_2 and _had_no_race(request)):
        return [Candidate(request)]
    is_auto = request.recipe in (None, "auto")
    spans_decades = len(data.targets.spans_decades) == data.targets.width
    found = []
    for recipe in _recipes_for(request) if is_auto else [request.recipe]:
        with_recipe = replace(request, recipe=recipe)
        # The Tweedie loss learns a target's logarithm. That would make a linear model
        # exponential, so it is not tried if the user asked for one.
        if spans_decades and not request.loss and (is_auto or not _is_linear(with_recipe)):
            found.append(Candidate(replace(with_recipe, loss=Tweedie())))
        found.append(Candidate(with_recipe))
    if is_auto and (dropped := _numbers_to_try_dropping(request, data)):
        tabular = [candidate for candidate in found if candidate.request.recipe == "tabular"]
        found += [Candidate(candidate.request, dropped) for candidate in tabular]
    return found


def _recipes_for(request: Request) -> list[str]:
    """The raced recipes that have a use for every keyword."""
    if request.input_penalty:
        return ["tabular"]
    if request.layers and not _starts_with_a_plain_product(request.layers):
        return ["smooth"]  # tabular expands each column into many inputs, which suits only Dense.
    if request.hidden or request.layers or request.activation:
        return [recipe for recipe in RACED if recipe != "linear"]
    return RACED


def _starts_with_a_plain_product(layers: Sequential) -> bool:
    product = first_product(layers)
    return product is not None and not isinstance(product[1], Fourier)


def _is_linear(request: Request) -> bool:
    if request.gives("hidden", "layers"):
        return not (request.hidden or request.layers)
    return request.recipe == "linear"


def _numbers_to_try_dropping(request: Request, data: CheckedData) -> tuple[int, ...]:
    """Columns that say nothing alone may still matter together, so the race must decide."""
    if data.resumes_format_2 or data.sparse_inputs or request.layers or not data.encoding.numeric:
        return ()
    is_uninformative = uninformative_numbers(data, request.seed)
    if is_uninformative.all() or is_uninformative.mean() < _LEAST_UNINFORMATIVE:
        return ()
    return tuple(np.flatnonzero(is_uninformative).tolist())


def _had_no_race(request: Request) -> bool:
    return request.gives(*_NO_RACE_IN_FORMAT_2) or request.validation == 0
