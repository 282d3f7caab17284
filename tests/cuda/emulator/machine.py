"""The CUDA runtime and driver. Methods in camel case are theirs, as CuPy names them."""

import ctypes
import functools
import itertools
import mmap
import sys
import threading
from collections import Counter

import numpy as np

from tests.cuda.emulator import native, ptx
from tests.cuda.emulator.streams import Stream

_HEAP_BYTES, _GRANULE, _HISTORY_PER_BYTE = 2**32, 256, 3  # the last two as in memory.h
_SHARED_BYTES = 48 * 2**10
_NO_RESERVE = 0x4000  # Linux's MAP_NORESERVE
_UPLOAD, _DOWNLOAD = 1, 2
_NO_MEMORY, _BAD_CONFIGURATION, _NO_DRIVER, _BAD_DEVICE, _CAPTURING = 2, 9, 35, 101, 900
# Threads a block, multiprocessors, sm_90, and how much slower float64 is.
_ATTRIBUTES = {1: 1024, 16: 132, 75: 9, 76: 0, 87: 2}


class KernelFaultError(AssertionError):
    """On a GPU this would be a crash, a hang, or a result that depends on timing."""


def _error(status):
    from cupy_backends.cuda.api.runtime import CUDARuntimeError

    return CUDARuntimeError(status)


def _untouched(size):
    return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | _NO_RESERVE), np.uint8)


class Machine:
    def __init__(self):
        self._heap, self._heap_end = _untouched(_HEAP_BYTES), 0
        self._owners = _untouched(_HEAP_BYTES // _GRANULE)  # each granule's device + 1, or 0
        self._history = _untouched(_HEAP_BYTES * _HISTORY_PER_BYTE)
        self._allocations, self._pinned = {}, {}
        self._objects, self._handles = (
            {("null", gpu): Stream() for gpu in (0, 1)},
            itertools.count(16),
        )
        self._thread = threading.local()
        self.status, self.driver_version = _NO_DRIVER, 0

    def switch_on(self):
        self.status, self.driver_version, self.memory = 0, 13000, 2**31
        self.counts = Counter()
        self.refuses_graphs = False
        self.attributes = dict(_ATTRIBUTES)
        self.contexts = set()  # the GPUs that have been opened
        self.refusals = {}  # by GPU, the status with which opening it fails
        self.crash = 0  # the status with which every kernel fails
        self._thread.__dict__.clear()

    def switch_off(self):
        self.status, self.driver_version = _NO_DRIVER, 0
        self.deviceSynchronize()
        if cupy := sys.modules.get("cupy"):
            cupy.get_default_memory_pool().free_all_blocks()

    @property
    def used(self):
        return sum(self._allocations.values())

    def stream(self, handle):
        return self._objects[handle or ("null", self.getDevice())]

    def _new(self, value):
        self._objects[handle := next(self._handles)] = value
        return handle

    def _streams(self):
        return [value for value in self._objects.values() if isinstance(value, Stream)]

    def _outside_capture(self, stream):
        if stream.captured is not None:
            raise _error(_CAPTURING)
        return stream

    def _nothing(self, *arguments):
        pass

    _deviceEnsurePeerAccess = moduleUnload = _nothing
    streamDestroy = eventDestroy = graphDestroy = graphExecDestroy = _nothing

    # Devices

    def getDeviceCount(self):
        if self.status:
            raise _error(self.status)
        return 2

    def getDevice(self):
        return getattr(self._thread, "device", 0)

    def setDevice(self, device):
        if device not in (0, 1):
            raise _error(_BAD_DEVICE)
        if device in self.refusals:
            raise _error(self.refusals[device])
        self._thread.device = device
        self.contexts.add(device)  # as it has been since CUDA 12

    def _ensure_context(self):
        self.setDevice(self.getDevice())

    def ctxGetCurrent(self):
        return getattr(self._thread, "device", -1) + 1

    def driverGetVersion(self):
        return self.driver_version

    def runtimeGetVersion(self):
        return 13000

    def getDeviceProperties(self, device):
        return {"name": b"Emulated GPU", "warpSize": 32}

    def deviceGetAttribute(self, attribute, device):
        return self.attributes.get(attribute, 0)

    def deviceCanAccessPeer(self, device, peer):
        return 0

    def deviceSynchronize(self):
        for stream in self._streams():
            self._outside_capture(stream).finish()

    # Memory

    def memGetInfo(self):
        return self.memory - self.used, self.memory

    def malloc(self, size):
        self._ensure_context()
        if self.used + size > self.memory:
            raise _error(_NO_MEMORY)
        start, granules = self._heap_end, -(-size // _GRANULE)
        self._heap_end += (granules // 2 + 2) * 2 * _GRANULE  # leaves a gap that no one owns
        self._heap[start : start + size] = 255  # NaN, to show a read of what was never written
        self._owners[start // _GRANULE :][:granules] = self.getDevice() + 1
        self._allocations[address := self._heap.ctypes.data + start] = size
        return address

    def free(self, address):
        self.deviceSynchronize()
        start, size = address - self._heap.ctypes.data, self._allocations.pop(address)
        self._owners[start // _GRANULE :][: -(-size // _GRANULE)] = 0

    def hostAlloc(self, size, flags):
        self.counts["pinned bytes"] += size
        memory = np.empty(size, np.uint8)
        self._pinned[memory.ctypes.data] = memory
        return memory.ctypes.data

    def freeHost(self, address):
        self.deviceSynchronize()
        del self._pinned[address]

    def pointerGetMemoryType(self, address):
        return int(any(0 <= address - start < len(own) for start, own in self._pinned.items()))

    def pointerGetAttributes(self, address):
        from cupy_backends.cuda.api.runtime import PointerAttributes

        if not 0 <= (offset := address - self._heap.ctypes.data) < _HEAP_BYTES:
            return PointerAttributes(0, 0, address, self.pointerGetMemoryType(address))
        owner = self._owners[offset // _GRANULE]
        return PointerAttributes(int(owner) - 1, address, 0, 2)

    def memcpyAsync(self, target, source, size, kind, handle):
        stream, is_pageable = self.stream(handle), not self.pointerGetMemoryType(source)
        if kind in (_UPLOAD, _DOWNLOAD):
            direction = "upload" if kind == _UPLOAD else "download"
            self._outside_capture(stream)
            self.counts.update({f"{direction}s": 1, f"{direction}ed bytes": size})
            if kind == _UPLOAD and any(s.is_busy for s in self._streams() if s is not stream):
                self.counts["overlapped bytes"] += size
        if kind == _UPLOAD and is_pageable:  # the driver takes its own copy at once
            source = ctypes.string_at(source, size)
        stream.add(functools.partial(ctypes.memmove, target, source, size))
        if kind == _DOWNLOAD and not self.pointerGetMemoryType(target):
            stream.finish()

    def memcpy(self, target, source, size, kind):
        self.memcpyAsync(target, source, size, kind, 0)
        if kind == _DOWNLOAD or (kind == _UPLOAD and self.pointerGetMemoryType(source)):
            self.stream(0).finish()

    def memcpyPeerAsync(self, target, target_device, source, source_device, size, handle):
        self.stream(handle).add(functools.partial(ctypes.memmove, target, source, size))

    def memsetAsync(self, target, value, size, handle):
        self.stream(handle).add(functools.partial(ctypes.memset, target, value, size))

    # Streams, events and graphs

    def streamCreateWithPriority(self, flags, priority):
        assert flags, "only streams that don't wait for the null stream are emulated"
        return self._new(Stream())

    def streamSynchronize(self, handle):
        self._outside_capture(self.stream(handle)).finish()

    def eventCreateWithFlags(self, flags):
        return self._new(self._nothing)

    def eventRecord(self, event, handle):
        stream = self.stream(handle)
        self._objects[event] = functools.partial(stream.finish, stream.queued)

    def eventSynchronize(self, event):
        self._objects[event]()

    def eventQuery(self, event):
        self.eventSynchronize(event)
        return 0

    def streamWaitEvent(self, handle, event):
        self.stream(handle).add(self._objects[event])

    def streamIsCapturing(self, handle):
        return self.stream(handle).captured is not None

    def streamBeginCapture(self, handle, mode=None):
        if not handle:
            raise _error(_CAPTURING)
        self._outside_capture(self.stream(handle)).captured = []

    def streamEndCapture(self, handle):
        stream = self.stream(handle)
        graph, stream.captured = stream.captured, None
        self.counts["captures"] += 1
        return self._new(graph)

    def graphInstantiate(self, graph):
        if self.refuses_graphs:
            raise _error(_CAPTURING)
        return graph

    def graphLaunch(self, graph, handle):
        self.counts["replays"] += 1
        for work in self._objects[graph]:
            self.stream(handle).add(work)

    # Kernels

    def moduleLoadData(self, image):
        self.counts["modules"] += 1
        return self._new((ptx.Module(image.decode(), self._constant), self.getDevice()))

    def moduleGetFunction(self, handle, name):
        module, device = self._objects[handle]
        return self._new((module, name, device))

    def funcGetAttribute(self, attribute, function):
        return 1024

    def launchKernel(self, function, *sizes_and_pointers):
        *sizes, shared_bytes, handle, arguments, _ = sizes_and_pointers
        (module, name, device), grid, block = self._objects[function], sizes[:3], sizes[3:]
        if device != self.getDevice():
            raise _error(_BAD_DEVICE)
        if min(sizes) < 1 or max(grid[1:]) > 65535 or np.prod(block) > 1024 or shared_bytes:
            raise _error(_BAD_CONFIGURATION)
        if (kernel := module.kernel(name)).shared_bytes > _SHARED_BYTES:
            raise _error(_BAD_CONFIGURATION)
        parameters = kernel.packed(arguments)  # which a graph keeps as they are now
        self.stream(handle).add(lambda: self._run(name, kernel, parameters, device, grid, block))

    def _constant(self, content):
        address = self.malloc(len(content))
        ctypes.memmove(address, content, len(content))
        return address

    def _run(self, name, kernel, parameters, device, grid, block):
        self.counts["kernels"] += 1
        if self.crash:
            raise _error(self.crash)
        arrays = kernel.code, kernel.constants, parameters, self._heap, self._owners, self._history
        launch = native.Launch(
            *(array.ctypes.data for array in arrays),
            *(_HEAP_BYTES, kernel.shared_bytes, kernel.local_bytes),
            *(len(kernel.constants), kernel.register_count, device),
            *(tuple(grid), tuple(block)),
        )
        line = ctypes.c_int()
        if fault := native.interpreter().run_kernel(ctypes.byref(launch), ctypes.byref(line)):
            raise KernelFaultError(f"{fault.decode()}, in {name} at: {kernel.lines[line.value]}")
