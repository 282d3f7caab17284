"""What every engine offers. Host arrays cross this boundary with a leading axis of members."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from gpunn.backend.device import Host
from gpunn.interface import NORM_UNIT, USES, Array, Evaluate, Namespace, Step, Update

Stacked: TypeAlias = dict[str, Host]  # each array is (members, rows, columns)
ABSENT = -1  # fills the end of a short batch in a row order
# Makes the next call's rows ready, and returns their order if there is a next call.
Meanwhile: TypeAlias = Callable[[], Host | None] | None


class Block(NamedTuple):
    """Rows to train on: C-ordered arrays of the job's dtype, on the engine's device."""

    x: Array  # (rows, inputs)
    y: Array  # (rows, targets)
    weight: Array  # (rows, 1)


@dataclass(frozen=True)
class Job:
    """Functions, the starting values of their variables, and the shape of their batches."""

    step: Step
    parameters: Stacked
    state: Stacked  # the other variables
    batch: int
    inputs: int
    targets: int
    evaluate: Evaluate | None = None
    updates: Mapping[str, Update] = field(default_factory=dict)
    key: Hashable = None  # if set, equal keys promise equal functions, which are then traced once
    is_sparse: bool = False  # a block's x is then a SciPy CSR matrix, on the CPU
    is_shared: bool = False  # its sums are added to those of other processes
    measures: bool = False  # `adjust` also gets the sum SQUARED_NORM
    precision: str = "full"  # "mixed" lets products round their operands, if that is faster
    # The variables with a row for each input, if an engine may add inputs and rows that are 0.
    input_variables: frozenset[str] = frozenset()

    @property
    def members(self) -> int:
        return len(next(iter(self.parameters.values())))

    @property
    def dtype(self) -> np.dtype[Any]:
        return next(iter(self.parameters.values())).dtype

    @property
    def size(self) -> int:
        """The number of parameters in one member."""
        return sum(array[0].size for array in self.parameters.values())

    def totals_among(self, sums: Iterable[str]) -> list[str]:
        """The names of those that are logged, since they concern no one parameter."""
        return [name for name in sums if name.removesuffix(USES) not in self.parameters]


class Engine(Protocol):
    name: str  # "eager" or "compiled"
    job: Job
    precision: str  # "mixed" only if some product really rounds its operands

    def run(
        self,
        block: Block,
        order: Host,
        rates: Host,
        keys: Host,
        starts: Host,
        meanwhile: Meanwhile = None,
    ) -> dict[str, Host]:
        """Take steps, and return each total, summed from each of `starts` to the next.

        `order` is int32 (members, steps, batch) and picks rows of `block`; `rates` is (steps,)
        and `keys` is uint32 (members, steps). Totals are float64 (members, starts). An engine
        that leaves the host idle calls `meanwhile`.
        """

    def gradients(self, block: Block, order: Host, keys: Host) -> Stacked:
        """The first half of one step, whose `order` and `keys` are shaped as for `run`."""

    def adjust(self, sums: Stacked, rate: float) -> None:
        """The second half of the step that `gradients` began."""

    def evaluate(self, block: Block, order: Host) -> dict[str, Host]:
        """Each of `job.evaluate`'s totals over the batches of `order`, in float64 by member."""

    def update(self, name: str, amounts: Host) -> None:
        """Apply one of `job.updates`, with an amount for each member."""

    def read(self, names: Iterable[str]) -> Stacked:
        """Copies of these parameters or state arrays."""

    def write(self, values: Stacked) -> None:
        """Replace some parameters or state arrays."""


@np.errstate(all="ignore")
def summed(totals: dict[str, Host], starts: Host) -> dict[str, Host]:
    """From each step's totals to what `Engine.run` returns."""
    return {n: np.add.reduceat(log, starts, axis=1, dtype=float) for n, log in totals.items()}


def squared_norm(arrays: Iterable[Array], xp: Namespace) -> Array:
    return sum(xp.sum(xp.square(array * (1 / NORM_UNIT)), keepdims=True) for array in arrays)
