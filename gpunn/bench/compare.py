"""`gpunn.compare_devices`."""

import importlib.metadata
import platform
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from gpunn.backend.device import cupy
from gpunn.backend.selection import available_devices, diagnose, require
from gpunn.bench.report import Comparison, Timing
from gpunn.bench.workloads import WORKLOADS, Workload
from gpunn.engines.threads import default_threads
from gpunn.errors import CompileError, DeviceUnavailableError, InputError, OutOfMemoryError
from gpunn.model import Model
from gpunn.training.api import train
from gpunn.training.config import Config
from gpunn.training.recipes import RECIPES

T = TypeVar("T")

_AGREEMENT = 0.02  # in the first epoch's loss; later ones drift apart as rounding compounds
_SETTLE_SECONDS = 0.15  # BLAS's threads spin for a while after the previous contender


def compare_devices(
    X: Any = None,
    y: Any = None,
    *,
    workload: str = "tabular",
    sizes: Sequence[int] | None = None,
    rows: int | None = None,
    devices: Sequence[str] | None = None,
    engines: Sequence[str] = ("compiled", "eager"),
    repeats: int = 3,
    sweep: Mapping[str, Sequence[int]] | None = None,
    **options: Any,
) -> Comparison:
    """Time whole `train` calls of one job on each device and engine.

    Args:
        X, y: Your own data. Without them, a built-in workload is timed.
        workload: "classic", "tabular", "digits" or "wide".
        sizes: Layer widths, inputs first and classes last, in place of the workload's.
        rows: In place of the workload's.
        devices: By default, the CPU and every GPU. One that cannot be used is a row that says why.
        engines: Which engines to time on each.
        repeats: Warm calls after the first, which is reported apart.
        sweep: `{"width": [...]}` or `{"batch_size": [...]}`, to time the job at each value.
        options: Any keyword of `train`.
    """
    if repeats < 1 or not engines:
        raise InputError("compare_devices needs at least one engine, and repeats of 1 or more.")
    if clash := {"device", "engine", "fallback"} & options.keys():
        raise InputError(f"compare_devices sets {clash.pop()} itself. Use devices= and engines=.")
    if (X is None) != (y is None) or (X is not None and (sizes or rows)):
        raise InputError("Pass both X and y, or else a workload with any sizes and rows.")
    job = "your data"
    if X is None:
        chosen = _workload(workload, sizes, rows)
        X, y = chosen.data()
        options = chosen.options | options
        job = f"{chosen.rows:,} made-up rows, {chosen.sizes[0]} inputs, {chosen.sizes[-1]} classes"
    settings = Config.given(options)
    swept, variants = _variants(sweep, settings)

    devices = devices or list(diagnose())
    timings = []
    for value, changes in variants:
        contenders = [Timing(device, engine, value) for device in devices for engine in engines]
        timings += _race(contenders, X, y, {"progress": False} | options | changes, repeats)
    shown: dict[str, Any] = {
        name: v for name, v in options.items() if isinstance(v, str | int | float)
    }
    shown |= {"hidden": settings.hidden} if settings.hidden else {}
    shown.pop("hidden" if swept == "width" else swept or "", None)
    job = ", ".join([job, *(f"{name}={value}" for name, value in shown.items())])
    return Comparison(job, swept, timings, describe_machine(settings.threads))


def time_calls(call: Callable[[], T], repeats: int) -> tuple[float, list[float], T]:
    """The first call's seconds, each later call's, and the last result."""
    time.sleep(_SETTLE_SECONDS)
    seconds = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        result = call()
        seconds.append(time.perf_counter() - start)
    return seconds[0], seconds[1:], result


def describe_machine(threads: int | None = None) -> dict[str, str]:
    import cpuinfo

    facts = {
        "cpu": cpuinfo.get_cpu_info().get("brand_raw", platform.machine()),
        "threads": str(threads or default_threads()),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
    }
    facts |= {name: importlib.metadata.version(name) for name in ("gpunn", "numpy", "llvmlite")}
    for device in available_devices()[1:]:
        facts |= {device: require(device).product_name(), "cupy": cupy().__version__}
    return facts


def _workload(name: str, sizes: Sequence[int] | None, rows: int | None) -> Workload:
    if name not in WORKLOADS:
        raise InputError(f"Unknown workload {name!r}. The choices are: {', '.join(WORKLOADS)}.")
    chosen = WORKLOADS[name]
    sizes, rows = (
        tuple(chosen.sizes if sizes is None else sizes),
        chosen.rows if rows is None else rows,
    )
    if len(sizes) < 2 or min(sizes) < 1 or not 2 <= sizes[-1] <= rows:
        raise InputError(
            f"sizes must run from the inputs to the classes, as in (54, 100, 7), with from 2 to "
            f"{rows:,} classes (one a row). Got {sizes}."
        )
    return replace(chosen, sizes=sizes, rows=rows)


def _variants(
    sweep: Mapping[str, Sequence[int]] | None, settings: Config
) -> tuple[str | None, list[tuple[int | None, dict[str, Any]]]]:
    if not sweep:
        return None, [(None, {})]
    (name, values), *others = sweep.items()
    if others or name not in ("width", "batch_size") or not len(values):
        raise InputError('sweep must be {"width": [...]} or {"batch_size": [...]}.')
    if name == "batch_size":
        return name, [(int(value), {name: value}) for value in values]
    usual = RECIPES.get(settings.recipe, RECIPES["tabular"])("classification", 1)
    depth = len(settings.hidden or usual["hidden"])
    return name, [(int(value), {"hidden": (value,) * depth}) for value in values]


def _race(
    contenders: list[Timing], X: Any, y: Any, options: dict[str, Any], repeats: int
) -> list[Timing]:
    """Time each contender, and hold its losses against those of the first that ran."""
    timings, reference = [], None
    for timing in contenders:

        def call(timing: Timing = timing) -> Model:
            device = require(timing.device)  # never a CPU time under a GPU's name
            model = train(X, y, device=str(device), engine=timing.engine, **options)
            device.synchronise()
            return model

        try:
            first, warm, model = time_calls(call, repeats)
        except (DeviceUnavailableError, CompileError, OutOfMemoryError) as error:
            timings.append(replace(timing, problem=str(error)))
            continue
        losses = model.history["loss"]
        reference = reference or losses
        agrees = np.isclose(losses[0], reference[0], rtol=_AGREEMENT) and np.isclose(
            losses[-1], reference[-1], rtol=0.1, atol=_AGREEMENT * abs(reference[0])
        )
        seconds = first, statistics.median(warm), min(warm), max(warm)
        timings.append(
            Timing(model.device, model.engine, timing.value, *seconds, losses[-1], bool(agrees))
        )
    return timings
