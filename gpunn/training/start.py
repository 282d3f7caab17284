"""The variables that a run starts with."""

from itertools import pairwise

import numpy as np

from gpunn.backend.device import Host
from gpunn.engines.base import Stacked
from gpunn.errors import InputError
from gpunn.interface import Arrays
from gpunn.model.fitted import Fitted
from gpunn.network.epoch import AVERAGE, BEST, CERTAINTY_PENALTY, FORMER_BEST, TEMPERATURES
from gpunn.network.network import first_product
from gpunn.network.step import RATE_RATIO
from gpunn.network.training_aids import rate_ratio
from gpunn.seeds import generator
from gpunn.tables.encoding import Encoding
from gpunn.tables.extension import old_inputs
from gpunn.training.config import PerMember
from gpunn.training.line import solved_lines
from gpunn.training.plan import Plan
from gpunn.training.validation import TEMPERATURE_GRID


def starting_variables(plan: Plan) -> Stacked:
    """The parameters and their copies, the optimizer's state, and each member's settings."""
    config = plan.config
    parameters = _starting_parameters(plan)
    variables = dict(parameters)
    for prefix in (BEST, FORMER_BEST, AVERAGE) if config.keeps_average else (BEST, FORMER_BEST):
        variables |= {prefix + name: array for name, array in parameters.items()}
    zero = np.zeros((), config.dtype)
    for name, shape in plan.step.optimizer_shapes.items():
        variables[name] = np.broadcast_to(zero, (config.members, *shape))
    for name, value in _settings(plan).items():
        variables[name] = np.full(config.members, value, config.dtype)[:, None, None]
    return variables


def _settings(plan: Plan) -> dict[str, PerMember]:
    config = plan.config
    settings = {"learning_rate": config.learning_rate}
    for name in "weight_decay", "dropout", "input_penalty", "l2":
        if np.any(getattr(config, name)):  # The step does no work for a setting that is left out.
            settings[name] = getattr(config, name)
    if config.has_rate_ratios:
        for name, parameter in plan.step.network.parameters.items():
            settings[name + RATE_RATIO] = rate_ratio(parameter)
    if config.calibrates:
        settings[CERTAINTY_PENALTY] = 0
        settings |= dict(zip(TEMPERATURES, TEMPERATURE_GRID))
    return settings


def _starting_parameters(plan: Plan) -> Stacked:
    config, names = plan.config, plan.step.network.parameters
    if config.solved_rows:
        solved = zip(names, solved_lines(plan))
        return {name: np.ascontiguousarray(array, config.dtype) for name, array in solved}
    members = [_member_parameters(plan, member) for member in range(config.members)]
    return {
        name: np.stack([parameters[name] for parameters in members], dtype=config.dtype)
        for name in names
    }


def _member_parameters(plan: Plan, member: int) -> Arrays:
    """Those that the user gave, and random ones for the rest."""
    network = plan.step.network
    parameters = _given_parameters(plan, member)
    if not parameters.keys() >= network.parameters.keys():
        rng = generator(plan.config.seed, "start", member)
        drawn, _ = network.layers.draw(network.inputs, rng)
        parameters = drawn | parameters
    return {
        name: np.reshape(parameters[name], declared.matrix_shape)
        for name, declared in network.parameters.items()
    }


def _given_parameters(plan: Plan, member: int) -> Arrays:
    """The parameters of `start` or `weights`, adapted to this run's inputs."""
    config, data, network = plan.config, plan.data, plan.step.network
    if config.start:
        members = config.start.fitted.members
        parameters = members[member % len(members)].parameters
    elif config.weights:
        _check_shapes(config.weights.layers, plan)
        parameters = network.named(config.weights.layers)
    else:
        return {}
    if config.pretrained:
        parameters = _with_new_inputs(parameters, config.pretrained, data.encoding)
    if data.rescaling:  # They were made for the user's numbers, so they must undo the rescaling.
        centre, factor = data.rescaling.centre, data.rescaling.factor
        parameters = network.preceded_by(parameters, -centre * factor, 1 / factor)
    return parameters


def _check_shapes(layers: list[tuple[Host, Host]], plan: Plan) -> None:
    encoding = (plan.config.pretrained or plan.data).encoding
    sizes = encoding.width, *plan.network.sizes[1:]
    found = [(matrix.shape, bias.shape) for matrix, bias in layers]
    wanted = [((inputs, width), (width,)) for inputs, width in pairwise(sizes)]
    if found != wanted:
        raise InputError(f"weights have shapes {found}, but this network needs {wanted}.")


def _with_new_inputs(parameters: Arrays, model: Fitted, encoding: Encoding) -> Arrays:
    """Give the first weight a row of zeros for each input that `model` lacks."""
    product = first_product(model.network.layers)
    if not (product and model.encoding.scaling):
        return parameters
    name, _ = product
    # An embedding turns its few columns into many rows. Those come first, and stay as they are.
    id_columns = len(encoding.id_levels)
    other_inputs = model.encoding.width - id_columns
    embedded, old_rows = np.split(parameters[name], [len(parameters[name]) - other_inputs])
    places = old_inputs(model.encoding, encoding)[id_columns:]
    is_old = places >= 0
    new_rows = np.zeros((len(places), old_rows.shape[1]), old_rows.dtype)
    new_rows[is_old] = old_rows[places[is_old] - id_columns]
    return parameters | {name: np.concatenate([embedded, new_rows])}
