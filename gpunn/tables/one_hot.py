"""One-hot encoding of all of a table's categorical columns at once."""

import numpy as np

from gpunn.backend.device import Host
from gpunn.tables.columns import Column


class OneHot:
    """Each common level has an input, but a column's first two may share one, as -1 and +1."""

    def __init__(self, columns: list[Column]) -> None:
        self.columns = [index for index, column in enumerate(columns) if column.levels]
        widths = np.array([columns[index].width for index in self.columns], np.intp)
        self.width = int(widths.sum())
        self._first_inputs = widths.cumsum() - widths
        self._is_pair = np.array([columns[index].is_pair for index in self.columns], bool)
        self._encoded_levels = np.where(self._is_pair, widths + 1, widths)

    def of(self, codes: Host) -> Host:
        """Encode (rows, categorical columns) codes. A rare, unseen or missing level gives zeros."""
        has_input = (codes >= 0) & (codes < self._encoded_levels)
        offsets = np.where(self._is_pair, np.maximum(codes - 1, 0), codes)
        signs = np.where(self._is_pair & (codes == 0), -1, 1)

        # A level with no input writes a 0 to its column's first input.
        places = self._first_inputs + offsets * has_input
        inputs = np.zeros((len(codes), self.width), np.int8)
        inputs[np.arange(len(codes))[:, None], places] = signs * has_input
        return inputs
