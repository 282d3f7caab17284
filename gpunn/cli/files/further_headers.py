"""Rows under the header that are not data, such as a logger's units or a survey's questions."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from gpunn.cli.files.layout import Layout, Record
from gpunn.errors import InputError
from gpunn.tables.spelling import NO_VALUE, fold
from gpunn.tables.text import guess_kind

_MOST_ROWS = 3
_FEWEST_BELOW = 3


def with_further_headers(name: str, layout: Layout, count: int | None) -> Layout:
    """`count` is the user's word. Without it, a row that may be data is refused, never dropped."""
    below = [record for record in layout.head if record.line > layout.header_record.line]
    if count is not None:
        if count >= len(below):
            raise InputError(f"--skip-rows is {count}, but {name} has fewer rows to skip.")
        return replace(layout, further_headers=below[:count])
    below = [record for record in below if _may_be_row(record, layout)]
    columns = list(zip(*(record.cells for record in below[_MOST_ROWS:])))
    if not layout.header_record.line or len(below) < _MOST_ROWS + _FEWEST_BELOW:
        return layout
    further: list[Record] = []
    for record in below[:_MOST_ROWS]:
        verdicts = Counter(map(_verdict, record.cells, columns))
        if verdicts["word"] > 1 and not verdicts["alike"]:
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
    present = [other for other in column if fold(other) not in NO_VALUE]
    if fold(cell) in NO_VALUE or not present or _may_be_a_value(cell, present):
        return "alike" if fold(cell) not in NO_VALUE and present else "unknown"
    if guess_kind(present) != "category":
        return "word"
    is_repetitive = 4 * len(set(present)) <= len(present)
    return "long" if is_repetitive and len(cell) > max(map(len, present)) else "unknown"


def _may_be_a_value(cell: str, column: Sequence[str]) -> bool:
    if fold(cell) in map(fold, column):
        return True
    return bool(re.match(r"\W*\d", cell)) or guess_kind([cell]) != "category"
