"""Trying a user's own activation, loss, optimizer and schedule on a few made-up rows.

Arrays broadcast, so a result of the wrong shape would otherwise train, to a wrong model.
"""

from typing import Any

import numpy as np

from gpunn.backend.device import CPU, Host
from gpunn.errors import InputError
from gpunn.network.activations import Activation
from gpunn.network.losses import Loss
from gpunn.network.optimizers import Optimizer
from gpunn.network.schedules import Schedule
from gpunn.network.step import as_targets
from gpunn.training.checks import is_built_in
from gpunn.training.config import Config
from gpunn.training.dataset import Dataset


@np.errstate(all="ignore")
def check_parts(config: Config, data: Dataset) -> None:
    if config.hidden and not is_built_in(type(config.activation)):
        _check_activation(config.activation, _made_up(config.hidden[0]))
    if not is_built_in(type(config.loss)):
        z, y = _made_up(config.outputs), np.nan_to_num(data.examples.y[:6])
        y = np.resize(y, (len(z), y.shape[1]))
        _check_loss(config.loss, z, as_targets(y.astype(float), z, CPU.xp))
        if data.ranks.size > 1 and _mixes_rows(lambda z: config.loss.slope(z, z * z, CPU.xp), z):
            raise InputError(
                f"{_name(config.loss)} gives a row a slope that depends on the other rows, but MPI "
                "ranks share each batch out. Use one process, or a loss for each row alone."
            )
    if not is_built_in(type(config.optimizer)):
        _check_optimizer(config.optimizer, _made_up(3))
    if not is_built_in(type(config.schedule)):
        schedule_factors(config.schedule, np.arange(100) / 100)


def schedule_factors(schedule: Schedule, t: Host) -> Host:
    factors = np.broadcast_to(schedule.factor(t, np), t.shape)
    if (is_bad := ~((factors >= 0) & (factors < np.inf))).any():
        raise InputError(
            f"The schedule {_name(schedule)} gives a factor of {factors[is_bad][0]:g} when "
            f"{t[is_bad][0]:.0%} of the steps are done. Make it 0 or more from start to end."
        )
    return np.asarray(factors)


def _check_activation(activation: Activation, z: Host) -> None:
    a = activation.value(z, CPU.xp)
    _require_shape(activation, "value", a, z.shape, "one value for each element of z")
    if np.ndim(slope := activation.slope(z, a, CPU.xp)):  # a plain number is a constant slope
        _require_shape(activation, "slope", slope, z.shape, "one slope for each element of z")
    if _mixes_rows(lambda z: activation.value(z, CPU.xp), z):
        raise InputError(
            f"{_name(activation)}.value depends on the other rows, so a prediction would depend on "
            "its batch. Make it a function of each row alone."
        )


def _check_loss(loss: Loss, z: Host, y: Host) -> None:
    one_a_row = "one loss for each row, as xp.sum(losses, axis=1, keepdims=True) does"
    _require_shape(loss, "value", loss.value(z, y, CPU.xp), (len(z), 1), one_a_row)
    _require_shape(loss, "slope", loss.slope(z, y, CPU.xp), z.shape, "a slope for each output")


def _check_optimizer(optimizer: Optimizer, gradient: Host) -> None:
    one, zeros = np.ones((1, 1)), [np.zeros_like(gradient)] * optimizer.moments
    change, moments = optimizer.update(gradient, zeros, one, one, CPU.xp)
    if len(moments) != optimizer.moments:
        raise InputError(
            f"{_name(optimizer)}.update returns {len(moments)} moments, but its moments is "
            f"{optimizer.moments}. Make them agree."
        )
    for array in change, *moments:
        _require_shape(optimizer, "update", array, gradient.shape, "arrays shaped as the gradient")


def _made_up(columns: int) -> Host:
    rows = 5 if columns != 5 else 6  # so that the two axes cannot be confused
    return np.asarray(np.sin(np.arange(1.0, rows * columns + 1)).reshape(rows, columns))


def _mixes_rows(function: Any, z: Host) -> bool:
    return not np.allclose(function(z)[:2], function(z[:2]), equal_nan=True)


def _require_shape(part: Any, method: str, result: Any, shape: tuple[int, ...], what: str) -> None:
    if np.shape(result) != shape:
        raise InputError(
            f"{_name(part)}.{method} returned shape {np.shape(result)} for {shape[0]} rows, where "
            f"{shape} is needed. Make it return {what}."
        )


def _name(part: Any) -> str:
    return type(part).__name__
