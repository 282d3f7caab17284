"""Scoring each member on its held-out rows."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from gpunn.backend.device import CPU, Host
from gpunn.engines.base import Engine
from gpunn.errors import InputError
from gpunn.network import metrics
from gpunn.network.epoch import BEST, TEMPERATURES
from gpunn.network.links import predictions
from gpunn.network.step import as_targets
from gpunn.network.training_aids import without_aids
from gpunn.training.config import Config
from gpunn.training.dataset import Dataset
from gpunn.training.order import in_batches
from gpunn.training.plan import Plan
from gpunn.training.source import Source
from gpunn.training.state import TEMPERATURE_GRID

# A score to minimise, from all of a member's held-out raw outputs, targets and weights.
Judge: TypeAlias = Callable[[Host, Host, Host], float]
POOLED_ROWS = 2**18  # of all ranks' held-out rows, if they must be judged together
_FINER = 2 ** (np.arange(-3, 4) / 6)


def judge_for(config: Config, data: Dataset) -> Judge | None:
    """None for a metric that is a sum over rows, which the engine computes."""
    targets, metric = data.targets, config.metric

    def judge(z: Host, y: Host, weight: Host) -> float:
        p = predictions(z.astype(np.float64), config.loss.link, targets.task, CPU.xp)
        if targets.task == "regression":
            return _called(metric, y[:, 0] if targets.is_flat else y, targets.decode(p))
        y = as_targets(y.astype(np.float64), p, CPU.xp)
        if callable(metric):
            return _called(metric, y if np.isnan(y).any() else targets.decode(y), p)
        if metric == "auc":
            return 1 - metrics.auc(p, y, weight.astype(np.float64), CPU.xp)
        return metrics.balanced_error(p, y, weight, CPU.xp)

    return judge if callable(metric) or metric in ("auc", "balanced_error") else None


def _called(metric: Callable[[Host, Host], float], y: Host, predicted: Host) -> float:
    if np.isnan(score := float(metric(y, predicted))):
        raise InputError(f"metric gave NaN on {len(y):,} held-out rows. Make it give a number.")
    return score


class Validation:
    def __init__(self, plan: Plan, engine: Engine) -> None:
        config, data = plan.config, plan.data
        self._config, self._data, self._plan, self._engine = config, data, plan, engine
        self.source = plan.source
        if data.pair:
            self.source = Source(data.pair, plan.device, plan.source.is_sparse)
        order = in_batches(data.held, plan.batches.size)
        steps = self.source.steps_at_a_time(order.shape)
        self._orders = np.split(order, range(steps, order.shape[1], steps), axis=1)
        self.judge = judge_for(config, data)

    def scores(self) -> tuple[dict[str, Host], Host]:
        """Each member's figures for the history, and the temperature of its lowest loss."""
        means, temperature = self._means(), np.ones(self._config.members)
        if self._config.calibrates:
            means["loss"], temperature = _lowest(means, TEMPERATURE_GRID)
        if "squared_error" in means:
            means["error"] = means["rmse"] = np.sqrt(means["squared_error"])
        scores = {"validation_loss": means["loss"], "validation_error": means["error"]}
        if self.judge:
            scores["validation_metric"] = self._judged(self.judge, temperature)
        elif self._config.metric != "loss":
            scores["validation_metric"] = means[self._config.metric]
        return scores, temperature

    def calibrate(self) -> Host:
        """Each best member's temperature, refined. The engine can train no further after this."""
        engine, names = self._engine, list(self._engine.job.parameters)
        best = engine.read(BEST + name for name in names)
        # A little doubt is left, or a few rows that are all right would ask for certainty.
        rows = self._data.ranks.sum(np.array([len(own) for own in self._data.held], float))
        engine.write({self._plan.judged + name: best[BEST + name] for name in names})
        engine.write({"doubt": 1 / (rows[:, None, None] + 1)})
        finer = _lowest(self._means(), TEMPERATURE_GRID)[1][:, None] * _FINER
        engine.write(dict(zip(TEMPERATURES, finer.T[:, :, None, None])))
        return _lowest(self._means(), finer)[1]

    def _means(self) -> dict[str, Host]:
        totals: dict[str, Host] = {}
        for order in self._orders:
            part = self._engine.evaluate(*self.source.fetch(order))
            totals = {name: totals.get(name, 0) + total for name, total in part.items()}
        totals = self._data.ranks.sum_each(totals)
        cells, of_cells = (
            totals.get("known", totals["weight"]),
            metrics.BY_ROW[self._data.targets.task],
        )
        return {
            name: total / (cells if name in of_cells else totals["weight"])
            for name, total in totals.items()
        }

    def outputs(self, parameters: dict[str, Host], rows: Host) -> tuple[Host, Host, Host]:
        """One member's raw outputs for some held-out rows, with their targets and weights."""
        z = self.source.all_outputs(self._plan.network, without_aids(parameters), rows)
        return z, self.source.y[rows], self.source.weights(rows)

    def _judged(self, judge: Judge, temperatures: Host) -> Host:
        names, prefix, data = self._engine.job.parameters, self._plan.judged, self._data
        stacked, scores = self._engine.read(prefix + name for name in names), []
        amounts = (data.pair or data.examples).amounts
        for member, rows in enumerate(data.held):
            z, y, weight = self.outputs({n: stacked[prefix + n][member] for n in names}, rows)
            own = z / float(temperatures[member]), y if amounts is None else amounts[rows], weight
            z, y, weight = data.ranks.pooled(*own, most=POOLED_ROWS)
            scores.append(judge(z, y, weight) if np.isfinite(z).all() else np.inf)
        return np.array(scores)


def _lowest(means: dict[str, Host], temperatures: Host) -> tuple[Host, Host]:
    losses = np.stack([means[f"loss{index}"] for index in range(len(TEMPERATURES))], axis=1)
    members, lowest = np.arange(len(losses)), losses.argmin(axis=1)
    return losses[members, lowest], np.broadcast_to(temperatures, losses.shape)[members, lowest]
