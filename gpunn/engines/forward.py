"""How a feedforward is run outside training: compiled where that repays, or else eagerly."""

import warnings
from collections.abc import Callable
from functools import partial

from gpunn.backend.device import CPU, Device, Host
from gpunn.errors import CompileError, GpunnWarning, TraceError
from gpunn.interface import Array, Arrays, Forward

_CPU_CELLS, _GPU_CELLS = 2**17, 2**25  # activations that an eager forward holds at once


def choose_forward(
    forward: Forward,
    members: list[dict[str, Host]],
    shape: tuple[int, int],
    device: Device,
    is_sparse: bool = False,
) -> Callable[[Array], Array]:
    """A function from rows on `device` to (members, rows, outputs), for `shape` inputs in all."""
    xp, (rows, inputs) = device.xp, shape
    units = sum(array.shape[1] for array in members[0].values()) // 2
    size = max(256, (_CPU_CELLS if device == CPU else _GPU_CELLS) // units)
    one: Callable[[Arrays, Array], Array] = partial(_in_pieces, forward, device, size)
    if device != CPU:
        from gpunn.engines.cuda.forward import CompiledForward

        try:
            return CompiledForward(forward, members, shape, device)
        except CompileError as error:
            if not isinstance(error, TraceError):  # training has already told of that
                message = f"Predicting eagerly on {device}, which is slower: {error}"
                warnings.warn(message, GpunnWarning, stacklevel=2)
        members = [{name: device.put(a) for name, a in own.items()} for own in members]
    elif not is_sparse and rows * len(members) * (units + 50) * 2e-9 > 0.1:
        from gpunn.engines.cpu.forward import compile_forward

        one = compile_forward(forward, members[0], inputs, None) or one
    if len(members) == 1:
        return lambda x: one(members[0], x)[None]
    return lambda x: xp.stack([one(parameters, x) for parameters in members])


def _in_pieces(forward: Forward, device: Device, size: int, parameters: Arrays, x: Array) -> Array:
    xp = device.xp
    if x.shape[0] <= size:
        return forward(parameters, x, xp)
    return xp.concat([forward(parameters, x[i : i + size], xp) for i in range(0, x.shape[0], size)])
