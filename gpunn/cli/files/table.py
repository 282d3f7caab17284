"""Reading a file as typed frames, with notes on how it was read."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path
from typing import Any

import pandas as pd

from gpunn.cli.files import categories, workbook
from gpunn.cli.files.cells import are_plain, narrowed, read_as_written, read_columns
from gpunn.cli.files.content import as_utf8, is_workbook, unpacked
from gpunn.cli.files.further_headers import find_further_headers
from gpunn.cli.files.layout import SEPARATORS, Layout, find_layout
from gpunn.cli.files.parquet import read_parquet
from gpunn.cli.files.request import FileTable, Format, Wanted
from gpunn.cli.files.rows import Rows, find_rows
from gpunn.cli.files.spellings import FileSpelling, choose_spellings
from gpunn.tables.columns import as_datetimes, without_marks
from gpunn.tables.intake import LINES
from gpunn.tables.numerals import is_truth
from gpunn.tables.spelling import NO_VALUE, Kind, Spelling, fold
from gpunn.tables.text import TextColumn, guess_kind

_MOST_SAMPLED_LABELS = 100  # A target with more different numbers in the sample holds amounts.
_FEWEST_SAMPLED_IDS = 50  # A column of text with no more different cells is a category.


def read_file(path: Path, wanted: Wanted, given: Format) -> FileTable:
    name = path.name
    content = unpacked(path)
    if content.startswith(b"PAR1"):
        return read_parquet(name, content, wanted, given)
    if is_workbook(name, content):
        given = replace(given, separator=",")
        content, source, workbook_floats = workbook.as_csv(name, content, given.decimal or ".")
    else:
        content, source = as_utf8(name, content, given.encoding)
        workbook_floats = None
    layout = find_layout(name, content, wanted.names, given)
    further_headers = find_further_headers(name, content, layout, wanted, given)
    layout = replace(layout, further_headers=further_headers)
    rows = find_rows(name, content, layout, wanted)
    del content  # The rows are a copy of it.
    return _TextTable(name, layout, rows, wanted, given, workbook_floats).read(source)


class _TextTable:
    """Gives each wanted column a kind, a spelling and values. Columns go by their positions."""

    def __init__(
        self,
        name: str,
        layout: Layout,
        rows: Rows,
        wanted: Wanted,
        given: Format,
        workbook_floats: set[int] | None,
    ) -> None:
        """`workbook_floats` are a workbook's columns of floats, and None for a text file."""
        self._layout = layout
        self._rows = rows
        self._wanted = wanted
        self._given = given
        self._workbook_floats = workbook_floats
        self._places = wanted.places(layout.header, name, given)
        self._used = self._places.inputs | self._places.targets
        self._targets = set(self._places.targets.values())
        known = {**(wanted.inputs or {}), **wanted.targets}
        self._trained = {self._used[name]: column for name, column in known.items() if column}
        # Columns that are not wanted get a kind too, since they also show how the file is spelled.
        self._kinds = [self._kind(index, cells) for index, cells in enumerate(rows.sample)]
        self._text_columns: dict[int, TextColumn] = {}

    def read(self, source: str) -> FileTable:
        columns, spellings = self._read_columns()
        values = {}
        used_spellings = {}
        written = {}
        for name, index in self._used.items():
            cells = columns[index]
            spelling = used_spellings[name] = spellings.get(index, self._marks(index))
            if index in spellings:
                values[name] = self._numbers_or_dates(name, cells, spelling)
            elif index in self._trained or self._holds_ids(index):
                values[name] = categories.as_text(cells, spelling)
            elif index in self._places.categories:
                values[name] = categories.as_written(cells, spelling)
            else:
                values[name] = categories.tidied(cells, spelling)
                written[name] = categories.distinct(cells)

        lines = pd.Index(self._rows.lines, name=LINES)
        X = pd.DataFrame({name: values[name] for name in self._places.inputs}, lines, copy=False)
        y = pd.DataFrame({name: values[name] for name in self._places.targets}, lines, copy=False)
        as_written = read_as_written(self._rows, set(self._places.kept.values()))
        kept = {name: as_written[index] for name, index in self._places.kept.items()}
        return FileTable(X, y, kept, used_spellings, self._notes(source, used_spellings), written)

    def _read_columns(self) -> tuple[dict[int, Any], dict[int, Spelling]]:
        """Return the wanted columns as plain numbers or text, and the spellings of their values."""
        used = set(self._used.values())
        decimal, plain = self._plain_columns(used)
        columns = read_columns(self._rows, used - plain, plain, decimal)
        for index in used:
            if self._kinds[index] is None:
                self._kinds[index] = self._kind(index, categories.distinct(columns[index]))
        while True:
            spellings, assumed_decimal = self._spellings(columns)
            # pandas took the point in 1.234 for a decimal mark, but the file may say otherwise.
            misread = {
                index
                for index in plain
                if not isinstance(columns[index], pd.Series)
                and (spellings[index].decimal or assumed_decimal) != decimal
            }
            if not misread:
                return columns, spellings
            columns |= read_columns(self._rows, misread)

    def _plain_columns(self, indices: set[int]) -> tuple[str, set[int]]:
        """Return the likelier decimal mark, and the columns that pandas can convert with it."""
        sample = self._rows.sample
        numbers = [i for i in indices if self._kinds[i] == "number" and not self._may_be_labels(i)]
        with_points = {index for index in numbers if are_plain(sample[index], ".")}
        if self._rows.separator == ",":
            return ".", with_points
        with_commas = {index for index in numbers if are_plain(sample[index], ",")}
        return (",", with_commas) if len(with_commas) > len(with_points) else (".", with_points)

    def _kind(self, index: int, cells: Sequence[str]) -> Kind | None:
        """Return None if the cells are all missing, and nothing else tells the column's kind."""
        if index in self._trained:
            return self._trained[index].kind
        if index in self._places.categories:
            return "category"
        marks = self._marks(index)
        present = list(filterfalse(marks.marks_missing, cells)) if marks.missing else cells
        if are_plain(present, ".") or are_plain(present, ","):
            return "number"
        if all(fold(cell) in NO_VALUE for cell in present):
            return None
        kind = guess_kind(present)
        if index not in self._targets:
            return kind
        if self._wanted.task == "regression" or (len(self._targets) > 1 and is_truth(cells)):
            return "number"
        return "category" if kind == "date" else kind

    def _marks(self, index: int) -> Spelling:
        """Return the user's marks for missing cells, from now and from training."""
        trained = self._trained[index].spelling.missing if index in self._trained else ()
        return Spelling(missing=(*self._given.missing, *trained))

    def _spellings(self, columns: dict[int, Any]) -> FileSpelling:
        """Go by the sample, or by all of a column's text if the sample leaves its spelling open."""
        texts = {}
        for index, kind in enumerate(self._kinds):
            if kind not in ("number", "date"):
                continue
            marks = self._marks(index).missing
            texts[index] = TextColumn.of(kind, pd.Index(self._rows.sample[index], object), marks)
            if isinstance(columns.get(index), pd.Series) and texts[index].is_ambiguous:
                texts[index] = self._text_column(index, columns[index])
        trained = {index: column.spelling for index, column in self._trained.items()}
        separator = self._layout.separator if self._workbook_floats is None else None
        spellings, assumed_decimal = choose_spellings(texts, trained, self._given, separator)
        for index in spellings.keys() & (self._workbook_floats or ()):
            spellings[index] = replace(spellings[index], decimal=self._given.decimal or ".")
        return FileSpelling(spellings, assumed_decimal)

    def _numbers_or_dates(self, name: str, cells: Any, spelling: Spelling) -> Any:
        if not isinstance(cells, pd.Series):
            return narrowed(without_marks(cells, spelling))
        index = self._used[name]
        text = self._text_column(index, cells)
        values = text.values(spelling, lambda row: f"line {self._rows.lines[row]}, column {name!r}")
        del self._text_columns[index]  # Its cells take several times the room of their values.
        if text.kind == "date":
            return as_datetimes(values, spelling)
        numbers = without_marks(values, spelling)
        if self._may_be_labels(index):
            return categories.numbers_or_labels(cells, numbers, self._wanted.task)
        return narrowed(numbers)

    def _text_column(self, index: int, cells: Any) -> TextColumn:
        """Return the distinct cells of a number or date column, which are found only once."""
        if index not in self._text_columns:
            kind: Kind = "date" if self._kinds[index] == "date" else "number"
            self._text_columns[index] = TextColumn.of(kind, cells, self._marks(index).missing)
        return self._text_columns[index]

    def _may_be_labels(self, index: int) -> bool:
        """Return whether a column of numbers is the one target, and may hold classes."""
        if self._targets != {index} or index in self._trained:
            return False
        if self._wanted.task:
            return self._wanted.task == "classification"
        return len(set(self._rows.sample[index])) <= _MOST_SAMPLED_LABELS

    def _holds_ids(self, index: int) -> bool:
        """Return whether an input's text hardly repeats, so that levels would be wasted work."""
        if index in self._targets or index in self._places.categories:
            return False
        cells = self._rows.sample[index]
        return len(set(cells)) > max(_FEWEST_SAMPLED_IDS, 0.9 * len(cells))

    def _notes(self, source: str, spellings: dict[str, Spelling]) -> list[str]:
        layout = self._layout
        notes = [source, f"separated by {SEPARATORS.get(layout.separator, repr(layout.separator))}"]
        if any(spelling.decimal == "," for spelling in spellings.values()):
            notes.append("decimal commas")
        header_line = layout.header_record.line
        notes.append(f"header on line {header_line}" if header_line else "no header")
        if further := [str(record.line) for record in layout.further_headers]:
            notes.append(f"more header on line {', '.join(further)}")
        notes.append(f"lines skipped: {self._rows.skipped:,}")
        unnamed = [
            str(index + 1)
            for index, name in enumerate(layout.header)
            if not name and any(self._rows.sample[index])
        ]
        if unnamed:
            notes.append(f"unnamed columns left out: {', '.join(unnamed)}")
        return notes
