"""Rows under the header that are not data, such as a logger's units or a survey's questions."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from typing import Literal

from gpunn.cli.files.layout import Layout, Record, is_rule, records
from gpunn.cli.files.request import Format, Wanted
from gpunn.errors import InputError
from gpunn.tables import units
from gpunn.tables.spelling import NO_VALUE, fold
from gpunn.tables.text import guess_kind

_MOST_HEADERS = 3
_FEWEST_DATA_ROWS = 3  # to compare those with
_COMPARED_ROWS = 100


def find_further_headers(
    name: str, content: bytes, layout: Layout, wanted: Wanted, given: Format
) -> list[Record]:
    """Return as many rows as the user said to skip, or else those that plainly are not data.

    A row that may or may not be data is refused. When predicting, even a plain case is refused,
    since dropping a row would move every later prediction up a line.
    """
    header_line = layout.header_record.line
    if given.skipped_rows is not None:
        below = (r for r in records(content, layout.separator) if r.line > header_line and r.cells)
        return list(itertools.islice(below, given.skipped_rows))
    rows = _first_rows(layout, _missing_texts(wanted, given))
    if not header_line or len(rows) < _MOST_HEADERS + _FEWEST_DATA_ROWS:
        return []
    columns = list(zip(*(row.cells for row in rows[_MOST_HEADERS:])))
    headers: list[Record] = []
    for row in rows[:_MOST_HEADERS]:
        counts = Counter(map(_classify_cell, row.cells, columns))
        is_header = counts["word"] > 1 and not counts["data"]
        has_questions = counts["question"] > 1 and not counts["data"]
        if is_header and not wanted.answers_each_row:
            headers.append(row)
        elif counts["word"] > counts["data"] or has_questions:
            raise InputError(
                f"Line {row.line} of {name} is unlike the rows under it, as a row of units or "
                f"questions would be. If it is not data, pass --skip-rows {len(headers) + 1}; if "
                f"it is, pass --skip-rows {len(headers)}."
            )
        else:
            break
    return headers


def _missing_texts(wanted: Wanted, given: Format) -> set[str]:
    marks = list(given.missing)
    for column in (wanted.inputs or {}).values():
        marks += column.spelling.missing
    return NO_VALUE | set(map(fold, marks))


def _first_rows(layout: Layout, missing: set[str]) -> list[Record]:
    """Return the first whole rows under the header, with their missing cells made empty."""
    header = layout.header_record
    below = [record for record in layout.head if record.line > header.line]
    rows = []
    for record in below[: _COMPARED_ROWS - 1]:
        is_whole = len(record.cells) == len(layout.header)
        if is_whole and record.cells != header.cells and not is_rule(record.cells):
            cells = ["" if fold(cell) in missing else cell for cell in record.cells]
            rows.append(record._replace(cells=cells))
    return rows


def _classify_cell(cell: str, column: Sequence[str]) -> Literal["data", "word", "question"] | None:
    """A word is text over numbers or dates. A question is long text over a few short levels."""
    present = [other for other in column if other]
    if not (cell and present):
        return None
    if fold(cell) in map(fold, present):
        return "data"
    if guess_kind(present) != "category":
        return "data" if _is_number_or_date(cell, present) else "word"
    has_few_levels = 4 * len(set(present)) <= len(present)
    is_question = cell.endswith("?") or len(cell) > max(map(len, present))
    return "question" if has_few_levels and is_question else None


def _is_number_or_date(cell: str, column: Sequence[str]) -> bool:
    if re.fullmatch(r"\(\d+\)", cell):  # This numbers a column, unless brackets mean minus here.
        return any("(" in other for other in column)
    has_units = any(units.split(text).number != text for text in map(fold, column))
    value = units.split(fold(cell)).number if has_units else cell
    return guess_kind([value]) != "category"
