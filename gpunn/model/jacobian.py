"""The derivative of the prediction by each raw column.

This is backprop through the network, continued through the encoding at one end, and through the
link and the targets' scale at the other. A name that starts with `d_` is a derivative by a column.
"""

import numpy as np

from gpunn.backend.device import CPU, Host, to_host
from gpunn.forking import delaying_forks
from gpunn.interface import Arrays
from gpunn.model.fitted import Fitted
from gpunn.model.prediction import map_chunks
from gpunn.network.links import prediction_slopes, predictions
from gpunn.tables.encoding import Encoding
from gpunn.tables.intake import Table
from gpunn.tables.targets import Targets

_COPIES = 4  # about this many copies of a row's slopes and activations are alive at once


@np.errstate(all="ignore")
def jacobian(fitted: Fitted, table: Table) -> Host:
    """Return the derivatives as (rows, outputs, columns), in float64 on the host."""
    fitted = fitted.in_float64
    encoding, targets = fitted.encoding, fitted.targets

    def of_chunk(part: slice) -> Host:
        x = to_host(encoding.rows(table, part))
        d_x = encoding.slopes(table, part)
        with delaying_forks():
            predicted, slopes = _of_ensemble(fitted, x, d_x)
        return _decoded(slopes, predicted, targets) if targets.task == "regression" else slopes

    cells_per_row = len(encoding.columns) * targets.outputs + sum(fitted.network.sizes)
    return np.asarray(map_chunks(of_chunk, table.shape[0], _COPIES * cells_per_row))


def _of_ensemble(fitted: Fitted, x: Host, d_x: Host) -> tuple[Host, Host]:
    """Return the members' mean prediction and their mean slopes, in the network's units."""
    first, *others = fitted.parameters
    predicted, slopes = _of_member(fitted, first, x, d_x)
    for parameters in others:
        member_predicted, member_slopes = _of_member(fitted, parameters, x, d_x)
        predicted = predicted + member_predicted
        slopes = slopes + member_slopes
    return predicted / len(fitted.members), slopes / len(fitted.members)


def _of_member(fitted: Fitted, parameters: Arrays, x: Host, d_x: Host) -> tuple[Host, Host]:
    """Return one member's prediction and slopes. `d_x` has each input's slope by its column."""
    xp, link, task = CPU.xp, fitted.link, fitted.targets.task
    rows, columns = len(x), len(fitted.encoding.columns)
    body, output_layer = fitted.network.layers[:-1], fitted.network.layers[-1:]
    hidden, saved = body.forward(parameters, x, xp)
    z, _ = output_layer.forward(parameters, hidden, xp)
    sum_by_column = _ColumnSums(fitted.encoding)

    def slopes_along(directions: Host) -> Host:
        """Return the slopes of `hidden @ directions.T`, as (columns * rows, directions)."""
        passes = []
        for direction in directions:
            gradient, _ = body.backward(parameters, saved, np.tile(direction, (rows, 1)), xp)
            passes.append(sum_by_column(gradient * d_x).ravel())
        return np.array(passes).T

    # This takes a backward pass for each output or for each hidden unit, whichever are fewer.
    weight = parameters[fitted.network.leaves[-1].name_of("weight")]
    units, outputs = weight.shape
    d_z = slopes_along(weight.T) if outputs <= units else slopes_along(np.eye(units)) @ weight

    d_predicted = prediction_slopes(np.tile(z, (columns, 1)), d_z, link, task, xp)
    by_column = d_predicted.reshape(columns, rows, d_predicted.shape[1])
    return predictions(z, link, task, xp), by_column.transpose(1, 2, 0)


class _ColumnSums:
    """Adds up the inputs that come from each column, from (rows, inputs) to (columns, rows)."""

    def __init__(self, encoding: Encoding) -> None:
        self._count = len(encoding.columns)
        self._order = np.argsort(encoding.sources, kind="stable")
        self._used, self._starts = np.unique(encoding.sources[self._order], return_index=True)

    def __call__(self, by_input: Host) -> Host:
        sums = np.zeros((self._count, len(by_input)))
        sums[self._used] = np.add.reduceat(by_input.T[self._order], self._starts)
        return sums


def _decoded(slopes: Host, predicted: Host, targets: Targets) -> Host:
    """Carry a regression's slopes through `Targets.decode`, which scales, floors and sorts."""
    rows, _, columns = slopes.shape
    levels = targets.outputs // targets.width
    amounts = targets.in_units(predicted.reshape(rows, levels, targets.width))

    factors = np.ones(amounts.shape)
    if targets.scale is not None:
        factors *= targets.scale
    if targets.knee is not None:
        factors *= np.hypot(amounts, targets.knee)  # this is the derivative of knee * sinh
    factors[..., targets.floored] *= amounts[..., targets.floored] > 0
    slopes = slopes.reshape(rows, levels, targets.width, columns) * factors[..., None]

    order = amounts.argsort(axis=1)
    in_order = np.take_along_axis(slopes, order[..., None], axis=1)
    return in_order.swapaxes(1, 2).reshape(rows, targets.outputs, columns)
