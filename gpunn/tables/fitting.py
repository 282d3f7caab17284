"""The targets and the encoding, fitted on rows pooled from every rank."""

import warnings
from collections import Counter
from dataclasses import replace

import numpy as np

from gpunn.backend.arrays import is_sparse
from gpunn.backend.device import Host, device_of, to_host
from gpunn.backend.ranks import Ranks
from gpunn.errors import GpunnWarning, InputError
from gpunn.tables.anonymity import rounded_up
from gpunn.tables.columns import count_names
from gpunn.tables.encoding import Encoding
from gpunn.tables.frames import column_labels, is_frame
from gpunn.tables.intake import Table, place, take_rows
from gpunn.tables.levels import MAX_LEVELS
from gpunn.tables.names import listed
from gpunn.tables.raw_targets import RawTargets
from gpunn.tables.scaling import Scaling
from gpunn.tables.targets import MOST_CLASSES, Targets
from gpunn.tables.tasks import Task

_SAMPLE_CELLS = 2**21  # medians and levels are settled long before this many
_RARE_VALUES = 100
_SHARED_TARGETS = 10**6  # rows of y, from all ranks, that settle the task


def fit_targets(raw: RawTargets, task: Task | None, ranks: Ranks) -> Targets:
    if ranks.size == 1:
        return Targets.fit(raw, task)
    values = raw.values
    ranks.require_same({"columns or types of y": (values.shape[1], raw.is_text, raw.names)})
    is_categorical = any(ranks.gather(raw.is_categorical))
    every = sum(ranks.gather(len(values))) // _SHARED_TARGETS
    sample = np.concatenate(ranks.gather(values[:: max(1, every)]))
    if every > 1:  # a sample may miss a rare class, or the only rows that have some output
        rare = _distinct(values if values.shape[1] == 1 else values[raw.gaps.argmin(axis=0)])
        sample = np.concatenate([sample, ranks.fold(rare, _distinct)])
    return Targets.fit(replace(raw, values=sample, is_categorical=is_categorical), task)


def _distinct(*parts: Host) -> Host:
    """Enough of the distinct rows to tell that they are too many to be classes."""
    rows = np.concatenate(parts)
    distinct: Host = np.unique(rows)[:, None] if rows.shape[1] == 1 else np.unique(rows, axis=0)
    return distinct[: MOST_CLASSES + 1]


def fit_columns(
    table: Table, rows: Host, rng: np.random.Generator, ranks: Ranks, *, prepares: bool, dtype: str
) -> Encoding:
    """What each column holds, which is the same for every recipe that encodes."""
    ranks.require_same({"columns of X": (is_frame(table), table.shape[1], column_labels(table))})
    wanted = _sample_size(table) if prepares else 1000 if is_frame(table) else 1
    wanted = 1 if is_sparse(table) else wanted  # it can hold nothing but numbers
    picked = _sample(table, rows, wanted, rng, ranks)
    sample, numbers = take_rows(table, picked), ranks.gather(picked)
    if ranks.size > 1:
        sample = _pooled_samples(ranks.gather(sample if is_frame(sample) else to_host(sample)))

    def locate(row: int, column: int) -> str:
        rank = int(np.searchsorted(np.cumsum([len(n) for n in numbers]), row, "right"))
        where = place(table, int(np.concatenate(numbers)[row]), column)
        return where if ranks.size == 1 else f"rank {rank}, {where}"

    encoding = Encoding.fit(sample, locate, prepares=prepares, dtype=dtype)
    if is_frame(table) and any(ranks.gather(len(picked) < len(rows))):
        return with_levels_of(encoding, table, rows, ranks)  # a sample misses rare levels
    return encoding


def sample_numbers(
    encoding: Encoding, table: Table, rows: Host, rng: np.random.Generator, ranks: Ranks
) -> Host:
    picked = _sample(table, rows, _sample_size(table), rng, ranks)
    own = np.concatenate([to_host(part) for part in encoding.numbers_of(table, picked)])
    return np.concatenate(ranks.gather(own))


def with_rare_flags(
    scaling: Scaling, encoding: Encoding, table: Table, rows: Host, ranks: Ranks
) -> Scaling:
    """A column that was constant in a sample may be a rare flag, which must not be lost."""
    reach = np.zeros_like(scaling.centre)
    for numbers in encoding.numbers_of(table, rows):
        device = device_of(numbers)
        xp, distances = device.xp, numbers - device.put(scaling.centre)
        distances = xp.where(xp.isnan(distances), 0.0, xp.abs(distances))
        reach = np.maximum(reach, to_host(xp.max(distances, axis=0)))
    reach = ranks.fold(reach, np.maximum)
    reach = rounded_up(reach, reach)
    is_lost = (scaling.factor == 0) & (reach > 0)
    is_lost[len(encoding.numeric) :] = False  # a date's waves are no flags
    is_lost[: len(encoding.id_levels)] = False
    return replace(scaling, factor=np.divide(1, reach, out=scaling.factor.copy(), where=is_lost))


def _sample_size(table: Table) -> int:
    return int(max(1000, _SAMPLE_CELLS // table.shape[1]))


def _sample(table: Table, rows: Host, wanted: int, rng: np.random.Generator, ranks: Ranks) -> Host:
    share = wanted / sum(ranks.gather(len(rows)))
    if share >= 1:
        return rows
    picked = rows[np.sort(rng.choice(len(rows), max(1, int(share * len(rows))), replace=False))]
    return _with_a_value_of_each(table, picked, rows) if is_frame(table) else picked


def with_levels_of(
    encoding: Encoding,
    frame: Table,
    rows: Host,
    ranks: Ranks,
    *,
    keeps_rare: bool = False,
    only_hashed: bool = False,
) -> Encoding:
    """With each category's levels counted again, in these rows."""
    columns = [
        column.with_levels(names_in(frame, rows, index, ranks), keeps_rare=keeps_rare)
        if column.kind == "category" and (column.one_hot is not None or not only_hashed)
        else column
        for index, column in enumerate(encoding.columns)
    ]
    return replace(encoding, columns=columns)


def names_in(frame: Table, rows: Host, column: int, ranks: Ranks) -> Counter[str]:
    return ranks.fold(count_names(frame.iloc[rows, column]), _commonest)


def _commonest(ours: Counter[str], theirs: Counter[str]) -> Counter[str]:
    both = ours + theirs
    return both if len(both) <= 2 * MAX_LEVELS else Counter(dict(both.most_common(2 * MAX_LEVELS)))


def _pooled_samples(samples: list[Table]) -> Table:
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


def check_usable(encoding: Encoding) -> None:
    if not encoding.width:
        raise InputError("X has nothing to learn from: no value in it ever repeats.")
    if unused := [name for name, c in zip(encoding.labels, encoding.columns) if c.is_unused]:
        message = (
            f"Left out of training, as empty or as text whose values hardly repeat: "
            f"{listed(unused)}. If that is amounts or dates, convert it; if an id, drop it."
        )
        warnings.warn(message, GpunnWarning, stacklevel=5)
