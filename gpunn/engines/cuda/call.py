"""All that varies between calls, as one upload. Kernels read it, so their graphs never change."""

from typing import NamedTuple

import numpy as np

from gpunn.backend.device import Host
from gpunn.engines.base import Block
from gpunn.interface import Array


class CallHeader(NamedTuple):
    """The 64-bit fields that a Call starts with. The first five are addresses on the device."""

    x: int
    y: int
    weight: int
    order: int
    log: int
    member_stride: int  # in the order
    step_stride: int  # 0 repeats one batch
    steps: int
    inputs: int  # the columns that x really has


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
            // A place in x, y and the weights, taken as one matrix.
            template <class Real>
            __device__ Real* cell(
                Real* x, Real* y, Real* weight, int inputs, int targets, size_t row, int column
            ) {{
                if (column < inputs) return x + row * inputs + column;
                if (column < inputs + targets) return y + row * targets + column - inputs;
                return weight + row;
            }}
            struct Call {{
                const real *x, *y, *weight;
                const int* order;
                double* log;  // (entries, members, totals)
                long long member_stride, step_stride, steps, inputs;
                int cursors[{members}];  // each member's next step

                __device__ const Step& step(int n) const {{ return ((const Step*)(this + 1))[n]; }}

                // An absent row is the batch's first, with no weight.
                // INPUTS may be more than x has, and those columns are 0.
                template <int INPUTS, int TARGETS>
                __device__ real batch_cell(size_t member, int cursor, int row, int column) const {{
                    const int* const batch = order + member * member_stride + cursor * step_stride;
                    const int own = batch[row], first = max(batch[0], 0);
                    const int picked = own < 0 ? first : own;
                    const int given = inputs, padding = INPUTS - given;
                    const int source = column < given ? column : max(column - padding, 0);
                    const real value = *cell(x, y, weight, given, TARGETS, picked, source);
                    const bool is_padding = column >= given && column < INPUTS;
                    return is_padding || (own < 0 && column == INPUTS + TARGETS) ? 0 : value;
                }}

                // Every load comes before any store, so that none waits for another.
                template <int N>
                __device__ void add_to_log(double (&totals)[N], int cursor, size_t member) const {{
                    const size_t entry = step(cursor).entry;
                    double* const own = log + (entry * {members} + member) * N;
                    if (cursor && step(cursor - 1).entry == entry)
                        for (int n = 0; n < N; ++n) totals[n] += own[n];
                    for (int n = 0; n < N; ++n) own[n] = totals[n];
                }}
            }};"""
        fields = [("rate", dtype), ("entry", "i4"), ("keys", "u4", self._keys)]
        self._step = np.dtype(fields, align=True)
        fields = [("header", "i8", len(CallHeader._fields)), ("cursors", "i4", members)]
        self._call = np.dtype(fields, align=True)

    def size(self, steps: int) -> int:
        """Count the bytes in a call of this many steps."""
        return self._call.itemsize + steps * self._step.itemsize

    def views(self, content: Host) -> tuple[Host, Host]:
        """View a call's bytes as its header and its steps."""
        call, steps = np.split(content, [self._call.itemsize])
        return call.view(self._call)["header"][0], steps.view(self._step)

    def pack(
        self, block: Block, order: Array, log: Array, rates: Host, keys: Host, starts: Host
    ) -> Host:
        """Return a call's bytes. An `order` of one step serves every step."""
        content = np.zeros(self.size(len(rates)), np.uint8)
        header, steps = self.views(content)
        _, order_steps, batch = order.shape
        header[:] = CallHeader(
            x=block.x.data.ptr,
            y=block.y.data.ptr,
            weight=block.weight.data.ptr,
            order=order.data.ptr,
            log=log.data.ptr,
            member_stride=order_steps * batch,
            step_stride=batch if order_steps > 1 else 0,
            steps=len(steps),
            inputs=block.x.shape[1],
        )
        steps["rate"] = rates
        steps["keys"] = keys[: self._keys].T
        steps["entry"] = np.searchsorted(starts, np.arange(len(steps)), side="right") - 1
        return content
