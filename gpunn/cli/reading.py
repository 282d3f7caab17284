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
    wanted = Wanted(dict.fromkeys(targets), kept=kept, task=task)
    return _handle_missing_targets(_read(path, wanted, given), given)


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
    trained_names = trained.names or []
    spellings = dict(zip(trained_names, trained.spellings))
    # Targets under new names are matched to the model's by their order.
    are_renamed = not set(map(fold, targets)) <= set(map(fold, trained_names))
    old_names = dict(zip(targets, trained_names)) if are_renamed else {}
    target_columns = {}
    for name in targets:
        spelling = spellings.get(old_names.get(name, name), Spelling())
        target_columns[name] = Column("category" if are_labels else "number", spelling=spelling)

    table = _read(path, Wanted(target_columns, inputs, kept, absent=trained_names), given)
    _describe_unseen(table.X, inputs)
    if not targets:
        return table
    y = table.y.rename(columns=old_names)
    if are_labels and y.shape[1] == 1 and trained.classes is not None:
        y = _as_classes(y, trained.classes)
    return _handle_missing_targets(replace(table, y=y), given)


def with_spellings(
    encoding: Encoding, targets: Targets, table: FileTable
) -> tuple[Encoding, Targets]:
    """Return the encoding and the targets, with a record of how their training file was spelled."""
    columns = []
    for name, column in zip(encoding.labels, encoding.columns):
        spelling = table.spellings.get(name, Spelling()).otherwise(column.spelling)
        written = table.written.get(name, ())
        columns.append(replace(column, spelling=spelling).with_spellings(written))
    target_spellings = [table.spellings.get(name, Spelling()) for name in table.y]
    return replace(encoding, columns=columns), replace(targets, spellings=target_spellings)


def as_groups(table: FileTable) -> Any:
    """Return the table's one kept column, which names each row's group."""
    import pandas as pd

    [(name, cells)] = table.kept.items()
    groups = pd.Series(cells, table.X.index, name=name).str.strip()
    if missing_rows := np.flatnonzero(groups.map(fold).isin(MISSING)).tolist():
        where = place(table.X, missing_rows[0])
        raise InputError(f"The group at {where} is missing. Give that row a group.")
    return groups


def as_targets(y: Any) -> Any:
    """Return a single column as a Series, so that predictions are flat."""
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
    from gpunn.cli.files.table import read_file  # It imports pandas, which would delay --help.

    table = read_file(path, wanted, given)
    say(f"Read {len(table.X):,} rows from {path.name} ({'; '.join(table.notes)})")
    return table


def _handle_missing_targets(table: FileTable, given: Format) -> FileTable:
    """Drop rows with a missing target if the user asked. Otherwise, only one of several may be."""
    gaps = table.y.isna().to_numpy()
    if not gaps.any():
        return table
    if gaps.shape[1] > 1 and not given.drops_missing_targets:
        say(f"  missing targets, which are ignored: {np.count_nonzero(gaps):,} of {gaps.size:,}")
        return table
    if not given.drops_missing_targets:
        row, column = np.argwhere(gaps)[0].tolist()
        raise InputError(
            f"The target at {place(table.y, row, column)} is missing. Give that row a target, or "
            "pass --drop-missing-targets."
        )
    has_targets = ~gaps.any(axis=1)
    if not has_targets.any():
        raise InputError("Every row's target is missing. Check --target and --missing.")
    say(f"  left out, as the target is missing: {np.count_nonzero(~has_targets):,} rows")
    kept = {name: list(compress(cells, has_targets)) for name, cells in table.kept.items()}
    return replace(table, X=table.X[has_targets], y=table.y[has_targets], kept=kept)


def _describe_unseen(X: Any, inputs: dict[str, Column]) -> None:
    for name, column in inputs.items():
        if not column.levels:
            continue
        counts = X[name][column.codes(X[name]) < 0].value_counts()
        unseen = {
            value: count
            for value, count in counts.items()
            if count and fold(str(value)) not in MISSING
        }
        if unseen:
            rows = sum(unseen.values())
            say(f"  {name!r} has rare or unseen values in {rows:,} rows: {listed(list(unseen), 5)}")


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
