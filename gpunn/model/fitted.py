"""All that training learns, as plain data on the host."""

from dataclasses import dataclass

from gpunn.arrays import Host
from gpunn.network.activations import Activation
from gpunn.tables.encoding import Encoding
from gpunn.tables.targets import Targets


@dataclass(frozen=True)
class Member:
    layers: list[tuple[Host, Host]]
    history: dict[str, list[float]]
    epoch: int  # how many epochs had run when these weights were taken


@dataclass(frozen=True)
class Fitted:
    members: list[Member]
    activation: Activation
    link: str  # a key of network.losses.LINKS
    encoding: Encoding
    targets: Targets
    engine: str
