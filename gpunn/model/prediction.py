"""Running a fitted network over any number of rows, in bounded memory."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from gpunn import devices
from gpunn.arrays import Host, device_of, to_device, to_host
from gpunn.engines.choose import choose_forward
from gpunn.interface import Array, Namespace
from gpunn.network.losses import LINKS, row_sum
from gpunn.network.passes import Network, as_parameters
from gpunn.tables.encoding import Encoding
from gpunn.tables.intake import Table
from gpunn.tables.tasks import Task

_CHUNK_CELLS = 2**21


def predictions(z: Array, link: str, task: Task, xp: Namespace) -> Array:
    """Raw outputs as numbers, or as probabilities with a column per class."""
    values = LINKS[link](z, xp)
    if task == "regression" or link == "softmax":
        return values
    if link != "sigmoid":  # a regression loss on 0/1 targets can overshoot
        values = xp.minimum(xp.maximum(values, 0.0), 1.0)
    if task == "multilabel":
        return values
    if z.shape[1] == 1:
        return xp.concat([LINKS[link](-z, xp) if link == "sigmoid" else 1 - values, values], axis=1)
    values = values + xp.finfo(values.dtype).smallest_normal  # a row of zeros becomes uniform
    return values / row_sum(values, xp)


def map_outputs(
    network: Network,
    layers: list[list[tuple[Host, Host]]],
    encoding: Encoding,
    table: Table,
    device: str,
    finish: Callable[[list[Array]], Array],
) -> Array:
    """Join what `finish` makes of the raw outputs of each member's layers, chunk by chunk."""
    rows, members = table.shape[0], [as_parameters(own) for own in layers]
    if device != devices.CPU:
        members = [{name: to_device(a, device) for name, a in m.items()} for m in members]
    forward = choose_forward(network.outputs, members[0], rows * len(members), device)

    def chunk(part: slice) -> Array:
        x = to_device(encoding.rows(table, part), device)
        return finish([forward(parameters, x) for parameters in members])

    outputs = layers[0][-1][1].size * len(members)
    size = max(1, _CHUNK_CELLS // max(encoding.width, outputs))
    with np.errstate(all="ignore"):
        if rows <= size:
            return chunk(slice(0, rows))
        parts = (slice(start, start + size) for start in range(0, rows, size))
        return _joined(((part, chunk(part)) for part in parts), table)


def _joined(pieces: Iterable[tuple[slice, Array]], table: Table) -> Array:
    """One array, on the GPU only if the table is: the host has more room."""
    result: Any = None
    for part, piece in pieces:
        if device_of(table) == devices.CPU:
            piece = to_host(piece)
        if result is None:
            xp = devices.namespace(device_of(piece))
            result = xp.empty((table.shape[0], *piece.shape[1:]), dtype=piece.dtype)
        result[part] = piece
    return result
