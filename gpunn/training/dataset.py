"""The data of one run: encoded and scaled, with some rows held out."""

import functools
from dataclasses import dataclass, replace

import numpy as np

from gpunn.backend.device import CPU, Host, device_of, to_host
from gpunn.backend.pool import ALONE, Pool
from gpunn.model.fitted import Fitted
from gpunn.model.prediction import map_outputs
from gpunn.network.links import predictions
from gpunn.network.network import first_product
from gpunn.tables.encoding import Encoding
from gpunn.tables.fit_statistics import Encodings, StatisticsFitter
from gpunn.tables.intake import Table
from gpunn.tables.scaling import Scaling
from gpunn.tables.split import Split, split_groups, split_rows
from gpunn.tables.target_scale import with_scale
from gpunn.tables.targets import Targets
from gpunn.training.checked_data import CheckedData, ValidationSet
from gpunn.training.config import Config
from gpunn.training.input_scaling import extended, scaled, to_unit_range


@dataclass(frozen=True)
class Examples:
    table: Table
    encoding: Encoding  # For training rows, it hides each row's own target from its statistics.
    y: Host
    weight: Host | None
    amounts: Host | None = None  # a regression's targets, in the user's units


@dataclass(frozen=True)
class Dataset:
    """This process's share of the rows. The encoding and targets are the same in every process."""

    examples: Examples
    training_rows: list[Host]  # for each member
    held_out_rows: list[Host]  # for each member; they are rows of `validation_set` if there is one
    validation_set: Examples | None
    encoding: Encoding  # for new rows
    targets: Targets
    pool: Pool = ALONE
    rescaling: Scaling | None = None  # of the examples; the finished model's first layer does it

    @property
    def all_examples(self) -> list[Examples]:
        return [self.examples, self.validation_set] if self.validation_set else [self.examples]

    @property
    def has_missing_targets(self) -> bool:
        return self.pool.any(any(np.isnan(examples.y).any() for examples in self.all_examples))

    @property
    def has_held_out_rows(self) -> bool:
        return self.pool.any(len(self.held_out_rows[0]))

    def with_none_held_out(self) -> "Dataset":
        every_row = list(map(np.union1d, self.training_rows, self.held_out_rows))
        no_rows = [rows[:0] for rows in every_row]
        return replace(self, training_rows=every_row, held_out_rows=no_rows)

    def shared_by(self, members: int) -> "Dataset":
        """Give each of so many members the first member's rows."""
        return replace(
            self,
            training_rows=self.training_rows[:1] * members,
            held_out_rows=self.held_out_rows[:1] * members,
        )


def prepare(data: CheckedData, config: Config) -> Dataset:
    """Split the rows, and then fit the scaling of the targets and of the inputs."""
    if config.compares_members:
        for_one = prepare(data, replace(config, members=1, compares_members=False))
        return for_one.shared_by(config.members)
    split = _split(data, config)
    training_rows = [data.rows[~is_held_out] for is_held_out in split.is_held_out]
    held_out_rows = [data.rows[is_held_out] for is_held_out in split.is_held_out]
    # Members share one scaling. In an ensemble, each row is trained on by some of them.
    is_one_member = config.members == 1 and data.pool.all(len(training_rows[0]))
    scaling_rows = training_rows[0] if is_one_member else data.rows

    targets = _scaled_targets(data, config, scaling_rows)
    y = targets.encode(data.y, config.dtype)
    folds = np.zeros(data.table.shape[0], np.int8)
    folds[data.rows] = split.folds
    statistics = StatisticsFitter(data.table, y, targets, data.weight, data.rows, folds, data.pool)
    with device_of(data.table).current():
        encodings, rescaling = _fit_encodings(data, config, scaling_rows, statistics)

    def examples(source: CheckedData | ValidationSet, encoding: Encoding, y: Host) -> Examples:
        weight = None if source.weight is None else source.weight.astype(config.dtype)
        amounts = targets.aligned(source.y) if targets.task == "regression" else None
        return Examples(source.table, encoding, y, weight, amounts)

    validation_set = None
    if given := data.validation_set:
        encoding = encodings.for_training if rescaling else encodings.for_new_rows
        validation_set = examples(given, encoding, targets.encode(given.y, config.dtype))
        held_out_rows = [np.arange(len(validation_set.y), dtype=np.int32)] * config.members
    return Dataset(
        examples(data, encodings.for_training, y),
        training_rows,
        held_out_rows,
        validation_set,
        encodings.for_new_rows,
        targets,
        data.pool,
        rescaling,
    )


def _split(data: CheckedData, config: Config) -> Split:
    rows = len(data.rows)
    may_need_folds = config.encodes or config.pretrained  # for target statistics
    if not (config.held_out_share or may_need_folds):
        return Split([np.zeros(rows, bool)] * config.members, np.zeros(rows, np.int8))
    if (labels := data.labels) is not None:
        labels = labels[data.rows]
    share, members = config.held_out_share, config.members
    if data.groups is not None:
        return split_groups(data.groups, labels, share, members, config.seed, data.pool)
    return split_rows(rows, labels, share, members, data.pool.generator(config.seed))


def _scaled_targets(data: CheckedData, config: Config, rows: Host) -> Targets:
    is_unbounded = data.targets.task == "regression" and config.loss.link != "sigmoid"
    if config.pretrained or not (config.encodes and is_unbounded):
        return data.targets
    values = data.y.values[rows]
    weight = np.ones(len(rows)) if data.weight is None else data.weight[rows]
    blurs = not data.resumes_format_2
    return with_scale(data.targets, values, weight, config.loss, data.pool, blurs=blurs)


def _fit_encodings(
    data: CheckedData, config: Config, rows: Host, statistics: StatisticsFitter
) -> tuple[Encodings, Scaling | None]:
    """The encodings, and any rescaling that the finished model's first layer must take over."""
    if model := config.pretrained:
        can_take_new_inputs = first_product(model.network.layers) is not None
        if data.resumes_format_2 or not can_take_new_inputs:
            return statistics.extend(data.encoding, predict=None), None
        if data.encoding.scaling:
            predict = functools.partial(_predicted, model, data.table)
            return statistics.extend(extended(data, rows, config), predict), None
    elif config.encodes:
        return statistics.fit(*scaled(data, rows, config)), None
    rescaling = to_unit_range(data) if config.rescales_inputs else None
    return Encodings(data.encoding, replace(data.encoding, scaling=rescaling)), rescaling


def _predicted(model: Fitted, table: Table, outputs: Host) -> Host:
    """Some of a model's outputs for every row: probabilities, or numbers in the network's units."""

    def mean_of_members(x: Host, raw_outputs: Host) -> Host:
        by_member = [
            predictions(to_host(z), model.link, model.targets.task, CPU.xp)[:, outputs]
            for z in raw_outputs
        ]
        return np.asarray(np.mean(by_member, axis=0))

    network, parameters, encoding = model.network, model.parameters, model.encoding
    return to_host(map_outputs(network, parameters, encoding, table, CPU, mean_of_members))
