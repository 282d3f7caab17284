"""A user's data, checked and with its columns' types known, but not yet scaled or split."""

from dataclasses import dataclass, replace

import numpy as np

from gpunn.backend.arrays import is_sparse
from gpunn.backend.device import Host, device_of
from gpunn.backend.pool import Pool
from gpunn.tables.encoding import Encoding
from gpunn.tables.intake import Table, take_rows
from gpunn.tables.raw_targets import RawTargets
from gpunn.tables.targets import Targets


@dataclass(frozen=True)
class ValidationSet:
    """The rows that a user passed as `validation=(X, y)`."""

    table: Table
    y: RawTargets
    weight: Host | None


@dataclass(frozen=True)
class CheckedData:
    """This process's share of the rows. The encoding and targets are the same in every process."""

    table: Table
    y: RawTargets
    weight: Host | None
    rows: Host  # the rows to use: those with a target, and a weight above 0
    groups: Host | None  # a key for each of `rows`; a split keeps equal keys together
    validation_set: ValidationSet | None
    encoding: Encoding
    targets: Targets
    pool: Pool
    sparse_inputs: int  # the number of columns if the table is mostly zeros, or else 0
    # A checkpoint holds no encoding. So a run that was begun in format 2 must go on with the
    # inputs that release 0.2.0 made of its columns.
    resumes_format_2: bool

    @property
    def count(self) -> int:
        """The number of rows to use, over all processes."""
        return self.pool.count(self.rows)

    @property
    def can_hold_out(self) -> bool:
        """False if all rows are in one group."""
        if self.validation_set or self.groups is None:
            return True
        extremes = self.pool.concatenate(np.array([self.groups.min(), self.groups.max()]))
        return bool(extremes.min() < extremes.max())

    @property
    def labels(self) -> Host | None:
        return class_numbers(self.y, self.targets)

    def take(self, places: Host) -> "CheckedData":
        """A copy of the rows at these places in `rows`. Places may repeat."""
        rows = self.rows[places]
        with device_of(self.table).current():
            # Checking first lets an error name the user's row, and not the copy's.
            self.encoding.check_numbers(self.table, rows)
            table = self.table[rows] if is_sparse(self.table) else take_rows(self.table, rows)
        return replace(
            self,
            table=table,
            y=replace(self.y, values=self.y.values[rows]),
            weight=None if self.weight is None else self.weight[rows],
            rows=np.arange(len(rows), dtype=np.int32),
            groups=None if self.groups is None else self.groups[places],
        )


def class_numbers(y: RawTargets, targets: Targets) -> Host | None:
    """Each row's class, or None if the task is not classification."""
    return targets.encode(y, "int32")[:, 0] if targets.task == "classification" else None
