"""The compiled CUDA engine: owns the device's memory, and captures and replays steps."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from gpunn.backend.device import Device, Host, cupy
from gpunn.engines.base import Block, Job, Stacked
from gpunn.engines.cuda.check import check_against_eager
from gpunn.engines.cuda.program import BlasProduct, Launch, Program, Slot, generate
from gpunn.engines.cuda.tasks import THREADS
from gpunn.engines.trace.capture import SUM, trace_evaluation, trace_step
from gpunn.errors import CompileError
from gpunn.interface import Array

_GRAPH_STEPS = (32, 4, 1)  # any number of steps is replayed from graphs of these lengths
_STAGED_ROWS = 2**22  # row numbers uploaded at a time
_MOST_STAGED_STEPS = 4096

_checked: weakref.WeakKeyDictionary[Program, set[Device]] = weakref.WeakKeyDictionary()


@functools.lru_cache(maxsize=64)
def _stream(cupy: Any, device: Device, thread: int) -> Any:
    """One for all of a thread's jobs, since CuPy reuses freed memory only within a stream."""
    return cupy.cuda.Stream(non_blocking=True)


class CudaEngine:
    """Use it with its device current. All its memory is allocated before any capture."""

    name = "compiled"

    def __init__(self, job: Job, device: Device) -> None:
        self.job, self._cupy = job, cupy()
        self._program = generate(trace_step(job, job.batch), job.members)
        programs = [self._program]  # they share the variables
        if job.evaluate:
            programs.append(generate(trace_evaluation(job, job.batch), job.members))
        self._evaluation, size = programs[-1], max(program.size for program in programs)
        self._stream = _stream(self._cupy, device, threading.get_ident())
        self._graphs: dict[Program, dict[int, Any]] = {}
        self._blocks: dict[Program, Block] = {}
        self._capacity = max(1, min(_MOST_STAGED_STEPS, _STAGED_ROWS // (job.batch * job.members)))
        with self._on_stream():
            zeros, steps = self._cupy.zeros, (self._capacity, job.members)
            self._arena = zeros((job.members, size), dtype=job.dtype)
            self._order = zeros((*steps, job.batch), dtype=np.int32)
            self._keys = zeros(steps, dtype=np.uint32)
            self._rates = zeros(self._capacity, dtype=job.dtype)
            self._logs = {
                p: zeros((*steps, len(p.trace.totals)), dtype=job.dtype) for p in programs
            }
            self._cursor = zeros(job.members, dtype=np.int32)
        try:
            modules = {p: self._cupy.RawModule(code=p.source(size)) for p in programs}
            self._kernels = {
                (program, launch.name): module.get_function(launch.name)
                for program, module in modules.items()
                for launch in program.launches
            }
            if any(device not in _checked.setdefault(program, set()) for program in programs):
                check_against_eager(self, device)
                for program in programs:
                    _checked.setdefault(program, set()).add(device)
        except (CompileError, MemoryError):
            raise
        except Exception as error:  # NVRTC, the driver and CuPy each have their own classes
            raise CompileError(f"The CUDA kernels failed to build or run: {error}") from error
        self.write(job.parameters | job.state)

    def run(self, block: Block, order: Host, rates: Host, keys: Host) -> dict[str, Host]:
        return self._run(self._program, block, order, rates, keys)

    def evaluate(self, block: Block, order: Host) -> dict[str, Host]:
        unused = np.zeros(order.shape[:2], np.uint32)
        totals = self._run(self._evaluation, block, order, unused[0], unused)
        return {name: log.sum(axis=1, dtype=np.float64) for name, log in totals.items()}

    def update(self, name: str, amounts: Host) -> None:
        self.write({("copy", "rate"): amounts})
        with self._on_stream():
            self._launch(self._program, [self._program.updates[name]])

    def _run(
        self, program: Program, block: Block, order: Host, rates: Host, keys: Host
    ) -> dict[str, Host]:
        logs = []
        with self._on_stream():
            for start in range(0, len(rates), self._capacity):
                part = slice(start, start + self._capacity)
                steps = self._stage(program, block, order[:, part], rates[part], keys[:, part])
                self._take_steps(program, steps)
                logs.append(self._logs[program][:steps].get())
        log = np.concatenate(logs)
        return {
            name.removeprefix(SUM): log[..., i].T for i, name in enumerate(program.trace.totals)
        }

    def gradients(self, block: Block, order: Host, keys: Host) -> Stacked:
        with self._on_stream():
            self._stage(self._program, block, order, np.zeros(1), keys)
            self._launch(self._program, self._program.gradients)
        return {n.removeprefix(SUM): a for n, a in self.read(self._program.trace.sums).items()}

    def adjust(self, sums: Stacked, rate: float) -> None:
        self.write({SUM + name: total for name, total in sums.items()})
        with self._on_stream():
            self._view(self._program.slots["copy", "rate"]).fill(rate)
            self._launch(self._program, [self._program.adjust])

    def read(self, names: Iterable[str]) -> Stacked:
        slots = {name: self._program.slots[name] for name in names}
        with self._on_stream():
            return {
                name: self._view(slot).get().reshape(-1, *slot.shape)
                for name, slot in slots.items()
            }

    def write(self, values: Mapping[Any, Host]) -> None:
        with self._on_stream():
            for name, array in values.items():
                flat = np.ascontiguousarray(array, self.job.dtype).reshape(len(array), -1)
                self._view(self._program.slots[name])[...] = self._cupy.asarray(flat)

    @contextlib.contextmanager
    def _on_stream(self) -> Iterator[None]:
        """Our stream, which capture needs, waits for no other; so wait on entering and leaving."""
        self._cupy.cuda.get_current_stream().synchronize()
        with self._stream:
            try:
                yield
            finally:
                self._stream.synchronize()

    def _view(self, slot: Slot) -> Array:
        """(members, elements)"""
        return self._arena[:, slot.offset : slot.offset + slot.shape[0] * slot.shape[1]]

    def _stage(self, program: Program, block: Block, order: Host, rates: Host, keys: Host) -> int:
        """Upload all that these steps need, so that nothing crosses between them."""
        if block is not self._blocks.get(program):  # a graph holds addresses, but not the arrays
            self._blocks[program], self._graphs[program] = block, {}
        steps = len(rates)
        self._order[:steps].set(np.ascontiguousarray(order.swapaxes(0, 1)))
        self._keys[:steps].set(np.ascontiguousarray(keys.T))
        self._rates[:steps].set(rates.astype(self.job.dtype))
        self._cursor.fill(0)
        return steps

    def _take_steps(self, program: Program, steps: int) -> None:
        step, graphs = [*program.gradients, program.adjust], self._graphs[program]
        if program.uses_blas:  # CuPy cannot capture cuBLAS
            self._launch(program, step * steps)
            return
        for length in _GRAPH_STEPS:
            replays, steps = divmod(steps, length)
            if replays and length not in graphs:
                graphs[length] = self._capture(program, step * length)
            for _ in range(replays):
                graphs[length].launch(self._stream)

    def _capture(self, program: Program, launches: list[Launch | BlasProduct]) -> Any:
        self._stream.begin_capture()
        try:
            self._launch(program, launches)
        except BaseException:
            with contextlib.suppress(RuntimeError):  # or the stream would stay unusable
                self._stream.end_capture()
            raise
        return self._stream.end_capture()

    def _launch(self, program: Program, launches: Iterable[Launch | BlasProduct]) -> None:
        block = self._blocks.get(program, ())
        extras = {
            "gather": (*block, self._order, self._rates, self._keys, self._cursor),
            "compute": (),
            "adjust": (self._logs[program], self._cursor),
        }
        for launch in launches:
            if isinstance(launch, Launch):
                grid, arguments = (launch.blocks, self.job.members), extras[launch.kind]
                self._kernels[program, launch.name](grid, (THREADS,), (self._arena, *arguments))
                continue
            slots = launch.left, launch.right, launch.out
            left, right, out = (self._view(slot)[0].reshape(slot.shape) for slot in slots)
            left, right = (m.T if t else m for m, t in zip((left, right), launch.transposed))
            self._cupy.matmul(left, right, out=out)
