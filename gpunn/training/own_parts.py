"""Checking the parts of a run that are the user's own, before it starts."""

import numpy as np

from gpunn.backend.device import CPU, Host
from gpunn.errors import InputError
from gpunn.network.network import Network
from gpunn.network.own import OwnLoss, name_of_part
from gpunn.network.schedules import Schedule
from gpunn.network.step import as_targets
from gpunn.nn.own_parts import check_loss, check_optimizer, check_own_layers, made_up, mixes_rows
from gpunn.options import is_built_in
from gpunn.training.config import Config
from gpunn.training.dataset import Dataset


@np.errstate(all="ignore")
def check_parts(config: Config, data: Dataset, network: Network) -> None:
    check_own_layers(network)
    if isinstance(loss := config.loss, OwnLoss):
        z = made_up(config.outputs)
        some_targets = np.nan_to_num(data.examples.y[:8]).astype(float)
        y = np.resize(some_targets, (len(z), some_targets.shape[1]))
        check_loss(loss, z, as_targets(y, z, CPU.xp))
        if data.pool.is_shared and mixes_rows(lambda z: loss.slope(z, z * z, CPU.xp), z):
            raise InputError(
                f"{loss} gives a row a slope that depends on the other rows, but MPI ranks share "
                "each batch out. Use one process, or a loss for each row alone."
            )
    if not is_built_in(type(config.optimizer)):
        check_optimizer(config.optimizer)
    if not is_built_in(type(config.schedule)):
        schedule_factors(config.schedule, np.arange(100) / 100)


def schedule_factors(schedule: Schedule, t: Host) -> Host:
    """The learning rate's factors when these shares of the steps are done."""
    factors = np.broadcast_to(schedule.factor(t, np), t.shape)
    is_bad = ~((factors >= 0) & (factors < np.inf))
    if is_bad.any():
        raise InputError(
            f"The schedule {name_of_part(schedule)} gives a factor of {factors[is_bad][0]:g} when "
            f"{t[is_bad][0]:.0%} of the steps are done. Make it 0 or more from start to end."
        )
    return np.asarray(factors)
