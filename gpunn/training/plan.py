"""Where and how a run is carried out: its network, its device, and an engine with its job."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gpunn.backend.device import CPU, Device, device_of
from gpunn.backend.selection import beside_rows, select
from gpunn.engines.base import Job, Stacked
from gpunn.engines.choose import Cost, start_engine
from gpunn.engines.summing import SummingEngine
from gpunn.engines.threads import default_threads
from gpunn.errors import InputError
from gpunn.network.containers import Sequential
from gpunn.network.epoch import AVERAGE, BEST, FORMER_BEST, EpochEnd
from gpunn.network.layers import Dense
from gpunn.network.losses import SkippingGaps
from gpunn.network.network import Network, perceptron
from gpunn.network.step import TrainingStep, moment_names
from gpunn.network.training_aids import with_aids
from gpunn.options import is_built_in
from gpunn.training.config import Config
from gpunn.training.dataset import Dataset
from gpunn.training.order import Batches
from gpunn.training.own_parts import check_parts
from gpunn.training.source import Source


class Plan:
    def __init__(self, config: Config, data: Dataset) -> None:
        self.config, self.data, ranks = config, data, data.ranks
        self.network = network = _network(config, data.encoding.width)
        check_parts(config, data, network)
        self.batches = batches = Batches.of(max(map(len, data.training)), config.batch_size, ranks)
        self.validates = any(ranks.gather(len(data.held[0])))
        self.judged = AVERAGE if config.averaging < 1 else ""
        table, cells = data.examples.table, network.inputs
        if data.encoding.keeps_sparse(table):
            cells = -(-table.nnz // table.shape[0])
        batch, cells = np.max(ranks.gather((batches.size, cells)), axis=0).tolist()
        self._cost = Cost(network.sizes, _size(network), batch, config.members, cells, config.dtype)
        self.device, self.threads = self._choose_device()
        if config.dtype == "float64" and not self.device.has_float64:
            raise InputError(f'{self.device} has no float64. Drop dtype="float64".')
        self._cost.require_memory(data.examples.y.itemsize, self.device, ranks.neighbours.size)
        self.source = Source(data.examples, self.device, sharers=ranks.neighbours.size)
        weight = data.examples.weight
        has_dropout = bool(np.any(config.dropout))
        self.step = TrainingStep(
            with_aids(network, multiplies_inputs=config.multiplies_inputs, has_dropout=has_dropout),
            SkippingGaps(config.loss) if data.has_gaps else config.loss,
            config.optimizer,
            config.sums_loss,
            config.least_weight,
            may_be_empty=not (config.least_weight or weight is None or weight.all()),
            first_position=batches.first_position,
        )

    def start_engine(self, variables: Stacked) -> tuple[Any, int]:
        """The engine, and how many steps to give it at a time."""
        config, data, device = self.config, self.data, self.device
        parameters = {name: variables[name] for name in self.step.network.parameters}
        ending = EpochEnd(self.step.network, self.step.loss, data.targets.task, self.judged)
        job = Job(
            self.step,
            parameters,
            {name: array for name, array in variables.items() if name not in parameters},
            self.batches.size,
            data.encoding.width,
            data.examples.y.shape[1],
            ending.evaluate if self.validates else None,
            {"keep_best": ending.keep_best} | ({"average": ending.average} if self.judged else {}),
            (self.step, ending) if self.step.is_built_in else None,
            self.source.is_sparse,
            is_shared=data.ranks.size > 1,
            precision=config.precision,
            input_variables=self._input_variables(),
        )
        repays = self._cost.is_worth_compiling(config.epochs * self.batches.steps, device)
        engine = start_engine(job, config.engine, device, self.threads, repays)
        steps = self._cost.steps_per_call(engine.name, device, self.batches.steps)
        shape = config.members, steps, self.batches.size
        steps = min(data.ranks.gather(self.source.steps_at_a_time(shape)))
        return (engine if data.ranks.size == 1 else SummingEngine(engine, data.ranks)), steps

    def _input_variables(self) -> frozenset[str]:
        """A dense first layer's weight and multipliers, with their moments and copies."""
        network, optimizer = self.step.network, self.step.optimizer
        # A user's optimizer might turn a gradient of 0 into NaN.
        if not (network.starts_dense and is_built_in(type(optimizer))):
            return frozenset()
        names = []
        for name in map(network.leaves[0].name_of, ("weight", "multiplier")):
            copies = [prefix + name for prefix in (AVERAGE, BEST, FORMER_BEST)]
            names += [name, *copies, *moment_names(name, optimizer)]
        return frozenset(names)

    def _choose_device(self) -> tuple[Device, int | None]:
        config, ranks, home = self.config, self.data.ranks, device_of(self.data.examples.table)
        wanted = beside_rows(config.device, home)
        may_choose = wanted == "auto" or (config.is_pilot and home == CPU and "torch" not in wanted)
        if may_choose and not self._cost.is_worth_a_gpu(config.epochs * self.batches.steps):
            wanted = "cpu"
        neighbours = ranks.neighbours  # who share this machine's cards and its cores
        device = select(wanted, fallback=config.fallback, place=neighbours.place)
        if ranks.size == 1:
            return device, config.threads
        return device, config.threads or default_threads(neighbours.on_own_cores)


# Making one shows beside a small job.
_perceptron: Callable[..., Network] = functools.lru_cache(maxsize=32)(perceptron)


def _network(config: Config, inputs: int) -> Network:
    if config.layers is None:
        return _perceptron(
            (inputs, *config.hidden, config.outputs), config.activation, config.inits
        )
    return Network(Sequential(*config.layers, Dense(config.outputs, init=config.inits[1])), inputs)


def _size(network: Network) -> int:
    return sum(math.prod(parameter.shape) for parameter in network.parameters.values())
