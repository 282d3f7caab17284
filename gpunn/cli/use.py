"""The commands that use a saved model."""

import csv
import sys
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer

from gpunn.backend.device import Host
from gpunn.cli import arguments as flags
from gpunn.cli.effects import plot_effects
from gpunn.cli.files.request import FileTable
from gpunn.cli.metrics import report
from gpunn.cli.reading import read_for_model, split_names
from gpunn.cli.terminal import say
from gpunn.errors import InputError
from gpunn.escaping import as_cell, printable
from gpunn.figures import image_format
from gpunn.model import Model, load

_CHUNK_ROWS = 10_000  # are turned into text at a time
_BAR_WIDTH = 30  # characters, for the most important column
_Target = Annotated[
    list[str] | None,
    typer.Option(help="The column of true answers, if its name is not the one in training."),
]


class _Block(NamedTuple):
    """Some neighbouring columns of the output."""

    names: list[Any]
    values: Host  # (rows, names)


def predict(
    context: typer.Context,
    model_file: flags.ModelFile,
    file: flags.File,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="Add a column for each class's probability.")
    ] = False,
    interval: Annotated[
        float | None,
        typer.Option(
            help="Add the ends of an interval that should hold this share of true values, "
            "such as 0.9."
        ),
    ] = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="Copy this column, such as an id, to the output."),
    ] = None,
    device: flags.Device = "cpu",
    fallback: flags.Fallback = False,
    separator: flags.Separator = None,
    decimal: flags.Decimal = None,
    encoding: flags.TextEncoding = None,
    day_first: flags.DayFirst = None,
    year_first: flags.YearFirst = False,
    header: flags.Header = None,
    skip_rows: flags.SkipRows = None,
    missing: flags.Missing = None,
) -> None:
    """Write a prediction for each row of a table, as CSV on standard output."""
    model = load(model_file, device, fallback=fallback)
    if probabilities and model.classes is None:
        raise InputError("This model predicts numbers, so it has no --probabilities.")
    if interval is not None and model.classes is not None:
        raise InputError(
            "This model predicts classes, so it has no --interval. Use --probabilities."
        )
    table = read_for_model(
        file,
        model.fitted.encoding,
        model.fitted.targets,
        flags.file_format(context.params),
        kept=split_names(keep),
    )
    blocks = [
        _Block([name], np.array(cells, object)[:, None]) for name, cells in table.kept.items()
    ]
    blocks += _predictions(model, table.X, probabilities)
    if interval is not None:
        for end, values in zip(("low", "high"), model.predict_interval(table.X, interval)):
            names = [f"{name} {end}" for name in _target_names(model)]
            blocks.append(_Block(names, values.reshape(len(values), -1)))
    _write_csv(blocks, len(table.X))


def evaluate(
    context: typer.Context,
    model_file: flags.ModelFile,
    file: flags.File,
    target: _Target = None,
    device: flags.Device = "cpu",
    fallback: flags.Fallback = False,
    separator: flags.Separator = None,
    decimal: flags.Decimal = None,
    encoding: flags.TextEncoding = None,
    day_first: flags.DayFirst = None,
    year_first: flags.YearFirst = False,
    header: flags.Header = None,
    skip_rows: flags.SkipRows = None,
    missing: flags.Missing = None,
    drop_missing_targets: flags.DropMissingTargets = False,
) -> None:
    """Report how well a model predicts a table that has the true answers."""
    model = load(model_file, device, fallback=fallback)
    table = _read_with_targets(file, model, context)
    report(table.X, table.y, [(slice(None), model)], "Test")


def explain(
    context: typer.Context,
    model_file: flags.ModelFile,
    file: flags.File,
    plot: Annotated[
        Path | None,
        typer.Option(help="An image file for how the prediction changes with the top columns."),
    ] = None,
    target: _Target = None,
    device: flags.Device = "cpu",
    fallback: flags.Fallback = False,
    separator: flags.Separator = None,
    decimal: flags.Decimal = None,
    encoding: flags.TextEncoding = None,
    day_first: flags.DayFirst = None,
    year_first: flags.YearFirst = False,
    header: flags.Header = None,
    skip_rows: flags.SkipRows = None,
    missing: flags.Missing = None,
    drop_missing_targets: flags.DropMissingTargets = False,
) -> None:
    """Rank a table's columns by how much worse the model does when each is shuffled.

    The table must have the true answers.
    """
    flags.check_outputs([plot], [model_file, file])
    if plot:
        image_format(plot)
    model = load(model_file, device, fallback=fallback)
    table = _read_with_targets(file, model, context)
    rises = model.importances(table.X, table.y)
    units = ", for a target scaled to a deviation of 1" if model.task == "regression" else ""
    say(f"How much the loss rises when a column is shuffled{units}. Near or below 0 is no effect.")
    print(f"{'rise in loss':>12}  {'':{_BAR_WIDTH}}  column")
    for name, rise in rises.items():
        bar = "#" * round(_BAR_WIDTH * rise / rises.max()) if 0 < rise < np.inf else ""
        print(f"{rise:12.4g}  {bar:{_BAR_WIDTH}}  {printable(name)}")
    if plot:
        plot_effects(model, table.X, rises, _output_names(model), plot)
        say(f"Drew the effects of the top columns in {plot}")


def export(
    model_file: flags.ModelFile,
    output: Annotated[
        Path, typer.Argument(help="The file to write, such as model.onnx.", show_default=False)
    ],
) -> None:
    """Write a model as an ONNX file, which takes a table's columns and gives the prediction."""
    flags.check_outputs([output], [model_file])
    load(model_file).to_onnx(output)
    say(f"Wrote {output}")


def _read_with_targets(file: Path, model: Model, context: typer.Context) -> FileTable:
    fitted = model.fitted
    targets = split_names(context.params["target"]) or fitted.targets.names
    if not targets:
        raise InputError("This model's target had no name. Say which column it is with --target.")
    given = flags.file_format(context.params)
    return read_for_model(file, fitted.encoding, fitted.targets, given, targets)


def _target_names(model: Model) -> list[str]:
    targets = model.fitted.targets
    return targets.names or [f"prediction{index or ''}" for index in range(targets.width)]


def _output_names(model: Model) -> list[str]:
    """Return a name for each column that `Model.predict` gives."""
    names = _target_names(model)
    quantiles = model.fitted.targets.quantiles
    if not quantiles:
        return names
    return [f"{name} {quantile:g}" for name in names for quantile in quantiles]


def _predictions(model: Model, X: Any, probabilities: bool) -> list[_Block]:
    if not probabilities or model.classes is None:
        return [_Block(_output_names(model), model.predict(X).reshape(len(X), -1))]
    targets = model.fitted.targets
    classes = model.classes.tolist()
    shares = model.predict_proba(X)
    if model.task == "multilabel":
        names = [f"predicted {name}" for name in classes]
        labels = targets.decode(shares).reshape(len(X), -1)
    else:
        names = _output_names(model) if targets.width == 1 else ["prediction"]
        labels = model.classes[shares.argmax(axis=1), None]
    return [_Block(names, labels), _Block(classes, shares)]


def _write_csv(blocks: list[_Block], rows: int) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(_as_text(name) for block in blocks for name in block.names)
    for start in range(0, rows, _CHUNK_ROWS):
        cells = [_cells(block.values[start : start + _CHUNK_ROWS]) for block in blocks]
        writer.writerows(np.hstack(cells).tolist())


def _cells(values: Host) -> Host:
    if values.dtype.kind in "OU":
        return np.array([[_as_text(cell) for cell in row] for row in values.tolist()], object)
    return values.astype(str).astype(object)


def _as_text(label: Any) -> str:
    """Return text that no spreadsheet takes for a formula, and no terminal for a command."""
    text = str(label)
    if not isinstance(label, str):
        return text
    return printable(as_cell(text)) if sys.stdout.isatty() else as_cell(text)
