"""Running a network over any number of rows, in bounded memory."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpunn.backend.device import CPU, Device, Host, device_of, to_host
from gpunn.engines.forward import Outputs, choose_forward, eager_forward
from gpunn.interface import Array
from gpunn.network.network import Network
from gpunn.tables.encoding import Encoding
from gpunn.tables.intake import Table

_CHUNK_CELLS = 2**21


@np.errstate(all="ignore")
def map_outputs(
    network: Network,
    members: list[dict[str, Host]],
    encoding: Encoding,
    table: Table,
    device: Device,
    finish: Callable[[Array], Array],
    forward: Outputs | None = None,
) -> Array:
    """Join what `finish` makes of the raw outputs, (members, rows, outputs), chunk by chunk."""
    rows, home = table.shape[0], device_of(table)
    is_sparse = device == CPU and encoding.keeps_sparse(table)
    if is_sparse:
        forward = eager_forward(network.outputs, members, CPU)
    forward = forward or choose_forward(network.outputs, members, (rows, encoding.width), device)
    size = max(
        1,
        _CHUNK_CELLS
        // max(1 if is_sparse else encoding.width, network.dense[-1].outputs * len(members)),
    )
    result: Any = None
    for start in range(0, max(1, rows), size):
        part = slice(start, start + size)
        x = (
            encoding.sparse_rows(table, part)
            if is_sparse
            else device.put(encoding.rows(table, part))
        )
        piece = finish(to_host(forward(x)) if home == CPU else forward(x))
        if rows <= size:
            return piece
        if result is None:
            result = device_of(piece).xp.empty((rows, *piece.shape[1:]), dtype=piece.dtype)
        result[part] = piece
    return result
