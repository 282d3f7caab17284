"""Training jobs to time, on made-up data."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpunn.backend.device import Host
from gpunn.errors import InputError


@dataclass(frozen=True)
class Workload:
    rows: int
    sizes: tuple[int, ...]  # inputs, hidden layers, and classes; or 1 for a number
    batch_size: int
    epochs: int
    recipe: str = "plain"
    mixed_on: str | None = None  # on "cpu" or on "gpu", the suite also times it in mixed precision

    def __post_init__(self) -> None:
        if len(self.sizes) < 2 or min(self.sizes) < 1 or self.sizes[-1] > self.rows:
            raise InputError(
                f"sizes must run from the inputs to at most {self.rows:,} classes (one a row), as "
                f"in (54, 100, 7), or to 1 for a number. Got {self.sizes}."
            )

    @property
    def options(self) -> dict[str, Any]:
        return {
            "recipe": self.recipe,
            "task": "classification" if self.sizes[-1] > 1 else "regression",
            "hidden": self.sizes[1:-1],
            "batch_size": self.batch_size,
            "epochs": self.epochs,
        }

    def data(self) -> tuple[Host, Host]:
        """Make normal inputs. The target is a random network's output, or classes of its ranks."""
        rng = np.random.default_rng(0)
        inputs, *_, classes = self.sizes
        X = rng.standard_normal((self.rows, inputs), np.float32)
        hidden = np.tanh(X @ rng.standard_normal((inputs, 8), np.float32) / inputs**0.5)
        output = hidden @ rng.standard_normal(8)
        if classes == 1:
            return X, output
        ranks = output.argsort().argsort()
        return X, ranks * classes // self.rows


WORKLOADS = {
    "classic": Workload(120, (4, 5, 3), 120, 5000, "classic"),
    "tabular": Workload(20_000, (54, 100, 7), 200, 50),
    "digits": Workload(20_480, (784, 256, 128, 10), 256, 5),
    "wide": Workload(8192, (1024, 2048, 2048, 10), 2048, 2, mixed_on="cpu"),
}
