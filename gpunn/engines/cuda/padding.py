"""Rounding the number of inputs up, so that tables of similar widths share one compiled module.

Cross-validation needs this, since each fold's categories may give a slightly different width.
The extra inputs are 0, and so are their rows of weights, so they change no result.
"""

from dataclasses import replace

import numpy as np

from gpunn.backend.device import Host
from gpunn.engines.base import Job, Stacked

_LARGEST_STEP = 32


def padded_width(inputs: int) -> int:
    """Under a quarter more."""
    step = min(_LARGEST_STEP, 2 ** max(0, inputs.bit_length() - 3))
    return -(-inputs // step) * step


class Padding:
    """Adds those rows to a job's variables or their gradients, and removes them again."""

    def __init__(self, job: Job) -> None:
        self._names, self._inputs = job.input_variables, job.inputs
        self._extra_rows = padded_width(job.inputs) - job.inputs if self._names else 0
        self.job = replace(
            job,
            parameters=self.added(job.parameters),
            state=self.added(job.state),
            inputs=job.inputs + self._extra_rows,
        )

    def added(self, arrays: Stacked) -> Stacked:
        if not self._extra_rows:
            return arrays
        widths = (0, 0), (0, self._extra_rows), (0, 0)
        padded: dict[int, Host] = {}  # by identity, since an array with two names is uploaded once
        names = self._names & arrays.keys()
        for array in map(arrays.__getitem__, names):
            if id(array) not in padded:
                padded[id(array)] = np.pad(array, widths)
        return arrays | {name: padded[id(arrays[name])] for name in names}

    def removed(self, arrays: Stacked) -> Stacked:
        names = self._names & arrays.keys()
        return arrays | {
            name: np.ascontiguousarray(arrays[name][:, : self._inputs]) for name in names
        }
