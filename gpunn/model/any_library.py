"""From a model's numeric columns to its prediction, with any namespace: a library's, or ONNX's."""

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
from gpunn.tables.statistics import Statistic


class Library(NamedTuple):
    """Where a user's array lives."""

    xp: Namespace
    device: Any
    dtype: Any  # of floats

    def put(self, constant: Host) -> Array:
        dtype = self.dtype if constant.dtype.kind == "f" else None
        host = np.float64 if self.xp.finfo(self.dtype).bits == 64 else np.float32
        constant = np.array(constant, None if dtype is None else host)
        return self.xp.asarray(constant, dtype=dtype, device=self.device)


@np.errstate(all="ignore")
def forward(fitted: Fitted, x: Any) -> Array:
    encoding, targets = fitted.encoding, fitted.targets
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
    xp = array_namespace(x)
    is_bad = bad_rows(fitted.network, x, xp)
    library = Library(xp, device(x), xp.float64 if x.dtype == xp.float64 else xp.float32)
    numbers = without_marks(encoding, xp.astype(x, library.dtype, copy=False), library)
    parts = [scaled(encoding, numbers, library)]
    parts += [blend(own, numbers[:, own.column], library) for own in encoding.statistics]
    result = mean_prediction(fitted, xp.concat(parts, axis=1), library)
    if is_bad is not None:
        result = xp.where(is_bad, xp.nan, result)
    if targets.task != "regression":
        return result
    if levels := len(targets.quantiles):
        by_level = targets.in_units(xp.reshape(result, (-1, levels, targets.width)), library)
        result = xp.sort(xp.matrix_transpose(by_level), axis=-1)
        return result[:, 0, :] if targets.width == 1 else result
    result = targets.in_units(result, library)
    return result[:, 0] if targets.is_flat else result


def without_marks(encoding: Encoding, numbers: Array, library: Any) -> Array:
    """With NaN for each number, such as -999, that the user named as a mark for missing."""
    columns = [encoding.columns[index] for index in encoding.numeric]
    marks = [numeric_marks(c.spelling) if c.kind == "number" else [] for c in columns]
    for mark in sorted({mark for own in marks for mark in own if mark == mark}):
        by_column = library.put(np.array([mark if mark in own else np.nan for own in marks]))
        numbers = library.xp.where(numbers == by_column, np.nan, numbers)
    return numbers


def scaled(encoding: Encoding, numbers: Array, library: Any) -> Array:
    if encoding.scaling is None:
        return numbers
    inputs = encoding.scaling.apply(
        encoding.cycles.appended(numbers, library.xp), numbers.dtype, library
    )
    ids = len(encoding.id_levels)
    if 0 < ids < inputs.shape[1]:
        return library.xp.concat([numbers[:, :ids], inputs[:, ids:]], axis=1)
    return numbers if ids else inputs


def blend(statistic: Statistic, cells: Array, library: Any) -> Array:
    """As `Statistic.of_numbers`, by a binary search, since ONNX has no interpolation."""
    xp, put = library.xp, library.put
    values, inputs = statistic.values, statistic.inputs[0].astype(float)
    last, below = len(values) - 2, xp.zeros_like(cells, dtype=xp.int32)
    for power in reversed(range(last.bit_length())):
        above = xp.minimum(below + 2**power, last)
        below = xp.where(xp.take(put(values), above, axis=0) <= cells, above, below)
    start, gap, low, rise = (
        xp.take(put(table), below, axis=0)
        for table in (values, np.diff(values), inputs, np.diff(inputs, axis=0))
    )
    share = xp.clip((cells - start) / gap, 0.0, 1.0)[:, None]
    return xp.where(xp.isnan(cells)[:, None], put(inputs[-1]), low + rise * share)


def mean_prediction(fitted: Fitted, x: Array, library: Any) -> Array:
    """Over the members, in the network's units."""
    total = 0
    for parameters in fitted.parameters:
        own = {name: library.put(array) for name, array in parameters.items()}
        z = fitted.network.outputs(own, x, library.xp)
        total = total + predictions(z, fitted.link, fitted.targets.task, library.xp)
    return total / len(fitted.members)
