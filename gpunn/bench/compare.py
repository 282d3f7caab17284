"""`gpunn.compare_devices`."""

import contextlib
import importlib.metadata
import math
import platform
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

from gpunn.backend.device import cupy
from gpunn.backend.selection import available_devices, device_name, diagnose, require
from gpunn.bench.agreement import relative_difference
from gpunn.bench.jobs import Outcome, TimedJob, read_sweep
from gpunn.bench.loops import LOOPS, Loop
from gpunn.bench.report import Comparison
from gpunn.bench.results import Timing
from gpunn.bench.workloads import WORKLOADS
from gpunn.engines.cpu import jit
from gpunn.engines.threads import default_threads
from gpunn.errors import (
    CompileError,
    DeviceUnavailableError,
    InputError,
    OutOfMemoryError,
)
from gpunn.options import one_of

T = TypeVar("T")
Job: TypeAlias = TimedJob | Loop

_USUAL_WORKLOAD = "tabular"
# Rounding compounds over a long run, so predictions may differ by this share of what it learned.
_AGREEMENT = 0.2
_LOSS_ROUNDING = 1e-4  # losses that differ by this share of the first epoch's count as equal
_SETTLE_SECONDS = 0.15  # BLAS's threads spin for a while after the previous contender


def compare_devices(
    X: Any = None,
    y: Any = None,
    *,
    workload: str = _USUAL_WORKLOAD,
    sizes: Sequence[int] | None = None,
    rows: int | None = None,
    devices: Sequence[str] | None = None,
    engines: Sequence[str] = ("compiled", "eager"),
    repeats: int = 3,
    sweep: Mapping[str, Sequence[int]] | None = None,
    machine: str | None = None,
    **options: Any,
) -> Comparison:
    """Time one job on each device and engine: whole `train` calls, or a `Learner`'s steps.

    Args:
        X, y: Your own data. Without them, a built-in workload is timed.
        workload: "classic", "tabular", "digits" or "wide"; or for a `Learner`, "control", "critic",
            "residual", "field" or "ratings".
        sizes: Layer widths, from the inputs to the classes, or to 1 for a number.
        rows: In place of the workload's.
        devices: By default, the CPU and every GPU. One that cannot be used is a row that says why.
            PyTorch's, such as "torch:cpu", are timed only if named, and always eagerly.
        engines: Which engines to time on each.
        repeats: Warm calls after the first, which is reported apart.
        sweep: As in `{"width": [64, 256]}`; or of "batch_size", "rows", "threads" or "members".
        machine: A name for this one. By default, that of its GPU or else its processor.
        options: Any keyword of `train`.
    """
    if repeats < 1 or not engines:
        raise InputError("compare_devices needs at least one engine, and repeats of 1 or more.")
    if clash := {"device", "engine", "fallback"} & options.keys():
        raise InputError(f"compare_devices sets {clash.pop()} itself. Use devices= and engines=.")
    if options.get("checkpoint"):
        raise InputError("A checkpoint would end each repeat at once. Time the job without one.")
    if (X is None) != (y is None):
        raise InputError("Pass both X and y, or neither.")
    if X is not None and (sizes or rows or workload != _USUAL_WORKLOAD):
        raise InputError(
            "workload, sizes and rows describe made-up data. Leave them out to time your own."
        )
    swept, values = read_sweep(sweep)
    job = _made_up(workload, sizes, rows, options) if X is None else TimedJob(X, y, options)
    names = list(map(device_name, devices or diagnose()))
    name = job.name(swept)
    facts = describe_machine(options.get("threads"))
    for device in filter(_is_pytorch, names):
        with contextlib.suppress(DeviceUnavailableError):
            facts[device] = require(device).product_name()
    machine = machine or facts.get("cuda:0", facts["cpu"])
    variants: dict[Any, Job] = {None: job}
    if swept:
        variants = {value: job.varied(swept, value) for value in values}
    timings = []
    for value, variant in variants.items():
        contenders = [
            Timing(device, engine, value, machine=machine)
            for device in names
            for engine in (["eager"] if _is_pytorch(device) else engines)
        ]
        timings += _timed(contenders, variant, repeats)
    return Comparison(name, swept, timings, {machine: facts})


def _is_pytorch(device: str) -> bool:
    return device.startswith("torch:")


def _made_up(name: str, sizes: Any, rows: int | None, options: dict[str, Any]) -> Job:
    if one_of([*WORKLOADS, *LOOPS])("workload", name) in WORKLOADS:
        return TimedJob.made_up(name, sizes, rows, options)
    return LOOPS[name].with_options(sizes, options | ({"rows": rows} if rows else {}))


def time_calls(call: Callable[[], T], repeats: int) -> tuple[float, list[float], T]:
    """Return the first call's seconds, each later call's, and the last result."""
    time.sleep(_SETTLE_SECONDS)
    seconds = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        result = call()
        seconds.append(time.perf_counter() - start)
    return seconds[0], seconds[1:], result


def describe_machine(threads: int | None = None) -> dict[str, str]:
    facts = {
        "cpu": _processor_name(),
        "threads": str(threads or default_threads()),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
    }
    facts["gpunn"] = sys.modules["gpunn"].__version__  # a clone has no metadata
    facts |= {name: importlib.metadata.version(name) for name in ("numpy", "llvmlite")}
    for device in available_devices()[1:]:
        facts |= {device: require(device).product_name(), "cupy": cupy().__version__}
        facts["driver"] = str(cupy().cuda.runtime.driverGetVersion())
    return facts


def _processor_name() -> str:
    """Return LLVM's name for the processor's design, such as "znver5" or "apple-m2"."""
    try:
        return jit.host().name
    except CompileError:
        return platform.machine()


def _timed(contenders: list[Timing], job: Job, repeats: int) -> list[Timing]:
    """Time each contender, and compare its predictions with those of the first that ran."""
    timings = []
    outcomes = {}
    for index, timing in enumerate(contenders):
        try:
            device = require(timing.device)  # never a CPU time under a GPU's name
            first, warm, outcome = time_calls(job.contender(device, timing.engine), repeats)
        except (DeviceUnavailableError, CompileError, OutOfMemoryError) as error:
            timings.append(replace(timing, problem=str(error)))
            continue
        outcomes[index] = outcome
        has_spread = repeats > 1
        measured = replace(
            timing,
            device=outcome.device,
            engine=outcome.engine,
            first=first,
            median=statistics.median(warm),
            fastest=min(warm) if has_spread else None,
            slowest=max(warm) if has_spread else None,
            loss=outcome.losses[-1],
        )
        timings.append(measured)
    for index, agrees in zip(outcomes, _agreement(list(outcomes.values()), job)):
        timings[index] = replace(timings[index], agrees=agrees)
    return timings


def _agreement(outcomes: list[Outcome], job: Job) -> list[bool | None]:
    """Say whether each outcome agrees with the first. A lone one has nothing to agree with."""
    if len(outcomes) < 2:
        return [None] * len(outcomes)
    reference = outcomes[0]
    untrained = job.untrained_predictions(reference)
    predictions = [outcome.predict() for outcome in outcomes]
    rounding = _LOSS_ROUNDING * abs(reference.losses[0])
    verdicts: list[bool | None] = []
    for outcome, found in zip(outcomes, predictions):
        predicts_alike = relative_difference(found, predictions[0], untrained) <= _AGREEMENT
        # Once a job has converged, all predictions are near each other, and only the loss tells.
        has_like_loss = math.isclose(
            min(outcome.losses), min(reference.losses), rel_tol=_AGREEMENT, abs_tol=rounding
        )
        verdicts.append(predicts_alike and has_like_loss)
    return verdicts
