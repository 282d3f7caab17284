"""What a finished regression learns from its errors on held-out rows."""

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

_MOST_ROWS = 5000  # of all ranks; they fix a coverage of 90% to within half a point
_FEW_ROWS = 128
_MOST_CELLS = 2**23  # of members' outputs


def calibrated(fitted: Fitted, trainer: Trainer) -> Fitted:
    """With any quantiles corrected, and with intervals."""
    targets, ranks = fitted.targets, trainer.data.ranks
    if targets.task != "regression" or not trainer.validation:
        return fitted
    rows = _gathered(fitted, trainer)
    if len(targets.quantiles) > 1 and trainer.config.encodes:
        matrix, shift = (a.astype(rows.y.dtype) for a in ranks.first(corrections(rows, targets)))
        rows = rows._replace(predicted=rows.predicted @ matrix + shift)
        members = [
            replace(member, parameters=fitted.network.followed_by(member.parameters, matrix, shift))
            for member in fitted.members
        ]
        fitted = replace(fitted, members=members)
    intervals = Intervals.fit(rows, targets, len(fitted.members), _explained(fitted, rows.x))
    intervals = replace(intervals, never_negative=_never_negative(trainer))
    return replace(fitted, intervals=ranks.first(intervals))


def _never_negative(trainer: Trainer) -> Host:
    """The outputs that were not, in these rows or in those of the model that this one began as."""
    data, origin = trainer.data, trainer.config.origin
    amounts = [
        rows.amounts for rows in (data.examples, data.pair) if rows and rows.amounts is not None
    ]
    outputs = np.flatnonzero(np.all([lowest_of(own, data.ranks) >= 0 for own in amounts], axis=0))
    if origin and origin.intervals:
        return np.intersect1d(outputs, origin.intervals.never_negative)
    return outputs


@np.errstate(all="ignore")
def _explained(fitted: Fitted, x: Host) -> Host:
    """By each column that is never blank, the variance that it gives one member's prediction."""
    encoding, width = fitted.encoding, fitted.targets.width
    if not x.shape[1]:
        return np.zeros((0, width))

    def predicted(x: Host) -> Host:
        each = LINKS[fitted.link](fitted.network.outputs(fitted.parameters[0], x, CPU.xp), CPU.xp)
        return np.asarray(each.reshape(len(x), -1, width).mean(axis=1))

    variances = np.zeros((len(encoding.columns), width))
    own, others = (
        x[np.random.default_rng(seed).permutation(len(x))[:_FEW_ROWS]] for seed in (0, 1)
    )
    before = predicted(own)
    for column in encoding.never_blank(x):
        after = predicted(np.where(encoding.sources == column, others, own))
        variances[column] = np.mean((after - before) ** 2, axis=0) / 2
    return variances


def _gathered(fitted: Fitted, trainer: Trainer) -> HeldOut:
    data, ranks, members = trainer.data, trainer.data.ranks, len(fitted.members)
    held = data.held[:members]  # a member is dropped only where all hold out the same rows
    rows = np.unique(np.concatenate(held))
    most = min(_MOST_ROWS, max(1000, _MOST_CELLS // (members * data.targets.outputs)))
    if (share := most / sum(ranks.gather(len(rows)))) < 1:
        rng = np.random.default_rng([trainer.config.seed, ranks.rank])
        rows = np.sort(rng.choice(rows, round(share * len(rows)), replace=False))
    with trainer.plan.device.current():
        source = trainer.source_for_model(held_out=True)
        own = _predicted(fitted, source, rows, held) if len(rows) else None
    return HeldOut(*map(np.concatenate, zip(*filter(None, ranks.gather(own)))))


@np.errstate(all="ignore")
def _predicted(fitted: Fitted, source: Source, rows: Host, held: list[Host]) -> HeldOut:
    """Each row is predicted by the members that never trained on it."""
    each = []
    for parameters in fitted.parameters:
        z = source.all_outputs(fitted.network, parameters, rows)
        each.append(LINKS[fitted.link](z.astype(np.float64), CPU.xp))
    is_held = np.stack([np.isin(rows, own) for own in held])[:, :, None]
    is_narrow = fitted.encoding.width <= MOST_INPUTS
    return HeldOut(
        to_host(source.inputs(rows)) if is_narrow else np.zeros((len(rows), 0)),
        np.mean(each, axis=0, where=is_held),
        np.std(each, axis=0),
        source.y[rows, : fitted.targets.width],
        source.weights(rows),
    )
