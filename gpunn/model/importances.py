"""Permutation importances: how much the loss rises when one raw column's cells are shuffled."""

import math
from numbers import Integral
from typing import Any

import numpy as np

from gpunn.backend.device import CPU, Device, Host, device_of, to_host
from gpunn.errors import InputError, warn
from gpunn.model.fitted import Fitted
from gpunn.model.permuting import SparsePermuter, dense_permuter
from gpunn.model.prediction import CHUNK_CELLS
from gpunn.network.links import pooled_output
from gpunn.network.losses import BY_LINK, SkippingGaps
from gpunn.network.step import as_targets
from gpunn.tables import weights
from gpunn.tables.intake import Table
from gpunn.tables.raw_targets import RawTargets

_ENOUGH_ROWS = 10_000  # fewer rows are permuted several times, to make up this many
_MOST_REPEATS = 10
_SMALLEST_BLOCK = 64  # a block may have this many rows, however wide they are


@np.errstate(all="ignore")
def importances(
    fitted: Fitted, device: Device, X: Any, y: Any, sample_weight: Any, seed: int
) -> Host:
    """Return the weighted mean rise in loss for each column, in training's order.

    Rows are permuted within random blocks, so that the table is never encoded whole.
    """
    encoding = fitted.encoding
    table = fitted.select(X, device)
    if not (isinstance(seed, Integral) and seed >= 0):
        raise InputError(f"seed must be a whole number, 0 or more, not {seed!r}.")
    if fitted.loss is None:
        usual = type(BY_LINK[fitted.link]).__name__
        message = f"This model's loss was your own, and is not stored. These are rises in {usual}."
        warn(message)
    raw = RawTargets.of(y, X, table.shape[0])
    targets = fitted.targets.encode(raw, "float64")
    weight = _row_weights(raw, sample_weight, X)
    rows = np.flatnonzero(weight)
    if len(rows) < 2:
        raise InputError("Importances need two rows or more that have a target and a weight.")
    weight /= weight.max()

    is_sparse = encoding.keeps_sparse(table)
    repeats = min(_MOST_REPEATS, math.ceil(_ENOUGH_ROWS / len(rows)))
    predictions = len(rows) * repeats * len(encoding.columns)
    permuter = SparsePermuter(fitted) if is_sparse else dense_permuter(fitted, device, predictions)
    blocks = math.ceil(len(rows) / _block_size(fitted, is_sparse=is_sparse))

    rng = np.random.default_rng(seed)
    rises = np.zeros(len(encoding.columns))
    for shuffled in np.array_split(rng.permutation(rows), blocks):
        block = np.sort(shuffled)
        block_targets, block_weight = targets[block], weight[block]
        x = _encoded(fitted, table, block, is_sparse=is_sparse)
        permutations = [_derangement(len(block), rng) for _ in range(repeats)]
        original, changes = permuter.run(x, permutations)
        before = _losses(fitted, original, block_targets)
        for outputs, changed_rows, columns in changes:
            after = _losses(fitted, outputs, block_targets[changed_rows])
            rise = block_weight[changed_rows] * (after - before[changed_rows])
            np.add.at(rises, np.broadcast_to(columns, rise.shape), rise)
    return np.asarray(rises / (repeats * weight.sum()))


def _row_weights(raw: RawTargets, sample_weight: Any, X: Any) -> Host:
    """Return each row's weight, which is 0 if all its targets are missing."""
    rows = len(raw.values)
    weight = weights.of_rows(sample_weight, X, rows)
    if weight is None:
        weight = np.ones(rows)
    return np.where(raw.gaps.all(axis=1), 0, weight)


def _block_size(fitted: Fitted, *, is_sparse: bool) -> int:
    input_cells = 1 if is_sparse else fitted.encoding.width
    output_cells = fitted.targets.outputs * len(fitted.members)
    return max(_SMALLEST_BLOCK, CHUNK_CELLS // max(input_cells, output_cells))


def _encoded(fitted: Fitted, table: Table, rows: Host, *, is_sparse: bool) -> Any:
    if is_sparse:
        return fitted.encoding.sparse_rows(table, rows)
    with device_of(table).current():
        return to_host(fitted.encoding.rows(table, rows))


def _losses(fitted: Fitted, outputs: Host, y: Host) -> Host:
    """Return each row's loss, for the mean of the members' predictions."""
    loss = SkippingGaps(fitted.loss or BY_LINK[fitted.link])
    z = pooled_output(outputs.astype(np.float64), fitted.link, CPU.xp)
    return np.asarray(loss.value(z, as_targets(y, z, CPU.xp), CPU.xp)[:, 0])


def _derangement(rows: int, rng: np.random.Generator) -> Host:
    """Return a permutation that leaves no row in its place: a random cycle through all of them."""
    cycle = rng.permutation(rows)
    permutation = np.empty(rows, np.intp)
    permutation[cycle] = np.roll(cycle, 1)
    return permutation
