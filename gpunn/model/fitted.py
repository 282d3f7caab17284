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
    """One network of an ensemble."""

    parameters: dict[str, Host]
    history: dict[str, list[float]]
    epoch: int  # how many epochs had run when these parameters were taken
    # A file from before format 3 keeps its parameters here too, in their old layout. A checkpoint
    # from such a release identifies the model that it started from by a digest of them.
    as_stored: tuple[Host, ...] = ()


@dataclass(frozen=True)
class Fitted:
    network: Network
    members: list[Member]
    link: str  # a key of network.links.LINKS
    loss: Loss | None  # a user's own loss is None after loading, since a file holds no code
    encoding: Encoding
    targets: Targets
    recipe: str
    engine: str
    precision: str = "full"  # the precision that it was trained in
    trials: list[dict[str, Any]] | None = None  # the settings that `tune` tried
    intervals: Intervals | None = None  # only a regression that held rows out has these

    @cached_property
    def parameters(self) -> list[dict[str, Host]]:
        """The parameters of each member."""
        return [member.parameters for member in self.members]

    def select(self, X: Any, device: Device) -> Table:
        """Match a user's rows to the training columns, and warn of any that looks wrong."""
        table = self.encoding.select(X, others=self.targets.names or (), device=device)
        self.encoding.warn_of_unseen(table)
        return table

    @cached_property
    def in_float64(self) -> "Fitted":
        """The same model, with its parameters and its inputs in float64."""
        members = []
        for member in self.members:
            parameters = {name: array.astype(float) for name, array in member.parameters.items()}
            members.append(replace(member, parameters=parameters))
        return replace(self, members=members, encoding=replace(self.encoding, dtype="float64"))
