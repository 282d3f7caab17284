"""Rounding the number of inputs up, so that tables of similar widths share one compiled module.

Cross-validation needs this, since each fold's categories may give a slightly different width.
The extra inputs are 0, and so are their rows of weights, so they change no result.
"""

from dataclasses import replace

import numpy as np

from gpunn.backend.device import Host
from gpunn.engines.base import Job, Stacked
from gpunn.engines.integers import round_up

_SIGNIFICANT_BITS = 3  # a padded width has no more, so it is less than a quarter wider
_LARGEST_STEP = 32  # this bounds the work that padding adds to a wide table


def padded_width(inputs: int) -> int:
    step = 2 ** max(0, inputs.bit_length() - _SIGNIFICANT_BITS)
    return round_up(inputs, min(step, _LARGEST_STEP))


class Padding:
    """Adds the extra inputs' rows to a job's variables or their gradients, and removes them."""

    def __init__(self, job: Job) -> None:
        self._names = job.input_variables
        self._inputs = job.inputs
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
        # An array with two names must stay one array, so that it is uploaded only once.
        padded_by_id: dict[int, Host] = {}
        result = dict(arrays)
        for name in self._names & arrays.keys():
            array = arrays[name]
            if id(array) not in padded_by_id:
                padded_by_id[id(array)] = np.pad(array, widths)
            result[name] = padded_by_id[id(array)]
        return result

    def removed(self, arrays: Stacked) -> Stacked:
        names = self._names & arrays.keys()
        return arrays | {
            name: np.ascontiguousarray(arrays[name][:, : self._inputs]) for name in names
        }
