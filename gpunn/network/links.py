"""From the last layer's raw output `z` to a prediction, with its slope."""

import math
from collections.abc import Callable

from gpunn.interface import Array, Namespace
from gpunn.network.activations import sigmoid
from gpunn.network.sums import row_sum


def softmax(z: Array, xp: Namespace) -> Array:
    e = xp.exp(z - xp.max(z, axis=1, keepdims=True))
    return e / row_sum(e, xp)


def _safe_log(a: Array, xp: Namespace) -> Array:
    return xp.log(xp.maximum(a, 1e-12))


LINKS: dict[str, Callable[[Array, Namespace], Array]] = {
    "identity": lambda z, xp: z,
    "exp": lambda z, xp: xp.exp(z),
    "sigmoid": sigmoid,
    "softmax": softmax,
}
INVERSE_LINKS: dict[str, Callable[[Array, Namespace], Array]] = {
    "identity": lambda a, xp: a,
    "exp": _safe_log,
    "sigmoid": lambda a, xp: _safe_log(a, xp) - _safe_log(1 - a, xp),
    "softmax": _safe_log,
}
RANGES = {"identity": (-math.inf, math.inf), "exp": (0, math.inf), "sigmoid": (0, 1)}
# The change in a link's value `a`, as z changes by `d_z`.
_SLOPES: dict[str, Callable[[Array, Array, Namespace], Array]] = {
    "identity": lambda a, d_z, xp: d_z,
    "exp": lambda a, d_z, xp: d_z * a,
    "sigmoid": lambda a, d_z, xp: d_z * a * (1 - a),
    "softmax": lambda a, d_z, xp: a * (d_z - row_sum(a * d_z, xp)),
}


def predictions(z: Array, link: str, task: str, xp: Namespace) -> Array:
    """Raw outputs as numbers, or as probabilities with a column per class."""
    values = LINKS[link](z, xp)
    if task == "regression" or link == "softmax":
        return values
    if link != "sigmoid":  # a regression loss on 0/1 targets can overshoot
        values = xp.minimum(xp.maximum(values, 0.0), 1.0)
    if task == "multilabel":
        return values
    if z.shape[1] == 1:
        return xp.concat([LINKS[link](-z, xp) if link == "sigmoid" else 1 - values, values], axis=1)
    values = values + xp.finfo(values.dtype).smallest_normal  # a row of zeros becomes uniform
    return values / row_sum(values, xp)


def prediction_slopes(z: Array, d_z: Array, link: str, task: str, xp: Namespace) -> Array:
    """How `predictions` change as `z` changes by `d_z`."""
    a = LINKS[link](z, xp)
    d_a = _SLOPES[link](a, d_z, xp)
    if task == "regression" or link == "softmax":
        return d_a
    if link != "sigmoid":
        d_a = xp.where((a > 0) & (a < 1), d_a, 0.0)
    if task == "multilabel":
        return d_a
    if z.shape[1] == 1:
        return xp.concat([-d_a, d_a], axis=1)
    total = row_sum(predictions(z, link, "multilabel", xp), xp)
    return (d_a - predictions(z, link, task, xp) * row_sum(d_a, xp)) / xp.where(
        total > 0, total, 1.0
    )


def pooled_output(z: Array, link: str, xp: Namespace) -> Array:
    """From (members, rows, outputs), the one raw output whose link is the members' mean."""
    if link == "identity" or z.shape[0] == 1:
        return xp.mean(z, axis=0)

    def log_mean(z: Array) -> Array:
        mean = sum(LINKS[link](z[member, ...], xp) for member in range(z.shape[0])) / z.shape[0]
        return xp.log(xp.maximum(mean, xp.finfo(z.dtype).smallest_normal))

    return log_mean(z) - log_mean(-z) if link == "sigmoid" else log_mean(z)
