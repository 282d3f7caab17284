"""How a table's rows become the network's inputs.

An encoding is fitted on the training rows, and is saved in the model. Its inputs come in this
order: the scaled numbers and dates, the one-hot categories, and the target statistics.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from gpunn.backend.arrays import is_sparse
from gpunn.backend.device import CPU, Device, Host, device_of, to_host
from gpunn.errors import InputError, warn
from gpunn.forking import cached_property
from gpunn.interface import Array
from gpunn.network.layers import Embedding
from gpunn.nn.arguments import bad_id
from gpunn.tables import sparse
from gpunn.tables.columns import Column
from gpunn.tables.cycles import Cycles
from gpunn.tables.frames import by_position, column_labels, is_frame
from gpunn.tables.intake import Table, as_rows, as_table, place, take_rows
from gpunn.tables.names import find_columns, goes_by_name, listed, numbered
from gpunn.tables.numerals import LARGEST_EXACT
from gpunn.tables.one_hot import OneHot
from gpunn.tables.scaling import Scaling
from gpunn.tables.spelling import MISSING, fold
from gpunn.tables.statistics import Statistic

_CHUNK_CELLS = 2**18  # this many are encoded at a time, which keeps temporaries small
# A frame costs Python time for each column, and a GPU for each launch, so they take more at a time.
_LARGE_CHUNK_CELLS = 8 * _CHUNK_CELLS
MANY_ROWS = 20  # among this many rows, a column that is unchanged will show some known level

# From a cell's row and column, this describes its place for an error message.
CellPlace = Callable[[int, int], str]


@dataclass(frozen=True)
class Encoding:
    names: list[str] | None
    columns: list[Column]
    scaling: Scaling | None  # with None, numbers are taken as given
    dtype: str
    statistics: list[Statistic] = field(default_factory=list)
    folds: Host | None = None  # in training, which version of the statistics each row gets
    # If the first columns are an embedding's ids, each one's number of levels. Ids are not scaled.
    id_levels: Sequence[int] = ()
    takes_sparse: bool = True  # whether the network's first layer accepts a sparse matrix

    @classmethod
    def fit(cls, sample: Table, place: CellPlace, *, encodes: bool, dtype: str) -> "Encoding":
        """Work out what each column holds, from a frame or a dense array of training rows.

        With `encodes`, the result has a neutral scaling, which a recipe fits later. Without it,
        numbers are taken as given, and any other column is refused.
        """
        if encodes and _has_huge_integers(sample):
            sample = by_position(sample)  # as a frame, its columns can be found to hold ids
        names = column_labels(sample)
        columns = [Column("number")] * sample.shape[1]
        if is_frame(sample):
            find_columns(names or [], names or [], "X")  # this refuses duplicate names
            columns = [
                Column.fit(series, partial(_in_column, place, index))
                for index, (_, series) in enumerate(sample.items())
            ]
        unscaled = cls(names, columns, None, dtype)
        if encodes:
            count = unscaled._numbers(sample, place, allow_missing=True).shape[1]
            return replace(unscaled, scaling=Scaling(np.zeros(count), np.ones(count)))
        for name, column in zip(unscaled.labels, columns):
            if column.kind != "number":
                what = "text or nothing" if column.is_unused else f"a {column.kind}"
                raise InputError(
                    f"Column {name!r} holds {what}, and this recipe takes numbers as "
                    'given. Use recipe="tabular", which encodes it.'
                )
        return unscaled

    @classmethod
    def as_given(cls, inputs: int, dtype: str) -> "Encoding":
        """Return the encoding that passes unnamed numeric columns on unchanged."""
        return cls(None, [Column("number")] * inputs, None, dtype)

    def with_ids(self, levels: Sequence[int]) -> "Encoding":
        """Treat the first columns as an embedding's ids, with these numbers of levels."""
        for name, column in zip(self.labels, self.columns[: len(levels)]):
            if column.kind != "number":
                raise InputError(
                    f"Column {name!r} holds a {column.kind}, but an Embedding takes its first "
                    f"{len(levels)} columns as ids from 0. Number them, as pandas.factorize does."
                )
        if len(levels) > len(self.columns):
            raise InputError(f"The Embedding needs {len(levels)} columns of ids, but X has fewer.")
        return replace(self, id_levels=levels)

    def of_fold(self, fold: int) -> "Encoding":
        """Return the encoding that gives all rows the statistics that this fold had in training."""
        statistics = [statistic.version(fold) for statistic in self.statistics]
        return replace(self, statistics=statistics, folds=None)

    # Columns and inputs

    @property
    def labels(self) -> list[str]:
        """The columns' names, or their numbers if they have none."""
        return self.names or numbered(len(self.columns))

    @cached_property
    def width(self) -> int:
        """The number of inputs."""
        scaled = self.scaling.width if self.scaling else len(self.columns)
        return scaled + self._one_hot.width + sum(statistic.width for statistic in self.statistics)

    @cached_property
    def numeric(self) -> list[int]:
        """The indices of the number and date columns."""
        return [index for index, column in enumerate(self.columns) if column.kind != "category"]

    @cached_property
    def cycles(self) -> Cycles:
        kinds = [self.columns[index].kind for index in self.numeric]
        return Cycles([position for position, kind in enumerate(kinds) if kind == "date"])

    @cached_property
    def sources(self) -> Host:
        """The column that each input is made from."""
        numeric = np.array(self.numeric, np.intp)
        if self.scaling:
            with_waves = np.concatenate([numeric, numeric[self.cycles.sources]])
            numeric = with_waves[self.scaling.sources]
        one_hot = [np.full(self.columns[index].width, index) for index in self._one_hot.columns]
        statistics = [np.full(statistic.width, statistic.column) for statistic in self.statistics]
        return np.concatenate([numeric, *one_hot, *statistics])

    @cached_property
    def _one_hot(self) -> OneHot:
        return OneHot(self.columns)

    # Matching a user's table to the training table

    def select(
        self, X: Any, name: str = "X", others: Collection[str] = (), device: Device = CPU
    ) -> Table:
        """Return the columns that training saw, in its order, with text read as numbers or dates.

        `name` is what messages call `X`. `others` are names of columns, such as the targets', that
        must never be matched to an input column.
        """
        table = as_table(as_rows(X, self.names, len(self.columns)), name)
        table = device.beside(table)
        present = column_labels(table)
        if present and present != self.labels and goes_by_name(self.names, present):
            table = table.iloc[:, find_columns(self.labels, present, name, others)]
        if table.shape[1] != len(self.columns):
            raise InputError(
                f"{name} has {table.shape[1]} columns, but the model takes {len(self.columns)}."
            )
        if not is_frame(table) and self._needs_frame:
            table = by_position(to_host(take_rows(table, slice(None))))
        return self._with_text_read(table) if is_frame(table) else table

    def warn_of_unseen(self, table: Table) -> None:
        """Warn of a column with no known level in many rows. It has probably changed meaning."""
        if not is_frame(table) or len(table) < MANY_ROWS:
            return
        for index in self._one_hot.columns:
            cells = table.iloc[:, index]
            if self.columns[index].knows_any(cells):
                continue
            values = [str(value) for value in cells.dropna().unique()]
            unseen = [value for value in values if fold(value) not in MISSING]
            if unseen:
                message = (
                    f"Column {self.labels[index]!r} holds no value that training saw, so it counts "
                    f"as missing in every row. It holds {listed(unseen, 3)}."
                )
                warn(message)

    @cached_property
    def _needs_frame(self) -> bool:
        """Whether some column must be read through pandas, even if the user passes an array."""
        return any(column.kind != "number" or column.spelling.missing for column in self.columns)

    def _with_text_read(self, frame: Table) -> Table:
        """Convert any number or date column that holds text.

        This is not done in chunks, because one cell can settle how all the others are spelled.
        """
        locate = _locator(frame, slice(None))
        result = frame
        for index, (column, dtype) in enumerate(zip(self.columns, frame.dtypes)):
            if column.kind == "category" or dtype.kind in "biufmM":
                continue
            if result is frame:  # the user's frame must not change
                result = frame.copy(deep=False)
            converted = column.converted(frame.iloc[:, index], partial(_in_column, locate, index))
            result.isetitem(index, converted)
        return result

    # Encoding the rows of a table that `select` returned

    def rows(self, table: Table, rows: Host | slice) -> Array:
        """Encode some rows, on the device where the table lies."""
        if self.scaling is None:
            part = take_rows(table, rows)
            return self._numbers(part, _locator(table, rows), allow_missing=False, dtype=self.dtype)
        numbers, codes = self.parsed(table, rows)
        return self.assemble(numbers, codes, rows)

    def whole(self, table: Table) -> Array:
        """Encode every row. A table that needs no change is checked, and returned uncopied."""
        if self.scaling is None and _is_ready(table, self.dtype):
            self.check(table)
            return table
        xp = device_of(table).xp
        encoded = xp.empty((table.shape[0], self.width), dtype=self.dtype)
        for rows in self.chunks(table, table.shape[0]):
            encoded[rows] = self.rows(table, rows)
        return encoded

    def chunks(self, table: Table, rows: int) -> Iterator[slice]:
        """Divide a number of rows into slices of a size that is quick to encode."""
        is_host_matrix = isinstance(table, np.ndarray) or is_sparse(table)
        cells = _CHUNK_CELLS if is_host_matrix else _LARGE_CHUNK_CELLS
        size = max(1, cells // max(self.width, len(self.columns)))
        return (slice(start, start + size) for start in range(0, rows, size))

    def parsed(self, table: Table, rows: Host | slice) -> tuple[Array, Host]:
        """Return some rows' numbers and category codes. This is the slow half of encoding."""
        part = take_rows(table, rows)
        numbers = self._numbers(part, _locator(table, rows), allow_missing=True)
        codes = np.empty((len(part), len(self._one_hot.columns)), np.int32)
        for position, index in enumerate(self._one_hot.columns):
            codes[:, position] = self.columns[index].codes(part.iloc[:, index])
        return numbers, codes

    def assemble(self, numbers: Array, codes: Host, rows: Host | slice = slice(None)) -> Array:
        """Make the inputs from what `parsed` returned.

        In training, `rows` says which rows of the table these are, so that each gets its fold's
        statistics.
        """
        assert self.scaling
        scaled = self.scaling.apply(numbers, self.dtype)
        if id_columns := len(self.id_levels):
            scaled[:, :id_columns] = numbers[:, :id_columns]
        if self.width == scaled.shape[1]:
            return scaled

        version = 0 if self.folds is None else self.folds[rows]
        parts = [self._one_hot.of(codes)]
        for statistic in self.statistics:
            if statistic.is_numeric:
                cells = to_host(numbers[:, self.numeric.index(statistic.column)])
                parts.append(statistic.of_numbers(cells, version))
            else:
                column_codes = codes[:, self._one_hot.columns.index(statistic.column)]
                parts.append(statistic.of_codes(column_codes, version))
        of_levels = np.concatenate(parts, axis=1, dtype=self.dtype)
        device = device_of(scaled)
        return device.xp.concat([scaled, device.put(of_levels)], axis=1)

    def numbers_of(self, table: Table, rows: Host) -> Iterator[Array]:
        """Yield the unscaled numbers of these rows, a chunk at a time."""
        for chunk in self.chunks(table, len(rows)):
            part = rows[chunk]
            yield self._numbers(take_rows(table, part), _locator(table, part), allow_missing=True)

    def keeps_sparse(self, table: Table) -> bool:
        """Return whether this table should be encoded by `sparse_rows`."""
        if not is_sparse(table) or self.statistics or not self.takes_sparse:
            return False
        return sparse.is_mostly_zeros(table) and (self.scaling is None or self.scaling.keeps_zeros)

    def sparse_rows(self, table: Table, rows: Host | slice) -> Any:
        """Encode some rows of a sparse table into a CSR matrix."""
        is_every_row = isinstance(rows, slice) and rows == slice(None)
        part = sparse.as_csr(table if is_every_row else table[rows])  # slicing would copy it
        self._check_sparse_cells(part, _locator(table, rows))
        if self.scaling is None:
            return part.astype(self.dtype, copy=False)
        return sparse.scaled(part, self.scaling, self.dtype)

    def _numbers(
        self, part: Table, locate: CellPlace, *, allow_missing: bool, dtype: str = "float64"
    ) -> Array:
        """Return the number and date columns, checked, followed by each date's waves."""
        if is_frame(part):
            part = self._frame_numbers(part, locate)
        numbers = part
        if not _is_ready(part, dtype):
            with np.errstate(over="ignore"):
                numbers = part.astype(dtype, order="C")
        xp = device_of(numbers).xp
        is_good = ~xp.isinf(numbers) if allow_missing else xp.isfinite(numbers)
        if not is_good.all():
            row, position = np.argwhere(~to_host(is_good))[0].tolist()
            problem = _fault(float(part[row, position]), dtype)
            raise InputError(f"At {locate(row, self.numeric[position])}: {problem}")
        if self.id_levels:
            self._check_ids(to_host(part[:, : len(self.id_levels)]), locate)
        return numbers

    def _frame_numbers(self, frame: Table, locate: CellPlace) -> Host:
        numbers = np.empty((len(frame), len(self.numeric)))
        dtypes = frame.dtypes.tolist()
        is_plain = np.array(
            [self.columns[index].takes_as_given(dtypes[index]) for index in self.numeric], bool
        )
        if is_plain.any():  # these are taken together, since pandas is slow to hand out each one
            plain = frame.iloc[:, np.compress(is_plain, self.numeric)]
            numbers[:, is_plain] = plain.to_numpy(np.float64)
        for position in np.flatnonzero(~is_plain):
            index = self.numeric[position]
            in_column = partial(_in_column, locate, index)
            numbers[:, position] = self.columns[index].numbers(frame.iloc[:, index], in_column)
        return np.asarray(self.cycles.appended(numbers))

    # What intervals and Jacobians need

    def blanks(self, numbers: Array, codes: Host) -> Host:
        """Return which cells of `parsed` rows are blank: missing, or of an unseen level."""
        is_blank = np.zeros((len(codes), len(self.columns)), bool)
        is_blank[:, self.numeric] = np.isnan(to_host(numbers)[:, : len(self.numeric)])
        is_blank[:, self._one_hot.columns] = codes < 0
        return is_blank

    def never_blank(self, x: Host) -> list[int]:
        """Return the columns for which the network has probably never seen a blank cell.

        These are the numeric columns with no missing cell in training, and the categories that
        have a one-hot input in every row of the encoded rows `x`.
        """
        if self.scaling is None:  # a missing cell is refused, so none will be met
            return []
        flagged = set(self.scaling.flagged.tolist())
        columns = [index for position, index in enumerate(self.numeric) if position not in flagged]
        one_hot = slice(self.scaling.width, self.scaling.width + self._one_hot.width)
        for index in self._one_hot.columns:
            inputs = x[:, one_hot][:, self.sources[one_hot] == index]
            if inputs.any(axis=1).all():
                columns.append(index)
        return columns

    def slopes(self, table: Table, rows: Host | slice) -> Host:
        """Return the derivative of each input by its source column. It is 0 for a category."""
        numbers, _ = self.parsed(table, rows)
        numbers = to_host(numbers)
        if self.scaling is None:
            return np.ones_like(numbers)
        count = len(numbers)
        d_waves = np.nan_to_num(self.cycles.slopes(numbers))
        d_numbers = np.concatenate([np.ones((count, len(self.numeric))), d_waves], axis=1)
        d_scaled = self.scaling.slopes(numbers) * d_numbers[:, self.scaling.sources]
        parts = [d_scaled, np.zeros((count, self._one_hot.width))]
        for statistic in self.statistics:
            if statistic.is_numeric:
                parts.append(statistic.slopes(numbers[:, self.numeric.index(statistic.column)]))
            else:
                parts.append(np.zeros((count, statistic.width)))
        return np.concatenate(parts, axis=1)

    # Checks

    def check(self, table: Table) -> None:
        """Raise now any error that encoding some row would raise later."""
        if is_sparse(table) and not self.id_levels:
            self._check_sparse_cells(table, _locator(table, slice(None)))
            return
        for rows in self.chunks(table, table.shape[0]):
            self.rows(table, rows)

    def check_numbers(self, table: Table, rows: Host) -> None:
        """Raise an error if any of these rows holds a number that cannot be encoded."""
        if is_sparse(table):
            self._check_sparse_cells(table[rows], _locator(table, rows))
            return
        for _ in self.numbers_of(table, rows):  # reading a chunk checks it
            pass

    def _check_sparse_cells(self, part: Table, locate: CellPlace) -> None:
        dtype = "float64" if self.scaling else self.dtype
        with np.errstate(over="ignore"):
            cells = part.data.astype(dtype, copy=False)
        is_bad = np.isinf(cells) if self.scaling else ~np.isfinite(cells)
        if is_bad.any():
            cell = int(is_bad.argmax())
            row = int(part.indptr.searchsorted(cell, "right")) - 1
            column = int(part.indices[cell])
            raise InputError(f"At {locate(row, column)}: {_fault(float(part.data[cell]), dtype)}")

    def _check_ids(self, ids: Host, locate: CellPlace) -> None:
        is_bad = Embedding(self.id_levels, 1).bad_ids(ids.astype(np.float64), np)
        if is_bad.any():
            row, column = np.argwhere(is_bad)[0].tolist()
            problem = bad_id(float(ids[row, column]), self.id_levels[column])
            raise InputError(f"At {locate(row, column)}: {problem}")


def _has_huge_integers(table: Table) -> bool:
    """Return whether this is an array of integers, some too large for float64 to tell apart."""
    if not (isinstance(table, np.ndarray) and table.dtype.kind in "iu"):
        return False
    return bool((abs(table) > LARGEST_EXACT).any())


def _in_column(locate: CellPlace, column: int, row: int) -> str:
    return locate(row, column)


def _locator(table: Table, rows: Host | slice) -> CellPlace:
    """Describe a cell of `table[rows]` by its place in the whole table."""

    def locate(row: int, column: int) -> str:
        number = (rows.start or 0) + row if isinstance(rows, slice) else int(rows[row])
        return place(table, number, column)

    return locate


def _is_ready(table: Table, dtype: str) -> bool:
    """Return whether this is an aligned array of this dtype, in C order."""
    flags = None if is_frame(table) else getattr(table, "flags", None)
    if flags is None or table.dtype != dtype:
        return False
    return bool(flags.c_contiguous and getattr(flags, "aligned", True))


def _fault(value: float, dtype: str) -> str:
    """Say why a value cannot be encoded, and what to do."""
    if math.isnan(value):
        return (
            'the value is missing (NaN). Fill it in, or use recipe="tabular", which accepts that.'
        )
    if math.isinf(value):
        return f"the value is {value}. Replace it with a finite number, or drop the row."
    return f'{value:g} is too large for {dtype}. Scale the column, or pass dtype="float64".'
