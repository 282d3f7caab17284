"""`gpunn.train` and `gpunn.tune`."""

import inspect
import math
import textwrap
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from gpunn.auto.candidates import Candidate
from gpunn.auto.checking import check_data
from gpunn.auto.fingerprint import captured_by, identity_of, settings_of
from gpunn.auto.race import rank
from gpunn.auto.request import OPTIONS, Request
from gpunn.auto.tuning import Search
from gpunn.backend.device import CPU
from gpunn.backend.mpi import pool_of
from gpunn.backend.pool import Pool
from gpunn.backend.selection import select
from gpunn.errors import DivergenceError, InputError, warn
from gpunn.model import Model
from gpunn.options import real, whole
from gpunn.tables.intake import as_table
from gpunn.training import signals
from gpunn.training.checked_data import CheckedData
from gpunn.training.checkpoint import Checkpoint
from gpunn.training.dataset import prepare
from gpunn.training.stages import Result, run_stages

TRIALS = 48


def takes_options(function: Any) -> None:
    """Show each of the options in a function's signature and its help, in place of **options."""
    signature = inspect.signature(function)
    *parameters, _ = signature.parameters.values()
    lines = []
    for name, option in OPTIONS.items():
        default = getattr(Request, name)
        parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default))
        text = f"{name}: {option.help}"
        lines.append(textwrap.fill(text, 100, initial_indent=" " * 8, subsequent_indent=" " * 12))
    function.__signature__ = signature.replace(parameters=parameters)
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
    preview: Callable[[CheckedData], None] | None = None,
    trials: int = 0,
    seconds: float | None = None,
) -> Result:
    """`train`, or with `trials`, `tune`. `preview` sees the checked data before training."""
    limit = math.inf if seconds is None else real("above 0", lambda v: v > 0)("seconds", seconds)
    deadline = time.monotonic() + limit
    # The pool comes first, so that one process's bad keyword stops the others too.
    pool = pool_of(Request.of({"comm": keywords.get("comm")}).comm)
    with pool.failing_together(), signals.handled(), CPU.current():
        request = _agreed(Request.of(keywords), trials, pool)
        if request.device != "auto":  # A missing GPU is refused before the data is touched.
            select(request.device, fallback=request.fallback, place=pool.neighbours.place)
        checkpoint = None
        if request.checkpoint:
            identity = identity_of(request, as_table(X), y, trials, pool)
            checkpoint = Checkpoint(
                request.checkpoint, identity, lambda: captured_by(request), pool
            )
        # Release 0.2.0 wrote format 2, and a run that it began must go on by its rules.
        resumes_format_2 = checkpoint is not None and checkpoint.first_format == 2
        data = check_data(X, y, request, pool, resumes_format_2=resumes_format_2)
        if preview:
            preview(data)
        try:
            with signals.deadline(deadline):
                return _fit_winner(request, data, checkpoint, trials, deadline)
        except signals.OutOfTime as stop:
            message = (
                f"The {seconds:g} seconds ran out before one model was trained to its end. This is "
                "the best so far, and it has no intervals. Allow more seconds."
            )
            warn(message)
            return Result(stop.model, [])


def _fit_winner(
    request: Request, data: CheckedData, checkpoint: Checkpoint | None, trials: int, deadline: float
) -> Result:
    """Run the race's winner in full. If it diverges, run the next best."""

    def run(candidate: Candidate) -> Result:
        if not trials:
            config = candidate.config_for(data)
            return run_stages(config, prepare(data, config), checkpoint)
        search = Search(candidate, data, checkpoint)
        return search.run(trials) if deadline == math.inf else search.run_until(deadline, trials)

    *candidates, last_resort = rank(request, data, checkpoint)
    for candidate in candidates:
        try:
            return run(candidate)
        except DivergenceError:
            if checkpoint:
                checkpoint.drop_best_candidate()
    return run(last_resort)


def _agreed(request: Request, trials: int, pool: Pool) -> Request:
    """Check that all processes ask for the same training. The first gives the seed and start."""
    if not pool.is_shared:
        return request
    seed, weights, start = pool.first((request.seed, request.weights, request.start))
    progress = request.progress if pool.index == 0 else False
    request = replace(request, seed=seed, weights=weights, start=start, progress=progress)
    settings = settings_of(request) | {
        "checkpoint": request.gives("checkpoint"),
        "groups": request.gives("groups"),
        "trials": trials,
    }
    pool.require_same({f"values of {name}": value for name, value in settings.items()})
    if len(set(pool.gather(request.gives("sample_weight")))) > 1:
        raise InputError("Some ranks were given sample_weight, and some not. Give it to all.")
    return request
