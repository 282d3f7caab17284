"""Where each array lies, in the device's one allocation or in a block's shared memory."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from gpunn.engines.trace.ir import Shape

_ALIGNMENT = 64  # elements; at least the 256 bytes that cuBLAS likes


class Slot(NamedTuple):
    """Its members lie side by side, so one plain copy moves them all."""

    offset: int
    members: int  # 1 for an array that all share
    shape: Shape

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]


class Layout:
    def __init__(self, name: str, members: int, alignment: int = _ALIGNMENT) -> None:
        self.name, self.members, self._alignment = name, members, alignment
        self.slots: dict[object, Slot] = {}
        self.size = 0

    def place(self, shapes: Mapping[Any, Shape], *, is_common: bool = False) -> None:
        for key, shape in shapes.items():
            if key not in self.slots:
                slot = self.slots[key] = Slot(self.size, 1 if is_common else self.members, shape)
                self.size += -(-slot.members * slot.size // self._alignment) * self._alignment

    def view(self, arena: Any, key: object) -> Any:
        slot = self.slots[key]
        flat = arena[slot.offset : slot.offset + slot.members * slot.size]
        return flat.reshape(slot.members, *slot.shape)

    def pointer(self, key: object) -> str:
        """The C expression for `member`'s array."""
        slot = self.slots[key]
        own = f" + member * {slot.size}" if slot.members > 1 else ""
        return f"({self.name} + {slot.offset}{own})"
