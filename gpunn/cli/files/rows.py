"""Picking out a file's rows from its titles, comments and padding, and refusing broken rows.

pandas cannot do this: it pads a short row without a word, and it knows no line numbers.
"""

import csv
import io
import itertools
import math
import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpunn.backend.device import Host
from gpunn.cli.files.layout import Layout, Record, cell_reader, count_filled, is_rule
from gpunn.cli.files.request import Wanted
from gpunn.errors import InputError
from gpunn.tables.spelling import fold

_SAMPLE_CELLS = 25_000  # About this many decide the columns' types.
_FEWEST_SAMPLE_ROWS = 100
_MOST_SAMPLE_ROWS = 600
_TOTALS = {"total", "totals", "sum", "grand total", "subtotal"}
_QUOTE = ord('"')


@dataclass(frozen=True)
class Rows:
    text: bytes  # CSV with no header, in which every row has a cell for each column
    separator: str
    lines: Host  # the line of the file that each row starts on
    sample: list[tuple[str, ...]]  # for each column, its cells in rows from all over the file
    skipped: int  # how many records were neither rows nor the header


def find_rows(name: str, content: bytes, layout: Layout, wanted: Wanted) -> Rows:
    finder = _RowFinder(name, layout, wanted)
    buffer = io.BytesIO()
    lines = array("i")
    offsets = array("q", [0])
    for line, row in finder.rows(content):
        buffer.write(row)
        lines.append(line)
        offsets.append(buffer.tell())
    if not lines:
        line = layout.header_record.line
        raise InputError(f"{name} has no rows under its header on line {line}.")
    text = buffer.getvalue()
    finder.check_short_rows(text, len(lines))

    sampled = [text[offsets[row] : offsets[row + 1]] for row in _sample(len(lines), layout)]
    sample = list(cell_reader(sampled, finder.separator))
    if _ends_in_totals(sample):
        raise InputError(f"Line {lines[-1]} of {name} looks like a row of totals. Delete it.")
    return Rows(text, finder.separator, np.array(lines), list(zip(*sample)), finder.skipped)


def _sample(row_count: int, layout: Layout) -> list[int]:
    """Return row numbers from the first to the last, since a file may be sorted."""
    size = np.clip(_SAMPLE_CELLS // len(layout.header), _FEWEST_SAMPLE_ROWS, _MOST_SAMPLE_ROWS)
    rows: list[int] = np.linspace(0, row_count - 1, min(size, row_count), dtype=int).tolist()
    return rows


def _ends_in_totals(sample: list[list[str]]) -> bool:
    *others, last = sample
    label = next((fold(cell) for cell in last if cell.strip()), "").rstrip(":")
    if label not in _TOTALS or len(others) < 2:
        return False
    return not any(label in map(fold, row) for row in others)


def _quoted_cell_pattern(separator: str) -> re.Pattern[bytes]:
    """Match a cell that starts and ends with a quotation mark, with any others in it doubled."""
    separator = re.escape(separator)
    return re.compile(rf'"(?<![^{separator}]")[^"]*+(?:""[^"]*+)*+"(?=[{separator}\n])'.encode())


def _filler_pattern(separator: str, header: list[str]) -> re.Pattern[bytes]:
    """Match a line that is empty or a rule, or that starts with the header's first two names."""
    separator = re.escape(separator)
    empty_or_rule = rf'[-:=+"\s{separator}]*+$'
    names = [re.escape(name).replace('"', '"*') for name in header[:2]]
    like_header = '[ "]*+' + f'[ "]*+{separator}[ "]*+'.join(names)
    return re.compile((f"{empty_or_rule}|{like_header}" if header else empty_or_rule).encode())


class _RowFinder:
    def __init__(self, name: str, layout: Layout, wanted: Wanted) -> None:
        self._name = name
        self._layout = layout
        self._wanted = wanted
        self._width = len(layout.header)
        # A row needs no cells for unnamed columns at the end.
        self._needed = max((n for n, label in enumerate(layout.header, 1) if label), default=1)
        self._header = [cell.strip() for cell in layout.header_record.cells]
        self._has_hashtags = any(
            len(record.cells) == self._width and re.match(r"#\w", record.cells[0])
            for record in layout.head
            if record.line > layout.header_record.line
        )
        self._short_count = 0
        self._shortest: Record | None = None
        self.skipped = 0

        # pandas splits at single bytes, so rows with any other separator are written with tabs.
        is_one_byte = layout.separator.isascii() and layout.separator != " "
        self.separator = layout.separator if is_one_byte else "\t"
        self._separator_byte = self.separator.encode()
        self._quoted_cell = _quoted_cell_pattern(self.separator)
        self._may_be_filler = _filler_pattern(self.separator, self._header)

    def rows(self, content: bytes) -> Iterator[tuple[int, bytes]]:
        """Yield each row's line number and text."""
        header_end = self._layout.last_header_line
        padding_start = self._start_of_padding(content)
        keeps_separator = self.separator == self._layout.separator
        source = io.BytesIO(content)
        line = 1
        for text in source:
            if line > header_end and keeps_separator and self._is_whole_row(text):
                yield line, text
                line += 1
                continue
            # The reader takes further lines from `source` if a quoted cell spans them.
            start = source.tell() - len(text)
            reader = cell_reader(itertools.chain([text], source), self._layout.separator)
            cells = next(reader)
            record = Record(line, line + reader.line_num - 1, cells)
            if header_end < line < padding_start and not self._is_filler(record):
                if record.last_line > line:
                    self._check_quotes(record, content[start : source.tell()])
                yield line, self._as_whole_row(record)
            elif line != self._layout.header_record.line:
                self.skipped += 1
            line = record.last_line + 1

    def check_short_rows(self, text: bytes, row_count: int) -> None:
        """Excel leaves off a row's last cells if they are empty, but a lost cell looks the same.

        So a short row is accepted only if the columns that it lacks are empty in most rows.
        """
        if self._shortest is None:
            return
        length = len(self._shortest.cells)
        rows = cell_reader(io.BytesIO(text), self.separator)
        empty_count = sum(1 for cells in rows if not count_filled(cells[length:]))
        # If every row lacks them, they must be columns that the model has no use for.
        lacking = set(map(fold, self._layout.header[length : self._needed]))
        inputs = self._wanted.inputs or {}
        unused = {fold(name) for name, column in inputs.items() if column.is_unused}
        is_explained = self._short_count < row_count or lacking <= unused
        if not is_explained or 2 * empty_count <= row_count:
            raise self._wrong_width(self._shortest)

    def _is_whole_row(self, text: bytes) -> bool:
        """Return True only for a line that is certainly one row, with a cell for each column."""
        if self._may_be_filler.match(text):
            return False
        if _QUOTE in text:
            text = self._quoted_cell.sub(b"", text)
        return _QUOTE not in text and text.count(self._separator_byte) == self._width - 1

    def _as_whole_row(self, record: Record) -> bytes:
        """Write a row again, with just one cell for each column."""
        cells = record.cells or [""]
        is_short = len(cells) < self._needed
        # Spaces cannot show an empty cell, so there is no telling which cell a short row lacks.
        if count_filled(cells[self._width :]) or (is_short and self._layout.separator == " "):
            raise self._wrong_width(record)
        if is_short:
            self._short_count += 1
            if self._shortest is None or len(cells) < len(self._shortest.cells):
                self._shortest = record
        padded = cells[: self._width] + [""] * (self._width - len(cells))
        text = io.StringIO()
        csv.writer(text, delimiter=self.separator, lineterminator="\n").writerow(padded)
        return text.getvalue().encode()

    def _start_of_padding(self, content: bytes) -> float:
        """Return the line on which two or more empty rows at the end of the file start."""
        body_end = len(content.rstrip(f"{self._layout.separator}\n".encode()))
        empty_rows = content.count(b"\n", body_end) - 1
        return content.count(b"\n") - empty_rows + 1 if empty_rows > 1 else math.inf

    def _is_filler(self, record: Record) -> bool:
        """Return whether this is an empty row, the header again, a rule under it, or a comment."""
        cells = record.cells
        if cells == [""] and self._width == 1:  # A lone missing cell is written as "".
            return False
        if not any(map(str.strip, cells)):  # A row of missing cells is written as separators.
            is_row = (len(cells) or 1) == self._width
            return not (is_row and self._wanted.answers_each_row)
        if [cell.strip() for cell in cells] == self._header:
            return True
        if record.line == self._layout.header_record.last_line + 1 and is_rule(cells):
            return True
        if len(cells) == self._width:
            return False
        first = cells[0].strip()
        is_lone_hash = len(cells) == 1 and first.startswith("#") and not self._has_hashtags
        return is_lone_hash or bool(re.match(r"#+(\s|$)|```", first))

    def _check_quotes(self, record: Record, text: bytes) -> None:
        """Refuse a record of several lines in which a stray quotation mark has taken in rows."""
        separator = self._layout.separator
        try:
            lines = io.StringIO(text.decode(), newline="\n")
            list(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True))
            is_closed = True
        except csv.Error:
            is_closed = False
        # Prose has commas too, but those come before a space or at the end of a line.
        between_cells = re.compile(rf"{re.escape(separator)}(?=\S)")
        inner_lines = [line for cell in record.cells for line in cell.split("\n")[1:-1]]
        inner_widths = {len(between_cells.findall(line)) + 1 for line in inner_lines}
        holds_rows = self._width > 1 and inner_widths == {self._width}
        if not is_closed or holds_rows or len(record.cells) != self._width:
            raise InputError(
                f"Line {record.line} of {self._name}: a quotation mark opens here and takes in "
                "the rows after it. Check its quotes."
            )

    def _wrong_width(self, record: Record) -> InputError:
        header_line = self._layout.header_record.line
        others = f"the header on line {header_line} has" if header_line else "most lines have"
        return InputError(
            f"Line {record.line} of {self._name} has {len(record.cells)} cells, but {others} "
            f"{self._width}. Give it a cell for each column, with quotes around any that holds "
            f"{self._layout.separator!r}; or delete it if it is not data."
        )
