"""What the network and the engines agree on, so that neither imports the other."""

from typing import Any, NamedTuple, Protocol, TypeAlias

# The standard has no importable types: an array is NumPy's, CuPy's or the tracer's.
Array: TypeAlias = Any
Namespace: TypeAlias = Any
Arrays: TypeAlias = dict[str, Array]

# After a parameter's name: a sum that is 0 in just those of its rows that a batch did not look up.
# `adjust` must leave those rows as they are, so an engine may skip them.
USES = ".uses"
SQUARED_NORM = "squared_norm"  # of all the parameters' sums; an engine adds it if a job asks
NORM_UNIT = 2.0**24  # it is in these units, or a large gradient's square would overflow float32


class Rows(NamedTuple):
    """A batch, or one shard of it. Every array is 2-D."""

    x: Array  # (rows, inputs)
    y: Array  # (rows, targets)
    weight: Array  # (rows, 1); 0 marks an absent row
    position: Array  # (rows, 1) uint32 or int64: each row's place in the whole batch
    key: Array  # (1, 1), likewise: this step's random bits


class Step(Protocol):
    """One step of training, as two pure functions of one member's variables."""

    def gradients(self, variables: Arrays, rows: Rows, xp: Namespace) -> Arrays:
        """Sums over rows: one under each parameter's name, and (1, 1) totals under others."""

    def adjust(
        self, variables: Arrays, sums: Arrays, schedule_factor: Array, xp: Namespace
    ) -> Arrays:
        """The variables that change, by elementwise work alone."""


class Evaluate(Protocol):
    """(1, 1) totals over rows."""

    def __call__(self, variables: Arrays, rows: Rows, xp: Namespace) -> Arrays: ...


class Update(Protocol):
    """The variables that change between steps, by elementwise work with a (1, 1) amount."""

    def __call__(self, variables: Arrays, amount: Array, xp: Namespace) -> Arrays: ...


class Forward(Protocol):
    """A function from parameters and input rows to output rows."""

    def __call__(self, parameters: Arrays, x: Array, xp: Namespace) -> Array: ...
