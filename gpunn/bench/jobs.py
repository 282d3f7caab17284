"""What is timed: the data and options of one job, and its variants in a sweep."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gpunn.auto.api import train
from gpunn.auto.fingerprint import digest, settings_of
from gpunn.auto.recipes import RECIPES, USUAL_RECIPE
from gpunn.auto.request import OPTIONS, Request
from gpunn.backend.arrays import adopt, is_sparse
from gpunn.backend.device import Device, Host, to_host
from gpunn.bench.workloads import WORKLOADS, Workload
from gpunn.errors import GpunnWarning, InputError
from gpunn.options import whole
from gpunn.tables.intake import as_array_or_frame, as_table, take_rows

_COMPARED_ROWS = 1000
_SWEPT = "width", "batch_size", "rows", "threads", "members"


class Outcome(NamedTuple):
    """What a timed call made."""

    device: str
    engine: str
    losses: list[float]  # as it went along
    predict: Callable[[], Host]  # some of the job's rows
    recipe: str = ""


@dataclass(frozen=True)
class TimedJob:
    X: Any
    y: Any
    options: dict[str, Any]
    workload: Workload | None = None  # which made the data

    @classmethod
    def made_up(
        cls, name: str, sizes: Sequence[int] | None, rows: int | None, options: dict[str, Any]
    ) -> "TimedJob":
        workload = WORKLOADS[name]
        workload = replace(
            workload,
            sizes=tuple(workload.sizes if sizes is None else sizes),
            rows=workload.rows if rows is None else whole(2)("rows", rows),
        )
        return cls(*workload.data(), workload.options | options, workload)

    def name(self, swept: str | None) -> str:
        """The same on every machine for the same job, whatever values are swept."""
        rows, inputs = as_table(self.X).shape
        given = [self.options.get(name) for name in OPTIONS if OPTIONS[name].scope == "data"]
        if self.workload:
            count, outputs = "" if swept == "rows" else f"{rows:,} ", self.workload.sizes[-1]
            target = f"{outputs} classes" if outputs > 1 else "one number"
            parts = [f"{count}made-up rows, {inputs} inputs, {target}"]
        else:
            parts = [f"your {rows:,} rows of {inputs} columns"]
            given += self.X, self.y
        if isinstance(pair := self.options.get("validation"), tuple):
            given += pair
        if digests := [digest(data) for data in given if data is not None]:
            parts.append(f"checksum {digest(np.frombuffer(''.join(digests).encode(), 'u1'))[:8]}")
        settings = settings_of(Request.of(self.options))
        shown = self.options.keys() - {"hidden" if swept == "width" else swept}
        parts += [f"{name}={value}" for name, value in settings.items() if name in shown]
        if swept == "width":
            parts.append(f"{self._depth()} hidden layers")
        return " ".join(", ".join(parts).replace("'", "").split())

    def varied(self, swept: str, value: int) -> "TimedJob":
        if swept == "width":
            return replace(self, options=self.options | {"hidden": (value,) * self._depth()})
        if swept != "rows":
            return replace(self, options=self.options | {swept: value})
        if self.workload:
            X, y = replace(self.workload, rows=value).data()
            return replace(self, X=X, y=y)
        if value > (rows := as_table(self.X).shape[0]):
            raise InputError(f"The sweep asks for {value:,} rows, but the data has {rows:,}.")
        chosen = np.sort(np.random.default_rng(0).permutation(rows)[:value])
        by_row = {
            name: rows_of(self.options[name], chosen)
            for name in ("sample_weight", "groups")
            if self.options.get(name) is not None
        }
        return TimedJob(rows_of(self.X, chosen), rows_of(self.y, chosen), self.options | by_row)

    def contender(self, device: Device, engine: str) -> Callable[[], Outcome]:
        def call() -> Outcome:
            outcome = self._trained({"device": str(device), "engine": engine})
            device.synchronise()
            return outcome

        return call

    def untrained_predictions(self, like: Outcome) -> Host:
        standstill: dict[str, Any] = {"epochs": 1, "learning_rate": 1e-30, "callback": None}
        standstill |= {"device": like.device, "engine": like.engine, "progress": False}
        if not self.options.get("start"):
            standstill["recipe"] = like.recipe
        with warnings.catch_warnings(action="ignore", category=GpunnWarning):  # it learns nothing
            return self._trained(standstill).predict()

    def _trained(self, changes: dict[str, Any]) -> Outcome:
        model = train(self.X, self.y, **{"progress": False} | self.options | changes)

        def predict() -> Host:
            rows = as_table(self.X).shape[0]
            sample = rows_of(self.X, slice(0, rows, rows // _COMPARED_ROWS + 1))
            method = model.predict if model.task == "regression" else model.predict_proba
            return to_host(adopt(method(sample)))

        return Outcome(model.device, model.engine, model.history["loss"], predict, model.recipe)

    def _depth(self) -> int:
        settings = Request.of(self.options)
        usual = RECIPES.get(settings.recipe or "", RECIPES[USUAL_RECIPE])("classification", 1)
        if settings.layers is not None:
            raise InputError("A sweep over width sets hidden, so it cannot go with layers.")
        return len(settings.hidden or usual["hidden"])


def read_sweep(sweep: Mapping[str, Sequence[int]] | None) -> tuple[str | None, list[int]]:
    if not sweep:
        return None, []
    (name, values), *others = sweep.items()
    if others or name not in _SWEPT or not len(values):
        raise InputError(f"A sweep is some values for one of: {', '.join(_SWEPT)}.")
    return name, [whole(1)(f"Each {name} of a sweep", value) for value in values]


def rows_of(data: Any, rows: Any) -> Any:
    table = as_array_or_frame(data, "The data")
    return table[rows] if is_sparse(table) else take_rows(table, rows)
