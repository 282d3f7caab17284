"""Where arrays lie in a block of memory.

Each row is padded to whole vectors, and spare rows follow each array, so that kernels need no
edge cases. Padding holds anything at all, NaN included: only reductions must keep it out.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpunn.backend.device import Host
from gpunn.engines.cpu.builder import Target
from gpunn.engines.integers import round_up
from gpunn.engines.trace.ir import Shape

CACHE_LINE = 64  # bytes
SPARE_ROWS = 16  # as tall as any product's tile, or any block that is transposed
_ALIASING_BYTES = 512  # rows a multiple of this apart would crowd into a few sets of the cache


def cache_line_elements(target: Target) -> int:
    return CACHE_LINE // target.itemsize


def row_stride(columns: int, target: Target) -> int:
    """Return the number of elements from one row's start to the next's."""
    stride = target.padded(columns)
    if stride * target.itemsize % _ALIASING_BYTES == 0:
        stride += cache_line_elements(target)
    return stride


@dataclass(frozen=True)
class Slot:
    offset: int  # in elements
    shape: Shape
    stride: int

    def view(self, memory: Host) -> Host:
        """View the array, without padding, in each block along `memory`'s last axis."""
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
            size = (shape[0] + spare_rows) * stride
            self.size += round_up(size, cache_line_elements(self._target))
        return self.slots[key]


def aligned_zeros(blocks: int, size: int, dtype: np.dtype[Any]) -> Host:
    """Return a (blocks, size) array of zeros that starts on a cache line."""
    raw = np.zeros(blocks * size + CACHE_LINE, dtype)
    skip = -raw.ctypes.data % CACHE_LINE // raw.itemsize
    return raw[skip : skip + blocks * size].reshape(blocks, size)
