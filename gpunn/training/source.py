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
_LARGE_FILE_BYTES = 2**28  # A mapped file over this size is read in runs of neighbouring rows.
_RUN_BYTES = 2**15
_SMALL_BYTES = 2**22  # This is less than a block, so holding it whole costs nothing.
_HOST_WORK = 2**28  # The host does so many multiply-adds in less time than a GPU takes to compile.
_ALL = slice(None)


class Source:
    """Encoded rows for `device`. They are held there if they fit, and streamed otherwise.

    Both ways give the same results.
    """

    def __init__(
        self, examples: Examples, device: Device, is_sparse: bool | None = None, sharers: int = 1
    ) -> None:
        """Pass `is_sparse` if the engine already takes one kind of block.

        `sharers` is the number of processes that draw on this machine's memory.
        """
        self.y = examples.y
        self.weight = examples.weight
        self.device = device
        self._table = table = device.beside(examples.table)
        self._encoding = encoding = examples.encoding
        self.run_length = _run_length(table)
        keeps_sparse = encoding.keeps_sparse(table)
        self.is_sparse = (keeps_sparse and device == CPU) if is_sparse is None else is_sparse
        row_bytes = (encoding.width + self.y.shape[1]) * self.y.itemsize
        total_bytes = len(self.y) * row_bytes
        fits_encoded = total_bytes <= _SMALL_BYTES or total_bytes <= _room(table, encoding, sharers)

        # Do as much of the encoding now as memory allows. `inputs` does the rest.
        self._encoded: Array = None
        self._parsed: tuple[Host, Host] | None = None
        with device_of(table).current():
            if keeps_sparse:
                self._encoded = encoding.sparse_rows(table, _ALL)
            elif fits_encoded or self.is_sparse:
                self._encoded = encoding.whole(table)
            elif is_frame(table) and encoding.scaling:
                self._parsed = _parsed_whole(table, encoding)
            else:
                encoding.check(table)

        device_room = sys.maxsize if device == CPU else device.free_bytes() // 2
        self._resident: Block | None = None
        if self.is_sparse:
            self._encoded = as_csr(self._encoded if keeps_sparse else to_host(self._encoded))
            self._resident = Block(self._encoded, CPU.put(self.y), self.weights(_ALL))
        elif fits_encoded and (total_bytes <= device_room or device_of(table) == device):
            self._resident = self._block(take_rows(self._encoded, _ALL), _ALL)
        # The next block goes up while one trains, so there must be room for two.
        self._block_rows = max(1, min(BLOCK_BYTES, device_room // 2) // row_bytes)

    def steps_at_a_time(self, shape: tuple[int, ...]) -> int:
        """How many steps to fetch at once, of an order whose shape is (members, steps, batch)."""
        members, steps, batch = shape
        if self._resident:
            return steps
        return max(1, min(steps, self._block_rows // (members * batch)))

    def fetch(self, order: Host) -> tuple[Block, Host]:
        """A block that has the rows of `order`, and `order` as places in that block."""
        if self._resident:
            return self._resident, order
        rows, places = np.unique(order, return_inverse=True)  # Sorted rows read a file forwards.
        places = places.reshape(order.shape).astype(np.int32)
        rows = np.maximum(rows, 0)  # Any row can stand in for an absent one.
        return self._block(self.inputs(rows), rows), np.where(order == ABSENT, ABSENT, places)

    def outputs(
        self, network: Network, parameters: dict[str, Host], rows: Host
    ) -> Iterator[tuple[Host, Host]]:
        """One member's raw outputs on the host, with their rows, a chunk at a time."""
        work = len(rows) * sum(array.size for array in parameters.values())
        is_for_host = work < _HOST_WORK and device_of(self._table) == CPU
        device = CPU if is_for_host else self.device
        size = max(1, BLOCK_BYTES // (8 * network.width))  # Callers widen the outputs to float64.
        if self.is_sparse:
            forward = eager_forward(network.outputs, [parameters], CPU)
        else:
            shape = len(rows), network.inputs
            forward = choose_forward(network.outputs, [parameters], shape, device)
            size = min(size, self._block_rows)
        for chunk in np.split(rows, range(size, len(rows), size)):
            x = self._encoded[chunk] if self.is_sparse else device.put(self.inputs(chunk))
            with np.errstate(all="ignore"):
                z = to_host(forward(x)[0])
            yield z, chunk

    def all_outputs(self, network: Network, parameters: dict[str, Host], rows: Host) -> Host:
        return np.concatenate([z for z, _ in self.outputs(network, parameters, rows)])

    def weights(self, rows: Host | slice) -> Host:
        """As a column."""
        if self.weight is None:
            return np.ones((len(self.y[rows]), 1), self.y.dtype)
        return self.weight[rows, None]

    def inputs(self, rows: Host) -> Array:
        """These rows, encoded and dense."""
        if self._encoded is not None:
            return take_rows(self._encoded, rows)
        x = np.empty((len(rows), self._encoding.width), self.y.dtype)
        for part in self._encoding.chunks(self._table, len(rows)):
            chunk = rows[part]
            if self._parsed:
                numbers, codes = (array.take(chunk, axis=0) for array in self._parsed)
                x[part] = self._encoding.assemble(numbers, codes, chunk)
            else:
                x[part] = CPU.put(self._encoding.rows(self._table, chunk))
        return x

    def _block(self, x: Array, rows: Host | slice) -> Block:
        put = self.device.put
        return Block(put(x), put(self.y[rows]), put(self.weights(rows)))


def _run_length(table: Table) -> int:
    """How many neighbouring rows to read at once."""
    if is_mapped(table) and table.nbytes > _LARGE_FILE_BYTES:
        return int(max(1, _RUN_BYTES // table[0].nbytes))
    return 1


def _parsed_whole(frame: Table, encoding: Encoding) -> tuple[Host, Host]:
    """A frame's numbers and category codes, so that no epoch need read its text again."""
    first_row = encoding.parsed(frame, slice(1))
    numbers, codes = (np.empty((len(frame), part.shape[1]), part.dtype) for part in first_row)
    for rows in encoding.chunks(frame, len(frame)):
        numbers[rows], codes[rows] = encoding.parsed(frame, rows)
    return numbers, codes


def _room(table: Table, encoding: Encoding, sharers: int) -> float:
    """The bytes that the encoded table may take. If it needs more, each epoch encodes it again."""
    if is_mapped(table) or is_sparse(table):  # The user chose a form that saves memory.
        return _SMALL_BYTES
    if encoding.width <= 2 * table.shape[1]:  # It is about as large as the table itself.
        return np.inf
    return device_of(table).free_bytes() // (3 * sharers)
