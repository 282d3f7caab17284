"""Calibrating a finished regression's quantiles and intervals, on its held-out rows."""

from dataclasses import replace

import numpy as np

from gpunn.backend.device import CPU, Host, to_host
from gpunn.model.fitted import Fitted
from gpunn.model.intervals import MOST_INPUTS, HeldOut, Intervals
from gpunn.network.links import LINKS
from gpunn.tables.target_scale import lowest_of
from gpunn.training.quantiles import corrections
from gpunn.training.source import Source
from gpunn.training.trainer import Trainer

_MOST_ROWS = 5000  # So many fix a coverage of 90% to within half a point.
_MOST_CELLS = 2**23  # of all members' outputs
_LEAST_SAMPLE_ROWS = 1000
_SHUFFLED_ROWS = 128


def calibrated(fitted: Fitted, trainer: Trainer) -> Fitted:
    """Correct any quantiles, and add intervals. Other models are returned as they are."""
    targets, pool = fitted.targets, trainer.data.pool
    if targets.task != "regression" or not trainer.validation:
        return fitted
    held_out = _held_out_predictions(fitted, trainer)
    if len(targets.quantiles) > 1 and trainer.config.encodes:
        matrix, shift = pool.first(corrections(held_out, targets))
        matrix, shift = matrix.astype(held_out.y.dtype), shift.astype(held_out.y.dtype)
        held_out = held_out._replace(predicted=held_out.predicted @ matrix + shift)
        members = [
            replace(member, parameters=fitted.network.followed_by(member.parameters, matrix, shift))
            for member in fitted.members
        ]
        fitted = replace(fitted, members=members)
    variances = _variance_by_column(fitted, held_out.x)
    intervals = Intervals.fit(held_out, targets, len(fitted.members), variances)
    intervals = replace(intervals, never_negative=_never_negative(trainer))
    return replace(fitted, intervals=pool.first(intervals))


def _never_negative(trainer: Trainer) -> Host:
    """The outputs with no negative target, in these rows or in a pretrained model's."""
    data, pretrained = trainer.data, trainer.config.pretrained
    amounts = [examples.amounts for examples in data.all_examples if examples.amounts is not None]
    lowest = np.min([lowest_of(values, data.pool) for values in amounts], axis=0)
    outputs = np.flatnonzero(lowest >= 0)
    if pretrained and pretrained.intervals:
        return np.intersect1d(outputs, pretrained.intervals.never_negative)
    return outputs


@np.errstate(all="ignore")
def _variance_by_column(fitted: Fitted, x: Host) -> Host:
    """How much of the predictions' variance each column causes, found by shuffling it.

    An interval widens by this much where that column is blank. Columns that were sometimes blank
    in training get 0, since the held-out errors already cover them.
    """
    encoding, width = fitted.encoding, fitted.targets.width
    if not x.shape[1]:
        return np.zeros((0, width))

    def predicted(x: Host) -> Host:
        z = fitted.network.outputs(fitted.parameters[0], x, CPU.xp)
        by_quantile = LINKS[fitted.link](z, CPU.xp).reshape(len(x), -1, width)
        return np.asarray(by_quantile.mean(axis=1))

    def random_rows(seed: int) -> Host:
        return x[np.random.default_rng(seed).permutation(len(x))[:_SHUFFLED_ROWS]]

    rows, others = random_rows(0), random_rows(1)
    before = predicted(rows)
    variances = np.zeros((len(encoding.columns), width))
    for column in encoding.never_blank(x):
        after = predicted(np.where(encoding.sources == column, others, rows))
        variances[column] = np.mean((after - before) ** 2, axis=0) / 2
    return variances


def _held_out_predictions(fitted: Fitted, trainer: Trainer) -> HeldOut:
    data, pool = trainer.data, trainer.data.pool
    members = len(fitted.members)
    by_member = data.held_out_rows[:members]  # Members are dropped only if all share these rows.
    affordable = max(_LEAST_SAMPLE_ROWS, _MOST_CELLS // (members * data.targets.outputs))
    rows = np.unique(np.concatenate(by_member))
    rows = pool.choose(rows, min(_MOST_ROWS, affordable), pool.generator(trainer.config.seed))
    with trainer.plan.device.current():
        source = trainer.source_for_model(held_out=True)
        ours = _predicted(fitted, source, rows, by_member) if len(rows) else None
    parts = filter(None, pool.gather(ours))
    return HeldOut(*map(np.concatenate, zip(*parts)))


@np.errstate(all="ignore")
def _predicted(fitted: Fitted, source: Source, rows: Host, held_out_rows: list[Host]) -> HeldOut:
    """Each row is predicted by the members that never trained on it."""
    by_member = []
    for parameters in fitted.parameters:
        z = source.all_outputs(fitted.network, parameters, rows)
        by_member.append(LINKS[fitted.link](z.astype(np.float64), CPU.xp))
    is_held_out = np.stack([np.isin(rows, held_out) for held_out in held_out_rows])[:, :, None]
    is_narrow = fitted.encoding.width <= MOST_INPUTS
    return HeldOut(
        to_host(source.inputs(rows)) if is_narrow else np.zeros((len(rows), 0)),
        np.mean(by_member, axis=0, where=is_held_out),
        np.std(by_member, axis=0),
        source.y[rows, : fitted.targets.width],
        source.weights(rows),
    )
