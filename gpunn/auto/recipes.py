"""Recipes: named sets of values for `Config`. A keyword of `train` overrides its part of one.

Four values are not fields of `Config`. `resolve` turns them into fields:

- "validation" is the share of rows to hold out, as in `train`.
- "one_output_for_two_classes" chooses the binary cross-entropy for two classes.
- "sigmoid_outputs" takes the squared error after a sigmoid.
- "member_decays" gives each member its own weight decay, so that held-out rows can choose.
"""

import math
from collections.abc import Callable
from typing import Any

from gpunn.network.activations import GELU, Mish, ReLU, Sigmoid
from gpunn.network.optimizers import SGD, Adam
from gpunn.network.schedules import Constant, Cosine, Cyclic
from gpunn.tables.split import FOLDS
from gpunn.tables.tasks import Task

Values = dict[str, Any]
MOST_HELD_OUT_ROWS = 50_000
_ROWS_FOR_INTERVALS = 20  # So many held-out rows support a coverage of 95%.
_HUGE_TABLE_ROWS = 2_000_000  # With more, eight members' row orders would take too much memory.
_SMALL_TABLE_ROWS = 500  # With fewer, a single network cannot spare rows for validation.
_MANY_SPARSE_INPUTS = 2000
_SPARSE_WEIGHTS = 2**20  # in the first layer
_SPARSE_EPOCHS = 30


def plain(task: Task, rows: int) -> Values:
    return {
        "hidden": (100,),
        "activation": ReLU(),
        "optimizer": Adam(),
        "learning_rate": 1e-3,
        "schedule": Constant(),
        "epochs": 200,
        "batch_size": 200,
        "validation": 0.0,
        "members": 1,
        "dtype": "float32",
        "one_output_for_two_classes": True,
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
        "one_output_for_two_classes": False,
        "sigmoid_outputs": True,
        "sums_loss": True,
        "rescales_inputs": True,
    }


def classic_rate(rows: int, width: int, outputs: int) -> float:
    """The rate of 0.3 is for 120 rows, 5 hidden units and 3 outputs.

    The loss is a sum, so on a larger job that rate would overshoot.
    """
    if rows * width * outputs <= 120 * 5 * 3:
        return 0.3
    return min(0.3, 15 / rows * min(1, 5 / width))


def tabular(task: Task, rows: int) -> Values:
    """An ensemble of small networks, each after RealMLP-TD-S (Holzmüller and others, 2024)."""
    return _for_tables(task, rows) | {
        "hidden": (96, 96, 96) if rows <= _HUGE_TABLE_ROWS else (192, 192, 192),
        "activation": Mish(),
        "inits": ("normal", "zero"),
        "multiplies_inputs": True,
        "has_rate_ratios": True,
        "learning_rate": 0.004 if task == "regression" else 0.0025,
        "weight_decay": 0.2,
        "dropout": 0.1,
        "ema_rate": 40 / _epochs(rows),
        "squashes_inputs": True,
        "refits": rows < _SMALL_TABLE_ROWS,
    }


def smooth(task: Task, rows: int) -> Values:
    """For functions with little noise, which nothing should hold back from a close fit."""
    held_out_share = max(0.1, _ROWS_FOR_INTERVALS / rows)
    return _for_tables(task, rows) | {
        "hidden": (96, 96, 96),
        "activation": GELU(),
        "optimizer": Adam(),
        "learning_rate": 0.005,
        "schedule": Cosine(),
        "epochs": 8 * _epochs(rows),
        "batch_size": 64,
        "members": 2,
        "member_decays": (0.0, 0.05),  # Decay helps with noise, but blurs fine detail.
        "validation": min(held_out_share, 0.25, MOST_HELD_OUT_ROWS / rows),
        "stops_on_plateau": False,
    }


def linear(task: Task, rows: int) -> Values:
    return _for_tables(task, rows) | {
        "hidden": (),
        "inits": ("glorot", "zero"),
        "learning_rate": 0.02,
    }


def for_sparse(values: Values, rows: int, inputs: int) -> Values:
    """Changes to a recipe for a great many inputs that are nearly all 0.

    Each step's optimizer goes over the whole first layer, however few rows the batch has. So that
    layer is made narrow, and the steps few.
    """
    if inputs < _MANY_SPARSE_INPUTS or not values.get("encodes"):
        return {}
    hidden = list(values["hidden"])
    if hidden:
        affordable = _SPARSE_WEIGHTS // inputs // 16 * 16
        hidden[0] = min(hidden[0], max(16, affordable))
    epochs = min(values["epochs"], _SPARSE_EPOCHS)
    return {
        "hidden": tuple(hidden),
        "has_rate_ratios": False,  # They go by the number of inputs, of which a row uses few.
        "multiplies_inputs": False,  # Multipliers would only memorise rare inputs.
        "batch_size": max(values["batch_size"], min(256, rows // 8)),
        "epochs": epochs,
        "ema_rate": min(1, values.get("ema_rate", 1) * values["epochs"] / epochs),
    }


def _for_tables(task: Task, rows: int) -> Values:
    return plain(task, rows) | {
        "optimizer": Adam(beta2=0.95),
        "schedule": Cyclic(),
        "epochs": _epochs(rows),
        "batch_size": 64 if rows < 1500 else 128 if rows < 8000 else 256,
        "members": FOLDS if rows <= _HUGE_TABLE_ROWS else 2,
        "validation": min(1 / FOLDS, MOST_HELD_OUT_ROWS / rows),
        "one_output_for_two_classes": False,
        "encodes": True,
        "calibrates": True,
        "stops_on_plateau": True,
        "least_epochs": round(_epochs(rows) / 5),  # The schedule's second cycle ends there.
    }


def _epochs(rows: int) -> int:
    most = min(256, max(128, 64_000 // rows))  # A tiny table has few steps in an epoch.
    return max(2, min(most, round(6000 / math.sqrt(rows))))


RECIPES: dict[str, Callable[[Task, int], Values]] = {
    "tabular": tabular,
    "smooth": smooth,
    "linear": linear,
    "plain": plain,
    "classic": classic,
}
RACED = ["tabular", "smooth", "linear"]
USUAL_RECIPE = "tabular"  # It is used if the user names none and there is no race.
