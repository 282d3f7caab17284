"""Comparing a finished model with a constant, on its own training rows."""

import warnings

import numpy as np

from gpunn.backend.device import CPU, Host
from gpunn.errors import GpunnWarning
from gpunn.model.fitted import Fitted
from gpunn.network.links import INVERSE_LINKS
from gpunn.network.step import as_targets
from gpunn.training.trainer import Trainer

_LEAST_GAIN = 0.01  # of the constant's loss
_PLAIN_GAIN = 0.25  # in the training loss; with this much, the model need not be run again
_QUICK_CELLS, _CAREFUL_CELLS = 2**12, 2**17  # of the outputs, in a sample of rows
_FEWEST_ROWS = 64
_FREE_WORK = 2**28  # multiply-adds; so many take no time to speak of
_SHARE = 1 / 40  # of the rows that training went through; looking again at more would show


@np.errstate(all="ignore")
def warn_if_useless(fitted: Fitted, trainer: Trainer) -> None:
    ranks, member, outputs = trainer.data.ranks, fitted.members[0], trainer.config.outputs
    if not member.epoch:
        return
    reached = member.history["loss"][member.epoch - 1]
    if trainer.config.sums_loss:
        reached /= sum(ranks.gather(len(trainer.data.training[0])))
    constant = _constant_loss(trainer, _sample(trainer, _QUICK_CELLS // outputs))
    if all(ranks.gather(constant - reached > _PLAIN_GAIN * abs(constant))):
        return
    size = sum(array.size for array in member.parameters.values())
    affordable = max(_FREE_WORK // size, int(_SHARE * member.epoch * len(trainer.data.training[0])))
    rows = _sample(trainer, min(_CAREFUL_CELLS // outputs, affordable))
    with trainer.plan.device.current():
        source = trainer.source_for_model(held_out=False)
        z = source.all_outputs(fitted.network, member.parameters, rows).astype(np.float64)
    # For a loss such as the pinball, the model's own mean is a better constant than the targets'.
    own_mean = np.broadcast_to(z.mean(axis=0), z.shape)
    constant = min(_constant_loss(trainer, rows), _mean_loss(trainer, own_mean, rows))
    reached = _mean_loss(trainer, z, rows)
    varies = any(ranks.gather(bool(np.nanstd(trainer.plan.source.y[rows], axis=0).any())))
    if varies and not constant - reached > _LEAST_GAIN * abs(constant):
        advice = "Try more epochs, another learning_rate or validation=0"
        if not trainer.config.encodes:
            advice += ", or leave recipe out, so that the inputs and targets are scaled"
        warnings.warn(
            f"This model has learned next to nothing: on its own training rows its loss is "
            f"{reached:.4g}, and a constant's is {constant:.4g}. {advice}. Or the inputs may say "
            "nothing about the target.",
            GpunnWarning,
            stacklevel=8,
        )


def _sample(trainer: Trainer, count: int) -> Host:
    rows = trainer.data.training[0]
    wanted = max(_FEWEST_ROWS, count)
    if len(rows) <= wanted:
        return rows
    return np.sort(np.random.default_rng(0).choice(rows, wanted, replace=False))


def _constant_loss(trainer: Trainer, rows: Host) -> float:
    """Of predicting the mean target in every row."""
    source, ranks = trainer.plan.source, trainer.data.ranks
    z = np.zeros((len(rows), trainer.config.outputs))
    y = as_targets(source.y[rows].astype(np.float64), z, CPU.xp)
    weight = source.weights(rows) * (y == y)
    total, count = ranks.sum(np.stack([np.nansum(weight * y, axis=0), weight.sum(axis=0)]))
    mean = total / np.maximum(count, 1e-30)
    return _mean_loss(trainer, z + INVERSE_LINKS[trainer.config.loss.link](mean, CPU.xp), rows)


def _mean_loss(trainer: Trainer, z: Host, rows: Host) -> float:
    source = trainer.plan.source
    y, weight = as_targets(source.y[rows].astype(np.float64), z, CPU.xp), source.weights(rows)
    losses = weight * trainer.plan.step.loss.value(z, y, CPU.xp)
    total, count = trainer.data.ranks.sum(np.array([losses.sum(), weight.sum()]))
    return float(total / count)
