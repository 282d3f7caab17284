"""scikit-learn's SGD and Adam on gpunn's engines: its row order, rates and rules for stopping."""

from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from gpunn.backend.device import Host, to_host
from gpunn.errors import DivergenceError, warn
from gpunn.interface import Array, Namespace
from gpunn.network.dropout import step_key
from gpunn.nn.learner_state import LearnerState
from gpunn.training.dataset import Examples
from gpunn.training.divergence import all_finite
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
    """Gives a `Config` its schedule, row order and scorer, and writes the fitted attributes."""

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

    def solve(self, trainer: Trainer) -> None:
        """Run a trainer whose `Config` uses this object."""
        estimator, solver, names = self._estimator, self._solver, trainer.plan.step.optimizer_shapes
        self._begin(validates=bool(trainer.validation))
        estimator.loss_curve_ = list(estimator.loss_curve_)  # a fit that fails leaves the old one
        trainer.run(lambda: self._after_epoch(trainer.last_totals, trainer.plan.batches.size))
        if unused := self._before_epoch.get(estimator.n_iter_):  # a GPU's order is made ahead
            estimator._random_state.set_state(unused)
        estimator._solver = solver | {
            "variables": trainer.engine.read(names),
            "steps": trainer.state.step,
        }
        if not self._has_converged:
            message = (
                f"Stochastic Optimizer: Maximum iterations ({estimator.max_iter}) reached before "
                "the loss settled. Raise max_iter to train for longer."
            )
            warn(message, ConvergenceWarning)

    def take_one_epoch(self, learner: LearnerState, examples: Examples, batch: int) -> None:
        """All state comes from the estimator, and goes back only if every step succeeds."""
        estimator, solver, step = self._estimator, self._solver, learner.step
        self._begin(validates=False)
        names = step.optimizer_shapes
        moments = {name: array[0] for name, array in solver["variables"].items()}
        if moments.keys() != names.keys():  # the solver is new, or has been changed
            moments = {name: np.zeros(shape) for name, shape in names.items()}
        learner.write(step.network.named(estimator._weights(learner.dtype)) | moments)
        seed = estimator._random_state.randint(2**31) if estimator.dropout else 0
        rows, rate = self.next_rows(0, 0), estimator.learning_rate_init / solver["slowdown"]
        log = []
        for number, start in enumerate(range(0, len(rows), batch), solver["steps"]):
            # Within a batch, the order of rows changes nothing but rounding.
            picked = rows[start : start + batch] if batch < len(rows) else slice(None)
            weight = None if examples.weight is None else examples.weight[picked, None]
            key = step_key(seed, number)
            log.append(
                learner.take_step(examples.table[picked], examples.y[picked], weight, rate, key)
            )
        totals = np.array([to_host(entry) for entry in log], float)
        variables = learner.read([*step.network.parameters, *names])
        if not all_finite([totals, *(variables[name] for name in step.network.parameters)]):
            raise DivergenceError("Training diverged: the loss or a weight is no longer finite.")
        estimator.coefs_, estimator.intercepts_ = map(list, zip(*step.network.weights(variables)))
        moments = {name: variables[name][None] for name in names}
        self._after_epoch(dict(zip(("loss", "weight", "squares"), totals.T[:-1])), batch)
        estimator._solver = solver | {"variables": moments, "steps": solver["steps"] + len(log)}

    def _begin(self, *, validates: bool) -> None:
        estimator = self._estimator
        # An earlier best score was on other rows, and would shut this run's weights out.
        if validates or getattr(estimator, "best_loss_", None) is None:
            estimator._no_improvement_count = 0
            estimator.best_loss_ = None if validates else np.inf
            estimator.best_validation_score_ = -np.inf if validates else None
        estimator.loss_curve_ = getattr(estimator, "loss_curve_", [])
        scores = list(getattr(estimator, "validation_scores_", None) or [])
        estimator.validation_scores_, estimator.n_iter_ = scores if validates else None, 0

    def next_rows(self, member: int, epoch: int) -> Host:
        if self._estimator.shuffle:  # each epoch shuffles the last one's order
            self._before_epoch = {epoch: self._estimator._random_state.get_state()} if epoch else {}
            self._rows = self._rows[self._estimator._random_state.permutation(len(self._rows))]
        return self._rows

    def score(self, z: Host, y: Host, weight: Host) -> float:
        estimator, score = self._estimator, self._estimator._validation_score(z, y, weight)
        estimator.validation_scores_.append(score)
        self._gain = score - estimator.best_validation_score_
        estimator.best_validation_score_ = max(estimator.best_validation_score_, score)
        return -score if self._gain > 0 else np.inf  # the earliest wins a tie

    def _after_epoch(self, totals: dict[str, Host], size: int) -> bool:
        estimator, rows = self._estimator, len(self._rows)
        sizes = np.minimum(size, rows - np.arange(0, rows, size))
        estimator.n_iter_ += 1
        estimator.t_ += rows
        estimator.loss_ = float((reported_loss(estimator, totals) * sizes).sum() / rows)
        estimator.loss_curve_.append(estimator.loss_)
        self._say(f"Iteration {estimator.n_iter_}, loss = {estimator.loss_:.8f}")
        if estimator.validation_scores_ is not None:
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
