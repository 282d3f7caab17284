"""Extending a model's encoding to what new rows bring, while each old input stays as it was."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from gpunn.backend.device import Host
from gpunn.backend.pool import Pool
from gpunn.tables.encoding import Encoding
from gpunn.tables.fitting import fit_columns, level_counts
from gpunn.tables.frames import is_frame
from gpunn.tables.intake import Table
from gpunn.tables.scaling import Scaling

_WIDER = 100  # A number whose spread has grown so many times was as good as constant.


def with_new_columns_and_levels(
    old: Encoding, table: Table, rows: Host, rng: np.random.Generator, pool: Pool
) -> Encoding:
    """A column that was left out may now hold something, and a category may have new levels."""
    if not (old.scaling and is_frame(table)):
        return old
    columns = list(old.columns)
    for index, column in enumerate(columns):
        if column.levels:
            columns[index] = column.with_new_levels(level_counts(table, rows, index, pool))
    if unused := [index for index, column in enumerate(columns) if column.is_unused]:
        again = fit_columns(table.iloc[:, unused], rows, rng, pool, encodes=True, dtype=old.dtype)
        for index, column in zip(unused, again.columns):
            columns[index] = column
    statistics = list(old.statistics)
    for index, statistic in enumerate(statistics):
        if columns[statistic.column].kind == "category":
            statistics[index] = statistic.with_levels(len(columns[statistic.column].levels))
    new = replace(old, columns=columns, statistics=statistics)
    places = _places(_number_names(old), _number_names(new))
    return replace(new, scaling=_moved(old.scaling, places, len(_number_names(new))))


def with_new_spreads(old: Scaling, fresh: Scaling) -> Scaling:
    """A number that was constant may now vary, and one that was always there may be missing."""
    now_varies = (fresh.factor != 0) & ((old.factor == 0) | (old.factor > _WIDER * fresh.factor))
    return replace(
        old,
        centre=np.where(now_varies, fresh.centre, old.centre),
        factor=np.where(now_varies, fresh.factor, old.factor),
        flagged=np.union1d(old.flagged, fresh.flagged),
    )


def old_inputs(old: Encoding, new: Encoding) -> Host:
    """For each of the new encoding's inputs, its place among the old one's, or -1 if it is new."""
    return _places(_input_names(new), _input_names(old))


def _places(names: list[Hashable], among: list[Hashable]) -> Host:
    places = {name: place for place, name in enumerate(among)}
    return np.array([places.get(name, -1) for name in names], np.int64)


def _number_names(encoding: Encoding) -> list[Hashable]:
    """A name for each number and date, and then for each date's sines and cosines."""
    columns = [*encoding.numeric, *(encoding.numeric[at] for at in encoding.cycles.sources)]
    return _numbered("number", columns)


def _input_names(encoding: Encoding) -> list[Hashable]:
    """A name for each input. Two encodings' inputs have equal names if they have equal values."""
    numbers, scaling = _number_names(encoding), encoding.scaling
    if scaling is None:
        return numbers
    numbers = list(zip(numbers, scaling.factor.tolist()))
    names = list(numbers)
    for kind in "flagged", "marked", "ramped", "tailed":
        names += _numbered(kind, [numbers[at] for at in getattr(scaling, kind)])
    first_statistic = encoding.width - sum(statistic.width for statistic in encoding.statistics)
    sources = encoding.sources.tolist()
    names += _numbered("level", sources[scaling.width : first_statistic])
    return names + _numbered("statistic", sources[first_statistic:])


def _numbered(kind: str, sources: list[Hashable] | list[int]) -> list[Hashable]:
    """Make the sources unique, by pairing each with how many times it has come before."""
    seen: dict[Hashable, int] = {}
    names: list[Hashable] = []
    for source in sources:
        seen[source] = seen.get(source, -1) + 1
        names.append((kind, source, seen[source]))
    return names


def _moved(scaling: Scaling, places: Host, count: int) -> Scaling:
    """Move its columns to these places, among `count` columns. The others count as constant."""
    centre, factor = np.zeros(count), np.zeros(count)
    centre[places], factor[places] = scaling.centre, scaling.factor
    kinds = "flagged", "marked", "ramped", "tailed", "logged", "limited"
    columns: dict[str, Host] = {kind: places[getattr(scaling, kind)] for kind in kinds}
    return replace(scaling, centre=centre, factor=factor, **columns)  # type: ignore[arg-type]
