"""Sums that keep their result a matrix."""

from array_api_compat import device

from gpunn.interface import Array, Namespace


def row_sum(values: Array, xp: Namespace) -> Array:
    return xp.sum(values, axis=1, keepdims=True)


def row_mean(values: Array, xp: Namespace) -> Array:
    return row_sum(values, xp) * (1 / values.shape[1])


def column_sum(values: Array, xp: Namespace) -> Array:
    return xp.sum(values, axis=0, keepdims=True)


def sum_by_id(values: Array, ids: Array, count: int, xp: Namespace) -> Array:
    """`count` rows, of which row i is the sum of the rows of `values` whose id is i.

    The standard has no such function. The tracer has, and for other libraries it is spelled here.
    """
    if hasattr(type(xp), "sum_by_id"):
        return xp.sum_by_id(values, ids, count)
    rows = ids.shape[0]
    if not rows:
        return xp.zeros((count, values.shape[1]), dtype=values.dtype, device=device(values))
    order = xp.argsort(ids)
    ids, totals = xp.take(ids, order), xp.take(values, order, axis=0)
    # Equal ids are now neighbours. Each round doubles how many of them a row has added up.
    for gap in (2**power for power in range((rows - 1).bit_length())):
        earlier = xp.where((ids[gap:] == ids[:-gap])[:, None], totals[:-gap, :], 0.0)
        totals = xp.concat([totals[:gap, :], totals[gap:, :] + earlier], axis=0)
    every_id = xp.arange(count, dtype=ids.dtype, device=device(ids))
    last = xp.maximum(xp.searchsorted(ids, every_id, side="right") - 1, 0)
    is_there = xp.take(ids, last) == every_id
    return xp.where(is_there[:, None], xp.take(totals, last, axis=0), 0.0)
