"""Where arrays lie in a block of memory.

Each row is padded to whole vectors, and spare rows follow each array, so that kernels need no
edge cases. Padding holds anything at all, NaN included: only reductions must keep it out.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpunn.backend.device import Host
from gpunn.engines.cpu.builder import Target
from gpunn.engines.trace.ir import Shape

CACHE_LINE = 64
SPARE_ROWS = 16  # as tall as any product's tile, or any block that is transposed


def row_stride(columns: int, target: Target) -> int:
    stride = target.vectors(columns) * target.lanes
    # Rows a multiple of 512 bytes apart would crowd into a few sets of the cache.
    return stride + (CACHE_LINE // target.itemsize if stride * target.itemsize % 512 == 0 else 0)


@dataclass(frozen=True)
class Slot:
    offset: int  # in elements
    shape: Shape
    stride: int

    def view(self, memory: Host) -> Host:
        """The array, without padding, in each block along `memory`'s last axis."""
        rows, columns = self.shape
        padded = memory[..., self.offset : self.offset + rows * self.stride]
        return padded.reshape(*memory.shape[:-1], rows, self.stride)[..., :columns]


class Layout:
    def __init__(self, target: Target) -> None:
        self.slots: dict[object, Slot] = {}
        self.size = 0
        self._target = target

    def place(self, key: object, shape: Shape, spare_rows: int = SPARE_ROWS) -> Slot:
        if key not in self.slots:
            stride = row_stride(shape[1], self._target)
            self.slots[key] = Slot(self.size, shape, stride)
            line = CACHE_LINE // self._target.itemsize
            self.size += -(-(shape[0] + spare_rows) * stride // line) * line
        return self.slots[key]


def aligned_zeros(blocks: int, size: int, dtype: np.dtype[Any]) -> Host:
    """(blocks, size) zeros that start on a cache line."""
    raw = np.zeros(blocks * size + CACHE_LINE, dtype)
    skip = -raw.ctypes.data % CACHE_LINE // raw.itemsize
    return raw[skip : skip + blocks * size].reshape(blocks, size)
