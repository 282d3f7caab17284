"""From what the user asked for to the `Config` of one run.

Each setting comes from the first of these that has it: the user's keywords, a model to start
from, and the recipe. The recipe's values are first adapted to the keywords and the data.
"""

import math
from dataclasses import fields, replace
from typing import NamedTuple

import numpy as np

from gpunn.auto.outputs import loss_and_outputs
from gpunn.auto.pretrained import from_start_model, from_weights
from gpunn.auto.recipes import RECIPES, USUAL_RECIPE, Values, classic_rate, for_sparse
from gpunn.auto.request import OPTIONS, Request
from gpunn.errors import InputError
from gpunn.network import losses
from gpunn.network.containers import Sequential
from gpunn.network.layers import Dense
from gpunn.network.schedules import Cosine, Cyclic
from gpunn.tables.targets import Targets
from gpunn.training.checked_data import CheckedData
from gpunn.training.config import Config
from gpunn.training.options import METRICS

_CONFIG_FIELDS = {field.name for field in fields(Config)}
_FINE_TUNING_RATE = 0.3  # as a share of the recipe's
_REFIT_HELD_OUT_SHARE = 0.2
_ROWS_TO_HOLD_OUT = 20  # With fewer, each row teaches what no other can, as in a truth table.
_ROWS_TO_RECALIBRATE = 500  # Fewer would only spoil the temperature that a model already has.

_SOLVABLE_LOSSES = losses.Squared, losses.CrossEntropy, losses.BinaryCrossEntropy
_SOLVED_WORK = 2**22  # multiply-adds in one step of the solver, for one member and penalty
_WORK_OF_A_LOSS = 200  # multiply-adds, for one output of one row
_ROWS_PER_INPUT = 5  # A sample with fewer is not worth solving for.
_DESCENT_OPTIONS = (
    *("optimizer", "learning_rate", "schedule", "weight_decay"),
    *("epochs", "batch_size", "patience"),
)


class DataShape(NamedTuple):
    """All that settings depend on in the data."""

    targets: Targets
    rows: int
    sparse_inputs: int
    resumes_format_2: bool
    inputs: int = 0  # about how many the columns will make, if that is known yet

    @classmethod
    def of(cls, data: CheckedData) -> "DataShape":
        inputs = data.encoding.width
        return cls(data.targets, data.count, data.sparse_inputs, data.resumes_format_2, inputs)


def resolve(request: Request, shape: DataShape, epoch_share: float = 1) -> Config:
    """With an `epoch_share` below 1, the run gets at most that share of its recipe's epochs."""
    asked = _asked(request, shape)
    usual = _recipe_values(request, asked, shape)
    values = usual | asked
    if epoch_share < 1:
        values["epochs"] = min(values["epochs"], max(2, round(usual["epochs"] * epoch_share)))
    _check(values, request, shape.targets)

    values["loss"], values["outputs"] = loss_and_outputs(values, request, shape.targets)
    has_probabilities = shape.targets.task != "regression" and values["loss"].link != "identity"
    values["calibrates"] = bool(values.get("calibrates") and has_probabilities)
    values |= _for_length(values, stretch=values["epochs"] / usual["epochs"])
    values |= _for_validation(values, request)
    config = Config(**{name: value for name, value in values.items() if name in _CONFIG_FIELDS})
    if values["validation"] and _can_be_solved(config, shape):
        return _with_line_solved(config, request, shape)
    return config


def _asked(request: Request, shape: DataShape) -> Values:
    """The user's keywords, and the settings of any model to start from."""
    asked = {name: getattr(request, name) for name in OPTIONS if request.gives(name)}
    if request.recipe == "auto":
        del asked["recipe"]
    if request.start:
        return from_start_model(request.start.fitted, asked, has_weights=request.gives("weights"))
    if request.weights and not shape.resumes_format_2:
        return from_weights(request.weights, asked)
    return asked


def _recipe_values(request: Request, asked: Values, shape: DataShape) -> Values:
    recipe = asked.get("recipe", USUAL_RECIPE)
    values = RECIPES[recipe](shape.targets.task, shape.rows) | {"recipe": recipe}
    values |= for_sparse(values, shape.rows, shape.sparse_inputs)
    if "layers" in asked:
        _refuse_beside_layers(request)
        values |= _for_layers(values, asked["layers"])
    if request.gives("hidden", "weights") or "layers" in asked:
        values["members"] = 1  # Whoever shapes a network wants that one network.
    if request.weights and not request.weights.model:  # They expect the numbers as given.
        values["rescales_inputs"] = False
    if isinstance(asked.get("loss"), losses.Quantile):
        values["dropout"] = 0.0  # Its noise would be learned as the target's own.

    if shape.resumes_format_2:
        values |= _as_in_format_2(values)
    else:
        if shape.rows < _ROWS_TO_HOLD_OUT and request.metric == "loss":
            values |= {"validation": 0.0, "refits": False}
        if recipe == "classic":
            width = _widest_layer(values | asked)
            values["learning_rate"] = classic_rate(shape.rows, width, shape.targets.outputs)
    if request.start:
        values["learning_rate"] *= _FINE_TUNING_RATE
        values["schedule"] = Cosine()
        values["calibrates"] = values.get("calibrates") and shape.rows >= _ROWS_TO_RECALIBRATE
    return values


def _as_in_format_2(values: Values) -> Values:
    """The values that a checkpoint from release 0.2.0 was begun with."""
    if values["recipe"] == "smooth":
        return {"validation": min(values["validation"], 0.1)}
    return {"rescales_inputs": False}


def _widest_layer(values: Values) -> int:
    widths = [getattr(layer, "width", 1) for layer in values.get("layers", ())]
    return int(max([1, *values["hidden"], *widths]))


def _refuse_beside_layers(request: Request) -> None:
    for name in "hidden", "activation", "weights":
        if request.gives(name):
            raise InputError(
                f"The network is made of the given layers, so {name} has no use. Drop it."
            )


def _for_layers(values: Values, layers: Sequential) -> Values:
    """The recipe adds no dropout, and changes the inputs only if the first layer can absorb it."""
    first = layers[0] if layers else Dense(1)  # With no layers, the output layer comes first.
    is_dense = isinstance(first, Dense)
    return {
        "hidden": (),
        "dropout": 0.0,
        "multiplies_inputs": values.get("multiplies_inputs", False) and is_dense,
        "rescales_inputs": values.get("rescales_inputs", False) and is_dense and first.bias,
    }


def _for_length(values: Values, stretch: float) -> Values:
    """Changes for a run that has `stretch` times its recipe's epochs."""
    # A shorter run's average must forget its early weights sooner.
    changes: Values = {"ema_rate": min(1, values.get("ema_rate", 1) / min(1, stretch))}
    if values["schedule"] == Cyclic():
        # A longer run gets more cycles and not longer ones, since it will probably stop early.
        # Each cycle is twice as long as the last, so the usual four make 15 of the first.
        changes["schedule"] = Cyclic(max(4, math.ceil(math.log2(1 + 15 * stretch))))
    return changes


def _for_validation(values: Values, request: Request) -> Values:
    """What the held-out rows are used for. A recipe's own plans yield to the user's keywords."""
    validation, members = values["validation"], values["members"]
    changes: Values = {"held_out_share": 0.0 if isinstance(validation, tuple) else validation}

    decays = values.get("member_decays", ())
    may_compare = validation and not request.gives("members", "weight_decay", "start")
    if may_compare and members == len(decays):
        changes |= {"weight_decay": np.array(decays), "compares_members": True}

    may_refit = members == 1 and not request.gives("validation", "epochs", "patience")
    changes["refits"] = bool(values.get("refits") and may_refit)
    if changes["refits"]:
        # So few held-out rows are no guide to a plateau, and running to the end costs little.
        changes |= {"held_out_share": _REFIT_HELD_OUT_SHARE, "stops_on_plateau": False}
    return changes


def _can_be_solved(config: Config, shape: DataShape) -> bool:
    if config.start or config.weights or shape.resumes_format_2 or shape.sparse_inputs:
        return False
    return config.recipe == "linear" and config.is_linear and type(config.loss) in _SOLVABLE_LOSSES


def _with_line_solved(config: Config, request: Request, shape: DataShape) -> Config:
    most_rows = _SOLVED_WORK // (config.outputs * (shape.inputs + _WORK_OF_A_LOSS))
    if most_rows < min(shape.rows, _ROWS_PER_INPUT * shape.inputs):
        return config
    config = replace(config, solved_rows=most_rows)
    if shape.rows > most_rows or request.gives(*_DESCENT_OPTIONS):
        return config  # Descent goes on from the solution.
    # The solution is final. One epoch that moves nothing gives it a history and a validation score.
    return replace(config, epochs=1, learning_rate=0.0, batch_size=shape.rows)


def _check(values: Values, request: Request, targets: Targets) -> None:
    metric = request.metric
    if request.implied_task not in (None, targets.task):
        raise InputError(
            f"The task is {request.implied_task}, but the model to start from has another."
        )
    if request.weights and values.get("encodes") and not request.pretrained:
        raise InputError(
            "These weights are bare arrays, so the encoding that they belong to is unknown. Pass "
            'start=model, or use recipe="plain", which takes numbers as given.'
        )
    if isinstance(metric, str) and targets.task not in METRICS[metric]:
        raise InputError(f"The metric {metric} does not suit {targets.task}. Choose another.")
    if metric != "loss" and not values["validation"]:
        raise InputError("metric needs rows to judge by. Pass validation=0.2, or a pair.")
    if request.input_penalty and not values.get("multiplies_inputs"):
        raise InputError("input_penalty has no meaning for this recipe and first layer. Drop it.")
    if hasattr(values["optimizer"], "tick"):
        raise InputError("An optimizer now gets the step's number, and no tick: see the changelog.")
