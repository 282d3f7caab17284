"""What each column of a file holds, and how it is spelled."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from gpunn.cli.files.cells import are_plain
from gpunn.cli.files.request import Format
from gpunn.tables.spelling import NO_VALUE, Kind, Spelling, fold
from gpunn.tables.text import TextColumn, guess_kind


def kind_of(cells: Sequence[str], given: Format) -> Kind | None:
    """None if these cells are all missing."""
    if given.missing:
        marks = Spelling(missing=tuple(given.missing))
        cells = [cell for cell in cells if not marks.marks_missing(cell)]
    if are_plain(cells, ".") or are_plain(cells, ","):
        return "number"
    return None if all(fold(cell) in NO_VALUE for cell in cells) else guess_kind(cells)


def settle(
    samples: Mapping[str, tuple[Kind, Sequence[str]]],
    trained: Mapping[str, Spelling],
    given: Format,
    separator: str | None,
) -> dict[str, Spelling]:
    """Each number or date column's spelling, by the first of these that has a say:

    the user; the column's own cells, or other columns, if they show that this file is written
    unlike the training file; training; other columns; the separator. With no separator, as in a
    workbook, columns say nothing of each other.
    """
    known = {name: trained.get(name, Spelling()) for name in samples}
    marks = {name: (*given.missing, *known[name].missing) for name in samples}
    texts = {
        name: TextColumn.of_distinct(kind, list(dict.fromkeys(cells)), marks[name])
        for name, (kind, cells) in samples.items()
    }
    witnesses = texts if separator else {}
    disputed, changed = _against_training(witnesses, known)
    elsewhere = _agreed([text.evidence for text in witnesses.values()])
    spellings = {}
    for name, text in texts.items():
        if name in trained:
            expected = changed.otherwise(known[name]).otherwise(elsewhere)
            if text.evidence.decimal is None and disputed.decimal != changed.decimal:
                expected = replace(expected, decimal=None)
            if text.evidence.day_first is None and disputed.day_first != changed.day_first:
                expected = replace(expected, day_first=None)
            spelling = text.spelling(expected, is_file=True)
        else:
            spelling = text.spelling().otherwise(elsewhere)
        own = Spelling(given.decimal, given.day_first, year_first=given.year_first or None)
        spelling = own.otherwise(spelling)
        written = "".join(text.cells)
        if separator != ";" and "." in written and "," not in written:
            spelling = spelling.otherwise(Spelling("."))
        as_floats = [mark.replace(",", ".") for mark in marks[name] if spelling.decimal == ","]
        spellings[name] = replace(
            spelling, missing=tuple(dict.fromkeys([*marks[name], *as_floats]))
        )
    return spellings


def _against_training(
    texts: Mapping[str, TextColumn], known: Mapping[str, Spelling]
) -> tuple[Spelling, Spelling]:
    """What any cell says against training's spelling, and what half the cells of some column do.

    Between the two lies doubt, and a cell that could be read either way is then refused.
    """
    usual = _agreed(list(known.values()))
    expected = {name: known[name].otherwise(usual) for name in texts}
    against = {name: text.contradictions(expected[name]) for name, text in texts.items()}
    against = {name: found for name, found in against.items() if found != Spelling()}
    proven = [found for name, found in against.items() if texts[name].mostly_refute(expected[name])]
    return _agreed(list(against.values())), _agreed(proven)


def is_open(kind: Kind, cells: Sequence[str]) -> bool:
    """Whether a cell outside this sample could change how the whole column is read."""
    evidence = TextColumn.of_distinct(kind, list(dict.fromkeys(cells)), ()).evidence
    return evidence.day_first is None if kind == "date" else evidence.decimal is None


def _agreed(spellings: list[Spelling]) -> Spelling:
    """The decimal mark and the order of dates, where all that have one agree."""
    marks = {spelling.decimal for spelling in spellings} - {None}
    orders = {spelling.day_first for spelling in spellings} - {None}
    return Spelling(
        marks.pop() if len(marks) == 1 else None, orders.pop() if len(orders) == 1 else None
    )
