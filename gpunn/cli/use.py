"""`gpunn predict` and `gpunn evaluate`."""

import csv
import sys
from typing import Annotated, Any

import numpy as np
import typer

from gpunn.backend.device import Host
from gpunn.cli import arguments as flags
from gpunn.cli.metrics import report
from gpunn.cli.reading import read_for_model, split_names
from gpunn.errors import InputError
from gpunn.escaping import as_cell, printable
from gpunn.model import Model, load

_CHUNK_ROWS = 10_000


def predict(
    context: typer.Context,
    model_file: flags.ModelFile,
    file: flags.File,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="After the label, a column for each class.")
    ] = False,
    keep: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Pass it through, such as an id.")
    ] = None,
    device: flags.Device = "cpu",
    fallback: flags.Fallback = False,
    separator: flags.Separator = None,
    decimal: flags.Decimal = None,
    encoding: flags.TextEncoding = None,
    day_first: flags.DayFirst = None,
    header: flags.Header = None,
    missing: flags.Missing = None,
) -> None:
    """Write a prediction for each row of a table, as CSV on standard output."""
    model = load(model_file, device, fallback=fallback)
    if probabilities and model.classes is None:
        raise InputError("This model predicts numbers, so it has no --probabilities.")
    table = read_for_model(
        file,
        model.fitted.encoding,
        model.fitted.targets,
        flags.file_format(context.params),
        kept=split_names(keep),
    )
    blocks = [([name], np.array(cells, object)[:, None]) for name, cells in table.kept.items()]
    blocks += _predictions(model, table.X, probabilities)

    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(_as_text(name) for names, _ in blocks for name in names)
    for start in range(0, len(table.X), _CHUNK_ROWS):
        cells = [_cells(values[start : start + _CHUNK_ROWS]) for _, values in blocks]
        writer.writerows(np.hstack(cells).tolist())


def evaluate(
    context: typer.Context,
    model_file: flags.ModelFile,
    file: flags.File,
    target: Annotated[
        list[str] | None, typer.Option(help="The column of true answers, if it has a new name.")
    ] = None,
    device: flags.Device = "cpu",
    fallback: flags.Fallback = False,
    separator: flags.Separator = None,
    decimal: flags.Decimal = None,
    encoding: flags.TextEncoding = None,
    day_first: flags.DayFirst = None,
    header: flags.Header = None,
    missing: flags.Missing = None,
    drop_missing_targets: flags.DropMissingTargets = False,
) -> None:
    """Report how well a model predicts a table that has the true answers."""
    model = load(model_file, device, fallback=fallback)
    targets = split_names(target) or model.fitted.targets.names
    if not targets:
        raise InputError("This model's target had no name. Say which column it is with --target.")
    table = read_for_model(
        file,
        model.fitted.encoding,
        model.fitted.targets,
        flags.file_format(context.params),
        targets,
    )
    report(table.X, table.y, [(slice(None), model)], "Test")


def _predictions(model: Model, X: Any, probabilities: bool) -> list[tuple[list[Any], Host]]:
    """Blocks of columns, each with their names."""
    targets = model.fitted.targets
    names = targets.names or [f"prediction{index or ''}" for index in range(targets.width)]
    if not probabilities or model.classes is None:
        return [(names, model.predict(X).reshape(len(X), -1))]
    shares, classes = model.predict_proba(X), model.classes.tolist()
    if model.task == "multilabel":
        labels = (
            [f"predicted {name}" for name in classes],
            targets.decode(shares).reshape(len(X), -1),
        )
    else:
        labels = (
            names if targets.width == 1 else ["prediction"],
            model.classes[shares.argmax(axis=1), None],
        )
    return [labels, (classes, shares)]


def _cells(values: Host) -> Host:
    if values.dtype.kind in "OU":
        return np.array([[_as_text(cell) for cell in row] for row in values.tolist()], object)
    return values.astype(str).astype(object)


def _as_text(label: Any) -> str:
    """A cell that no spreadsheet takes for a formula, and no terminal for a command."""
    text = str(label)
    if not isinstance(label, str):
        return text
    return printable(as_cell(text)) if sys.stdout.isatty() else as_cell(text)
