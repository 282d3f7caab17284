"""The separator and the header of a text table, among whatever people put around them."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpunn.cli.files.request import Format
from gpunn.errors import InputError
from gpunn.tables.spelling import NO_VALUE, fold
from gpunn.tables.text import guess_kind

SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "spaces"}
_HEAD_RECORDS = 30, 100  # fewest and most in which to find the separator and the header
_HEAD_CELLS = 20_000
_PREAMBLE_BYTES = 2**18  # above the header, in lines that are no comments
_LONGEST_CELL = 2**31 - 1


class Record(NamedTuple):
    line: int  # that it starts on
    end: int  # its last line
    cells: list[str]


@dataclass(frozen=True)
class Layout:
    separator: str
    header: list[str]
    header_record: Record  # on line 0, with no cells, if the file has none
    head: list[Record]  # the first records that are not empty, the header among them
    further_headers: Sequence[Record] = ()  # under it, such as a row of units

    @property
    def last_header_line(self) -> int:
        return [self.header_record, *self.further_headers][-1].end


def records(content: bytes, separator: str) -> Iterator[Record]:
    csv.field_size_limit(_LONGEST_CELL)
    lines: Iterator[str] = io.TextIOWrapper(io.BytesIO(content), "utf-8", newline="\n")
    if separator == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=True), 1
    for cells in reader:
        yield Record(line, reader.line_num, cells)
        line = reader.line_num + 1


def filled(cells: Sequence[str]) -> int:
    return sum(map(bool, map(str.strip, cells)))


def find_layout(name: str, content: bytes, expected: Collection[str], given: Format) -> Layout:
    """`expected` names some columns, which helps to tell the header from a title."""
    expected = [name for name in expected if not name.isdecimal()]  # any cell may be a number
    wanted = {fold(name) for name in expected if given.has_header is not False}
    candidates = []
    for separator in [given.separator] if given.separator else SEPARATORS:
        if head := _head(content, separator, wanted):
            candidates.append((*_best_header(head, wanted, separator), separator, head))
    if not candidates:
        raise InputError(f"{name} is empty.")
    _, record, separator, head = max(candidates, key=lambda candidate: candidate[0])
    if given.has_header is False:
        numbers = [str(number) for number in range(1, len(record.cells) + 1)]
        return Layout(separator, numbers, Record(0, 0, []), head)

    header = [" ".join(cell.split()) for cell in record.cells]
    below = [other.cells for other in head if other.line > record.line]
    if header[0] == "#" and below and len(header) == len(below[0]) + 1:  # as NumPy writes one
        del header[0]
    elif fold(header[0].removeprefix("# ")) in wanted:
        header[0] = header[0].removeprefix("# ")
    if _have_row_names(header, below, is_like_rs=separator == " " or content.startswith(b'"')):
        header.insert(0, "")
    layout = Layout(separator, header, record, head)
    _check_no_row_is_lost(name, layout, is_certain=bool(given.has_header), expected=expected)
    return layout


def _head(content: bytes, separator: str, wanted: set[str]) -> list[Record]:
    """Enough records to judge by, after any comments and after the one that names most columns."""
    head: list[Record] = []
    count, cells, size, most_named, (fewest, most) = 0, 0, 0, 0, _HEAD_RECORDS
    for record in records(content, separator):
        if not any(map(str.strip, record.cells)):
            continue
        head.append(record)
        if (named := _named(record, wanted)) > most_named and not _is_comment(record):
            count, cells, most_named = 0, 0, named
        if not _is_comment(record):
            count, cells = count + 1, cells + len(record.cells)
            size += sum(map(len, record.cells)) + len(record.cells)
        may_be_preamble = wanted and not most_named and size < _PREAMBLE_BYTES
        if count >= (most if cells < _HEAD_CELLS else fewest) and not may_be_preamble:
            break
    return head


def _best_header(
    head: list[Record], wanted: set[str], separator: str
) -> tuple[tuple[int, ...], Record]:
    """The likeliest header, and how well this separator explains the file."""
    body = [record for record in head if not _is_comment(record)] or head
    most_named = max(_named(record, wanted) for record in body)
    body = list(itertools.dropwhile(lambda record: _named(record, wanted) < most_named, body))
    body = body[: _HEAD_RECORDS[1]]
    width, agreeing = Counter(len(record.cells) for record in body).most_common(1)[0]
    fullest = max(filled(record.cells) for record in body)

    def rank(record: Record) -> tuple[int, bool, bool, bool]:
        cells = record.cells
        is_full = 2 * filled(cells) > fullest
        return _named(record, wanted), is_full, len(cells) == width, not _is_comment(record)

    header = max(head, key=rank)  # the first of equals
    is_split = min(width, len(header.cells)) > 1
    # Spaces are in names and dates too, so they separate only where nothing else does.
    return (rank(header)[0], is_split, separator != " ", agreeing), header


def _named(record: Record, wanted: set[str]) -> int:
    return len(wanted.intersection(map(fold, record.cells))) if wanted else 0


def _is_comment(record: Record) -> bool:
    return bool(re.match(r"#+(\s|$)", record.cells[0]))


def _have_row_names(header: list[str], rows: list[list[str]], *, is_like_rs: bool) -> bool:
    """R writes a name before each row, and none in the header for that column."""
    if not rows or any(len(row) != len(header) + 1 for row in rows):
        return False
    names = [row[0] for row in rows]
    are_counted = names == [str(number) for number in range(1, len(rows) + 1)]
    are_names = is_like_rs or are_counted or guess_kind(names) == "category"
    return are_names and len(set(names)) == len(names) and any(row[-1].strip() for row in rows)


def _check_no_row_is_lost(
    name: str, layout: Layout, *, is_certain: bool, expected: Collection[str]
) -> None:
    header, width = layout.header_record, len(layout.header)
    same = [r for r in layout.head if len(r.cells) == width and r.cells != header.cells]
    columns = list(zip(*(record.cells for record in same if record.line > header.line)))
    if not columns:
        return
    named = len(set(expected) & set(layout.header))
    is_certain = is_certain or named > 1 or _counts(header.cells, columns)
    if not is_certain and _likeness(layout.header, columns) > named:
        raise InputError(
            f"Line {header.line} of {name} looks like data, not a header. Add a first line of "
            "column names, or pass --no-header to call the columns 1, 2 and so on; if it is the "
            "header, pass --header."
        )
    for record in same:
        is_above = record.line < header.line and not record.cells[0].startswith("#")
        if is_above and filled(record.cells) == width and _likeness(record.cells, columns) > 1:
            raise InputError(
                f"Line {record.line} of {name} looks like data, but is above the header on line "
                f"{header.line}. Move the header to the top, or delete the lines above it."
            )


def _likeness(cells: Sequence[str], columns: Sequence[Sequence[str]]) -> int:
    """How many cells are like those under them; 0 if any plainly is not."""
    alike = 0
    for cell, column in zip(cells, columns):
        if fold(cell) in NO_VALUE:
            continue
        kind, usual = guess_kind([cell]), guess_kind(column)
        if kind == usual != "category" or cell.strip() in map(str.strip, column):
            alike += 1
        elif usual != "category" or 2 * len(set(column)) <= len(column):
            return 0
    return alike


def _counts(cells: Sequence[str], columns: Sequence[Sequence[str]]) -> bool:
    """Whether a header of numbers counts years, or counts from 0 as pandas' does."""
    numbers = [int(cell) for cell in cells if cell.isdecimal() and len(cell) < 9]
    if len(numbers) < 2 or numbers != sorted(set(numbers)):
        return False
    recur = all(cell in column for cell, column in zip(cells, columns))
    are_years = numbers[0] > 1800 and numbers[-1] < 2100
    return not recur and (are_years or numbers == list(range(max(3, len(numbers)))))
