"""Fitting the scaling of a run's numeric inputs."""

from dataclasses import replace

import numpy as np

from gpunn.backend.arrays import is_sparse
from gpunn.backend.device import Host, to_host
from gpunn.tables import sparse
from gpunn.tables.encoding import Encoding
from gpunn.tables.extension import with_new_spreads
from gpunn.tables.fitting import sample_numbers, with_rare_flags
from gpunn.tables.scaling import Scaling
from gpunn.tables.statistic_columns import Levels, large_categories, likely_ids, repeating_numbers
from gpunn.training.checked_data import CheckedData
from gpunn.training.config import Config


def scaled(data: CheckedData, rows: Host, config: Config) -> tuple[Encoding, Levels, Levels]:
    """The encoding with its scaling, the columns that may get target statistics, and any ids."""
    encoding = data.encoding
    scaling, sample = _fit(data, rows, config)
    if sample is None:
        return replace(encoding, scaling=scaling), {}, {}
    scaling = scaling.bounded(sample, _bounded_numbers(encoding, config))
    levels = large_categories(encoding)
    ids: Levels = {}
    if config.squashes_inputs:
        count = data.pool.count(rows)
        levels |= repeating_numbers(encoding, sample, count)
        if not data.resumes_format_2:
            ids = likely_ids(encoding, sample, count)
    return replace(encoding, scaling=scaling), levels, ids


def extended(data: CheckedData, rows: Host, config: Config) -> Encoding:
    """A pretrained model's encoding, with its scaling widened to cover these rows too."""
    encoding = data.encoding
    assert encoding.scaling
    fresh, sample = _fit(data, rows, replace(config, squashes_inputs=encoding.scaling.squashes))
    scaling = with_new_spreads(encoding.scaling, fresh)
    if sample is not None:
        scaling = scaling.bounded(sample, scaling.limited, times=1)
        scaling = scaling.bounded(sample, _bounded_numbers(encoding, config))
    return replace(encoding, scaling=scaling)


def to_unit_range(data: CheckedData) -> Scaling | None:
    """A scaling that brings each column to 0..1. None if every column fills most of that now."""
    encoding, table = data.encoding, data.table
    if data.validation_set:
        encoding.check(data.validation_set.table)
    if is_sparse(table):  # It is not shifted, so that its zeros stay.
        encoding.check(table)
        extremes = np.outer([0, 1], abs(table).max(axis=0).toarray())
    else:
        chunks = (
            to_host(encoding.rows(table, rows)) for rows in encoding.chunks(table, len(table))
        )
        extremes = np.concatenate([(chunk.min(axis=0), chunk.max(axis=0)) for chunk in chunks])
    low = data.pool.reduce(extremes.min(axis=0), np.minimum).astype(np.float64)
    high = data.pool.reduce(extremes.max(axis=0), np.maximum).astype(np.float64)
    span = np.where(high > low, high - low, 1)
    is_ready = (low >= 0) & (high <= 1) & (span > 0.5)
    if is_ready.all():
        return None
    return Scaling(np.where(is_ready, 0, low), np.where(is_ready, 1, 1 / span), squashes=False)


def _fit(data: CheckedData, rows: Host, config: Config) -> tuple[Scaling, Host | None]:
    """A scaling, and the sample of numbers that it was fitted on. Sparse rows need no sample."""
    encoding, table, pool = data.encoding, data.table, data.pool
    if data.sparse_inputs:
        encoding.check(table)
        return sparse.fit_scaling(table, rows, pool, squashes=config.squashes_inputs), None

    # A column that is constant in the sample gets a factor of 0, and so is left out.
    sample = sample_numbers(encoding, table, rows, pool.generator(config.seed), pool)
    dropped = list(config.dropped_numbers)
    sample[:, dropped] = 0
    sample[:, : len(encoding.id_levels)] = 0  # An embedding takes its ids unscaled.
    if data.resumes_format_2:
        scaling = Scaling.fit(sample, squashes=config.squashes_inputs, blurs=False)
    else:
        sample[:, len(encoding.numeric) :] *= ~encoding.cycles.are_partial(sample)
        # Through an exponential link, a long-tailed input would explode. Its logarithm does not.
        logs_tails = config.loss.link == "exp" and not config.squashes_inputs
        scaling = Scaling.fit(sample, squashes=config.squashes_inputs, logs_tails=logs_tails)
    if len(sample) < pool.count(rows) and not scaling.factor.all():
        scaling = with_rare_flags(scaling, encoding, table, rows, pool)
        scaling.factor[dropped] = 0
    return scaling, sample


def _bounded_numbers(encoding: Encoding, config: Config) -> Host:
    """The inputs that may not go far beyond their range in training.

    The dates' sines and cosines come last, and are always bounded. Under an exponential link,
    every number is.
    """
    first = 0 if config.loss.link == "exp" else len(encoding.numeric)
    return np.arange(first, len(encoding.numeric) + len(encoding.cycles.sources))
