"""`gpunn.train` and `gpunn.tune`."""

import inspect
import math
import textwrap
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from gpunn.auto.race import rank
from gpunn.auto.tuning import Search
from gpunn.backend.device import CPU
from gpunn.backend.ranks import Ranks
from gpunn.backend.selection import select
from gpunn.errors import DivergenceError, GpunnWarning
from gpunn.model import Model
from gpunn.options import real, whole
from gpunn.tables.intake import as_table
from gpunn.training import signals
from gpunn.training.checkpoint import Checkpoint
from gpunn.training.config import OPTIONS, Config
from gpunn.training.dataset import prepare
from gpunn.training.fingerprint import settings_of
from gpunn.training.labelled import Labelled, label
from gpunn.training.stages import Result, run_stages

TRIALS = 48


def takes_options(function: Any) -> None:
    """Show `Config`'s options, in place of **options, in a function's signature and its help."""
    *own, _ = (signature := inspect.signature(function)).parameters.values()
    keyword = inspect.Parameter.KEYWORD_ONLY
    options = [inspect.Parameter(name, keyword, default=getattr(Config, name)) for name in OPTIONS]
    function.__signature__ = signature.replace(parameters=[*own, *options])
    indents = {"initial_indent": " " * 8, "subsequent_indent": " " * 12}
    lines = [textwrap.fill(f"{name}: {o.help}", 100, **indents) for name, o in OPTIONS.items()]  # type: ignore[arg-type]
    function.__doc__ = (function.__doc__ or "").replace("{options}", "\n".join(lines).lstrip())


def train(X: Any, y: Any, **options: Any) -> Model:
    """Train a multilayer perceptron on the rows of `X` to predict `y`.

    Where a default is None, the recipe chooses. An activation, loss, optimizer or schedule may be
    a name or an object, such as `Huber(delta=2)` or one of your own.

    Args:
        X: An array (NumPy, CuPy, PyTorch, JAX, sparse or memory-mapped), a frame or a list of rows.
        y: Labels, one-hot rows, rows of 0 and 1 for several labels, or numbers.
        {options}

    Raises:
        InputError: The data or an option is at fault.
        DeviceUnavailableError: A GPU was asked for, and cannot be used.
        DivergenceError: Training blew up.

    Whatever ends training early (Ctrl-C, SIGTERM as `SystemExit`, divergence, an error in the
    callback) is raised with the best model so far as its `model`.
    """
    return fit(X, y, options).model


def tune(
    X: Any, y: Any, *, trials: int = TRIALS, seconds: float | None = None, **options: Any
) -> Model:
    """Search for better settings than `train`'s, in up to ten times as long.

    Trials of the race's winner differ in learning_rate, weight_decay, dropout, input_penalty and
    width; a keyword that is given is not searched. The best are trained again as one ensemble,
    whose `trials` lists them all. Whatever ends the search early is raised with the best model so
    far as its `model`.

    Args:
        X: As for `train`.
        y: As for `train`.
        trials: How many settings to try.
        seconds: Return the best model so far after about this long. The result then depends on the
            clock. The other keywords are `train`'s.
        {options}
    """
    return fit(X, y, options, trials=whole(1)("trials", trials), seconds=seconds).model


takes_options(train)
takes_options(tune)


def fit(
    X: Any,
    y: Any,
    keywords: Mapping[str, Any],
    preview: Callable[[Labelled], None] | None = None,
    trials: int = 0,
    seconds: float | None = None,
) -> Result:
    """`train`, or with trials `tune`, which first shows `preview` how the data was understood."""
    limit = math.inf if seconds is None else real("above 0", lambda v: v > 0)("seconds", seconds)
    end = time.monotonic() + limit
    ranks = Ranks(Config.given({"comm": keywords.get("comm")}).comm)
    with ranks.together(), signals.handled(), CPU.current():
        given = _agreed(Config.given(keywords), ranks)
        if given.device != "auto":  # a missing GPU is refused before the data is touched
            select(given.device, fallback=given.fallback, place=ranks.neighbours.place)
        ranks.require_same({"values of trials": trials})
        path = given.checkpoint
        checkpoint = Checkpoint(path, given, as_table(X), y, ranks, trials) if path else None
        if checkpoint:
            given = replace(given, resumes_format_2=checkpoint.first_format == 2)
        data = label(X, y, given, ranks)
        if preview:
            preview(data)
        try:
            with signals.deadline(end):
                return _fit_winner(given, data, checkpoint, trials, end)
        except signals.OutOfTime as stop:
            message = (
                f"The {seconds:g} seconds ran out before one model was trained to its end. This is "
                "the best so far, and it has no intervals. Allow more seconds."
            )
            warnings.warn(message, GpunnWarning, stacklevel=3)
            return Result(stop.model, [])


def _fit_winner(
    given: Config, data: Labelled, checkpoint: Checkpoint | None, trials: int, end: float
) -> Result:
    *candidates, last_resort = rank(given, data, checkpoint)
    for candidate in candidates:
        try:
            return _fit_one(candidate, data, checkpoint, trials, end)
        except DivergenceError:
            if checkpoint:
                checkpoint.drop_best_candidate()
    return _fit_one(last_resort, data, checkpoint, trials, end)


def _fit_one(
    given: Config, data: Labelled, checkpoint: Checkpoint | None, trials: int, end: float
) -> Result:
    if trials:
        search = Search(given, data, checkpoint)
        return search.run(trials) if end == math.inf else search.run_until(end, trials)
    config = data.resolve(given)
    return run_stages(config, prepare(data, config), checkpoint)


def _agreed(given: Config, ranks: Ranks) -> Config:
    """With rank 0's seed and start, once it is clear that the ranks ask for the same training."""
    if ranks.size == 1:
        return given
    seed, weights, start = ranks.first((given.seed, given.weights, given.start))
    progress = not ranks.rank and given.progress
    given = replace(given, seed=seed, weights=weights, start=start, progress=progress)
    settings = settings_of(given) | {
        "checkpoint": bool(given.checkpoint),
        "groups": given.groups is None,
    }
    ranks.require_same({f"values of {name}": value for name, value in settings.items()})
    return given
