"""Where each array lies, in one of the device's allocations or in a block's shared memory."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from gpunn.backend.device import Host
from gpunn.engines.integers import round_up
from gpunn.engines.trace.ir import Shape
from gpunn.interface import Array

_ALIGNMENT = 64  # elements; at least the 256 bytes that cuBLAS likes


class Slot(NamedTuple):
    """An array's place. All members' copies lie side by side, so one transfer moves them all."""

    offset: int
    shape: Shape

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]


class Layout:
    def __init__(self, name: str, members: int, alignment: int = _ALIGNMENT) -> None:
        self.name = name  # of the C pointer to the allocation
        self.members = members
        self._alignment = alignment
        self.slots: dict[object, Slot] = {}
        self.elsewhere: dict[object, str] = {}  # C expressions that read as arrays, with no slot
        self.size = 0

    def place(self, shapes: Mapping[Any, Shape]) -> None:
        for key, shape in shapes.items():
            if key not in self.slots:
                slot = self.slots[key] = Slot(self.size, shape)
                self.size += round_up(self.members * slot.size, self._alignment)

    def pointer(self, key: object) -> str:
        """Return a C expression for the array of the member that the variable `member` names."""
        if key in self.elsewhere:
            return self.elsewhere[key]
        slot = self.slots[key]
        member_offset = f" + member * {slot.size}" if self.members > 1 else ""
        return f"({self.name} + {slot.offset}{member_offset})"

    def view(self, allocation: Array, key: object) -> Array:
        slot = self.slots[key]
        flat = allocation[slot.offset : slot.offset + self.members * slot.size]
        return flat.reshape(self.members, *slot.shape)


def variables_layout(shapes: Mapping[str, Shape], members: int) -> Layout:
    """Lay out a job's variables. All of its modules do so alike, and can share one copy."""
    layout = Layout("variables", members)
    layout.place(shapes)
    return layout


def upload(pairs: list[tuple[Array, Host]]) -> None:
    """Set each device array, on the current stream. Zeros and repeats need not cross the bus."""
    uploaded: dict[int, Array] = {}
    for target, values in pairs:
        is_broadcast_zero = not any(values.strides) and not values.flat[0]
        if is_broadcast_zero:
            target.data.memset_async(0, target.nbytes)
        elif id(values) in uploaded and uploaded[id(values)].shape == target.shape:
            target.data.copy_from_device_async(uploaded[id(values)].data, target.nbytes)
        else:
            target.set(np.ascontiguousarray(np.broadcast_to(values, target.shape), target.dtype))
            uploaded[id(values)] = target
