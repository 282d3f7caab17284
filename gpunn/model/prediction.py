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
from gpunn.tables.records import Records

CHUNK_CELLS = 2**21  # a chunk of rows needs about this many numbers of working memory

# This takes some rows' inputs and their raw outputs, (members, rows, outputs). It returns an array
# whose first axis is the rows.
Postprocess: TypeAlias = Callable[[Array, Array], Array]


@np.errstate(all="ignore")
def map_outputs(
    network: Network,
    members: list[dict[str, Host]],
    encoding: Encoding,
    table: Table,
    device: Device,
    postprocess: Postprocess,
    kept: KeptForwards | None = None,
) -> Array:
    """Encode, feed forward and postprocess a table a chunk at a time, and join the results.

    The network runs on `device`. Its outputs come back to the host if the table lies there.
    """
    rows = table.shape[0]
    is_on_host = device_of(table) == CPU
    is_sparse = device == CPU and encoding.keeps_sparse(table)
    if is_sparse:
        forward = eager_forward(network.outputs, members, CPU)
    elif kept:
        forward = kept.of(members, (rows, encoding.width))
    else:
        forward = choose_forward(network.outputs, members, (rows, encoding.width), device)

    def of_chunk(part: slice) -> Array:
        if is_sparse:
            x = encoding.sparse_rows(table, part)
        else:
            x = device.put(encoding.rows(table, part))
        outputs = forward(x)
        return postprocess(x, to_host(outputs) if is_on_host else outputs)

    input_cells = 1 if is_sparse else encoding.width
    output_cells = network.width * len(members)
    return map_chunks(of_chunk, rows, max(input_cells, output_cells))


def map_chunks(of_chunk: Callable[[slice], Array], rows: int, cells_per_row: int) -> Array:
    """Call `of_chunk` on consecutive slices of the rows, and join the results."""
    size = max(1, CHUNK_CELLS // cells_per_row)
    if rows <= size:
        return of_chunk(slice(0, size))
    result: Any = None
    for start in range(0, rows, size):
        part = slice(start, start + size)
        piece = of_chunk(part)
        if result is None:
            result = device_of(piece).xp.empty((rows, *piece.shape[1:]), dtype=piece.dtype)
        result[part] = piece
    return result


def blanks(encoding: Encoding, rows: Records | Table) -> Host:
    """Return which cells are blank: missing, or of a level that training never saw."""
    if isinstance(rows, Records):
        return encoding.blanks(rows.numbers, rows.codes)

    def of_chunk(part: slice) -> Host:
        return encoding.blanks(*encoding.parsed(rows, part))

    with device_of(rows).current():
        return np.asarray(map_chunks(of_chunk, rows.shape[0], len(encoding.columns)))
