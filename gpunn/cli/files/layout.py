"""Finding the separator and the header of a text table, among any titles and comments."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpunn.cli.files.request import Format
from gpunn.errors import InputError
from gpunn.tables.spelling import NO_VALUE, fold
from gpunn.tables.text import guess_kind

SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "spaces"}
_HEAD_RECORDS = 100  # are enough to show the separator and the header
_WIDE_HEAD_RECORDS = 30  # are enough if they hold _HEAD_CELLS cells
_HEAD_CELLS = 20_000
_MAX_PREAMBLE = 2**18  # characters, other than comments, in which to look for an expected name
_LONGEST_CELL = 2**31 - 1  # the highest limit that the csv module takes on every platform


class Record(NamedTuple):
    """The cells of one line, or of several lines if a quoted cell spans them."""

    line: int
    last_line: int
    cells: list[str]


@dataclass(frozen=True)
class Layout:
    separator: str
    header: list[str]
    header_record: Record  # A file with no header has an empty one on line 0.
    head: list[Record]  # the first records that are not empty, the header among them
    further_headers: Sequence[Record] = ()  # rows under the header, such as one of units

    @property
    def last_header_line(self) -> int:
        return [self.header_record, *self.further_headers][-1].last_line


class _Candidate(NamedTuple):
    """One way to split the file, with the likeliest header when it is split so."""

    score: tuple[int, ...]
    separator: str
    header: Record
    head: list[Record]


def cell_reader(lines: Iterable[bytes], separator: str) -> Any:
    """Return a `csv.reader`. With a space as the separator, any run of blanks separates."""
    csv.field_size_limit(_LONGEST_CELL)
    texts: Iterator[str] = map(bytes.decode, lines)
    if separator == " ":
        texts = (text.replace("\t", " ").strip() + "\n" for text in texts)
    return csv.reader(texts, delimiter=separator, skipinitialspace=True)


def records(content: bytes, separator: str) -> Iterator[Record]:
    reader = cell_reader(io.BytesIO(content), separator)
    line = 1
    for cells in reader:
        yield Record(line, reader.line_num, cells)
        line = reader.line_num + 1


def count_filled(cells: Sequence[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def is_rule(cells: Sequence[str]) -> bool:
    """Return whether the cells draw a line, as those under a Markdown table's header do."""
    return all(re.fullmatch(r"[-:=+]{3,}|", cell.strip()) for cell in cells)


def find_layout(name: str, content: bytes, expected: Collection[str], given: Format) -> Layout:
    """`expected` names some columns, which helps to tell the header from a title."""
    expected = [label for label in expected if not label.isdecimal()]  # Any cell may be a number.
    folded = set() if given.has_header is False else set(map(fold, expected))
    candidates = []
    for separator in [given.separator] if given.separator else SEPARATORS:
        if head := _read_head(content, separator, folded):
            candidates.append(_candidate(head, separator, folded))
    if not candidates:
        raise InputError(f"{name} is empty.")
    best = max(candidates, key=lambda candidate: candidate.score)
    if given.has_header is False:
        numbers = [str(number) for number in range(1, len(best.header.cells) + 1)]
        return Layout(best.separator, numbers, Record(0, 0, []), best.head)

    is_styled_like_r = best.separator == " " or content.startswith(b'"')
    names = _column_names(best, folded, is_styled_like_r)
    layout = Layout(best.separator, names, best.header, best.head)
    _check_no_row_is_lost(name, layout, expected, is_declared=bool(given.has_header))
    return layout


def _read_head(content: bytes, separator: str, expected: set[str]) -> list[Record]:
    """Read on until there are enough records after the one that has most of the expected names."""
    head = []
    most_names = characters = 0
    record_count = cell_count = 0
    for record in records(content, separator):
        if not any(map(str.strip, record.cells)):
            continue
        head.append(record)
        if _is_comment(record):
            continue
        names = _count_names(record, expected)
        if names > most_names:
            most_names = names
            record_count = cell_count = 0
        record_count += 1
        cell_count += len(record.cells)
        characters += sum(map(len, record.cells)) + len(record.cells)
        enough = _HEAD_RECORDS if cell_count < _HEAD_CELLS else _WIDE_HEAD_RECORDS
        may_be_preamble = expected and not most_names and characters < _MAX_PREAMBLE
        if record_count >= enough and not may_be_preamble:
            break
    return head


def _candidate(head: list[Record], separator: str, expected: set[str]) -> _Candidate:
    body = [record for record in head if not _is_comment(record)] or head
    name_counts = [_count_names(record, expected) for record in body]
    start = name_counts.index(max(name_counts))
    body = body[start : start + _HEAD_RECORDS]
    widths = Counter(len(record.cells) for record in body)
    usual_width, records_of_usual_width = widths.most_common(1)[0]
    most_filled = max(count_filled(record.cells) for record in body)

    def rank(record: Record) -> tuple[int, bool, bool, bool]:
        return (
            _count_names(record, expected),
            2 * count_filled(record.cells) > most_filled,
            len(record.cells) == usual_width,
            not _is_comment(record),
        )

    header = max(head, key=rank)  # Of equals, this takes the first.
    score = (
        _count_names(header, expected),
        min(usual_width, len(header.cells)) > 1,
        separator != " ",  # Names and dates hold spaces too, so any other separator is likelier.
        records_of_usual_width,
    )
    return _Candidate(score, separator, header, head)


def _count_names(record: Record, expected: set[str]) -> int:
    return len(expected.intersection(map(fold, record.cells))) if expected else 0


def _is_comment(record: Record) -> bool:
    return bool(re.match(r"#+(\s|$)", record.cells[0]))


def _column_names(candidate: _Candidate, expected: set[str], is_styled_like_r: bool) -> list[str]:
    names = [" ".join(cell.split()) for cell in candidate.header.cells]
    rows = [record.cells for record in candidate.head if record.line > candidate.header.line]
    # NumPy writes its header as a comment.
    if names[0] == "#" and rows and len(names) == len(rows[0]) + 1:
        del names[0]
    elif fold(names[0].removeprefix("# ")) in expected:
        names[0] = names[0].removeprefix("# ")
    if _have_row_names(rows, len(names), is_styled_like_r):
        names.insert(0, "")
    return names


def _have_row_names(rows: list[list[str]], header_width: int, is_styled_like_r: bool) -> bool:
    """R writes a name before each row, and none in the header for that column."""
    if not rows or any(len(row) != header_width + 1 for row in rows):
        return False
    names = [row[0] for row in rows]
    are_distinct = len(set(names)) == len(names)
    has_last_column = any(row[-1].strip() for row in rows)
    if not (are_distinct and has_last_column):
        return False
    are_row_numbers = names == [str(number) for number in range(1, len(rows) + 1)]
    return is_styled_like_r or are_row_numbers or guess_kind(names) == "category"


def _check_no_row_is_lost(
    name: str, layout: Layout, expected: Collection[str], *, is_declared: bool
) -> None:
    """Refuse a header, or a line above it, that looks like data."""
    header = layout.header_record
    width = len(layout.header)
    others = [r for r in layout.head if len(r.cells) == width and r.cells != header.cells]
    columns = list(zip(*(record.cells for record in others if record.line > header.line)))
    if not columns:
        return
    names_found = len(set(expected) & set(layout.header))
    is_certain = is_declared or names_found > 1 or _is_numbered_header(header.cells, columns)
    if not is_certain and _count_data_cells(layout.header, columns) > names_found:
        raise InputError(
            f"Line {header.line} of {name} looks like data, not a header. Add a first line of "
            "column names, or pass --no-header to call the columns 1, 2 and so on; if it is the "
            "header, pass --header."
        )
    for record in itertools.takewhile(lambda record: record.line < header.line, others):
        may_be_row = count_filled(record.cells) == width and not record.cells[0].startswith("#")
        if may_be_row and _count_data_cells(record.cells, columns) > 1:
            raise InputError(
                f"Line {record.line} of {name} looks like data, but is above the header on line "
                f"{header.line}. Move the header to the top, or delete the lines above it."
            )


def _count_data_cells(cells: Sequence[str], columns: Sequence[Sequence[str]]) -> int:
    """Count the cells that are like their column, or return 0 if any cell plainly is not."""
    count = 0
    for cell, column in zip(cells, columns):
        if fold(cell) in NO_VALUE:
            continue
        kind = guess_kind(column)
        holds_values = kind != "category"
        has_few_levels = 2 * len(set(column)) <= len(column)
        if (holds_values and guess_kind([cell]) == kind) or cell.strip() in map(str.strip, column):
            count += 1
        elif holds_values or has_few_levels:
            return 0
    return count


def _is_numbered_header(cells: Sequence[str], columns: Sequence[Sequence[str]]) -> bool:
    """Return whether the cells are rising years, or count from 0 as pandas' labels do."""
    numbers = [int(cell) for cell in cells if cell.isdecimal() and len(cell) < 9]
    if len(numbers) < 2 or numbers != sorted(set(numbers)):
        return False
    if all(cell in column for cell, column in zip(cells, columns)):
        return False
    are_years = numbers[0] > 1800 and numbers[-1] < 2100
    are_positions = len(numbers) >= 3 and numbers == list(range(len(numbers)))
    return are_years or are_positions
