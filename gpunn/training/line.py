"""Solving for a network with no hidden layer, as a ridge or a lasso.

Stochastic descent alone stops far short where columns are nearly collinear. Each member is solved
at several penalties, and the penalty with the lowest loss on all members' held-out rows is kept.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpunn.backend.device import CPU, Host, to_host
from gpunn.forking import delaying_forks
from gpunn.network.losses import Loss, Squared
from gpunn.network.step import as_targets
from gpunn.training.plan import Plan
from gpunn.training.source import Source

# The largest second derivative of the loss that goes with each link.
_CURVATURES = {"identity": 1.0, "softmax": 0.5, "sigmoid": 0.25}
_RIDGE_PENALTIES = np.geomspace(1e-7, 10, 9)  # for a loss that is a mean over rows
_LASSO_PENALTIES = np.geomspace(0.01, 0.5, 6)  # as shares of the one that makes every weight 0
# Penalties are known by their numbers, with the ridge's first.
_PENALTY_COUNT = len(_RIDGE_PENALTIES) + len(_LASSO_PENALTIES)
_FINALISTS = 3
_ENOUGH_ROWS = 400  # So many held-out rows show which penalties may still win.
_LEAST_VARIANCE = 1e-10
_MOST_STEPS = 150
_TOLERANCE = 1e-3  # Descent ends when a step changes the outputs by this share.


class _Rows(NamedTuple):
    x: Host
    y: Host
    training: Host  # (rows, members): the row's weight if that member trains on it, or else 0
    held_out: Host  # the same, for the rows that it holds out


def solved_lines(plan: Plan) -> tuple[Host, Host]:
    """Each member's weight, and its bias as one row."""
    rows = _gathered(plan)
    loss = plan.step.loss
    y = as_targets(rows.y, np.zeros((1, plan.config.outputs)), CPU.xp)
    # Squared errors are quick to solve for, and a few large ones could drop the best penalty.
    drops_losers = not isinstance(plan.config.loss, Squared)
    penalties = np.arange(_PENALTY_COUNT)
    held_out_losses = np.zeros(_PENALTY_COUNT)
    lines: list[dict[int, Host]] = []  # each member's, by penalty
    with delaying_forks(), CPU.limited_to(plan.threads), np.errstate(all="ignore"):
        for member in range(plan.config.members):
            rows_scored = rows.held_out[:, :member].any(axis=1).sum()
            if drops_losers and rows_scored >= _ENOUGH_ROWS:
                best_first = penalties[held_out_losses[penalties].argsort()]
                penalties = np.sort(best_first[:_FINALISTS])

            training = np.flatnonzero(rows.training[:, member])
            problem = _Problem(rows.x[training], y[training], rows.training[training, member], loss)
            solutions = problem.solve(penalties)
            lines.append(dict(zip(penalties.tolist(), solutions.transpose(1, 2, 0))))

            held_out = np.flatnonzero(rows.held_out[:, member])
            row_losses = _row_losses(solutions, rows.x[held_out], y[held_out], loss)
            held_out_losses[penalties] += row_losses @ rows.held_out[held_out, member]
    winner = penalties[np.nanargmin(held_out_losses[penalties])]
    best = np.stack([by_penalty[winner] for by_penalty in lines])
    return plan.data.pool.first((best[:, :-1], best[:, -1:]))


class _Problem:
    """One member's rows. Its solutions are (outputs, penalties, inputs + 1), with the bias last.

    Outputs come first because NumPy is slow to sum along a short last axis, as a softmax would.
    """

    def __init__(self, x: Host, y: Host, weight: Host, loss: Loss) -> None:
        self._row_shares = weight / weight.sum()
        self._centre = self._row_shares @ x
        self._x = x - self._centre
        self._y = y
        self._loss = loss
        self._curvature = _CURVATURES[loss.link]

    def solve(self, penalties: Host) -> Host:
        """`penalties` are sorted numbers of penalties."""
        variances, axes = _principal_axes(np.sqrt(self._row_shares)[:, None] * self._x)
        is_ridge = penalties < len(_RIDGE_PENALTIES)
        parts = []
        if is_ridge.any():
            parts.append(self._ridges(variances, axes, _RIDGE_PENALTIES[penalties[is_ridge]]))
        if not is_ridge.all():
            shares = _LASSO_PENALTIES[penalties[~is_ridge] - len(_RIDGE_PENALTIES)]
            parts.append(self._lassos(variances.max(), shares))
        lines = np.concatenate(parts, axis=1)
        lines[..., -1] -= lines[..., :-1] @ self._centre  # The bias undoes the centring.
        return lines

    def _ridges(self, variances: Host, axes: Host, penalties: Host) -> Host:
        """Along the principal axes, each weight can take a step of its own size."""
        factors = (variances / (variances + penalties[:, None])).astype(np.float32)

        def shrink(weights: Host) -> Host:
            return np.asarray(weights * factors)

        lines = self._descend(self._x @ axes, variances, len(penalties), shrink)
        return np.concatenate([lines[..., :-1] @ axes.T, lines[..., -1:]], axis=2)

    def _lassos(self, variance: float, shares: Host) -> Host:
        strongest = abs((self._row_shares * self._x.T) @ np.nan_to_num(self._y)).max()
        thresholds = (strongest * shares[:, None] / (self._curvature * variance)).astype(np.float32)

        def soft_threshold(weights: Host) -> Host:
            return np.asarray(weights - weights.clip(-thresholds, thresholds))

        return self._descend(self._x, variance, len(shares), soft_threshold)

    def _descend(
        self, x: Host, variances: Host | float, penalties: int, shrink: Callable[[Host], Host]
    ) -> Host:
        """Proximal descent with momentum, or FISTA (Beck and Teboulle, 2009)."""
        x = _with_ones(x)
        y = _repeated(self._y, penalties)
        outputs = self._y.shape[1]
        row_shares = self._row_shares.astype(np.float32)
        rates = np.full(x.shape[1], 1 / self._curvature, np.float32)
        rates[:-1] /= variances
        lines = lookahead = np.zeros((outputs, penalties, len(rates)), np.float32)
        previous_z = np.zeros(1, np.float32)
        for step in range(_MOST_STEPS):
            z = np.tensordot(lookahead, x.T, 1)
            if np.linalg.norm(z - previous_z) < _TOLERANCE * np.linalg.norm(z):
                break
            d_z = self._loss.slope(z.reshape(outputs, -1).T, y, CPU.xp).T.reshape(z.shape)
            moved = lookahead - rates * np.tensordot(row_shares * d_z, x, 1)
            moved[..., :-1] = shrink(moved[..., :-1])
            lookahead = moved + step / (step + 3) * (moved - lines)
            lines = moved
            previous_z = z
        return lines


def _row_losses(lines: Host, x: Host, y: Host, loss: Loss) -> Host:
    """As (penalties, rows)."""
    z = np.tensordot(lines, _with_ones(x).T, 1)
    outputs, penalties, rows = z.shape
    losses = loss.value(z.reshape(outputs, -1).T, _repeated(y, penalties), CPU.xp)
    return np.asarray(losses.reshape(penalties, rows))


def _principal_axes(x: Host) -> tuple[Host, Host]:
    """The sum of squares along each axis, and the axes as columns. An SVD would be much slower."""
    is_wide = x.shape[1] > len(x)
    squares, vectors = np.linalg.eigh(x @ x.T if is_wide else x.T @ x)
    squares = np.maximum(squares, _LEAST_VARIANCE)
    axes = x.T @ vectors / np.sqrt(squares) if is_wide else vectors
    return squares, axes


def _repeated(y: Host, times: int) -> Host:
    """`y` once for each penalty, in the memory order that the outputs have."""
    return np.tile(np.ascontiguousarray(y.T, np.float32), times).T


def _with_ones(x: Host) -> Host:
    return np.column_stack([x, np.ones(len(x))]).astype(np.float32)


def _gathered(plan: Plan) -> _Rows:
    """The rows of all processes, on the host, thinned to as many as can be solved for quickly."""
    data, pool = plan.data, plan.data.pool
    rng = pool.generator(plan.config.seed)

    def rows_of(source: Source, training: list[Host], held_out: list[Host]) -> list[_Rows]:
        rows = np.unique(np.concatenate([*training, *held_out]))
        rows = pool.choose(rows, plan.config.solved_rows, rng)
        weight = source.weights(rows).astype(float)

        def weights_in(by_member: list[Host]) -> Host:
            is_member_row = np.stack([np.isin(rows, wanted) for wanted in by_member], axis=1)
            return np.asarray(weight * is_member_row)

        x = to_host(source.inputs(rows)).astype(float)
        return pool.gather(_Rows(x, source.y[rows], weights_in(training), weights_in(held_out)))

    if data.validation_set:
        no_rows = [rows[:0] for rows in data.held_out_rows]
        parts = rows_of(plan.source, data.training_rows, no_rows)
        parts += rows_of(Source(data.validation_set, CPU), no_rows, data.held_out_rows)
    else:
        parts = rows_of(plan.source, data.training_rows, data.held_out_rows)
    return _Rows(*map(np.concatenate, zip(*parts)))
