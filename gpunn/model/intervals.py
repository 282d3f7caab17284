"""Conformal prediction intervals: the centre, give or take a row's spread times a held-out score.

The spread is a ridge regression of the size of held-out errors, on the inputs and the prediction.
It grows further where members disagree, and beyond the range of the held-out rows. A blank in a
column that never had one adds all the variance that the column explains.
"""

from dataclasses import dataclass, field, replace
from numbers import Real
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from gpunn.backend.arrays import is_sparse
from gpunn.backend.device import Host, to_host
from gpunn.errors import InputError
from gpunn.interface import Array
from gpunn.tables.anonymity import rounded_up
from gpunn.tables.targets import Targets

MOST_INPUTS = 512  # with more, the spread goes by the prediction alone
_COVERAGES = np.r_[5:990:5, 990:1000] / 1000  # each has a score; any other takes the next
_EDGES = [0, 0.02, 0.1, 0.25, 0.5, 0.75, 0.9, 0.98, 1]  # quantiles of the prediction, for its ramps
_MOST_RAMPED = 4  # outputs
_RAMP_HEIGHT = 5.0  # inputs span 1, so the ridge holds these back less
_PENALTIES = 10.0 ** np.arange(0, 5, 0.5)
_SMALL_ERROR = 0.25  # of the usual one; the logarithm of a smaller one is mostly luck
_BEYOND = 4.0  # the spread grows by this many of itself for each range that an input overshoots


class HeldOut(NamedTuple):
    """All in the network's units, with a row for each held-out row."""

    x: Host
    predicted: Host
    disagreement: Host  # the members' standard deviation
    y: Host
    weight: Host


def centre_and_doubt(predicted: Host, disagreement: Host, targets: Targets) -> tuple[Host, Host]:
    """Quantiles tell of their own doubt."""
    if len(targets.quantiles) < 2:
        return predicted, disagreement
    by_level = predicted.reshape(len(predicted), len(targets.quantiles), targets.width)
    low, high = by_level.min(axis=1), by_level.max(axis=1)
    return (low + high) / 2, (high - low) / 2


@dataclass(frozen=True)
class Intervals:
    ranges: Host  # (2, inputs): the lowest and highest
    edges: Host  # (edges, outputs) of the prediction
    coefficients: Host  # (1 + features, outputs), for the logarithm of the usual error
    scores: Host  # (coverages, outputs); infinite where the rows were too few
    explained: Host  # (columns, outputs) of variance, for the columns that were never blank
    never_negative: Host = field(default_factory=lambda: np.zeros(0, np.int64))  # these outputs

    @classmethod
    def fit(cls, rows: HeldOut, targets: Targets, members: int, explained: Host) -> "Intervals":
        centre, doubt = centre_and_doubt(rows.predicted, rows.disagreement, targets)
        errors = np.ma.masked_invalid(abs(rows.y - centre))  # a target may be missing
        low, high = rows.x.min(axis=0).astype(np.float64), rows.x.max(axis=0).astype(np.float64)
        ranges = np.stack([-rounded_up(-low, high - low), rounded_up(high, high - low)])
        ranges[:, low == high] = 0  # so that no row's own number is stored
        draft = cls(
            ranges, np.quantile(centre, _EDGES, axis=0), np.zeros(0), np.zeros(0), explained
        )
        ridge = _Ridge(draft._features(rows.x, centre))
        usual = np.ma.median(errors, axis=0)  # type: ignore[no-untyped-call]
        for _ in range(2):  # what counts as a small error is first the same for all rows
            sizes = np.ma.log(errors + _SMALL_ERROR * usual + 1e-12)
            coefficients, left_out = ridge.fit(sizes.filled(sizes.mean(axis=0).filled(0)))
            usual = np.exp(left_out)
        # These rows chose each member's epoch and the penalty, which flatters as a parameter would.
        scores = errors / np.hypot(usual, doubt) * (1 + (members + 1) / len(errors))
        weight = rows.weight[:, 0].astype(np.float64)
        quantiles = [
            _quantiles(own.compressed(), weight[~np.ma.getmaskarray(own)]) for own in scores.T
        ]
        return replace(draft, coefficients=coefficients, scores=np.stack(quantiles, axis=1))

    def scores_for(self, coverage: float) -> Host:
        if not (isinstance(coverage, Real) and 0 < float(coverage) < 1):
            raise InputError(f"coverage must be a fraction such as 0.9, not {coverage!r}.")
        supported = _COVERAGES[np.isfinite(self.scores).all(axis=1)]
        if (place := supported.searchsorted(float(coverage) - 1e-9)) < len(supported):
            return np.asarray(self.scores[place])
        most, needed = supported.max(initial=0), np.ceil(coverage / (1 - coverage) - 1e-9)
        poorest = np.isfinite(self.scores).sum(axis=0).argmin()
        whose = f" for output {poorest}" if self.scores.shape[1] > 1 else ""
        cure = f", or train with at least {needed:,.0f} rows held out"
        raise InputError(
            f"This model's held-out rows support a coverage of at most {most:g}{whose}, not "
            f"{coverage}. Ask for less{cure if coverage <= _COVERAGES[-1] else ''}."
        )

    def floored(self, low: Host, high: Host) -> Host:
        """The low ends, in the user's units. One that is all below 0 follows a trend through it."""
        stops = np.isin(np.arange(low.shape[1]), self.never_negative) & (high >= 0)
        return np.where(stops, np.maximum(low, 0), low)

    def blind_reach(self, is_blank: Host, coverage: float) -> Host:
        """How far the cells that each row lacks might have moved its prediction."""
        deviations = NormalDist().inv_cdf((1 + coverage) / 2)
        return np.asarray(deviations * np.sqrt(is_blank @ self.explained))

    def spread(self, x: Array, centre: Host, doubt: Host) -> Host:
        x = x[:, : self.ranges.shape[1]]  # all of the inputs, or none
        x = x.toarray() if is_sparse(x) else to_host(x)
        usual = np.exp(self.coefficients[0] + self._features(x, centre) @ self.coefficients[1:])
        beyond = (abs(self._shares(x) - 0.5) - 0.5).max(axis=1, keepdims=True, initial=0)
        return np.asarray(np.hypot(usual, doubt) * (1 + _BEYOND * beyond))

    def _shares(self, x: Host) -> Host:
        return _across(x, *self.ranges)

    def _features(self, x: Host, centre: Host) -> Host:
        outputs = np.unique(np.linspace(0, centre.shape[1] - 1, _MOST_RAMPED).round()).astype(int)
        ramps = [_across(centre[:, [o]], self.edges[:-1, o], self.edges[1:, o]) for o in outputs]
        return np.hstack([self._shares(x).clip(0, 1), _RAMP_HEIGHT * np.hstack(ramps).clip(0, 1)])


def _across(values: Host, low: Host, high: Host) -> Host:
    """0 at `low` and 1 at `high`; always 0 if they are the same."""
    return np.asarray((values - low) / np.where(high > low, high - low, np.inf))


class _Ridge:
    """Each output gets the penalty that does best on rows left out one at a time."""

    def __init__(self, features: Host) -> None:
        self._means = features.mean(axis=0)
        centred = features - self._means
        squares, self._axes = np.linalg.eigh(centred.T @ centred)
        self._along = centred @ self._axes
        self._shrinking = 1 / (squares.clip(0) + _PENALTIES[:, None])  # (penalties, axes)
        self._leverage = self._shrinking @ (self._along**2).T + 1 / (len(features) + 1)

    def fit(self, y: Host) -> tuple[Host, Host]:
        """The intercept and the slopes, and each row as the other rows predict it."""
        centred, outputs = y - y.mean(axis=0), np.arange(y.shape[1])
        slopes = self._shrinking[:, :, None] * (self._along.T @ centred)
        errors = (centred - self._along @ slopes) / (1 - self._leverage[:, :, None])
        best = (errors**2).sum(axis=1).argmin(axis=0)
        chosen = self._axes @ slopes[best, :, outputs].T
        intercept = y.mean(axis=0) - self._means @ chosen
        return np.vstack([intercept, chosen]), y - errors[best, :, outputs].T


def _quantiles(scores: Host, weight: Host) -> Host:
    """With equal weights, the score of rank (n + 1) times each coverage, rounded up."""
    order = scores.argsort()
    new_row = weight @ weight / weight.sum() if weight.any() else 1.0
    shares = weight[order].cumsum() / (weight.sum() + new_row)
    return np.asarray(np.append(scores[order], np.inf)[shares.searchsorted(_COVERAGES - 1e-9)])
