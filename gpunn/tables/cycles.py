"""When in the day, the week and the year each date falls, as a sine and a cosine of each."""

import math

import numpy as np

from gpunn.backend.device import Host
from gpunn.interface import Array, Namespace

_DAY = 86_400
_PERIODS = np.repeat([_DAY, 7 * _DAY, 365.2425 * _DAY], 2)
_PHASES = np.tile([0, math.pi / 2], 3)
_ROUNDING = 1e9  # or the sine of midnight would vary, and scaling would magnify it


class Cycles:
    def __init__(self, dates: list[int]) -> None:
        """`dates` are the places of the date columns among the numbers."""
        self.sources = np.repeat(np.array(dates, np.int64), len(_PERIODS))
        self._periods, self._phases = np.tile(_PERIODS, len(dates)), np.tile(_PHASES, len(dates))

    def appended(self, numbers: Array, xp: Namespace = np) -> Array:
        if not len(self.sources):
            return numbers
        waves = xp.round(xp.sin(self._angles(numbers)) * _ROUNDING) / _ROUNDING
        return xp.concat([numbers, waves], axis=1)

    def are_partial(self, numbers: Host) -> Host:
        """Whether these dates cover under half of each wave's period. Such a piece of a wave
        cannot be told from a trend, and says nothing of the rest of the period."""
        seconds = numbers[:, self.sources]
        return np.asarray(np.fmax.reduce(seconds) - np.fmin.reduce(seconds) < self._periods / 2)

    def slopes(self, numbers: Host) -> Host:
        """Of each wave, by the second."""
        return np.asarray(np.cos(self._angles(numbers)) * (2 * math.pi / self._periods))

    def _angles(self, numbers: Array) -> Array:
        seconds = numbers.take(self.sources, axis=1) % self._periods
        return 2 * math.pi * seconds / self._periods + self._phases
