"""Recipes: named values for `Config`. Any keyword of `train` overrides its part of one."""

import math
from collections.abc import Callable
from typing import Any

from gpunn.network.activations import Mish, ReLU, Sigmoid
from gpunn.network.optimizers import SGD, Adam
from gpunn.network.schedules import Constant, Cyclic
from gpunn.tables.tasks import Task

Values = dict[str, Any]


def plain(task: Task, rows: int) -> Values:
    return {
        "hidden": (100,),
        "activation": ReLU(),
        "optimizer": Adam(),
        "learning_rate": 1e-3,
        "schedule": Constant(),
        "epochs": 200,
        "batch_size": 200,
        "weight_decay": 0.0,
        "dropout": 0.0,
        "validation": 0.0,
        "members": 1,
        "dtype": "float32",
        "shares_two_classes": True,
    }


def classic(task: Task, rows: int) -> Values:
    return plain(task, rows) | {
        "hidden": (5,),
        "activation": Sigmoid(),
        "layout": {"starts": ("uniform", "uniform")},
        "optimizer": SGD(),
        "learning_rate": 0.3,
        "epochs": 5000,
        "batch_size": rows,
        "shares_two_classes": False,
        "squashes_outputs": True,
        "sums_loss": True,
    }


def tabular(task: Task, rows: int) -> Values:
    """After RealMLP-TD-S (Holzmüller, Grinsztajn and Steinwart, 2024)."""
    epochs = max(2, min(256, round(12_000 / math.sqrt(rows))))
    return plain(task, rows) | {
        "hidden": (256, 256, 256),
        "activation": Mish(),
        "layout": {"starts": ("normal", "zero"), "scales_inputs": True, "has_own_rates": True},
        "optimizer": Adam(beta2=0.95),
        "learning_rate": (0.07 if task == "regression" else 0.04) / 16,
        "schedule": Cyclic(),
        "epochs": epochs,
        "batch_size": 256,
        "weight_decay": 0.3,
        "dropout": 0.1,
        "validation": min(0.2, 50_000 / rows),
        "averaging": 40 / epochs,
        "refits": rows < 500,
        "shares_two_classes": False,
        "encodes": True,
        "calibrates": True,
    }


RECIPES: dict[str, Callable[[Task, int], Values]] = {
    "tabular": tabular,
    "plain": plain,
    "classic": classic,
}
