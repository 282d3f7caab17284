"""Checking a user's data, and finding what its columns hold. This is done once for each call."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from gpunn.auto.outputs import quantiles_of
from gpunn.auto.request import Request
from gpunn.auto.resolve import DataShape, resolve
from gpunn.backend.device import Host, device_of
from gpunn.backend.pool import ALONE, Pool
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
from gpunn.tables.frames import column_labels, is_frame
from gpunn.tables.intake import Table, as_table, is_mapped
from gpunn.tables.raw_targets import RawTargets
from gpunn.tables.repeats import Repeats
from gpunn.tables.row_keys import keys_of_groups
from gpunn.tables.sparse import is_mostly_zeros
from gpunn.tables.target_scale import lowest_of, spans_decades, stop_at_zero
from gpunn.tables.targets import Targets
from gpunn.tables.tasks import check_labels
from gpunn.training.checked_data import CheckedData, ValidationSet, class_numbers
from gpunn.training.config import Config


def check_data(
    X: Any, y: Any, request: Request, pool: Pool = ALONE, *, resumes_format_2: bool = False
) -> CheckedData:
    table = as_table(X)
    row_count = table.shape[0]
    if not row_count:
        raise InputError("X has no rows to train on.")
    raw = RawTargets.of(y, X, row_count)
    targets = request.pretrained.targets if request.pretrained else _new_targets(raw, request, pool)

    labels = class_numbers(raw, targets)
    sample_weight = weights.of_rows(request.sample_weight, X, row_count)
    class_weight = weights.of_classes(request.class_weight, targets, labels, sample_weight, pool)
    weight = weights.combined(sample_weight, class_weight, labels)
    relative_weight = weights.relative(weight, pool)
    rows = _usable_rows(raw, relative_weight)
    groups = None if request.groups is None else keys_of_groups(request.groups, X, row_count)[rows]

    is_sparse = _takes_sparse(request) and is_mostly_zeros(table, pool)
    sparse_inputs = table.shape[1] if is_sparse else 0
    shape = DataShape(targets, pool.count(rows), sparse_inputs, resumes_format_2)
    # The race's candidates all read the data alike, so the usual recipe can stand for them.
    config = resolve(request, shape)
    with device_of(table).current():
        encoding = _columns(table, rows, request, config, shape, pool)
    table = encoding.select(table, others=targets.names or ())
    if request.pretrained:
        encoding.warn_of_unseen(table)
    data = CheckedData(
        table,
        raw,
        weight if config.sums_loss else relative_weight,
        rows,
        groups,
        _validation_set(request, encoding, targets, class_weight, pool),
        encoding,
        targets,
        pool,
        shape.sparse_inputs,
        resumes_format_2,
    )
    if targets.task == "regression":
        data = replace(data, targets=_with_bounds(data, config))
    if groups is None and (config.encodes or config.held_out_share):
        with device_of(table).current():
            data = _with_repeats_handled(data, sample_weight, config)
    if not request.pretrained:
        check_usable(data.encoding)
    return data


def _new_targets(raw: RawTargets, request: Request, pool: Pool) -> Targets:
    if request.implied_task == "classification":
        check_labels(raw, were_declared=bool(request.task))
    pool.require_same({"columns or types of y": (raw.values.shape[1], raw.is_text, raw.names)})
    targets = fit_targets(raw, request.implied_task, pool)
    return replace(targets, quantiles=quantiles_of(request.loss))


def _usable_rows(raw: RawTargets, weight: Host | None) -> Host:
    is_usable = ~raw.gaps.all(axis=1)
    if weight is not None:
        is_usable &= weight > 0
    if not is_usable.any():
        raise InputError(
            "Every row has a weight of zero or no target, so there is nothing to train on."
        )
    return np.arange(len(raw.values), dtype=np.int32)[is_usable]


def _layers(request: Request) -> Any:
    """The layers of a pretrained model, or the user's. There are none if a recipe makes them."""
    return request.pretrained.network.layers if request.pretrained else request.layers or ()


def _takes_sparse(request: Request) -> bool:
    layers = _layers(request)
    return not layers or isinstance(layers[0], Dense)


def _columns(
    table: Table, rows: Host, request: Request, config: Config, shape: DataShape, pool: Pool
) -> Encoding:
    """An encoding that knows each column's kind and levels. A new one has no scaling yet."""
    rng = pool.generator(config.seed)
    if request.pretrained:
        encoding = replace(request.pretrained.encoding, dtype=config.dtype)
        table = encoding.select(table, others=shape.targets.names or ())
        if shape.resumes_format_2 or not first_product(_layers(request)):
            return encoding
        return with_new_columns_and_levels(encoding, table, rows, rng, pool)
    pool.require_same({"columns of X": (is_frame(table), table.shape[1], column_labels(table))})
    encoding = fit_columns(table, rows, rng, pool, encodes=config.encodes, dtype=config.dtype)
    encoding = replace(encoding, takes_sparse=_takes_sparse(request))
    encoding = encoding.with_ids(_id_levels(_layers(request)))
    if shape.resumes_format_2:
        return with_levels_of(encoding, table, rows, pool, keeps_rare=True)
    return encoding


def _id_levels(layers: Iterable[Layer]) -> tuple[int, ...]:
    first = next(iter(layers), None)
    if isinstance(first, Sequential):
        return _id_levels(first)
    return tuple(first.levels) if isinstance(first, Embedding) else ()


def _validation_set(
    request: Request, encoding: Encoding, targets: Targets, class_weight: Host | None, pool: Pool
) -> ValidationSet | None:
    if not isinstance(request.validation, tuple):
        return None
    X, y = request.validation
    table = encoding.select(X, "The validation X", targets.names or ())
    encoding.warn_of_unseen(table)
    if not table.shape[0]:
        raise InputError("The validation X has no rows. Pass validation=0 to go without.")
    raw = RawTargets.of(y, X, table.shape[0], "The validation y")
    if raw.gaps.all():
        raise InputError("The validation y is missing in every row. Pass rows that have targets.")
    weight = weights.combined(None, class_weight, class_numbers(raw, targets))
    return ValidationSet(table, raw, weights.relative(weight, pool))


def _with_bounds(data: CheckedData, config: Config) -> Targets:
    """Check a regression's targets against the loss, and note which outputs stay above 0."""
    targets, pool = data.targets, data.pool
    _check_range(data.y, config.loss)
    if data.validation_set:
        _check_range(data.validation_set.y, config.loss)
    if config.pretrained:
        lowest = lowest_of(targets.aligned(data.y), pool)
        return replace(targets, floored=[index for index in targets.floored if lowest[index] >= 0])
    if not config.encodes:
        return targets
    values = data.y.values[data.rows]
    wide = spans_decades(values, pool)
    floored = sorted({*wide, *stop_at_zero(values, pool)})
    return replace(targets, spans_decades=wide, floored=floored)


def _check_range(raw: RawTargets, loss: Loss) -> None:
    if loss.link == "exp":
        name = loss if isinstance(loss, OwnLoss) else type(loss).__name__
        raw.refuse(raw.values < 0, f"but the {name} loss needs counts or amounts of 0 or more.")
    if loss.link == "sigmoid":
        reason = "but a sigmoid output reaches only [0, 1]. Scale y, or use another recipe or loss."
        raw.refuse((raw.values < 0) | (raw.values > 1), reason)


def _with_repeats_handled(
    data: CheckedData, sample_weight: Host | None, config: Config
) -> CheckedData:
    """Spread a table of counts into rows, or make the copies of each row a group."""
    labels, pool = data.labels, data.pool
    y = data.y.values if labels is None else labels[:, None]
    repeats = Repeats(data.table, y, data.rows, pool)
    spread = None
    if config.encodes and sample_weight is not None and not pool.any(is_mapped(data.table)):
        counts = sample_weight[data.rows]
        spread = repeats.spread(counts)
    if spread:
        places = np.repeat(np.arange(len(data.rows)), spread.copies)
        data = data.take(places)
        assert data.weight is not None
        share_of_weight = (spread.weight / counts / spread.copies)[places]
        data = replace(data, weight=weights.relative(data.weight * share_of_weight, pool))
        distinct_rows = data.rows
    elif (groups := repeats.copies()) is not None:
        data = replace(data, groups=groups)
        _, first_places = np.unique(groups, return_index=True)
        distinct_rows = np.sort(data.rows[first_places])
    else:
        return data
    if config.pretrained:
        return data
    # Levels are counted again. Among many levels, the copies of one row made its id seem common.
    encoding = with_levels_of(data.encoding, data.table, distinct_rows, pool, only_hashed=True)
    return replace(data, encoding=encoding)
