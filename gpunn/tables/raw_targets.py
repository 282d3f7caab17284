"""Checking a user's `y`, before it is encoded."""

from dataclasses import dataclass
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

import numpy as np

from gpunn.backend.arrays import is_sparse
from gpunn.backend.device import Host, is_instance, to_host
from gpunn.errors import InputError
from gpunn.tables.frames import column_labels, is_frame
from gpunn.tables.intake import as_array_or_frame, check_row_order, place
from gpunn.tables.names import column_names

# NumPy's text dtype gives every row the room of the longest, so longer labels stay objects.
_LONG_LABEL = 64  # characters
_MISSING = "is missing. Give that row a target, or drop it."


@dataclass(frozen=True)
class RawTargets:
    """Targets as the user gave them, with no infinite cell.

    Only numbers may be missing, as NaN, and only if there are several columns.
    """

    values: Host  # (rows, columns) of numbers, booleans or text
    is_flat: bool  # whether `y` had one dimension
    is_categorical: bool
    source: Any  # `y` as an array or a frame, which messages name cells by

    @classmethod
    def of(cls, y: Any, X: Any, rows: int, name: str = "y") -> "RawTargets":
        check_row_order(X, y, name)
        source = as_array_or_frame(y, name)
        is_flat = _is_flat(y, source)
        is_categorical = False
        if is_frame(source):
            is_categorical = any(dtype.name == "category" for dtype in source.dtypes)
            values = source.to_numpy(object if is_categorical else None)
        else:
            values = source.toarray() if is_sparse(source) else to_host(source)
        if values.ndim not in (1, 2) or len(values) != rows or 0 in values.shape[1:]:
            shape = values.shape[:1] if is_flat else values.shape
            raise InputError(
                f"{name} must have one target, or one row of targets, for each of {rows:,} "
                f"rows of inputs, but its shape is {shape}."
            )
        values = values[:, None] if values.ndim == 1 else values
        return cls(_checked(values, source, name), is_flat, is_categorical, source)

    @property
    def names(self) -> list[str] | None:
        """The columns' labels. A single column that pandas numbered 0 counts as unnamed."""
        is_single = self.values.shape[1] == 1
        return column_names(self.source) if is_single else column_labels(self.source)

    @property
    def is_text(self) -> bool:
        return self.values.dtype.kind in "UO"

    @property
    def gaps(self) -> Host:
        """Whether each cell is NaN."""
        return np.asarray(self.values != self.values)

    def refuse(self, bad: Host, reason: str) -> None:
        """Raise for the first cell that `bad` marks, if there is one."""
        if bad.any():
            row, column = np.argwhere(bad)[0].tolist()
            value = self.values.item(row, column)
            raise InputError(
                f"The target at {_place(self.source, row, column)} is {value!r}, {reason}"
            )


def _is_flat(y: Any, source: Any) -> bool:
    """`source` is `y` after conversion, which turns a Series or the like into a frame."""
    if source.ndim == 1:
        return True
    was_series = is_frame(source) and len(getattr(y, "shape", ())) == 1
    was_arrow_array = is_instance(y, "pyarrow", "Array", "ChunkedArray")
    return bool((was_series or was_arrow_array) and source.shape[1:] == (1,))


def _place(source: Any, row: int, column: int) -> str:
    is_unnamed = source.ndim == 1 or (source.shape[1] == 1 and not column_names(source))
    return place(source, row, None if is_unnamed else column)


def _refuse(bad: Host, source: Any, name: str, reason: str) -> None:
    if bad.any():
        row, column = np.argwhere(bad)[0].tolist()
        raise InputError(f"{name} at {_place(source, row, column)} {reason}")


def _checked(values: Host, source: Any, name: str) -> Host:
    if values.dtype.kind in "OT":
        values = _converted_objects(values.astype(object), source, name)
        if _holds_long_labels(values):
            return values
    if values.dtype.kind not in "biufU":
        raise InputError(
            f"{name} must hold numbers of at most 64 bits, booleans or text, not {values.dtype}."
        )
    if values.dtype.kind == "f":
        if values.shape[1] == 1:
            _refuse(np.isnan(values), source, name, _MISSING)
        reason = "is infinite. Replace it with a finite number, or drop the row."
        _refuse(np.isinf(values), source, name, reason)
    return values if values.dtype.isnative else values.astype(values.dtype.newbyteorder())


def _converted_objects(cells: Host, source: Any, name: str) -> Host:
    """Convert objects to text or to numbers. Refuse a mixture."""
    import pandas as pd

    gaps = pd.isna(cells)
    if cells.shape[1] == 1 or any(isinstance(cell, str) for cell in cells.flat):
        _refuse(gaps, source, name, _MISSING)
    cells[gaps] = np.nan
    cells = np.frompyfunc(_plain, 1, 1)(cells)
    is_text = np.frompyfunc(lambda cell: isinstance(cell, str), 1, 1)(cells).astype(bool)
    if is_text.any():
        reason = "is not text, unlike other targets. Give them all one type."
        _refuse(~is_text, source, name, reason)
        return np.asarray(cells, object if max(map(len, cells.flat)) > _LONG_LABEL else str)
    if not all(isinstance(cell, Real | np.bool_) for cell in cells.flat):
        raise InputError(f"{name} must hold numbers, booleans or text. Convert it to one.")
    return _with_one_dtype(cells)


def _holds_long_labels(values: Host) -> bool:
    return values.dtype == object and isinstance(values.flat[0], str)


def _plain(cell: Any) -> Any:
    """Convert a Decimal to a float, and an interval from pandas.cut to text."""
    if isinstance(cell, Decimal):
        return float(cell)
    return str(cell) if is_instance(cell, "pandas", "Interval") else cell


def _with_one_dtype(cells: Host) -> Host:
    values = np.array(cells.tolist()).reshape(cells.shape)
    became_floats = values.size and values.dtype.kind == "f"
    if became_floats and all(isinstance(cell, Integral) for cell in cells.flat):
        # Some are too large for int64. Beside negative ones, they stay objects and are refused.
        return cells.astype(np.uint64) if values.min() >= 0 else cells
    return values
