"""Checks of the batches that a learner is given.

Shapes are checked before a step. Values are checked by the step itself, at next to no cost, and
are looked at here only to say what was wrong.
"""

from typing import Any

import numpy as np

from gpunn.backend.arrays import adopt, as_dense, is_sparse
from gpunn.backend.device import CPU, Device, Host, device_of, to_host
from gpunn.errors import BatchError, InputError
from gpunn.interface import Array
from gpunn.network.guarded_step import GuardedStep
from gpunn.network.losses import Quantile
from gpunn.network.network import Network
from gpunn.network.own import OwnLoss, name_of_part
from gpunn.nn.arguments import bad_id
from gpunn.nn.own_parts import check_loss

_WANTED = {"softmax": "probabilities that add up to 1", "sigmoid": "0 to 1", "exp": "0 or more"}


def as_numbers(name: str, given: Any, device: Device) -> Array:
    """As NumPy's, CuPy's or SciPy's array, where `device` can read it."""
    array = adopt(given)
    if is_sparse(array):
        array = array.tocsr()
    elif device_of(array) == CPU or device.gpu is None:
        try:
            array = to_host(array)
        except ValueError as error:
            raise InputError(f"{name} must be an array of numbers, but: {error}") from None
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold real numbers, not {array.dtype}. Convert it.")
    return array


def as_rows(name: str, given: Any, width: int, device: Device) -> Array:
    x = as_numbers(name, given, device)
    if x.ndim != 2 or x.shape[1] != width:
        advice = f" For one row, pass {name}[None]." if x.shape == (width,) else ""
        raise InputError(f"{name} must have shape (rows, {width}), not {x.shape}.{advice}")
    return x


def as_columns(name: str, given: Any, rows: int, device: Device) -> Array:
    array = as_dense(as_numbers(name, given, device))
    if array.ndim not in (1, 2) or len(array) != rows or 0 in array.shape[1:]:
        raise InputError(
            f"{name} must have a value or a row for each of the {rows:,} rows of x, but its shape "
            f"is {array.shape}."
        )
    return array[:, None] if array.ndim == 1 else array


def require_target_width(step: GuardedStep, y: Array) -> None:
    """Arrays broadcast, so a y of the wrong width would otherwise train, to a wrong network."""
    loss, outputs = step.loss, step.network.width
    if isinstance(loss, OwnLoss):
        sample = np.nan_to_num(to_host(y[:8]).astype(float))
        z = np.random.default_rng(0).normal(size=(7 if outputs != 7 else 8, outputs))
        check_loss(loss, z, np.resize(sample, (len(z), y.shape[1])))
        return
    may_be_narrow = step.takes_classes or isinstance(loss, Quantile)
    if y.shape[1] != outputs and not (may_be_narrow and y.shape[1] == 1):
        raise InputError(
            f"y has {y.shape[1]} columns, but the network has {outputs} outputs, and the loss "
            f"{name_of_part(loss)} needs a target for each."
        )


@np.errstate(all="ignore")
def require_good_values(network: Network, dtype: Any, arrays: dict[str, Array]) -> None:
    for name, given in arrays.items():
        array: Any = given.tocoo() if is_sparse(given) else to_host(given)
        cells = array.data if is_sparse(array) else array.ravel()
        if not (is_finite := np.isfinite(cells.astype(dtype, copy=False))).all():
            index = int(is_finite.argmin())
            place = divmod(index, array.shape[1])
            row, column = (array.row[index], array.col[index]) if is_sparse(array) else place
            raise BatchError(
                f"{name} is {cells[index]} at row {row}, column {column}, but must be a finite "
                f"{dtype}. Nothing has changed."
            )
    if network.embedding:
        x = to_host(as_dense(arrays["x"])).astype(float)
        for row, column in np.argwhere(network.embedding.bad_ids(x, CPU.xp))[:1]:
            problem = bad_id(x[row, column], network.embedding.levels[column])
            raise BatchError(f"In x, at row {row}, column {column}: {problem}")


def require_good_batch(step: GuardedStep, dtype: Any, x: Array, y: Array, weight: Array) -> None:
    weights = {} if weight is None else {"weight": (weight := to_host(weight))}
    require_good_values(step.network, dtype, {"x": x, "y": y} | weights)
    if weights and ((weight < 0).any() or not weight.any()):
        raise BatchError("weight must be 0 or more in every row, and above 0 in some.")
    if step.takes_any_target:
        return
    targets: Host = to_host(y).astype(float)
    if (is_bad := step.has_bad_target(targets, CPU.xp)).any():
        row = int(is_bad.argmax())
        is_class = step.takes_classes and y.shape[1] == 1
        classes = f"a class, from 0 to {step.network.width - 1}"
        raise BatchError(
            f"y is {targets[row].squeeze()} at row {row}, but the loss {name_of_part(step.loss)} "
            f"needs {classes if is_class else _WANTED[step.loss.link]}."
        )
