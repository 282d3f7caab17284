"""Recipes: named sets of defaults. Any keyword of `train` overrides its part of one."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from gpunn.arrays import Host
from gpunn.network.activations import Activation, Mish, ReLU, Sigmoid
from gpunn.network.optimizers import SGD, Adam, Optimizer
from gpunn.network.schedules import Constant, Cyclic, Schedule
from gpunn.tables.tasks import Task

# Draws one layer's (W, b), given its fan-in, its fan-out and whether it is the last.
Start = Callable[[np.random.Generator, int, int, bool], tuple[Host, Host]]


@dataclass(frozen=True)
class Recipe:
    hidden: tuple[int, ...]
    activation: Activation
    start: Start
    optimizer: Optimizer
    learning_rate: float
    epochs: int
    batch_size: int
    schedule: Schedule = field(default_factory=Constant)
    weight_decay: float = 0.0
    dropout: float = 0.0
    averaging: float = 1.0  # each epoch's share in the running average of weights; 1 for none
    validation: float = 0.0
    is_classic: bool = False  # a sigmoid output layer, with squared error summed over rows
    is_tabular: bool = False  # encoded inputs, scaled targets, a rate per tensor, calibration

    def rate_ratios(self, sizes: tuple[int, ...]) -> dict[str, float]:
        """Each tensor's learning rate over that of a weight with fan-in 256."""
        if not self.is_tabular:
            return {}
        ratios = {"scale": 6 * 16.0}
        for depth, fan_in in enumerate(sizes[:-1]):
            ratios |= {f"weights{depth}": 16 / math.sqrt(fan_in), f"bias{depth}": 0.1 * 16}
        return ratios


def classic(task: Task, rows: int) -> Recipe:
    def start(rng: np.random.Generator, fan_in: int, fan_out: int, _: bool) -> tuple[Host, Host]:
        return rng.uniform(-1, 1, (fan_in, fan_out)), np.ones(fan_out)

    return Recipe((5,), Sigmoid(), start, SGD(), 0.3, 5000, batch_size=rows, is_classic=True)


def plain(task: Task, rows: int) -> Recipe:
    def start(rng: np.random.Generator, fan_in: int, fan_out: int, _: bool) -> tuple[Host, Host]:
        bound = math.sqrt(6 / (fan_in + fan_out))  # Glorot and Bengio (2010)
        return rng.uniform(-bound, bound, (fan_in, fan_out)), np.zeros(fan_out)

    return Recipe((100,), ReLU(), start, Adam(), 1e-3, epochs=200, batch_size=200)


def tabular(task: Task, rows: int) -> Recipe:
    """After RealMLP-TD-S (Holzmüller, Grinsztajn and Steinwart, 2024)."""

    def start(rng: np.random.Generator, fan_in: int, fan_out: int, last: bool) -> tuple[Host, Host]:
        if last:
            return np.zeros((fan_in, fan_out)), np.zeros(fan_out)
        weights = rng.standard_normal((fan_in, fan_out)) / math.sqrt(fan_in)
        return weights, rng.standard_normal(fan_out)

    epochs = max(2, min(256, round(12_000 / math.sqrt(rows))))
    return Recipe(
        hidden=(256, 256, 256),
        activation=Mish(),
        start=start,
        optimizer=Adam(beta2=0.95),
        learning_rate=(0.07 if task == "regression" else 0.04) / 16,
        epochs=epochs,
        batch_size=256,
        schedule=Cyclic(),
        weight_decay=0.3,
        dropout=0.1,
        validation=min(0.2, 50_000 / rows),
        is_tabular=True,
    )


RECIPES: dict[str, Callable[[Task, int], Recipe]] = {
    "tabular": tabular,
    "plain": plain,
    "classic": classic,
}
