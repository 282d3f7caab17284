"""What the race chooses among: the user's keywords, with each recipe that has a use for them."""

from dataclasses import replace

import numpy as np

from gpunn.auto.screening import idle_numbers
from gpunn.network.containers import Sequential
from gpunn.network.layers import Fourier
from gpunn.network.losses import Tweedie
from gpunn.network.network import first_product
from gpunn.training.config import Config
from gpunn.training.labelled import Labelled
from gpunn.training.recipes import RACED

# In 0.2.0, each of these called the race off.
_SETTLING_IN_FORMAT_2 = (
    *("hidden", "activation", "optimizer", "learning_rate", "schedule", "weight_decay"),
    *("dropout", "input_penalty", "epochs", "batch_size", "members"),
)
_LEAST_IDLE = 0.75  # of the numbers; a network copes with fewer by itself


def candidates(given: Config, data: Labelled) -> list[Config]:
    """A checkpoint names its winner by its place here, so new kinds go at the end."""
    if given.start or given.weights or (given.resumes_format_2 and _had_no_race(given)):
        return [given]
    is_auto = given.recipe in (None, "auto")
    entries = []
    for recipe in _recipes_for(given) if is_auto else [given.recipe]:
        entry = replace(given, recipe=recipe)
        if _may_take_logs(given, data) and (is_auto or not data.resolve(entry).is_a_line):
            entries.append(replace(entry, loss=Tweedie()))
        entries.append(entry)
    if is_auto and (muted := _muted(given, data)):
        entries += [replace(entry, muted=muted) for entry in entries if entry.recipe == RACED[0]]
    return entries


def _muted(given: Config, data: Labelled) -> tuple[int, ...]:
    """The numbers to try leaving out. Some matter only together, so the race must judge that."""
    if given.resumes_format_2 or data.sparse_inputs or given.layers or not data.encoding.numeric:
        return ()
    is_idle = idle_numbers(data, given.seed)
    return tuple(np.flatnonzero(is_idle).tolist()) if _LEAST_IDLE <= is_idle.mean() < 1 else ()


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
