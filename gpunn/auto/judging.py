"""The rows that pilots are judged on, and each row's loss."""

import warnings
from typing import NamedTuple

import numpy as np

from gpunn.backend.device import CPU, Host, device_of, to_host
from gpunn.backend.ranks import Ranks
from gpunn.model.fitted import Fitted
from gpunn.model.prediction import map_outputs
from gpunn.network.links import LINKS
from gpunn.network.losses import SkippingGaps
from gpunn.network.step import as_targets
from gpunn.training.labelled import Labelled
from gpunn.training.trainer import Trainer
from gpunn.training.validation import POOLED_ROWS

_LATE_SHARE, _FAR_SHARE = 0.3, 0.01
_FAR = 8  # interquartile ranges from the median
_QUARTILES, _QUARTILE_ROWS = (0.25, 0.5, 0.75), 1000
_CHUNK_CELLS = 2**20  # of outputs


class PilotSplit(NamedTuple):
    data: Labelled  # the rows that a pilot learns from, or holds out at random
    beyond: Labelled | None = None  # far-out or late rows, on which it is only judged


def pilot_splits(data: Labelled) -> list[PilotSplit]:
    """Splits that test extrapolation: to the far end of long tails, and to the latest dates.

    The latest rows may show effects that no others do, so only the second split keeps them back.
    """
    encoding, ranks = data.encoding, data.ranks
    if data.pair or data.sparse_inputs or not encoding.numeric:
        return [PilotSplit(data)]
    with device_of(data.table).current():
        parts = encoding.numbers_of(data.table, data.kept)
        numbers = np.concatenate([to_host(part)[:, : len(encoding.numeric)] for part in parts])
    with warnings.catch_warnings(action="ignore"):  # of a column that is empty or constant
        (sample,) = ranks.sampled(numbers, most=_QUARTILE_ROWS)
        low, median, high = np.nanquantile(sample, _QUARTILES, axis=0)
        spreads = np.where(high > low, high - low, np.inf)
        distances = np.nan_to_num(abs(numbers - median) / spreads).max(axis=1)
    splits = [_without(data, _is_highest(distances, _FAR_SHARE, ranks) & (distances > _FAR))]
    if len(dates := np.unique(encoding.cycles.sources)):
        times = np.nan_to_num(numbers[:, dates], nan=-np.inf).max(axis=1)
        forecast = _without(data, _is_highest(times, _LATE_SHARE, ranks))
        splits += [forecast] if forecast.beyond else []
    return splits


def _without(data: Labelled, is_beyond: Host) -> PilotSplit:
    if not all(data.ranks.gather(0 < is_beyond.sum() < len(is_beyond))):
        return PilotSplit(data)
    split = PilotSplit(data.take(np.flatnonzero(~is_beyond)), data.take(np.flatnonzero(is_beyond)))
    return split if split.data.can_hold_out else PilotSplit(data)


def _is_highest(values: Host, share: float, ranks: Ranks) -> Host:
    every = np.concatenate(ranks.gather(values))
    return np.asarray(values > np.quantile(every, 1 - share, method="higher"))


@np.errstate(all="ignore")
def row_losses(
    trainer: Trainer, fitted: Fitted, beyond: Labelled | None, *, in_units: bool
) -> list[Host]:
    """Each judged row's loss times its weight: for the pilot, and for its mean output.

    With `in_units`, it is the squared error in the user's units, by which unlike losses compare.
    """
    data, validation, loss = trainer.data, trainer.validation, trainer.config.loss
    assert validation

    def losses(z: Host, y: Host, weight: Host) -> Host:
        constant = np.broadcast_to(z.sum(axis=0) / max(1, len(z)), z.shape)
        return np.stack([of_outputs(own, y, weight) for own in (z, constant)], axis=1)

    def of_outputs(z: Host, y: Host, weight: Host) -> Host:
        z, y = z.astype(float), y.astype(float)
        if in_units:
            predicted, truth = map(data.targets.decode, (LINKS[loss.link](z, CPU.xp), y))
            each = np.where(np.isnan(y), 0, (predicted - truth).reshape(y.shape)) ** 2
        else:
            each = SkippingGaps(loss).value(z, as_targets(y, z, CPU.xp), CPU.xp)
        return np.asarray((weight * each).sum(axis=1))

    def of_member(parameters: dict[str, Host], rows: Host) -> Host:
        chunks = np.array_split(rows, 1 + len(rows) * trainer.config.outputs // _CHUNK_CELLS)
        with trainer.plan.device.current():
            return np.concatenate([losses(*validation.outputs(parameters, own)) for own in chunks])

    found = list(map(of_member, fitted.parameters, data.held))
    found = [np.mean(found, axis=0)] if data.pair else found
    if beyond:
        job = fitted.network, fitted.parameters, fitted.encoding, beyond.table, CPU
        with device_of(beyond.table).current():
            outputs = to_host(map_outputs(*job, lambda x, z: z.swapaxes(0, 1))).swapaxes(0, 1)
        y = data.targets.encode(beyond.raw, "float64")
        weight = np.ones((len(y), 1)) if beyond.weight is None else beyond.weight[:, None]
        found.append(np.mean([losses(z, y, weight) for z in outputs], axis=0))
    return data.ranks.pooled(*np.concatenate(found).T, most=POOLED_ROWS)
