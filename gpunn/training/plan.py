"""Where and how a run is carried out: its network, its step, its device and its engine."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gpunn.backend.device import CPU, Device, device_of
from gpunn.backend.selection import beside_rows, select
from gpunn.engines.base import Job, Stacked
from gpunn.engines.choose import Cost, start_engine
from gpunn.engines.integers import ceil_div
from gpunn.engines.summing import SummingEngine
from gpunn.engines.threads import default_threads
from gpunn.errors import InputError
from gpunn.interface import Update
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
from gpunn.training.order import Batches, RowOrder
from gpunn.training.own_parts import check_parts
from gpunn.training.source import Source

# Making a network takes long enough to show beside a small job.
_perceptron: Callable[..., Network] = functools.lru_cache(maxsize=32)(perceptron)


class Plan:
    """Everything about a run that stays fixed while it trains."""

    def __init__(self, config: Config, data: Dataset) -> None:
        self.config = config
        self.data = data
        self.network = _network(config, data.encoding.width)  # as the finished model has it
        check_parts(config, data, self.network)
        self.batches = Batches.of(max(map(len, data.training_rows)), config.batch_size, data.pool)
        self.validates = data.has_held_out_rows
        # The prefix of the variables that are validated, and that may become the model's weights.
        self.candidate_prefix = AVERAGE if config.keeps_average else ""

        self._cost = self._estimate_cost()
        self.device = self._choose_device()
        self.threads = self._choose_threads()
        sharers = data.pool.neighbours.size
        self._cost.require_memory(data.examples.y.itemsize, self.device, sharers)
        self.source = Source(data.examples, self.device, sharers=sharers)
        self.step = self._make_step()

    @property
    def total_steps(self) -> int:
        return self.config.epochs * self.batches.steps

    def start_engine(self, variables: Stacked) -> Any:
        config, pool = self.config, self.data.pool
        is_worth_compiling = self._cost.is_worth_compiling(self.total_steps, self.device)
        job = self._make_job(variables)
        engine = start_engine(job, config.engine, self.device, self.threads, is_worth_compiling)
        return SummingEngine(engine, pool) if pool.is_shared else engine

    def steps_per_call(self, engine_name: str) -> int:
        steps = self._cost.steps_per_call(engine_name, self.device, self.batches.steps)
        steps = self.source.steps_at_a_time((self.config.members, steps, self.batches.size))
        return min(self.data.pool.gather(steps))

    def row_order(self) -> RowOrder:
        rows, pool = self.data.training_rows, self.data.pool
        return RowOrder(self.config, rows, self.batches, pool, self.source.run_length)

    def _estimate_cost(self) -> Cost:
        """Every process uses the largest share's shape, so that they all make the same choices."""
        config, network, table = self.config, self.network, self.data.examples.table
        cells = network.inputs
        if self.data.encoding.keeps_sparse(table):
            cells = ceil_div(table.nnz, table.shape[0])
        batch, cells = np.max(self.data.pool.gather((self.batches.size, cells)), axis=0).tolist()
        weights = sum(math.prod(parameter.shape) for parameter in network.parameters.values())
        return Cost(network.sizes, weights, batch, config.members, cells, config.dtype)

    def _choose_device(self) -> Device:
        config = self.config
        rows_device = device_of(self.data.examples.table)
        wanted = beside_rows(config.device, rows_device)
        may_stay_on_cpu = config.prefers_cpu and rows_device == CPU and "torch" not in wanted
        if (wanted == "auto" or may_stay_on_cpu) and not self._cost.is_worth_a_gpu(
            self.total_steps
        ):
            wanted = "cpu"
        device = select(wanted, fallback=config.fallback, place=self.data.pool.neighbours.place)
        if config.dtype == "float64" and not device.has_float64:
            raise InputError(f'{device} has no float64. Drop dtype="float64".')
        return device

    def _choose_threads(self) -> int | None:
        pool = self.data.pool
        if self.config.threads or not pool.is_shared:
            return self.config.threads
        return default_threads(pool.neighbours.processes_per_core)

    def _make_step(self) -> TrainingStep:
        config, weight = self.config, self.data.examples.weight
        has_dropout = bool(np.any(config.dropout))
        has_weightless_rows = weight is not None and not weight.all()
        return TrainingStep(
            with_aids(
                self.network, multiplies_inputs=config.multiplies_inputs, has_dropout=has_dropout
            ),
            SkippingGaps(config.loss) if self.data.has_missing_targets else config.loss,
            config.optimizer,
            config.sums_loss,
            config.least_batch_weight,
            may_be_empty=has_weightless_rows and not config.least_batch_weight,
            first_position=self.batches.first_position,
        )

    def _make_job(self, variables: Stacked) -> Job:
        data, step = self.data, self.step
        parameters = {name: variables[name] for name in step.network.parameters}
        epoch_end = EpochEnd(step.network, step.loss, data.targets.task, self.candidate_prefix)
        updates: dict[str, Update] = {"keep_best": epoch_end.keep_best}
        if self.config.keeps_average:
            updates["average"] = epoch_end.average
        return Job(
            step=step,
            parameters=parameters,
            state={name: array for name, array in variables.items() if name not in parameters},
            batch=self.batches.size,
            inputs=data.encoding.width,
            targets=data.examples.y.shape[1],
            evaluate=epoch_end.evaluate if self.validates else None,
            updates=updates,
            key=(step, epoch_end) if step.is_built_in else None,
            is_sparse=self.source.is_sparse,
            is_shared=data.pool.is_shared,
            precision=self.config.precision,
            input_variables=self._input_variables(),
        )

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


def _network(config: Config, inputs: int) -> Network:
    if config.layers is None:
        sizes = inputs, *config.hidden, config.outputs
        return _perceptron(sizes, config.activation, config.inits)
    output_layer = Dense(config.outputs, init=config.inits[1])
    return Network(Sequential(*config.layers, output_layer), inputs)
