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

_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}


def _reading_flag(text: str, *names: str, **settings: Any) -> Any:
    panel = "Reading the file (worked out unless given)"
    return Option(*names, help=text, rich_help_panel=panel, **settings)


File = Annotated[
    Path, Argument(help="A table: text, .gz, .zip, .xlsx or Parquet.", show_default=False)
]
ModelFile = Annotated[Path, Argument(help="A model saved by `gpunn train`.", show_default=False)]
Device = Annotated[
    str,
    Option(
        help="cpu; cuda or cuda:N for a GPU; auto for a GPU if there is one and the job is large "
        "enough; or a device of PyTorch's, such as torch:cpu or mps."
    ),
]
Fallback = Annotated[bool, Option("--fallback", help="Use the CPU if the GPU cannot be used.")]
Separator = Annotated[
    str | None, _reading_flag("What is between cells: one character, or the word tab or space.")
]
Decimal = Annotated[str | None, _reading_flag("The decimal mark: a point or a comma.")]
TextEncoding = Annotated[str | None, _reading_flag("The text's encoding, such as shift_jis.")]
DayFirst = Annotated[
    bool | None, _reading_flag("How to read 01/02/2024.", "--day-first/--month-first")
]
YearFirst = Annotated[bool, _reading_flag("Read 23/07/20 as a day in 2023.", "--year-first")]
SkipRows = Annotated[
    int | None, _reading_flag("How many rows under the header are not data.", min=0)
]
Header = Annotated[
    bool | None,
    _reading_flag(
        "Whether a line names the columns. If not, they are called 1, 2 and so on.",
        "--header/--no-header",
    ),
]
Missing = Annotated[
    list[str] | None,
    _reading_flag("A further way to write a missing cell, such as -999.", metavar="MARK"),
]
DropMissingTargets = Annotated[
    bool, _reading_flag("Leave out rows whose target is missing.", "--drop-missing-targets")
]


def file_format(parameters: Mapping[str, Any]) -> Format:
    """Collect the flags about reading a file from a command's parameters."""
    separator = _SEPARATOR_NAMES.get(parameters["separator"], parameters["separator"])
    if separator is not None and (len(separator) != 1 or separator in '"\r\n'):
        raise InputError(f"--separator must be one character, tab or space, not {separator!r}.")
    decimal = parameters["decimal"]
    if decimal not in (None, ".", ","):
        raise InputError(f"--decimal must be . or , and not {decimal!r}.")
    return Format(
        separator=separator,
        decimal=decimal,
        encoding=parameters["encoding"],
        day_first=parameters["day_first"],
        has_header=parameters["header"],
        missing=parameters["missing"] or (),
        drops_missing_targets=parameters.get("drop_missing_targets", False),
        year_first=parameters["year_first"],
        skipped_rows=parameters["skip_rows"],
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
            is_linked = real.exists() and other.exists() and real.samefile(other)
            if is_linked or real == other.resolve():
                raise InputError(f"Writing {path} would overwrite {other}. Choose another name.")
        used.append(path)
        if real.is_dir():
            raise InputError(f"{path} is a folder. Give the name of a file to write.")
        try:
            if real.is_file() or not real.exists():  # A device or a pipe is written in place.
                tempfile.TemporaryFile(dir=real.parent).close()
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}. Choose another.") from None
