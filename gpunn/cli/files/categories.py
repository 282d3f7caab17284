"""Columns that stay text: a file's categories, and its labels."""

import contextlib
import re
from typing import Any

import numpy as np
import pandas as pd

from gpunn.backend.device import Host
from gpunn.errors import InputError
from gpunn.tables.levels import name_of, usual_spellings
from gpunn.tables.numerals import LARGEST_EXACT
from gpunn.tables.raw_targets import RawTargets
from gpunn.tables.spelling import MISSING, Spelling, fold
from gpunn.tables.tasks import MOST_INFERRED_CLASSES, Task, infer_task


def as_written(cells: Any, marks: Spelling) -> Any:
    """Only an empty cell, or one of the user's marks, is missing."""
    names = [cell.strip() for cell in cells.categories]
    return _renamed(cells, [None if not n or marks.marks_missing(n) else n for n in names])


def as_text(cells: Any, marks: Spelling) -> Any:
    """Plain text, which a model matches to its levels whatever the case and spacing."""
    if not marks.missing:
        return cells
    text = pd.Series(cells)
    return text.mask(text.isin([c for c in text.dropna().unique() if marks.marks_missing(c)])).array


def tidied(cells: Any, marks: Spelling) -> Any:
    """One level for each set of spellings, and none for NA and its like."""
    counts = np.bincount(cells.codes, minlength=len(cells.categories)).tolist()
    usual = usual_spellings(zip(cells.categories, counts))
    names = [usual[cell] for cell in cells.categories]
    gaps = [fold(name) in MISSING or marks.marks_missing(name) for name in names]
    return _renamed(cells, [None if is_gap else name for name, is_gap in zip(names, gaps)])


def numbers_or_labels(cells: Any, numbers: Host, task: Task | None) -> Any:
    """A target's numbers, unless they are classes that would not come back as written."""
    present = numbers[~np.isnan(numbers)]
    if task is None:
        with contextlib.suppress(InputError):  # training will say what is wrong
            task = infer_task(RawTargets.of(present, None, len(present))) if len(present) else None
    by_cell = np.full(len(cells.categories), np.nan)
    by_cell[cells.codes] = numbers
    written = {c.strip(): n for c, n in zip(cells.categories, by_cell.tolist()) if not np.isnan(n)}
    is_whole = all(n.is_integer() and abs(n) < LARGEST_EXACT for n in written.values())
    are_amounts = not is_whole and 2 * len(written) > max(len(present), MOST_INFERRED_CLASSES)
    if (
        task != "classification"
        or are_amounts
        or all(cell == repr(n) for cell, n in written.items())
    ):
        return numbers.astype(np.float64)
    if is_whole and all(re.sub(r"\.0$", "", cell) == name_of(n) for cell, n in written.items()):
        return (
            numbers.astype(np.int64) if len(present) == len(numbers) else pd.array(numbers, "Int64")
        )
    names = [cell.strip() for cell in cells.categories]
    return _renamed(cells, [name if name in written else None for name in names])


def _renamed(cells: Any, names: list[str | None]) -> Any:
    codes, levels = pd.factorize(np.array(names, object), sort=True)
    return pd.Categorical.from_codes(codes[cells.codes], pd.Index(levels, object))
