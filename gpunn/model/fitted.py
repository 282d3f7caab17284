"""All that training learns, as plain data on the host."""

from dataclasses import dataclass, replace
from typing import Any

from gpunn.backend.device import Device, Host
from gpunn.forking import cached_property
from gpunn.model.intervals import Intervals
from gpunn.network.losses import Loss
from gpunn.network.network import Network
from gpunn.tables.encoding import Encoding
from gpunn.tables.intake import Table
from gpunn.tables.targets import Targets


@dataclass(frozen=True)
class Member:
    parameters: dict[str, Host]
    history: dict[str, list[float]]
    epoch: int  # how many epochs had run when these parameters were taken
    # If it was read from an older file: a checkpoint of that time knows its start model by these.
    as_stored: tuple[Host, ...] = ()


@dataclass(frozen=True)
class Fitted:
    network: Network
    members: list[Member]
    link: str  # a key of network.links.LINKS
    loss: Loss | None  # None for a user's own, once stored: a file holds no code
    encoding: Encoding
    targets: Targets
    recipe: str
    engine: str
    precision: str = "full"  # of its training
    trials: list[dict[str, Any]] | None = None  # of the search that found it
    intervals: Intervals | None = None  # if it predicts numbers, and had rows held out

    @cached_property
    def parameters(self) -> list[dict[str, Host]]:
        """Each member's."""
        return [member.parameters for member in self.members]

    def select(self, X: Any, device: Device) -> Table:
        """The columns of a user's rows that the model takes."""
        table = self.encoding.select(X, others=self.targets.names or (), device=device)
        self.encoding.warn_of_unseen(table)
        return table

    @cached_property
    def in_float64(self) -> "Fitted":
        members = [
            replace(m, parameters={name: a.astype(float) for name, a in m.parameters.items()})
            for m in self.members
        ]
        return replace(self, members=members, encoding=replace(self.encoding, dtype="float64"))
