"""From the last layer's raw output `z` to a prediction, and the slopes on the way back."""

import math
from collections.abc import Callable

from gpunn.interface import Array, Namespace
from gpunn.network.activations import sigmoid


def row_sum(values: Array, xp: Namespace) -> Array:
    return xp.sum(values, axis=1, keepdims=True)


def softmax(z: Array, xp: Namespace) -> Array:
    e = xp.exp(z - xp.max(z, axis=1, keepdims=True))
    return e / row_sum(e, xp)


LINKS: dict[str, Callable[[Array, Namespace], Array]] = {
    "identity": lambda z, xp: z,
    "exp": lambda z, xp: xp.exp(z),
    "sigmoid": sigmoid,
    "softmax": softmax,
}
RANGES = {"identity": (-math.inf, math.inf), "exp": (0, math.inf), "sigmoid": (0, 1)}
# The gradient at z, from the link's value `a` and the gradient `d_a` there.
_BACKWARD: dict[str, Callable[[Array, Array, Namespace], Array]] = {
    "identity": lambda a, d_a, xp: d_a,
    "exp": lambda a, d_a, xp: d_a * a,
    "sigmoid": lambda a, d_a, xp: d_a * a * (1 - a),
    "softmax": lambda a, d_a, xp: a * (d_a - row_sum(a * d_a, xp)),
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


def predictions_backward(z: Array, d_p: Array, link: str, task: str, xp: Namespace) -> Array:
    """The gradient at `z`, given that at its `predictions`."""
    a = LINKS[link](z, xp)
    if task == "classification" and z.shape[1] == 1:
        d_p = d_p[:, 1:] - d_p[:, :1]
    elif task == "classification" and link != "softmax":
        total = row_sum(predictions(z, link, "multilabel", xp), xp)
        d_p = d_p - row_sum(predictions(z, link, task, xp) * d_p, xp)
        d_p = d_p / xp.where(total > 0, total, 1.0)
    if task != "regression" and link == "identity":
        d_p = xp.where((a > 0) & (a < 1), d_p, 0.0)
    return _BACKWARD[link](a, d_p, xp)


def pooled_output(z: Array, link: str, xp: Namespace) -> Array:
    """From (members, rows, outputs), the one raw output whose link is the members' mean."""
    if link == "identity" or z.shape[0] == 1:
        return xp.mean(z, axis=0)

    def log_mean(z: Array) -> Array:
        mean = sum(LINKS[link](z[member, ...], xp) for member in range(z.shape[0])) / z.shape[0]
        return xp.log(xp.maximum(mean, xp.finfo(z.dtype).smallest_normal))

    return log_mean(z) - log_mean(-z) if link == "sigmoid" else log_mean(z)
