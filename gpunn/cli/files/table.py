"""A file as typed frames, with an account of how it was read."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from gpunn.cli.files import categories, workbook
from gpunn.cli.files.cells import Reading, read_columns
from gpunn.cli.files.content import as_utf8, is_workbook, not_text, unpacked
from gpunn.cli.files.further_headers import with_further_headers
from gpunn.cli.files.layout import SEPARATORS, Layout, find_layout
from gpunn.cli.files.parquet import read_parquet
from gpunn.cli.files.request import FileTable, Format, Wanted
from gpunn.cli.files.rows import Rows, find_rows
from gpunn.cli.files.spellings import is_open, kind_of, settle
from gpunn.errors import InputError
from gpunn.tables.intake import LINES
from gpunn.tables.numerals import is_truth
from gpunn.tables.spelling import Kind, Spelling


def read_file(path: Path, wanted: Wanted, given: Format) -> FileTable:
    name, content = path.name, unpacked(path)
    if content.startswith(b"PAR1"):
        return read_parquet(name, content, wanted, given)
    numeric = None
    if is_workbook(name, content):
        given = replace(given, separator=",")
        content, source, numeric = workbook.as_csv(name, content, given.decimal or ".")
    else:
        content, source = as_utf8(name, content, given.encoding)
    try:
        layout = find_layout(name, content, wanted.names, given)
        layout = with_further_headers(name, content, layout, wanted, given)
        rows = find_rows(name, content, layout, wanted)
        del content  # the largest thing in memory, if the rows are a copy of it
        return _TextTable(name, layout, rows, wanted, given).read(source, numeric)
    except UnicodeDecodeError:
        raise not_text(name, given.encoding) from None


class _TextTable:
    def __init__(self, name: str, layout: Layout, rows: Rows, wanted: Wanted, given: Format):
        self._layout, self._rows = layout, rows
        self._wanted, self._given = wanted, given
        self._places = wanted.places(layout.header, name, given)
        self._columns = self._places.inputs | self._places.targets
        self._sample = list(zip(*rows.sample))
        known = {**(wanted.inputs or {}), **wanted.targets}
        self._trained = {name: column for name, column in known.items() if column}
        self._spellings: dict[str, Spelling] = {}
        self._written: dict[str, list[str]] = {}

    def read(self, source: str, numeric: set[int] | None) -> FileTable:
        """`numeric` are a workbook's columns of real numbers, and None for a text file."""
        self._numeric = numeric
        kinds = {name: self._kind(name) for name in self._columns}
        samples = {name: (kind, self._sample[self._columns[name]]) for name, kind in kinds.items()}
        open_names = {
            name
            for name, (kind, cells) in samples.items()
            if kind and kind != "category" and is_open(kind, cells)
        }
        try:
            return self._table(kinds, self._readings(samples, open_names), source)
        except InputError:
            if not open_names:
                raise
        # Some cell may settle what the sample left open, so look at them all.
        _, whole = read_columns(self._rows, {}, {self._columns[n] for n in open_names}, set())
        samples |= {n: (kinds[n], tuple(whole[self._columns[n]].categories)) for n in open_names}
        return self._table(kinds, self._readings(samples), source)

    def _table(
        self, kinds: dict[str, Kind | None], readings: dict[str, Reading], source: str
    ) -> FileTable:
        as_text = [name for name in kinds if name not in readings or self._may_be_labels(name)]
        kept = set(self._places.kept.values())
        free = {self._columns[name] for name in as_text if self._stays_text(name, kinds[name])}
        values, texts = read_columns(
            self._rows,
            {self._columns[name]: reading for name, reading in readings.items()},
            categories={self._columns[name] for name in as_text} - free,
            texts=free | kept,
        )

        def column(name: str, index: int) -> Any:
            if name not in readings:
                return self._from_text(name, texts[index], is_known=kinds[name] is not None)
            if name not in as_text:
                return values[index]
            return categories.numbers_or_labels(texts[index], values[index], self._wanted.task)

        index = pd.Index(self._rows.lines, name=LINES)
        X, y = (
            pd.DataFrame({name: column(name, at) for name, at in part.items()}, index, copy=False)
            for part in (self._places.inputs, self._places.targets)
        )
        written = {
            name: pd.Series(texts[at]).fillna("").tolist() for name, at in self._places.kept.items()
        }
        return FileTable(X, y, written, self._spellings, self._notes(source), self._written)

    def _kind(self, name: str) -> Kind | None:
        """None if the sample has nothing to tell by."""
        index, targets = self._columns[name], self._wanted.targets
        if name in self._trained:
            return self._trained[name].kind
        if index in self._places.categories:
            return "category"
        kind = kind_of(self._sample[index], self._given)
        if name not in targets or kind is None:
            return kind
        if self._wanted.task == "regression" or (
            len(targets) > 1 and is_truth(self._sample[index])
        ):
            return "number"
        return "category" if kind == "date" else kind

    def _readings(
        self, samples: dict[str, tuple[Kind | None, Any]], tentative: Collection[str] = ()
    ) -> dict[str, Reading]:
        used = set(self._columns.values())
        unused = {  # these too show how the file is written
            f"\0{index}": (kind_of(cells, self._given), cells)
            for index, cells in enumerate(self._sample)
            if index not in used
        }
        values = {n: (k, c) for n, (k, c) in (samples | unused).items() if k and k != "category"}
        trained = {name: column.spelling for name, column in self._trained.items()}
        separator = self._layout.separator if self._numeric is None else None
        spellings = settle(values, trained, self._given, separator)
        readings = {}
        for name in [name for name in samples if name in values]:
            spelling = spellings[name]
            if self._columns[name] in (self._numeric or ()):
                spelling = replace(spelling, decimal=self._given.decimal or ".")
            self._spellings[name] = spelling
            readings[name] = Reading(name, values[name][0], spelling, name in tentative)
        return readings

    def _may_be_labels(self, name: str) -> bool:
        """Whether a target that reads as numbers may turn out to be classes."""
        wanted, cells = self._wanted, self._sample[self._columns[name]]
        if list(wanted.targets) != [name] or name in self._trained or self._kind(name) != "number":
            return False
        return wanted.task == "classification" or (not wanted.task and len(set(cells)) <= 100)

    def _stays_text(self, name: str, kind: Kind | None) -> bool:
        """Levels are not worked out here for a model that has its own, or for the likes of ids."""
        cells = self._sample[self._columns[name]]
        is_free = name in self._places.inputs and self._columns[name] not in self._places.categories
        return name in self._trained or (
            is_free and kind == "category" and len(set(cells)) > max(50, 0.9 * len(cells))
        )

    def _from_text(self, name: str, cells: Any, *, is_known: bool) -> Any:
        trained = self._trained[name].spelling.missing if name in self._trained else ()
        marks = self._spellings[name] = Spelling(missing=(*self._given.missing, *trained))
        if not isinstance(cells, pd.Categorical):
            return categories.as_text(cells, marks)
        if self._columns[name] in self._places.categories:
            return categories.as_written(cells, marks)
        if not is_known:
            distinct = list(cells.categories)
            if readings := self._readings({name: (kind_of(distinct, self._given), distinct)}):
                reading = readings[name]
                return reading.typed(reading.values(pd.Series(cells), self._rows.lines))
        self._written[name] = list(cells.categories)
        return categories.tidied(cells, marks)

    def _notes(self, source: str) -> list[str]:
        layout, line = self._layout, self._layout.header_record.line
        notes = [source, f"separated by {SEPARATORS.get(layout.separator, repr(layout.separator))}"]
        if any(spelling.decimal == "," for spelling in self._spellings.values()):
            notes.append("decimal commas")
        notes.append(f"header on line {line}" if line else "no header")
        if further := [str(record.line) for record in layout.further_headers]:
            notes.append(f"more header on line {', '.join(further)}")
        notes.append(f"lines skipped: {self._rows.skipped:,}")
        header = enumerate(layout.header)
        if unnamed := [str(at + 1) for at, name in header if not name and any(self._sample[at])]:
            notes.append(f"unnamed columns left out: {', '.join(unnamed)}")
        return notes
