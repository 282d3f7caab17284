"""What `compare_devices` measures, and its files."""

import csv
import dataclasses
import io
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from gpunn.errors import InputError
from gpunn.escaping import as_cell

FileName: TypeAlias = str | os.PathLike[str]
_MOST_BYTES = 2**24  # no real file of timings is larger, so no more is read


@dataclass(frozen=True)
class Timing:
    """Seconds for whole `train` calls, or else the `problem` that kept them from running."""

    device: str
    engine: str
    value: int | None = None  # of what is swept
    first: float | None = None  # includes compiling and starting the device
    median: float | None = None
    fastest: float | None = None  # these two need more than one repeat
    slowest: float | None = None
    loss: float | None = None  # in the last epoch
    agrees: bool | None = None  # with the machine's first row that ran the same job
    problem: str | None = None
    machine: str = ""  # its name


@dataclass(frozen=True, repr=False)
class Results:
    job: str
    swept: str | None
    timings: list[Timing]
    machines: dict[str, dict[str, str]]  # the hardware and versions, by name

    def as_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=2) + "\n"

    def as_csv(self) -> str:
        """Each row stands alone, with its job, its machine and the versions."""
        names = [field.name for field in dataclasses.fields(Timing)]
        names[names.index("value")] = self.swept or "value"
        fact_names = list(dict.fromkeys(name for facts in self.machines.values() for name in facts))
        rows: list[list[Any]] = [[*names, "job", *(f"machine {name}" for name in fact_names)]]
        for timing in self.timings:
            facts = self.machines[timing.machine]
            rows.append([*dataclasses.astuple(timing), self.job, *map(facts.get, fact_names)])
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        for row in rows:
            writer.writerow([as_cell(cell) if isinstance(cell, str) else cell for cell in row])
        return text.getvalue()


def read_results(path: FileName) -> Results:
    try:
        with Path(path).open("rb") as file:
            saved = json.loads(file.read(_MOST_BYTES))
        # An older file has one machine, with no name, and its rows do not mention it.
        machines = saved["machines"] if "machines" in saved else {Path(path).stem: saved["machine"]}
        default = {"machine": next(iter(machines))}
        timings = [Timing(**default | row) for row in saved["timings"]]
        results = Results(str(saved["job"]), saved["swept"], timings, machines)
        _check(results)
    except (ValueError, KeyError, TypeError, AttributeError, StopIteration, RecursionError):
        raise InputError(
            f"{path} is not a whole file of timings. Write one with gpunn bench --json, or with "
            "a comparison's to_json."
        ) from None
    return results


def _check(results: Results) -> None:
    """Raise TypeError or ValueError for any value that a table or a plot could not show."""
    for timing in results.timings:
        texts = timing.device, timing.engine, *results.machines[timing.machine].values()
        if not all(isinstance(text, str) for text in (*texts, results.swept or "")):
            raise TypeError
        if timing.median is not None:
            seconds: Any = timing.first, timing.median, timing.fastest or 1, timing.slowest or 1
            if not all(0 < each < 1e9 for each in (*seconds, timing.value or 1)):
                raise ValueError
            format(timing.loss, "g")
