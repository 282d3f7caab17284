"""Where each array lies, in one of the device's allocations or in a block's shared memory."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from gpunn.backend.device import Host
from gpunn.engines.trace.ir import Shape
from gpunn.interface import Array

_ALIGNMENT = 64  # elements; at least the 256 bytes that cuBLAS likes


class Slot(NamedTuple):
    """Its members lie side by side, so one plain copy moves them all."""

    offset: int
    shape: Shape

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]


class Layout:
    def __init__(self, name: str, members: int, alignment: int = _ALIGNMENT) -> None:
        self.name, self.members, self._alignment = name, members, alignment
        self.slots: dict[object, Slot] = {}
        self.elsewhere: dict[object, str] = {}  # C expressions that read as arrays, with no slot
        self.size = 0

    def place(self, shapes: Mapping[Any, Shape]) -> None:
        for key, shape in shapes.items():
            if key not in self.slots:
                slot = self.slots[key] = Slot(self.size, shape)
                self.size += -(-self.members * slot.size // self._alignment) * self._alignment

    def pointer(self, key: object) -> str:
        """The C expression for `member`'s array."""
        if key in self.elsewhere:
            return self.elsewhere[key]
        slot = self.slots[key]
        own = f" + member * {slot.size}" if self.members > 1 else ""
        return f"({self.name} + {slot.offset}{own})"

    def view(self, allocation: Array, key: object) -> Array:
        slot = self.slots[key]
        flat = allocation[slot.offset : slot.offset + self.members * slot.size]
        return flat.reshape(self.members, *slot.shape)


def variables_layout(shapes: Mapping[str, Shape], members: int) -> Layout:
    """Every module of a job has this one, so they can share one copy of its variables."""
    layout = Layout("variables", members)
    layout.place(shapes)
    return layout


def upload(pairs: list[tuple[Array, Host]]) -> None:
    """Set each device array, on the current stream. Zeros and repeats need not cross the bus."""
    uploaded: dict[int, Array] = {}
    for target, values in pairs:
        if not any(values.strides) and not values.flat[0]:
            target.data.memset_async(0, target.nbytes)
        elif id(values) in uploaded and uploaded[id(values)].shape == target.shape:
            target.data.copy_from_device_async(uploaded[id(values)].data, target.nbytes)
        else:
            target.set(np.ascontiguousarray(np.broadcast_to(values, target.shape), target.dtype))
            uploaded[id(values)] = target
