"""When in the day, the week and the year each date falls, as a sine and a cosine of each."""

import math

import numpy as np

from gpunn.backend.device import Host
from gpunn.interface import Array, Namespace

_DAY = 86_400  # seconds
# Each date has six waves. A cosine is a sine with a phase of a quarter turn.
_PERIODS = np.repeat([_DAY, 7 * _DAY, 365.2425 * _DAY], 2)
_PHASES = np.tile([0, math.pi / 2], 3)
# Waves are rounded to nine decimals. Otherwise the sine of midnight would vary by rounding errors,
# and scaling would magnify those.
_ROUNDING = 1e9


class Cycles:
    def __init__(self, dates: list[int]) -> None:
        """`dates` are the positions of the date columns among the numeric columns."""
        self.sources = np.repeat(np.array(dates, np.int64), len(_PERIODS))  # each wave's column
        self._periods = np.tile(_PERIODS, len(dates))
        self._phases = np.tile(_PHASES, len(dates))

    def appended(self, numbers: Array, xp: Namespace = np) -> Array:
        """Return the numeric columns, followed by the waves of their dates."""
        if not len(self.sources):
            return numbers
        waves = xp.round(xp.sin(self._angles(numbers)) * _ROUNDING) / _ROUNDING
        return xp.concat([numbers, waves], axis=1)

    def are_partial(self, numbers: Host) -> Host:
        """Return, for each wave, whether these dates cover less than half of its period.

        So short a piece of a wave looks like a trend, and says nothing of the rest of the period.
        """
        seconds = numbers[:, self.sources]
        spans = np.fmax.reduce(seconds) - np.fmin.reduce(seconds)
        return np.asarray(spans < self._periods / 2)

    def slopes(self, numbers: Host) -> Host:
        """Return the derivative of each wave, per second."""
        return np.asarray(np.cos(self._angles(numbers)) * (2 * math.pi / self._periods))

    def _angles(self, numbers: Array) -> Array:
        seconds = numbers.take(self.sources, axis=1) % self._periods
        return 2 * math.pi * seconds / self._periods + self._phases
