"""Which engine runs a job. That rests on shapes alone, so the same job gives the same bits."""

import warnings
from dataclasses import dataclass
from itertools import pairwise

from gpunn.backend.device import CPU, Device
from gpunn.backend.selection import float64_slowdown
from gpunn.engines.base import Engine, Job
from gpunn.engines.eager import EagerEngine
from gpunn.errors import CompileError, GpunnWarning, OutOfMemoryError

ENGINES = ("auto", "eager", "compiled")
PRECISIONS = ("full", "mixed")
_COMPILE_SECONDS = 0.25
_GPU_START_SECONDS = 3.0  # importing CuPy, starting CUDA and compiling
_GPU_FLOPS = 3e12  # a second, in float32 on a small card
_CALL_SECONDS = 0.05  # Python looks up this often, for Ctrl-C, progress and divergence
_LONGER_IF_COMPILED = 4  # the estimate is for slow hardware, and a call costs 0.3 ms


@dataclass(frozen=True)
class Cost:
    """Rough seconds for one step, from the widths of its products, inputs first."""

    sizes: tuple[int, ...]
    weights: int  # how many numbers a member learns
    batch: int = 1
    members: int = 1
    cells: int = 0  # in a row, if the CPU can skip the other inputs
    dtype: str = "float32"

    @property
    def _flops(self) -> int:
        return 6 * sum((a + 1) * b for a, b in pairwise(self.sizes)) * self.batch

    def seconds(self, engine: str, device: Device) -> float:
        layers = len(self.sizes) - 1
        flops = self._flops
        if device.gpu is not None:
            overhead = 8e-6 if engine == "compiled" else 4e-4 * self.members
            return layers * overhead + self.members * flops / _GPU_FLOPS
        if self.cells and device == CPU:
            flops -= 6 * (self.sizes[0] - self.cells) * self.sizes[1] * self.batch
        compiled = 1e-6 + flops / 1.2e11 + self.weights * 1e-9
        units = self.batch * sum(self.sizes[1:])
        extra = (layers + 1) * 6e-5 + self.weights * 5e-9 + units * 4e-9
        return self.members * (compiled + (extra if engine == "eager" else 0))

    def is_worth_compiling(self, steps: int, device: Device) -> bool:
        if device != CPU:  # for an eager step, CuPy would compile dozens of kernels of its own
            return True
        saved = steps * (self.seconds("eager", device) - self.seconds("compiled", device))
        share = 0.4 if len(self.sizes) == 2 else 1  # one layer has few kernels
        return saved > share * _COMPILE_SECONDS

    def is_worth_a_gpu(self, steps: int) -> bool:
        on_cpu, on_gpu = (steps * self.seconds("compiled", device) for device in (CPU, Device(0)))
        if self.dtype == "float64" and 2 * on_cpu > _GPU_START_SECONDS:  # asking imports CuPy
            on_cpu *= 2
            on_gpu += steps * self.members * self._flops / _GPU_FLOPS * (float64_slowdown() - 1)
        return on_cpu - on_gpu > _GPU_START_SECONDS

    def steps_per_call(self, engine: str, device: Device, steps_per_epoch: int) -> int:
        # With one step in an epoch, all of a call's steps share one order.
        limit = 2**24 // (self.members * (self.batch if steps_per_epoch > 1 else 8))
        seconds = _CALL_SECONDS * (_LONGER_IF_COMPILED if engine == "compiled" else 1)
        return max(1, min(int(seconds / self.seconds(engine, device)), limit))

    def require_memory(self, itemsize: int, device: Device, sharers: int = 1) -> None:
        """`sharers` processes need as much of this machine's."""
        # A weight has its gradient, two moments and a few copies; a unit has z, a and d_z.
        units = sum(self.sizes[1:]) + (
            self.cells if self.cells and device == CPU else self.sizes[0]
        )
        needed = self.members * itemsize * (10 * self.weights + 3 * self.batch * units)
        for place in {device, CPU} if needed * sharers > 2**26 else ():
            if needed > (free := place.free_bytes() // (sharers if place == CPU else 1)):
                raise OutOfMemoryError(
                    f"A {'-'.join(map(str, self.sizes))} network at batch {self.batch:,} needs "
                    f"about {needed / 2**30:,.1f} GiB of memory, and {place} has "
                    f"{free / 2**30:,.1f} GiB free. Use narrower hidden layers, a smaller "
                    "batch_size or fewer members."
                )


def start_engine(
    job: Job, request: str, device: Device, threads: int | None, repays: bool
) -> Engine:
    """The requested engine; "auto" compiles if that `repays` and works."""
    if request == "compiled" and not device.can_compile:
        raise CompileError(f'Only the eager engine runs on {device}. Drop engine="compiled".')
    if request == "compiled" or (request == "auto" and repays and device.can_compile):
        try:
            if device == CPU:
                from gpunn.engines.cpu.engine import CpuEngine

                return CpuEngine(job, threads)
            from gpunn.engines.cuda.engine import CudaEngine

            return CudaEngine(job, device)
        except CompileError as error:
            if request == "compiled":
                raise
            message = f"Training eagerly on {device}, which is slower: {error}"
            warnings.warn(message, GpunnWarning, stacklevel=2)
    return EagerEngine(job, device, threads)
