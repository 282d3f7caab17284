"""Metrics, of predictions `p` against targets `y`, both (rows, outputs). Classes are 0/1 columns.

Those of the first kind give a value per row, so an engine can sum them. The others take row
weights `w`, of shape (rows, 1), and need all the rows at once. They skip missing (NaN) targets.
"""

from collections.abc import Callable

from gpunn.interface import Array, Namespace
from gpunn.network.sums import row_sum

_LEAST_LIKELY = 1e-15


def wrong_labels(p: Array, y: Array, xp: Namespace) -> Array:
    """The share of a row's yes-or-no labels that are wrong."""
    return row_sum(xp.abs(xp.astype(p > 0.5, p.dtype) - y), xp) / p.shape[1]


def wrong_class(p: Array, y: Array, xp: Namespace) -> Array:
    """1 unless the true class is the likeliest. Classes that tie share the credit."""
    if p.shape[1] == 1:
        return wrong_labels(p, y, xp)
    is_likeliest = xp.astype(p >= xp.max(p, axis=1, keepdims=True), p.dtype)
    return 1 - row_sum(is_likeliest * y, xp) / row_sum(is_likeliest, xp)


def squared_error(p: Array, y: Array, xp: Namespace) -> Array:
    return row_sum((p - y) * (p - y), xp) / p.shape[1]


def absolute_error(p: Array, y: Array, xp: Namespace) -> Array:
    return row_sum(xp.abs(p - y), xp) / p.shape[1]


def log_loss(likelihood: Array, xp: Namespace) -> Array:
    """From the probability that was given to the truth."""
    return -row_sum(xp.log(xp.maximum(likelihood, _LEAST_LIKELY)), xp) / likelihood.shape[1]


BY_ROW: dict[str, dict[str, Callable[[Array, Array, Namespace], Array]]] = {
    "classification": {"error": wrong_class},
    "multilabel": {"error": wrong_labels},
    "regression": {"squared_error": squared_error, "mae": absolute_error},
}


def accuracy(labels: Array, y: Array, w: Array, xp: Namespace) -> float:
    """The share of rows all of whose labels are right."""
    is_right = xp.all((labels == y) | (y != y), axis=1, keepdims=True)
    w = w * xp.astype(xp.any(y == y, axis=1, keepdims=True), w.dtype)
    return float(_mean(xp.astype(is_right, w.dtype), w, xp)[0])


def r_squared(p: Array, y: Array, w: Array, xp: Namespace) -> float:
    """The mean over outputs. A constant output scores 1 if it is met exactly, or else 0."""
    y, w = _without_gaps(y, w, xp)
    size = xp.maximum(xp.max(xp.abs(y), axis=0), 1e-300)  # in these units, every square fits
    p, y = p / size, y / size
    error, spread = _mean((p - y) ** 2, w, xp), _mean((y - _mean(y, w, xp)) ** 2, w, xp)
    unexplained = xp.where(spread > 0, error / xp.where(spread > 0, spread, 1.0), xp.sign(error))
    is_there = xp.astype(xp.any(w > 0, axis=0), w.dtype)
    return float(1 - xp.sum(unexplained) / xp.sum(is_there))


def auc(p: Array, y: Array, w: Array, xp: Namespace) -> float:
    """The mean over the columns that have both a yes and a no; 0.5 if none has."""
    y, w = _without_gaps(y, w, xp)
    areas = []
    for column in range(p.shape[1]):
        order = xp.argsort(p[:, column])
        scores, is_yes, weight = (xp.take(a[:, column], order) for a in (p, y, w))
        yes, no = weight * is_yes, xp.cumulative_sum(weight * (1 - is_yes), include_initial=True)
        below, up_to = (xp.searchsorted(scores, scores, side=side) for side in ("left", "right"))
        if pairs := float(xp.sum(yes) * no[-1]):
            areas.append(float(xp.sum(yes * (xp.take(no, below) + xp.take(no, up_to)))) / 2 / pairs)
    return sum(areas) / len(areas) if areas else 0.5


def balanced_error(p: Array, y: Array, w: Array, xp: Namespace) -> float:
    """The mean of each class's error rate, over the classes that are there."""
    sizes, wrong = xp.sum(w * y, axis=0), xp.sum(w * y * wrong_class(p, y, xp), axis=0)
    is_there = xp.astype(sizes > 0, sizes.dtype)
    return float(xp.sum(wrong / xp.where(sizes > 0, sizes, 1.0)) / xp.sum(is_there))


def _mean(values: Array, w: Array, xp: Namespace) -> Array:
    total = xp.sum(w, axis=0)
    return xp.sum(w * values, axis=0) / xp.where(total > 0, total, 1.0)


def _without_gaps(y: Array, w: Array, xp: Namespace) -> tuple[Array, Array]:
    """With a weight for each cell."""
    return xp.where(y == y, y, xp.zeros_like(y)), w * xp.astype(y == y, w.dtype)
