"""Correcting quantiles on held-out rows. Networks leave them too far apart where noise is low.

Each quantile is moved by a constant, and by a share of the distance between the outermost two.
That is linear in the outputs, so it folds into the last layer.
"""

import numpy as np

from gpunn.backend.device import Host
from gpunn.model.intervals import HeldOut
from gpunn.tables.targets import Targets

_FEWEST_ROWS = 100
_HALF_TRUST = 100  # With so many rows, half of the correction is applied.
_ROUNDS = 40


def corrections(rows: HeldOut, targets: Targets) -> tuple[Host, Host]:
    """The matrix that multiplies the outputs, and what is then added."""
    matrix, shift = np.eye(targets.outputs), np.zeros(targets.outputs)
    for column in range(targets.width):
        outputs = np.arange(column, targets.outputs, targets.width)  # one for each quantile
        is_known = ~np.isnan(rows.y[:, column])
        y = rows.y[is_known, column]
        predicted = rows.predicted[is_known][:, outputs]
        distance = predicted[:, -1] - predicted[:, 0]
        if len(y) < _FEWEST_ROWS or not (usual := np.median(distance)) > 0:
            continue
        # In units of its own distance, a row with little noise counts as much as a noisy one.
        unit = np.maximum(distance, usual / 10)[:, None]
        features = np.stack([np.ones(len(y)), distance], axis=1) / unit
        for output, level, quantile in zip(outputs, targets.quantiles, predicted.T):
            errors = (y - quantile) / unit[:, 0]
            fit = _quantile_regression(features, errors, rows.weight[is_known, 0], level)
            shift[output], share = fit * len(y) / (len(y) + _HALF_TRUST)
            matrix[outputs[0], output] -= share
            matrix[outputs[-1], output] += share
    return matrix, shift


def _quantile_regression(features: Host, y: Host, weight: Host, level: float) -> Host:
    """By iteratively reweighted least squares."""
    coefficients = np.zeros(features.shape[1])
    for _ in range(_ROUNDS):
        errors = y - features @ coefficients
        pulls = weight * np.where(errors > 0, level, 1 - level) / np.maximum(abs(errors), 1e-3)
        root = np.sqrt(pulls)
        coefficients = np.linalg.lstsq(features * root[:, None], y * root, rcond=1e-2)[0]
    return coefficients
