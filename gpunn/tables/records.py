"""A few rows, read cell by cell. A web service asks for little else, and pandas is slow to start.

This knows only plain cells under the very names that training saw. All else, and every fault, is
left to the way that whole tables take.
"""

import datetime
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpunn.backend.device import Host, is_instance
from gpunn.tables.columns import Column
from gpunn.tables.encoding import MANY_ROWS, Encoding
from gpunn.tables.frames import column_labels, is_frame
from gpunn.tables.levels import name_of
from gpunn.tables.numerals import LARGEST_EXACT

_FLOAT64 = {float, np.float64}
_BOOLEANS = {bool, np.bool_}
_NUMBERS = _FLOAT64 | _BOOLEANS | {int, np.float32, np.int8, np.int16, np.int32, np.int64}
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d:\d\d(\.\d{1,6})?(Z|[+-]\d\d:\d\d)?)?")
_START = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)


class Records(NamedTuple):
    numbers: Host  # (rows, columns), as `Encoding.assemble` takes these two
    codes: Host
    is_float64: bool  # as the same rows would be in a frame


def read_records(encoding: Encoding, X: Any) -> Records | None:
    if encoding.id_levels or not (encoding.names and encoding.scaling):
        return None
    rows, dtypes = _by_name(X)
    if not rows:
        return None
    numbers, codes, is_float64 = [], [], False
    try:
        for name, column in zip(encoding.names, encoding.columns):
            dtype, cells = dtypes.get(name), [row[name] for row in rows]
            if len(cells) > 1 and len({type(cell) in _BOOLEANS for cell in cells}) > 1:
                return None  # among numbers, True may be a mistake
            for cell in cells:
                is_float64 = is_float64 or _makes_float64(column, cell, dtype)
                if column.kind != "category":
                    numbers.append(_number(column, cell, dtype))
                elif column.levels:
                    codes.append(_code(column, cell, dtype))
                elif np.ndim(cell):
                    return None
    except (KeyError, ValueError, OverflowError):
        return None
    by_row = (
        np.reshape(numbers, (-1, len(rows))).T,
        np.array(codes, np.intp).reshape(-1, len(rows)).T,
    )
    return Records(encoding.cycles.appended(by_row[0].copy()), by_row[1], is_float64)


def _by_name(X: Any) -> tuple[Sequence[Mapping[str, Any]], Mapping[str, Any]]:
    """Each row's cells, and their dtypes if they are a frame's. There are none of other input."""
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
    if dtype is not None:
        if dtype.kind in "biufM":
            return bool(dtype.kind == "f" and dtype.itemsize >= 8)
        return column.kind == "number"
    return type(cell) in _FLOAT64 or (cell is None and column.kind == "number")


def _is_missing(cell: Any) -> bool:
    return cell is None or (type(cell) in _FLOAT64 and cell != cell)


def _number(column: Column, cell: Any, dtype: Any) -> float:
    if _is_missing(cell):
        return math.nan
    if column.spelling.missing:
        raise ValueError
    if column.kind == "date":
        return _seconds(column, cell)
    is_plain = type(cell) in _NUMBERS and (dtype is None or dtype.kind in "biuf")
    if not (is_plain and abs(number := float(cell)) <= LARGEST_EXACT):
        raise ValueError
    return number


def _seconds(column: Column, cell: Any) -> float:
    if type(cell) is str and _ISO_DATE.fullmatch(cell):
        cell = datetime.datetime.fromisoformat(cell)
    if not isinstance(cell, datetime.datetime) or cell != cell:
        raise ValueError
    if column.spelling.zoned != (cell.tzinfo is not None):
        raise ValueError
    return ((cell if cell.tzinfo else cell.replace(tzinfo=datetime.UTC)) - _START).total_seconds()


def _code(column: Column, cell: Any, dtype: Any) -> int:
    if _is_missing(cell):
        return -1
    # A float may be a long id that has lost digits, or a float32 with a spelling of its own.
    if not isinstance(cell, str | int | np.integer):
        raise ValueError
    return column.code(name_of(cell), column.is_exact_for(dtype))
