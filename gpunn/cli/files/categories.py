"""Turning a file's columns of text into categories, or into a target's labels."""

import re
from collections.abc import Mapping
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
    """Make each spelling a level. Only an empty cell, or one of the user's marks, is missing."""
    names = {cell: cell.strip() for cell in distinct(cells)}
    levels = {cell: name for cell, name in names.items() if name and not marks.marks_missing(name)}
    return _categorical(cells, levels)


def as_text(cells: Any, marks: Spelling) -> Any:
    """Keep plain text, which a model matches to its levels whatever the case and spacing."""
    if marks.missing:
        marked = list(filter(marks.marks_missing, distinct(cells)))
        cells = cells.mask(cells.isin(marked))
    return cells.array


def tidied(cells: Any, marks: Spelling) -> Any:
    """Make one level of all the spellings of a name. NA and its like are missing."""
    levels = {
        cell: name
        for cell, name in usual_spellings(cells.value_counts().items()).items()
        if fold(name) not in MISSING and not marks.marks_missing(name)
    }
    return _categorical(cells, levels)


def numbers_or_labels(cells: Any, numbers: Host, task: Task | None) -> Any:
    """Return a target's numbers, or its text if they are classes that would not print as written.

    The label 7 prints as written, but 007 and 1.10 do not.
    """
    is_present = ~np.isnan(numbers)
    present = numbers[is_present]
    if (task or _inferred_task(present)) != "classification":
        return numbers.astype(np.float64)
    is_first = is_present & ~cells.duplicated().to_numpy()
    written = dict(zip(map(str.strip, cells[is_first]), numbers[is_first].tolist()))
    are_whole = all(n.is_integer() and abs(n) < LARGEST_EXACT for n in written.values())
    are_amounts = not are_whole and 2 * len(written) > max(len(present), MOST_INFERRED_CLASSES)
    print_as_floats = all(cell == repr(number) for cell, number in written.items())
    if are_amounts or print_as_floats:
        return numbers.astype(np.float64)
    if are_whole and all(re.sub(r"\.0$", "", cell) == name_of(n) for cell, n in written.items()):
        return numbers.astype(np.int64) if is_present.all() else pd.array(numbers, "Int64")
    return _categorical(cells, {cell: cell.strip() for cell in cells[is_first]})


def distinct(cells: Any) -> list[str]:
    """Return the different cells of a column of text, without the empty one."""
    return list(cells.dropna().unique().tolist())


def _inferred_task(numbers: Host) -> Task | None:
    if not len(numbers):
        return None
    try:
        return infer_task(RawTargets.of(numbers, None, len(numbers)))
    except InputError:  # Training will say what is wrong.
        return None


def _categorical(cells: Any, levels: Mapping[str, str]) -> Any:
    """Give each cell the level that `levels` maps it to. Any other cell is missing."""
    cell_codes, written = cells.factorize(use_na_sentinel=False)
    level_of_each = np.array([levels.get(cell) for cell in written.tolist()], object)
    level_codes, names = pd.factorize(level_of_each, sort=True)
    return pd.Categorical.from_codes(level_codes[cell_codes], pd.Index(names, object))
