"""How a table's rows become the network's inputs. Fitted on training rows, saved in the model."""

import math
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from gpunn.backend.arrays import is_sparse
from gpunn.backend.device import CPU, Device, Host, device_of, to_host
from gpunn.errors import GpunnWarning, InputError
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

_CHUNK_CELLS = 2**18
MANY_ROWS = 20  # enough for some known level to turn up, if the column is the same

CellPlace = Callable[[int, int], str]


@dataclass(frozen=True)
class Encoding:
    names: list[str] | None
    columns: list[Column]
    scaling: Scaling | None  # None takes numbers as given
    dtype: str
    statistics: list[Statistic] = field(default_factory=list)
    folds: Host | None = None  # only in training: each row's version of the statistics
    id_levels: Sequence[int] = ()  # so many first columns are an embedding's ids, taken as given
    takes_sparse: bool = True  # the network's first layer does

    @classmethod
    def fit(cls, sample: Table, place: CellPlace, *, prepares: bool, dtype: str) -> "Encoding":
        """`sample` is a frame or a dense array of training rows, whose cells `place` locates.

        This settles what each column holds. Any scaling is left neutral, for a recipe to fit.
        """
        if prepares and isinstance(sample, np.ndarray) and sample.dtype.kind in "iu":
            may_hold_ids = (abs(sample) > LARGEST_EXACT).any()
            sample = by_position(sample) if may_hold_ids else sample
        names = column_labels(sample)
        columns = [Column("number")] * sample.shape[1]
        if is_frame(sample):
            find_columns(names or [], names or [], "X")  # refuses duplicates
            columns = [
                Column.fit(series, partial(_in_column, place, index))
                for index, (_, series) in enumerate(sample.items())
            ]
        plain = cls(names, columns, None, dtype)
        if prepares:
            count = plain._numbers(sample, place, allow_missing=True).shape[1]
            return cls(names, columns, Scaling(np.zeros(count), np.ones(count)), dtype)
        for name, column in zip(plain.labels, columns):
            if column.kind != "number":
                what = "text or nothing" if column.is_unused else f"a {column.kind}"
                raise InputError(
                    f"Column {name!r} holds {what}, and this recipe takes numbers as "
                    'given. Use recipe="tabular", which encodes it.'
                )
        return plain

    @classmethod
    def as_given(cls, inputs: int, dtype: str) -> "Encoding":
        return cls(None, [Column("number")] * inputs, None, dtype)

    def with_ids(self, levels: Sequence[int]) -> "Encoding":
        for name, column in zip(self.labels, self.columns[: len(levels)]):
            if column.kind != "number":
                raise InputError(
                    f"Column {name!r} holds a {column.kind}, but an Embedding takes its first "
                    f"{len(levels)} columns as ids from 0. Number them, as pandas.factorize does."
                )
        if len(levels) > len(self.columns):
            raise InputError(f"The Embedding needs {len(levels)} columns of ids, but X has fewer.")
        return replace(self, id_levels=levels)

    @cached_property
    def width(self) -> int:
        numeric = self.scaling.width if self.scaling else len(self.columns)
        return numeric + self._one_hot.width + sum(statistic.width for statistic in self.statistics)

    @cached_property
    def numeric(self) -> list[int]:
        """The number and date columns."""
        return [index for index, column in enumerate(self.columns) if column.kind != "category"]

    @cached_property
    def cycles(self) -> Cycles:
        return Cycles([at for at, i in enumerate(self.numeric) if self.columns[i].kind == "date"])

    @cached_property
    def sources(self) -> Host:
        """The column that each input is made from."""
        numbers = np.array(self.numeric, np.intp)
        if self.scaling:
            numbers = np.concatenate([numbers, numbers[self.cycles.sources]])[self.scaling.sources]
        widths = [(index, self.columns[index].width) for index in self._one_hot.columns]
        widths += [(statistic.column, statistic.width) for statistic in self.statistics]
        return np.concatenate([numbers, *(np.full(width, index) for index, width in widths)])

    def of_fold(self, fold: int) -> "Encoding":
        """For any rows, the encoding that this fold's rows had in training."""
        return replace(self, statistics=[s.version(fold) for s in self.statistics], folds=None)

    @property
    def labels(self) -> list[str]:
        return self.names or numbered(len(self.columns))

    def select(
        self, X: Any, name: str = "X", others: Collection[str] = (), device: Device = CPU
    ) -> Table:
        """The columns that training saw, in its order, with any text that holds values read.

        `others` are names, such as the targets', that no column of ours may be taken from.
        """
        table = device.beside(as_table(as_rows(X, self.names, len(self.columns)), name))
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
        """A column of many rows with no known level has probably changed its meaning."""
        if not is_frame(table) or len(table) < MANY_ROWS:
            return
        for index in self._one_hot.columns:
            if self.columns[index].knows_any(cells := table.iloc[:, index]):
                continue
            if unseen := [v for v in cells.dropna().unique() if fold(str(v)) not in MISSING]:
                message = (
                    f"Column {self.labels[index]!r} holds no value that training saw, so it counts "
                    f"as missing in every row. It holds {listed(list(map(str, unseen)), 3)}."
                )
                warnings.warn(message, GpunnWarning, stacklevel=4)

    def rows(self, table: Table, rows: Host | slice) -> Array:
        """Encode some rows of a table that `select` returned, on the device where it lies."""
        if self.scaling is None:
            part, locate = take_rows(table, rows), _locator(table, rows)
            return self._numbers(part, locate, allow_missing=False, dtype=self.dtype)
        return self.assemble(*self.parsed(table, rows), rows)

    def parsed(self, table: Table, rows: Host | slice) -> tuple[Array, Host]:
        """Some rows' numbers, and the codes of their categories. This is most of the work."""
        part = take_rows(table, rows)
        numbers = self._numbers(part, _locator(table, rows), allow_missing=True)
        codes = np.empty((len(part), len(self._one_hot.columns)), np.int32)
        for index, own in zip(self._one_hot.columns, codes.T):
            own[:] = self.columns[index].codes(part.iloc[:, index])
        return numbers, codes

    def assemble(self, numbers: Array, codes: Host, rows: Host | slice = slice(None)) -> Array:
        """The inputs. In training, `rows` says which rows of the table these are."""
        assert self.scaling
        scaled = self.scaling.apply(numbers, self.dtype)
        if ids := len(self.id_levels):
            scaled[:, :ids] = numbers[:, :ids]
        if self.width == scaled.shape[1]:
            return scaled
        device, parts = device_of(scaled), []
        version = 0 if self.folds is None else self.folds[rows]
        for statistic in self.statistics:
            if len(statistic.values):
                cells = to_host(numbers[:, self.numeric.index(statistic.column)])
                parts.append(statistic.of_numbers(cells, version))
            else:
                own = codes[:, self._one_hot.columns.index(statistic.column)]
                parts.append(statistic.of_codes(own, version))
        rest = np.concatenate([self._one_hot.of(codes), *parts], axis=1, dtype=self.dtype)
        return device.xp.concat([scaled, device.put(rest)], axis=1)

    def blanks(self, numbers: Array, codes: Host) -> Host:
        """For rows as `parsed` gives them, whether each column's cell is missing or unseen."""
        is_blank = np.zeros((len(codes), len(self.columns)), bool)
        is_blank[:, self.numeric] = np.isnan(to_host(numbers)[:, : len(self.numeric)])
        is_blank[:, self._one_hot.columns] = codes < 0
        return is_blank

    def never_blank(self, x: Host) -> list[int]:
        """The numbers that had no gap in training, and the categories that have none in `x`."""
        if self.scaling is None:  # a gap is then refused
            return []
        gappy = set(self.scaling.flagged.tolist())
        columns = [index for at, index in enumerate(self.numeric) if at not in gappy]
        levels = slice(self.scaling.width, self.scaling.width + self._one_hot.width)
        for index in self._one_hot.columns:
            columns += [index] * bool(
                x[:, levels][:, self.sources[levels] == index].any(axis=1).all()
            )
        return columns

    def slopes(self, table: Table, rows: Host | slice) -> Host:
        """Of each input by its source, in the user's units. A category's inputs have none."""
        numbers = to_host(self.parsed(table, rows)[0])
        if self.scaling is None:
            return np.ones_like(numbers)
        plain = np.ones((len(numbers), len(self.numeric)))
        d_numbers = np.concatenate([plain, np.nan_to_num(self.cycles.slopes(numbers))], axis=1)
        parts = [self.scaling.slopes(numbers) * d_numbers[:, self.scaling.sources]]
        parts.append(np.zeros((len(numbers), self._one_hot.width)))
        for statistic in self.statistics:
            if len(statistic.values):
                parts.append(statistic.slopes(numbers[:, self.numeric.index(statistic.column)]))
            else:
                parts.append(np.zeros((len(numbers), statistic.width)))
        return np.concatenate(parts, axis=1)

    def keeps_sparse(self, table: Table) -> bool:
        """Whether to use `sparse_rows`."""
        if not is_sparse(table):
            return False
        if self.statistics or not (self.takes_sparse and sparse.is_mostly_zeros(table)):
            return False
        return self.scaling is None or self.scaling.keeps_zeros

    def sparse_rows(self, table: Table, rows: Host | slice) -> Any:
        """As `rows`, in a CSR matrix."""
        part = sparse.as_csr(
            table if isinstance(rows, slice) and rows == slice(None) else table[rows]
        )
        self._check_cells(part, _locator(table, rows))
        if self.scaling is None:
            return part.astype(self.dtype, copy=False)
        return sparse.scaled(part, self.scaling, self.dtype)

    def _check_cells(self, part: Table, locate: CellPlace) -> None:
        dtype = "float64" if self.scaling else self.dtype
        with np.errstate(over="ignore"):
            cells = part.data.astype(dtype, copy=False)
        if (is_bad := np.isinf(cells) if self.scaling else ~np.isfinite(cells)).any():
            cell = int(is_bad.argmax())
            where = locate(
                int(part.indptr.searchsorted(cell, "right")) - 1, int(part.indices[cell])
            )
            raise InputError(f"At {where}: {_fault(float(part.data[cell]), dtype)}")

    def chunks(self, table: Table, rows: int) -> Iterator[slice]:
        """Runs of rows that are quick to encode, with small temporaries."""
        # A frame costs Python time per column, and a GPU per launch, so they take more at once.
        is_plain = isinstance(table, np.ndarray) or is_sparse(table)
        size = max(1, _CHUNK_CELLS * (1 if is_plain else 8) // max(self.width, len(self.columns)))
        return (slice(start, start + size) for start in range(0, rows, size))

    def whole(self, table: Table) -> Array:
        """Every row. A table that is already in this form is checked, and not copied."""
        if self.scaling is None and _is_ready(table, self.dtype):
            self.check(table)
            return table
        xp = device_of(table).xp
        encoded = xp.empty((table.shape[0], self.width), dtype=self.dtype)
        for rows in self.chunks(table, table.shape[0]):
            encoded[rows] = self.rows(table, rows)
        return encoded

    def numbers_of(self, table: Table, rows: Host) -> Iterator[Array]:
        """What scaling starts from, for some of these rows at a time."""
        for chunk in self.chunks(table, len(rows)):
            part = rows[chunk]
            yield self._numbers(take_rows(table, part), _locator(table, part), allow_missing=True)

    def check_numbers(self, table: Table, rows: Host) -> None:
        if is_sparse(table):
            self._check_cells(table[rows], _locator(table, rows))
            return
        for _ in self.numbers_of(table, rows):
            pass

    def check(self, table: Table) -> None:
        """Raise now whatever encoding some row would raise later."""
        if is_sparse(table) and not self.id_levels:
            self._check_cells(table, _locator(table, slice(None)))
            return
        for rows in self.chunks(table, table.shape[0]):
            self.rows(table, rows)

    @cached_property
    def _one_hot(self) -> OneHot:
        return OneHot(self.columns)

    @cached_property
    def _needs_frame(self) -> bool:
        return any(column.kind != "number" or column.spelling.missing for column in self.columns)

    def _with_text_read(self, frame: Table) -> Table:
        """Whole columns at once, since one cell can settle how all the others are spelled."""
        locate, read = _locator(frame, slice(None)), frame
        for index, (column, dtype) in enumerate(zip(self.columns, frame.dtypes)):
            if column.kind != "category" and dtype.kind not in "biufmM":
                read = frame.copy(deep=False) if read is frame else read
                cells = frame.iloc[:, index]
                read.isetitem(index, column.converted(cells, partial(_in_column, locate, index)))
        return read

    def _numbers(
        self, part: Table, locate: CellPlace, *, allow_missing: bool, dtype: str = "float64"
    ) -> Array:
        """The number and date columns, checked, followed by each date's cycles."""
        sources = self.numeric
        if is_frame(part):
            part = self._frame_numbers(part, sources, locate)
        numbers = part
        if part.dtype != dtype or not _is_ready(part, dtype):
            with np.errstate(over="ignore"):
                numbers = part.astype(dtype, order="C")
        xp = device_of(numbers).xp
        good = ~xp.isinf(numbers) if allow_missing else xp.isfinite(numbers)
        if not good.all():
            row, column = np.argwhere(~to_host(good))[0].tolist()
            value = float(part[row, column])
            raise InputError(f"At {locate(row, sources[column])}: {_fault(value, dtype)}")
        if self.id_levels:
            self._check_ids(to_host(part[:, : len(self.id_levels)]), locate)
        return numbers

    def _check_ids(self, ids: Host, locate: CellPlace) -> None:
        is_bad = Embedding(self.id_levels, 1).bad_ids(ids.astype(np.float64), np)
        for row, column in np.argwhere(is_bad)[:1].tolist():
            problem = bad_id(float(ids[row, column]), self.id_levels[column])
            raise InputError(f"At {locate(row, column)}: {problem}")

    def _frame_numbers(self, frame: Table, sources: list[int], locate: CellPlace) -> Host:
        numbers, dtypes = np.empty((len(frame), len(sources))), frame.dtypes.tolist()
        is_plain = np.array([self.columns[i].takes_as_given(dtypes[i]) for i in sources], bool)
        if is_plain.any():  # together, since pandas is slow to hand out each column
            numbers[:, is_plain] = frame.iloc[:, np.compress(is_plain, sources)].to_numpy(
                np.float64
            )
        for at in np.flatnonzero(~is_plain):
            index = sources[at]
            in_column = partial(_in_column, locate, index)
            numbers[:, at] = self.columns[index].numbers(frame.iloc[:, index], in_column)
        return np.asarray(self.cycles.appended(numbers))


def _in_column(locate: CellPlace, column: int, row: int) -> str:
    return locate(row, column)


def _locator(table: Table, rows: Host | slice) -> CellPlace:
    def locate(row: int, column: int) -> str:
        number = (rows.start or 0) + row if isinstance(rows, slice) else int(rows[row])
        return place(table, number, column)

    return locate


def _is_ready(table: Table, dtype: str) -> bool:
    flags = None if is_frame(table) else getattr(table, "flags", None)
    if flags is None or table.dtype != dtype:
        return False
    return bool(flags.c_contiguous and getattr(flags, "aligned", True))


def _fault(value: float, dtype: str) -> str:
    if math.isnan(value):
        return (
            'the value is missing (NaN). Fill it in, or use recipe="tabular", which accepts that.'
        )
    if math.isinf(value):
        return f"the value is {value}. Replace it with a finite number, or drop the row."
    return f'{value:g} is too large for {dtype}. Scale the column, or pass dtype="float64".'
