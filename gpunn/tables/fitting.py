"""Fitting the targets and the encoding, on a sample of the rows where that is enough."""

from collections import Counter
from dataclasses import replace

import numpy as np

from gpunn.backend.arrays import is_sparse
from gpunn.backend.device import Host, device_of, to_host
from gpunn.backend.pool import Pool
from gpunn.errors import InputError, warn
from gpunn.tables.anonymity import rounded_up
from gpunn.tables.columns import count_names
from gpunn.tables.encoding import Encoding
from gpunn.tables.frames import is_frame
from gpunn.tables.intake import Table, place, take_rows
from gpunn.tables.levels import MAX_LEVELS
from gpunn.tables.names import listed
from gpunn.tables.raw_targets import RawTargets
from gpunn.tables.scaling import Scaling
from gpunn.tables.targets import MOST_CLASSES, Targets
from gpunn.tables.tasks import Task

_SAMPLE_CELLS = 2**21  # Medians and levels are settled long before this many.
_LEAST_SAMPLE_ROWS = 1000
_RARE_VALUES = 100  # So many are added to a sample that has none of a column's values.
_POOLED_TARGETS = 10**6  # So many rows of y settle the task.


def fit_targets(raw: RawTargets, task: Task | None, pool: Pool) -> Targets:
    if not pool.is_shared:
        return Targets.fit(raw, task)
    values = raw.values
    (sample,) = pool.sample(values, most=_POOLED_TARGETS)
    if len(sample) < pool.count(values):
        # A sample may miss a rare class, or the only rows that have some output.
        rare = values if values.shape[1] == 1 else values[raw.gaps.argmin(axis=0)]
        sample = np.concatenate([sample, pool.reduce(_distinct(rare), _distinct)])
    is_categorical = pool.any(raw.is_categorical)
    return Targets.fit(replace(raw, values=sample, is_categorical=is_categorical), task)


def fit_columns(
    table: Table, rows: Host, rng: np.random.Generator, pool: Pool, *, encodes: bool, dtype: str
) -> Encoding:
    """Find what each column holds. The answer is the same for every recipe that encodes."""
    if encodes and not is_sparse(table):
        wanted = _sample_size(table)
    else:  # Only a frame can hold anything but numbers.
        wanted = _LEAST_SAMPLE_ROWS if is_frame(table) else 1
    picked = _sample_rows(table, rows, wanted, rng, pool)
    picked_by_process = pool.gather(picked)

    def locate(row: int, column: int) -> str:
        ends = np.cumsum(list(map(len, picked_by_process)))
        process = int(np.searchsorted(ends, row, "right"))
        row_in_table = int(np.concatenate(picked_by_process)[row])
        return pool.locate(process, place(table, row_in_table, column))

    sample = _concatenated(take_rows(table, picked), pool)
    encoding = Encoding.fit(sample, locate, encodes=encodes, dtype=dtype)
    if is_frame(table) and pool.any(len(picked) < len(rows)):  # A sample misses rare levels.
        return with_levels_of(encoding, table, rows, pool)
    return encoding


def sample_numbers(
    encoding: Encoding, table: Table, rows: Host, rng: np.random.Generator, pool: Pool
) -> Host:
    """The unscaled number and date columns of a sample of these rows, on the host."""
    picked = _sample_rows(table, rows, _sample_size(table), rng, pool)
    parts = [to_host(part) for part in encoding.numbers_of(table, picked)]
    return pool.concatenate(np.concatenate(parts))


def with_rare_flags(
    scaling: Scaling, encoding: Encoding, table: Table, rows: Host, pool: Pool
) -> Scaling:
    """Scale the columns that were constant in the sample, but vary in some of the other rows."""
    farthest = np.zeros_like(scaling.centre)
    for numbers in encoding.numbers_of(table, rows):
        device = device_of(numbers)
        xp = device.xp
        differences = numbers - device.put(scaling.centre)
        distances = xp.where(xp.isnan(differences), 0.0, xp.abs(differences))
        farthest = np.maximum(farthest, to_host(xp.max(distances, axis=0)))
    farthest = pool.reduce(farthest, np.maximum)
    farthest = rounded_up(farthest, farthest)
    is_flag = (scaling.factor == 0) & (farthest > 0)
    is_flag[len(encoding.numeric) :] = False  # These are the dates' sines and cosines.
    is_flag[: len(encoding.id_levels)] = False
    factor = np.divide(1, farthest, out=scaling.factor.copy(), where=is_flag)
    return replace(scaling, factor=factor)


def with_levels_of(
    encoding: Encoding,
    frame: Table,
    rows: Host,
    pool: Pool,
    *,
    keeps_rare: bool = False,
    only_hashed: bool = False,
) -> Encoding:
    """Count each category's levels again, in these rows."""
    columns = list(encoding.columns)
    for index, column in enumerate(columns):
        if column.kind != "category" or (only_hashed and column.one_hot is None):
            continue
        counts = level_counts(frame, rows, index, pool)
        columns[index] = column.with_levels(counts, keeps_rare=keeps_rare)
    return replace(encoding, columns=columns)


def level_counts(frame: Table, rows: Host, column: int, pool: Pool) -> Counter[str]:
    return pool.reduce(count_names(frame.iloc[rows, column]), _commonest)


def check_usable(encoding: Encoding) -> None:
    if not encoding.width:
        raise InputError("X has nothing to learn from: no value in it ever repeats.")
    named = zip(encoding.labels, encoding.columns)
    if unused := [name for name, column in named if column.is_unused]:
        message = (
            f"Left out of training, as empty or as text whose values hardly repeat: "
            f"{listed(unused)}. If that is amounts or dates, convert it; if an id, drop it."
        )
        warn(message)


def _distinct(*parts: Host) -> Host:
    """The distinct rows, or just enough of them to tell that they are too many to be classes."""
    rows = np.concatenate(parts)
    distinct: Host = np.unique(rows)[:, None] if rows.shape[1] == 1 else np.unique(rows, axis=0)
    return distinct[: MOST_CLASSES + 1]


def _commonest(ours: Counter[str], theirs: Counter[str]) -> Counter[str]:
    both = ours + theirs
    if len(both) <= 2 * MAX_LEVELS:
        return both
    return Counter(dict(both.most_common(2 * MAX_LEVELS)))


def _sample_size(table: Table) -> int:
    return int(max(_LEAST_SAMPLE_ROWS, _SAMPLE_CELLS // table.shape[1]))


def _sample_rows(
    table: Table, rows: Host, wanted: int, rng: np.random.Generator, pool: Pool
) -> Host:
    share = wanted / pool.count(rows)
    if share >= 1:
        return rows
    count = max(1, int(share * len(rows)))
    picked = rows[np.sort(rng.choice(len(rows), count, replace=False))]
    return _with_values_of_each_column(table, picked, rows) if is_frame(table) else picked


def _with_values_of_each_column(frame: Table, picked: Host, rows: Host) -> Host:
    """Add rows to a sample, so that a column that is rarely filled is not taken to be empty."""
    for index in np.flatnonzero(frame.iloc[picked].isna().all()):
        is_filled = frame.iloc[:, index].notna().to_numpy()[rows]
        picked = np.union1d(picked, rows[is_filled][:_RARE_VALUES])
    return picked


def _concatenated(sample: Table, pool: Pool) -> Table:
    if not pool.is_shared:
        return sample
    if not is_frame(sample):
        return pool.concatenate(to_host(sample))
    import pandas as pd

    frames = pool.gather(sample)
    # pandas forgets that a column is categorical when the frames' categories differ.
    categorical = {name for frame in frames for name in frame.select_dtypes("category")}
    return pd.concat(frames, ignore_index=True).astype(dict.fromkeys(categorical, "category"))
