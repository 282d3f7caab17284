"""Fitting the scaling of a job's numbers, as its recipe and its loss need."""

from dataclasses import replace

import numpy as np

from gpunn.backend.arrays import is_sparse
from gpunn.backend.device import Host, to_host
from gpunn.tables import sparse
from gpunn.tables.encoding import Encoding
from gpunn.tables.extension import with_new_spreads
from gpunn.tables.fit_statistics import Levels, likely_ids, many_levels, repeating_numbers
from gpunn.tables.fitting import sample_numbers, with_rare_flags
from gpunn.tables.scaling import Scaling
from gpunn.training.config import Config
from gpunn.training.labelled import Labelled


def scaled(data: Labelled, rows: Host, config: Config) -> tuple[Encoding, Levels, Levels]:
    """The encoding with its scaling, the columns that may get target statistics, and any ids."""
    encoding = data.encoding
    scaling, sample = _fit(data, rows, config)
    if sample is None:
        return replace(encoding, scaling=scaling), {}, {}
    count = sum(data.ranks.gather(len(rows)))
    numbers = repeating_numbers(encoding, sample, count) if config.squashes_inputs else {}
    scaling = scaling.held_within(sample, _bounded(encoding, config))
    ids = (
        likely_ids(encoding, sample, count)
        if config.squashes_inputs and not config.resumes_format_2
        else {}
    )
    return replace(encoding, scaling=scaling), many_levels(encoding) | numbers, ids


def extended(data: Labelled, rows: Host, config: Config) -> Encoding:
    """A model's encoding, with a scaling that reaches these rows too."""
    encoding = data.encoding
    assert encoding.scaling
    fresh, sample = _fit(data, rows, replace(config, squashes_inputs=encoding.scaling.squashes))
    scaling = with_new_spreads(encoding.scaling, fresh)
    if sample is not None:
        scaling = scaling.held_within(sample, scaling.limited, times=1)
        scaling = scaling.held_within(sample, _bounded(encoding, config))
    return replace(encoding, scaling=scaling)


def to_unit_range(data: Labelled) -> Scaling | None:
    """What brings each column to 0..1. None if they all are, to within half of that range."""
    encoding, table, ranks = data.encoding, data.table, data.ranks
    if data.pair:
        encoding.check(data.pair.table)
    if is_sparse(table):  # it is not shifted, so that its zeros stay
        encoding.check(table)
        ends = np.outer([0, 1], abs(table).max(axis=0).toarray())
    else:
        parts = (to_host(encoding.rows(table, part)) for part in encoding.chunks(table, len(table)))
        ends = np.concatenate([(part.min(axis=0), part.max(axis=0)) for part in parts])
    low = ranks.fold(ends.min(axis=0), np.minimum).astype(np.float64)
    high = ranks.fold(ends.max(axis=0), np.maximum).astype(np.float64)
    span = np.where(high > low, high - low, 1)
    is_ready = (low >= 0) & (high <= 1) & (span > 0.5)
    if is_ready.all():
        return None
    return Scaling(np.where(is_ready, 0, low), np.where(is_ready, 1, 1 / span), squashes=False)


def _fit(data: Labelled, rows: Host, config: Config) -> tuple[Scaling, Host | None]:
    """With the sample of numbers that it was fitted on, unless they are sparse."""
    encoding, table, ranks = data.encoding, data.table, data.ranks
    if data.sparse_inputs:
        encoding.check(table)
        return sparse.fit_scaling(table, rows, ranks, squashes=config.squashes_inputs), None
    rng = np.random.default_rng([config.seed, ranks.rank])
    sample = sample_numbers(encoding, table, rows, rng, ranks)
    sample[:, : len(encoding.id_levels)] = 0  # ids are not scaled
    sample[:, list(config.muted)] = 0
    if config.resumes_format_2:
        scaling = Scaling.fit(sample, squashes=config.squashes_inputs, blurs=False)
    else:
        sample[:, len(encoding.numeric) :] *= ~encoding.cycles.are_partial(sample)
        # Through an exponential link, logarithms grow as a power, where numbers would explode.
        logs_tails = config.loss.link == "exp" and not config.squashes_inputs
        scaling = Scaling.fit(sample, squashes=config.squashes_inputs, logs_tails=logs_tails)
    if len(sample) < sum(ranks.gather(len(rows))) and not scaling.factor.all():
        scaling = with_rare_flags(scaling, encoding, table, rows, ranks)
        scaling.factor[list(config.muted)] = 0
    return scaling, sample


def _bounded(encoding: Encoding, config: Config) -> Host:
    """The numbers that are not followed far past the training rows."""
    first = 0 if config.loss.link == "exp" else len(encoding.numeric)  # the rest are dates' waves
    return np.arange(first, len(encoding.numeric) + len(encoding.cycles.sources))
