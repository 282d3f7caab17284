"""scikit-learn's SGD and Adam on gpunn's trainer: its row order, rates and rules for stopping."""

import warnings
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from gpunn.backend.device import Host
from gpunn.interface import Array, Namespace
from gpunn.training.trainer import Trainer

_SMALLEST_RATE = 1e-6  # where the adaptive schedule gives up


def reported_loss(estimator: Any, totals: dict[str, Host]) -> Host:
    """scikit-learn's loss, penalty included, for batches with these totals."""
    weight = np.where(totals["weight"] > 0, totals["weight"], 1)
    penalty = 0.5 * estimator.alpha * totals.get("squares", 0) / weight
    outputs = estimator.n_outputs_ if estimator.out_activation_ == "identity" else 1
    loss: Host = (totals["loss"] / outputs + penalty) / weight
    return loss


class Descent:
    """The trainer's schedule, row order, judge and callback. It writes the fitted attributes."""

    def __init__(self, estimator: Any, rows: Host) -> None:
        self._estimator, self._rows = estimator, rows
        # What partial_fit carries from call to call. The slowdown is kept apart from
        # learning_rate_init, so that changing that works.
        self._solver = dict(
            getattr(estimator, "_solver", {"variables": {}, "steps": 0, "slowdown": 1})
        )
        self._gain, self._has_converged = 0.0, False
        self._before_epoch: dict[int, Any] = {}  # the random state, for the latest one shuffled

    def factor(self, t: Array, xp: Namespace) -> Array:
        return xp.ones_like(t) / self._solver["slowdown"]

    def solve(self, trainer: Trainer, *, incremental: bool) -> None:
        estimator, solver, names = self._estimator, self._solver, trainer.plan.step.optimizer_shapes
        # An earlier best score was on other rows, and would shut this run's weights out.
        if trainer.validation or getattr(estimator, "best_loss_", None) is None:
            estimator._no_improvement_count = 0
            estimator.best_loss_ = None if trainer.validation else np.inf
            estimator.best_validation_score_ = -np.inf if trainer.validation else None
        estimator.loss_curve_ = list(getattr(estimator, "loss_curve_", []))
        scores = list(getattr(estimator, "validation_scores_", None) or [])
        estimator.validation_scores_, estimator.n_iter_ = scores if trainer.validation else None, 0
        if trainer.validation:
            trainer.validation.judge = self._judge
        trainer.order.rows_for, trainer.state.step = self._next_rows, solver["steps"]
        trainer.logs_each_step = True
        if solver["variables"].keys() == names.keys():  # or else the solver has been changed
            trainer.engine.write(solver["variables"])

        trainer.run(lambda: self._after_epoch(trainer))
        if unused := self._before_epoch.get(estimator.n_iter_):  # a GPU's order is made ahead
            estimator._random_state.set_state(unused)
        estimator._solver = solver | {
            "variables": trainer.engine.read(names),
            "steps": trainer.state.step,
        }
        if not (incremental or self._has_converged):
            message = (
                f"Stochastic Optimizer: Maximum iterations ({estimator.max_iter}) reached before "
                "the loss settled. Raise max_iter to train for longer."
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=2)

    def _next_rows(self, member: int, epoch: int) -> Host:
        if self._estimator.shuffle:  # each epoch shuffles the last one's order
            self._before_epoch = {epoch: self._estimator._random_state.get_state()} if epoch else {}
            self._rows = self._rows[self._estimator._random_state.permutation(len(self._rows))]
        return self._rows

    def _judge(self, z: Host, y: Host, weight: Host) -> float:
        estimator, score = self._estimator, self._estimator._validation_score(z, y, weight)
        estimator.validation_scores_.append(score)
        self._gain = score - estimator.best_validation_score_
        estimator.best_validation_score_ = max(estimator.best_validation_score_, score)
        return -score if self._gain > 0 else np.inf  # the earliest wins a tie

    def _after_epoch(self, trainer: Trainer) -> bool:
        estimator, rows, size = self._estimator, len(self._rows), trainer.plan.batches.size
        sizes = np.minimum(size, rows - np.arange(0, rows, size))
        estimator.n_iter_ += 1
        estimator.t_ += rows
        estimator.loss_ = float(
            (reported_loss(estimator, trainer.last_totals) * sizes).sum() / rows
        )
        estimator.loss_curve_.append(estimator.loss_)
        self._say(f"Iteration {estimator.n_iter_}, loss = {estimator.loss_:.8f}")
        if trainer.validation:
            self._say(f"Validation score: {estimator.validation_scores_[-1]:f}")
        else:
            self._gain = estimator.best_loss_ - estimator.loss_
            estimator.best_loss_ = min(estimator.best_loss_, estimator.loss_)
        has_stalled = bool(self._gain < estimator.tol)
        estimator._no_improvement_count = has_stalled * (estimator._no_improvement_count + 1)

        schedule = estimator.learning_rate if estimator.solver == "sgd" else "constant"
        if schedule == "invscaling":
            self._solver["slowdown"] = (estimator.t_ + 1) ** estimator.power_t
        if estimator._no_improvement_count <= estimator.n_iter_no_change:
            return False
        rate = estimator.learning_rate_init / self._solver["slowdown"]
        self._has_converged = schedule != "adaptive" or rate <= _SMALLEST_RATE
        if not self._has_converged:
            self._solver["slowdown"] *= 5
            estimator._no_improvement_count = 0
        then = "Stopping." if self._has_converged else f"The learning rate is now {rate / 5:g}."
        self._say(f"No gain of tol={estimator.tol} in {estimator.n_iter_no_change} epochs. {then}")
        return self._has_converged

    def _say(self, message: str) -> None:
        if self._estimator.verbose:
            print(message)
