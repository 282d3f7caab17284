"""An engine that shares each batch with the engines of other processes."""

from typing import Any

import numpy as np

from gpunn.backend.device import Host
from gpunn.backend.pool import Pool
from gpunn.engines.base import Block, Engine, Meanwhile, Stacked, summed


class SummingEngine:
    """Sums gradients over a pool of processes, between the two halves of each step."""

    def __init__(self, engine: Engine, pool: Pool) -> None:
        self._engine = engine
        self._pool = pool

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run(
        self,
        block: Block,
        order: Host,
        rates: Host,
        keys: Host,
        starts: Host,
        meanwhile: Meanwhile = None,
    ) -> dict[str, Host]:
        totals: dict[str, list[Host]] = {}
        for step, rate in enumerate(rates):
            sums = self.gradients(block, order[:, step : step + 1], keys[:, step : step + 1])
            self._engine.adjust(sums, rate)
            for name in self._engine.job.totals_among(sums):
                totals.setdefault(name, []).append(sums[name][:, 0, 0].copy())
        return summed({name: np.stack(each, axis=1) for name, each in totals.items()}, starts)

    def gradients(self, block: Block, order: Host, keys: Host) -> Stacked:
        return self._pool.sum_each(self._engine.gradients(block, order, keys))
