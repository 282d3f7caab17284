"""Checking each module against NumPy before use, since it may never have run on such a card.

The reference is NumPy's, so that CuPy need compile nothing. Values are made up, since a parameter
of zeros in the real job could hide the gradients of all the work before it.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gpunn.backend.device import CPU, Device, Host, to_host
from gpunn.engines.base import ABSENT, Block, Engine, Job, Stacked
from gpunn.engines.eager import EagerEngine
from gpunn.engines.trace.capture import trace_step
from gpunn.errors import CompileError
from gpunn.interface import Array, Forward

# Rounding can put a value on the other side of a kink. A faulty kernel is wrong by far more.
_TOLERANCE = {"float32": 2e-2, "float64": 1e-6}
_ROUNDING_ULPS = 100  # an error of this many last places passes, however small the change was
_REFERENCE_MEMBERS = 2  # enough to show that members are kept apart
_REFERENCE_WORK = 2**26  # the most multiply-adds in one of NumPy's steps
_LEAST_ROWS = 16  # even a very large job is checked on this many
_RATES = np.array([0.002, 0.01, 0.004, 0.008, 0.006])  # enough steps for two lengths of graph
_LOG_STARTS = np.array([0, 1, 4])


class _Trial:
    """Made-up values for NumPy's few members. The device's members repeat those in turn."""

    def __init__(self, parameters: Stacked) -> None:
        first = next(iter(parameters.values()))
        self.rng = np.random.default_rng(0)
        self.members = min(_REFERENCE_MEMBERS, len(first))
        self._dtype = first.dtype
        self._reference_of_member = np.arange(len(first)) % _REFERENCE_MEMBERS
        size = sum(array[0].size for array in parameters.values())
        self.most_rows = max(_LEAST_ROWS, _REFERENCE_WORK // size)
        self.parameters = {
            name: self.uniform_like(array, -1, 1) / array.shape[1] ** 0.5
            for name, array in parameters.items()
        }

    def uniform(self, shape: tuple[int, ...], low: float, high: float) -> Host:
        return (low + (high - low) * self.rng.random(shape, np.float32)).astype(self._dtype)

    def uniform_like(self, array: Host, low: float, high: float) -> Host:
        return self.uniform((self.members, *array.shape[1:]), low, high)

    def repeated(self, array: Host) -> Host:
        """Turn an array for NumPy's members into one for the device's."""
        return array[self._reference_of_member]

    def each_repeated(self, arrays: Stacked) -> Stacked:
        return {name: self.repeated(array) for name, array in arrays.items()}

    def compare(
        self, what: str, found: Stacked, expected: Stacked, start: Stacked | None = None
    ) -> None:
        """Errors are measured against the expected values, or against their change from `start`."""
        for name, values in expected.items():
            values = np.nan_to_num(values)  # a step may rightly refuse a made-up row
            size = np.linalg.norm(self.repeated(values - start[name] if start else values))
            values = self.repeated(values)
            error = np.linalg.norm(np.nan_to_num(found[name]) - values)
            rounding = _ROUNDING_ULPS * np.finfo(self._dtype).eps * (1 + np.linalg.norm(values))
            if not error <= _TOLERANCE[self._dtype.name] * size + rounding:
                raise CompileError(
                    f"The CUDA kernels disagree with NumPy on {what} {name}, by {error:.3g} in "
                    f"{size:.3g}. Please report this, with the GPU's name."
                )


def check_engine(engine: Engine, device: Device) -> None:
    """Compare an engine's methods with the eager engine's. This overwrites its variables."""
    job = engine.job
    trace = trace_step(job, job.batch)
    trial = _Trial(job.parameters)
    repeated = trial.repeated
    rows = min(job.batch, trial.most_rows)
    state = {
        name: trial.uniform_like(array, 0.25, 0.5) / array.shape[1]
        for name, array in job.state.items()
    }
    block = _made_up_block(trial, job, rows, has_ids=trace.looks_rows_up)
    on_device = Block(*map(device.put, block))
    order = trial.rng.integers(job.batch, size=(trial.members, len(_RATES), job.batch), dtype="i4")
    keys = trial.rng.integers(2**32, size=order.shape[:2], dtype=np.uint32)
    start = trial.parameters | state
    eager = EagerEngine(replace(job, parameters=trial.parameters, state=state), CPU)
    engine.write(trial.each_repeated(start))

    # The two halves of a step.
    sums = eager.gradients(block, order[:, :1], keys[:, :1])
    found = engine.gradients(on_device, repeated(order[:, :1]), repeated(keys[:, :1]))
    trial.compare("the sum for", found, {name: sums[name] for name in found})
    if not trace.tables:  # their gradients never come to the host
        eager.adjust(sums, _RATES[0])
        engine.adjust(trial.each_repeated(sums), _RATES[0])

    # Whole steps, of which every other one has a short batch, and then the updates.
    order[:, :, rows:] = ABSENT
    order[:, 1::2, rows // 2 + 1 :] = ABSENT
    totals = engine.run(on_device, repeated(order), _RATES, repeated(keys), _LOG_STARTS)
    trial.compare("the logged", totals, eager.run(block, order, _RATES, keys, _LOG_STARTS))
    for name in job.updates:
        eager.update(name, np.full(trial.members, 0.5))
        engine.update(name, np.full(job.members, 0.5))
    trial.compare("the update of", engine.read(start), eager.read(start), start)
    if job.evaluate:
        totals = engine.evaluate(on_device, repeated(order))
        trial.compare("the evaluated", totals, eager.evaluate(block, order))


def _made_up_block(trial: _Trial, job: Job, rows: int, *, has_ids: bool) -> Block:
    x = trial.uniform((job.batch, job.inputs), -1, 1)
    if has_ids:
        x = abs(x).round()
    y = trial.uniform((job.batch, job.targets), 0, 1).round()
    return Block(x, y, weight=trial.uniform((job.batch, 1), 0.5, 1) / rows)


def check_forward(
    run: Callable[[Stacked, Host], Array],
    forward: Forward,
    parameters: Stacked,
    shape: tuple[int, int],
) -> None:
    """Compare `run` with `forward`. One row more than a pass takes also checks a short pass."""
    trial = _Trial(parameters)
    pass_rows, inputs = shape
    x = trial.uniform((min(pass_rows + 1, trial.most_rows), inputs), -1, 1)
    x[::2] = abs(x[::2]).round()  # these may be ids
    expected = []
    for member in range(trial.members):
        member_parameters = {name: array[member] for name, array in trial.parameters.items()}
        expected.append(forward(member_parameters, x, CPU.xp))
    found = to_host(run(trial.each_repeated(trial.parameters), x))
    trial.compare("the", {"outputs": found}, {"outputs": np.stack(expected)})
