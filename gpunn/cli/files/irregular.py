"""Telling rows from what is around and among them, one record at a time."""

import csv
import io
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator

from gpunn.cli.files.layout import Layout, Record, filled, records
from gpunn.cli.files.request import Wanted
from gpunn.errors import InputError
from gpunn.tables.spelling import fold


class RowFinder:
    def __init__(self, name: str, layout: Layout, wanted: Wanted) -> None:
        self._name, self._layout, self._width = name, layout, len(layout.header)
        self._named = max((i for i, name in enumerate(layout.header, 1) if name), default=1)
        self._keeps_missing_rows = wanted.answers_each_row
        # The model left these out, so they were perhaps empty in training too.
        self._unused = {fold(n) for n, column in (wanted.inputs or {}).items() if column.is_unused}
        self._header = [cell.strip() for cell in layout.header_record.cells]
        below = [r.cells for r in layout.head if r.line > layout.header_record.line]
        self._has_tags = any(len(c) == self._width and re.match(r"#\w", c[0]) for c in below)
        self.skipped = 0

    def rows(self, content: bytes) -> Iterator[tuple[int, list[str]]]:
        width, named, header = self._width, self._named, self._layout.header_record
        lengths: Counter[int] = Counter()  # of rows, without their empty last cells
        shortest: Record | None = None
        has_whole_row, source, passed = False, io.BytesIO(content), 0
        padding = self._start_of_padding(content)
        for record in records(content, self._layout.separator):
            cells = record.cells or [""]
            is_among_rows = self._layout.last_header_line < record.line < padding
            if not is_among_rows or self._is_filler(record):
                self.skipped += record.line != header.line
                continue
            if record.end > record.line:
                written = itertools.islice(source, record.line - 1 - passed, record.end - passed)
                self._check_quotes(record, list(written))
                passed = record.end
            if filled(cells[width:]) or (len(cells) < named and self._layout.separator == " "):
                raise self._misfit(record)
            if len(cells) >= named:
                has_whole_row = True
            elif shortest is None or len(cells) < len(shortest.cells):
                shortest = record
            lengths[_length(cells)] += 1
            yield record.line, cells[:width] + [""] * (width - len(cells))
        if shortest:  # Excel leaves off last cells that are empty, but a lost cell looks the same
            as_short = sum(n for length, n in lengths.items() if length <= len(shortest.cells))
            left_off = set(map(fold, self._layout.header[len(shortest.cells) : named]))
            if not (has_whole_row or left_off <= self._unused) or 2 * as_short <= lengths.total():
                raise self._misfit(shortest)

    def _start_of_padding(self, content: bytes) -> float:
        """The line from which a spreadsheet's several empty rows run to the end of the file."""
        body = content.rstrip(f"{self._layout.separator}\n".encode())
        empty_rows = content[len(body) :].count(b"\n") - 1
        return body.count(b"\n") + 2 if empty_rows > 1 else math.inf

    def _is_filler(self, record: Record) -> bool:
        """An empty row, the header again, a rule under it, or a comment."""
        cells = record.cells
        first = cells[0].strip() if cells else ""
        if first and first[0] not in "#-:`+=" and [first] != self._header[:1]:
            return False
        if cells == [""] and self._width == 1:  # how one missing cell is written
            return False
        if not filled(cells):  # separators alone are how a row of missing cells is written
            is_row = len(cells) == self._width > 1 or (self._width == 1 and not cells)
            return not (is_row and self._keeps_missing_rows)
        if [cell.strip() for cell in cells] == self._header:
            return True
        is_rule = all(re.fullmatch(r"[-:=+]{3,}|", cell.strip()) for cell in cells)
        if is_rule and record.line == self._layout.header_record.end + 1:
            return True
        if len(cells) == self._width:
            return False
        is_lone = len(cells) == 1 and first.startswith("#") and not self._has_tags
        return is_lone or bool(re.match(r"#+(\s|$)|```", first))

    def _check_quotes(self, record: Record, lines: list[bytes]) -> None:
        """A stray quotation mark would take the rows after it into one cell."""
        separator, width = self._layout.separator, self._width
        try:  # a cell of several lines must end where its closing quote does
            written = [line.decode() for line in lines]
            list(csv.reader(written, delimiter=separator, skipinitialspace=True, strict=True))
            is_unclosed = False
        except csv.Error:
            is_unclosed = True
        # A letter has commas too, but at the end of a line or before a space.
        joins = re.compile(rf"{re.escape(separator)}(?=\S)")
        cells = [cell.split("\n") for cell in record.cells if "\n" in cell]
        inner = [len(joins.findall(line)) for cell in cells for line in cell[1:-1]]
        holds_rows = width > 1 and set(inner) == {width - 1}
        if is_unclosed or holds_rows or len(record.cells) != width:
            raise InputError(
                f"Line {record.line} of {self._name}: a quotation mark opens here and takes in "
                "the rows after it. Check its quotes."
            )

    def _misfit(self, record: Record) -> InputError:
        line, separator = self._layout.header_record.line, self._layout.separator
        model = f"the header on line {line} has" if line else "most lines have"
        return InputError(
            f"Line {record.line} of {self._name} has {len(record.cells)} cells, but {model} "
            f"{self._width}. Give it a cell for each column, with quotes around any that holds "
            f"{separator!r}; or delete it if it is not data."
        )


def _length(cells: list[str]) -> int:
    length = len(cells)
    while length and not cells[length - 1].strip():
        length -= 1
    return length
