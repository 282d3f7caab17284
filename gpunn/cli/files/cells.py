"""Splitting rows into columns of numbers or of text, with pandas."""

import io
import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd

from gpunn.backend.device import Host
from gpunn.cli.files.rows import Rows
from gpunn.tables.numerals import LARGEST_EXACT
from gpunn.tables.spelling import NO_VALUE_CELLS

_CHUNK_ROWS = 5000  # With fewer, the work that pandas does for each column would show.
_FEWEST_CHUNK_CELLS = 2**20
_MOST_CHUNK_CELLS = 2**23  # pandas needs about 30 bytes for each cell of a chunk.
_PLAIN_LINES = {
    mark: re.compile(rf"(?:-?(?:0|[1-9]\d{{0,14}})(?:[{mark}]\d+)?(?:[eE][-+]?\d+)?\n)++", re.ASCII)
    for mark in ".,"
}


def are_plain(cells: Sequence[str], decimal: str) -> bool:
    """Return whether these are numbers as a program writes them, with this decimal mark."""
    lines = "\n".join(set(cells) - NO_VALUE_CELLS) + "\n"
    return bool(_PLAIN_LINES[decimal].fullmatch(lines))


def read_as_written(rows: Rows, indices: Collection[int]) -> dict[int, list[str]]:
    """Return columns by their positions, with even their spaces kept."""
    columns: dict[int, list[str]] = {index: [] for index in indices}
    for chunk in _chunks(rows, usecols=list(indices), dtype="str") if indices else ():
        for index, part in chunk.items():
            columns[index] += part.tolist()
    return columns


def read_columns(
    rows: Rows, texts: Collection[int], numbers: Collection[int] = (), decimal: str = "."
) -> dict[int, Any]:
    """Return columns by their positions: `numbers` as arrays, and `texts` as Series of text.

    One of `numbers` is returned as text if it has a cell that pandas does not take for a number.
    """
    chunks = _chunks(
        rows,
        decimal=decimal,
        usecols=[*texts, *numbers],
        dtype=dict.fromkeys(texts, "str"),
        na_values=dict.fromkeys(texts, ("",)) | dict.fromkeys(numbers, NO_VALUE_CELLS),
        skipinitialspace=True,
    )
    parts: dict[int, list[Any]] = {index: [] for index in [*texts, *numbers]}
    not_numbers = set()
    for chunk in chunks:
        for index, part in chunk.items():
            if index in texts:
                parts[index].append(part)
            elif part.dtype.kind in "if":
                parts[index].append(narrowed(part.to_numpy()))
            else:
                not_numbers.add(index)

    columns = read_columns(rows, not_numbers) if not_numbers else {}
    for index in parts.keys() - not_numbers:
        join = pd.concat if index in texts else np.concatenate
        columns[index] = join(parts.pop(index))
    return columns


def _chunks(rows: Rows, **options: Any) -> Any:
    width = len(rows.sample)
    chunk_cells = np.clip(_CHUNK_ROWS * width, _FEWEST_CHUNK_CELLS, _MOST_CHUNK_CELLS)
    return pd.read_csv(
        io.BytesIO(rows.text),
        sep=rows.separator,
        header=None,
        keep_default_na=False,
        skip_blank_lines=False,
        low_memory=False,
        chunksize=max(1, int(chunk_cells) // width),
        **options,
    )


def narrowed(values: Host) -> Host:
    """Put whole numbers in the smallest type that holds them: a cell may be two bytes of a file."""
    low, high = values.min(), values.max()
    if not -LARGEST_EXACT < low <= high < LARGEST_EXACT:  # NaN fails this too.
        return values
    if values.dtype.kind == "f" and (values != np.rint(values)).any():
        return values
    magnitude = int(max(-low, high))
    return values.astype(np.min_scalar_type(-magnitude - 1))
