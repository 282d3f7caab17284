"""What is asked of a file, and what comes of it."""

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
    skipped_rows: int | None = None  # under the header
    categories: Sequence[str] = ()
    ignored: Sequence[str] = ()


@dataclass(frozen=True)
class Places:
    """Where the wanted columns are, under the names that they were asked for by."""

    inputs: dict[str, int]
    targets: dict[str, int]
    kept: dict[str, int]
    categories: set[int]


@dataclass(frozen=True)
class Wanted:
    """Which columns to read. One with a Column is read as that, and never guessed at."""

    targets: Mapping[str, Column | None] = field(default_factory=dict)
    inputs: Mapping[str, Column] | None = None  # None for every other column
    kept: Sequence[str] = ()  # as they are written
    absent: Sequence[str] = ()  # names, such as the model's targets', that no input goes by
    task: Task | None = None

    @property
    def answers_each_row(self) -> bool:
        """Then a row of missing cells counts, or the answers after it would move up a line."""
        return self.inputs is not None and not self.targets

    @property
    def names(self) -> list[str]:
        return [*self.targets, *(self.inputs or ()), *self.kept]

    def places(self, header: Sequence[str], owner: str, given: Format) -> Places:
        def find(names: Sequence[str]) -> dict[str, int]:
            others = [*self.names, *self.absent]
            return dict(zip(names, find_columns(names, header, owner, others)))

        targets, kept = find(list(self.targets)), find(self.kept)
        if len(set(targets.values())) < len(targets):
            raise InputError("A target column is named twice. Name each once.")
        taken = {*targets.values(), *kept.values(), *_every(given.ignored, header, owner)}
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
        return Places(inputs, targets, kept, _every(given.categories, header, owner))

    def _go_by_name(self, header: Sequence[str], given: Format) -> bool:
        names = list(self.inputs or ())
        if given.has_header is False:
            return set(names) <= set(header)
        return goes_by_name(names, [name for name in header if name])


@dataclass(frozen=True)
class FileTable:
    X: Any
    y: Any  # a frame, with no columns if none was wanted
    kept: dict[str, list[str]]
    spellings: dict[str, Spelling]  # of the number and date columns
    notes: list[str]  # how the file was read
    written: dict[str, list[str]] = field(default_factory=dict)  # each category's spellings


def _every(names: Sequence[str], header: Sequence[str], owner: str) -> set[int]:
    """The places of these names, each of which several columns may share."""
    distinct = list(dict.fromkeys(header))
    found = {distinct[index] for index in find_columns(names, distinct, owner)}
    return {index for index, name in enumerate(header) if name in found}
