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
_MOST_BYTES = 2**24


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
        header = [self.swept or name if name == "value" else name for name in names]
        facts = list(dict.fromkeys(name for own in self.machines.values() for name in own))
        rows: list[list[Any]] = [[*header, "job", *(f"machine {name}" for name in facts)]]
        for timing in self.timings:
            own = self.machines[timing.machine]
            rows.append([*dataclasses.astuple(timing), self.job, *map(own.get, facts)])
        text = io.StringIO()
        cells = ([as_cell(c) if isinstance(c, str) else c for c in row] for row in rows)
        csv.writer(text, lineterminator="\n").writerows(cells)
        return text.getvalue()


def read_results(path: FileName) -> Results:
    try:
        with Path(path).open("rb") as file:
            saved = json.loads(file.read(_MOST_BYTES))
        machines = saved["machines"] if "machines" in saved else {Path(path).stem: saved["machine"]}
        timings = [Timing(**{"machine": next(iter(machines))} | row) for row in saved["timings"]]
        results = Results(str(saved["job"]), saved["swept"], timings, machines)
        _check(results)
    except (ValueError, KeyError, TypeError, AttributeError, StopIteration, RecursionError):
        raise InputError(
            f"{path} is not a whole file of timings. Write one with gpunn bench --json, or with "
            "a comparison's to_json."
        ) from None
    return results


def _check(results: Results) -> None:
    for timing in results.timings:
        texts = timing.device, timing.engine, *results.machines[timing.machine].values()
        if not all(isinstance(text, str) for text in (*texts, results.swept or "")):
            raise TypeError
        if timing.median is not None:
            seconds: Any = timing.first, timing.median, timing.fastest or 1, timing.slowest or 1
            if not all(0 < each < 1e9 for each in (*seconds, timing.value or 1)):
                raise ValueError
            format(timing.loss, "g")
