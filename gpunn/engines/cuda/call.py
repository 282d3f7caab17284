"""All that varies between calls, as one upload. Kernels read it, so their graphs never change."""

import numpy as np

from gpunn.backend.device import Host
from gpunn.engines.base import Block
from gpunn.interface import Array


class CallFormat:
    """The same two records, in C and in NumPy. A Call is followed by its Steps."""

    def __init__(self, dtype: str, members: int, *, has_keys: bool) -> None:
        self._keys = members if has_keys else 1
        self.declarations = f"""
            struct Step {{
                real rate;
                int entry;  // of the log, which this step's totals are added to
                unsigned keys[{self._keys}];
            }};
            struct Call {{
                const real *x, *y, *weight;
                const int* order;
                double* log;  // (entries, members, totals)
                long long member_stride, step_stride, steps;
                int cursors[{members}];  // each member's next step
                __device__ const Step& step(int n) const {{ return ((const Step*)(this + 1))[n]; }}
            }};"""
        fields = [("rate", dtype), ("entry", "i4"), ("keys", "u4", self._keys)]
        self._step = np.dtype(fields, align=True)
        self._call = np.dtype([("words", "i8", 8), ("cursors", "i4", members)], align=True)

    def pack(
        self, block: Block, order: Array, log: Array, rates: Host, keys: Host, starts: Host
    ) -> Host:
        """An `order` of one step serves every step."""
        call, steps = np.zeros(1, self._call), np.zeros(len(rates), self._step)
        _, dealt, batch = order.shape
        addresses = [array.data.ptr for array in (*block, order, log)]
        call["words"] = [*addresses, dealt * batch, batch * (dealt > 1), len(steps)]
        steps["rate"], steps["keys"] = rates, keys[: self._keys].T
        steps["entry"] = np.searchsorted(starts, np.arange(len(steps)), side="right") - 1
        return np.concatenate([call.view(np.uint8), steps.view(np.uint8)])
