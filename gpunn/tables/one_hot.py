"""The inputs for all of a table's categories at once."""

import numpy as np

from gpunn.backend.device import Host
from gpunn.tables.columns import Column


class OneHot:
    def __init__(self, columns: list[Column]) -> None:
        self.columns = [index for index, column in enumerate(columns) if column.levels]
        widths = np.array([columns[index].width for index in self.columns], np.intp)
        self._is_pair = np.array([columns[i].is_pair for i in self.columns], bool)
        self._starts, self._limits = widths.cumsum() - widths, widths + self._is_pair
        self.width = int(widths.sum())

    def of(self, codes: Host) -> Host:
        """Two levels share one input, as -1 and +1. A level with no input leaves them all 0."""
        inputs = np.zeros((len(codes), self.width), np.int8)
        has_input = (codes >= 0) & (codes < self._limits)
        places = self._starts + np.maximum(codes - self._is_pair, 0) * has_input
        signs = np.where(self._is_pair & (codes == 0), -1, 1)
        inputs[np.arange(len(codes))[:, None], places] = signs * has_input
        return inputs
