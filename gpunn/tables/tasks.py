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
_FEWEST_COUNTS = 5  # distinct values; fewer look the same as a few imbalanced classes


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
    distinct, counts = np.unique(values, return_counts=True)
    first, last = distinct[0].item(), distinct[-1].item()
    if len(distinct) > MOST_INFERRED_CLASSES:
        if first not in (0, 1) or last - first != len(distinct) - 1:
            return "regression"
        doubt = f"every whole number from {first:g} to {last:g}"
    elif 2 * len(distinct) > len(values) and distinct.tolist() != [0, 1]:
        doubt = f"{len(values)} whole numbers that are mostly distinct"
    elif _tail_off(distinct, counts):
        doubt = f"whole numbers from {first:g} to {last:g} that tail off like counts"
    else:
        return "classification"
    raise InputError(
        f"y holds {doubt}, which could be classes or amounts. Say which with "
        'task="classification" or task="regression".'
    )


def check_labels(raw: RawTargets, *, were_declared: bool) -> None:
    """Refuse probabilities or amounts as classes. `were_declared` is for task="classification"."""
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
        ones, is_whole = (values == 1).sum(axis=1), ~raw.gaps.any(axis=1)
        is_one_hot = is_whole.any() and (ones[is_whole] == 1).all() and (ones <= 1).all()
        return "classification" if is_one_hot else "multilabel"
    if raw.is_categorical:
        raise InputError(
            "y has several columns, and some hold categories. Train one model for each column, "
            'or pass task="regression" if they are amounts.'
        )
    return "regression"


def _tail_off(distinct: Host, counts: Host) -> bool:
    """Whether neighbouring whole numbers get steadily rarer, past the commonest."""
    if len(distinct) < _FEWEST_COUNTS or distinct[0] < 0:
        return False
    skips = np.diff(distinct) > 1
    if (skips & (np.minimum(counts[1:], counts[:-1]) > 10)).any() or skips.all():
        return False  # counts skip a value only where they are rare
    # Counts often have a spike at 0, and one at a last value that stands for "or more".
    body = counts[1 : -1 if counts[-1] > counts[-2] else None]
    tail = body[body.argmax() :].astype(float)
    top, end = tail[0], tail[-2:].min()
    if len(tail) < 3 or top - end < 3 * np.sqrt(top + end):
        return False
    falls = ((tail[:, None] > tail) | (tail < 5))[np.triu_indices(len(tail), 1)]
    is_thin = np.median(tail) < 0.75 * top and end < top / 2 and counts[-1] < 0.6 * top
    rise = body[: body.argmax() + 1]
    return bool(falls.mean() >= 0.85 and is_thin and (np.diff(rise) > -3 * np.sqrt(rise[1:])).all())
