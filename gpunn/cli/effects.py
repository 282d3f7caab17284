"""What `gpunn explain --plot` draws: the mean prediction, as one column is set to each value."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpunn.backend.device import Host
from gpunn.escaping import printable
from gpunn.figures import new_figure, save_figure
from gpunn.model import Model
from gpunn.tables.columns import Column, as_datetimes
from gpunn.tables.sentinels import find_sentinels

_MOST_PANELS = 6
_PANELS_ACROSS = 3
_MOST_CURVES = 6  # in a panel, one for each output or class
_AVERAGED_ROWS = 300
_POINTS = 40  # along a number or a date
_MOST_LEVELS = 8  # along a category
_LONGEST_LABEL = 24  # characters
_DRAWABLE_SECONDS = -4e10, 1.5e11  # An axis's margins must stay within the years 1 to 9999.


class _Panel(NamedTuple):
    title: str
    kind: str
    values: Any  # that the column is set to
    means: Host  # (values, outputs)


def plot_effects(model: Model, X: Any, importances: Any, outputs: list[str], path: Path) -> None:
    panels = _panels(model, X, importances)
    names = outputs if model.classes is None else model.classes.tolist()
    shown = _outputs_to_show(model, panels, len(names))
    across = max(1, min(_PANELS_ACROSS, len(panels)))
    down = max(1, math.ceil(len(panels) / across))
    figure = new_figure(3.6 * across + 1, 2.8 * down)
    for number, panel in enumerate(panels, 1):
        first_axes = figure.axes[0] if figure.axes else None
        _draw(figure.add_subplot(down, across, number, sharey=first_axes), panel, shown)
    figure.supylabel("mean prediction" if model.classes is None else "mean probability")
    if panels:
        # The names are set afterwards, so that none is taken for maths or hidden for its "_".
        legend = figure.legend(figure.axes[0].lines, [" "] * len(shown), loc="outside right upper")
        for text, output in zip(legend.get_texts(), shown):
            text.set(text=_shortened(names[output]), parse_math=False)
    save_figure(figure, path)


def _panels(model: Model, X: Any, importances: Any) -> list[_Panel]:
    """Return a panel for each of the most important columns that has values to show."""
    encoding = model.fitted.encoding
    X = encoding.select(X)
    rows = X.sample(min(_AVERAGED_ROWS, len(X)), random_state=0)
    panels = []
    for name, importance in importances.items():
        index = encoding.labels.index(str(name))
        column = encoding.columns[index]
        values = _values_to_try(column, X.iloc[:, index])
        if len(values):
            title = f"{_shortened(name)} ({importance:.3g})"
            means = _mean_predictions(model, rows, index, values)
            panels.append(_Panel(title, column.kind, values, means))
        if len(panels) == _MOST_PANELS:
            break
    return panels


def _outputs_to_show(model: Model, panels: list[_Panel], count: int) -> Host:
    """Return the indices of the outputs that change most."""
    if model.task == "classification" and count == 2:  # One curve would mirror the other.
        return np.array([1])
    changes = sum((np.ptp(panel.means, axis=0) for panel in panels), np.zeros(count))
    return np.sort(np.argsort(-changes, kind="stable")[:_MOST_CURVES])


def _draw(axes: Any, panel: _Panel, outputs: Host) -> None:
    if panel.kind == "category":
        labels = list(map(_shortened, panel.values))
        axes.plot(panel.means[:, outputs], "o")
        axes.set_xticks(range(len(labels)), labels, parse_math=False)
        axes.set_xlim(-0.5, len(labels) - 0.5)
    else:
        axes.plot(panel.values, panel.means[:, outputs])
    if panel.kind != "number":
        axes.tick_params("x", labelrotation=30)
    axes.set_title(panel.title, parse_math=False)
    axes.grid(alpha=0.3)


def _values_to_try(column: Column, cells: Any) -> Any:
    """Return a category's commonest levels, or points along the middle 98% of a column's values."""
    if column.kind == "category":
        counts = cells[column.codes(cells) >= 0].value_counts()
        return counts.index[counts > 0][:_MOST_LEVELS].tolist()
    numbers = column.numbers(cells, str)
    numbers = numbers[~np.isnan(numbers)]
    if not len(numbers):
        return []
    distinct, counts = np.unique(numbers, return_counts=True)
    sentinels = distinct[find_sentinels(distinct, counts)]
    numbers = numbers[~np.isin(numbers, sentinels)]
    if column.kind == "date":
        numbers = numbers.clip(*_DRAWABLE_SECONDS)
    values = np.unique(np.quantile(numbers, np.linspace(0.01, 0.99, _POINTS), method="nearest"))
    return as_datetimes(values, column.spelling) if column.kind == "date" else values


def _mean_predictions(model: Model, rows: Any, index: int, values: Any) -> Host:
    predict = model.predict if model.classes is None else model.predict_proba
    means = []
    for value in values:
        changed = rows.copy(deep=False)
        changed.isetitem(index, [value] * len(rows))
        means.append(predict(changed).reshape(len(rows), -1).mean(axis=0))
    return np.array(means)


def _shortened(label: object) -> str:
    text = printable(label)
    return text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 1] + "…"
