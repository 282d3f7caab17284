"""Opening the files and pickles of earlier releases. `tests/formats/` has a sample of each kind.

Release 0.1.0 wrote format 1, and 0.2.0 wrote format 2. A number at the end of a name here is the
format that it deals with.
"""

import re
import sys
from dataclasses import asdict, fields
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from gpunn.backend.device import Host
from gpunn.model.description import STORED_LOSSES
from gpunn.model.fitted import Fitted, Member
from gpunn.network import losses
from gpunn.network.activations import ACTIVATIONS, Identity
from gpunn.network.network import Network, perceptron
from gpunn.network.training_aids import MULTIPLIER, without_aids
from gpunn.nn.records import describe_layer, describe_part
from gpunn.tables.columns import Column
from gpunn.tables.encoding import Encoding
from gpunn.tables.levels import FEW_LEVELS
from gpunn.tables.scaling import Scaling
from gpunn.tables.spelling import Spelling
from gpunn.tables.targets import Targets

_FIRST_YEAR_1 = 1976  # format 1 read two-digit years as within fifty years of 2026
# Format 2 named parameters "weights0", "bias0" and so on, and the inputs' multipliers "scale".
_PARAMETER_2 = re.compile(r"\b(?:(weights|bias)(\d+)|scale)\b")


def upgrade(description: Any, arrays: dict[str, Host], version: int) -> None:
    """Bring a model file's description and arrays up to the current format, in place."""
    if version == 1:
        _upgrade_file_1(description, arrays)
    if version <= 2:
        _upgrade_file_2(description, arrays)


def upgrade_estimator(state: dict[str, Any], version: int) -> None:
    """Bring a pickled estimator's attributes up to the current format, in place."""
    if version == 1 and (old := state.pop("_resumable", None)):
        variables = {
            name: array for name, array in old.state.items() if not name.startswith("clock")
        }
        variables["step"] = np.full((1, 1, 1), old.steps, state["coefs_"][0].dtype)
        state["_solver"] = {"variables": variables, "steps": old.steps, "slowdown": old.slowdown}
    if version <= 2 and (solver := state.get("_solver")):
        state["_solver"] = solver | {"variables": with_layer_paths(solver["variables"])}


def with_layer_paths(variables: dict[str, Host]) -> dict[str, Host]:
    """Rename format 2's variables, so that "best.weights1" becomes "best.2.weight"."""

    def path(match: re.Match[str]) -> str:
        kind, depth = match.groups()
        if kind is None:
            return MULTIPLIER
        layer = 2 * int(depth)  # an activation layer lies between each two dense ones
        return f"{layer}.weight" if kind == "weights" else f"{layer}.bias"

    return {_PARAMETER_2.sub(path, name): array for name, array in variables.items()}


def _upgrade_file_1(description: Any, arrays: dict[str, Host]) -> None:
    """Convert format 1 to format 2."""
    last_layer = description["members"][0]["layers"] - 1
    is_scaled = "inputs.centre" in arrays
    recipe, loss = _recipe_1(
        is_scaled=is_scaled,
        activation=description["activation"],
        link=description["link"],
        task=description["targets"]["task"],
        outputs=arrays[f"0.weights{last_layer}"].shape[1],
    )
    description["recipe"] = recipe
    description["loss"] = describe_part(loss, STORED_LOSSES)
    description["trials"] = None
    description["targets"]["spellings"] = []

    inputs = description["inputs"]
    inputs["columns"] = [asdict(_column_1(column)) for column in inputs["columns"]]
    inputs["statistics"] = []
    if is_scaled:
        arrays["inputs.squashes"] = np.array(True)


def _upgrade_file_2(description: Any, arrays: dict[str, Host]) -> None:
    """Convert format 2 to format 3. In format 2, every network was a multilayer perceptron."""
    members = [_upgrade_member_2(index, arrays) for index in range(len(description["members"]))]
    parameters = members[0]
    depth = len(parameters) // 2  # each dense layer has a weight and a bias
    matrices = [parameters[f"{2 * layer}.weight"] for layer in range(depth)]
    # The activation may be the user's own, which cannot be built here. So its record is copied.
    layers = describe_layer(_perceptron_of(matrices, Identity()).layers)
    for activation in layers["layers"][1::2]:
        activation["function"] = description["activation"]
    description["layers"] = layers
    description["width"] = len(matrices[0])
    description["precision"] = "full"

    inputs, targets = description["inputs"], description["targets"]
    inputs["id_levels"] = []
    inputs["takes_sparse"] = True
    for index, column in enumerate(inputs["statistics"]):
        arrays[f"statistics.{index}.inputs"] = arrays.pop(f"statistics.{column}")
        arrays[f"statistics.{index}.values"] = arrays.pop(f"values.{column}")
    targets["floored"] = targets.get("spans_decades", [])


def _upgrade_member_2(index: int, arrays: dict[str, Host]) -> dict[str, Host]:
    """Rename a member's arrays, fold any multipliers into its first layer, and return them."""
    names = ["scale"] if f"{index}.scale" in arrays else []
    depth = sum(name.startswith(f"{index}.weights") for name in arrays)
    for layer in range(depth):
        names += [f"weights{layer}", f"bias{layer}"]
    old = {name: np.atleast_2d(arrays.pop(f"{index}.{name}")) for name in names}
    parameters = without_aids(with_layer_paths(old))
    arrays |= {f"as_stored.{index}.{name}": array for name, array in old.items()}
    arrays |= {f"members.{index}.{name}": array for name, array in parameters.items()}
    return parameters


def _recipe_1(
    *, is_scaled: bool, activation: Any, link: str, task: str, outputs: int
) -> tuple[str, losses.Loss]:
    """Work out the recipe and the loss, which format 1 did not store."""
    if is_scaled:
        return "tabular", losses.BY_LINK[link]
    # `plain` has a sigmoid link only for two classes that share one output, and for multilabel.
    if link != "sigmoid":
        is_classic = False
    elif task == "classification":
        is_classic = outputs > 1
    elif task == "multilabel":
        is_classic = activation.get("name") == "sigmoid"
    else:
        is_classic = True
    return ("classic", losses.SigmoidSquared()) if is_classic else ("plain", losses.BY_LINK[link])


def _perceptron_of(matrices: list[Host], activation: Any) -> Network:
    sizes = [len(matrices[0]), *(matrix.shape[1] for matrix in matrices)]
    return perceptron(sizes, activation)


def _column_1(old: dict[str, Any]) -> Column:
    first_year = _FIRST_YEAR_1 if old["kind"] == "date" else None
    spelling = Spelling(day_first=old["day_first"], minutes_first=False, first_year=first_year)
    column = Column(old["kind"], old["levels"], spelling)
    return column.hashed() if len(column.levels) > FEW_LEVELS else column


class _Fitted1(Fitted):
    """The class that format 1's pickles call `gpunn.fitted.Fitted`. It unpickles as a `Fitted`."""

    def __setstate__(self, old: dict[str, Any]) -> None:
        vars(self).update(vars(_fitted_1(old)))
        object.__setattr__(self, "__class__", Fitted)


def _fitted_1(old: dict[str, Any]) -> Fitted:
    """Build a model from format 1's pickled state, whose objects have only their old fields."""
    inputs = old["encoding"]
    columns = [_column_1(vars(column)) for column in inputs.columns]
    scaling = None if inputs.scaling is None else Scaling(**vars(inputs.scaling))
    encoding = Encoding(inputs.names, columns, scaling, inputs.dtype)

    known = {field.name for field in fields(Targets)}
    stored = vars(old["targets"])
    targets = Targets(**{name: value for name, value in stored.items() if name in known})

    matrices = [matrix for matrix, _ in old["members"][0].layers]
    network = _perceptron_of(matrices, old["activation"])
    members = [
        Member(network.named(member.layers), member.history, member.epoch)
        for member in old["members"]
    ]
    recipe, loss = _recipe_1(
        is_scaled=scaling is not None,
        activation=describe_part(old["activation"], ACTIVATIONS),
        link=old["link"],
        task=targets.task,
        outputs=network.sizes[-1],
    )
    return Fitted(network, members, old["link"], loss, encoding, targets, recipe, old["engine"])


def _register_old_module(module: str, **classes: type) -> None:
    """Let pickle find classes under a module's name that is no longer in use."""
    sys.modules[module] = ModuleType(module)
    vars(sys.modules[module]).update(classes)


_register_old_module("gpunn.fitted", Fitted=_Fitted1, Member=SimpleNamespace)
_register_old_module("gpunn.sklearn.solvers", Resumable=SimpleNamespace)
