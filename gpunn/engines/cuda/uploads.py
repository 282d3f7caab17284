"""A learner's batch and its call, as one upload from pinned memory."""

import contextlib
from collections import deque
from typing import Any

import numpy as np

from gpunn.backend.device import Host, cupy
from gpunn.engines.base import ABSENT, Block, Job
from gpunn.engines.cuda.call import CallFormat
from gpunn.interface import Array

_MOST_QUEUED = 64  # the host waits only when it is this many steps ahead of the device
_MOST_PINNED_BYTES = 2**26  # or sooner if batches are large, since pinned memory is scarce
_CALL_BYTES = 256  # room for a call of one step


class _Pinned:
    """One upload's memory on the host, with a view of each of its parts."""

    def __init__(self, record: np.dtype[Any], call: CallFormat) -> None:
        self.memory = cupy().cuda.alloc_pinned_memory(record.itemsize)
        self.sent = cupy().cuda.Event(disable_timing=True)
        content = np.frombuffer(self.memory, record, count=1)[0]
        content["call"] = 0
        self.header, steps = call.views(content["call"][: call.size(1)])
        self.rate = steps["rate"]
        self.keys = steps["keys"]
        self.order = content["order"]
        self.batch = [content[name] for name in Block._fields]


class Uploads:
    """Uploads batches of one size. Kernels read `on_device`, which starts with their call."""

    def __init__(self, job: Job, call: CallFormat) -> None:
        # x comes last, so that the upload can stop short of it when it is on the device already.
        widths = {"weight": 1, "y": job.targets, "x": job.inputs}
        fields: list[Any] = [("call", "u1", _CALL_BYTES), ("order", "i4", job.batch)]
        fields += [(name, job.dtype.str, (job.batch, width)) for name, width in widths.items()]
        self._record = np.dtype(fields, align=True)
        self._call = call
        self.on_device = cupy().empty(self._record.itemsize, np.uint8)
        self._offsets = {name: field[1] for name, field in (self._record.fields or {}).items()}
        self._numbers = np.arange(job.batch, dtype=np.int32)
        self._most_queued = max(2, min(_MOST_QUEUED, _MOST_PINNED_BYTES // self._record.itemsize))
        self._queued: deque[_Pinned] = deque()

    def send(
        self, batch: list[Array | Host], log: Array, rate: float, key: int, stream: Any
    ) -> None:
        """`batch` is x, y and the weights. Those that are on the device are read where they lie."""
        pinned = self._unused_memory()
        rows, inputs = batch[0].shape
        start = self.on_device.data.ptr
        pinned.order[:rows] = self._numbers[:rows]
        pinned.order[rows:] = ABSENT
        addresses = []
        size = self._offsets["weight"]  # the call and the order are always sent
        for name, array, place in zip(Block._fields, batch, pinned.batch):
            if isinstance(array, np.ndarray):
                place[:rows] = array
                addresses.append(start + self._offsets[name])
                size = max(size, self._offsets[name] + place.nbytes)
            else:
                addresses.append(array.data.ptr)
        order = start + self._offsets["order"]
        # These are the fields of a CallHeader, for one step. Making one would take longer.
        pinned.header[:] = *addresses, order, log.data.ptr, 0, 0, 1, inputs
        pinned.rate[0] = rate
        pinned.keys[0] = key
        self.on_device.data.copy_from_host_async(pinned.memory.ptr, size, stream)
        pinned.sent.record(stream)
        self._queued.append(pinned)

    def __del__(self) -> None:
        """Wait for the last upload, or CuPy could reuse its pinned memory too soon."""
        with contextlib.suppress(Exception):  # there may be none, or CUDA may have failed
            self._queued[-1].sent.synchronize()

    def _unused_memory(self) -> _Pinned:
        if len(self._queued) < self._most_queued:
            return _Pinned(self._record, self._call)
        self._queued[0].sent.synchronize()
        return self._queued.popleft()
