"""Warning if a finished model does no better than a constant, on its own training rows."""

import numpy as np

from gpunn.backend.device import CPU, Host
from gpunn.errors import warn
from gpunn.model.fitted import Fitted, Member
from gpunn.network.links import INVERSE_LINKS
from gpunn.network.step import as_targets
from gpunn.training.plan import Plan
from gpunn.training.trainer import Trainer

_LEAST_GAIN = 0.01  # as a share of the constant's loss
_OBVIOUS_GAIN = 0.25  # If the logged loss shows this much, the model need not be run again.
_QUICK_SAMPLE_CELLS = 2**12  # of the outputs
_CAREFUL_SAMPLE_CELLS = 2**17
_LEAST_SAMPLE_ROWS = 64
# The check may cost so many multiply-adds, or this share of the rows that training went through.
_FREE_WORK = 2**28
_SHARE_OF_TRAINING = 1 / 40


@np.errstate(all="ignore")
def warn_if_useless(fitted: Fitted, trainer: Trainer) -> None:
    plan, member = trainer.plan, fitted.members[0]
    if not member.epoch or _has_obviously_learned(member, plan):
        return
    rows = _careful_sample(member, plan)
    with plan.device.current():
        source = trainer.source_for_model(held_out=False)
        z = source.all_outputs(fitted.network, member.parameters, rows).astype(np.float64)
    # For a loss such as the pinball, the model's mean output is a better constant than the mean y.
    mean_output = np.broadcast_to(z.mean(axis=0), z.shape)
    constant = min(_loss_of_mean_target(plan, rows), _mean_loss(plan, mean_output, rows))
    reached = _mean_loss(plan, z, rows)
    target_varies = plan.data.pool.any(np.nanstd(plan.source.y[rows], axis=0).any())
    if not target_varies or constant - reached > _LEAST_GAIN * abs(constant):
        return
    advice = "Try more epochs, another learning_rate or validation=0"
    if not plan.config.encodes:
        advice += ", or leave recipe out, so that the inputs and targets are scaled"
    warn(
        f"This model has learned next to nothing: on its own training rows its loss is "
        f"{reached:.4g}, and a constant's is {constant:.4g}. {advice}. Or the inputs may say "
        "nothing about the target."
    )


def _has_obviously_learned(member: Member, plan: Plan) -> bool:
    pool = plan.data.pool
    logged = member.history["loss"][member.epoch - 1]
    if plan.config.sums_loss:
        logged /= pool.count(plan.data.training_rows[0])
    constant = _loss_of_mean_target(plan, _sample(plan, _QUICK_SAMPLE_CELLS // plan.config.outputs))
    return pool.all(constant - logged > _OBVIOUS_GAIN * abs(constant))


def _careful_sample(member: Member, plan: Plan) -> Host:
    weights = sum(array.size for array in member.parameters.values())
    share_of_training = int(_SHARE_OF_TRAINING * member.epoch * len(plan.data.training_rows[0]))
    affordable = max(_FREE_WORK // weights, share_of_training)
    return _sample(plan, min(_CAREFUL_SAMPLE_CELLS // plan.config.outputs, affordable))


def _sample(plan: Plan, count: int) -> Host:
    rows = plan.data.training_rows[0]
    count = max(_LEAST_SAMPLE_ROWS, count)
    if len(rows) <= count:
        return rows
    return np.sort(np.random.default_rng(0).choice(rows, count, replace=False))


def _loss_of_mean_target(plan: Plan, rows: Host) -> float:
    zeros = np.zeros((len(rows), plan.config.outputs))
    y = as_targets(plan.source.y[rows].astype(np.float64), zeros, CPU.xp)
    weight = plan.source.weights(rows) * ~np.isnan(y)
    sums = np.stack([np.nansum(weight * y, axis=0), weight.sum(axis=0)])
    total, total_weight = plan.data.pool.sum(sums)
    mean = total / np.maximum(total_weight, 1e-30)
    return _mean_loss(plan, zeros + INVERSE_LINKS[plan.config.loss.link](mean, CPU.xp), rows)


def _mean_loss(plan: Plan, z: Host, rows: Host) -> float:
    y = as_targets(plan.source.y[rows].astype(np.float64), z, CPU.xp)
    weight = plan.source.weights(rows)
    losses = weight * plan.step.loss.value(z, y, CPU.xp)
    total, total_weight = plan.data.pool.sum(np.array([losses.sum(), weight.sum()]))
    return float(total / total_weight)
