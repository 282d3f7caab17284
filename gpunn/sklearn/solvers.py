"""scikit-learn's solvers, on gpunn's engines: its row order, rates and rules for stopping."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import scipy.optimize
from sklearn.exceptions import ConvergenceWarning

from gpunn.arrays import Host
from gpunn.engines.base import ABSENT, Engine, Stacked
from gpunn.errors import DivergenceError
from gpunn.network.step import TrainingStep
from gpunn.training.divergence import DivergenceWatch
from gpunn.training.loop import Course, run_epochs
from gpunn.training.source import Source

_SMALLEST_RATE = 1e-6  # where the adaptive schedule gives up


@dataclass
class Resumable:
    """What `partial_fit` carries from call to call, as plain data that pickles."""

    state: Stacked = field(default_factory=dict)
    steps: int = 0
    slowdown: float = 1.0  # kept apart from learning_rate_init, so that changing that works


@dataclass(frozen=True)
class Problem:
    engine: Engine
    step: TrainingStep
    source: Source
    rows: Host  # to train on
    watch: DivergenceWatch
    alpha: float
    loss_divisor: int  # scikit-learn reports squared error as a mean over outputs

    def reported_loss(self, totals: dict[str, Host]) -> Host:
        """scikit-learn's loss, penalty included, for batches with these totals."""
        weight = np.where(totals["weight"] > 0, totals["weight"], 1)
        penalty = 0.5 * self.alpha * totals.get("squares", 0) / weight
        loss: Host = (totals["loss"] / self.loss_divisor + penalty) / weight
        return loss

    def batches(self, rows: Host) -> Host:
        """`rows` as an order for one member."""
        batch = self.engine.job.batch
        order = np.full(-(-len(rows) // batch) * batch, ABSENT, np.int32)
        order[: len(rows)] = rows
        return order.reshape(1, -1, batch)


class Descent:
    """SGD or Adam. It is the loop's observer, and writes the estimator's fitted attributes."""

    needs_each_epoch = True

    def __init__(
        self, estimator: Any, problem: Problem, validate: Callable[[Stacked], float] | None
    ) -> None:
        self._estimator, self._problem, self._validate = estimator, problem, validate
        self._resumable: Resumable = estimator._resumable
        self._order = problem.rows
        self._sizes = (problem.batches(problem.rows)[0] != ABSENT).sum(axis=1)
        self._has_converged = False
        self.best: Stacked | None = None  # on the validation rows

    def solve(self, steps_per_call: int, *, incremental: bool) -> None:
        estimator, problem = self._estimator, self._problem
        seeds = np.zeros(1, np.uint32)
        if estimator.dropout:
            seeds[0] = estimator._random_state.randint(2**31)
        course = Course(
            1 if incremental else estimator.max_iter,
            len(self._sizes),
            self._next_order,
            lambda steps: np.full(len(steps), self._rate),
            seeds,
            steps_per_call,
            first_step=self._resumable.steps,
        )
        estimator.n_iter_ = 0
        run_epochs(problem.engine, problem.source, course, problem.watch, self)
        if not (incremental or self._has_converged):
            message = (
                f"Stochastic Optimizer: Maximum iterations ({estimator.max_iter}) reached before "
                "the loss settled. Raise max_iter to train for longer."
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=2)

    def steps_ended(self, count: int) -> None:
        self._resumable.steps += count

    def epochs_ended(self, totals: dict[str, Host], rates: Host) -> bool:
        estimator, rows = self._estimator, len(self._order)
        estimator.n_iter_ += 1
        estimator.t_ += rows
        estimator.loss_ = float((self._problem.reported_loss(totals) * self._sizes).sum() / rows)
        estimator.loss_curve_.append(estimator.loss_)
        self._say(f"Iteration {estimator.n_iter_}, loss = {estimator.loss_:.8f}")
        has_stalled = self._gain() < estimator.tol
        estimator._no_improvement_count = has_stalled * (estimator._no_improvement_count + 1)

        schedule = estimator.learning_rate if estimator.solver == "sgd" else "constant"
        if schedule == "invscaling":
            self._resumable.slowdown = (estimator.t_ + 1) ** estimator.power_t
        if estimator._no_improvement_count <= estimator.n_iter_no_change:
            return False
        stalled = f"No gain of tol={estimator.tol} in {estimator.n_iter_no_change} epochs."
        if schedule == "adaptive" and self._rate > _SMALLEST_RATE:
            self._resumable.slowdown *= 5
            estimator._no_improvement_count = 0
            self._say(f"{stalled} The learning rate is now {self._rate:g}.")
            return False
        self._say(f"{stalled} Stopping.")
        self._has_converged = True
        return True

    @property
    def _rate(self) -> float:
        return float(self._estimator.learning_rate_init / self._resumable.slowdown)

    def _next_order(self, epochs: int) -> Host:
        if self._estimator.shuffle:  # each epoch shuffles the last one's order
            self._order = self._order[self._estimator._random_state.permutation(len(self._order))]
        return self._problem.batches(self._order)

    def _gain(self) -> float:
        """How much better this epoch is than the best so far, which it may then become."""
        estimator, engine = self._estimator, self._problem.engine
        if self._validate is None:
            gain = estimator.best_loss_ - estimator.loss_
            estimator.best_loss_ = min(estimator.best_loss_, estimator.loss_)
            return float(gain)
        parameters = engine.read(engine.job.parameters)
        self._problem.watch.check_weights(parameters)
        estimator.validation_scores_.append(score := self._validate(parameters))
        self._say(f"Validation score: {score:f}")
        gain = score - estimator.best_validation_score_
        if gain > 0:
            estimator.best_validation_score_, self.best = score, parameters
        return float(gain)

    def _say(self, message: str) -> None:
        if self._estimator.verbose:
            print(message)


def solve_lbfgs(estimator: Any, problem: Problem) -> None:
    """SciPy's L-BFGS on the gradient over all rows. The result is left in the engine."""
    engine, start = problem.engine, problem.engine.job.parameters
    order, key = problem.batches(problem.rows), np.zeros((1, 1), np.uint32)
    ends = np.cumsum([array.size for array in start.values()])

    def unpack(vector: Host) -> Stacked:
        parts = np.split(vector, ends[:-1])
        return {name: part.reshape(start[name].shape) for name, part in zip(start, parts)}

    def objective(vector: Host) -> tuple[float, Host]:
        engine.write(parameters := unpack(vector))
        sums: Stacked = {}
        for batch in range(order.shape[1]):
            part = engine.gradients(*problem.source.fetch(order[:, batch : batch + 1]), key)
            sums = {name: sums.get(name, 0) + array for name, array in part.items()}
        state = {"l2": problem.alpha}
        slopes = [problem.step.objective_gradient(n, parameters, state, sums, np) for n in start]
        return problem.reported_loss(sums).item(), np.concatenate(slopes, axis=None)

    def report(intermediate_result: Any) -> None:
        if estimator.verbose:
            print(f"L-BFGS loss = {intermediate_result.fun:.8f}")

    limits = {"maxfun": estimator.max_fun, "maxiter": estimator.max_iter, "gtol": estimator.tol}
    first = np.concatenate(list(start.values()), axis=None)
    with np.errstate(all="ignore"):
        result = scipy.optimize.minimize(
            objective, first, method="L-BFGS-B", jac=True, options=limits, callback=report
        )
    engine.write(unpack(result.x))
    estimator.n_iter_, estimator.loss_ = min(result.nit, estimator.max_iter), float(result.fun)
    if not (np.isfinite(result.fun) and np.isfinite(result.x).all()):
        raise DivergenceError("L-BFGS diverged: the loss is no longer a finite number.")
    if result.status:
        message = f"lbfgs failed to converge: {result.message}. Raise max_iter, or scale the data."
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
