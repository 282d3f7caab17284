"""A user's data, checked and understood, before any recipe has been applied to it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpunn.backend.arrays import is_sparse
from gpunn.backend.device import Host, device_of
from gpunn.backend.ranks import Ranks
from gpunn.errors import InputError
from gpunn.network.base import Layer
from gpunn.network.containers import Sequential
from gpunn.network.layers import Dense, Embedding
from gpunn.network.losses import Loss
from gpunn.network.network import first_product
from gpunn.network.own import OwnLoss
from gpunn.tables import weights
from gpunn.tables.encoding import Encoding
from gpunn.tables.extension import with_new_columns_and_levels
from gpunn.tables.fitting import check_usable, fit_columns, fit_targets, with_levels_of
from gpunn.tables.intake import Table, as_table, is_mapped, take_rows
from gpunn.tables.raw_targets import RawTargets
from gpunn.tables.repeats import Repeats, keys_of_groups
from gpunn.tables.sparse import is_mostly_zeros
from gpunn.tables.target_scale import lowest_of, spans_decades, stop_at_zero
from gpunn.tables.targets import Targets
from gpunn.tables.tasks import check_labels
from gpunn.training.config import Config
from gpunn.training.resolve import quantiles_of, resolve


@dataclass(frozen=True)
class Pair:
    """A user's own validation rows."""

    table: Table
    raw: RawTargets
    weight: Host | None


@dataclass(frozen=True)
class Labelled:
    """This process's share of the rows. All else in it is the same on every rank."""

    table: Table
    raw: RawTargets
    weight: Host | None
    kept: Host  # the rows that have a target, and a weight that is not 0
    groups: Host | None  # a key for each kept row, shared by those that must stay together
    pair: Pair | None
    encoding: Encoding
    targets: Targets
    ranks: Ranks
    sparse_inputs: int  # its number of columns if it is mostly zeros, or else 0

    @property
    def count(self) -> int:
        """Of the kept rows, on all ranks."""
        return sum(self.ranks.gather(len(self.kept)))

    @property
    def can_hold_out(self) -> bool:
        """Not if all rows are in one group."""
        if self.pair or self.groups is None:
            return True
        extremes = self.ranks.gather({int(self.groups.min()), int(self.groups.max())})
        return len(set().union(*extremes)) > 1

    @property
    def labels(self) -> Host | None:
        return _labels(self.raw, self.targets)

    def resolve(self, given: Config) -> Config:
        return resolve(given, self.targets, self.count, self.sparse_inputs, self.encoding.width)

    def take(self, places: Host) -> "Labelled":
        """The kept rows at these places, which may repeat."""
        rows, table = self.kept[places], self.table
        with device_of(table).current():
            self.encoding.check_numbers(
                table, rows
            )  # while a fault can still be named by its own row
            table = table[rows] if is_sparse(table) else take_rows(table, rows)
        return replace(
            self,
            table=table,
            raw=replace(self.raw, values=self.raw.values[rows]),
            weight=None if self.weight is None else self.weight[rows],
            kept=np.arange(len(rows), dtype=np.int32),
            groups=None if self.groups is None else self.groups[places],
        )


def label(X: Any, y: Any, given: Config, ranks: Ranks) -> Labelled:
    table, origin = as_table(X), given.origin
    if not (rows := table.shape[0]):
        raise InputError("X has no rows to train on.")
    raw = RawTargets.of(y, X, rows)
    if origin:
        targets = origin.targets
    else:
        if given.implied_task == "classification":
            check_labels(raw, were_declared=bool(given.task))
        targets = fit_targets(raw, given.implied_task, ranks)
        targets = replace(targets, quantiles=quantiles_of(given.loss))
    labels = _labels(raw, targets)
    weight = weights.of_rows(given.sample_weight, X, rows)
    by_class = weights.of_classes(given.class_weight, targets, labels, weight, ranks)
    combined = weights.combined(weight, by_class, labels)
    relative = weights.relative(combined, ranks)
    is_kept = ~raw.gaps.all(axis=1) & (True if relative is None else relative > 0)
    kept = np.arange(rows, dtype=np.int32)[is_kept]
    if not len(kept):
        raise InputError(
            "Every row has a weight of zero or no target, so there is nothing to train on."
        )
    groups = None if given.groups is None else keys_of_groups(given.groups, X, rows)[kept]

    layers = origin.network.layers if origin else given.layers or ()
    takes_sparse = not layers or isinstance(layers[0], Dense)
    sparse_inputs = table.shape[1] if takes_sparse and is_mostly_zeros(table, ranks) else 0
    config = resolve(given, targets, sum(ranks.gather(len(kept))), sparse_inputs)
    others = targets.names or ()
    rng = np.random.default_rng([config.seed, ranks.rank])
    with device_of(table).current():
        if origin:
            encoding = replace(origin.encoding, dtype=config.dtype)
            table = encoding.select(table, others=others)
            if first_product(layers) and not config.resumes_format_2:
                encoding = with_new_columns_and_levels(encoding, table, kept, rng, ranks)
        else:
            encoding = fit_columns(
                table, kept, rng, ranks, prepares=config.encodes, dtype=config.dtype
            )
            encoding = replace(encoding, takes_sparse=takes_sparse).with_ids(_id_levels(layers))
            if config.resumes_format_2:
                encoding = with_levels_of(encoding, table, kept, ranks, keeps_rare=True)
    table = encoding.select(table, others=others)
    if origin:
        encoding.warn_of_unseen(table)
    pair = _pair(config, encoding, targets, by_class, ranks)
    if targets.task == "regression":
        for own in [raw, pair.raw] if pair else [raw]:
            _check_range(own, config.loss)
        if origin:
            lowest = lowest_of(targets.aligned(raw), ranks)
            targets = replace(targets, floored=[i for i in targets.floored if lowest[i] >= 0])
        elif config.encodes:
            wide = spans_decades(raw.values[kept], ranks)
            floored = sorted({*wide, *stop_at_zero(raw.values[kept], ranks)})
            targets = replace(targets, spans_decades=wide, floored=floored)
    scaled = combined if config.sums_loss else relative
    data = Labelled(table, raw, scaled, kept, groups, pair, encoding, targets, ranks, sparse_inputs)
    if groups is None and (config.encodes or (config.validation and not pair)):
        with device_of(table).current():
            data = _with_repeats_found(data, weight, config)
    if not origin:
        check_usable(data.encoding)
    return data


def _with_repeats_found(data: Labelled, row_weight: Host | None, config: Config) -> Labelled:
    """Copies become groups. A table of counts becomes the rows that were counted, so that each
    side of a split gets some."""
    table, kept, ranks, labels = data.table, data.kept, data.ranks, data.labels
    repeats = Repeats(table, data.raw.values if labels is None else labels[:, None], kept, ranks)
    has_weights = not any(ranks.gather(row_weight is None or is_mapped(table)))
    counts = row_weight[kept] if config.encodes and has_weights and row_weight is not None else None
    if counts is not None and (counted := repeats.pieces(counts)):
        pieces, totals = counted
        places = np.repeat(np.arange(len(kept)), pieces)
        thinning, data = (totals / counts / pieces)[places], data.take(places)
        assert data.weight is not None
        data = replace(data, weight=weights.relative(data.weight * thinning, ranks))
        distinct = data.kept
    elif (groups := repeats.copies()) is not None:
        data = replace(data, groups=groups)
        distinct = np.sort(kept[np.unique(groups, return_index=True)[1]])
    else:
        return data
    if config.origin:
        return data
    # Among many levels, copies of one row would make its id seem common.
    again = with_levels_of(data.encoding, data.table, distinct, ranks, only_hashed=True)
    return replace(data, encoding=again)


def _id_levels(layers: Iterable[Layer]) -> tuple[int, ...]:
    first = next(iter(layers), None)
    if isinstance(first, Sequential):
        return _id_levels(first)
    return tuple(first.levels) if isinstance(first, Embedding) else ()


def _labels(raw: RawTargets, targets: Targets) -> Host | None:
    return targets.encode(raw, "int32")[:, 0] if targets.task == "classification" else None


def _pair(
    config: Config, encoding: Encoding, targets: Targets, by_class: Host | None, ranks: Ranks
) -> Pair | None:
    if not isinstance(config.validation, tuple):
        return None
    X, y = config.validation
    table = encoding.select(X, "The validation X", targets.names or ())
    encoding.warn_of_unseen(table)
    if not table.shape[0]:
        raise InputError("The validation X has no rows. Pass validation=0 to go without.")
    raw = RawTargets.of(y, X, table.shape[0], "The validation y")
    if raw.gaps.all():
        raise InputError("The validation y is missing in every row. Pass rows that have targets.")
    weight = weights.combined(None, by_class, _labels(raw, targets))
    return Pair(table, raw, weights.relative(weight, ranks))


def _check_range(raw: RawTargets, loss: Loss) -> None:
    if loss.link == "exp":
        name = loss if isinstance(loss, OwnLoss) else type(loss).__name__
        raw.refuse(raw.values < 0, f"but the {name} loss needs counts or amounts of 0 or more.")
    if loss.link == "sigmoid":
        reason = "but a sigmoid output reaches only [0, 1]. Scale y, or use another recipe or loss."
        raw.refuse((raw.values < 0) | (raw.values > 1), reason)
