"""Reading the command line's tables, and saying how they were read."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from gpunn.cli.files.request import FileTable, Format, Wanted
from gpunn.cli.terminal import say
from gpunn.errors import InputError
from gpunn.tables.columns import Column
from gpunn.tables.encoding import Encoding
from gpunn.tables.intake import place
from gpunn.tables.levels import name_of
from gpunn.tables.names import listed
from gpunn.tables.spelling import MISSING, Spelling, fold
from gpunn.tables.targets import Targets
from gpunn.tables.tasks import Task


def read_for_training(
    path: Path,
    targets: Sequence[str],
    given: Format,
    task: Task | None = None,
    kept: Sequence[str] = (),
) -> FileTable:
    return _with_targets(
        _read(path, Wanted(dict.fromkeys(targets), kept=kept, task=task), given), given
    )


def read_for_model(
    path: Path,
    encoding: Encoding,
    trained: Targets,
    given: Format,
    targets: Sequence[str] = (),
    kept: Sequence[str] = (),
) -> FileTable:
    """Each column is read as the type, and in the spelling, that the model was trained on."""
    inputs = dict(zip(encoding.labels, encoding.columns))
    are_labels = trained.task == "classification" and trained.width == 1
    spellings = dict(zip(trained.names or (), trained.spellings))
    is_renamed = not set(map(fold, targets)) <= set(map(fold, trained.names or ()))
    names = dict(zip(targets, trained.names or ())) if is_renamed else {}
    columns = {
        name: Column(
            "category" if are_labels else "number",
            spelling=spellings.get(names.get(name, name), Spelling()),
        )
        for name in targets
    }
    table = _read(path, Wanted(columns, inputs, kept, absent=trained.names or ()), given)
    _describe_unseen(table.X, inputs)
    y = table.y.rename(columns=names)
    if are_labels and y.shape[1] == 1 and trained.classes is not None:
        y = _as_classes(y, trained.classes)
    return _with_targets(replace(table, y=y), given) if targets else table


def with_spellings(
    encoding: Encoding, targets: Targets, table: FileTable
) -> tuple[Encoding, Targets]:
    """These, remembering how their training file was written."""
    found = {name: table.spellings.get(name, Spelling()) for name in [*table.X, *table.y]}
    columns = [
        replace(column, spelling=found[name].otherwise(column.spelling)).with_spellings(
            table.written.get(name, ())
        )
        for name, column in zip(encoding.labels, encoding.columns)
    ]
    spellings = [found[name] for name in table.y]
    return replace(encoding, columns=columns), replace(targets, spellings=spellings)


def as_groups(table: FileTable) -> Any:
    """The one column that was kept as text."""
    import pandas as pd

    ((name, cells),) = table.kept.items()
    groups = pd.Series(cells, table.X.index, name=name).str.strip()
    for row in np.flatnonzero(groups.map(fold).isin(MISSING)).tolist():
        raise InputError(f"The group at {place(table.X, row)} is missing. Give that row a group.")
    return groups


def as_targets(y: Any) -> Any:
    """One column as a Series, so that predictions are flat."""
    return y.iloc[:, 0] if y.shape[1] == 1 else y


def split_names(values: Sequence[str] | None) -> list[str]:
    """A flag may be repeated, or list names with commas; a name's own comma is written \\,."""
    parts = (part for value in values or () for part in re.split(r"(?<!\\),", value))
    return [part.replace("\\,", ",").strip() for part in parts]


def describe_columns(encoding: Encoding, targets: Targets) -> None:
    groups: dict[str, list[str]] = {}
    for name, column in zip(encoding.labels, encoding.columns):
        groups.setdefault("unused" if column.is_unused else column.kind, []).append(name)
    for kind, names in groups.items():
        say(f"  {kind} ({len(names)}): {listed(names, 12)}")
    classes = "" if targets.classes is None else f": {listed(targets.classes.tolist(), 12)}"
    say(f"Task: {targets.task}{classes}")


def _read(path: Path, wanted: Wanted, given: Format) -> FileTable:
    from gpunn.cli.files.table import read_file  # not before, since pandas would delay --help

    table = read_file(path, wanted, given)
    say(f"Read {len(table.X):,} rows from {path.name} ({'; '.join(table.notes)})")
    return table


def _with_targets(table: FileTable, given: Format) -> FileTable:
    """Only rows that have all their targets, unless there are several columns of them."""
    gaps = table.y.isna().to_numpy()
    if not gaps.any():
        return table
    if gaps.shape[1] > 1 and not given.drops_missing_targets:
        say(f"  missing targets, which count nowhere: {np.count_nonzero(gaps):,} of {gaps.size:,}")
        return table
    if not given.drops_missing_targets:
        raise InputError(
            f"The target at {place(table.y, *np.argwhere(gaps)[0].tolist())} is missing. Give that "
            "row a target, or pass --drop-missing-targets."
        )
    has_targets = ~gaps.any(axis=1)
    if not has_targets.any():
        raise InputError("Every row's target is missing. Check --target and --missing.")
    say(f"  left out, as the target is missing: {np.count_nonzero(~has_targets):,} rows")
    kept = {name: list(compress(cells, has_targets)) for name, cells in table.kept.items()}
    return replace(table, X=table.X[has_targets], y=table.y[has_targets], kept=kept)


def _describe_unseen(X: Any, inputs: dict[str, Column]) -> None:
    for name, column in inputs.items():
        if column.levels:
            counts = X[name][column.codes(X[name]) < 0].value_counts()
            counts = counts[[n > 0 and fold(str(v)) not in MISSING for v, n in counts.items()]]
            if len(counts):
                values = listed(counts.index.tolist(), 5)
                say(f"  {name!r} has rare or unseen values in {counts.sum():,} rows: {values}")


def _as_classes(y: Any, classes: Any) -> Any:
    """Labels are matched to the model's classes as any category is to its levels."""
    import pandas as pd

    cells = y.iloc[:, 0]
    codes = Column("category", [name_of(label) for label in classes]).codes(cells)
    for row in np.flatnonzero((codes < 0) & cells.notna().to_numpy()).tolist():
        if fold(str(cells.iloc[row])) not in MISSING:
            raise InputError(
                f"The target at {place(y, row, 0)} is {cells.iloc[row]!r}, which is not among the "
                f"classes {listed(classes.tolist())}."
            )
    labels = pd.Categorical.from_codes(codes, pd.Index(classes.tolist(), dtype=object))
    return pd.DataFrame({cells.name: labels}, y.index)
