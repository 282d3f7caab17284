"""Running a network over any number of rows, in bounded memory."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from gpunn.backend.device import CPU, Device, Host, device_of, to_host
from gpunn.engines.forward import KeptForwards, choose_forward, eager_forward
from gpunn.interface import Array
from gpunn.network.network import Network
from gpunn.tables.encoding import Encoding
from gpunn.tables.intake import Table
from gpunn.tables.records import read_records

CHUNK_CELLS = 2**21
# From some rows' inputs and their raw outputs, (members, rows, outputs), to a result for each row.
Finish: TypeAlias = Callable[[Array, Array], Array]


@np.errstate(all="ignore")
def map_outputs(
    network: Network,
    members: list[dict[str, Host]],
    encoding: Encoding,
    table: Table,
    device: Device,
    finish: Finish,
    kept: KeptForwards | None = None,
) -> Array:
    """Join what `finish` makes of each chunk of rows."""
    rows, home = table.shape[0], device_of(table)
    is_sparse = device == CPU and encoding.keeps_sparse(table)
    if is_sparse:
        forward = eager_forward(network.outputs, members, CPU)
    elif kept:
        forward = kept.of(members, (rows, encoding.width))
    else:
        forward = choose_forward(network.outputs, members, (rows, encoding.width), device)
    cells = max(1 if is_sparse else encoding.width, network.width * len(members))

    def of_chunk(part: slice) -> Array:
        x = (
            encoding.sparse_rows(table, part)
            if is_sparse
            else device.put(encoding.rows(table, part))
        )
        return finish(x, to_host(forward(x)) if home == CPU else forward(x))

    return map_chunks(of_chunk, rows, cells)


def map_chunks(of_chunk: Callable[[slice], Array], rows: int, cells: int) -> Array:
    """`cells` is about how many numbers a row needs along the way."""
    size = max(1, CHUNK_CELLS // cells)
    result: Any = None
    for start in range(0, max(1, rows), size):
        piece = of_chunk(part := slice(start, start + size))
        if rows <= size:
            return piece
        if result is None:
            result = device_of(piece).xp.empty((rows, *piece.shape[1:]), dtype=piece.dtype)
        result[part] = piece
    return result


def blanks(encoding: Encoding, rows: Any) -> Host:
    """Whether each cell, of a few records or a selected table, is missing or of an unseen level."""
    if records := read_records(encoding, rows):
        return encoding.blanks(records.numbers, records.codes)

    def of_chunk(part: slice) -> Host:
        return encoding.blanks(*encoding.parsed(rows, part))

    with device_of(rows).current():
        return np.asarray(map_chunks(of_chunk, rows.shape[0], len(encoding.columns)))
