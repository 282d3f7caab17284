"""`gpunn train`."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from gpunn.cli import arguments as flags
from gpunn.cli.curves import plot_curves
from gpunn.cli.files.request import FileTable
from gpunn.cli.metrics import report, truths
from gpunn.cli.reading import (
    as_targets,
    describe_columns,
    read_for_model,
    read_for_training,
    split_names,
    with_spellings,
)
from gpunn.cli.saving import save
from gpunn.cli.terminal import say
from gpunn.devices import select
from gpunn.figures import image_format
from gpunn.model import Model
from gpunn.training.api import fit
from gpunn.training.options import Options
from gpunn.training.run import Outcome
from gpunn.training.signals import termination_raised

Names = list[str] | None


def _option(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Training (the recipe chooses unless given)")


def train(
    context: typer.Context,
    file: flags.File,
    target: Annotated[list[str], typer.Option(help="The column to predict, or several: a,b,c.")],
    test: Annotated[Path | None, typer.Option(help="A file to report metrics on.")] = None,
    output: Annotated[Path | None, typer.Option(help="Where to save the model.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Where to draw the learning curves.")] = None,
    ignore: Annotated[Names, typer.Option(help="Columns to leave out.")] = None,
    category: Annotated[Names, typer.Option(help="Columns that hold categories.")] = None,
    device: flags.Device = "auto",
    fallback: flags.Fallback = False,
    recipe: Annotated[str, _option("tabular, plain or classic.")] = "tabular",
    engine: Annotated[str, _option("auto, eager or compiled.")] = "auto",
    task: Annotated[str | None, _option("classification, multilabel or regression.")] = None,
    hidden: Annotated[str | None, _option("Widths of the hidden layers: 64,32.")] = None,
    activation: Annotated[str | None, _option("Such as relu, tanh or gelu.")] = None,
    loss: Annotated[str | None, _option("Such as squared, huber or poisson.")] = None,
    optimizer: Annotated[str | None, _option("adam, sgd, momentum or nesterov.")] = None,
    learning_rate: Annotated[float | None, _option("What the schedule multiplies.")] = None,
    schedule: Annotated[str | None, _option("Such as constant or cosine.")] = None,
    weight_decay: Annotated[float | None, _option("Decoupled weight decay.")] = None,
    dropout: Annotated[float | None, _option("The share of hidden units dropped.")] = None,
    epochs: Annotated[int | None, _option("The most passes over the rows.")] = None,
    batch_size: Annotated[int | None, _option("Rows in a step.")] = None,
    shuffle: Annotated[bool, _option("A new row order in each epoch.")] = True,
    validation: Annotated[float | None, _option("The share of rows held out.")] = None,
    patience: Annotated[int | None, _option("Epochs to wait for an improvement.")] = None,
    class_weight: Annotated[str | None, _option("balanced, to even out classes.")] = None,
    members: Annotated[int, _option("Networks to train and average.")] = 1,
    seed: Annotated[int, _option("Decides everything random.")] = 0,
    dtype: Annotated[str, _option("float32 or float64.")] = "float32",
    threads: Annotated[int | None, _option("CPU threads.")] = None,
    progress: Annotated[bool | None, _option("A bar; by default, on a terminal.")] = None,
    separator: flags.Separator = None,
    decimal: flags.Decimal = None,
    encoding: flags.TextEncoding = None,
    day_first: flags.DayFirst = None,
    header: flags.Header = None,
    missing: flags.Missing = None,
    drop_missing_targets: flags.DropMissingTargets = False,
) -> None:
    """Train a model on a table, and report how well it predicts rows that it has not seen."""
    options = {k: v for k, v in context.params.items() if k in Options.__dataclass_fields__}
    options["hidden"] = flags.whole_numbers("--hidden", hidden)
    implied_task = Options.checked(options).implied_task()
    select(device, fallback=fallback, worth_a_gpu=False)
    flags.check_outputs([output, plot], [file, test])
    if plot:
        image_format(plot)
    targets, given = split_names(target), flags.file_format(context.params)
    chosen = replace(given, categories=split_names(category), ignored=split_names(ignore))
    table = read_for_training(file, targets, chosen, implied_task)
    tests: list[FileTable] = []

    def before_training(untrained: Model) -> None:
        describe_columns(untrained)
        if test:  # a fault in this file should not cost a training run
            tests.append(read_for_model(test, with_spellings(untrained, table), given, targets))
            truths(untrained, tests[0].X, tests[0].y)
            untrained.predict(tests[0].X)

    model, start = None, time.perf_counter()
    try:
        with termination_raised():
            outcome = fit(table.X, as_targets(table.y), options, preview=before_training)
            model = outcome.model
            seconds, epochs = (
                time.perf_counter() - start,
                max(len(m.history["loss"]) for m in model.members),
            )
            where = f"{model.device} ({model.engine})"
            say(f"Trained in {seconds:.1f} s on {where}; kept epoch {model.best_epoch} of {epochs}")
            is_saved = not output or save(with_spellings(model, table), output, file)
    except BaseException as error:
        is_asked = isinstance(error, KeyboardInterrupt | SystemExit)
        if (best := getattr(error, "model", model)) and (best.best_epoch or is_asked):
            what = f"the best model so far, from epoch {best.best_epoch},"
            save(with_spellings(best, table), output if is_asked else None, file, what)
        if isinstance(error, KeyboardInterrupt):
            raise typer.Exit(130) from None
        raise
    if plot:
        # A small table's final run holds nothing out, so its rehearsal has the curves to see.
        shown = outcome.held_out[0][1] if len(outcome.held_out) == 1 else model
        plot_curves(shown, f"{', '.join(targets)} from {file.name}", plot)
        say(f"Drew the learning curves in {plot}")
    _report(outcome, table, tests)
    if not is_saved:
        raise typer.Exit(1)


def _report(outcome: Outcome, table: FileTable, tests: list[FileTable]) -> None:
    X, y = table.X, table.y
    if tests:
        report([(outcome.model, tests[0].X, tests[0].y)], "Test")
    elif outcome.held_out:
        parts = [(model, X.iloc[rows], y.iloc[rows]) for rows, model in outcome.held_out]
        report(parts, "Held-out" if len(parts) == 1 else "Members' held-out")
    else:
        say("No rows were held out, so these figures flatter. Use --test or --validation 0.2.")
        report([(outcome.model, X, y)], "Training")
