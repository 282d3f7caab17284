"""The `gpunn` command."""

import io
import os
import sys
import warnings

import typer

from gpunn.cli import bench, fit, use
from gpunn.cli.terminal import as_flags, say
from gpunn.errors import GpunnError

app = typer.Typer(
    help="Train multilayer perceptrons on tables, on a CPU or a CUDA GPU.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_COMMANDS = fit.train, fit.tune, use.predict, use.evaluate, use.explain, use.export
for command in *_COMMANDS, bench.bench, bench.timings, bench.devices:
    app.command()(command)


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: say(f"Warning: {message}", "yellow")
    # Results are data, so their encoding does not depend on the console's.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        app(prog_name="gpunn")
    except BrokenPipeError:  # A reader such as `head` has stopped reading.
        # Python flushes standard output as it exits, and that must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)  # A shell reports this for a program that SIGPIPE ended.
    except OSError as error:
        say(f"Error: {error.filename or 'output'}: {error.strerror or error}.", "red")
        sys.exit(1)
    except GpunnError as error:
        say(f"Error: {as_flags(str(error))}", "red")
        sys.exit(1)
