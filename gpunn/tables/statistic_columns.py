"""Which columns may get target statistics."""

import numpy as np

from gpunn.backend.device import Host
from gpunn.tables.anonymity import LEAST_COUNT
from gpunn.tables.encoding import Encoding
from gpunn.tables.factors import ROWS_PER_LEVEL
from gpunn.tables.levels import FEW_LEVELS

FEW_VALUES = 16  # A network learns so many values of a number without help.
_ROWS_PER_VALUE = 100  # A number whose values are this common may act as a category.
_MOST_REPEATING_NUMBERS = 64  # With more such columns, the rows are images or signals.
_FEW_IDS = 100  # Whole numbers with no more values than this are amounts.
_MOST_ID_COLUMNS = 3

# Some columns' levels, by column. A number's are its sorted values. A category's array is empty,
# since the encoding has its levels.
Levels = dict[int, Host]


def level_count(encoding: Encoding, levels: Levels, column: int) -> int:
    return len(levels[column]) or len(encoding.columns[column].levels)


def large_categories(encoding: Encoding) -> Levels:
    """The categories that have too many levels for each to have an input."""
    columns = enumerate(encoding.columns)
    return {index: np.zeros(0) for index, column in columns if len(column.levels) > FEW_LEVELS}


def repeating_numbers(encoding: Encoding, sample: Host, rows: int) -> Levels:
    """The numbers that may be codes. `sample` has the numbers of some of the `rows` rows."""
    found: Levels = {}
    for index, cells in zip(encoding.numeric, sample.T):
        values = np.unique(cells[~np.isnan(cells)])
        most_values = min(rows / _ROWS_PER_VALUE, len(cells) / 4)
        if encoding.columns[index].kind == "number" and FEW_VALUES < len(values) < most_values:
            found[index] = values
    return found if len(found) <= _MOST_REPEATING_NUMBERS else {}


def likely_ids(encoding: Encoding, sample: Host, rows: int) -> Levels:
    """The few categories or whole numbers with the most levels, if those repeat often enough."""
    found = large_categories(encoding)
    for index, cells in zip(encoding.numeric, sample.T):
        has_fractions = np.nan_to_num(cells % 1).any()
        if encoding.columns[index].kind != "number" or has_fractions:
            continue
        values, counts = np.unique(cells[~np.isnan(cells)], return_counts=True)
        common = values[counts >= LEAST_COUNT]
        if len(common) > _FEW_IDS:
            found[index] = common
    sizes = {column: level_count(encoding, found, column) for column in found}
    repeated = [column for column, size in sizes.items() if ROWS_PER_LEVEL * size <= rows]
    largest_first = sorted(repeated, key=lambda column: -sizes[column])
    return {column: found[column] for column in largest_first[:_MOST_ID_COLUMNS]}
