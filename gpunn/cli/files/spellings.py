"""Deciding how each column of a file is spelled: its decimal mark, order of dates and so on."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpunn.cli.files.request import Format
from gpunn.tables.spelling import Spelling
from gpunn.tables.text import TextColumn

_STRAY_SHARE = 0.05  # A decimal mark that fewer rows have may be a slip, or a list such as "12,13".


class FileSpelling(NamedTuple):
    columns: dict[int, Spelling]
    assumed_decimal: str | None  # for a column that shows none; None refuses a cell such as 1.234


def choose_spellings(
    texts: Mapping[int, TextColumn],
    trained: Mapping[int, Spelling],
    given: Format,
    separator: str | None,
) -> FileSpelling:
    """Return the spelling of each number or date column. The first of these to speak decides:

    1. The user.
    2. The column's cells, or other columns, if they show that this file is written unlike the
       training file.
    3. The training file.
    4. Other columns.
    5. The separator.

    A workbook has no separator, and its columns say nothing about each other.
    """
    related = texts if separator else {}
    suggested, proven = _changes_since_training(related, trained)
    elsewhere = _consensus(text.evidence for text in related.values())
    assumed_decimal = None if separator == ";" else "."
    usual_decimal = "," if separator == ";" else "."
    if elsewhere.decimal not in (None, usual_decimal) and _is_stray(elsewhere.decimal, related):
        # The separator says one thing, and a few cells another, so neither is trusted.
        elsewhere = replace(elsewhere, decimal=None)
        assumed_decimal = None
    declared = Spelling(given.decimal, given.day_first, year_first=given.year_first or None)
    spellings = {}
    for index, text in texts.items():
        marks = list(given.missing)
        if index in trained:
            marks += trained[index].missing
            expected = proven.otherwise(trained[index]).otherwise(elsewhere)
            # A change that is suggested but not proven leaves the question open, so that a cell
            # which could be read either way is refused.
            if text.evidence.decimal is None and suggested.decimal != proven.decimal:
                expected = replace(expected, decimal=None)
            if text.evidence.day_first is None and suggested.day_first != proven.day_first:
                expected = replace(expected, day_first=None)
            found = text.spelling(expected, is_file=True)
        else:
            found = text.spelling().otherwise(elsewhere)
        spelling = declared.otherwise(found)
        written = "".join(text.cells)
        if "." in written and "," not in written:
            spelling = spelling.otherwise(Spelling(assumed_decimal))
        if spelling.decimal == ",":  # A mark such as -99,9 must also match as a float.
            marks += [mark.replace(",", ".") for mark in marks]
        spellings[index] = replace(spelling, missing=tuple(dict.fromkeys(marks)))
    return FileSpelling(spellings, assumed_decimal)


def _is_stray(decimal: str | None, texts: Mapping[int, TextColumn]) -> bool:
    """Return whether no column that shows this decimal mark has it in more than a few rows."""
    for text in texts.values():
        if decimal and text.evidence.decimal == decimal:
            marked = [code for code, cell in enumerate(text.cells) if decimal in cell]
            if np.isin(text.codes, marked).mean() >= _STRAY_SHARE:
                return False
    return True


def _changes_since_training(
    texts: Mapping[int, TextColumn], trained: Mapping[int, Spelling]
) -> tuple[Spelling, Spelling]:
    """Return the changes that any cell suggests, and those that half of some column proves."""
    usual = _consensus(trained[index] for index in texts if index in trained)
    suggested = []
    proven = []
    for index, text in texts.items():
        expected = trained.get(index, Spelling()).otherwise(usual)
        changes = text.contradictions(expected)
        if changes != Spelling():
            suggested.append(changes)
            if text.mostly_refute(expected):
                proven.append(changes)
    return _consensus(suggested), _consensus(proven)


def _consensus(spellings: Iterable[Spelling]) -> Spelling:
    """Return the decimal mark and the order of dates, where all spellings that have one agree."""
    spellings = list(spellings)
    marks = {spelling.decimal for spelling in spellings} - {None}
    orders = {spelling.day_first for spelling in spellings} - {None}
    return Spelling(
        decimal=marks.pop() if len(marks) == 1 else None,
        day_first=orders.pop() if len(orders) == 1 else None,
    )
