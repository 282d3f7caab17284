"""How much the loss rises when one raw column's cells are dealt to the wrong rows."""

import warnings
from numbers import Integral
from typing import Any

import numpy as np

from gpunn.backend.device import CPU, Device, Host, device_of, to_host
from gpunn.errors import GpunnWarning, InputError
from gpunn.model.fitted import Fitted
from gpunn.model.permuting import SparsePermuter, dense_permuter
from gpunn.model.prediction import CHUNK_CELLS
from gpunn.network.links import pooled_output
from gpunn.network.losses import BY_LINK, SkippingGaps
from gpunn.network.step import as_targets
from gpunn.tables import weights
from gpunn.tables.raw_targets import RawTargets

_ENOUGH_ROWS, _MOST_REPEATS = 10_000, 10  # fewer rows are permuted several times
_FEWEST_IN_A_BLOCK = 64


@np.errstate(all="ignore")
def importances(
    fitted: Fitted, device: Device, X: Any, y: Any, sample_weight: Any, seed: int
) -> Host:
    """Rows are permuted within random blocks, so that the table is never encoded whole."""
    encoding, table = fitted.encoding, fitted.select(X, device)
    if not (isinstance(seed, Integral) and seed >= 0):
        raise InputError(f"seed must be a whole number, 0 or more, not {seed!r}.")
    if fitted.loss is None:
        usual = type(BY_LINK[fitted.link]).__name__
        message = f"This model's loss was your own, and is not stored. These are rises in {usual}."
        warnings.warn(message, GpunnWarning, stacklevel=4)
    raw = RawTargets.of(y, X, table.shape[0])
    targets = fitted.targets.encode(raw, "float64")
    weight = weights.of_rows(sample_weight, X, len(targets))
    weight = ~raw.gaps.all(axis=1) * (np.ones(len(targets)) if weight is None else weight)
    if len(rows := np.flatnonzero(weight)) < 2:
        raise InputError("Importances need two rows or more that have a target and a weight.")
    weight /= weight.max()

    is_sparse = encoding.keeps_sparse(table)
    cells = max(1 if is_sparse else encoding.width, fitted.targets.outputs * len(fitted.members))
    blocks = -(-len(rows) // max(_FEWEST_IN_A_BLOCK, CHUNK_CELLS // cells))
    repeats = min(_MOST_REPEATS, -(-_ENOUGH_ROWS // len(rows)))
    work = len(rows) * repeats * len(encoding.columns)
    permuter = SparsePermuter(fitted) if is_sparse else dense_permuter(fitted, device, work)
    rng, rises = np.random.default_rng(seed), np.zeros(len(encoding.columns))
    for block in map(np.sort, np.array_split(rng.permutation(rows), blocks)):
        with device_of(table).current():
            x = encoding.sparse_rows(table, block) if is_sparse else encoding.rows(table, block)
        x, truth, own = x if is_sparse else to_host(x), targets[block], weight[block]
        before = _losses(fitted, permuter.outputs(x), truth)
        donors = [_derangement(len(block), rng) for _ in range(repeats)]
        for outputs, places, columns in permuter.permuted(x, donors):
            rise = own[places] * (_losses(fitted, outputs, truth[places]) - before[places])
            np.add.at(rises, np.broadcast_to(columns, rise.shape), rise)
    return np.asarray(rises / (repeats * weight.sum()))


def _losses(fitted: Fitted, outputs: Host, y: Host) -> Host:
    """Each row's, of all members together."""
    loss = SkippingGaps(fitted.loss or BY_LINK[fitted.link])
    z = pooled_output(outputs.astype(np.float64), fitted.link, CPU.xp)
    return np.asarray(loss.value(z, as_targets(y, z, CPU.xp), CPU.xp)[:, 0])


def _derangement(rows: int, rng: np.random.Generator) -> Host:
    """A permutation that leaves no row its own cell."""
    ring, donors = rng.permutation(rows), np.empty(rows, np.intp)
    donors[ring] = np.roll(ring, 1)
    return donors
