"""Scoring each member on its held-out rows."""

from collections.abc import Callable

import numpy as np

from gpunn.backend.device import CPU, Host
from gpunn.engines.base import Engine
from gpunn.errors import InputError
from gpunn.network import metrics
from gpunn.network.epoch import BEST, CERTAINTY_PENALTY, TEMPERATURES
from gpunn.network.links import predictions
from gpunn.network.step import as_targets
from gpunn.network.training_aids import without_aids
from gpunn.tables.targets import Targets
from gpunn.training.config import Config, Scorer
from gpunn.training.order import in_batches
from gpunn.training.plan import Plan
from gpunn.training.source import Source

POOLED_ROWS = 2**18  # At most about so many held-out rows are collected from several processes.
TEMPERATURE_GRID = 2 ** (np.arange(-2, 5) / 2)
_FINER_GRID = 2 ** (np.arange(-3, 4) / 6)  # It multiplies the best temperature of the first grid.


class Validation:
    def __init__(self, plan: Plan, engine: Engine) -> None:
        self._plan = plan
        self._engine = engine
        self._config = plan.config
        self._data = data = plan.data
        self.source = plan.source
        if data.validation_set:
            self.source = Source(data.validation_set, plan.device, plan.source.is_sparse)
        order = in_batches(data.held_out_rows, plan.batches.size)
        steps = self.source.steps_at_a_time(order.shape)
        self._orders = np.split(order, range(steps, order.shape[1], steps), axis=1)
        self._scorer = plan.config.scorer or _scorer_on_host(plan.config, data.targets)

    def evaluate(self) -> tuple[dict[str, Host], Host]:
        """Each member's figures for the history, and the temperature that gives its lowest loss."""
        config = self._config
        means = self._means()
        temperature = np.ones(config.members)
        if config.calibrates:
            means["loss"], temperature = _best_temperature(means, TEMPERATURE_GRID)
        if "squared_error" in means:
            means["error"] = means["rmse"] = np.sqrt(means["squared_error"])
        figures = {"validation_loss": means["loss"], "validation_error": means["error"]}
        if self._scorer:
            figures["validation_metric"] = self._scores(self._scorer, temperature)
        elif config.metric != "loss":
            figures["validation_metric"] = means[config.metric]
        return figures, temperature

    def calibrate(self) -> Host:
        """Refine the temperature of each member's best weights.

        This overwrites the engine's variables, so it can train no further.
        """
        engine = self._engine
        names = engine.job.parameters
        best = engine.read(BEST + name for name in names)
        engine.write({self._plan.candidate_prefix + name: best[BEST + name] for name in names})
        # Without this penalty, a few rows that are all right would ask for complete certainty.
        rows = self._data.pool.sum(np.array(list(map(len, self._data.held_out_rows)), float))
        engine.write({CERTAINTY_PENALTY: 1 / (rows[:, None, None] + 1)})
        _, rough = _best_temperature(self._means(), TEMPERATURE_GRID)
        finer = rough[:, None] * _FINER_GRID
        engine.write({name: finer[:, i, None, None] for i, name in enumerate(TEMPERATURES)})
        _, refined = _best_temperature(self._means(), finer)
        return refined

    def outputs(self, parameters: dict[str, Host], rows: Host) -> tuple[Host, Host, Host]:
        """One member's raw outputs for some held-out rows, with their targets and weights."""
        z = self.source.all_outputs(self._plan.network, without_aids(parameters), rows)
        return z, self.source.y[rows], self.source.weights(rows)

    def _means(self) -> dict[str, Host]:
        """The losses and metrics that the engine can add up row by row."""
        totals: dict[str, Host] = {}
        for order in self._orders:
            part = self._engine.evaluate(*self.source.fetch(order))
            totals = {name: totals.get(name, 0) + total for name, total in part.items()}
        totals = self._data.pool.sum_each(totals)
        means = {name: total / totals["weight"] for name, total in totals.items()}
        if "known" in totals:  # Some targets are missing, and metrics average over the others.
            for name in metrics.BY_ROW[self._data.targets.task]:
                means[name] = totals[name] / totals["known"]
        return means

    def _scores(self, scorer: Scorer, temperatures: Host) -> Host:
        data, prefix = self._data, self._plan.candidate_prefix
        names = self._engine.job.parameters
        stacked = self._engine.read(prefix + name for name in names)
        amounts = (data.validation_set or data.examples).amounts
        scores = []
        for member, rows in enumerate(data.held_out_rows):
            parameters = {name: stacked[prefix + name][member] for name in names}
            z, y, weight = self.outputs(parameters, rows)
            z = z / float(temperatures[member])
            if amounts is not None:
                y = amounts[rows]
            z, y, weight = data.pool.concatenate_within(z, y, weight, most=POOLED_ROWS)
            scores.append(scorer(z, y, weight) if np.isfinite(z).all() else np.inf)
        return np.array(scores)


def _scorer_on_host(config: Config, targets: Targets) -> Scorer | None:
    """For a metric that needs all the rows at once. The engine computes the other metrics."""
    metric = config.metric

    def score(z: Host, y: Host, weight: Host) -> float:
        predicted = predictions(z.astype(np.float64), config.loss.link, targets.task, CPU.xp)
        if targets.task == "regression":
            return _call(metric, y[:, 0] if targets.is_flat else y, targets.decode(predicted))
        y = as_targets(y.astype(np.float64), predicted, CPU.xp)
        if callable(metric):
            return _call(metric, y if np.isnan(y).any() else targets.decode(y), predicted)
        if metric == "auc":
            return 1 - metrics.auc(predicted, y, weight.astype(np.float64), CPU.xp)
        return metrics.balanced_error(predicted, y, weight, CPU.xp)

    return score if callable(metric) or metric in ("auc", "balanced_error") else None


def _call(metric: Callable[[Host, Host], float], y: Host, predicted: Host) -> float:
    score = float(metric(y, predicted))
    if np.isnan(score):
        raise InputError(f"metric gave NaN on {len(y):,} held-out rows. Make it give a number.")
    return score


def _best_temperature(means: dict[str, Host], temperatures: Host) -> tuple[Host, Host]:
    """Each member's lowest loss, and the temperature that gave it."""
    losses = np.stack([means[f"loss{index}"] for index in range(len(TEMPERATURES))], axis=1)
    lowest = np.arange(len(losses)), losses.argmin(axis=1)
    return losses[lowest], np.broadcast_to(temperatures, losses.shape)[lowest]
