"""Check a job's data, hold some out, and fit what the model keeps about it, agreed across ranks."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpunn import devices
from gpunn.arrays import Host, device_of, to_host
from gpunn.errors import GpunnWarning, InputError
from gpunn.model.api import Weights
from gpunn.network.losses import Loss
from gpunn.tables.encoding import Encoding
from gpunn.tables.frames import column_labels, is_frame
from gpunn.tables.intake import Table, as_table, place, take_rows
from gpunn.tables.names import listed
from gpunn.tables.raw_targets import RawTargets
from gpunn.tables.targets import Targets
from gpunn.training.options import Options
from gpunn.training.order import hold_out
from gpunn.training.recipes import Recipe
from gpunn.training.target_scale import with_scale
from gpunn.training.team import Team
from gpunn.training.weights import class_weights, relative, row_weights, weighted_by_class

_SAMPLE_CELLS = 2**21  # medians and levels are settled long before this many
_RARE_VALUES = 100
_SHARED_TARGETS = 10**6  # rows of y that a rank shows the others


@dataclass(frozen=True)
class Examples:
    table: Table
    y: Host
    weight: Host | None


@dataclass(frozen=True)
class Dataset:
    examples: Examples
    kept: Host  # the rows that have any weight
    held: list[Host]  # for each member, its validation rows: of `pair` if there is one
    pair: Examples | None
    encoding: Encoding
    targets: Targets
    recipe: Recipe
    loss: Loss
    outputs: int

    def training_rows(self) -> list[Host]:
        return [self.kept if self.pair else _without(self.kept, held) for held in self.held]


def prepare(X: Any, y: Any, options: Options, team: Team) -> Dataset:
    table = as_table(X)
    if not table.shape[0]:
        raise InputError("X has no rows to train on.")
    raw = RawTargets.of(y, X, table.shape[0])
    weight = row_weights(options.sample_weight, X, table.shape[0])
    origin = options.weights.fitted if isinstance(options.weights, Weights) else None
    if options.weights is not None and options.recipe == "tabular" and not origin:
        raise InputError(
            "These weights are bare arrays, so the encoding that they belong to is unknown. Pass a "
            'model\'s own model.weights, or use recipe="plain", which takes numbers as given.'
        )
    if origin:
        targets = origin.targets
    else:
        targets = Targets.fit(_pooled_raw(raw, team), options.implied_task())
    if options.recipe != "classic":
        weight = relative(weight, team)
    labels = targets.encode(raw, options.dtype) if targets.task == "classification" else None
    by_class = class_weights(options.class_weight, targets, labels, weight, team)
    weight = weighted_by_class(weight, by_class, labels)
    if options.recipe != "classic":
        weight = relative(weight, team)
    kept = np.arange(table.shape[0], dtype=np.int32)
    kept = kept if weight is None else kept[weight > 0]
    if not len(kept):
        raise InputError("Every row has a weight of zero, so there is nothing to train on.")

    recipe = options.filled_recipe(targets.task, sum(team.gather(len(kept))))
    loss, outputs = options.loss_and_outputs(recipe, targets)
    rng = np.random.default_rng([options.seed, team.rank])
    classes = None if labels is None else labels[:, 0]
    held = hold_out(kept, classes, recipe.validation, options.members, rng)
    learned = _without(kept, held[0]) if options.members == 1 else kept
    if origin:
        encoding = replace(origin.encoding, dtype=options.dtype)
    else:
        encoding = _fit_encoding(table, learned, recipe, options.dtype, rng, team)
        _warn_of_unused(encoding)
        if targets.task == "regression" and recipe.is_tabular and loss.link != "sigmoid":
            counts = np.ones(len(learned)) if weight is None else weight[learned]
            targets = with_scale(targets, raw.values[learned], counts, loss, team)

    def examples(table: Table, raw: RawTargets, y: Host | None, weight: Host | None) -> Examples:
        if targets.task == "regression":
            _check_range(raw, loss)
        y = targets.encode(raw, options.dtype) if y is None else y
        return Examples(table, y, None if weight is None else weight.astype(options.dtype))

    pair = None
    if isinstance(options.validation, tuple):
        pair_table = encoding.select(options.validation[0], "The validation X", targets.names or ())
        encoding.warn_of_unseen(pair_table)
        if not pair_table.shape[0]:
            raise InputError("The validation X has no rows. Pass validation=0 to go without.")
        pair_X, pair_y = options.validation
        pair_raw = RawTargets.of(pair_y, pair_X, pair_table.shape[0], "The validation y")
        pair_y = targets.encode(pair_raw, options.dtype)
        pair_weight = relative(weighted_by_class(None, by_class, pair_y), team)
        pair = examples(pair_table, pair_raw, pair_y, pair_weight)
        held = [np.arange(len(pair.y), dtype=np.int32)] * options.members
    own = examples(encoding.select(table, device=device_of(table)), raw, labels, weight)
    return Dataset(own, kept, held, pair, encoding, targets, recipe, loss, outputs)


def _without(rows: Host, others: Host) -> Host:
    return np.delete(rows, np.searchsorted(rows, others)) if len(others) else rows


def _pooled_raw(raw: RawTargets, team: Team) -> RawTargets:
    """Enough of every rank's y to settle the task and the classes."""
    if team.size == 1:
        return raw
    values = raw.values
    if len(values) > _SHARED_TARGETS:
        distinct = np.unique(values, axis=0)[:_SHARED_TARGETS]
        values = np.concatenate([values[:_SHARED_TARGETS], distinct])
    form = values.shape[1], values.dtype.kind == "U", str(raw.names)
    if len(set(team.gather(form))) > 1:
        raise InputError("The ranks' y differ in their columns or type. Give each the same form.")
    is_categorical = any(team.gather(raw.is_categorical))
    return replace(raw, values=np.concatenate(team.gather(values)), is_categorical=is_categorical)


def _fit_encoding(
    table: Table, rows: Host, recipe: Recipe, dtype: str, rng: np.random.Generator, team: Team
) -> Encoding:
    wanted = max(1000, _SAMPLE_CELLS // table.shape[1]) if recipe.is_tabular else 1
    if is_frame(table):
        wanted = max(wanted, 1000)  # enough to tell what each column holds
    share = wanted / sum(team.gather(len(rows)))
    every_row = rows
    if share < 1:
        rows = rows[np.sort(rng.choice(len(rows), max(1, int(share * len(rows))), replace=False))]
        if is_frame(table):
            rows = _with_a_value_of_each(table, rows, every_row)
    with devices.using(device_of(table)):
        sample, numbers = take_rows(table, rows), team.gather(rows)
        if team.size > 1:
            sample = _pooled_samples(team.gather(sample if is_frame(sample) else to_host(sample)))

        def locate(row: int, column: int) -> str:
            rank = int(np.searchsorted(np.cumsum([len(n) for n in numbers]), row, "right"))
            where = place(table, int(np.concatenate(numbers)[row]), column)
            return where if team.size == 1 else f"rank {rank}, {where}"

        encoding = Encoding.fit(sample, locate, prepares=recipe.is_tabular, dtype=dtype)
        scaling = encoding.scaling
        if share >= 1 or scaling is None or scaling.factor.all():
            return encoding
        # A column that is constant in the sample may be a rare flag, which must not be lost.
        reach = np.max(team.gather(encoding.reach(table, every_row, scaling.centre)), axis=0)
        factor = np.divide(
            1, reach, out=scaling.factor.copy(), where=(scaling.factor == 0) & (reach > 0)
        )
        return replace(encoding, scaling=replace(scaling, factor=factor))


def _pooled_samples(samples: list[Table]) -> Table:
    if len({(is_frame(s), s.shape[1], str(column_labels(s))) for s in samples}) > 1:
        raise InputError("The ranks' X differ in their columns. Give each the same ones.")
    if not is_frame(samples[0]):
        return np.concatenate(samples)
    import pandas as pd

    # pandas forgets that a column is categorical when the frames' categories differ.
    categorical = {name for s in samples for name in s if s[name].dtype.name == "category"}
    return pd.concat(samples, ignore_index=True).astype(dict.fromkeys(categorical, "category"))


def _with_a_value_of_each(frame: Table, sample: Host, rows: Host) -> Host:
    """A column that is rarely filled must not be taken for an empty one."""
    for index in np.flatnonzero(frame.iloc[sample].isna().all()):
        is_filled = frame.iloc[:, index].notna().to_numpy()[rows]
        sample = np.union1d(sample, rows[is_filled][:_RARE_VALUES])
    return sample


def _warn_of_unused(encoding: Encoding) -> None:
    if unused := [name for name, c in zip(encoding.labels, encoding.columns) if c.is_unused]:
        message = (
            f"Left out of training, as empty or as text whose values hardly repeat: "
            f"{listed(unused)}. If that is amounts or dates, convert it; if an id, drop it."
        )
        warnings.warn(message, GpunnWarning, stacklevel=5)


def _check_range(raw: RawTargets, loss: Loss) -> None:
    if loss.link == "exp":
        raw.refuse(raw.values < 0, "but the Poisson loss needs counts of 0 or more.")
    if loss.link == "sigmoid":
        raw.refuse(
            (raw.values < 0) | (raw.values > 1),
            "but a sigmoid output reaches only [0, 1]. Scale y, or use another recipe or loss.",
        )
