"""Columns that stay text: a file's categories, and its labels."""

import contextlib
import re
from typing import Any

import numpy as np
import pandas as pd

from gpunn.arrays import Host
from gpunn.errors import InputError
from gpunn.tables.levels import name_of, usual_spellings
from gpunn.tables.numerals import LARGEST_EXACT
from gpunn.tables.raw_targets import RawTargets
from gpunn.tables.spelling import MISSING, Spelling, fold
from gpunn.tables.tasks import Task, infer_task

_MOST_TIDIED = 10_000  # distinct cells; training tidies the few of any more that it keeps


def as_written(cells: Any, marks: Spelling) -> Any:
    """Only an empty cell, or one of the user's marks, is missing."""
    names = [cell.strip() for cell in cells.categories]
    return _renamed(cells, [None if not n or marks.marks_missing(n) else n for n in names])


def as_text(cells: Any, marks: Spelling) -> Host:
    """Plain text, which a model matches to its levels whatever the case and spacing."""
    names = cells.categories.to_numpy(object)
    if marks.missing:
        names = np.where(list(map(marks.marks_missing, names)), "", names)
    text: Host = np.where(names == "", np.array(None), names)[cells.codes]
    return text


def tidied(cells: Any, marks: Spelling) -> Any:
    """One level for each set of spellings, and none for NA and its like."""
    if len(cells.categories) > _MOST_TIDIED:
        return as_text(cells, marks)
    usual = usual_spellings(zip(cells.categories, np.bincount(cells.codes).tolist()))
    names = [usual[cell] for cell in cells.categories]
    gaps = [fold(name) in MISSING or marks.marks_missing(name) for name in names]
    return _renamed(cells, [None if is_gap else name for name, is_gap in zip(names, gaps)])


def numbers_or_labels(cells: Any, numbers: Host, task: Task | None) -> Any:
    """A target's numbers, unless they are classes that would not come back as written."""
    present = numbers[~np.isnan(numbers)]
    if task is None:
        with contextlib.suppress(InputError):  # training will say what is wrong
            task = infer_task(RawTargets.of(present, None, len(present))) if len(present) else None
    by_cell = np.empty(len(cells.categories))
    by_cell[cells.codes] = numbers
    written = {c.strip(): n for c, n in zip(cells.categories, by_cell.tolist()) if not np.isnan(n)}
    is_whole = not (present % 1).any() and (abs(present) < LARGEST_EXACT).all()
    if task != "classification" or all(cell == repr(n) for cell, n in written.items()):
        return numbers
    if is_whole and all(re.sub(r"\.0$", "", cell) == name_of(n) for cell, n in written.items()):
        return pd.array(numbers, "Int64")
    names = [cell.strip() for cell in cells.categories]
    return _renamed(cells, [name if name in written else None for name in names])


def _renamed(cells: Any, names: list[str | None]) -> Any:
    codes, levels = pd.factorize(np.array(names, object), sort=True)
    return pd.Categorical.from_codes(codes[cells.codes], pd.Index(levels, object))
