"""Opening what earlier releases stored. `tests/formats/` has a sample of each kind."""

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
_PARAMETER_2 = r"(?:(weights|bias)(\d+)|scale)"


def upgrade(description: Any, arrays: dict[str, Host], version: int) -> None:
    """Bring a model file's description up to today's format."""
    if version == 1:
        matrices = [arrays[f"0.weights{d}"] for d in range(description["members"][0]["layers"])]
        is_scaled, inputs = "inputs.centre" in arrays, description["inputs"]
        facts = description["activation"], description["link"], description["targets"]["task"]
        recipe, loss = _recipe_1(is_scaled, *facts, matrices[-1].shape[1])
        description |= {
            "recipe": recipe,
            "loss": describe_part(loss, STORED_LOSSES),
            "trials": None,
        }
        inputs["columns"] = [asdict(_column_1(column)) for column in inputs["columns"]]
        inputs["statistics"], description["targets"]["spellings"] = [], []
        if is_scaled:
            arrays["inputs.squashes"] = np.array(True)
    if version <= 2:
        _upgrade_layers_2(description, arrays)
        description["precision"] = "full"
        description["inputs"] |= {"id_levels": [], "takes_sparse": True}
        for place, column in enumerate(description["inputs"]["statistics"]):
            arrays[f"statistics.{place}.inputs"] = arrays.pop(f"statistics.{column}")
            arrays[f"statistics.{place}.values"] = arrays.pop(f"values.{column}")
        description["targets"]["floored"] = description["targets"].get("spans_decades", [])


def _upgrade_layers_2(description: Any, arrays: dict[str, Host]) -> None:
    """A network was always a perceptron, whose first layer might have multipliers."""
    for index in range(len(description["members"])):
        count = sum(name.startswith(f"{index}.weights") for name in arrays)
        names = ["scale"] * (f"{index}.scale" in arrays)
        names += [f"{kind}{depth}" for depth in range(count) for kind in ("weights", "bias")]
        old = {name: np.atleast_2d(arrays.pop(f"{index}.{name}")) for name in names}
        arrays |= {f"as_stored.{index}.{name}": array for name, array in old.items()}
        parameters = without_aids(with_layer_paths(old))
        arrays |= {f"members.{index}.{name}": array for name, array in parameters.items()}
    matrices = [parameters[f"{2 * depth}.weight"] for depth in range(len(parameters) // 2)]
    layers = describe_layer(_network_1(matrices, Identity()).layers)
    for between in layers["layers"][1::2]:
        between["function"] = description["activation"]
    description |= {"layers": layers, "width": len(matrices[0])}


def with_layer_paths(variables: dict[str, Host]) -> dict[str, Host]:
    """From format 2's names, such as "best.weights1", to today's, such as "best.2.weight"."""

    def path(match: re.Match[str]) -> str:
        kind, depth = match.groups()
        return f"{2 * int(depth)}.{kind.replace('weights', 'weight')}" if kind else MULTIPLIER

    return {re.sub(rf"\b{_PARAMETER_2}\b", path, name): a for name, a in variables.items()}


def upgrade_estimator(state: dict[str, Any], version: int) -> None:
    """Bring a pickled estimator's attributes up to today's format."""
    if version == 1 and (old := state.pop("_resumable", None)):
        variables = {name: a for name, a in old.state.items() if not name.startswith("clock")}
        variables["step"] = np.full((1, 1, 1), old.steps, state["coefs_"][0].dtype)
        state["_solver"] = {"variables": variables, "steps": old.steps, "slowdown": old.slowdown}
    if version <= 2 and (solver := state.get("_solver")):
        state["_solver"] = solver | {"variables": with_layer_paths(solver["variables"])}


def _recipe_1(
    is_scaled: bool, activation: Any, link: str, task: str, outputs: int
) -> tuple[str, losses.Loss]:
    """Format 1 did not say, but only `classic` gives each class, or a number, a sigmoid."""
    is_squashed = {
        "classification": outputs > 1,
        "regression": True,
        "multilabel": activation.get("name") == "sigmoid",
    }
    if not is_scaled and link == "sigmoid" and is_squashed[task]:
        return "classic", losses.SigmoidSquared()
    return "tabular" if is_scaled else "plain", losses.BY_LINK[link]


def _network_1(matrices: list[Host], activation: Any) -> Network:
    sizes = [len(matrices[0]), *(matrix.shape[1] for matrix in matrices)]
    return perceptron(sizes, activation)


def _column_1(old: dict[str, Any]) -> Column:
    first_year = _FIRST_YEAR_1 if old["kind"] == "date" else None
    spelling = Spelling(day_first=old["day_first"], minutes_first=False, first_year=first_year)
    column = Column(old["kind"], old["levels"], spelling)
    return column.hashed() if len(column.levels) > FEW_LEVELS else column


class _Fitted1(Fitted):
    """What a pickle of format 1 calls gpunn.fitted.Fitted. Its parts come with their old fields."""

    def __setstate__(self, old: dict[str, Any]) -> None:
        inputs, targets, activation = old["encoding"], vars(old["targets"]), old["activation"]
        is_scaled = inputs.scaling is not None
        network = _network_1([w for w, _ in old["members"][0].layers], activation)
        facts = describe_part(activation, ACTIVATIONS), old["link"], targets["task"]
        recipe, loss = _recipe_1(is_scaled, *facts, network.sizes[-1])
        columns = [_column_1(vars(column)) for column in inputs.columns]
        scaling = Scaling(**vars(inputs.scaling)) if is_scaled else None
        upgraded = Fitted(
            network,
            [Member(network.named(m.layers), m.history, m.epoch) for m in old["members"]],
            old["link"],
            loss,
            Encoding(inputs.names, columns, scaling, inputs.dtype),
            Targets(**{f.name: targets[f.name] for f in fields(Targets) if f.name in targets}),
            recipe,
            old["engine"],
        )
        vars(self).update(vars(upgraded))
        object.__setattr__(self, "__class__", Fitted)


def _offer(module: str, **classes: type) -> None:
    """Let pickle find classes under a module's name that is no longer in use."""
    sys.modules[module] = ModuleType(module)
    vars(sys.modules[module]).update(classes)


_offer("gpunn.fitted", Fitted=_Fitted1, Member=SimpleNamespace)
_offer("gpunn.sklearn.solvers", Resumable=SimpleNamespace)
