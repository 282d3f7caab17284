"""What the user says about a file, which columns are wanted, and the table that results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gpunn.errors import InputError
from gpunn.tables.columns import Column
from gpunn.tables.names import find_columns, goes_by_name
from gpunn.tables.spelling import Spelling
from gpunn.tables.tasks import Task


@dataclass(frozen=True)
class Format:
    """What a user has said about a file. The rest is worked out, or asked for if ambiguous."""

    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    day_first: bool | None = None
    has_header: bool | None = None
    missing: Sequence[str] = ()
    drops_missing_targets: bool = False
    year_first: bool = False
    skipped_rows: int | None = None  # how many rows under the header are not data
    categories: Sequence[str] = ()
    ignored: Sequence[str] = ()


@dataclass(frozen=True)
class Places:
    """The position of each wanted column in the file, by the name that it was asked for by."""

    inputs: dict[str, int]
    targets: dict[str, int]
    kept: dict[str, int]
    categories: set[int]


@dataclass(frozen=True)
class Wanted:
    """Which columns to read. A column that comes with a `Column` is read as that says."""

    targets: Mapping[str, Column | None] = field(default_factory=dict)
    inputs: Mapping[str, Column] | None = None  # None means every other column.
    kept: Sequence[str] = ()  # columns to return as text, just as they are written
    absent: Sequence[str] = ()  # names that no input may be matched to, such as the model's targets
    task: Task | None = None

    @property
    def answers_each_row(self) -> bool:
        """Whether each row gets a prediction, so that dropping one would misplace the rest."""
        return self.inputs is not None and not self.targets

    @property
    def names(self) -> list[str]:
        return [*self.targets, *(self.inputs or ()), *self.kept]

    def places(self, header: Sequence[str], owner: str, given: Format) -> Places:
        def find(names: Sequence[str]) -> dict[str, int]:
            others = [*self.names, *self.absent]
            return dict(zip(names, find_columns(names, header, owner, others)))

        targets = find(list(self.targets))
        kept = find(self.kept)
        if len(set(targets.values())) < len(targets):
            raise InputError("A target column is named twice. Name each once.")
        ignored = _all_positions(given.ignored, header, owner)
        taken = {*targets.values(), *kept.values(), *ignored}
        rest = [index for index, name in enumerate(header) if name and index not in taken]
        if self.inputs is None:
            inputs = find([header[index] for index in rest])
        elif self._go_by_name(header, given):
            inputs = find(list(self.inputs))
        elif len(rest) == len(self.inputs):
            inputs = dict(zip(self.inputs, rest))
        else:
            raise InputError(
                f"{owner} has {len(rest)} columns of inputs, but the model takes "
                f"{len(self.inputs)}, by position. Remove the others, or name them with --keep."
            )
        if not inputs:
            raise InputError(f"{owner} has no columns to learn from, besides the target.")
        return Places(inputs, targets, kept, _all_positions(given.categories, header, owner))

    def _go_by_name(self, header: Sequence[str], given: Format) -> bool:
        names = list(self.inputs or ())
        if given.has_header is False:
            return set(names) <= set(header)
        return goes_by_name(names, [name for name in header if name])


@dataclass(frozen=True)
class FileTable:
    X: Any
    y: Any  # a frame, which has no columns if no target was wanted
    kept: dict[str, list[str]]
    spellings: dict[str, Spelling]
    notes: list[str]  # how the file was read
    written: dict[str, list[str]] = field(default_factory=dict)  # each category's different cells


def _all_positions(names: Sequence[str], header: Sequence[str], owner: str) -> set[int]:
    """Return the position of every column with one of these names, which columns may share."""
    distinct = list(dict.fromkeys(header))
    found = {distinct[index] for index in find_columns(names, distinct, owner)}
    return {index for index, name in enumerate(header) if name in found}
