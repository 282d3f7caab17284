"""A model's outputs when each raw column in turn takes its cells from other rows.

There are three ways to get them, each with the same `run(x, permutations)`. It takes encoded rows,
and permutations that each say which row every row takes its cell from. It returns the outputs for
the unchanged rows, and an iterator over the changes. Only rows that really change are predicted.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpunn.backend.device import CPU, Device, Host, to_host
from gpunn.engines.forward import choose_forward, eager_forward
from gpunn.engines.threads import ThreadPool, default_threads
from gpunn.forking import delaying_forks
from gpunn.interface import Array, Arrays, Forward, Namespace
from gpunn.model.fitted import Fitted
from gpunn.model.prediction import CHUNK_CELLS
from gpunn.network.layers import Dense

_SPARSE_ROWS = 2**14  # this many changed sparse rows are predicted at a time
_NARROWING = 4  # `FirstLayerPermuter` is faster if the inputs outnumber the units by this factor


class Changed(NamedTuple):
    """The outputs for some rows, in each of which one column was changed."""

    outputs: Host  # (members, changed rows, outputs)
    rows: Host  # their indices in x
    columns: int | Host  # the column that was changed in all of them, or in each


class _Edit(NamedTuple):
    """New values for one column's inputs, in some rows."""

    column: int
    inputs: Host  # the indices of the inputs that are made from it
    rows: Host
    values: Host  # (rows, inputs)


def dense_permuter(fitted: Fitted, device: Device, rows: int) -> "Permuter | FirstLayerPermuter":
    """Choose the faster permuter for dense inputs. It will predict about `rows` rows in all."""
    first = fitted.network.layers[0]
    if isinstance(first, Dense) and _NARROWING * first.width < fitted.encoding.width:
        return FirstLayerPermuter(fitted, device, rows)
    return Permuter(fitted, device, rows)


class Permuter:
    """Runs the whole network on each changed row. This works for any network."""

    def __init__(self, fitted: Fitted, device: Device, rows: int) -> None:
        self._fitted = fitted
        shape = rows, fitted.encoding.width
        self._forward = _host_forward(fitted.network.outputs, fitted.parameters, shape, device)

    def run(self, x: Host, permutations: list[Host]) -> tuple[Host, Iterator[Changed]]:
        def changed(edit: _Edit) -> Changed:
            edited = x[edit.rows]
            edited[:, edit.inputs] = edit.values
            return Changed(self._forward(edited), edit.rows, edit.column)

        return self._forward(x), map(changed, _edits(x, permutations, self._fitted, x.shape[1]))


class FirstLayerPermuter:
    """Computes a dense first layer's `x @ weight` once, and corrects it for each changed column.

    A column has few inputs, so the correction costs much less than a wide product.
    """

    def __init__(self, fitted: Fitted, device: Device, rows: int) -> None:
        self._fitted = fitted
        self._weights = [parameters["0.weight"] for parameters in fitted.parameters]
        self._units = self._weights[0].shape[1]
        self._pool = ThreadPool(default_threads() if device == CPU else 1)
        later_layers = fitted.network.layers[1:]

        def from_product(parameters: Arrays, x: Array, xp: Namespace) -> Array:
            z = x + parameters["0.bias"] if "0.bias" in parameters else x
            output, _ = later_layers.forward(parameters, z, xp)
            return output

        shape = rows * len(fitted.members), self._units
        self._forwards = []
        for parameters in fitted.parameters:
            others = {name: array for name, array in parameters.items() if name != "0.weight"}
            self._forwards.append(_host_forward(from_product, [others], shape, device))

    def run(self, x: Host, permutations: list[Host]) -> tuple[Host, Iterator[Changed]]:
        with delaying_forks():
            products = [x @ weight for weight in self._weights]

        def changed(edit: _Edit) -> Changed:
            difference = edit.values - x[np.ix_(edit.rows, edit.inputs)]

            def corrected(member: int) -> Host:
                product: Host = products[member].take(edit.rows, axis=0)
                weight = self._weights[member][edit.inputs]
                product += np.einsum("ri,iu->ru", difference, weight)  # BLAS is slow with few terms
                return product

            return Changed(self._outputs(corrected), edit.rows, edit.column)

        original = self._outputs(lambda member: products[member])
        return original, map(changed, _edits(x, permutations, self._fitted, self._units))

    def _outputs(self, product_of: Callable[[int], Host]) -> Host:
        """Run the rest of the network from each member's first product, sharing out the members."""
        outputs: dict[int, Host] = {}

        @np.errstate(all="ignore")
        def predict(member: int) -> None:
            outputs[member] = self._forwards[member](product_of(member))

        members = range(len(self._forwards))
        self._pool.run([partial(predict, member) for member in members])
        return np.concatenate([outputs[member] for member in members])


class SparsePermuter:
    """Predicts the changes of many columns together, since each changes only a few sparse rows."""

    def __init__(self, fitted: Fitted) -> None:
        self._sources = fitted.encoding.sources
        self._forward = eager_forward(fitted.network.outputs, fitted.parameters, CPU)

    def run(self, x: Any, permutations: list[Host]) -> tuple[Host, Iterator[Changed]]:
        return self._forward(x), self._changes(x, permutations)

    def _changes(self, x: Any, permutations: list[Host]) -> Iterator[Changed]:
        from scipy.sparse import csr_array

        for permutation in permutations:
            # Permuting all columns at once shows every cell that changes. Each pair of a row and a
            # raw column among those cells then gets a row of its own in `differences`.
            changed = (x[permutation] - x).tocoo()
            pairs = np.stack([changed.row, self._sources[changed.col]])
            (rows, columns), pair_of_cell = np.unique(pairs, axis=1, return_inverse=True)
            places = pair_of_cell.ravel(), changed.col
            differences = csr_array((changed.data, places), (len(rows), x.shape[1]))
            for start in range(0, len(rows), _SPARSE_ROWS):
                part = slice(start, start + _SPARSE_ROWS)
                outputs = self._forward(x[rows[part]] + differences[part])
                yield Changed(outputs, rows[part], columns[part])


def _edits(x: Host, permutations: list[Host], fitted: Fitted, width: int) -> Iterator[_Edit]:
    """Yield what all the permutations change in each column.

    An edit has as many rows as fit in memory, if each needs `width` numbers besides its outputs.
    """
    sources = fitted.encoding.sources
    from_rows = np.concatenate(permutations)
    to_rows = np.tile(np.arange(len(x)), len(permutations))
    output_cells = len(fitted.members) * fitted.network.width
    size = max(1, CHUNK_CELLS // max(width, output_cells))
    for column in np.unique(sources):
        inputs = np.flatnonzero(sources == column)
        values = x[:, inputs]
        differing = np.flatnonzero((values[from_rows] != values[to_rows]).any(axis=1))
        for start in range(0, len(differing), size):
            part = differing[start : start + size]
            yield _Edit(column, inputs, to_rows[part], values[from_rows[part]])


def _host_forward(
    forward: Forward, members: list[Arrays], shape: tuple[int, int], device: Device
) -> Callable[[Host], Host]:
    """Make a feedforward that runs on `device`, but takes and returns arrays on the host."""
    with device.current():
        on_device = choose_forward(forward, members, shape, device)

    def outputs(x: Host) -> Host:
        with device.current():
            return to_host(on_device(device.put(x)))

    return outputs
