"""Where and how a run is carried out: its network, its device, and an engine with its job."""

from typing import Any

import numpy as np

from gpunn.backend.device import CPU, Device, device_of
from gpunn.backend.selection import gpu_count, select
from gpunn.engines.base import Job, Stacked
from gpunn.engines.choose import Cost, start_engine
from gpunn.engines.summing import SummingEngine
from gpunn.engines.threads import default_threads
from gpunn.network.epoch import AVERAGE, EpochEnd
from gpunn.network.losses import SkippingGaps
from gpunn.network.network import perceptron
from gpunn.network.step import TrainingStep
from gpunn.training.checks import is_built_in
from gpunn.training.config import Config
from gpunn.training.dataset import Dataset
from gpunn.training.order import Batches
from gpunn.training.own_parts import check_parts
from gpunn.training.source import Source


class Plan:
    def __init__(self, config: Config, data: Dataset) -> None:
        self.config, self.data, ranks = config, data, data.ranks
        sizes = data.encoding.width, *config.hidden, config.outputs
        self.network = (
            config.start.fitted.network.with_inputs(sizes[0])
            if config.start
            else perceptron(sizes, config.activation, **config.layout)
        )
        check_parts(config, data)
        self.batches = batches = Batches.of(max(map(len, data.training)), config.batch_size, ranks)
        self.validates = any(ranks.gather(len(data.held[0])))
        self.judged = AVERAGE if config.averaging < 1 else ""
        table, cells = data.examples.table, self.network.sizes[0]
        if data.encoding.keeps_sparse(table):
            cells = -(-table.nnz // table.shape[0])
        batch, cells = np.max(ranks.gather((batches.size, cells)), axis=0).tolist()
        self._cost = Cost(self.network.sizes, batch, config.members, cells)
        self.device, self.threads = self._choose_device()
        self._cost.require_memory(data.examples.y.itemsize, self.device, ranks.neighbours.size)
        self.source = Source(data.examples, self.device, sharers=ranks.neighbours.size)
        weight = data.examples.weight
        self.step = TrainingStep(
            self.network,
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
        parameters = {p.name: variables[p.name] for p in self.network.parameters}
        ending = EpochEnd(self.network, self.step.loss, data.targets.task, self.judged)
        parts = self.network.activation, config.loss, config.optimizer  # a user's own may change
        are_ours = all(is_built_in(type(part)) for part in parts if part)
        job = Job(
            self.step,
            parameters,
            {name: array for name, array in variables.items() if name not in parameters},
            self.batches.size,
            data.encoding.width,
            data.examples.y.shape[1],
            ending.evaluate if self.validates else None,
            {"keep_best": ending.keep_best} | ({"average": ending.average} if self.judged else {}),
            (self.step, ending) if are_ours else None,
            self.source.is_sparse,
        )
        repays = self._cost.repays_compiling(config.epochs * self.batches.steps, device)
        engine = start_engine(job, config.engine, device, self.threads, repays)
        steps = self._cost.steps_per_call(engine.name, device, self.batches.steps)
        shape = config.members, steps, self.batches.size
        steps = min(data.ranks.gather(self.source.steps_at_a_time(shape)))
        return (engine if data.ranks.size == 1 else SummingEngine(engine, data.ranks)), steps

    def _choose_device(self) -> tuple[Device, int | None]:
        config, ranks, home = self.config, self.data.ranks, device_of(self.data.examples.table)
        wanted = str(home) if config.device in ("auto", "cuda") and home != CPU else config.device
        worth = self._cost.repays_a_gpu(config.epochs * self.batches.steps)
        device = select(wanted, fallback=config.fallback, worth_a_gpu=worth)
        if ranks.size == 1:
            return device, config.threads
        neighbours = ranks.neighbours  # who share this machine's cards and its cores
        if device != CPU and ":" not in wanted:
            device = select(f"cuda:{neighbours.place % gpu_count()}")
        return device, config.threads or default_threads(neighbours.on_own_cores)
