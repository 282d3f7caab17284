"""Checks of options' values. Each takes the option's name too, and returns the value to use."""

import difflib
import math
import reprlib
from collections.abc import Callable, Collection, Mapping
from numbers import Integral, Real
from typing import Any, TypeAlias

from gpunn.errors import InputError

Check: TypeAlias = Callable[[str, Any], Any]  # from an option's name and value, to the value to use
_LIKENESS = 0.8  # a typing slip is at least this like what was meant
_BRIEF = reprlib.Repr()  # A wrong value may be a whole table, or all of a network's weights.
_BRIEF.maxlevel = 2
_SYNONYMS = {  # what other libraries call the same things
    "lr": "learning_rate",
    "learning_rate_init": "learning_rate",
    "hidden_layer_sizes": "hidden",
    "max_iter": "epochs",
    "random_state": "seed",
    "n_jobs": "threads",
    "solver": "optimizer",
    "validation_data": "validation",
    "validation_fraction": "validation",
    "validation_split": "validation",
    "adamw": "adam",
    "logistic": "sigmoid",
    "swish": "silu",
    "mse": "squared",
    "squared_error": "squared",
}


def one_of(choices: Collection[str]) -> Check:
    def check(name: str, value: Any) -> str:
        if isinstance(value, str) and value in choices:
            return value
        spelled = str(value).lower()
        close = difflib.get_close_matches(_SYNONYMS.get(spelled, spelled), choices, 1, _LIKENESS)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise InputError(f"Unknown {name} {value!r}.{hint} The choices are: {', '.join(choices)}.")

    return check


def is_built_in(kind: type) -> bool:
    return kind.__module__.startswith("gpunn.")


def named(table: Mapping[str, Any], protocol: type) -> Check:
    """One of the table's names, or an object that does the same job."""

    def check(name: str, value: Any) -> Any:
        if isinstance(value, str):
            value = table[one_of(table)(name, value)]
        if isinstance(value, type) and is_built_in(value):
            value = value()
        if not isinstance(value, protocol) or isinstance(value, type):
            methods = " and ".join(n for n in vars(protocol) if not n.startswith("_"))
            raise InputError(f"{name} must be a name or an object with {methods}, not {value!r}.")
        return value

    return check


def satisfying(wanted: str, is_valid: Callable[[Any], Any], convert: Any = None) -> Check:
    def check(name: str, value: Any) -> Any:
        if not is_valid(value):
            raise InputError(f"{name} must be {wanted}, not {_BRIEF.repr(value)}.")
        return convert(value) if convert else value

    return check


def whole(least: int) -> Check:
    def is_valid(value: Any) -> bool:
        return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least

    return satisfying(f"a whole number, {least} or more", is_valid, int)


def real(wanted: str, is_valid: Callable[[Any], bool]) -> Check:
    return satisfying(
        wanted, lambda v: isinstance(v, Real) and math.isfinite(v) and is_valid(v), float
    )


flag = satisfying("True or False", lambda value: value in (True, False), bool)
