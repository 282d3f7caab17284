"""Flags that several commands share, and checks on them."""

import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from gpunn.cli.files.request import Format
from gpunn.errors import InputError
from gpunn.network.losses import Quantile

_READING = "Reading the file (worked out unless given)"

File = Annotated[
    Path, Argument(help="A table: text, .gz, .zip, .xlsx or Parquet.", show_default=False)
]
ModelFile = Annotated[Path, Argument(help="A model saved by `gpunn train`.", show_default=False)]
Device = Annotated[
    str, Option(help="cpu, cuda, cuda:N, auto, or PyTorch's, such as torch:cpu or mps.")
]
Fallback = Annotated[bool, Option("--fallback", help="Use the CPU if the GPU cannot be used.")]
Separator = Annotated[
    str | None, Option(help="One character, tab or space.", rich_help_panel=_READING)
]
Decimal = Annotated[str | None, Option(help="A point or a comma.", rich_help_panel=_READING)]
TextEncoding = Annotated[str | None, Option(help="Such as shift_jis.", rich_help_panel=_READING)]
DayFirst = Annotated[
    bool | None,
    Option("--day-first/--month-first", help="How to read 01/02/2024.", rich_help_panel=_READING),
]
YearFirst = Annotated[
    bool, Option("--year-first", help="Read 23/07/20 as in 2023.", rich_help_panel=_READING)
]
SkipRows = Annotated[
    int | None,
    Option(min=0, help="How many rows under the header are not data.", rich_help_panel=_READING),
]
Header = Annotated[
    bool | None,
    Option("--header/--no-header", help="Without, columns are 1, 2...", rich_help_panel=_READING),
]
Missing = Annotated[
    list[str] | None,
    Option(metavar="MARK", help="Also means missing, such as -999.", rich_help_panel=_READING),
]
DropMissingTargets = Annotated[
    bool, Option("--drop-missing-targets", help="Leave such rows out.", rich_help_panel=_READING)
]


def file_format(parameters: Mapping[str, Any]) -> Format:
    """From a command's parameters."""
    separator, decimal = parameters["separator"], parameters["decimal"]
    separator = {"tab": "\t", "\\t": "\t", "space": " "}.get(separator, separator)
    if separator is not None and (len(separator) != 1 or separator in '"\r\n'):
        raise InputError(f"--separator must be one character, tab or space, not {separator!r}.")
    if decimal not in (None, ".", ","):
        raise InputError(f"--decimal must be . or , and not {decimal!r}.")
    return Format(
        separator,
        decimal,
        parameters["encoding"],
        parameters["day_first"],
        parameters["header"],
        parameters["missing"] or (),
        parameters.get("drop_missing_targets", False),
        parameters["year_first"],
        parameters["skip_rows"],
    )


def whole_numbers(flag: str, text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(part) for part in text.replace(",", " ").split()]
    except ValueError:
        raise InputError(f"{flag} takes whole numbers, such as 64,32, not {text!r}.") from None


def quantile_loss(text: str, loss: str | None) -> Quantile:
    if loss not in (None, "quantile"):
        raise InputError(f"--quantiles sets the loss, so it cannot be {loss}. Drop one of them.")
    try:
        return Quantile([float(part) for part in text.replace(",", " ").split()])
    except ValueError:
        message = f"--quantiles takes rising fractions, such as 0.1,0.5,0.9, not {text!r}."
        raise InputError(message) from None


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
    """Refuse, before any work, an output that would fail or would replace a file in use."""
    used = [path for path in inputs if path]
    for path in filter(None, outputs):
        real = Path(os.path.realpath(path))
        for other in used:
            if real == other.resolve() or (
                real.exists() and other.exists() and real.samefile(other)
            ):
                raise InputError(f"Writing {path} would overwrite {other}. Choose another name.")
        used.append(path)
        if real.is_dir():
            raise InputError(f"{path} is a folder. Give the name of a file to write.")
        try:
            if real.is_file() or not real.exists():
                tempfile.TemporaryFile(dir=real.parent).close()
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}. Choose another.") from None
