"""Tables that are mostly zeros, and stay so: their columns are scaled, and never centred."""

from typing import Any

import numpy as np

from gpunn.backend.arrays import is_sparse
from gpunn.backend.device import Host
from gpunn.backend.pool import ALONE, Pool
from gpunn.tables.intake import Table
from gpunn.tables.scaling import Scaling

_MOST_FILLED = 0.1  # A table with more of its cells filled is quicker dense, and can be centred.
_DAMPING_ROWS = 2  # A column with about so few values is scaled down, or it would be memorised.


def is_mostly_zeros(table: Table, pool: Pool = ALONE) -> bool:
    if not pool.all(is_sparse(table)):
        return False
    counts = np.array([table.nnz, table.shape[0] * table.shape[1]], float)
    filled, cells = pool.sum(counts)
    return bool(filled < _MOST_FILLED * cells)


def as_csr(table: Any) -> Any:
    from scipy.sparse import csr_array

    table = csr_array(table)
    if not table.has_canonical_format:
        table = table.copy()  # The user's matrix must not be changed.
        table.sum_duplicates()
    return table


def fit_scaling(table: Table, rows: Host, pool: Pool, *, squashes: bool) -> Scaling:
    """Divide each column by the mean size of its nonzero cells. A column with none is ignored."""
    table = as_csr(table[rows])
    width = table.shape[1]

    def column_sums(terms: Host) -> Host:
        return pool.sum(np.bincount(table.indices, terms, width))

    sizes = np.nan_to_num(abs(table.data.astype(float)))
    missing = column_sums(np.isnan(table.data))
    counts = column_sums(sizes > 0)
    totals = column_sums(sizes)
    factor = np.divide(counts, totals, out=np.zeros(width), where=totals > 1e-300)
    factor *= counts / (counts + _DAMPING_ROWS)
    return Scaling(np.zeros(width), factor, np.flatnonzero(missing), squashes=squashes)


def scaled(table: Any, scaling: Scaling, dtype: str) -> Any:
    """The sparse form of `Scaling.apply`, for a scaling that keeps zeros."""
    from scipy.sparse import csr_array, hstack

    def with_cells(cells: Host) -> Any:
        return csr_array((cells.astype(dtype), table.indices, table.indptr), table.shape)

    result = with_cells(scaling.apply_to_cells(table.data, table.indices))
    if len(scaling.flagged):
        return hstack([result, with_cells(np.isnan(table.data))[:, scaling.flagged]], "csr")
    return result
