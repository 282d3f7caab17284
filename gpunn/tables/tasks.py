"""Telling from `y` alone whether it holds classes or amounts."""

from typing import Literal, TypeAlias, get_args

import numpy as np

from gpunn.backend.device import Host
from gpunn.errors import InputError
from gpunn.tables.names import listed
from gpunn.tables.raw_targets import RawTargets

Task: TypeAlias = Literal["classification", "multilabel", "regression"]
TASKS = get_args(Task)
MOST_INFERRED_CLASSES = 30
_FEWEST_COUNTS = 5  # With fewer different values, counts look just like imbalanced classes.


def infer_task(raw: RawTargets) -> Task:
    values = raw.values
    if values.shape[1] > 1:
        return _task_of_columns(raw)
    if raw.is_text and not raw.is_categorical:
        labels = np.unique(values)
        if len(labels) > max(MOST_INFERRED_CLASSES, len(values) / 2):
            raise InputError(
                f"y is text that is mostly distinct ({listed(labels[[0, -1]].tolist())}, ...). "
                'If it holds amounts, convert them to numbers; else pass task="classification".'
            )
    if raw.is_text or values.dtype.kind == "b" or raw.is_categorical:
        return "classification"
    if values.dtype.kind == "f" and (values % 1).any():
        return "regression"
    return _task_of_whole_numbers(values)


def _task_of_whole_numbers(values: Host) -> Task:
    distinct, counts = np.unique(values, return_counts=True)
    first, last = distinct[0].item(), distinct[-1].item()
    if len(distinct) > MOST_INFERRED_CLASSES:
        if first not in (0, 1) or last - first != len(distinct) - 1:
            return "regression"
        description = f"every whole number from {first:g} to {last:g}"
    elif 2 * len(distinct) > len(values) and distinct.tolist() != [0, 1]:
        description = f"{len(values)} whole numbers that are mostly distinct"
    elif _look_like_counts(distinct, counts):
        description = f"whole numbers from {first:g} to {last:g} that tail off like counts"
    else:
        return "classification"
    raise InputError(
        f"y holds {description}, which could be classes or amounts. Say which with "
        'task="classification" or task="regression".'
    )


def check_labels(raw: RawTargets, *, were_declared: bool) -> None:
    """Refuse probabilities or amounts as classes. `were_declared` means the user named the task."""
    values = raw.values
    if values.dtype.kind != "f" or values.shape[1] > 1 or raw.is_categorical:
        return
    distinct = np.unique(values)
    are_probabilities = len(distinct) > 2 and distinct[0] >= 0 and distinct[-1] <= 1
    hardly_repeat = 2 * len(distinct) > max(len(values), MOST_INFERRED_CLASSES)
    if (distinct % 1).any() and (hardly_repeat or (are_probabilities and not were_declared)):
        raise InputError(
            f"y holds {len(distinct):,} different fractions, and each would become a class. To "
            'learn probabilities, pass loss="binary_cross_entropy" and no task; for amounts, '
            'pass task="regression". If they are labels, pass them as text.'
        )


def _task_of_columns(raw: RawTargets) -> Task:
    values = raw.values
    if not raw.is_text and ((values == 0) | (values == 1) | raw.gaps).all():
        ones = (values == 1).sum(axis=1)
        is_complete = ~raw.gaps.any(axis=1)
        is_one_hot = is_complete.any() and (ones[is_complete] == 1).all() and (ones <= 1).all()
        return "classification" if is_one_hot else "multilabel"
    if raw.is_categorical:
        raise InputError(
            "y has several columns, and some hold categories. Train one model for each column, "
            'or pass task="regression" if they are amounts.'
        )
    return "regression"


def _look_like_counts(distinct: Host, frequencies: Host) -> bool:
    """Return whether neighbouring whole numbers get commoner up to a peak, then steadily rarer.

    A frequency's standard error is taken to be its square root, as for a Poisson count.
    """
    if len(distinct) < _FEWEST_COUNTS or distinct[0] < 0:
        return False
    # Counts skip a value only where they are rare.
    skips = np.diff(distinct) > 1
    are_common = np.minimum(frequencies[1:], frequencies[:-1]) > 10
    if skips.all() or (skips & are_common).any():
        return False

    # Counts often have a spike at 0, and one at a last value that stands for "or more".
    ends_in_spike = frequencies[-1] > frequencies[-2]
    body = frequencies[1:-1] if ends_in_spike else frequencies[1:]
    rise = body[: body.argmax() + 1]
    tail = body[body.argmax() :].astype(float)
    peak = tail[0]
    end = tail[-2:].min()
    if len(tail) < 3 or peak - end < 3 * np.sqrt(peak + end):
        return False

    earlier, later = np.triu_indices(len(tail), 1)
    pairs_fall = (tail[earlier] > tail[later]) | (tail[later] < 5)  # Rare values are mostly noise.
    falls_steadily = pairs_fall.mean() >= 0.85
    is_thin = np.median(tail) < 0.75 * peak and end < peak / 2 and frequencies[-1] < 0.6 * peak
    rises_steadily = (np.diff(rise) > -3 * np.sqrt(rise[1:])).all()
    return bool(falls_steadily and is_thin and rises_steadily)
