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
    separator: str,
) -> dict[str, Spelling]:
    """Each number or date column's spelling, by the first of these that has a say:

    the user; the column's own cells; other columns, where they show that this file is written
    unlike the training file; training; other columns; the separator.
    """
    known = {name: trained.get(name, Spelling()) for name in samples}
    marks = {name: (*given.missing, *known[name].missing) for name in samples}
    texts = {
        name: TextColumn.of_distinct(kind, list(dict.fromkeys(cells)), marks[name])
        for name, (kind, cells) in samples.items()
    }
    changed = _agreed([(texts[name].evidence, known[name]) for name in trained if name in texts])
    elsewhere = _agreed([(text.evidence, Spelling()) for text in texts.values()])
    spellings = {}
    for name, text in texts.items():
        spelling = text.spelling(changed.otherwise(known[name]).otherwise(elsewhere))
        spelling = Spelling(given.decimal, given.day_first).otherwise(spelling)
        if separator != ";" and not any("," in cell for cell in text.cells):
            spelling = spelling.otherwise(Spelling("."))
        spellings[name] = replace(spelling, missing=tuple(dict.fromkeys(marks[name])))
    return spellings


def _agreed(pairs: list[tuple[Spelling, Spelling]]) -> Spelling:
    """What the first of each pair says where it differs from the second, if they all agree."""
    marks = {new.decimal for new, old in pairs if new.decimal != old.decimal} - {None}
    orders = {new.day_first for new, old in pairs if new.day_first != old.day_first} - {None}
    return Spelling(
        marks.pop() if len(marks) == 1 else None, orders.pop() if len(orders) == 1 else None
    )
