"""Row weights, from `sample_weight` and `class_weight`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gpunn.backend.device import Host, to_host
from gpunn.backend.pool import Pool
from gpunn.errors import InputError
from gpunn.tables.frames import is_frame
from gpunn.tables.intake import as_array_or_frame, check_row_order
from gpunn.tables.names import listed
from gpunn.tables.targets import Targets

_NEGLIGIBLE = 1e-7  # float32 would lose a row with this share of the mean weight.


def of_rows(given: Any, X: Any, rows: int) -> Host | None:
    if given is None:
        return None
    check_row_order(X, given, "sample_weight")
    cells = as_array_or_frame(given, "sample_weight")
    try:
        weight = cells.to_numpy(np.float64).squeeze(1) if is_frame(cells) else to_host(cells)
        weight = weight.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"sample_weight must hold numbers: {error}") from None
    if weight.shape != (rows,):
        raise InputError(f"sample_weight has shape {weight.shape}, but X has {rows:,} rows.")
    is_valid = (weight >= 0) & np.isfinite(weight)
    if not is_valid.all():
        row = is_valid.argmin()
        raise InputError(
            f"sample_weight at row {row} is {weight[row]}, but a weight must be "
            "present, finite, and 0 or more."
        )
    return weight


def relative(weight: Host | None, pool: Pool) -> Host | None:
    """Rescale the weights so that those above 0 have a mean of 1."""
    if weight is None:
        return None
    largest = max(pool.gather(weight.max()))
    if not largest:
        return weight

    def mean(weight: Host) -> float:
        total, count = pool.sum(np.array([weight.sum(), np.count_nonzero(weight)]))
        return float(total / count)

    weight = weight / largest
    weight[weight < _NEGLIGIBLE * mean(weight)] = 0
    return np.asarray(weight / mean(weight))


def by_class(given: Any, classes: Host, totals: Host) -> Host:
    """One weight per class, from "balanced" or a mapping, given each class's total row weight."""
    if isinstance(given, str) and given == "balanced":
        even = totals.sum() / np.count_nonzero(totals)
        return np.asarray(even / np.where(totals > 0, totals, even))
    if not isinstance(given, Mapping):
        raise InputError(f'class_weight must be "balanced" or a dict by class, not {given!r}.')
    known = classes.tolist()
    known_set = set(known)
    for label, value in given.items():
        if label not in known_set:
            raise InputError(f"class_weight has {label!r}, but the classes are {listed(known)}.")
        if not (isinstance(value, int | float | np.number) and 0 <= value < np.inf):
            raise InputError(f"class_weight of {label!r} must be 0 or more, not {value!r}.")
    return np.array([given.get(label, 1) for label in known], np.float64)


def of_classes(
    given: Any, targets: Targets, labels: Host | None, weight: Host | None, pool: Pool
) -> Host | None:
    if given is None:
        return None
    if labels is None or targets.classes is None:
        raise InputError(f"class_weight has no meaning for {targets.task}. Use sample_weight.")
    totals = np.bincount(labels, weight, len(targets.classes))
    return by_class(given, targets.classes, pool.sum(totals.astype(np.float64)))


def combined(weight: Host | None, of_class: Host | None, labels: Any) -> Host | None:
    if of_class is None:
        return weight
    by_row: Host = of_class[labels.astype(np.int32)]
    return by_row if weight is None else by_row * weight
