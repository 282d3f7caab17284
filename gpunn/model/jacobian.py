"""Slopes of the prediction by each raw column: backprop, and then on through the encoding."""

import numpy as np

from gpunn.backend.device import CPU, Host, to_host
from gpunn.model.fitted import Fitted
from gpunn.model.prediction import map_chunks
from gpunn.network.links import predictions, predictions_backward
from gpunn.tables.intake import Table
from gpunn.tables.targets import Targets


@np.errstate(all="ignore")
def jacobian(fitted: Fitted, table: Table) -> Host:
    """(rows, outputs, columns), in float64 on the host."""
    fitted = fitted.in_float64
    encoding, targets = fitted.encoding, fitted.targets

    def of_chunk(part: slice) -> Host:
        predicted, by_input = _by_input(fitted, to_host(encoding.rows(table, part)))
        by_input *= encoding.slopes(table, part)[:, None, :]
        slopes = np.zeros((*predicted.shape, len(encoding.columns)))
        np.add.at(slopes.T, encoding.sources, by_input.T)
        return _in_units(slopes, predicted, targets) if targets.task == "regression" else slopes

    cells = encoding.width * targets.outputs + 4 * sum(fitted.network.sizes)
    return np.asarray(map_chunks(of_chunk, table.shape[0], cells))


def _by_input(fitted: Fitted, x: Host) -> tuple[Host, Host]:
    """The members' mean prediction, and its slopes by the network's inputs."""
    network, xp, outputs = fitted.network, CPU.xp, fitted.targets.outputs
    ending = fitted.link, fitted.targets.task, xp
    predicted, slopes = np.zeros((len(x), outputs)), np.zeros((len(x), outputs, x.shape[1]))
    for parameters in fitted.parameters:
        z, saved = network.feedforward(parameters, x, xp)
        predicted += predictions(z, *ending)
        for output in range(outputs):
            d_p = np.broadcast_to(np.arange(outputs) == output, predicted.shape).astype(float)
            d_z = predictions_backward(z, d_p, *ending)
            slopes[:, output] += network.input_gradient(parameters, saved, d_z, xp)
    return predicted / len(fitted.members), slopes / len(fitted.members)


def _in_units(slopes: Host, predicted: Host, targets: Targets) -> Host:
    """As `Targets.decode` treats the prediction: scaled, floored and sorted."""
    rows, levels, columns = len(slopes), targets.outputs // targets.width, slopes.shape[2]
    amounts = targets.in_units(predicted.reshape(rows, levels, targets.width))
    factors = np.ones(amounts.shape) * (1 if targets.scale is None else targets.scale)
    factors[..., targets.spans_decades] *= amounts[..., targets.spans_decades] > 0
    slopes = slopes.reshape(*amounts.shape, columns) * factors[..., None]
    in_order = np.take_along_axis(slopes, amounts.argsort(axis=1)[..., None], axis=1)
    return in_order.swapaxes(1, 2).reshape(rows, targets.outputs, columns)
