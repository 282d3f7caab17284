"""`gpunn bench`, `gpunn timings` and `gpunn devices`."""

from pathlib import Path
from typing import Annotated, Any

from rich.console import Console
from typer import Argument, Context, Exit, Option

from gpunn.backend.selection import available_devices, diagnose, require
from gpunn.bench.compare import compare_devices
from gpunn.bench.loops import LOOPS
from gpunn.bench.report import Comparison, load_timings
from gpunn.bench.suite import Suite
from gpunn.bench.workloads import WORKLOADS
from gpunn.cli import arguments as flags
from gpunn.cli.files.request import Format
from gpunn.cli.reading import as_targets, read_for_training, split_names
from gpunn.cli.terminal import literal
from gpunn.engines.threads import default_threads
from gpunn.errors import DeviceUnavailableError, InputError
from gpunn.figures import image_format
from gpunn.files import write_atomically

Json = Annotated[Path | None, Option(help="Write the results as JSON.")]
Csv = Annotated[Path | None, Option(help="Write the results as CSV.")]
Plot = Annotated[Path | None, Option(help="Draw the results in this image file.")]
_WORKLOAD_NAMES = ", ".join([*WORKLOADS, *LOOPS])


def bench(
    context: Context,
    file: Annotated[Path | None, Argument(help="Your own table; needs --target.")] = None,
    target: Annotated[list[str] | None, Option(help="The column to predict.")] = None,
    workload: Annotated[
        str, Option(help=f"A built-in job with made-up data: one of {_WORKLOAD_NAMES}.")
    ] = "tabular",
    sizes: Annotated[
        str | None,
        Option(
            help="The widths of the input, each hidden layer and the output, such as 54,100,7. "
            "The last is the number of classes, or 1 for regression."
        ),
    ] = None,
    rows: Annotated[int | None, Option(help="How many rows of made-up data to train on.")] = None,
    recipe: Annotated[str | None, Option(help="A set of defaults, as in `gpunn train`.")] = None,
    task: Annotated[str | None, Option(help="classification, multilabel or regression.")] = None,
    hidden: Annotated[str | None, Option(help="The width of each hidden layer.")] = None,
    batch_size: Annotated[int | None, Option(help="Rows in a training step.")] = None,
    epochs: Annotated[int | None, Option(help="Passes over the rows.")] = None,
    members: Annotated[int | None, Option(help="How many networks to train at once.")] = None,
    dtype: Annotated[str | None, Option(help="float32 or float64.")] = None,
    threads: Annotated[int | None, Option(help="CPU threads.")] = None,
    device: Annotated[
        list[str] | None, Option(help="Time only these devices, such as cpu,cuda:1,torch:cpu.")
    ] = None,
    engine: Annotated[
        list[str] | None,
        Option(
            help="Time only one engine: compiled, which turns the training step into machine "
            "code, or eager, which calls NumPy or CuPy for each operation."
        ),
    ] = None,
    repeats: Annotated[
        int, Option(help="How many runs to time after the first. The results call these warm.")
    ] = 3,
    sweep: Annotated[
        str | None,
        Option(
            help="Time each of several values of a setting, as in width=64,256. The setting may "
            "be width, batch_size, rows, threads or members."
        ),
    ] = None,
    machine: Annotated[str | None, Option(help="A name for this machine in the results.")] = None,
    everything: Annotated[
        bool,
        Option(
            "--all",
            help="Check the compiled code, and time every workload beside any of scikit-learn, "
            "PyTorch and JAX that is installed. This takes about five minutes.",
        ),
    ] = False,
    json: Json = None,
    csv: Csv = None,
    plot: Plot = None,
) -> None:
    """Time a training job on every device, compiled and not; or with --all, every built-in job."""
    if everything:
        _bench_everything(context, split_names(device), json)
        return
    options: dict[str, Any] = {
        "recipe": recipe,
        "task": task,
        "hidden": flags.whole_numbers("--hidden", hidden),
        "batch_size": batch_size,
        "epochs": epochs,
        "members": members,
        "dtype": dtype,
        "threads": threads,
    }
    if bool(file) != bool(target):
        raise InputError("To time your own table, give both its file and --target.")
    _check_outputs(json, csv, plot, [file])
    table = read_for_training(file, split_names(target), Format()) if file else None
    data = (table.X, as_targets(table.y)) if table else ()
    comparison = compare_devices(
        *data,
        workload=workload,
        sizes=flags.whole_numbers("--sizes", sizes),
        rows=rows,
        devices=split_names(device),
        engines=split_names(engine) or ("compiled", "eager"),
        repeats=repeats,
        sweep=_swept_values(sweep) if sweep else None,
        machine=machine,
        **{name: value for name, value in options.items() if value is not None},
    )
    failures = [timing for timing in comparison.timings if timing.problem]
    has_timed = len(failures) < len(comparison.timings)
    if has_timed:
        _report(comparison, json, csv, plot)
    if failures and (device or not has_timed):
        failed = failures[0]
        raise DeviceUnavailableError(f"Could not time {failed.device}: {failed.problem}")


def _swept_values(text: str) -> dict[str, list[int]]:
    setting, _, values = text.partition("=")
    return {setting.replace("-", "_"): flags.whole_numbers("--sweep", values) or []}


def _bench_everything(context: Context, devices: list[str], json: Path | None) -> None:
    for option in context.command.params:
        is_given = context.params[option.name] not in (option.default, (), [])
        if is_given and option.name not in ("everything", "device", "json"):
            raise InputError(f"--all takes only --device and --json. Drop {option.opts[0]}.")
    _check_outputs(json, None, None, [])
    chosen = [require(device) for device in devices or available_devices()]
    if not all(device.can_compile for device in chosen):
        raise InputError("--all times the CPU and CUDA GPUs. For PyTorch's devices, drop --all.")
    suite = Suite()
    console = Console(soft_wrap=True)
    try:
        suite.run(list(map(str, chosen)), lambda line: console.print(literal(line)))
    finally:
        if json and suite.checks:
            write_atomically(json, suite.as_json().encode())
    if suite.has_failed:
        raise Exit(1)


def timings(
    files: Annotated[list[Path], Argument(help="Results of one job, from `bench --json`.")],
    json: Json = None,
    csv: Csv = None,
    plot: Plot = None,
) -> None:
    """Put timings from several machines into one table."""
    _check_outputs(json, csv, plot, [*files])
    _report(load_timings(*files), json, csv, plot)


def _check_outputs(json: Json, csv: Csv, plot: Plot, inputs: list[Path | None]) -> None:
    flags.check_outputs([json, csv, plot], inputs)
    if plot:
        image_format(plot)


def _report(comparison: Comparison, json: Json, csv: Csv, plot: Plot) -> None:
    Console().print(comparison)
    if json:
        comparison.to_json(json)
    if csv:
        comparison.to_csv(csv)
    if plot:
        comparison.plot(plot)


def devices() -> None:
    """Say which devices can be used, and why any cannot."""
    for device, problem in diagnose().items():
        if problem:
            state = f"unusable: {problem}"
        elif device == "cpu":
            state = f"usable: {default_threads()} threads"
        else:
            state = f"usable: {require(device).product_name()}"
        Console(soft_wrap=True).print(literal(f"{device:8}{state}"))
