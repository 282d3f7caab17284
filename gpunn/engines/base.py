"""What every engine offers. Host arrays cross this boundary with a leading axis of members."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from gpunn.backend.device import Host
from gpunn.interface import USES, Array, Evaluate, Step, Update

Stacked: TypeAlias = dict[str, Host]  # each array is (members, rows, columns)
ABSENT = -1  # fills the end of a short batch in a row order
# An engine may call this while it waits for its device. It prepares the next call's rows, and
# returns their order, or None if there is no next call.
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
    is_sparse: bool = False  # whether a block's x is a SciPy CSR matrix, on the CPU
    is_shared: bool = False  # whether the sums are added to those of other processes
    needs_norm: bool = False  # whether `adjust` also gets the gradient's SQUARED_NORM
    precision: str = "full"  # "mixed" lets products round their operands, if that is faster
    # These variables have a row for each input. If any are named, an engine may pad x with
    # columns of zeros, and pad them with rows of zeros.
    input_variables: frozenset[str] = frozenset()

    @property
    def variable_shapes(self) -> dict[str, tuple[int, int]]:
        """One member's shape of each parameter, and then of each state array."""
        return {name: array.shape[1:] for name, array in (self.parameters | self.state).items()}

    @property
    def first_member(self) -> dict[str, Host]:
        """The parameters of the first member."""
        return {name: array[0] for name, array in self.parameters.items()}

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
        """Pick the sums that belong to no parameter. These totals are logged at each step."""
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
        """Take the first half of one step. `order` and `keys` are shaped as for `run`."""

    def adjust(self, sums: Stacked, rate: float) -> None:
        """Take the second half of the step that `gradients` began."""

    def evaluate(self, block: Block, order: Host) -> dict[str, Host]:
        """Sum `job.evaluate`'s totals over the batches of `order`, in float64 for each member."""

    def update(self, name: str, amounts: Host) -> None:
        """Apply one of `job.updates`, with an amount for each member."""

    def read(self, names: Iterable[str]) -> Stacked:
        """Return copies of these parameters or state arrays."""

    def write(self, values: Stacked) -> None:
        """Replace some parameters or state arrays."""


@np.errstate(all="ignore")
def summed(totals: dict[str, Host], starts: Host) -> dict[str, Host]:
    """Add up each step's totals from each of `starts` to the next, as `Engine.run` must."""
    return {name: np.add.reduceat(log, starts, axis=1, dtype=float) for name, log in totals.items()}
