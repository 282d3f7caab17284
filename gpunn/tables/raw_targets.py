"""A user's `y`, checked."""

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

_LONG_LABEL = 64  # characters


@dataclass(frozen=True)
class RawTargets:
    """Targets in the user's own terms, with no infinite cell. Only numbers in one of several
    columns may be missing, as NaN.
    """

    values: Host  # (rows, columns) of numbers, booleans or text
    is_flat: bool  # given as 1-D
    is_categorical: bool
    source: Any  # as given, to name places by

    @classmethod
    def of(cls, y: Any, X: Any, rows: int, name: str = "y") -> "RawTargets":
        check_row_order(X, y, name)
        source = as_array_or_frame(y, name)
        is_flat = source.ndim == 1 or (is_frame(source) and len(getattr(y, "shape", ())) == 1)
        is_flat = (is_flat or is_instance(y, "pyarrow", "Array", "ChunkedArray")) and (
            source.shape[1:] in ((), (1,))
        )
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
        """A lone column that pandas numbered has no name to go by."""
        is_single = self.values.shape[1] == 1
        return column_names(self.source) if is_single else column_labels(self.source)

    @property
    def is_text(self) -> bool:
        return self.values.dtype.kind in "UO"

    @property
    def gaps(self) -> Host:
        return np.asarray(self.values != self.values)

    def refuse(self, bad: Host, reason: str) -> None:
        """Raise for the first cell that `bad` marks, if there is one."""
        if bad.any():
            row, column = np.argwhere(bad)[0].tolist()
            value = self.values.item(row, column)
            raise InputError(
                f"The target at {_place(self.source, row, column)} is {value!r}, {reason}"
            )


def _place(source: Any, row: int, column: int) -> str:
    is_plain = source.ndim == 1 or (source.shape[1] == 1 and not column_names(source))
    return place(source, row, None if is_plain else column)


def _plain(cell: Any) -> Any:
    """Money as a float, and the intervals of pandas.cut as text."""
    if isinstance(cell, Decimal):
        return float(cell)
    return str(cell) if is_instance(cell, "pandas", "Interval") else cell


def _checked(values: Host, source: Any, name: str) -> Host:
    def refuse(bad: Host, reason: str) -> None:
        if bad.any():
            row, column = np.argwhere(bad)[0].tolist()
            raise InputError(f"{name} at {_place(source, row, column)} {reason}")

    missing = "is missing. Give that row a target, or drop it."
    if values.dtype.kind in "OT":
        import pandas as pd

        values = values.astype(object)
        gaps = pd.isna(values)
        if values.shape[1] == 1 or any(isinstance(cell, str) for cell in values.flat):
            refuse(gaps, missing)
        values[gaps] = np.nan
        values = np.frompyfunc(_plain, 1, 1)(values)
        is_text = np.frompyfunc(lambda cell: isinstance(cell, str), 1, 1)(values).astype(bool)
        if is_text.any():
            refuse(~is_text, "is not text, unlike other targets. Give them all one type.")
            # NumPy's own text gives every row the room of the longest.
            return np.asarray(values, object if max(map(len, values.flat)) > _LONG_LABEL else str)
        if not all(isinstance(cell, Real | np.bool_) for cell in values.flat):
            raise InputError(f"{name} must hold numbers, booleans or text. Convert it to one.")
        values = _with_one_dtype(values)
    if values.dtype.kind not in "biufU":
        raise InputError(
            f"{name} must hold numbers of at most 64 bits, booleans or text, not {values.dtype}."
        )
    if values.dtype.kind == "f":
        if values.shape[1] == 1:
            refuse(np.isnan(values), missing)
        refuse(np.isinf(values), "is infinite. Replace it with a finite number, or drop the row.")
    return values if values.dtype.isnative else values.astype(values.dtype.newbyteorder())


def _with_one_dtype(cells: Host) -> Host:
    values = np.array(cells.tolist()).reshape(cells.shape)
    if (
        values.size
        and values.dtype.kind == "f"
        and all(isinstance(c, Integral) for c in cells.flat)
    ):
        return cells.astype(np.uint64) if values.min() >= 0 else cells  # too long for int64
    return values
