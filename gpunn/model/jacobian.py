"""Slopes of the prediction by each raw column: backprop, and then on through the encoding."""

import numpy as np

from gpunn.backend.device import CPU, Host, to_host
from gpunn.interface import Arrays
from gpunn.model.fitted import Fitted
from gpunn.model.prediction import map_chunks
from gpunn.network.links import prediction_slopes, predictions
from gpunn.tables.intake import Table
from gpunn.tables.targets import Targets


@np.errstate(all="ignore")
def jacobian(fitted: Fitted, table: Table) -> Host:
    """(rows, outputs, columns), in float64 on the host."""
    fitted = fitted.in_float64
    encoding, targets = fitted.encoding, fitted.targets

    def of_chunk(part: slice) -> Host:
        x, d_x = to_host(encoding.rows(table, part)), encoding.slopes(table, part)
        each = (_of_member(fitted, parameters, x, d_x) for parameters in fitted.parameters)
        predicted, slopes = (np.mean(own, axis=0) for own in zip(*each))
        return _in_units(slopes, predicted, targets) if targets.task == "regression" else slopes

    cells = (encoding.width + len(fitted.members) * len(encoding.columns)) * targets.outputs
    return np.asarray(map_chunks(of_chunk, table.shape[0], cells + 4 * sum(fitted.network.sizes)))


def _of_member(fitted: Fitted, parameters: Arrays, x: Host, d_x: Host) -> tuple[Host, Host]:
    """Its prediction and slopes. `d_x` has each input's slope by its source column."""
    network, ending = fitted.network, (fitted.link, fitted.targets.task, CPU.xp)
    z, saved = network.layers.forward(parameters, x, CPU.xp)
    each_output = (np.broadcast_to(unit, z.shape) for unit in np.eye(z.shape[1]))
    slopes = [network.layers.backward(parameters, saved, d_z, CPU.xp)[0] for d_z in each_output]
    by_input = np.stack(slopes, axis=2) * d_x[:, :, None]
    rows, columns = len(x), len(fitted.encoding.columns)
    d_z = np.zeros((columns, *z.shape))
    np.add.at(d_z, fitted.encoding.sources, by_input.swapaxes(0, 1))
    d_p = prediction_slopes(np.tile(z, (columns, 1)), d_z.reshape(-1, z.shape[1]), *ending)
    return predictions(z, *ending), d_p.reshape(columns, rows, d_p.shape[1]).transpose(1, 2, 0)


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
