"""Loops of a user's own to time: one `Learner.step` a call, on made-up batches from the host."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpunn import nn
from gpunn.backend.device import Device, Host
from gpunn.bench.jobs import Outcome
from gpunn.errors import InputError
from gpunn.options import whole
from gpunn.training.checks import float_type

_BATCHES = 64


@dataclass(frozen=True)
class Loop:
    kind: str  # "relu", "sine", "residual" or "embedding"
    sizes: tuple[int, ...]  # inputs, hidden widths and outputs; an embedding's output is the first
    batch_size: int
    levels: int = 0  # in each of an embedding's two columns
    epochs: int = 4  # passes over the batches in one timed call
    threads: int | None = None
    dtype: str = "float32"

    def with_options(self, sizes: Sequence[int] | None, options: dict[str, Any]) -> "Loop":
        count = whole(1)
        checks = {"dtype": float_type, "batch_size": count, "epochs": count, "threads": count}
        for name in options.keys() - checks.keys():
            raise InputError(f"A loop takes sizes, {', '.join(checks)}, but not {name}.")
        widths = tuple(whole(1)("Each size", size) for size in sizes or self.sizes)
        if len(widths) < 3:
            raise InputError(f"sizes must have inputs, a hidden width and outputs, not {widths}.")
        checked = {name: checks[name](name, value) for name, value in options.items()}
        return replace(self, sizes=widths, **checked)

    def network(self) -> nn.Sequential:
        inputs, *hidden, outputs = self.sizes
        layers: list[Any] = []
        if self.kind == "embedding":
            layers.append(nn.Embedding([self.levels] * 2, max(1, inputs // 2)))
        if self.kind == "residual":
            layers.append(nn.Dense(hidden[0]))
        for width in hidden:
            if self.kind == "residual":
                inner = nn.Dense(width), nn.Activation("gelu"), nn.Dense(hidden[0])
                layers.append(nn.Residual(nn.LayerNorm(), *inner))
            else:
                layers += nn.Dense(width), nn.Activation("sine" if self.kind == "sine" else "relu")
        return nn.Sequential(*layers, nn.Dense(outputs))

    def batches(self) -> list[tuple[Host, Host]]:
        """Make batches of numbers, or of ids of which low ones are common, with a smooth target."""
        rng = np.random.default_rng(0)
        inputs = 2 if self.levels else self.sizes[0]
        outputs = self.sizes[-1]
        x = rng.uniform(-1, 1, (_BATCHES, self.batch_size, inputs))
        if self.levels:
            x = np.floor(abs(x) ** 3 * (self.levels - 1))
        angles = x / max(1, self.levels) @ rng.normal(0, 2 / inputs**0.5, (inputs, outputs))
        return list(zip(x.astype(self.dtype), np.sin(angles).astype(self.dtype)))

    def name(self, swept: str | None) -> str:
        settings = {name: value for name, value in vars(self).items() if value and name != swept}
        if swept == "width":
            settings["sizes"] = self.sizes[0], *["width"] * len(self.sizes[1:-1]), self.sizes[-1]
        words = (f"{name}={value}".replace("'", "") for name, value in settings.items())
        return ", ".join([f"{_BATCHES * self.epochs:,} steps of a Learner", *words])

    def varied(self, name: str, value: int) -> "Loop":
        if name == "width":
            inputs, *hidden, outputs = self.sizes
            return replace(self, sizes=(inputs, *[value] * len(hidden), outputs))
        return self.with_options(None, {name: value})

    def contender(self, device: Device, engine: str) -> Callable[[], Outcome]:
        """The first call makes the learner, and each call goes on with it."""
        batches = self.batches()
        get_learner = functools.cache(lambda: self._learner(batches[0][0], str(device), engine))
        losses: list[float] = []

        def call() -> Outcome:
            learner = get_learner()
            steps = [learner.step(x, y) for _ in range(self.epochs) for x, y in batches]
            losses.extend([float(steps[0]), float(steps[-1])])
            predict = functools.partial(learner.predict, batches[0][0])
            return Outcome(learner.device, learner.engine, losses, predict)

        return call

    def untrained_predictions(self, like: Outcome) -> Host:
        x, _ = self.batches()[0]
        return np.asarray(self._learner(x, "cpu", "eager").predict(x))

    def _learner(self, x: Host, device: str, engine: str) -> nn.Learner:
        return nn.Learner(self.network(), x, device=device, engine=engine, threads=self.threads)


LOOPS = {
    "control": Loop("relu", (8, 64, 64, 4), 32),
    "critic": Loop("relu", (23, 256, 256, 1), 256),
    "residual": Loop("residual", (32, 128, 128, 128, 1), 256),
    "field": Loop("sine", (2, 64, 64, 64, 3), 4096),
    "ratings": Loop("embedding", (64, 64, 1), 512, levels=100_000),
}
