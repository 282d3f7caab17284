"""Training jobs to time, on made-up data."""

from dataclasses import dataclass
from itertools import pairwise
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

    @property
    def flops(self) -> int:
        """In the products of a whole run: three for each layer, but two for the first."""
        products = [a * b for a, b in pairwise(self.sizes)]
        return 2 * (3 * sum(products) - products[0]) * self.rows * self.epochs

    def data(self) -> tuple[Host, Host]:
        """Normal inputs, with a small random network's output, or equal classes by its rank."""
        rng, inputs = np.random.default_rng(0), self.sizes[0]
        X = rng.standard_normal((self.rows, inputs), np.float32)
        hidden = np.tanh(X @ rng.standard_normal((inputs, 8), np.float32) / inputs**0.5)
        output, classes = hidden @ rng.standard_normal(8), self.sizes[-1]
        return X, output.argsort().argsort() * classes // self.rows if classes > 1 else output


WORKLOADS = {
    "classic": Workload(120, (4, 5, 3), 120, 5000, "classic"),
    "tabular": Workload(20_000, (54, 100, 7), 200, 50),
    "digits": Workload(20_480, (784, 256, 128, 10), 256, 5),
    "wide": Workload(8192, (1024, 2048, 2048, 10), 2048, 2),
}
