"""Running a feedforward outside training: compiled if that is worth it, and otherwise eagerly."""

import contextlib
from collections.abc import Callable
from typing import TypeAlias

from gpunn.backend.device import CPU, Device, Host
from gpunn.errors import CompileError, TraceError, warn
from gpunn.forking import delaying_forks
from gpunn.interface import Array, Arrays, Forward

Outputs: TypeAlias = Callable[[Array], Array]  # from rows to (members, rows, outputs)
FEW_ROWS = 256  # on a GPU, inputs of up to this many rows get a smaller module

_CPU_CHUNK_ELEMENTS = 2**17  # the intermediate values of an eager chunk should stay in the cache
_GPU_CHUNK_ELEMENTS = 2**25  # on a GPU, they need only fit in its memory
_LEAST_CHUNK_ROWS = 256  # with fewer, Python's overhead would dominate
_EAGER_ELEMENT_SECONDS = 2e-9  # what one intermediate value costs without fusion
_ROW_OVERHEAD_ELEMENTS = 50  # the fixed cost of a row, counted in such values
_COMPILE_SECONDS = 0.1  # a feedforward has fewer kernels than a training step
_WIDE_BYTES = 2**22  # compiled code would pack a larger matrix again for each tile of rows


class KeptForwards:
    """A model's feedforwards, each with a copy of the parameters, kept for later predictions."""

    def __init__(self, forward: Forward, device: Device, *, was_compiled: bool) -> None:
        """If training was not compiled, then predicting is compiled only for a large input."""
        self._forward = forward
        self._device = device
        self._was_compiled = was_compiled
        self._kept: dict[tuple[object, bool], Outputs] = {}

    def of(self, members: list[dict[str, Host]], shape: tuple[int, int]) -> Outputs:
        """Return a feedforward for rows of this shape. Only the members' dtype may change."""
        is_on_cpu = self._device == CPU
        if is_on_cpu and (len(members) == 1 or not self._was_compiled):
            # NumPy reads the parameters where they are, so there is no copy to keep.
            return choose_forward(self._forward, members, shape, CPU)
        dtype = next(iter(members[0].values())).dtype
        uses_small_module = not is_on_cpu and shape[0] <= FEW_ROWS
        key = dtype, uses_small_module
        if key not in self._kept:
            if is_on_cpu:
                self._kept[key] = compiled_forward(self._forward, members, shape)
            else:
                self._kept[key] = choose_forward(self._forward, members, shape, self._device)
        return self._kept[key]


def choose_forward(
    forward: Forward, members: list[dict[str, Host]], shape: tuple[int, int], device: Device
) -> Outputs:
    """Return the fastest feedforward for dense rows on `device`. `shape` counts all the rows."""
    if device == CPU:
        if _is_worth_compiling(members, rows=shape[0]):
            return compiled_forward(forward, members, shape)
        return eager_forward(forward, members, CPU)
    if device.gpu is not None:
        from gpunn.engines.cuda.forward import CompiledForward

        try:
            return CompiledForward(forward, members, shape, device)
        except CompileError as error:
            if not isinstance(error, TraceError):  # training has already warned of that
                message = f"Predicting eagerly on {device}, which is slower: {error}"
                warn(message)
    on_device = [{name: device.put(array) for name, array in member.items()} for member in members]
    return eager_forward(forward, on_device, device)


def compiled_forward(
    forward: Forward, members: list[dict[str, Host]], shape: tuple[int, int]
) -> Outputs:
    """Compile a feedforward for the CPU. It is eager if that is faster, or if compiling fails."""
    if all(array.nbytes < _WIDE_BYTES for array in members[0].values()):
        from gpunn.engines.cpu.forward import CompiledForward

        with contextlib.suppress(CompileError):
            return CompiledForward(forward, members, shape)
    return eager_forward(forward, members, CPU)


def eager_forward(forward: Forward, members: list[Arrays], device: Device) -> Outputs:
    """Return a feedforward that takes dense or sparse rows, a chunk at a time."""
    xp = device.xp
    chunk_elements = _CPU_CHUNK_ELEMENTS if device == CPU else _GPU_CHUNK_ELEMENTS

    def run_member(parameters: Arrays, x: Array) -> Array:
        if x.shape[0] <= _LEAST_CHUNK_ROWS:
            return forward(parameters, x, xp)
        size = max(_LEAST_CHUNK_ROWS, chunk_elements // _elements_per_row(parameters))
        starts = range(0, x.shape[0], size)
        return xp.concat([forward(parameters, x[start : start + size], xp) for start in starts])

    def run_members(x: Array) -> Array:
        with delaying_forks():
            outputs = [run_member(parameters, x) for parameters in members]
        return xp.stack(outputs) if len(outputs) > 1 else outputs[0][None]

    return run_members


def _is_worth_compiling(members: list[Arrays], rows: int) -> bool:
    elements = rows * len(members) * (_elements_per_row(members[0]) + _ROW_OVERHEAD_ELEMENTS)
    return elements * _EAGER_ELEMENT_SECONDS > _COMPILE_SECONDS


def _elements_per_row(parameters: Arrays) -> int:
    """Estimate how many intermediate values one row gives rise to.

    A product with a matrix, or a look-up in it, gives a value for each of the matrix's columns.
    A parameter of one row is broadcast over values that are already counted.
    """
    return max(1, sum(array.shape[1] for array in parameters.values() if array.shape[0] > 1))
