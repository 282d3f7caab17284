"""The distribution of one numeric column, and the measures that scaling takes of it."""

from typing import NamedTuple

import numpy as np

from gpunn.backend.device import Host


class Distribution(NamedTuple):
    """A column's sorted distinct values, and how often each occurs."""

    values: Host
    counts: Host

    def quantiles(self, shares: Host | list[float]) -> Host:
        """Return the quantiles of the column, with linear interpolation as in `np.quantile`."""
        ends = np.cumsum(self.counts)
        ranks = np.multiply(shares, ends[-1] - 1)
        below = self.values[ends.searchsorted(np.floor(ranks), "right")]
        above = self.values[ends.searchsorted(np.ceil(ranks), "right")]
        return np.asarray(below + (above - below) * (ranks % 1))

    def median_and_spread(self) -> tuple[float, float]:
        """Return the median and the interquartile range, or a stand-in if that range is 0."""
        low, median, high = self.quantiles([0.25, 0.5, 0.75])
        if low < high or len(self.values) == 1:
            return median, high - low
        # Most cells are equal. The median distance of the others is not swayed by one outlier.
        differs = self.values != median
        distances = np.repeat(abs(self.values[differs] - median), self.counts[differs])
        return median, np.median(distances)

    def mean_and_deviation(self) -> tuple[float, float]:
        unit = max(abs(self.values).max(), 1e-300)  # in these units, no square overflows
        values = self.values / unit
        shares = self.counts / self.counts.sum()
        mean = values @ shares
        variance = (values - mean) ** 2 @ shares
        return mean * unit, np.sqrt(variance) * unit

    def bin_edges(self, bins: int) -> Host:
        """Return the edges of bins that hold about equally many cells.

        A very common value, such as a 0 in most rows, counts for at most one bin.
        """
        counts = self.counts
        while True:  # capping the counts shrinks the bins, so the cap is then lowered again
            bin_size = (counts.sum() + bins - 1) // bins
            if counts.max() <= bin_size:
                break
            counts = np.minimum(counts, bin_size)
        ends = np.cumsum(counts)
        ranks = np.linspace(0, ends[-1] - 1, bins + 1).round()
        return np.asarray(self.values[ends.searchsorted(ranks, "right")])
