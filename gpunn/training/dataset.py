"""A job's data as its recipe wants it: encoded and scaled, with some rows held out."""

import functools
from dataclasses import dataclass, replace

import numpy as np

from gpunn.backend.device import CPU, Host, device_of, to_host
from gpunn.backend.ranks import Ranks
from gpunn.model.fitted import Fitted
from gpunn.model.prediction import map_outputs
from gpunn.network.links import predictions
from gpunn.network.network import first_product
from gpunn.tables.encoding import Encoding
from gpunn.tables.fit_statistics import Tally
from gpunn.tables.intake import Table
from gpunn.tables.scaling import Scaling
from gpunn.tables.split import Split, split_groups, split_rows
from gpunn.tables.target_scale import with_scale
from gpunn.tables.targets import Targets
from gpunn.training.config import Config
from gpunn.training.input_scaling import extended, scaled, to_unit_range
from gpunn.training.labelled import Labelled, Pair


@dataclass(frozen=True)
class Examples:
    table: Table
    encoding: Encoding  # for these rows, none of which may see its own target
    y: Host
    weight: Host | None
    amounts: Host | None = None  # y in the user's units, if it is regression's


@dataclass(frozen=True)
class Dataset:
    """This process's share of the rows. All else in it is the same on every rank."""

    examples: Examples
    training: list[Host]  # for each member, the rows that it learns from
    held: list[Host]  # and its validation rows: of `pair` if there is one
    pair: Examples | None
    encoding: Encoding  # for new rows
    targets: Targets
    ranks: Ranks
    rescaling: Scaling | None = None  # of the examples, which the model's first layer must take in

    @property
    def has_gaps(self) -> bool:
        """Whether any rank lacks a target."""
        own = any(np.isnan(rows.y).any() for rows in (self.examples, self.pair) if rows)
        return any(self.ranks.gather(own))

    def with_none_held(self) -> "Dataset":
        rows = [np.union1d(*own) for own in zip(self.training, self.held)]
        return replace(self, training=rows, held=[own[:0] for own in rows])

    def shared_by(self, members: int) -> "Dataset":
        """With the first member's rows for each of so many."""
        return replace(self, training=self.training[:1] * members, held=self.held[:1] * members)


def prepare(data: Labelled, config: Config) -> Dataset:
    if config.rival_decay:
        return prepare(data, replace(config, members=1, rival_decay=0)).shared_by(config.members)
    table, kept, targets, ranks = data.table, data.kept, data.targets, data.ranks
    split = _split(data, config)
    training, held = [kept[~own] for own in split.held], [kept[own] for own in split.held]
    learned = training[0] if config.members == 1 and all(ranks.gather(len(training[0]))) else kept
    is_new = config.encodes and not config.origin
    if is_new and targets.task == "regression" and config.loss.link != "sigmoid":
        counts = np.ones(len(learned)) if data.weight is None else data.weight[learned]
        values, blurs = data.raw.values[learned], not config.resumes_format_2
        targets = with_scale(targets, values, counts, config.loss, ranks, blurs=blurs)
    y = targets.encode(data.raw, config.dtype)

    folds = np.zeros(table.shape[0], np.int8)
    folds[kept] = split.folds
    tally, rescaling = Tally(table, y, data.weight, kept, folds, ranks), None
    with device_of(table).current():
        if is_new:
            encoding, folded = tally.fit(*scaled(data, learned, config), targets)
        elif config.origin and (config.resumes_format_2 or not _takes_more_inputs(config.origin)):
            encoding, folded = tally.extend(data.encoding, targets, None)
        elif config.origin and data.encoding.scaling:
            predict = functools.partial(_predicted, config.origin, table)
            encoding, folded = tally.extend(extended(data, learned, config), targets, predict)
        else:
            encoding = data.encoding
            rescaling = to_unit_range(data) if config.rescales_inputs else None
            folded = replace(encoding, scaling=rescaling)

    def examples(rows: Labelled | Pair, encoding: Encoding, y: Host) -> Examples:
        weight = None if rows.weight is None else rows.weight.astype(config.dtype)
        amounts = targets.aligned(rows.raw) if targets.task == "regression" else None
        return Examples(rows.table, encoding, y, weight, amounts)

    pair = None
    if data.pair:
        pair = examples(
            data.pair,
            folded if rescaling else encoding,
            targets.encode(data.pair.raw, config.dtype),
        )
        held = [np.arange(len(pair.y), dtype=np.int32)] * config.members
    own = examples(data, folded, y)
    return Dataset(own, training, held, pair, encoding, targets, ranks, rescaling)


def _split(data: Labelled, config: Config) -> Split:
    labels, ranks, rows = data.labels, data.ranks, len(data.kept)
    if not (config.validation or config.encodes or config.origin):  # nothing would use the folds
        return Split([np.zeros(rows, bool)] * config.members, np.zeros(rows, np.int8))
    labels = None if labels is None else labels[data.kept]
    sizes = 0 if data.pair else config.validation, config.members
    if data.groups is not None:
        return split_groups(data.groups, labels, *sizes, config.seed, ranks)
    rng = np.random.default_rng([config.seed, ranks.rank])
    return split_rows(rows, labels, *sizes, rng)


def _takes_more_inputs(model: Fitted) -> bool:
    return first_product(model.network.layers) is not None


def _predicted(model: Fitted, table: Table, outputs: Host) -> Host:
    """Some of a model's outputs for every row: probabilities, or numbers in the network's units."""

    def mean(x: Host, each: Host) -> Host:
        ending = model.link, model.targets.task, CPU.xp
        return np.asarray(np.mean([predictions(to_host(z), *ending)[:, outputs] for z in each], 0))

    return to_host(map_outputs(model.network, model.parameters, model.encoding, table, CPU, mean))
