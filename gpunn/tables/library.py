"""What scaling and decoding need of an array library, so that each is written only once."""

from typing import Protocol

from gpunn.backend.device import Host
from gpunn.interface import Array, Namespace


class Library(Protocol):
    """A place to compute in: a `Device`, the library of a user's array, or an ONNX graph."""

    @property
    def xp(self) -> Namespace: ...

    def put(self, constant: Host, /) -> Array:
        """Convert a NumPy array into one that `xp` can compute with."""
