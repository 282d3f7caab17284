"""What `gpunn explain --plot` draws: the mean prediction, as one column is set to each value."""

from pathlib import Path
from typing import Any

import numpy as np

from gpunn.backend.device import Host
from gpunn.escaping import printable
from gpunn.figures import new_figure, save_figure
from gpunn.model import Model
from gpunn.tables.columns import Column, as_datetimes
from gpunn.tables.sentinels import find_sentinels

_PANELS, _ACROSS = 6, 3
_ROWS, _POINTS, _LEVELS, _CURVES = 300, 40, 8, 6
_DRAWABLE_SECONDS = -4e10, 1.5e11  # an axis's margins must stay within the years 1 to 9999


def plot_effects(model: Model, X: Any, rises: Any, outputs: list[str], path: Path) -> None:
    encoding = model.fitted.encoding
    X = encoding.select(X)
    panels: list[tuple[int, float, Any]] = []
    for name, rise in rises.items():
        index = encoding.labels.index(str(name))
        if len(panels) < _PANELS and len(
            values := _values(encoding.columns[index], X.iloc[:, index])
        ):
            panels.append((index, rise, values))
    across = max(1, min(_ACROSS, len(panels)))
    down = max(1, -(-len(panels) // across))
    figure, rows = (
        new_figure(3.6 * across + 1, 2.8 * down),
        X.sample(min(_ROWS, len(X)), random_state=0),
    )
    names = outputs if model.classes is None else model.classes.tolist()
    curves = [_means(model, rows, index, values) for index, _, values in panels]
    moves = sum((np.ptp(own, axis=0) for own in curves), np.zeros(len(names)))
    shown = np.sort(np.argsort(-moves, kind="stable")[:_CURVES])
    shown = shown[-1:] if model.task == "classification" and len(names) == 2 else shown
    for place, ((index, rise, values), means) in enumerate(zip(panels, curves)):
        axes = figure.add_subplot(down, across, place + 1, sharey=figure.axes[0] if place else None)
        if encoding.columns[index].kind == "category":
            axes.plot(means[:, shown], "o")
            axes.set_xticks(range(len(values)), list(map(_short, values)), parse_math=False)
            axes.set_xlim(-0.5, len(values) - 0.5)
        else:
            axes.plot(values, means[:, shown])
        if encoding.columns[index].kind != "number":
            axes.tick_params("x", labelrotation=30)
        axes.set_title(f"{_short(encoding.labels[index])} ({rise:.3g})", parse_math=False)
        axes.grid(alpha=0.3)
    figure.supylabel("mean prediction" if model.classes is None else "mean probability")
    if panels:
        legend = figure.legend(figure.axes[0].lines, [" "] * len(shown), loc="outside right upper")
        for text, output in zip(legend.get_texts(), shown):
            text.set(text=_short(names[output]), parse_math=False)
    save_figure(figure, path)


def _values(column: Column, cells: Any) -> Any:
    """A category's commonest levels, or the middle 98% of a column's range."""
    if column.kind == "category":
        known = cells[column.codes(cells) >= 0].value_counts()
        return known.index[known > 0][:_LEVELS].tolist()
    numbers = column.numbers(cells, str)
    if not len(numbers := numbers[~np.isnan(numbers)]):
        return []
    distinct, counts = np.unique(numbers, return_counts=True)
    numbers = numbers[~np.isin(numbers, distinct[find_sentinels(distinct, counts)])]
    if column.kind == "date":
        numbers = numbers.clip(*_DRAWABLE_SECONDS)
    values = np.unique(np.quantile(numbers, np.linspace(0.01, 0.99, _POINTS), method="nearest"))
    return as_datetimes(values, column.spelling) if column.kind == "date" else values


def _means(model: Model, rows: Any, index: int, values: Any) -> Host:
    """(values, outputs)"""
    predict, means = model.predict if model.classes is None else model.predict_proba, []
    for value in values:
        changed = rows.copy(deep=False)
        changed.isetitem(index, [value] * len(rows))
        means.append(predict(changed).reshape(len(rows), -1).mean(axis=0))
    return np.array(means)


def _short(label: object) -> str:
    text = printable(label)
    return text if len(text) <= 24 else text[:23] + "…"
