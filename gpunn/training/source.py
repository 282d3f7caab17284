"""Where an engine's rows come from: one block for the whole run, or a block for each call."""

import sys
from collections.abc import Iterator

import numpy as np

from gpunn.backend.arrays import is_sparse
from gpunn.backend.device import CPU, Device, Host, device_of, to_host
from gpunn.engines.base import ABSENT, Block
from gpunn.engines.forward import choose_forward, eager_forward
from gpunn.interface import Array
from gpunn.network.network import Network
from gpunn.tables.encoding import Encoding
from gpunn.tables.frames import is_frame
from gpunn.tables.intake import Table, is_mapped, take_rows
from gpunn.tables.sparse import as_csr
from gpunn.training.dataset import Examples

BLOCK_BYTES = 2**25
_LARGE_FILE_BYTES, _RUN_BYTES = 2**28, 2**15  # such a file is read in pieces of this size
_SMALL_BYTES = 2**22  # less than a block, so holding it whole costs nothing
_HOST_WORK = 2**28  # multiply-adds; the host does fewer in less time than a GPU takes to compile


class Source:
    """Encoded rows on `device`. Streaming them gives the same results as holding them."""

    def __init__(
        self, examples: Examples, device: Device, is_sparse: bool | None = None, sharers: int = 1
    ) -> None:
        """`is_sparse` says which kind of block an engine takes, if that is settled. So many
        `sharers` draw on this machine's memory."""
        self.y, self.weight, self.device = examples.y, examples.weight, device
        self._table = table = device.beside(examples.table)
        is_large_file = is_mapped(table) and table.nbytes > _LARGE_FILE_BYTES
        self.run_length = max(1, _RUN_BYTES // table[0].nbytes) if is_large_file else 1
        self._encoding = encoding = examples.encoding
        row_bytes = (encoding.width + self.y.shape[1]) * self.y.itemsize
        size, keeps_sparse = len(self.y) * row_bytes, encoding.keeps_sparse(table)
        self.is_sparse = keeps_sparse and device == CPU if is_sparse is None else is_sparse
        self._encoded: Array = None
        self._parsed: list[Host] = []
        holds = size <= _SMALL_BYTES or size <= _room_to_hold(table, encoding, sharers)
        with device_of(table).current():
            if keeps_sparse:
                self._encoded = encoding.sparse_rows(table, slice(None))
            elif holds or self.is_sparse:
                self._encoded = encoding.whole(table)
            elif is_frame(table) and encoding.scaling:
                self._parsed = _parsed_whole(table, encoding)
            else:
                encoding.check(table)

        room = sys.maxsize if device == CPU else device.free_bytes() // 2
        self._resident: Block | None = None
        if self.is_sparse:
            self._encoded = as_csr(self._encoded if keeps_sparse else to_host(self._encoded))
            self._resident = Block(self._encoded, CPU.put(self.y), self.weights(slice(None)))
        elif holds and (size <= room or device_of(table) == device):
            self._resident = self._block(take_rows(self._encoded, slice(None)), slice(None))
        self.block_rows = max(1, min(BLOCK_BYTES, room // 2) // row_bytes)

    def steps_at_a_time(self, shape: tuple[int, ...]) -> int:
        """How much of an order of this shape, (members, steps, batch), to fetch at once."""
        members, steps, batch = shape
        return steps if self._resident else max(1, min(steps, self.block_rows // (members * batch)))

    def fetch(self, order: Host) -> tuple[Block, Host]:
        """A block that has the rows of `order`, and `order` as it applies to that block."""
        if self._resident:
            return self._resident, order
        rows, places = np.unique(order, return_inverse=True)  # sorted, so a file is read forwards
        places = places.reshape(order.shape).astype(np.int32)
        rows = np.maximum(rows, 0)
        return self._block(self.inputs(rows), rows), np.where(order == ABSENT, ABSENT, places)

    def outputs(
        self, network: Network, parameters: dict[str, Host], rows: Host
    ) -> Iterator[tuple[Host, Host]]:
        """One member's raw outputs on the host, with their rows, a block at a time."""
        work = len(rows) * sum(array.size for array in parameters.values())
        device = CPU if work < _HOST_WORK and device_of(self._table) == CPU else self.device
        if self.is_sparse:
            forward = eager_forward(network.outputs, [parameters], CPU)
        else:
            shape = len(rows), network.inputs
            forward = choose_forward(network.outputs, [parameters], shape, device)
        size = max(1, BLOCK_BYTES // 8 // network.width)
        size = size if self.is_sparse else min(size, self.block_rows)
        for part in np.split(rows, range(size, len(rows), size)):
            x = self._encoded[part] if self.is_sparse else device.put(self.inputs(part))
            with np.errstate(all="ignore"):
                z = to_host(forward(x)[0])
            yield z, part

    def all_outputs(self, network: Network, parameters: dict[str, Host], rows: Host) -> Host:
        return np.concatenate([z for z, _ in self.outputs(network, parameters, rows)])

    def weights(self, rows: Host | slice) -> Host:
        if self.weight is None:
            return np.ones((len(self.y[rows]), 1), self.y.dtype)
        return self.weight[rows, None]

    def inputs(self, rows: Host) -> Array:
        if self._encoded is not None:
            return take_rows(self._encoded, rows)
        x = np.empty((len(rows), self._encoding.width), self.y.dtype)
        for part in self._encoding.chunks(self._table, len(rows)):
            own = rows[part]
            if self._parsed:
                numbers, codes = (array.take(own, axis=0) for array in self._parsed)
                x[part] = self._encoding.assemble(numbers, codes, own)
            else:
                x[part] = CPU.put(self._encoding.rows(self._table, own))
        return x

    def _block(self, x: Array, rows: Host | slice) -> Block:
        return Block(*(self.device.put(a) for a in (x, self.y[rows], self.weights(rows))))


def _parsed_whole(frame: Table, encoding: Encoding) -> list[Host]:
    """This takes no more room than the frame does, and spares each epoch its text."""
    whole = [np.empty((len(frame), a.shape[1]), a.dtype) for a in encoding.parsed(frame, slice(1))]
    for rows in encoding.chunks(frame, len(frame)):
        whole[0][rows], whole[1][rows] = encoding.parsed(frame, rows)
    return whole


def _room_to_hold(table: Table, encoding: Encoding, sharers: int) -> float:
    """The bytes that all its encoded rows may take. With more, each epoch encodes them again."""
    if is_mapped(table) or is_sparse(table):
        return _SMALL_BYTES
    if encoding.width <= 2 * table.shape[1]:
        return np.inf
    return device_of(table).free_bytes() // (3 * sharers)
