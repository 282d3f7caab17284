"""A model's outputs when each raw column in turn takes its cells from other rows."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpunn.backend.device import CPU, Device, Host, to_host
from gpunn.engines.forward import choose_forward, eager_forward
from gpunn.engines.threads import ThreadPool, default_threads
from gpunn.interface import Array, Arrays, Forward, Namespace
from gpunn.model.fitted import Fitted
from gpunn.model.prediction import CHUNK_CELLS
from gpunn.network.layers import Dense

_SPARSE_ROWS = 2**14  # changed rows that are predicted at a time


class Changed(NamedTuple):
    outputs: Host  # (members, changed rows, outputs)
    places: Host  # of those rows in x
    columns: Any  # the one that was changed, in all of them or in each


class Permuter:
    """For any network, and about so many `rows` in all. Each changed row is predicted afresh."""

    def __init__(self, fitted: Fitted, device: Device, rows: int) -> None:
        self._fitted, shape = fitted, (rows, fitted.encoding.width)
        self.outputs = _on_host(fitted.network.outputs, fitted.parameters, shape, device)

    def permuted(self, x: Host, donors: list[Host]) -> Iterator[Changed]:
        """Each of `donors` says which row every row takes its cell from."""
        for column, inputs, places, cells in _changes(x, donors, self._fitted, x.shape[1]):
            changed = x[places]
            changed[:, inputs] = cells
            yield Changed(self.outputs(changed), places, column)


class FirstLayerPermuter:
    """A column changes few inputs, so a dense first layer's sums are corrected, not made again."""

    def __init__(self, fitted: Fitted, device: Device, rows: int) -> None:
        self._fitted, later = fitted, fitted.network.layers[1:]
        self._weights = [parameters["0.weight"] for parameters in fitted.parameters]

        def rest(parameters: Arrays, x: Array, xp: Namespace) -> Array:
            z = x + parameters["0.bias"] if "0.bias" in parameters else x
            return later.forward(parameters, z, xp)[0]

        shape = rows * len(fitted.members), self._weights[0].shape[1]
        self._forwards = [
            _on_host(rest, [{n: a for n, a in own.items() if n != "0.weight"}], shape, device)
            for own in fitted.parameters
        ]
        self._pool = ThreadPool(default_threads() if device == CPU else 1)

    def outputs(self, x: Host) -> Host:
        return self._from_sums(lambda member: x @ self._weights[member])

    def permuted(self, x: Host, donors: list[Host]) -> Iterator[Changed]:
        sums = [x @ weight for weight in self._weights]

        def corrected(places: Host, inputs: Host, change: Host, member: int) -> Host:
            result: Host = sums[member].take(places, axis=0)
            # BLAS is slow with so few terms.
            result += np.einsum("ri,iw->rw", change, self._weights[member][inputs])
            return result

        for column, inputs, places, cells in _changes(x, donors, self._fitted, sums[0].shape[1]):
            change = cells - x[np.ix_(places, inputs)]
            outputs = self._from_sums(partial(corrected, places, inputs, change))
            yield Changed(outputs, places, column)

    def _from_sums(self, sums_of: Callable[[int], Host]) -> Host:
        outputs: dict[int, Host] = {}

        @np.errstate(all="ignore")
        def run(member: int) -> None:
            outputs[member] = self._forwards[member](sums_of(member))

        members = range(len(self._forwards))
        self._pool.run([partial(run, member) for member in members])
        return np.concatenate([outputs[member] for member in members])


class SparsePermuter:
    """A column changes in only a few rows, so many columns go together."""

    def __init__(self, fitted: Fitted) -> None:
        self._sources = fitted.encoding.sources
        self.outputs = eager_forward(fitted.network.outputs, fitted.parameters, CPU)

    def permuted(self, x: Any, donors: list[Host]) -> Iterator[Changed]:
        from scipy.sparse import csr_array

        for own in donors:
            change = (x[own] - x).tocoo()
            pairs = np.stack([change.row, self._sources[change.col]])
            (places, columns), pair = np.unique(pairs, axis=1, return_inverse=True)
            cells = change.data, (pair.ravel(), change.col)
            changes = csr_array(cells, (len(places), x.shape[1]))
            for start in range(0, len(places), _SPARSE_ROWS):
                part = slice(start, start + _SPARSE_ROWS)
                outputs = self.outputs(x[places[part]] + changes[part])
                yield Changed(outputs, places[part], columns[part])


def dense_permuter(fitted: Fitted, device: Device, rows: int) -> Permuter | FirstLayerPermuter:
    first = fitted.network.layers[0]
    is_narrowing = isinstance(first, Dense) and 4 * first.width < fitted.encoding.width
    return (FirstLayerPermuter if is_narrowing else Permuter)(fitted, device, rows)


def _changes(
    x: Host, donors: list[Host], fitted: Fitted, width: int
) -> Iterator[tuple[int, Host, Host, Host]]:
    """A column, its inputs, the rows in which they change, and their new values there.

    Repeats go together, in as many rows as fit in memory at this `width`.
    """
    givers, takers = np.concatenate(donors), np.tile(np.arange(len(x)), len(donors))
    sources, output_cells = fitted.encoding.sources, len(fitted.members) * fitted.network.width
    size = max(1, CHUNK_CELLS // max(width, output_cells))
    for column in np.unique(sources):
        inputs = np.flatnonzero(sources == column)
        cells = x[:, inputs]
        changing = np.flatnonzero((cells[givers] != cells[takers]).any(axis=1))
        for start in range(0, len(changing), size):
            part = changing[start : start + size]
            yield column, inputs, takers[part], cells[givers[part]]


def _on_host(
    forward: Forward, members: list[Arrays], shape: tuple[int, int], device: Device
) -> Callable[[Host], Host]:
    with device.current():
        chosen = choose_forward(forward, members, shape, device)

    def outputs(x: Host) -> Host:
        with device.current():
            return to_host(chosen(device.put(x)))

    return outputs
