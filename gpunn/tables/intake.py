"""Users' inputs as one of three kinds of table: a numeric array, a CSR matrix or a pandas frame."""

import mmap
from typing import Any, TypeAlias

import numpy as np
from numpy.ma import MaskedArray

from gpunn.backend.arrays import adopt, is_sparse
from gpunn.backend.device import CPU, Host, device_of, is_instance
from gpunn.errors import InputError
from gpunn.tables.frames import as_frame, as_record, by_position, is_frame, unmasked
from gpunn.tables.names import column_names
from gpunn.tables.numerals import LARGEST_EXACT
from gpunn.tables.spelling import fold

Table: TypeAlias = Any
MAX_ROWS = 2**31 - 1  # Row numbers are int32.
LINES = "line of the file"  # the name of the index of a frame that was read from a file


def as_table(data: Any, name: str = "X") -> Table:
    """Return `data` as a table with a row per example. It is copied only if it must be."""
    table = as_array_or_frame(data, name)
    if table.ndim != 2:
        advice = {
            0: "Pass a table, such as an array, a frame or a list of rows",
            1: "Reshape it to (-1, 1) for one input, or (1, -1) for one example",
        }.get(table.ndim, "Flatten each example, as X.reshape(len(X), -1) does")
        raise InputError(
            f"{name} must have a row per example and a column per input, but its shape is "
            f"{table.shape}. {advice}."
        )
    if not table.shape[1]:
        raise InputError(f"{name} has no columns.")
    if table.shape[0] > MAX_ROWS:
        raise InputError(f"{name} has {table.shape[0]:,} rows; the limit is {MAX_ROWS:,}.")
    return table if is_frame(table) or table.dtype.kind in "biuf" else by_position(table)


def as_array_or_frame(data: Any, name: str) -> Any:
    if type(data) is not np.ndarray or data.dtype.names:
        try:
            if is_sparse(data):
                data = data.tocsr()
            elif (frame := as_frame(data)) is not None:
                return frame
            else:
                data = _converted_array(data, name)
        except InputError:
            raise
        except (TypeError, ValueError, RuntimeError, BufferError) as error:
            raise InputError(
                f"{name} cannot be read as a table ({error}). Pass rows of plain numbers or text."
            ) from error
    if data.dtype.kind == "c":
        raise InputError(f"{name} holds complex numbers. Pass their parts as separate columns.")
    return data


def as_rows(data: Any, names: list[str] | None, width: int) -> Any:
    """Wrap a single row that names its cells, such as a dict or a Series, in a list.

    `names` and `width` describe the columns that the model takes.
    """
    if is_instance(data, "pandas", "Series"):
        # For a model of one input, a Series is a column unless its index names that input.
        names_the_input = bool(names and names[0] in data.index and data.name != names[0])
        if width <= 1 and not names_the_input:
            return data
        is_numbered = list(data.index) == list(range(width))
        return [data.tolist() if is_numbered else data]
    record = None if isinstance(data, np.ndarray | list) else as_record(data)
    if not record:
        return data
    wanted = set(map(fold, names or ()))
    cells = (cell for key, cell in record.items() if not wanted or fold(str(key)) in wanted)
    return [record] if all(np.ndim(cell) == 0 for cell in cells) else data


def check_row_order(X: Any, other: Any, name: str) -> None:
    """Rows pair by position. Refuse that where two pandas indexes plainly say otherwise."""
    ours, theirs = _index(X), _index(other)
    if ours is None or theirs is None or ours.nlevels != theirs.nlevels:
        return
    if len(ours) != len(theirs) or ours.equals(theirs):
        return
    if ours.isin(theirs).all() and theirs.isin(ours).all():
        raise InputError(
            f"{name}'s index has the labels of X's in another order. Pass it as .loc[X.index] to "
            "pair rows by label, or as .to_numpy() to pair them by position."
        )


def place(table: Table, row: int, column: int | None = None) -> str:
    """Say where a cell is: an array's rows count from 0, and a file's lines from 1."""
    from_file = is_frame(table) and table.index.name == LINES
    where = f"line {table.index[row]}" if from_file else f"row {row}"
    if column is None:
        return where
    names = column_names(table)
    return f"{where}, column {names[column] if names else column!r}"


def take_rows(table: Table, rows: Host | slice) -> Table:
    """Return some rows, as a frame or a dense array."""
    if is_frame(table):
        return table.iloc[rows]
    if is_sparse(table):
        return table[rows].toarray()
    return table[rows if isinstance(rows, slice) else device_of(table).put(rows)]


def is_float64(table: Table) -> bool:
    """Return whether any column has floats of 64 bits or more."""
    dtypes = table.dtypes if is_frame(table) else [table.dtype]
    return any(dtype.kind == "f" and dtype.itemsize >= 8 for dtype in dtypes)


def is_mapped(table: Table) -> bool:
    """Return whether the table is a view of a memory-mapped file."""
    while isinstance(table, np.ndarray):
        table = table.base
    return isinstance(table.obj if isinstance(table, memoryview) else table, mmap.mmap)


def _index(data: Any) -> Any:
    """Return the pandas index of a frame, a Series or a dict's first column, if it has one."""
    data = next(iter(data.values()), None) if type(data) is dict else data
    return data.index if is_instance(data, "pandas", "DataFrame", "Series") else None


def _converted_array(data: Any, name: str) -> Any:
    if isinstance(data, list | tuple) and any(isinstance(row, MaskedArray) for row in data):
        data = np.ma.stack(data)
    if isinstance(data, MaskedArray):
        return unmasked(data)
    data = adopt(data)
    if device_of(data) != CPU:
        return data
    try:
        # NumPy would turn a list's numbers into text, and give each cell the room of the longest.
        if isinstance(data, list | tuple) and (cells := _objects_if_any_text(data)) is not None:
            return cells
        array = np.asarray(data)
    except ValueError as error:
        raise InputError(f"{name}'s rows must all have the same length: {error}") from None
    if not isinstance(data, list | tuple) or not array.size:
        return array
    has_long_ids = array.dtype.kind == "f" and (abs(array) > LARGEST_EXACT).any()
    return np.array(data, dtype=object) if has_long_ids else array


def _objects_if_any_text(rows: list[Any] | tuple[Any, ...]) -> Host | None:
    """Return the rows as an array of objects if any cell is text, and None otherwise."""
    if all(isinstance(row, np.ndarray) and row.dtype.kind in "biuf" for row in rows):
        return None
    cells = np.array(rows, dtype=object)
    kinds = set(map(type, cells.flat))
    is_ragged = kinds & {list, tuple, np.ndarray}
    return cells if not is_ragged and any(issubclass(kind, str) for kind in kinds) else None
