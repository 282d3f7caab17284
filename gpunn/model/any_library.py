"""A model's prediction from its numeric columns, computed in any array library.

`Model.forward` runs all of this in the library of the user's array. The ONNX export runs the same
steps on a graph.
"""

from typing import Any, NamedTuple

import numpy as np
from array_api_compat import array_namespace, device

from gpunn.backend.device import Host
from gpunn.errors import InputError
from gpunn.interface import Array, Namespace
from gpunn.model.fitted import Fitted
from gpunn.network.links import predictions
from gpunn.nn.arguments import bad_rows, require_rows
from gpunn.tables.columns import numeric_marks
from gpunn.tables.encoding import Encoding
from gpunn.tables.library import Library
from gpunn.tables.statistics import Statistic


class _UserLibrary(NamedTuple):
    """The library and the device of a user's array, and the dtype of floats to use there."""

    xp: Namespace
    device: Any
    dtype: Any

    def put(self, constant: Host) -> Array:
        # The constant is copied, since the library's array may share its memory.
        if constant.dtype.kind != "f":
            return self.xp.asarray(np.array(constant), device=self.device)
        host_dtype = np.float64 if self.xp.finfo(self.dtype).bits == 64 else np.float32
        return self.xp.asarray(np.array(constant, host_dtype), dtype=self.dtype, device=self.device)


@np.errstate(all="ignore")
def forward(fitted: Fitted, x: Any) -> Array:
    """Return numbers in the user's units, or class probabilities, in the library of `x`."""
    encoding, targets = fitted.encoding, fitted.targets
    _check_columns(encoding, x)
    xp = array_namespace(x)
    is_bad = bad_rows(fitted.network, x, xp)
    dtype = xp.float64 if x.dtype == xp.float64 else xp.float32
    library = _UserLibrary(xp, device(x), dtype)

    numbers = without_marks(encoding, xp.astype(x, dtype, copy=False), library)
    inputs = [scaled(encoding, numbers, library)]
    for statistic in encoding.statistics:
        inputs.append(interpolated(statistic, numbers[:, statistic.column], library))
    predicted = mean_prediction(fitted, xp.concat(inputs, axis=1), library)
    if is_bad is not None:
        predicted = xp.where(is_bad, xp.nan, predicted)
    return targets.decode(predicted, library) if targets.task == "regression" else predicted


def _check_columns(encoding: Encoding, x: Any) -> None:
    for name, column in zip(encoding.labels, encoding.columns):
        if column.kind != "number":
            raise InputError(
                f"forward takes only numbers, but this model's column {name!r} is a {column.kind}. "
                "Use nn.feedforward(model.network, model.parameters, model.encode(X))."
            )
    if require_rows(x).shape[1] != len(encoding.columns):
        raise InputError(
            f"x has {x.shape[1]} columns, but the model takes {len(encoding.columns)}."
        )


def without_marks(encoding: Encoding, numbers: Array, library: Library) -> Array:
    """Put NaN in place of each number, such as -999, that the user named as a mark for missing."""
    is_mark_in: dict[float, Host] = {}  # for each mark, the columns that use it
    for position, index in enumerate(encoding.numeric):
        column = encoding.columns[index]
        for mark in numeric_marks(column.spelling) if column.kind == "number" else ():
            if not np.isnan(mark):
                is_mark_in.setdefault(mark, np.zeros(len(encoding.numeric), bool))[position] = True
    for mark in sorted(is_mark_in):
        by_column = np.where(is_mark_in[mark], mark, np.nan)  # no cell equals NaN
        numbers = library.xp.where(numbers == library.put(by_column), np.nan, numbers)
    return numbers


def scaled(encoding: Encoding, numbers: Array, library: Library) -> Array:
    """Return the inputs that come from the numbers and dates. An embedding's ids stay unscaled."""
    if encoding.scaling is None:
        return numbers
    with_waves = encoding.cycles.appended(numbers, library.xp)
    inputs = encoding.scaling.apply(with_waves, numbers.dtype, library)
    id_columns = len(encoding.id_levels)
    if id_columns == 0:
        return inputs
    if id_columns == inputs.shape[1]:
        return numbers
    return library.xp.concat([numbers[:, :id_columns], inputs[:, id_columns:]], axis=1)


def interpolated(statistic: Statistic, cells: Array, library: Library) -> Array:
    """Compute `Statistic.of_numbers` without `np.interp`, which ONNX and the Array API lack."""
    xp, put = library.xp, library.put
    levels = statistic.values
    inputs = statistic.inputs[0].astype(float)

    def look_up(table: Host, places: Array) -> Array:
        return xp.take(put(table), places, axis=0)

    # A binary search finds the segment, between two neighbouring levels, in which each cell lies.
    last_segment = len(levels) - 2
    segments = xp.zeros_like(cells, dtype=xp.int32)
    for power in reversed(range(last_segment.bit_length())):
        further = xp.minimum(segments + 2**power, last_segment)
        segments = xp.where(look_up(levels, further) <= cells, further, segments)

    start = look_up(levels, segments)
    length = look_up(np.diff(levels), segments)
    share = xp.clip((cells - start) / length, 0.0, 1.0)[:, None]
    known = look_up(inputs, segments) + look_up(np.diff(inputs, axis=0), segments) * share
    unknown = put(inputs[-1])
    return xp.where(xp.isnan(cells)[:, None], unknown, known)


def mean_prediction(fitted: Fitted, x: Array, library: Library) -> Array:
    """Return the mean of the members' predictions for encoded rows, in the network's units."""
    total = 0
    for on_host in fitted.parameters:
        parameters = {name: library.put(array) for name, array in on_host.items()}
        z = fitted.network.outputs(parameters, x, library.xp)
        total = total + predictions(z, fitted.link, fitted.targets.task, library.xp)
    return total / len(fitted.members)
