"""Slopes of the prediction by each raw column: backprop, and then on through the encoding."""

from collections.abc import Iterable

import numpy as np

from gpunn.backend.device import CPU, Host, to_host
from gpunn.interface import Arrays
from gpunn.model.fitted import Fitted
from gpunn.model.prediction import map_chunks
from gpunn.network.links import prediction_slopes, predictions
from gpunn.tables.encoding import Encoding
from gpunn.tables.intake import Table
from gpunn.tables.targets import Targets


@np.errstate(all="ignore")
def jacobian(fitted: Fitted, table: Table) -> Host:
    """(rows, outputs, columns), in float64 on the host."""
    fitted = fitted.in_float64
    encoding, targets = fitted.encoding, fitted.targets

    def of_chunk(part: slice) -> Host:
        x, d_x = to_host(encoding.rows(table, part)), encoding.slopes(table, part)
        predicted, slopes = _of_member(fitted, fitted.parameters[0], x, d_x)
        for parameters in fitted.parameters[1:]:
            own = _of_member(fitted, parameters, x, d_x)
            predicted, slopes = predicted + own[0], slopes + own[1]
        predicted, slopes = predicted / len(fitted.members), slopes / len(fitted.members)
        return _in_units(slopes, predicted, targets) if targets.task == "regression" else slopes

    cells = 4 * len(encoding.columns) * targets.outputs
    return np.asarray(map_chunks(of_chunk, table.shape[0], cells + 4 * sum(fitted.network.sizes)))


def _of_member(fitted: Fitted, parameters: Arrays, x: Host, d_x: Host) -> tuple[Host, Host]:
    """Its prediction and slopes. `d_x` has each input's slope by its source column."""
    layers, ending = fitted.network.layers, (fitted.link, fitted.targets.task, CPU.xp)
    last_input, saved = layers[:-1].forward(parameters, x, CPU.xp)
    z, _ = layers[-1:].forward(parameters, last_input, CPU.xp)

    def backprop(seed: Host) -> Host:
        """The slope of the last layer's input times `seed`, by each input's source column."""
        d_input, _ = layers[:-1].backward(parameters, saved, np.tile(seed, (len(x), 1)), CPU.xp)
        return np.asarray(d_input * d_x)

    weight = parameters[fitted.network.leaves[-1].name_of("weight")]
    if weight.shape[1] <= weight.shape[0]:
        d_z = _by_column(fitted.encoding, map(backprop, weight.T))
    else:  # a pass for each of the last layer's inputs makes fewer than one for each output
        d_z = _by_column(fitted.encoding, map(backprop, np.eye(len(weight)))) @ weight
    rows, columns = len(x), len(fitted.encoding.columns)
    d_p = prediction_slopes(np.tile(z, (columns, 1)), d_z, *ending)
    return predictions(z, *ending), d_p.reshape(columns, rows, d_p.shape[1]).transpose(1, 2, 0)


def _by_column(encoding: Encoding, passes: Iterable[Host]) -> Host:
    """Add up the slopes of each column's inputs, to give (columns * rows, passes)."""
    order = np.argsort(encoding.sources, kind="stable")
    used, starts = np.unique(encoding.sources[order], return_index=True)

    def summed(slopes: Host) -> Host:
        sums = np.zeros((len(encoding.columns), len(slopes)))
        sums[used] = np.add.reduceat(slopes.T[order], starts)
        return sums.ravel()

    return np.array(list(map(summed, passes))).T


def _in_units(slopes: Host, predicted: Host, targets: Targets) -> Host:
    """As `Targets.decode` treats the prediction: scaled, floored and sorted."""
    rows, levels, columns = len(slopes), targets.outputs // targets.width, slopes.shape[2]
    amounts = targets.in_units(predicted.reshape(rows, levels, targets.width))
    factors = np.ones(amounts.shape) * (1 if targets.scale is None else targets.scale)
    if targets.knee is not None:
        factors *= np.hypot(amounts, targets.knee)
    factors[..., targets.floored] *= amounts[..., targets.floored] > 0
    slopes = slopes.reshape(*amounts.shape, columns) * factors[..., None]
    in_order = np.take_along_axis(slopes, amounts.argsort(axis=1)[..., None], axis=1)
    return in_order.swapaxes(1, 2).reshape(rows, targets.outputs, columns)
