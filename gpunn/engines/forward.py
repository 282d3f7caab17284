"""How a feedforward is run outside training: compiled where that repays, or else eagerly."""

import contextlib
import warnings
from collections.abc import Callable
from typing import TypeAlias

from gpunn.backend.device import CPU, Device, Host
from gpunn.errors import CompileError, GpunnWarning, TraceError
from gpunn.forking import delaying_forks
from gpunn.interface import Array, Arrays, Forward

Outputs: TypeAlias = Callable[[Array], Array]  # from rows to (members, rows, outputs)
FEW_ROWS = 256  # on a GPU, so many or fewer get code of their own
_CPU_CELLS, _GPU_CELLS = 2**17, 2**25  # activations that an eager forward holds at once
_WIDE_BYTES = 2**22  # packing such a matrix again for each tile of rows would not repay


class KeptForwards:
    """A model's feedforwards, each with its copy of the weights, since a service will ask again."""

    def __init__(self, forward: Forward, device: Device, *, was_compiled: bool) -> None:
        """A model whose training was not worth compiling for is not worth it now."""
        self._forward, self._device, self._was_compiled = forward, device, was_compiled
        self._kept: dict[tuple[object, bool], Outputs] = {}

    def of(self, members: list[dict[str, Host]], shape: tuple[int, int]) -> Outputs:
        """`members` may differ between calls only in their dtype."""
        job, is_on_cpu = (self._forward, members, shape), self._device == CPU
        if is_on_cpu and (len(members) == 1 or not self._was_compiled):  # NumPy needs no copy
            return choose_forward(*job, CPU)
        dtype = next(iter(members[0].values())).dtype
        key = dtype, not is_on_cpu and shape[0] <= FEW_ROWS
        if key not in self._kept:
            made = compiled_forward(*job) if is_on_cpu else choose_forward(*job, self._device)
            self._kept[key] = made
        return self._kept[key]


def choose_forward(
    forward: Forward, members: list[dict[str, Host]], shape: tuple[int, int], device: Device
) -> Outputs:
    """For dense inputs on `device`, of this shape in all."""
    if device.gpu is not None:
        from gpunn.engines.cuda.forward import CompiledForward

        try:
            return CompiledForward(forward, members, shape, device)
        except CompileError as error:
            if not isinstance(error, TraceError):  # training has already told of that
                message = f"Predicting eagerly on {device}, which is slower: {error}"
                warnings.warn(message, GpunnWarning, stacklevel=2)
    if device != CPU:
        members = [{name: device.put(a) for name, a in own.items()} for own in members]
    elif shape[0] * len(members) * (_units(members) + 50) * 2e-9 > 0.1:
        return compiled_forward(forward, members, shape)
    return eager_forward(forward, members, device)


def compiled_forward(
    forward: Forward, members: list[dict[str, Host]], shape: tuple[int, int]
) -> Outputs:
    """On the CPU; but eager where that is the better one, or the only one."""
    if all(matrix.nbytes < _WIDE_BYTES for matrix in members[0].values()):
        from gpunn.engines.cpu.forward import CompiledForward

        with contextlib.suppress(CompileError):
            return CompiledForward(forward, members, shape)
    return eager_forward(forward, members, CPU)


def eager_forward(forward: Forward, members: list[Arrays], device: Device) -> Outputs:
    """This one takes sparse rows too."""
    xp = device.xp

    def of_one(parameters: Arrays, x: Array) -> Array:
        if x.shape[0] <= 256:
            return forward(parameters, x, xp)
        size = max(256, (_CPU_CELLS if device == CPU else _GPU_CELLS) // _units(members))
        starts = range(0, x.shape[0], size)
        return xp.concat([forward(parameters, x[i : i + size], xp) for i in starts])

    def of_all(x: Array) -> Array:
        with delaying_forks():
            outputs = [of_one(parameters, x) for parameters in members]
        return xp.stack(outputs) if len(outputs) > 1 else outputs[0][None]

    return of_all


def _units(members: list[Arrays]) -> int:
    """About how many values a row has along the way."""
    return max(1, sum(array.shape[1] for array in members[0].values() if array.shape[0] > 1))
