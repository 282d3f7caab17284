"""What a dataset and options come to: shapes, a device, a start, and an order of rows."""

import os
import platform
from itertools import pairwise
from typing import Any

import numpy as np

from gpunn import devices
from gpunn.arrays import Host, adopt, device_of, to_host
from gpunn.engines.base import Engine, Job
from gpunn.engines.choose import Cost, start_engine
from gpunn.errors import InputError
from gpunn.network.passes import Network, as_parameters
from gpunn.network.step import TrainingStep
from gpunn.tables.intake import is_mapped
from gpunn.training.dataset import Dataset, Examples
from gpunn.training.divergence import DivergenceWatch
from gpunn.training.loop import Course
from gpunn.training.options import Options
from gpunn.training.order import RowOrder
from gpunn.training.safeguards import watch_over
from gpunn.training.source import BLOCK_BYTES, Source
from gpunn.training.team import Team

_RUN_BYTES = 2**15  # a large file is read in pieces of this size


class Plan:
    def __init__(self, data: Dataset, options: Options, team: Team) -> None:
        self.data, self.options, self.team = data, options, team
        recipe = data.recipe
        self.rows = data.training_rows()
        counts = team.gather(len(self.rows[0]))
        self.steps = -(-sum(counts) // recipe.batch_size)
        batches = [-(-count // self.steps) for count in counts]
        self._batch = batches[team.rank] if team.size > 1 else min(recipe.batch_size, counts[0])
        self._first_position = sum(batches[: team.rank])
        self._may_be_empty = max(counts) < self.steps
        self._sizes = (data.encoding.width, *recipe.hidden, data.outputs)
        self.cost = Cost(self._sizes, max(team.gather(self._batch)), options.members)
        self.device, self.threads = self._choose_device()
        self.step = self._training_step()
        self.cost.require_memory(data.examples.y.itemsize, self.device)

    def _choose_device(self) -> tuple[str, int | None]:
        options, team = self.options, self.team
        device, threads, home = (
            options.device,
            options.threads,
            device_of(self.data.examples.table),
        )
        worth = self.cost.repays_a_gpu(self.data.recipe.epochs * self.steps)
        follows_data = device in ("auto", "cuda") and home != devices.CPU
        chosen = devices.select(
            home if follows_data else device, fallback=options.fallback, worth_a_gpu=worth
        )
        if team.size > 1:  # ranks on one machine share out its cards and its cores
            hosts = team.gather(platform.node())
            if chosen != devices.CPU and ":" not in device and not follows_data:
                neighbours_before = hosts[: team.rank].count(hosts[team.rank])
                chosen = devices.select(f"cuda:{neighbours_before % devices.gpu_count()}")
            fair_share = (os.cpu_count() or 1) // hosts.count(hosts[team.rank])
            threads = threads or max(1, min(devices.default_threads(), fair_share))
        return chosen, threads

    def source(self, examples: Examples) -> Source:
        encoding = self.data.encoding
        return Source(examples.table, encoding, examples.y, examples.weight, self.device)

    def _generator(self, purpose: str, member: int, rank: int = 0) -> np.random.Generator:
        stream = ("start", "order", "dropout").index(purpose)
        key = np.random.SeedSequence(self.options.seed, spawn_key=(stream, member, rank))
        return np.random.default_rng(key)

    def _training_step(self) -> TrainingStep:
        data, recipe = self.data, self.data.recipe
        return TrainingStep(
            Network(recipe.activation, len(self._sizes) - 1),
            data.loss,
            recipe.optimizer,
            dropout=recipe.dropout,
            weight_decay=recipe.weight_decay,
            summed=recipe.is_classic,
            least_weight=1.0,
            rate_ratios=recipe.rate_ratios(self._sizes),
            may_be_empty=self._may_be_empty,
            first_position=self._first_position,
        )

    def engine(self) -> Engine:
        repays = self.cost.repays_compiling(self.data.recipe.epochs * self.steps, self.device)
        engine = start_engine(self._job(), self.options.engine, self.device, self.threads, repays)
        return self.team.join(engine)

    def _job(self) -> Job:
        data, options, recipe, step = self.data, self.options, self.data.recipe, self.step
        starts = [as_parameters(self._start(member)) for member in range(options.members)]
        parameters = {n: np.stack([s[n] for s in starts], dtype=options.dtype) for n in starts[0]}
        if recipe.is_tabular:
            parameters["scale"] = np.ones((options.members, 1, self._sizes[0]), options.dtype)
        state = step.start(parameters, np)
        return Job(step, parameters, state, self._batch, self._sizes[0], data.examples.y.shape[1])

    def _start(self, member: int) -> list[tuple[Host, Host]]:
        shapes = list(pairwise(self._sizes))
        if self.options.weights is not None:
            return _given_layers(self.options.weights, shapes)
        rng, draw = self._generator("start", member), self.data.recipe.start
        return [draw(rng, *shape, depth == len(shapes)) for depth, shape in enumerate(shapes, 1)]

    def course(self, epochs: int, engine: Engine) -> Course:
        recipe, options, table = self.data.recipe, self.options, self.data.examples.table
        members, total = range(options.members), recipe.epochs * self.steps
        generators = [self._generator("order", member, self.team.rank) for member in members]
        is_large_file = is_mapped(table) and table.nbytes > 8 * BLOCK_BYTES
        order = RowOrder(
            self.rows,
            self.steps,
            self._batch,
            generators if options.shuffle else None,
            run_length=max(1, _RUN_BYTES // table[0].nbytes) if is_large_file else 1,
            evenly=self.team.size > 1,
        )

        def rates(steps: Host) -> Host:
            return np.asarray(recipe.learning_rate * recipe.schedule.factor(steps / total, np))

        seeds = np.zeros(options.members, np.uint32)
        if recipe.dropout:
            seeds[:] = [self._generator("dropout", member).integers(2**32) for member in members]
        per_call = min(self.team.gather(self.cost.steps_per_call(engine.name, self.device)))
        return Course(epochs, self.steps, order, rates, seeds, per_call)

    def watch(self, engine: Engine, source: Source) -> DivergenceWatch:
        data = self.data
        advice = f"Lower learning_rate, which was {data.recipe.learning_rate:g}"
        advice += "." if data.recipe.is_tabular else ", or scale the inputs and targets."
        start = engine.job.parameters
        return watch_over(self.step, start, source, self.rows[0], advice, self.team)


def _given_layers(given: Any, shapes: list[tuple[int, int]]) -> list[tuple[Host, Host]]:
    try:
        layers = [tuple(to_host(adopt(a)).astype(np.float64) for a in layer) for layer in given]
        found = [(weights.shape, bias.shape) for weights, bias in layers]
    except (TypeError, ValueError) as error:
        raise InputError(f"weights must be a list of (W, b) pairs of arrays: {error}") from None
    wanted = [(shape, shape[1:]) for shape in shapes]
    if found != wanted:
        raise InputError(f"weights have shapes {found}, but this network and data need {wanted}.")
    if not all(np.isfinite(array).all() for layer in layers for array in layer):
        raise InputError("weights must all be finite numbers.")
    return [(weights, bias) for weights, bias in layers]
