"""Recipes: named values for `Config`. Any keyword of `train` overrides its part of one."""

import math
from collections.abc import Callable
from typing import Any

from gpunn.network.activations import GELU, Mish, ReLU, Sigmoid
from gpunn.network.optimizers import SGD, Adam
from gpunn.network.schedules import Constant, Cosine, Cyclic
from gpunn.tables.split import FOLDS
from gpunn.tables.tasks import Task

Values = dict[str, Any]
_MOST_HELD = 50_000
_FOR_INTERVALS = 20  # held-out rows, which support a coverage of 95%
_VAST = 2_000_000  # rows; with more, each member's own row order takes too much memory
_MANY_SPARSE_INPUTS, _SPARSE_WEIGHTS, _SPARSE_EPOCHS = 2000, 2**20, 30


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
        "input_penalty": 0.0,
        "validation": 0.0,
        "members": 1,
        "dtype": "float32",
        "shares_two_classes": True,
    }


def classic(task: Task, rows: int) -> Values:
    return plain(task, rows) | {
        "hidden": (5,),
        "activation": Sigmoid(),
        "inits": ("uniform", "uniform"),
        "optimizer": SGD(),
        "learning_rate": 0.3,
        "epochs": 5000,
        "batch_size": rows,
        "shares_two_classes": False,
        "squashes_outputs": True,
        "sums_loss": True,
        "rescales_inputs": True,
    }


def classic_rate(rows: int, width: int, outputs: int) -> float:
    """The loss is a sum, so on a larger job than the published one, 0.3 would overshoot."""
    if rows * width * outputs <= 120 * 5 * 3:
        return 0.3
    return min(0.3, 15 / rows * min(1, 5 / width))


def tabular(task: Task, rows: int) -> Values:
    """An ensemble of small networks, each after RealMLP-TD-S (Holzmüller and others, 2024)."""
    epochs = _epochs(rows)
    return _for_tables(task, rows) | {
        "hidden": (96 if rows <= _VAST else 192,) * 3,
        "activation": Mish(),
        "inits": ("normal", "zero"),
        "multiplies_inputs": True,
        "has_own_rates": True,
        "learning_rate": 0.004 if task == "regression" else 0.0025,
        "weight_decay": 0.2,
        "dropout": 0.1,
        "averaging": 40 / epochs,
        "squashes_inputs": True,
        "refits": rows < 500,
    }


def smooth(task: Task, rows: int) -> Values:
    """For functions with little noise, which nothing should hold back from a close fit."""
    return _for_tables(task, rows) | {
        "hidden": (96, 96, 96),
        "activation": GELU(),
        "optimizer": Adam(),
        "learning_rate": 0.005,
        "schedule": Cosine(),
        "epochs": 8 * _epochs(rows),
        "batch_size": 64,
        "members": 2,
        "validation": min(max(0.1, _FOR_INTERVALS / rows), 0.25, _MOST_HELD / rows),
        "rival_decay": 0.05,
        "stalls": False,
    }


def linear(task: Task, rows: int) -> Values:
    return _for_tables(task, rows) | {
        "hidden": (),
        "inits": ("glorot", "zero"),
        "learning_rate": 0.02,
    }


def for_sparse(values: Values, rows: int, inputs: int) -> Values:
    """Changes for a great many inputs, nearly all 0. A step then costs what its optimizer does,
    a pass over the first layer, however few its rows."""
    if inputs < _MANY_SPARSE_INPUTS or not values.get("encodes"):
        return {}
    first = max(16, _SPARSE_WEIGHTS // inputs // 16 * 16)
    hidden = [min(first, width) for width in values["hidden"][:1]] + list(values["hidden"][1:])
    epochs = min(values["epochs"], _SPARSE_EPOCHS)
    return {
        "hidden": tuple(hidden),
        # Own rates go by fan-in, and multipliers would only learn rare inputs by heart.
        "has_own_rates": False,
        "multiplies_inputs": False,
        "batch_size": max(values["batch_size"], min(256, rows // 8)),
        "epochs": epochs,
        "averaging": min(1, values.get("averaging", 1) * values["epochs"] / epochs),
    }


def _for_tables(task: Task, rows: int) -> Values:
    return plain(task, rows) | {
        "optimizer": Adam(beta2=0.95),
        "schedule": Cyclic(),
        "epochs": _epochs(rows),
        "batch_size": 64 if rows < 1500 else 128 if rows < 8000 else 256,
        "members": FOLDS if rows <= _VAST else 2,
        "validation": min(1 / FOLDS, _MOST_HELD / rows),
        "shares_two_classes": False,
        "encodes": True,
        "calibrates": True,
        "stalls": True,
        "least_epochs": round(_epochs(rows) / 5),  # where its second cycle ends
    }


def _epochs(rows: int) -> int:
    most = min(256, max(128, 64_000 // rows))  # a tiny table has few steps in an epoch
    return max(2, min(most, round(6000 / math.sqrt(rows))))


RECIPES: dict[str, Callable[[Task, int], Values]] = {
    "tabular": tabular,
    "smooth": smooth,
    "linear": linear,
    "plain": plain,
    "classic": classic,
}
RACED = ["tabular", "smooth", "linear"]  # by "auto", which is the first if there is no race
