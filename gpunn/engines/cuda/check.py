"""Generated kernels meet cards that they have never run on, so each module proves itself first.

The reference is NumPy's, so that CuPy need compile nothing. Values are made up, since a layer of
zeros in the job's own would hide every gradient before it.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from gpunn.backend.device import CPU, Device, Host, to_host
from gpunn.engines.base import ABSENT, Block, Engine, Stacked
from gpunn.engines.eager import EagerEngine
from gpunn.engines.trace.capture import trace_step
from gpunn.errors import CompileError
from gpunn.interface import Array, Forward

# Rounding can put a unit on the other side of a kink. A faulty kernel is wrong by far more.
_TOLERANCE = {"float32": 2e-2, "float64": 1e-6}
_REFERENCE_WORK = 2**26  # multiply-adds in one of NumPy's several steps
_RATES = np.array([0.002, 0.01, 0.004, 0.008, 0.006])  # enough steps for two lengths of graph
_LOG_STARTS = np.array([0, 1, 4])


class _Trial:
    """NumPy runs at most two members. On the device, the members take turns at being those."""

    def __init__(self, parameters: Stacked) -> None:
        first = next(iter(parameters.values()))
        self.rng, self._dtype = np.random.default_rng(0), first.dtype
        self.members, self._turns = min(2, len(first)), np.arange(len(first)) % 2
        self._tolerance = _TOLERANCE[first.dtype.name]
        self.most_rows = max(16, _REFERENCE_WORK // sum(a[0].size for a in parameters.values()))
        self.parameters = {
            n: self.like(a, -1, 1) / a.shape[1] ** 0.5 for n, a in parameters.items()
        }

    def noise(self, shape: tuple[int, ...], low: float, high: float) -> Host:
        return (low + (high - low) * self.rng.random(shape, np.float32)).astype(self._dtype)

    def like(self, array: Host, low: float, high: float) -> Host:
        return self.noise((self.members, *array.shape[1:]), low, high)

    def spread(self, values: Any) -> Any:
        if isinstance(values, dict):
            return {name: array[self._turns] for name, array in values.items()}
        return values[self._turns]

    def compare(self, what: str, found: Stacked, expected: Stacked, start: Any = None) -> None:
        for name, values in expected.items():
            values = np.nan_to_num(values)  # a step may rightly refuse a made-up row
            change = self.spread(values - start[name] if start else values)
            values = self.spread(values)
            rounding = 100 * np.finfo(self._dtype).eps * (1 + np.linalg.norm(values))
            error, size = (
                np.linalg.norm(np.nan_to_num(found[name]) - values),
                np.linalg.norm(change),
            )
            if not error <= self._tolerance * size + rounding:
                raise CompileError(
                    f"The CUDA kernels disagree with NumPy on {what} {name}, by {error:.3g} in "
                    f"{size:.3g}. Please report this, with the GPU's name."
                )


def check_engine(engine: Engine, device: Device) -> None:
    """The engine's variables are left overwritten."""
    job, trial = engine.job, _Trial(engine.job.parameters)
    noise, spread, rows = trial.noise, trial.spread, min(job.batch, trial.most_rows)
    state = {name: trial.like(a, 0.25, 0.5) / a.shape[1] for name, a in job.state.items()}
    eager = EagerEngine(replace(job, parameters=trial.parameters, state=state), CPU)
    x, y = noise((job.batch, job.inputs), -1, 1), noise((job.batch, job.targets), 0, 1).round()
    trace = trace_step(job, job.batch)
    x = abs(x).round() if trace.looks_rows_up else x  # so that they are ids
    block = Block(x, y, noise((job.batch, 1), 0.5, 1) / rows)
    on_device = Block(*map(device.put, block))
    order = trial.rng.integers(job.batch, size=(trial.members, len(_RATES), job.batch), dtype="i4")
    keys = trial.rng.integers(2**32, size=order.shape[:2], dtype=np.uint32)
    start = trial.parameters | state
    engine.write(spread(start))

    sums = eager.gradients(block, order[:, :1], keys[:, :1])
    found = engine.gradients(on_device, spread(order[:, :1]), spread(keys[:, :1]))
    trial.compare("the sum for", found, {name: sums[name] for name in found})
    if not trace.tables:  # their gradients never come to the host
        eager.adjust(sums, _RATES[0])
        engine.adjust(spread(sums), _RATES[0])

    order[:, :, rows:] = order[:, 1::2, rows // 2 + 1 :] = ABSENT
    totals = engine.run(on_device, spread(order), _RATES, spread(keys), _LOG_STARTS)
    trial.compare("the logged", totals, eager.run(block, order, _RATES, keys, _LOG_STARTS))
    for name in job.updates:
        eager.update(name, np.full(trial.members, 0.5))
        engine.update(name, np.full(job.members, 0.5))
    trial.compare("the update of", engine.read(start), eager.read(start), start)
    if job.evaluate:
        totals = engine.evaluate(on_device, spread(order))
        trial.compare("the evaluated", totals, eager.evaluate(block, order))


def check_forward(
    run: Callable[[Stacked, Host], Array],
    forward: Forward,
    parameters: Stacked,
    shape: tuple[int, int],
) -> None:
    trial = _Trial(parameters)
    x = trial.noise((min(shape[0] + 1, trial.most_rows), shape[1]), -1, 1)
    x[::2] = abs(x[::2]).round()  # these may be ids
    members = [{n: a[m] for n, a in trial.parameters.items()} for m in range(trial.members)]
    expected = np.stack([forward(own, x, CPU.xp) for own in members])
    found = to_host(run(trial.spread(trial.parameters), x))
    trial.compare("the", {"outputs": found}, {"outputs": expected})
