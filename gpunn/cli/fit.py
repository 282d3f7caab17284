"""`gpunn train` and `gpunn tune`."""

import inspect
import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from gpunn.auto.api import TRIALS, fit
from gpunn.auto.request import OPTIONS, Request
from gpunn.backend.selection import select
from gpunn.cli import arguments as flags
from gpunn.cli.curves import plot_curves
from gpunn.cli.files.request import FileTable
from gpunn.cli.metrics import report, truths
from gpunn.cli.reading import (
    as_groups,
    as_targets,
    describe_columns,
    read_for_model,
    read_for_training,
    split_names,
    with_spellings,
)
from gpunn.cli.saving import save
from gpunn.cli.terminal import say
from gpunn.figures import image_format
from gpunn.model import Model, load
from gpunn.training import signals
from gpunn.training.checked_data import CheckedData
from gpunn.training.stages import Result

Names = list[str] | None
_TRAINING = "Training (what you leave out is set by --recipe)"
_TRIALS_SHOWN = 5


def _with_training_flags(command: Any) -> Any:
    """Put a flag for each option that has one, in place of **options."""
    *parameters, _ = inspect.signature(command).parameters.values()
    for name, option in OPTIONS.items():
        if option.flag_type:
            flag = typer.Option(help=option.help, rich_help_panel=_TRAINING)
            annotation = Annotated[option.flag_type | None, flag]  # type: ignore[name-defined]
            keyword = inspect.Parameter.KEYWORD_ONLY
            parameters.append(inspect.Parameter(name, keyword, default=None, annotation=annotation))
    _set_parameters(command, parameters)
    return command


def _set_parameters(command: Any, parameters: list[inspect.Parameter]) -> None:
    command.__signature__ = inspect.Signature(parameters)
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}


@_with_training_flags
def train(
    context: typer.Context,
    file: flags.File,
    target: Annotated[list[str], typer.Option(help="The column to predict, or several: a,b,c.")],
    test: Annotated[Path | None, typer.Option(help="A file to report metrics on.")] = None,
    output: Annotated[
        Path | None, typer.Option(help="Where to save the model. Without it, nothing is saved.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="Where to draw the learning curves.")] = None,
    ignore: Annotated[Names, typer.Option(help="Columns to leave out.")] = None,
    category: Annotated[Names, typer.Option(help="Columns that hold categories.")] = None,
    quantiles: Annotated[
        str | None,
        typer.Option(
            help="Quantiles of the target to predict, such as 0.1,0.5,0.9.",
            rich_help_panel=_TRAINING,
        ),
    ] = None,
    separator: flags.Separator = None,
    decimal: flags.Decimal = None,
    encoding: flags.TextEncoding = None,
    day_first: flags.DayFirst = None,
    year_first: flags.YearFirst = False,
    header: flags.Header = None,
    skip_rows: flags.SkipRows = None,
    missing: flags.Missing = None,
    drop_missing_targets: flags.DropMissingTargets = False,
    **options: Any,
) -> None:
    """Train a model on a table, and report how well it predicts rows that it has not seen."""
    trials, groups = options.pop("trials", 0), options.pop("groups")
    seconds = options.pop("seconds", None)
    checkpoint, start_file = (options[n] and Path(options[n]) for n in ("checkpoint", "start"))
    options["hidden"] = flags.whole_numbers("--hidden", options["hidden"])
    if quantiles is not None:
        options["loss"] = flags.quantile_loss(quantiles, options["loss"])
    options["start"] = start_file and load(start_file)
    request = Request.of(options)
    select(request.device, fallback=request.fallback, worth_a_gpu=False)
    flags.check_outputs([output, plot, checkpoint], [file, test, start_file])
    if plot:
        image_format(plot)
    targets, given = split_names(target), flags.file_format(context.params)
    chosen = replace(given, categories=split_names(category), ignored=split_names(ignore))
    kept = [groups] if groups else []
    if pretrained := request.pretrained:
        table = read_for_model(file, pretrained.encoding, pretrained.targets, chosen, targets, kept)
    else:
        table = read_for_training(file, targets, chosen, request.implied_task, kept)
    if groups:
        options["groups"] = as_groups(table)
    tests: list[FileTable] = []

    def before_training(data: CheckedData) -> None:
        describe_columns(data.encoding, data.targets)
        if test:  # a fault in this file should not cost a training run
            spelled = with_spellings(data.encoding, data.targets, table)
            tests.append(read_for_model(test, *spelled, given, targets))
            truths(data.targets, tests[0].X, tests[0].y)
            data.encoding.check(data.encoding.select(tests[0].X))

    def saved(model: Model, path: Path | None, what: str = "the model") -> bool:
        fitted = model.fitted
        if not pretrained:
            encoding, targets = with_spellings(fitted.encoding, fitted.targets, table)
            fitted = replace(fitted, encoding=encoding, targets=targets)
        return save(Model(fitted), path, file, what)

    model, start = None, time.perf_counter()
    try:
        with signals.handled():
            result = fit(table.X, as_targets(table.y), options, before_training, trials, seconds)
            model = result.model
            _describe_training(model, time.perf_counter() - start)
            is_saved = not output or saved(model, output)
    except BaseException as error:
        is_asked = isinstance(error, KeyboardInterrupt | SystemExit)
        if (best := getattr(error, "model", model)) and (best.best_epoch or is_asked):
            what = f"the best model so far, from epoch {best.best_epoch},"
            may_replace = best is model or (output and is_asked and not output.exists())
            saved(best, output if may_replace else None, what)
        if isinstance(error, KeyboardInterrupt):
            raise typer.Exit(130) from None
        raise
    if plot:
        # A small table's final run holds nothing out, so the run before it has the curves to see.
        shown = result.held_out[0][1] if len(result.held_out) == 1 else model
        plot_curves(shown, f"{', '.join(targets)} from {file.name}", plot)
        say(f"Drew the learning curves in {plot}")
    _report(result, table, tests)
    if not is_saved:
        raise typer.Exit(1)


def tune(**arguments: Any) -> None:
    """Search for better settings than train's, in up to ten times as long."""
    train(**arguments)


_Trials = Annotated[int, typer.Option(min=1, help="How many settings to try.")]
_trials = inspect.Parameter(
    "trials", inspect.Parameter.KEYWORD_ONLY, default=TRIALS, annotation=_Trials
)
_Seconds = Annotated[
    float | None, typer.Option(help="Stop with the best model so far after about this long.")
]
_seconds = _trials.replace(name="seconds", default=None, annotation=_Seconds)
_set_parameters(tune, [*inspect.signature(train).parameters.values(), _trials, _seconds])


def _describe_training(model: Model, seconds: float) -> None:
    epochs = max(len(member.history["loss"]) for member in model.members)
    where = f"{model.device} ({model.engine} engine)"
    outcome = f"kept epoch {model.best_epoch} of {epochs}"
    if not any(model.history["learning_rate"]):
        outcome = "solved directly, as a linear model"
    say(f"Trained in {seconds:.1f} s on {where}; {outcome}")
    say(f"Recipe: {model.recipe}")
    if model.trials is not None:
        say("The best settings. score is the held-out loss, and members counts their networks.")
        for line in model.trials.head(_TRIALS_SHOWN).to_string(index=False).splitlines():
            say(line)


def _report(result: Result, table: FileTable, tests: list[FileTable]) -> None:
    X, y, whole = table.X, table.y, [(slice(None), result.model)]
    if tests:
        report(tests[0].X, tests[0].y, whole, "Test")
    elif result.held_out:
        if len(result.held_out) > 1:
            say("Each of the model's networks is scored on the rows that it did not train on.")
        report(X, y, result.held_out, "Held-out")
    else:
        say("These figures are from the training rows, so they flatter. Use --test.")
        report(X, y, whole, "Training")
