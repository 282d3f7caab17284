"""Generated kernels meet cards that they have never run on, so each program proves itself first."""

from dataclasses import replace

import numpy as np

from gpunn.backend.device import Device
from gpunn.engines.base import Block, Engine, Stacked
from gpunn.engines.eager import EagerEngine
from gpunn.errors import CompileError

# Rounding can put a unit on the other side of a kink, and TF32 keeps only ten bits. A faulty
# kernel is wrong by far more than either.
_TOLERANCE = {"float32": 2e-2, "float64": 1e-6}


def check_against_eager(engine: Engine, device: Device) -> None:
    """Compare one step on made-up values. The engine's variables are left overwritten."""
    job, rng = engine.job, np.random.default_rng(0)

    def noise(shape: tuple[int, ...], low: float, high: float) -> np.ndarray:
        return (low + (high - low) * rng.random(shape, np.float32)).astype(job.dtype)

    # Not the job's own values, among which a layer of zeros would hide every gradient before it.
    parameters = {n: noise(a.shape, -1, 1) / a.shape[1] ** 0.5 for n, a in job.parameters.items()}
    state = {n: noise(a.shape, 0.25, 0.5) / a.shape[1] for n, a in job.state.items()}
    y = noise((job.batch, job.targets), 0, 1).round()
    arrays = noise((job.batch, job.inputs), -1, 1), y, noise((job.batch, 1), 0.5, 1)
    block = Block(*(device.put(array) for array in arrays))
    order = np.stack([rng.permutation(job.batch)[None] for _ in range(job.members)]).astype(
        np.int32
    )
    keys = rng.integers(2**32, size=(job.members, 1), dtype=np.uint32)

    eager = EagerEngine(replace(job, parameters=parameters, state=state), device)
    start = parameters | state
    engine.write(start)
    sums = eager.gradients(block, order, keys)
    _compare("the sum for", engine.gradients(block, order, keys), sums)
    engine.adjust(sums, 0.5)
    eager.adjust(sums, 0.5)
    expected = eager.read(start)
    _compare("the update of", engine.read(start), expected, start)

    for name in job.updates:
        for each in engine, eager:
            each.write(start)
            each.update(name, np.full(job.members, 0.5))
        _compare(f"the {name} of", engine.read(start), eager.read(start), start)
    if job.evaluate:
        _compare("the evaluated", engine.evaluate(block, order), eager.evaluate(block, order))

    # Then the way that training takes steps, with its graph and its log.
    engine.write(start)
    totals = engine.run(block, order, np.array([0.5]), keys)
    _compare("the logged", totals, {name: sums[name][:, 0] for name in totals})


def _compare(what: str, found: Stacked, expected: Stacked, start: Stacked | None = None) -> None:
    for name, values in expected.items():
        size = np.linalg.norm(values - start[name] if start else values)
        rounding = 100 * np.finfo(values.dtype).eps * (1 + np.linalg.norm(values))
        error = np.linalg.norm(found[name] - values)
        if not error <= _TOLERANCE[values.dtype.name] * size + rounding:
            raise CompileError(
                f"The CUDA kernels disagree with the eager step on {what} {name}, by {error:.3g} "
                f"in {size:.3g}. Please report this, with the GPU's name."
            )
