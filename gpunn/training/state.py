"""All that a run needs in order to go on."""

import copy
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np

from gpunn.backend.device import Host
from gpunn.engines.base import Stacked
from gpunn.errors import InputError
from gpunn.interface import Arrays
from gpunn.network.epoch import AVERAGE, BEST, FORMER_BEST, TEMPERATURES
from gpunn.network.network import Network, first_product
from gpunn.network.step import RATE_RATIO
from gpunn.network.training_aids import rate_ratio
from gpunn.seeds import generator
from gpunn.tables.extension import old_inputs
from gpunn.training.config import Config
from gpunn.training.dataset import Dataset
from gpunn.training.line import solved_lines
from gpunn.training.plan import Plan

PER_MEMBER = "learning_rate", "weight_decay", "dropout", "input_penalty"
TEMPERATURE_GRID = 2 ** (np.arange(-2, 5) / 2)


@dataclass
class TrainState:
    """Each array has a leading axis of members."""

    # Parameters, their running average and best copies, the optimizer's state, and each member's
    # rate, decay and dropout. The engine has the current ones while a run goes on.
    variables: Stacked
    best_score: Host
    best_epoch: Host
    former_epoch: Host  # when the best before that was taken
    stale_epochs: Host  # since the score last improved
    temperature: Host  # of the best
    history: list[dict[str, list[float]]]
    step: int = 0
    epoch: int = 0
    position: int = 0  # steps taken in this epoch
    totals: Stacked = field(default_factory=dict)  # of those steps, as the engine summed them
    untrained_loss: float = 0.0  # what divergence is measured against
    has_stalled: bool = False

    @classmethod
    def start(cls, plan: Plan) -> "TrainState":
        config, step, data, count = plan.config, plan.step, plan.data, plan.config.members
        each = [_first_parameters(config, step.network, data, member) for member in range(count)]
        parameters = {n: np.stack([own[n] for own in each], dtype=config.dtype) for n in each[0]}
        if config.solved_rows:
            solved = (np.ascontiguousarray(array, config.dtype) for array in solved_lines(plan))
            parameters = dict(zip(parameters, solved))
        copies = ["", BEST, FORMER_BEST] + [AVERAGE] * (config.averaging < 1)
        variables = {
            prefix + name: array for prefix in copies for name, array in parameters.items()
        }
        for name, shape in step.optimizer_shapes.items():
            variables[name] = np.broadcast_to(np.zeros((), config.dtype), (count, *shape))
        settings = {name: getattr(config, name) for name in (*PER_MEMBER, "l2")}
        if config.rival_decay:
            settings["weight_decay"] = np.array([config.weight_decay, config.rival_decay])
        settings = {
            name: value
            for name, value in settings.items()
            if name == "learning_rate" or (value is not None and np.count_nonzero(value))
        }
        if config.has_own_rates:
            declared = step.network.parameters
            settings |= {name + RATE_RATIO: rate_ratio(declared[name]) for name in declared}
        if config.calibrates:
            settings |= {"doubt": 0, **dict(zip(TEMPERATURES, TEMPERATURE_GRID))}
        for name, value in settings.items():
            variables[name] = np.full(count, value, config.dtype)[:, None, None]
        counters = (np.zeros(count, int) for _ in range(3))
        history = [{"loss": [], "learning_rate": []} for _ in range(count)]  # type: ignore[var-annotated]
        return cls(variables, np.full(count, np.inf), *counters, np.ones(count), history)  # type: ignore[call-arg, arg-type]

    def of_members(self, members: Host) -> "TrainState":
        """Between epochs."""
        arrays: Any = {n: v[members] for n, v in vars(self).items() if isinstance(v, np.ndarray)}
        variables = {name: array[members] for name, array in self.variables.items()}
        history = [copy.deepcopy(self.history[member]) for member in members]
        return replace(self, **arrays, variables=variables, history=history)

    def record(self, columns: dict[str, Host], scores: Host, is_going: Host) -> Host:
        """Add the epochs just ended to the history, and return whose best the last one is."""
        for member in np.flatnonzero(is_going):
            for name, values in columns.items():
                self.history[member].setdefault(name, []).extend(values[member].tolist())
        is_best = is_going & (scores <= self.best_score)  # the latest wins a tie
        self.stale_epochs = np.where(is_best & (scores < self.best_score), 0, self.stale_epochs + 1)
        self.former_epoch = np.where(is_best, self.best_epoch, self.former_epoch)
        self.best_epoch = np.where(is_best, self.epoch, self.best_epoch)
        self.best_score = np.where(is_best, scores, self.best_score)
        return is_best


def _first_parameters(config: Config, network: Network, data: Dataset, member: int) -> Arrays:
    given = _given_parameters(config, network, data, member)
    if given and (rescaling := data.rescaling):  # they act on the user's numbers, so that is undone
        centre, factor = rescaling.centre, rescaling.factor
        given = network.preceded_by(given, -centre * factor, 1 / factor)
    declared, rng = network.parameters, generator(config.seed, "start", member)
    drawn = {} if given.keys() >= declared.keys() else network.layers.draw(network.inputs, rng)[0]
    return {
        name: np.reshape((drawn | given)[name], declared[name].matrix_shape) for name in declared
    }


def _given_parameters(config: Config, network: Network, data: Dataset, member: int) -> Arrays:
    """Those of `start` or `weights`. An input that their model lacked has no effect at first."""
    origin = config.origin
    if config.start:
        members = config.start.fitted.members
        given = members[member % len(members)].parameters
    elif config.weights:
        sizes = (origin.encoding if origin else data.encoding).width, *network.sizes[1:]
        found = [(matrix.shape, bias.shape) for matrix, bias in config.weights.layers]
        wanted = [(shape, shape[1:]) for shape in pairwise(sizes)]
        if found != wanted:
            raise InputError(f"weights have shapes {found}, but this network needs {wanted}.")
        given = network.named(config.weights.layers)
    else:
        return {}
    if not (
        origin and origin.encoding.scaling and (product := first_product(origin.network.layers))
    ):
        return given
    name, places = product[0], old_inputs(origin.encoding, data.encoding)
    # An embedding makes many rows of its few columns. They come first, and stay as they are.
    ids = len(data.encoding.id_levels)
    embedded, others = np.split(given[name], [len(given[name]) - origin.encoding.width + ids])
    others = np.pad(others, ((0, 1), (0, 0)))[np.maximum(places[ids:] - ids, -1)]
    return given | {name: np.concatenate([embedded, others])}
