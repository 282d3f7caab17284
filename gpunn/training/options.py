"""The keywords of `train`, checked before any work is done."""

import difflib
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from gpunn.engines.choose import ENGINES
from gpunn.errors import InputError
from gpunn.network import losses
from gpunn.network.activations import ACTIVATIONS, Activation
from gpunn.network.losses import LOSSES, Loss
from gpunn.network.optimizers import OPTIMIZERS, Optimizer
from gpunn.network.schedules import SCHEDULES, Cyclic, Schedule
from gpunn.tables.targets import Targets
from gpunn.tables.tasks import TASKS, Task
from gpunn.training.recipes import RECIPES, Recipe


@dataclass(frozen=True)
class Options:
    """None leaves a choice to the recipe. `train` documents each field."""

    recipe: str = "tabular"
    device: str = "auto"
    fallback: bool = False
    engine: str = "auto"
    task: Task | None = None
    hidden: Any = None
    activation: Any = None
    loss: Any = None
    optimizer: Any = None
    learning_rate: float | None = None
    schedule: Any = None
    weight_decay: float | None = None
    dropout: float | None = None
    epochs: int | None = None
    batch_size: int | None = None
    shuffle: bool = True
    validation: Any = None
    patience: int | None = None
    sample_weight: Any = None
    class_weight: Any = None
    weights: Any = None
    seed: int = 0
    dtype: Any = "float32"
    threads: int | None = None
    progress: bool | None = None
    callback: Callable[..., object] | None = None
    members: int = 1

    @classmethod
    def checked(cls, keywords: Mapping[str, Any]) -> "Options":
        """Options with names turned into objects, and NumPy's scalars into Python's."""
        for name in keywords:
            _choice("option", name, [field.name for field in fields(cls)])
        given = {name: value for name, value in keywords.items() if value is not None}
        return cls(**{k: _CHECKS[k](k, v) if k in _CHECKS else v for k, v in given.items()})

    def implied_task(self) -> Task | None:
        """The task that was asked for, outright or through a loss that suits only one."""
        if self.task or not isinstance(self.loss, _FOR_NUMBERS | losses.CrossEntropy):
            return self.task
        return "regression" if isinstance(self.loss, _FOR_NUMBERS) else "classification"

    def filled_recipe(self, task: Task, rows: int) -> Recipe:
        names = ("hidden", "activation", "optimizer", "learning_rate", "schedule", "epochs")
        given = {
            name: getattr(self, name) for name in (*names, "batch_size", "dropout", "weight_decay")
        }
        if self.validation is not None:
            given["validation"] = self.validation if isinstance(self.validation, float) else 0.0
        usual = RECIPES[self.recipe](task, rows)
        recipe = replace(usual, **{name: v for name, v in given.items() if v is not None})
        # A generous limit must not stretch the start of a run, which may be all there is of it.
        if recipe.schedule == Cyclic():
            cycles = math.ceil(math.log2(1 + 15 * recipe.epochs / usual.epochs))
            recipe = replace(recipe, schedule=Cyclic(max(4, cycles)))
        if recipe.is_tabular:
            recipe = replace(recipe, averaging=min(1, 40 / min(recipe.epochs, usual.epochs)))
        return recipe

    def loss_and_outputs(self, recipe: Recipe, targets: Targets) -> tuple[Loss, int]:
        """The loss to train with, and how many outputs it needs."""
        task, loss = targets.task, self.loss
        outputs = targets.width if targets.classes is None else len(targets.classes)
        if recipe.is_classic and (loss is None or isinstance(loss, losses.Squared)):
            return losses.SigmoidSquared(), outputs
        if loss is None and task == "regression":
            loss = losses.Squared()
        elif loss is None and task == "multilabel":
            loss = losses.BinaryCrossEntropy()
        elif loss is None:
            loss = losses.CrossEntropy()
        clashes = {"softmax": task != "classification", "exp": task != "regression"}
        if clashes.get(loss.link):
            raise InputError(f"The loss {loss} does not suit {task}. Choose another, or none.")
        if task == "classification" and outputs == 2:
            if type(loss) is losses.CrossEntropy and self.recipe == "plain":
                loss = losses.BinaryCrossEntropy(loss.smoothing)
            if isinstance(loss, losses.BinaryCrossEntropy):
                outputs = 1
        return loss, outputs


_FOR_NUMBERS = losses.Absolute | losses.Huber | losses.Poisson


def _choice(name: str, value: Any, choices: Collection[str]) -> str:
    if isinstance(value, str) and value in choices:
        return value
    close = difflib.get_close_matches(str(value).lower(), choices, 1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    raise InputError(f"Unknown {name} {value!r}.{hint} The choices are: {', '.join(choices)}.")


def _one_of(choices: Collection[str]) -> Callable[[str, Any], str]:
    return lambda name, value: _choice(name, value, choices)


def _named(table: Mapping[str, Any], protocol: type) -> Callable[[str, Any], Any]:
    def check(name: str, value: Any) -> Any:
        if isinstance(value, type) and value.__module__.startswith("gpunn"):
            value = value()
        if isinstance(value, protocol) and not isinstance(value, type):
            return value
        if not isinstance(value, str):
            methods = " and ".join(n for n in vars(protocol) if not n.startswith("_"))
            raise InputError(f"{name} must be a name or an object with {methods}, not {value!r}.")
        found = table[_choice(name, value, table)]
        return found() if isinstance(found, type) else found

    return check


def _whole(least: int) -> Callable[[str, Any], int]:
    def check(name: str, value: Any) -> int:
        if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
            raise InputError(f"{name} must be a whole number, {least} or more, not {value!r}.")
        return int(value)

    return check


def _real(wanted: str, is_valid: Callable[[float], bool]) -> Callable[[str, Any], float]:
    def check(name: str, value: Any) -> float:
        if not (isinstance(value, Real) and math.isfinite(value) and is_valid(float(value))):
            raise InputError(f"{name} must be {wanted}, not {value!r}.")
        return float(value)

    return check


def _flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise InputError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def _hidden(name: str, value: Any) -> tuple[int, ...]:
    is_several = isinstance(value, Sequence | np.ndarray) and not isinstance(value, str)
    return tuple(_whole(1)("Each hidden width", v) for v in (value if is_several else [value]))


def _validation(name: str, value: Any) -> Any:
    if isinstance(value, tuple | list) and len(value) == 2:
        return tuple(value)
    return _real("a fraction from 0 to below 1, or an (X, y) pair", lambda v: 0 <= v < 1)(
        name, value
    )


def _dtype(name: str, value: Any) -> str:
    if isinstance(value, type | np.dtype):
        value = np.dtype(value).name
    return _choice(name, value, ("float32", "float64"))


def _callable(name: str, value: Any) -> Any:
    if not callable(value):
        raise InputError(f"{name} must be a function of one argument, not {value!r}.")
    return value


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "recipe": _one_of(RECIPES),
    "engine": _one_of(ENGINES),
    "task": _one_of(TASKS),
    "hidden": _hidden,
    "activation": _named(ACTIVATIONS, Activation),
    "loss": _named(LOSSES, Loss),
    "optimizer": _named(OPTIMIZERS, Optimizer),
    "schedule": _named(SCHEDULES, Schedule),
    "learning_rate": _real("a number above 0", lambda v: v > 0),
    "weight_decay": _real("a number, 0 or more", lambda v: v >= 0),
    "dropout": _real("a fraction from 0 to below 1", lambda v: 0 <= v < 1),
    "validation": _validation,
    "seed": _whole(0),
    "dtype": _dtype,
    "callback": _callable,
    **dict.fromkeys(("epochs", "batch_size", "patience", "threads", "members"), _whole(1)),
    **dict.fromkeys(("fallback", "shuffle", "progress"), _flag),
}
