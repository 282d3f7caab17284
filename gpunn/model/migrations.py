"""Opening what earlier releases stored. `tests/formats/` has a sample of each kind."""

import sys
from dataclasses import asdict, fields
from types import ModuleType, SimpleNamespace
from typing import Any

from gpunn.model.fitted import Fitted, Member
from gpunn.tables.columns import Column
from gpunn.tables.encoding import Encoding
from gpunn.tables.levels import FEW_LEVELS
from gpunn.tables.spelling import Spelling
from gpunn.tables.targets import Targets

_FIRST_YEAR_1 = 1976  # format 1 read two-digit years as within fifty years of 2026


def upgrade(description: Any, version: int) -> None:
    """Bring a model file's description up to today's format."""
    if version == 1:
        inputs = description["inputs"]
        inputs["columns"] = [asdict(_column_1(column)) for column in inputs["columns"]]
        description["targets"]["spellings"] = []


def _column_1(old: dict[str, Any]) -> Column:
    first_year = _FIRST_YEAR_1 if old["kind"] == "date" else None
    spelling = Spelling(day_first=old["day_first"], first_year=first_year)
    column = Column(old["kind"], old["levels"], spelling)
    return column.hashed() if len(column.levels) > FEW_LEVELS else column


class _Fitted1(Fitted):
    """What a pickle of format 1 calls gpunn.fitted.Fitted. Its parts come with their old fields."""

    def __setstate__(self, old: dict[str, Any]) -> None:
        inputs, targets = old["encoding"], vars(old["targets"])
        columns = [_column_1(vars(column)) for column in inputs.columns]
        upgraded = Fitted(
            [Member(member.layers, member.history, member.epoch) for member in old["members"]],
            old["activation"],
            old["link"],
            Encoding(inputs.names, columns, inputs.scaling, inputs.dtype),
            Targets(**{f.name: targets[f.name] for f in fields(Targets) if f.name in targets}),
            old["engine"],
        )
        vars(self).update(vars(upgraded))
        object.__setattr__(self, "__class__", Fitted)


def _offer(module: str, **classes: type) -> None:
    """Let pickle find classes under a module's name that is no longer in use."""
    sys.modules[module] = ModuleType(module)
    vars(sys.modules[module]).update(classes)


_offer("gpunn.fitted", Fitted=_Fitted1, Member=SimpleNamespace)
