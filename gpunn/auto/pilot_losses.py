"""The rows that pilots are compared on, and each row's loss."""

import warnings
from typing import NamedTuple

import numpy as np

from gpunn.backend.device import CPU, Host, device_of, to_host
from gpunn.backend.pool import Pool
from gpunn.model.fitted import Fitted
from gpunn.model.prediction import map_outputs
from gpunn.network.links import LINKS
from gpunn.network.losses import SkippingGaps
from gpunn.network.step import as_targets
from gpunn.training.checked_data import CheckedData
from gpunn.training.trainer import Trainer
from gpunn.training.validation import POOLED_ROWS

_LATE_SHARE = 0.3
_FAR_SHARE = 0.01
_FAR = 8  # interquartile ranges from the median
_QUARTILE_ROWS = 1000
_CHUNK_CELLS = 2**20  # of outputs


class PilotSplit(NamedTuple):
    data: CheckedData  # A pilot trains on these rows, and holds some of them out at random.
    beyond: CheckedData | None = None  # It is also scored on these far-out or late rows.


def pilot_splits(data: CheckedData) -> list[PilotSplit]:
    """Splits that test extrapolation: to the far ends of long tails, and to the latest dates.

    The latest rows may show effects that no others do, so only the second split keeps them back.
    """
    encoding, pool = data.encoding, data.pool
    if data.validation_set or data.sparse_inputs or not encoding.numeric:
        return [PilotSplit(data)]
    with device_of(data.table).current():
        chunks = encoding.numbers_of(data.table, data.rows)
        numbers = np.concatenate([to_host(chunk)[:, : len(encoding.numeric)] for chunk in chunks])
    distances = _distances_from_median(numbers, pool)
    is_far = _is_in_top(distances, _FAR_SHARE, pool) & (distances > _FAR)
    splits = [_keeping_back(data, is_far)]
    if len(dates := np.unique(encoding.cycles.sources)):
        times = np.nan_to_num(numbers[:, dates], nan=-np.inf).max(axis=1)
        forecast = _keeping_back(data, _is_in_top(times, _LATE_SHARE, pool))
        if forecast.beyond:
            splits.append(forecast)
    return splits


def _distances_from_median(numbers: Host, pool: Pool) -> Host:
    """For each row, that of its farthest cell, in interquartile ranges."""
    with warnings.catch_warnings(action="ignore"):  # NumPy warns of an empty or constant column.
        (sample,) = pool.sample(numbers, most=_QUARTILE_ROWS)
        low, median, high = np.nanquantile(sample, (0.25, 0.5, 0.75), axis=0)
        spreads = np.where(high > low, high - low, np.inf)
        return np.asarray(np.nan_to_num(abs(numbers - median) / spreads).max(axis=1))


def _is_in_top(values: Host, share: float, pool: Pool) -> Host:
    return np.asarray(values > np.quantile(pool.concatenate(values), 1 - share, method="higher"))


def _keeping_back(data: CheckedData, is_beyond: Host) -> PilotSplit:
    if not data.pool.all(is_beyond.any() and not is_beyond.all()):
        return PilotSplit(data)
    split = PilotSplit(data.take(np.flatnonzero(~is_beyond)), data.take(np.flatnonzero(is_beyond)))
    return split if split.data.can_hold_out else PilotSplit(data)


@np.errstate(all="ignore")
def row_losses(
    trainer: Trainer, fitted: Fitted, beyond: CheckedData | None, *, in_units: bool
) -> tuple[Host, Host]:
    """Each unseen row's weighted loss: for the pilot, and for a constant at its mean output.

    With `in_units`, the loss is the squared error in the user's units. Pilots that trained on
    different losses can be compared by that.
    """
    data, validation, loss = trainer.data, trainer.validation, trainer.config.loss
    assert validation

    def weighted_losses(z: Host, y: Host, weight: Host) -> Host:
        z, y = z.astype(float), y.astype(float)
        if in_units:
            errors = data.targets.decode(LINKS[loss.link](z, CPU.xp)) - data.targets.decode(y)
            losses = np.where(np.isnan(y), 0, errors.reshape(y.shape)) ** 2
        else:
            losses = SkippingGaps(loss).value(z, as_targets(y, z, CPU.xp), CPU.xp)
        return np.asarray((weight * losses).sum(axis=1))

    def both_losses(z: Host, y: Host, weight: Host) -> Host:
        constant = np.broadcast_to(z.sum(axis=0) / max(1, len(z)), z.shape)
        return np.column_stack(
            [weighted_losses(z, y, weight), weighted_losses(constant, y, weight)]
        )

    def of_member(parameters: dict[str, Host], rows: Host) -> Host:
        chunks = np.array_split(rows, 1 + len(rows) * trainer.config.outputs // _CHUNK_CELLS)
        with trainer.plan.device.current():
            parts = [both_losses(*validation.outputs(parameters, chunk)) for chunk in chunks]
        return np.concatenate(parts)

    parts = list(map(of_member, fitted.parameters, data.held_out_rows))
    if data.validation_set:  # Every member was scored on the same rows.
        parts = [np.mean(parts, axis=0)]
    if beyond:
        y = data.targets.encode(beyond.y, "float64")
        weight = np.ones((len(y), 1)) if beyond.weight is None else beyond.weight[:, None]
        by_member = [both_losses(z, y, weight) for z in _raw_outputs(fitted, beyond)]
        parts.append(np.mean(by_member, axis=0))
    of_pilot, of_constant = data.pool.concatenate_within(*np.concatenate(parts).T, most=POOLED_ROWS)
    return of_pilot, of_constant


def _raw_outputs(fitted: Fitted, data: CheckedData) -> Host:
    """As (members, rows, outputs)."""

    def rows_first(x: Host, z: Host) -> Host:
        return z.swapaxes(0, 1)

    network, parameters, encoding = fitted.network, fitted.parameters, fitted.encoding
    with device_of(data.table).current():
        outputs = map_outputs(network, parameters, encoding, data.table, CPU, rows_first)
        return to_host(outputs).swapaxes(0, 1)
