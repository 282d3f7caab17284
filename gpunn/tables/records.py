"""Reading a few rows cell by cell, for a web service: making a frame would take most of the time.

Only ordinary cells, under the very names that training saw, are read here. Anything else, and
every fault, is left to the code that reads whole tables.
"""

import datetime
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpunn.backend.device import Host, is_instance
from gpunn.tables.columns import Column
from gpunn.tables.dates import datetime_seconds, read_date
from gpunn.tables.encoding import MANY_ROWS, Encoding
from gpunn.tables.frames import column_labels, is_frame
from gpunn.tables.levels import name_of
from gpunn.tables.numerals import LARGEST_EXACT
from gpunn.tables.spelling import UnreadableError, fold

_FLOAT64 = {float, np.float64}
_BOOLEANS = {bool, np.bool_}
_NUMBERS = _FLOAT64 | _BOOLEANS | {int, np.float32, np.int8, np.int16, np.int32, np.int64}


class Records(NamedTuple):
    numbers: Host  # (rows, number and date columns), for `Encoding.assemble`
    codes: Host  # (rows, category columns), likewise
    is_float64: bool  # whether a frame of these rows would have a float64 column


class _UnusualCellError(Exception):
    """The rows must be read as a whole table."""


def read_records(encoding: Encoding, X: Any) -> Records | None:
    """Return None if `X` must be read as a whole table."""
    if encoding.id_levels or not (encoding.names and encoding.scaling):
        return None
    rows, dtypes = _by_name(X)
    if not rows:
        return None
    numbers = []
    codes = []
    is_float64 = False
    try:
        for name, column in zip(encoding.names, encoding.columns):
            dtype = dtypes.get(name)
            cells = [row[name] for row in rows]
            if len(cells) > 1 and len({type(cell) in _BOOLEANS for cell in cells}) > 1:
                return None  # Among numbers, True may be a mistake.
            for cell in cells:
                is_float64 = is_float64 or _makes_float64(column, cell, dtype)
                if column.kind != "category":
                    numbers.append(_number(column, cell, dtype))
                elif column.levels:
                    codes.append(_code(column, cell, dtype))
                elif np.ndim(cell):  # Even an unused column must not hold lists.
                    return None
    except (_UnusualCellError, UnreadableError, KeyError, ValueError, OverflowError):
        return None
    numbers_by_row = np.reshape(numbers, (-1, len(rows))).T.copy()
    codes_by_row = np.array(codes, np.intp).reshape(-1, len(rows)).T
    return Records(encoding.cycles.appended(numbers_by_row), codes_by_row, is_float64)


def _by_name(X: Any) -> tuple[Sequence[Mapping[str, Any]], Mapping[str, Any]]:
    """Return each row's cells by name, and a frame's dtypes. Other input gives no rows."""
    if type(X) is dict:
        return [X], {}
    if type(X) is list and len(X) < MANY_ROWS and all(type(row) is dict for row in X):
        return X, {}
    if is_frame(X) and len(X) < MANY_ROWS and (names := column_labels(X)):
        dtypes = dict(zip(names, X.dtypes.tolist()))
        if len(dtypes) == len(names):
            return [dict(zip(names, row)) for row in X.to_numpy(object).tolist()], dtypes
    if is_instance(X, "pandas", "Series") and len(X) > 1 and X.index.is_unique:
        return [dict(zip(X.index.tolist(), X.to_numpy()))], {}
    return [], {}


def _makes_float64(column: Column, cell: Any, dtype: Any) -> bool:
    if dtype is None:
        return type(cell) in _FLOAT64 or (cell is None and column.kind == "number")
    if dtype.kind in "biufM":
        return bool(dtype.kind == "f" and dtype.itemsize >= 8)
    return column.kind == "number"


def _is_missing(cell: Any) -> bool:
    return cell is None or (type(cell) in _FLOAT64 and math.isnan(cell))


def _number(column: Column, cell: Any, dtype: Any) -> float:
    if _is_missing(cell):
        return math.nan
    if column.spelling.missing:
        raise _UnusualCellError
    if column.kind == "date":
        return _seconds(column, cell)
    if type(cell) not in _NUMBERS or (dtype is not None and dtype.kind not in "biuf"):
        raise _UnusualCellError
    number = float(cell)
    if not abs(number) <= LARGEST_EXACT:  # A float32 NaN fails this too.
        raise _UnusualCellError
    return number


def _seconds(column: Column, cell: Any) -> float:
    zoned = column.spelling.zoned
    if type(cell) is str and zoned is not None:
        return read_date(fold(cell), column.spelling)
    is_moment = isinstance(cell, datetime.datetime) and cell == cell  # NaT is unequal to itself.
    if not is_moment or zoned != (cell.tzinfo is not None):
        raise _UnusualCellError
    return datetime_seconds(cell)


def _code(column: Column, cell: Any, dtype: Any) -> int:
    if _is_missing(cell):
        return -1
    # A float may be a long id that has lost digits, or a float32 with a spelling of its own.
    if not isinstance(cell, str | int | np.integer):
        raise _UnusualCellError
    return column.code(name_of(cell), column.is_exact_for(dtype))
