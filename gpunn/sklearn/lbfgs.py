"""SciPy's L-BFGS, on the gradient over all rows."""

from typing import Any

import numpy as np
import scipy.optimize
from sklearn.exceptions import ConvergenceWarning

from gpunn.backend.device import Host
from gpunn.engines.base import Stacked
from gpunn.errors import DivergenceError, warn
from gpunn.sklearn.descent import reported_loss
from gpunn.training.order import in_batches
from gpunn.training.trainer import Trainer


@np.errstate(all="ignore")
def solve_lbfgs(estimator: Any, trainer: Trainer) -> None:
    """The result is left in the trainer's engine."""
    engine, step, start = trainer.engine, trainer.plan.step, trainer.engine.job.parameters
    order = in_batches(trainer.data.training_rows, engine.job.batch)
    key = np.zeros((1, 1), np.uint32)

    def unpack(vector: Host) -> Stacked:
        parts = np.split(vector, np.cumsum([array.size for array in start.values()])[:-1])
        return {name: part.reshape(start[name].shape) for name, part in zip(start, parts)}

    def objective(vector: Host) -> tuple[float, Host]:
        engine.write(parameters := unpack(vector))
        sums: Stacked = {}
        for batch in range(order.shape[1]):
            part = engine.gradients(*trainer.plan.source.fetch(order[:, batch : batch + 1]), key)
            sums = {name: sums.get(name, 0) + array for name, array in part.items()}
        variables = parameters | {"l2": estimator.alpha}
        slopes = [step.objective_gradient(name, variables, sums, np) for name in start]
        return reported_loss(estimator, sums).item(), np.concatenate(slopes, axis=None)

    def report(intermediate_result: Any) -> None:
        if estimator.verbose:
            print(f"L-BFGS loss = {intermediate_result.fun:.8f}")

    limits = {"maxfun": estimator.max_fun, "maxiter": estimator.max_iter, "gtol": estimator.tol}
    first = np.concatenate(list(start.values()), axis=None)
    result = scipy.optimize.minimize(
        objective, first, method="L-BFGS-B", jac=True, options=limits, callback=report
    )
    engine.write(unpack(result.x))
    estimator.n_iter_, estimator.loss_ = min(result.nit, estimator.max_iter), float(result.fun)
    if not (np.isfinite(result.fun) and np.isfinite(result.x).all()):
        raise DivergenceError("L-BFGS diverged: the loss is no longer a finite number.")
    if result.status:
        message = f"lbfgs failed to converge: {result.message}. Raise max_iter, or scale the data."
        warn(message, ConvergenceWarning)
