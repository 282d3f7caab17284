"""64-bit keys for rows and groups. Equal rows get equal keys in every process."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpunn.backend.arrays import is_sparse
from gpunn.backend.device import Host, device_of, to_host
from gpunn.errors import InputError
from gpunn.interface import Array
from gpunn.tables.frames import by_position, is_frame
from gpunn.tables.intake import Table, as_array_or_frame, check_row_order, take_rows
from gpunn.tables.levels import names_of

_ARRAY_CHUNK_CELLS = 2**18
_FRAME_CHUNK_CELLS = 2**21  # A frame costs Python time for each column of each chunk.


def keys_of_groups(given: Any, X: Any, rows: int) -> Host:
    """From the user's `groups`."""
    import pandas as pd

    check_row_order(X, given, "groups")
    cells = as_array_or_frame(given, "groups")
    if cells.shape not in ((rows,), (rows, 1)):
        raise InputError(f"groups has shape {cells.shape}, but X has {rows:,} rows. Give one each.")
    series = cells.iloc[:, 0] if is_frame(cells) else pd.Series(to_host(cells).ravel())
    codes, values = series.factorize()
    if (codes < 0).any():
        raise InputError(f"groups at row {codes.argmin()} is missing. Give that row a group.")
    return np.asarray(pd.util.hash_array(np.array(names_of(values), object))[codes])


def keys_of_rows(table: Table, rows: Host) -> Host:
    return np.concatenate([keys_of_cells(chunk) for chunk in cell_bits(table, rows)])


def joint_keys(first: Host, second: Host) -> Host:
    """Keys that are equal where both of these are."""
    return np.asarray(_mixed(first) + second)


def cell_bits(table: Table, rows: Host) -> Iterator[Array]:
    """64 bits for each cell, a chunk of rows at a time, on the device where they lie."""
    if is_sparse(table):  # One random sum of a row's cells tells rows apart, with no dense copy.
        table = table @ np.random.default_rng(0).normal(size=(table.shape[1], 1))
    chunk_cells = _FRAME_CHUNK_CELLS if is_frame(table) else _ARRAY_CHUNK_CELLS
    size = max(1, chunk_cells // table.shape[1])
    for start in range(0, len(rows), size):
        chunk = take_rows(table, rows[start : start + size])
        if is_frame(chunk) or chunk.dtype.kind not in "biuf":
            from pandas.util import hash_pandas_object

            frame = chunk if is_frame(chunk) else by_position(chunk)
            hashes = [hash_pandas_object(cells, index=False) for _, cells in frame.items()]
            yield np.stack(hashes, axis=1)
        else:
            numbers = chunk.astype(np.float64, order="C") + 0.0  # Adding turns -0 into 0.
            yield numbers.view(np.uint64)


def keys_of_cells(bits: Array) -> Host:
    """One key for each row of `cell_bits`."""
    device = device_of(bits)
    column_numbers = np.arange(1, bits.shape[1] + 1, dtype=np.uint64)
    odd_factors = device.put(_mixed(column_numbers) | 1)
    # Round numbers differ only in their high bits, and a product spreads bits only upwards.
    folded = bits ^ (bits >> 44)
    return to_host(_mixed(device.xp.sum(folded * odd_factors, axis=1)))


def _mixed(bits: Array) -> Array:
    """Make every bit depend on all the others, one to one. This is SplitMix64's finaliser."""
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)
