"""Tables that are mostly zeros, and stay so: their columns are scaled, and never centred."""

from typing import Any

import numpy as np

from gpunn.backend.arrays import is_sparse
from gpunn.backend.device import Host
from gpunn.backend.ranks import Ranks
from gpunn.tables.intake import Table
from gpunn.tables.scaling import Scaling

_MOST_FILLED = 0.1  # of its cells; a fuller table is quicker dense, and can then be centred
_DOUBT = 2  # in rows; a column seen once or twice is damped, lest it be learned by heart


def is_mostly_zeros(table: Table, ranks: Ranks | None = None) -> bool:
    cells = table.shape[0] * table.shape[1]
    counts = np.array([table.nnz if is_sparse(table) else cells, cells], float)
    filled, cells = ranks.sum(counts) if ranks else counts
    is_all_sparse = all(ranks.gather(is_sparse(table))) if ranks else is_sparse(table)
    return is_all_sparse and bool(filled < _MOST_FILLED * cells)


def as_csr(table: Any) -> Any:
    from scipy.sparse import csr_array

    table = csr_array(table)
    if not table.has_canonical_format:
        table = table.copy()  # or the user's own would be changed
        table.sum_duplicates()
    return table


def fit_scaling(table: Table, rows: Host, ranks: Ranks, *, squashes: bool) -> Scaling:
    """By the mean size of the cells that are not 0. A column with none is ignored."""
    table, width = as_csr(table[rows]), table.shape[1]
    is_missing, sizes = np.isnan(table.data), np.nan_to_num(abs(table.data.astype(float)))
    missing, counts, totals = (
        ranks.sum(np.bincount(table.indices, terms, width))
        for terms in (is_missing, sizes > 0, sizes)
    )
    factor = np.divide(counts, totals, out=np.zeros(width), where=totals > 1e-300)
    factor *= counts / (counts + _DOUBT)
    return Scaling(np.zeros(width), factor, np.flatnonzero(missing), squashes=squashes)


def scaled(table: Any, scaling: Scaling, dtype: str) -> Any:
    """`Scaling.apply`, for one that keeps zeros."""
    from scipy.sparse import csr_array, hstack

    def with_cells(cells: Host) -> Any:
        return csr_array((cells.astype(dtype), table.indices, table.indptr), table.shape)

    result = with_cells(scaling.apply_to_cells(table.data, table.indices))
    if len(scaling.flagged):
        return hstack([result, with_cells(np.isnan(table.data))[:, scaling.flagged]], "csr")
    return result
