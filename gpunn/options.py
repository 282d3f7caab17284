"""Choosing an option's value by its name, with a hint when the name is wrong."""

import difflib
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

from gpunn.errors import InputError

Check: TypeAlias = Callable[[str, Any], Any]  # from an option's name and value, to the value to use
_LIKENESS = 0.8  # a typing slip is at least this like what was meant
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
