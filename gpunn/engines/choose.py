"""Choosing an engine for a job. The choice depends on shapes alone, so results repeat."""

from dataclasses import dataclass
from itertools import pairwise

from gpunn.backend.device import CPU, Device
from gpunn.backend.selection import float64_slowdown
from gpunn.engines.base import Engine, Job
from gpunn.engines.eager import EagerEngine
from gpunn.errors import CompileError, OutOfMemoryError, warn

ENGINES = ("auto", "eager", "compiled")
PRECISIONS = ("full", "mixed")

# The time that a step takes.
_FLOPS_PER_TERM = 6  # a multiply and an add, in one forward product and two backward ones
_CPU_FLOPS = 1.2e11  # a second, in float32
_CPU_FLOAT64_SLOWDOWN = 2  # a vector holds half as many numbers
_CPU_STEP_SECONDS = 1e-6  # the fixed cost of a compiled step
_CPU_PARAMETER_SECONDS = 1e-9  # updating one parameter
_EAGER_STAGE_SECONDS = 6e-5  # Python's overhead for each product, and once more for the rest
_EAGER_PARAMETER_SECONDS = 5e-9  # the extra cost of updating a parameter without fusion
_EAGER_ELEMENT_SECONDS = 4e-9  # the same for an element of a product's result
_GPU_FLOPS = 3e12  # a second, in float32 on a small card
_GPU_PRODUCT_SECONDS = 8e-6  # compiled launches for one product, which serve all members
_EAGER_GPU_PRODUCT_SECONDS = 4e-4  # eager launches for one product of one member

# The time that it takes to start.
_COMPILE_SECONDS = 0.25
_ONE_PRODUCT_COMPILE_SHARE = 0.4  # a step with a single product has few kernels to compile
_GPU_START_SECONDS = 3.0  # importing CuPy, starting CUDA and compiling

# The size of one call to an engine.
_CALL_SECONDS = 0.05  # Python gets control this often, for Ctrl-C, progress and divergence
_LONGER_IF_COMPILED = 4  # the estimate is for slow hardware, and a call costs 0.3 ms
_MOST_CALL_ENTRIES = 2**24  # this bounds the memory of a call's row order, keys and log
_ENTRIES_PER_STEP = 8  # a step's rate, key and totals, when it has no row order of its own

# The memory that a job needs.
_PARAMETER_COPIES = 10  # the value, its gradient, the state of its update, and a few snapshots
_ELEMENT_COPIES = 3  # a product's result, an elementwise function of it, and a gradient
_UNCHECKED_BYTES = 2**26  # a smaller job is assumed to fit, which saves asking the system


@dataclass(frozen=True)
class Cost:
    """Estimates of a step's time and memory, taking it for a chain of matrix products."""

    sizes: tuple[int, ...]  # the width of the input, and then of each product's result
    weights: int  # how many numbers a member learns, in parameters of any shape
    batch: int = 1
    members: int = 1
    cells: int = 0  # the nonzero inputs in a row, if the CPU can skip the others
    dtype: str = "float32"

    def seconds(self, engine: str, device: Device) -> float:
        """Estimate the time that one step of all members takes."""
        is_eager = engine == "eager"
        if device.gpu is not None:
            launches = _GPU_PRODUCT_SECONDS
            if is_eager:
                launches = _EAGER_GPU_PRODUCT_SECONDS * self.members
            return self._products * launches + self._gpu_arithmetic_seconds(device)
        seconds = (
            _CPU_STEP_SECONDS
            + self._flops(device) / _CPU_FLOPS
            + self.weights * _CPU_PARAMETER_SECONDS
        )
        if is_eager:
            seconds += (
                (self._products + 1) * _EAGER_STAGE_SECONDS
                + self.weights * _EAGER_PARAMETER_SECONDS
                + self.batch * self._result_columns * _EAGER_ELEMENT_SECONDS
            )
        return self.members * seconds

    def is_worth_compiling(self, steps: int, device: Device) -> bool:
        """Whether compiling saves more time over this many steps than it takes."""
        if device != CPU:  # for an eager step, CuPy would compile dozens of kernels of its own
            return True
        saved = steps * (self.seconds("eager", device) - self.seconds("compiled", device))
        share = _ONE_PRODUCT_COMPILE_SHARE if self._products == 1 else 1
        return saved > share * _COMPILE_SECONDS

    def is_worth_a_gpu(self, steps: int) -> bool:
        """Whether a GPU saves more time over this many steps than it takes to start."""
        gpu = Device(0)
        on_cpu = steps * self.seconds("compiled", CPU)
        on_gpu = steps * self.seconds("compiled", gpu)
        if self.dtype == "float64":
            on_cpu *= _CPU_FLOAT64_SLOWDOWN
            if on_cpu > _GPU_START_SECONDS:  # asking imports CuPy, so a short job does not ask
                on_gpu += steps * self._gpu_arithmetic_seconds(gpu) * (float64_slowdown() - 1)
        return on_cpu - on_gpu > _GPU_START_SECONDS

    def steps_per_call(self, engine: str, device: Device, steps_per_epoch: int) -> int:
        """Choose how many steps an engine takes before Python gets control again."""
        # With one step in an epoch, all of a call's steps share one row order.
        entries = self.batch if steps_per_epoch > 1 else _ENTRIES_PER_STEP
        limit = _MOST_CALL_ENTRIES // (self.members * entries)
        seconds = _CALL_SECONDS * (_LONGER_IF_COMPILED if engine == "compiled" else 1)
        return max(1, min(int(seconds / self.seconds(engine, device)), limit))

    def require_memory(self, itemsize: int, device: Device, sharers: int = 1) -> None:
        """Refuse a job that cannot fit. The host's memory is split between `sharers` processes."""
        elements = self.batch * (self._inputs_read(device) + self._result_columns)
        numbers = _PARAMETER_COPIES * self.weights + _ELEMENT_COPIES * elements
        needed = self.members * itemsize * numbers
        if needed * sharers <= _UNCHECKED_BYTES:
            return
        for place in {device, CPU}:
            free = place.free_bytes() // (sharers if place == CPU else 1)
            if needed > free:
                raise OutOfMemoryError(
                    f"A {'-'.join(map(str, self.sizes))} network at batch {self.batch:,} needs "
                    f"about {needed / 2**30:,.1f} GiB of memory, and {place} has "
                    f"{free / 2**30:,.1f} GiB free. Use narrower hidden layers, a smaller "
                    "batch_size or fewer members."
                )

    @property
    def _products(self) -> int:
        return len(self.sizes) - 1

    @property
    def _result_columns(self) -> int:
        return sum(self.sizes[1:])

    def _inputs_read(self, device: Device) -> int:
        return self.cells if self.cells and device == CPU else self.sizes[0]

    def _flops(self, device: Device) -> int:
        """Count one member's arithmetic. Elementwise work counts as one more term of each sum."""
        sizes = self._inputs_read(device), *self.sizes[1:]
        product_terms = sum(depth * columns for depth, columns in pairwise(sizes))
        return _FLOPS_PER_TERM * (product_terms + self._result_columns) * self.batch

    def _gpu_arithmetic_seconds(self, gpu: Device) -> float:
        return self.members * self._flops(gpu) / _GPU_FLOPS


def start_engine(
    job: Job, request: str, device: Device, threads: int | None, is_worth_compiling: bool
) -> Engine:
    """Start the requested engine. "auto" compiles if that is worth it, and if it works."""
    if request == "compiled" and not device.can_compile:
        raise CompileError(f'Only the eager engine runs on {device}. Drop engine="compiled".')
    if request == "compiled" or (request == "auto" and is_worth_compiling and device.can_compile):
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
            warn(message)
    return EagerEngine(job, device, threads)
