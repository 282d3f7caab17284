"""A job's data: checked, with some held out, and with what the model keeps about it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpunn.backend.device import Host
from gpunn.backend.ranks import Ranks
from gpunn.errors import InputError
from gpunn.network.losses import Loss
from gpunn.tables import weights
from gpunn.tables.encoding import Encoding
from gpunn.tables.fitting import fit_encoding, fit_targets
from gpunn.tables.intake import Table, as_table
from gpunn.tables.raw_targets import RawTargets
from gpunn.tables.split import hold_out
from gpunn.tables.target_scale import with_scale
from gpunn.tables.targets import Targets
from gpunn.training.config import Config
from gpunn.training.resolve import resolve


@dataclass(frozen=True)
class Examples:
    table: Table
    y: Host
    weight: Host | None


@dataclass(frozen=True)
class Dataset:
    """This process's share of the rows. All else in it is the same on every rank."""

    examples: Examples
    training: list[Host]  # for each member, the rows that it learns from
    held: list[Host]  # and its validation rows: of `pair` if there is one
    pair: Examples | None
    encoding: Encoding
    targets: Targets
    ranks: Ranks

    def with_none_held(self) -> "Dataset":
        rows = [np.union1d(*own) for own in zip(self.training, self.held)]
        return replace(self, training=rows, held=[own[:0] for own in rows])


def prepare(X: Any, y: Any, given: Config, ranks: Ranks) -> tuple[Config, Dataset]:
    table, origin = as_table(X), given.origin
    if not table.shape[0]:
        raise InputError("X has no rows to train on.")
    raw = RawTargets.of(y, X, table.shape[0])
    targets = origin.targets if origin else fit_targets(raw, given.implied_task, ranks)
    labels = targets.encode(raw, "int32")[:, 0] if targets.task == "classification" else None
    weight = weights.of_rows(given.sample_weight, X, table.shape[0])
    by_class = weights.of_classes(given.class_weight, targets, labels, weight, ranks)
    weight = weights.combined(weight, by_class, labels)
    relative = weights.relative(weight, ranks)
    kept = np.arange(table.shape[0], dtype=np.int32)
    kept = kept if relative is None else kept[relative > 0]
    if not len(kept):
        raise InputError("Every row has a weight of zero, so there is nothing to train on.")

    config = resolve(given, targets, sum(ranks.gather(len(kept))))
    has_pair, rng = (
        isinstance(config.validation, tuple),
        np.random.default_rng([config.seed, ranks.rank]),
    )
    held = hold_out(kept, labels, 0 if has_pair else config.validation, config.members, rng)
    training = [np.delete(kept, np.searchsorted(kept, own)) if len(own) else kept for own in held]
    learned = training[0] if config.members == 1 else kept
    if origin:
        encoding = replace(origin.encoding, dtype=config.dtype)
    else:
        encoding = fit_encoding(
            table, learned, rng, ranks, prepares=config.encodes, dtype=config.dtype
        )
        if config.encodes and targets.task == "regression" and config.loss.link != "sigmoid":
            counts = np.ones(len(learned)) if relative is None else relative[learned]
            targets = with_scale(targets, raw.values[learned], counts, config.loss, ranks)

    def examples(table: Table, raw: RawTargets, weight: Host | None) -> Examples:
        if targets.task == "regression":
            _check_range(raw, config.loss)
        weight = None if weight is None else weight.astype(config.dtype)
        return Examples(table, targets.encode(raw, config.dtype), weight)

    pair, others = None, targets.names or ()
    if has_pair:
        pair_table = encoding.select(config.validation[0], "The validation X", others)
        encoding.warn_of_unseen(pair_table)
        if not (rows := pair_table.shape[0]):
            raise InputError("The validation X has no rows. Pass validation=0 to go without.")
        pair_raw = RawTargets.of(
            config.validation[1], config.validation[0], rows, "The validation y"
        )
        pair_weight = weights.combined(None, by_class, targets.encode(pair_raw, config.dtype)[:, 0])
        pair = examples(pair_table, pair_raw, weights.relative(pair_weight, ranks))
        held = [np.arange(rows, dtype=np.int32)] * config.members
    table = encoding.select(table, others=others)
    if origin:
        encoding.warn_of_unseen(table)
    own = examples(table, raw, weight if config.sums_loss else relative)
    return config, Dataset(own, training, held, pair, encoding, targets, ranks)


def _check_range(raw: RawTargets, loss: Loss) -> None:
    if loss.link == "exp":
        raw.refuse(raw.values < 0, "but the Poisson loss needs counts of 0 or more.")
    if loss.link == "sigmoid":
        reason = "but a sigmoid output reaches only [0, 1]. Scale y, or use another recipe or loss."
        raw.refuse((raw.values < 0) | (raw.values > 1), reason)
