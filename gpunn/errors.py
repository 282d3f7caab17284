"""Everything gpunn raises or warns about."""

import inspect
import warnings
from typing import Any


class GpunnError(Exception):
    """The base of every error that gpunn raises on purpose."""


class InputError(GpunnError, ValueError):
    """The data or an option is at fault."""


class ModelFileError(InputError):
    """A file is not a model, or a checkpoint, that this release can open."""


class OutOfMemoryError(InputError, MemoryError):
    """The job does not fit in the device's memory."""


class DeviceUnavailableError(GpunnError, RuntimeError):
    """The device that was asked for cannot be used."""


class CompileError(GpunnError, RuntimeError):
    """The step cannot be compiled; the eager engine may still run it."""


class TraceError(CompileError):
    """The step uses something that a trace cannot record."""


class DivergenceError(GpunnError, ValueError):
    """Training blew up. `model` is the best model seen before it did."""

    model: Any = None
    is_finite = False  # whether the numbers still were


class BatchError(InputError, DivergenceError):
    """A batch holds a value that a learner cannot take, and that would make its loss NaN."""


class RankError(GpunnError, RuntimeError):
    """Another MPI rank failed, so this one stops too."""


class GpunnWarning(UserWarning):
    """gpunn did the job, but not in the way that was asked for."""


def warn(message: str, category: type[Warning] = GpunnWarning) -> None:
    """Warn, and name the line of the user's code that called gpunn."""
    level = 1
    frame = inspect.currentframe()
    # NumPy's errstate wraps some of gpunn's functions.
    while frame and frame.f_globals.get("__name__", "").startswith(("gpunn.", "numpy.")):
        level += 1
        frame = frame.f_back
    warnings.warn(message, category, stacklevel=level)
