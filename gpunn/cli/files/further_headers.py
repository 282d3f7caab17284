"""Rows under the header that are not data, such as a logger's units or a survey's questions."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from gpunn.cli.files.layout import Layout, Record, records
from gpunn.cli.files.request import Format, Wanted
from gpunn.errors import InputError
from gpunn.tables import units
from gpunn.tables.spelling import NO_VALUE, fold
from gpunn.tables.text import guess_kind

_MOST_ROWS = 3
_FEWEST_BELOW = 3
_JUDGED_ROWS = 100


def with_further_headers(
    name: str, content: bytes, layout: Layout, wanted: Wanted, given: Format
) -> Layout:
    """Unless the user has said how many there are, a row that may be data is refused.

    So is any such row where each row gets an answer, since dropping it would shift them all.
    """
    header_line = layout.header_record.line
    if (count := given.skipped_rows) is not None:
        rows = (r for r in records(content, layout.separator) if r.line > header_line and r.cells)
        return replace(layout, further_headers=list(itertools.islice(rows, count)))
    trained = [
        mark for column in (wanted.inputs or {}).values() for mark in column.spelling.missing
    ]
    gaps = NO_VALUE | set(map(fold, [*given.missing, *trained]))
    below = (
        [
            record._replace(cells=["" if fold(cell) in gaps else cell for cell in record.cells])
            for record in layout.head[: layout.head.index(layout.header_record) + _JUDGED_ROWS]
            if record.line > header_line and _may_be_row(record, layout)
        ]
        if header_line
        else []
    )
    columns = list(zip(*(record.cells for record in below[_MOST_ROWS:])))
    if len(below) < _MOST_ROWS + _FEWEST_BELOW:
        return layout
    further: list[Record] = []
    for record in below[:_MOST_ROWS]:
        verdicts = Counter(map(_verdict, record.cells, columns))
        if verdicts["word"] > 1 and not (verdicts["alike"] or wanted.answers_each_row):
            further.append(record)
        elif verdicts["word"] > verdicts["alike"] or (
            verdicts["long"] > 1 and not verdicts["alike"]
        ):
            raise InputError(
                f"Line {record.line} of {name} is unlike the rows under it, as a row of units or "
                f"questions would be. If it is not data, pass --skip-rows {len(further) + 1}; if "
                f"it is, pass --skip-rows {len(further)}."
            )
        else:
            break
    return replace(layout, further_headers=further)


def _may_be_row(record: Record, layout: Layout) -> bool:
    """Not a comment, a rule or the header again, which are skipped wherever they are."""
    is_rule = all(re.fullmatch(r"[-:=+]{3,}|", cell.strip()) for cell in record.cells)
    is_header = record.cells == layout.header_record.cells
    return len(record.cells) == len(layout.header) and not (is_rule or is_header)


def _verdict(cell: str, column: Sequence[str]) -> str:
    """A "word" stands over numbers or dates, and a "long" text over a few short levels."""
    present = [other for other in column if other]
    if not (cell and present):
        return "unknown"
    if fold(cell) in map(fold, present):
        return "alike"
    if guess_kind(present) != "category":
        return "alike" if _is_a_value(cell, present) else "word"
    is_repetitive = 4 * len(set(present)) <= len(present)
    is_question = cell.endswith("?") or len(cell) > max(map(len, present))
    return "long" if is_repetitive and is_question else "unknown"


def _is_a_value(cell: str, column: Sequence[str]) -> bool:
    if re.fullmatch(r"\(\d+\)", cell):  # a column's number, unless this is a ledger's minus
        return any("(" in other for other in column)
    measure = units.split(fold(cell))
    has_units = any(units.split(fold(other)).number != fold(other) for other in column)
    return guess_kind([measure.number if has_units else cell]) != "category"
