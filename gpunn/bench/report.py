"""Timings of one job, from one machine or several, as a table or a plot."""

import html
import io
from collections.abc import Container
from dataclasses import replace
from typing import Any

from gpunn.bench.results import FileName, Results, Timing, read_results
from gpunn.errors import InputError
from gpunn.escaping import printable
from gpunn.figures import new_figure, save_figure
from gpunn.files import write_atomically

_NAMES = "machine", "device", "engine"
_FIGURES = "first s", "warm s", "spread", "speed", "loss", "agrees"
_LEGEND = (
    "first s and warm s are the seconds of the first call and of later ones, whose range is the "
    "spread. loss is the training loss reached. speed is relative to the first row, and agrees "
    "says whether the predictions match that row's."
)
_VERDICTS: dict[Any, str] = {True: "yes", False: "NO"}


class Comparison(Results):
    """What `compare_devices` and `load_timings` return. It prints as a table of its `timings`."""

    @property
    def machine(self) -> dict[str, str]:
        """The first machine's hardware and versions."""
        return next(iter(self.machines.values()))

    def to_json(self, path: FileName | None = None) -> str:
        """The text, which is also written to any `path`. `load_timings` reads it."""
        return _written(self.as_json(), path)

    def to_csv(self, path: FileName | None = None) -> str:
        """The text, with a line for each timing, which is also written to any `path`."""
        return _written(self.as_csv(), path)

    def plot(self, path: FileName | None = None) -> Any:
        """A Matplotlib figure: bars for one job, or a line for each contender in a sweep."""
        ran = [timing for timing in self.timings if timing.median is not None]
        figure = new_figure(7 if len(self.machines) == 1 else 9, 4.2)
        axes = figure.subplots()
        if self.swept:
            self._draw_sweep(axes, ran)
        else:
            self._draw_bars(axes, ran)
        absent = sorted({timing.device for timing in self.timings} - {t.device for t in ran})
        title = self.job + "".join(f"; {device} could not run" for device in absent)
        if len(self.machines) == 1:
            title += f"\n{next(iter(self.machines))}"
        axes.set_title(title.replace("$", r"\$"), fontsize=9, wrap=True)
        axes.legend(fontsize=8)
        if path is not None:
            save_figure(figure, path)
        return figure

    def __rich__(self) -> Any:
        from rich import box
        from rich.console import Group
        from rich.table import Table
        from rich.text import Text

        # A terminal is too narrow for names, so the rows have the numbers of their footnotes.
        cells = self._cells({name: str(n) for n, name in enumerate(self.machines, 1)})
        header, *rows = ([Text(printable(cell)) for cell in row] for row in cells)
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for name in header:
            table.add_column(name, justify="left" if name.plain in _NAMES else "right")
        for row in rows:
            table.add_row(*row)
        job, *footnotes = (Text(printable(line)) for line in (self.job, *self._footnotes()))
        return Group(job, table, *footnotes)

    def __repr__(self) -> str:
        from rich.console import Console

        text = io.StringIO()
        console = Console(file=text, width=100, force_jupyter=False)
        console.print(self)
        return text.getvalue().rstrip()

    def _repr_html_(self) -> str:
        def line(tag: str, cells: list[str]) -> str:
            return "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells)

        header, *rows = self._cells({name: name for name in self.machines})
        body = "".join(f"<tr>{line('td', row)}</tr>" for row in rows)
        table = f"<table><tr>{line('th', header)}</tr>{body}</table>"
        return line("p", [self.job]) + table + line("p", self._footnotes())

    def _cells(self, labels: dict[str, str]) -> list[list[str]]:
        """Return the table's header and rows. `labels` says how to show each machine's name."""

        def row(value: str, machine: str, *others: str) -> list[str]:
            cells = [value] if self.swept else []
            if len(self.machines) > 1:
                cells.append(machine)
            return [*cells, *others]

        rows = [row(self.swept or "", *_NAMES, *_FIGURES)]
        for timing in self.timings:
            names = labels[timing.machine], timing.device, timing.engine
            rows.append(row(str(timing.value), *names, *self._figures(timing)))
        return rows

    def _figures(self, timing: Timing) -> list[str]:
        if not timing.median:
            return ["not run"] + ["-"] * (len(_FIGURES) - 1)
        # Speed is relative to the first row that ran with the same swept value.
        baseline = next(t.median for t in self.timings if t.value == timing.value and t.median)
        spread = "-"
        if timing.slowest and timing.fastest:
            spread = f"{(timing.slowest - timing.fastest) / timing.median:.0%}"
        return [
            f"{timing.first:.3g}",
            f"{timing.median:.3g}",
            spread,
            f"{baseline / timing.median:.2f}x",
            f"{timing.loss:.4g}",
            _VERDICTS.get(timing.agrees, "-"),
        ]

    def _footnotes(self) -> list[str]:
        problems = [f"{self._place(t)}: {t.problem}" for t in self.timings if t.problem]
        machines = [
            f"Machine {number}, {name}: " + ", ".join(map(" ".join, facts.items()))
            for number, (name, facts) in enumerate(self.machines.items(), 1)
        ]
        return [_LEGEND, *dict.fromkeys(problems), *machines]

    def _place(self, timing: Timing) -> str:
        return timing.device if len(self.machines) == 1 else f"{timing.machine}, {timing.device}"

    def _label(self, timing: Timing) -> str:
        """Matplotlib would read $ as maths, and would hide a label that starts with _."""
        return f"{self._place(timing)} {timing.engine}".replace("$", r"\$").lstrip("_")

    def _draw_bars(self, axes: Any, timings: list[Timing]) -> None:
        names = list(map(self._label, timings))
        axes.barh(names, [t.median for t in timings], xerr=_spread(timings), label="warm median")
        axes.plot([t.first for t in timings], names, "D", color="tab:orange", label="first call")
        axes.set_xlabel("seconds for a call")
        axes.invert_yaxis()

    def _draw_sweep(self, axes: Any, timings: list[Timing]) -> None:
        for label in dict.fromkeys(map(self._label, timings)):
            points = [timing for timing in timings if self._label(timing) == label]
            points.sort(key=lambda timing: timing.value or 0)
            values = [timing.value for timing in points]
            medians = [timing.median for timing in points]
            axes.errorbar(values, medians, _spread(points), marker="o", label=label)
        axes.set(xscale="log", yscale="log", xlabel=self.swept, ylabel="warm seconds for a call")
        ticks = sorted({timing.value or 0 for timing in timings})
        axes.set_xticks(ticks, map(str, ticks))
        axes.set_xticks([], minor=True)


def load_timings(*paths: FileName) -> Comparison:
    """The JSON files of one job, from any number of machines, as one comparison."""
    if not paths:
        raise InputError("Name at least one file of timings.")
    files = list(map(read_results, paths))
    first = files[0]
    timings = []
    machines: dict[str, dict[str, str]] = {}
    for path, results in zip(paths, files):
        if (results.job, results.swept) != (first.job, first.swept):
            jobs = [r.job + (f", sweeping {r.swept}" if r.swept else "") for r in (first, results)]
            raise InputError(
                f"Only timings of one job can be compared. {paths[0]} is of {jobs[0]}; but {path} "
                f"is of {jobs[1]}."
            )
        for name, facts in results.machines.items():
            unique = _unique_name(name, machines)
            machines[unique] = facts
            timings += [replace(t, machine=unique) for t in results.timings if t.machine == name]
    timings.sort(key=lambda timing: timing.value or 0)
    return Comparison(first.job, first.swept, timings, machines)


def _unique_name(name: str, taken: Container[str]) -> str:
    unique = name
    number = 1
    while unique in taken:
        number += 1
        unique = f"{name} ({number})"
    return unique


def _spread(timings: list[Any]) -> list[list[float]] | None:
    below = [t.median - (t.fastest or t.median) for t in timings]
    above = [(t.slowest or t.median) - t.median for t in timings]
    return [below, above] if any(above) else None


def _written(text: str, path: FileName | None) -> str:
    if path is not None:
        write_atomically(path, text.encode())
    return text
