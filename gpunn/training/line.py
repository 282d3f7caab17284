"""Solving for a line, as a ridge or a lasso. Descent alone stops short where columns are alike.

Each member is solved at several penalties. The penalty with the lowest loss over all members'
held-out rows is kept. For classes, those that are behind are not tried on the later members.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpunn.backend.device import CPU, Host, to_host
from gpunn.forking import delaying_forks
from gpunn.network.losses import Loss
from gpunn.network.step import as_targets
from gpunn.training.plan import Plan
from gpunn.training.source import Source

_CURVATURES = {"identity": 1.0, "softmax": 0.5, "sigmoid": 0.25}  # the most that a loss has
_RIDGE_PENALTIES = np.geomspace(1e-7, 10, 9)  # for each row
_LASSO_PENALTIES = np.geomspace(0.01, 0.5, 6)  # as shares of the least that leaves no weight
_LEAST_VARIANCE = 1e-10
_PENALTIES = len(_RIDGE_PENALTIES) + len(_LASSO_PENALTIES)
_FINALISTS, _ENOUGH_ROWS = 3, 400  # so many held-out rows tell which penalties may yet win
_MOST_STEPS, _SETTLED = 150, 1e-3


class _Rows(NamedTuple):
    x: Host
    y: Host
    training: Host  # (rows, members): each row's weight for each member, or 0
    held: Host  # likewise


def solved_lines(plan: Plan) -> tuple[Host, Host]:
    """Each member's weight, and its bias as one row."""
    rows, loss, outputs = _gathered(plan), plan.step.loss, plan.config.outputs
    y = as_targets(rows.y, np.zeros((1, outputs)), CPU.xp)
    lines: list[dict[int, Host]] = []  # each member's, by penalty
    penalties, losses = np.arange(_PENALTIES), np.zeros(_PENALTIES)
    with delaying_forks(), CPU.limited_to(plan.threads), np.errstate(all="ignore"):
        for training, held in zip(rows.training.T, rows.held.T):
            seen = rows.held[:, : len(lines)].any(axis=1).sum()
            # Squared errors are quick to solve for, and a few large ones could mislead.
            if seen >= _ENOUGH_ROWS and loss.link != "identity":
                penalties = np.sort(penalties[losses[penalties].argsort()[:_FINALISTS]])
            learned, judged = np.flatnonzero(training), np.flatnonzero(held)
            own = _Problem(rows.x[learned], y[learned], training[learned], loss).solved(penalties)
            lines.append(dict(zip(penalties.tolist(), own.transpose(1, 2, 0))))
            z = np.tensordot(own, _with_ones(rows.x[judged]).T, 1)
            each = loss.value(z.reshape(outputs, -1).T, _repeated(y[judged], z.shape[1]), CPU.xp)
            losses[penalties] += each.reshape(z.shape[1:]) @ held[judged]
    winner = penalties[np.nanargmin(losses[penalties])]
    best = np.stack([by_penalty[winner] for by_penalty in lines])
    return plan.data.ranks.first((best[:, :-1], best[:, -1:]))


class _Problem:
    """One member's. Its lines are (outputs, penalties, inputs + 1), with the bias last.

    Outputs come first since NumPy is slow to sum along a short last axis, as a softmax would.
    """

    def __init__(self, x: Host, y: Host, weight: Host, loss: Loss) -> None:
        self._y, self._shares, self._loss = y, weight / weight.sum(), loss
        self._centre, self._curvature = self._shares @ x, _CURVATURES[loss.link]
        self._x = x - self._centre

    def solved(self, penalties: Host) -> Host:
        """`penalties` are places in order, among the ridge's and then the lasso's."""
        variances, axes = _principal_axes(np.sqrt(self._shares)[:, None] * self._x)
        ridges, lassos = np.split(penalties, [penalties.searchsorted(len(_RIDGE_PENALTIES))])
        parts = []
        if len(ridges):
            parts.append(self._ridges(variances, axes, _RIDGE_PENALTIES[ridges]))
        if len(lassos):
            shares = _LASSO_PENALTIES[lassos - len(_RIDGE_PENALTIES)]
            parts.append(self._lassos(variances.max(), shares))
        lines = np.concatenate(parts, axis=1)
        lines[..., -1] -= lines[..., :-1] @ self._centre
        return lines

    def _ridges(self, variances: Host, axes: Host, penalties: Host) -> Host:
        """Along the principal axes, each weight can take a step of its own size."""
        kept = (variances / (variances + penalties[:, None])).astype(np.float32)
        lines = self._descend(self._x @ axes, variances, len(kept), lambda weights: weights * kept)
        return np.concatenate([lines[..., :-1] @ axes.T, lines[..., -1:]], axis=2)

    def _lassos(self, variance: float, penalties: Host) -> Host:
        strongest = abs((self._shares * self._x.T) @ np.nan_to_num(self._y)).max()
        cuts = (strongest * penalties[:, None] / (self._curvature * variance)).astype(np.float32)
        return self._descend(self._x, variance, len(cuts), lambda w: w - w.clip(-cuts, cuts))

    def _descend(
        self, x: Host, variances: Host | float, penalties: int, shrink: Callable[[Host], Host]
    ) -> Host:
        """Proximal descent with momentum (Beck and Teboulle, 2009)."""
        x, outputs, shares = _with_ones(x), self._y.shape[1], self._shares.astype(np.float32)
        rates = np.full(x.shape[1], 1 / self._curvature, np.float32)
        rates[:-1] /= variances
        lines = ahead = np.zeros((outputs, penalties, len(rates)), np.float32)
        y, z = _repeated(self._y, penalties), np.zeros(1, np.float32)
        for step in range(_MOST_STEPS):
            z, former_z = np.tensordot(ahead, x.T, 1), z
            if np.linalg.norm(z - former_z) < _SETTLED * np.linalg.norm(z):
                break
            slopes = self._loss.slope(z.reshape(outputs, -1).T, y, CPU.xp).T.reshape(z.shape)
            moved = ahead - rates * np.tensordot(shares * slopes, x, 1)
            moved[..., :-1] = shrink(moved[..., :-1])
            lines, ahead = moved, moved + step / (step + 3) * (moved - lines)
        return lines


def _principal_axes(x: Host) -> tuple[Host, Host]:
    """The sums of squares along them, and the axes as columns. An SVD would take much longer."""
    is_wide = x.shape[1] > len(x)
    squares, vectors = np.linalg.eigh(x @ x.T if is_wide else x.T @ x)
    squares = np.maximum(squares, _LEAST_VARIANCE)
    return squares, x.T @ vectors / np.sqrt(squares) if is_wide else vectors


def _repeated(y: Host, times: int) -> Host:
    """Laid out as outputs are, with rows as neighbours."""
    return np.tile(np.ascontiguousarray(y.T, np.float32), times).T


def _with_ones(x: Host) -> Host:
    return np.column_stack([x, np.ones(len(x))]).astype(np.float32)


def _gathered(plan: Plan) -> _Rows:
    """The rows of all ranks, on the host, thinned to as many as can be solved for quickly."""
    data, ranks = plan.data, plan.data.ranks
    nothing = [rows[:0] for rows in data.held]
    parts = [(plan.source, data.training, nothing if data.pair else data.held)]
    if data.pair:
        parts.append((Source(data.pair, CPU), nothing, data.held))
    rng, gathered = np.random.default_rng([plan.config.seed, ranks.rank]), []
    for source, training, held in parts:
        rows = np.unique(np.concatenate([*training, *held]))
        if (share := plan.config.solved_rows / sum(ranks.gather(len(rows)))) < 1:
            rows = np.sort(rng.choice(rows, round(share * len(rows)), replace=False))
        weight = source.weights(rows).astype(float)
        training_weights, held_weights = (
            weight * np.stack([np.isin(rows, own) for own in side], axis=1)
            for side in (training, held)
        )
        x = to_host(source.inputs(rows)).astype(float)
        gathered += ranks.gather(_Rows(x, source.y[rows], training_weights, held_weights))
    return _Rows(*map(np.concatenate, zip(*gathered)))
