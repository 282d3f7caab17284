"""The result of `compare_devices`, as a table, JSON, CSV or a plot."""

import csv
import dataclasses
import html
import io
import json
import os
from dataclasses import dataclass
from typing import Any

from gpunn.figures import new_figure, save_figure
from gpunn.files import write_atomically

Path = str | os.PathLike[str]


@dataclass(frozen=True)
class Timing:
    """Seconds for whole `train` calls, or else the `problem` that kept them from running."""

    device: str
    engine: str
    value: int | None = None  # of what is swept
    first: float | None = None  # includes compiling and starting the device
    median: float | None = None
    fastest: float | None = None
    slowest: float | None = None
    loss: float | None = None  # in the last epoch
    agrees: bool | None = None  # with the first row that ran the same job
    problem: str | None = None


@dataclass(frozen=True, repr=False)
class Comparison:
    job: str
    swept: str | None
    timings: list[Timing]
    machine: dict[str, str]

    def to_json(self, path: Path | None = None) -> str:
        return _written(json.dumps(dataclasses.asdict(self), indent=2) + "\n", path)

    def to_csv(self, path: Path | None = None) -> str:
        text = io.StringIO()
        names = [field.name for field in dataclasses.fields(Timing)]
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow([self.swept or name if name == "value" else name for name in names])
        writer.writerows(map(dataclasses.astuple, self.timings))
        return _written(text.getvalue(), path)

    def plot(self, path: Path | None = None) -> Any:
        """A Matplotlib figure: bars for one job, or a line for each contender in a sweep."""
        figure = new_figure(7, 4.2)
        axes = figure.subplots()
        ran = [timing for timing in self.timings if timing.median is not None]
        (self._draw_sweep if self.swept else self._draw_bars)(axes, ran)
        absent = sorted({timing.device for timing in self.timings} - {t.device for t in ran})
        title = self.job + "".join(f"; {device} could not run" for device in absent)
        axes.set_title(title, fontsize=9, wrap=True)
        axes.legend()
        if path is not None:
            save_figure(figure, path)
        return figure

    def __rich__(self) -> Any:
        from rich import box
        from rich.console import Group
        from rich.table import Table
        from rich.text import Text

        header, *rows = self._cells()
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for name in header:
            table.add_column(name, justify="left" if name in ("device", "engine") else "right")
        for row in rows:
            table.add_row(*row)
        return Group(Text(self.job), table, *map(Text, self._footnotes()))

    def __repr__(self) -> str:
        from rich.console import Console

        console = Console(file=(text := io.StringIO()), width=100, force_jupyter=False)
        console.print(self)
        return text.getvalue().rstrip()

    def _repr_html_(self) -> str:
        def line(tag: str, cells: list[str]) -> str:
            return "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells)

        header, *rows = self._cells()
        body = "".join(f"<tr>{line('td', row)}</tr>" for row in rows)
        table = f"<table><tr>{line('th', header)}</tr>{body}</table>"
        return line("p", [self.job]) + table + line("p", self._footnotes())

    def _cells(self) -> list[list[str]]:
        names = ["device", "engine", "first s", "warm s", "spread", "speed", "loss", "agrees"]
        rows = [[self.swept or "", *names]]
        for t in self.timings:
            figures = ["not run", *["-"] * 5]
            if t.median and t.fastest and t.slowest:
                base = next(o.median for o in self.timings if o.value == t.value and o.median)
                figures = [
                    f"{t.first:.3g}",
                    f"{t.median:.3g}",
                    f"{(t.slowest - t.fastest) / t.median:.0%}",
                ]
                figures += [f"{base / t.median:.2f}x", f"{t.loss:.4g}", "yes" if t.agrees else "NO"]
            rows.append([str(t.value), t.device, t.engine, *figures])
        return [row if self.swept else row[1:] for row in rows]

    def _footnotes(self) -> list[str]:
        problems = dict.fromkeys(f"{t.device}: {t.problem}" for t in self.timings if t.problem)
        return [*problems, ", ".join(f"{name} {fact}" for name, fact in self.machine.items())]

    def _draw_bars(self, axes: Any, timings: list[Timing]) -> None:
        names = [f"{timing.device} {timing.engine}" for timing in timings]
        axes.barh(names, [t.median for t in timings], xerr=_spread(timings), label="warm median")
        axes.plot([t.first for t in timings], names, "D", color="tab:orange", label="first call")
        axes.set_xlabel("seconds for a train call")
        axes.invert_yaxis()

    def _draw_sweep(self, axes: Any, timings: list[Timing]) -> None:
        for contender in dict.fromkeys((timing.device, timing.engine) for timing in timings):
            own = [timing for timing in timings if (timing.device, timing.engine) == contender]
            values, medians = [t.value for t in own], [t.median for t in own]
            axes.errorbar(values, medians, _spread(own), marker="o", label=" ".join(contender))
        axes.set(xscale="log", yscale="log", xlabel=self.swept, ylabel="warm seconds for a call")
        ticks = sorted({timing.value or 0 for timing in timings})
        axes.set_xticks(ticks, map(str, ticks))
        axes.set_xticks([], minor=True)


def _spread(timings: list[Any]) -> list[list[float]]:
    return [[t.median - t.fastest for t in timings], [t.slowest - t.median for t in timings]]


def _written(text: str, path: Path | None) -> str:
    if path is not None:
        write_atomically(path, text.encode())
    return text
