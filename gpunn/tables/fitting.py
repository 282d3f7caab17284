"""The targets and the encoding, fitted on rows pooled from every rank."""

import warnings
from dataclasses import replace

import numpy as np

from gpunn.backend.device import Host, device_of, to_host
from gpunn.backend.ranks import Ranks
from gpunn.errors import GpunnWarning
from gpunn.tables.encoding import Encoding
from gpunn.tables.frames import column_labels, is_frame
from gpunn.tables.intake import Table, place, take_rows
from gpunn.tables.names import listed
from gpunn.tables.raw_targets import RawTargets
from gpunn.tables.targets import Targets
from gpunn.tables.tasks import Task

_SAMPLE_CELLS = 2**21  # medians and levels are settled long before this many
_RARE_VALUES = 100
_SHARED_TARGETS = 10**6  # rows of y that a rank shows the others


def fit_targets(raw: RawTargets, task: Task | None, ranks: Ranks) -> Targets:
    if ranks.size == 1:
        return Targets.fit(raw, task)
    values = raw.values
    if len(values) > _SHARED_TARGETS:
        distinct = np.unique(values, axis=0)[:_SHARED_TARGETS]
        values = np.concatenate([values[:_SHARED_TARGETS], distinct])
    ranks.require_same(
        {"columns or types of y": (values.shape[1], values.dtype.kind == "U", raw.names)}
    )
    is_categorical = any(ranks.gather(raw.is_categorical))
    values = np.concatenate(ranks.gather(values))
    return Targets.fit(replace(raw, values=values, is_categorical=is_categorical), task)


def fit_encoding(
    table: Table, rows: Host, rng: np.random.Generator, ranks: Ranks, *, prepares: bool, dtype: str
) -> Encoding:
    wanted = max(1000, _SAMPLE_CELLS // table.shape[1]) if prepares else 1
    if is_frame(table):
        wanted = max(wanted, 1000)  # enough to tell what each column holds
    ranks.require_same({"columns of X": (is_frame(table), table.shape[1], column_labels(table))})
    share = wanted / sum(ranks.gather(len(rows)))
    every_row = rows
    if share < 1:
        rows = rows[np.sort(rng.choice(len(rows), max(1, int(share * len(rows))), replace=False))]
        if is_frame(table):
            rows = _with_a_value_of_each(table, rows, every_row)
    with device_of(table).current():
        sample, numbers = take_rows(table, rows), ranks.gather(rows)
        if ranks.size > 1:
            sample = _pooled_samples(ranks.gather(sample if is_frame(sample) else to_host(sample)))

        def locate(row: int, column: int) -> str:
            rank = int(np.searchsorted(np.cumsum([len(n) for n in numbers]), row, "right"))
            where = place(table, int(np.concatenate(numbers)[row]), column)
            return where if ranks.size == 1 else f"rank {rank}, {where}"

        encoding = Encoding.fit(sample, locate, prepares=prepares, dtype=dtype)
        _warn_of_unused(encoding)
        scaling = encoding.scaling
        if share >= 1 or scaling is None or scaling.factor.all():
            return encoding
        # A column that is constant in the sample may be a rare flag, which must not be lost.
        reach = np.max(ranks.gather(encoding.reach(table, every_row, scaling.centre)), axis=0)
        factor = np.divide(
            1, reach, out=scaling.factor.copy(), where=(scaling.factor == 0) & (reach > 0)
        )
        return replace(encoding, scaling=replace(scaling, factor=factor))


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


def _warn_of_unused(encoding: Encoding) -> None:
    if unused := [name for name, c in zip(encoding.labels, encoding.columns) if c.is_unused]:
        message = (
            f"Left out of training, as empty or as text whose values hardly repeat: "
            f"{listed(unused)}. If that is amounts or dates, convert it; if an id, drop it."
        )
        warnings.warn(message, GpunnWarning, stacklevel=6)
