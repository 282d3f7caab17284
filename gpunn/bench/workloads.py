"""Training jobs to time, on made-up data."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from gpunn.backend.device import Host


@dataclass(frozen=True)
class Workload:
    rows: int
    sizes: tuple[int, ...]  # inputs, hidden layers, classes
    batch_size: int
    epochs: int
    recipe: str = "plain"

    @property
    def options(self) -> dict[str, Any]:
        return {
            "recipe": self.recipe,
            "task": "classification",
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
        """Normal inputs, in equal classes by their rank under a small random network."""
        rng, inputs = np.random.default_rng(0), self.sizes[0]
        X = rng.standard_normal((self.rows, inputs), np.float32)
        hidden = np.tanh(X @ rng.standard_normal((inputs, 8), np.float32) / inputs**0.5)
        ranks = (hidden @ rng.standard_normal(8)).argsort().argsort()
        return X, ranks * self.sizes[-1] // self.rows


WORKLOADS = {
    "classic": Workload(120, (4, 5, 3), 120, 5000, "classic"),
    "tabular": Workload(20_000, (54, 100, 7), 200, 50),
    "digits": Workload(20_480, (784, 256, 128, 10), 256, 5),
    "wide": Workload(8192, (1024, 2048, 2048, 10), 2048, 2),
}
