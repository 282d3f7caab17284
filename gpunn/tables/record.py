"""One row, read with no frame, since a web service asks for little else.

This knows only plain cells under the very names that training saw. All else, and every fault, is
left to the way that whole tables take.
"""

import datetime
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from gpunn.backend.device import Host, is_instance
from gpunn.tables.columns import Column
from gpunn.tables.encoding import Encoding
from gpunn.tables.frames import column_labels, is_frame
from gpunn.tables.levels import name_of
from gpunn.tables.numerals import LARGEST_EXACT

_FLOAT64 = {float, np.float64}
_NUMBERS = _FLOAT64 | {int, bool, np.bool_, np.float32, np.int8, np.int16, np.int32, np.int64}
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d:\d\d(\.\d{1,6})?(Z|[+-]\d\d:\d\d)?)?")
_START = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)


class Record(NamedTuple):
    numbers: Host  # (1, columns), as `Encoding.assemble` takes these two
    codes: Host
    is_float64: bool  # as the same row would be in a frame


def read_record(encoding: Encoding, X: Any) -> Record | None:
    if encoding.id_levels or not (encoding.names and encoding.scaling):
        return None
    if (named := _by_name(X)) is None:
        return None
    (cells, dtypes), numbers, codes, is_float64 = named, [], [], False
    try:
        for name, column in zip(encoding.names, encoding.columns):
            cell, dtype = cells[name], dtypes.get(name)
            is_float64 |= _makes_float64(column, cell, dtype)
            if column.kind != "category":
                numbers.append(_number(column, cell, dtype))
            elif column.levels:
                codes.append(_code(column, cell, dtype))
            elif np.ndim(cell):
                return None
    except (KeyError, ValueError, OverflowError):
        return None
    return Record(
        encoding.cycles.appended(np.array([numbers])), np.array([codes], np.intp), is_float64
    )


def _by_name(X: Any) -> tuple[Mapping[str, Any], Mapping[str, Any]] | None:
    """The cells, and their dtypes if they are a frame's."""
    X = X[0] if type(X) is list and len(X) == 1 and type(X[0]) is dict else X
    if type(X) is dict:
        return X, {}
    if is_frame(X) and len(X) == 1 and (names := column_labels(X)):
        cells = dict(zip(names, X.iloc[0].tolist()))
        return (cells, dict(zip(names, X.dtypes.tolist()))) if len(cells) == len(names) else None
    if is_instance(X, "pandas", "Series") and len(X) > 1 and X.index.is_unique:
        return dict(zip(X.index.tolist(), X.to_numpy())), {}
    return None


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
    # A frame's row may have turned a whole number or a float32 into a float.
    if not isinstance(cell, str | int | np.integer):
        raise ValueError
    is_exact = column.is_declared and dtype is not None and dtype.name == "category"
    return column.code(name_of(cell), is_exact)
