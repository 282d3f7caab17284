"""Filling in a `Config` from its recipe, its data, and any model that it starts from."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gpunn.errors import InputError
from gpunn.model.fitted import Fitted
from gpunn.network import losses
from gpunn.network.containers import Sequential
from gpunn.network.layers import Dense
from gpunn.network.losses import Loss
from gpunn.network.network import own_parts
from gpunn.network.own import Own, OwnLoss
from gpunn.network.schedules import Cosine, Cyclic
from gpunn.nn.own_parts import link_of
from gpunn.tables.targets import Targets
from gpunn.training.checks import GivenWeights
from gpunn.training.config import METRICS, OPTIONS, Config
from gpunn.training.recipes import RACED, RECIPES, Values, classic_rate, for_sparse

_FINE_TUNING_RATE = 0.3  # of the recipe's own
_REHEARSAL_SHARE = 0.2  # held out by a run that only finds the best epoch
_LINKS = {  # that a user's loss may have been written for, the usual one first
    "classification": ["softmax", "sigmoid", "identity"],
    "multilabel": ["sigmoid", "identity"],
    "regression": ["identity", "exp", "sigmoid"],
}
_SOLVABLE_LOSSES = losses.Squared, losses.CrossEntropy, losses.BinaryCrossEntropy
_SOLVED_WORK, _WORK_OF_A_LOSS = 2**22, 200  # multiply-adds in one step, for one member and penalty
_ROWS_PER_INPUT = 5  # in a sample that is worth solving for
_OF_DESCENT = {
    "optimizer",
    "learning_rate",
    "schedule",
    "weight_decay",
    "epochs",
    "batch_size",
    "patience",
}
_ROWS_TO_HOLD_OUT = 20  # of fewer, each row teaches what no other can, as in a truth table
_ROWS_TO_RECALIBRATE = 500  # fewer would only spoil the temperature that a model has


def resolve(
    given: Config, targets: Targets, rows: int, sparse_inputs: int, inputs: int = 0
) -> Config:
    """`inputs` is about how many the columns will make, if that is known yet."""
    task, chosen = targets.task, {n: v for n in OPTIONS if (v := getattr(given, n)) is not None}
    if given.recipe == "auto":
        del chosen["recipe"]
    inherited = _inherited(given.start.fitted, chosen) if given.start else {}
    if given.weights and not (given.start or given.resumes_format_2):
        inherited = _implied_by(given.weights, chosen)
    recipe = inherited.get("recipe") or chosen.get("recipe", RACED[0])
    usual: Values = RECIPES[recipe](task, rows) | {"recipe": recipe}
    usual |= for_sparse(usual, rows, sparse_inputs)
    if (layers := (inherited | chosen).get("layers")) is not None:
        _refuse_beside_layers(given)
        usual |= _for_layers(usual, layers)
    if given.hidden is not None or layers is not None or given.weights:
        usual["members"] = 1  # whoever shapes a network wants that one
    if rows < _ROWS_TO_HOLD_OUT and given.metric == "loss" and not given.resumes_format_2:
        usual |= {"validation": 0.0, "refits": False}
    if recipe == "smooth" and given.resumes_format_2:
        usual["validation"] = min(usual["validation"], 0.1)
    if recipe == "classic" and given.resumes_format_2:
        usual["rescales_inputs"] = False
    elif recipe == "classic":
        widths = [getattr(layer, "width", 1) for layer in layers or ()]
        width = max([1, *(usual | inherited | chosen)["hidden"], *widths])
        usual["learning_rate"] = classic_rate(rows, width, targets.outputs)
    if given.weights and not given.weights.owner:  # they were made for the numbers as given
        usual["rescales_inputs"] = False
    if isinstance(given.loss or inherited.get("loss"), losses.Quantile):
        usual["dropout"] = 0.0  # its noise would be learned as the target's own
    if given.start:
        usual["calibrates"] = usual.get("calibrates") and rows >= _ROWS_TO_RECALIBRATE
        usual |= {"learning_rate": usual["learning_rate"] * _FINE_TUNING_RATE, "schedule": Cosine()}
    # The start model's own layers are used, not the user's likeness of them.
    chosen |= {n: inherited[n] for n in ("layers", "activation") if given.start and n in inherited}
    config = replace(Config(**usual | inherited | chosen), task=task)
    _check(config, given)
    # A generous limit must not stretch the start of a run, which may be all there is of it.
    stretch = config.epochs / usual["epochs"]
    cycles = max(4, math.ceil(math.log2(1 + 15 * stretch)))
    loss, outputs = _loss_and_outputs(config, targets)
    is_free = config.members == 2 and config.validation and not given.start
    rival = config.rival_decay if is_free and not chosen.keys() & {"members", "weight_decay"} else 0
    is_open = not chosen.keys() & {"validation", "epochs", "patience"}
    refits = config.refits and config.members == 1 and is_open
    config = replace(
        config,
        resumes_format_2=given.resumes_format_2,
        muted=given.muted,
        rival_decay=rival,
        loss=loss,
        outputs=outputs,
        schedule=Cyclic(cycles) if config.schedule == Cyclic() else config.schedule,
        averaging=min(1, config.averaging / min(1, stretch)),
        calibrates=config.calibrates and task != "regression" and loss.link != "identity",
        refits=refits,
        stalls=config.stalls and not refits,  # so few rows are no guide, and cost no time
        validation=_REHEARSAL_SHARE if refits else config.validation,
    )
    can_solve = recipe == "linear" and config.is_a_line and config.validation and not sparse_inputs
    is_fresh = not (config.start or config.weights or config.resumes_format_2)
    if can_solve and is_fresh and type(loss) in _SOLVABLE_LOSSES:
        return _with_line_solved(config, chosen, rows, inputs)
    return config


def _with_line_solved(config: Config, chosen: Values, rows: int, inputs: int) -> Config:
    """Descent goes on from the solution if that saw only a sample, or the user asked for it."""
    most_rows = _SOLVED_WORK // (config.outputs * (inputs + _WORK_OF_A_LOSS))
    if most_rows < min(rows, _ROWS_PER_INPUT * inputs):
        return config
    config = replace(config, solved_rows=most_rows)
    if rows > most_rows or chosen.keys() & _OF_DESCENT:
        return config
    return replace(config, is_solved=True, epochs=1, learning_rate=0.0, batch_size=rows)


def quantiles_of(loss: Loss | None) -> list[float]:
    """The levels that each get a column. A bare level needs none of its own."""
    if isinstance(loss, losses.Quantile) and isinstance(loss.levels, Sequence):
        return list(map(float, loss.levels))
    return []


def _inherited(model: Fitted, chosen: Values) -> Values:
    network, members = model.network, len(model.members)
    fixed: Values = {"recipe": model.recipe} | ({"members": members} if members > 1 else {})
    if network.is_perceptron and "layers" not in chosen:
        fixed["hidden"] = network.sizes[1:-1]
        fixed |= {"activation": network.activation} if network.activation else {}
    else:
        fixed["layers"] = Sequential(*network.layers[:-1])
    for name, value in fixed.items():
        if _outline(chosen.get(name, value)) != _outline(value):
            theirs = "has other settings" if f"{chosen[name]}" == f"{value}" else f"is {value}"
            raise InputError(f"{name} is {chosen[name]}, but the start model's {theirs}. Drop it.")
    if "weights" in chosen or not (model.loss or "loss" in chosen):
        raise InputError("With start, pass no weights; and if its loss was your own, pass that.")
    return {"members": 1, "loss": model.loss, "dtype": model.encoding.dtype} | fixed


def _outline(value: Any) -> Any:
    """Equal for settings that are alike, even if they are the user's own objects."""
    if isinstance(value, Own):
        return repr(value), repr(getattr(value.source, "__dict__", None))
    if isinstance(value, Sequential):
        return repr(value), [_outline(part) for part in own_parts(value)]
    return value


def _refuse_beside_layers(given: Config) -> None:
    for name in "hidden", "activation", "weights":
        if getattr(given, name) is not None:
            raise InputError(
                f"The network is made of the given layers, so {name} has no use. Drop it."
            )


def _for_layers(usual: Values, layers: Sequential) -> Values:
    """The recipe adds no dropout, and does to inputs only what the first layer can take in."""
    first = layers[0] if layers else Dense(1)
    is_dense = isinstance(first, Dense)
    return {
        "hidden": (),
        "dropout": 0.0,
        "multiplies_inputs": usual.get("multiplies_inputs", False) and is_dense,
        "rescales_inputs": usual.get("rescales_inputs", False) and is_dense and first.bias,
    }


def _implied_by(weights: GivenWeights, chosen: Values) -> Values:
    """Their widths, and with a model's own, all else that makes them the same function."""
    values: Values = {"hidden": tuple(matrix.shape[1] for matrix, _ in weights.layers[:-1])}
    if owner := weights.owner:
        values |= {
            "recipe": chosen.get("recipe", owner.recipe),
            "activation": owner.network.activation,
            "loss": owner.loss,
            "dtype": owner.encoding.dtype,
        }
    return {name: value for name, value in values.items() if value is not None}


def _check(config: Config, given: Config) -> None:
    if given.implied_task not in (None, config.task):
        raise InputError(
            f"The task is {given.implied_task}, but the model to start from has another."
        )
    if config.weights and config.encodes and not config.origin:
        raise InputError(
            "These weights are bare arrays, so the encoding that they belong to is unknown. Pass "
            'start=model, or use recipe="plain", which takes numbers as given.'
        )
    if isinstance(config.metric, str) and config.task not in METRICS[config.metric]:
        raise InputError(f"The metric {config.metric} does not suit {config.task}. Choose another.")
    if config.metric != "loss" and not config.validation:
        raise InputError("metric needs rows to judge by. Pass validation=0.2, or a pair.")
    if config.input_penalty and not config.multiplies_inputs:
        raise InputError("input_penalty has no meaning for this recipe and first layer. Drop it.")
    if hasattr(config.optimizer, "tick"):
        raise InputError("An optimizer now gets the step's number, and no tick: see the changelog.")


def _loss_and_outputs(config: Config, targets: Targets) -> tuple[Loss, int]:
    task, origin, outputs = targets.task, config.origin, targets.outputs
    usual: Values = {"regression": losses.Squared(), "multilabel": losses.BinaryCrossEntropy()}
    loss: Loss = config.loss or usual.get(task, losses.CrossEntropy())
    if isinstance(loss, OwnLoss) and loss.link is None:
        loss = OwnLoss(loss.source, origin.link if origin else link_of(loss, outputs, _LINKS[task]))
    if config.squashes_outputs and config.loss in (None, losses.Squared()):
        loss = losses.SigmoidSquared()
    suited = {"softmax": "classification", "exp": "regression"}.get(loss.link, task)
    if task != ("regression" if isinstance(loss, losses.Quantile) else suited):
        raise InputError(f"The loss {loss} does not suit {task}. Choose another, or none.")
    if task == "classification" and outputs == 2:
        if type(loss) is losses.CrossEntropy and config.shares_two_classes:
            loss = losses.BinaryCrossEntropy(loss.smoothing)
        outputs = 1 if isinstance(loss, losses.BinaryCrossEntropy) else 2
    link = origin.link if origin and (config.start or origin.encoding.scaling) else loss.link
    is_alike = (loss.link, quantiles_of(loss)) == (link, targets.quantiles)
    if not is_alike or (targets.knee is not None and not isinstance(loss, losses.Quantile)):
        raise InputError(f"The loss {loss} does not suit the outputs of the model to start from.")
    return loss, outputs
