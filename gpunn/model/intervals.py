"""Conformal prediction intervals.

An interval is `centre ± score * spread`. A row's spread is the size of error to expect for it. Each
held-out row's score is its error over its spread, and a coverage picks a quantile of those scores.

The spread comes from a ridge regression of the logarithm of the held-out errors, on the inputs and
the prediction. It grows where the members disagree, and beyond the range of the held-out rows.
"""

from dataclasses import dataclass, field
from numbers import Real
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from gpunn.backend.arrays import is_sparse
from gpunn.backend.device import Host, to_host
from gpunn.errors import InputError
from gpunn.forking import delaying_forks
from gpunn.interface import Array
from gpunn.tables.anonymity import rounded_up
from gpunn.tables.targets import Targets

MOST_INPUTS = 512  # with more inputs, the spread depends on the prediction alone
# A score is stored for each of these coverages. Any other coverage uses the next one up.
_COVERAGES = np.concatenate([np.arange(5, 990, 5), np.arange(990, 1000)]) / 1000
_ROUNDING = 1e-9  # coverages that differ by less are the same

# The regression sees the prediction as ramps, each of which rises between two of these quantiles.
_RAMP_QUANTILES = [0, 0.02, 0.1, 0.25, 0.5, 0.75, 0.9, 0.98, 1]
_MOST_RAMPED_OUTPUTS = 4
_RAMP_HEIGHT = 5.0  # the inputs span 1, so the penalty shrinks the ramps less than them
_PENALTIES = 10.0 ** np.arange(0, 5, 0.5)
# This share of the usual error is added to each error, as a smaller one's logarithm is mostly luck.
_ERROR_FLOOR = 0.25
_OVERSHOOT_GROWTH = 4.0  # an input one whole range beyond the held-out rows adds this many spreads


class HeldOut(NamedTuple):
    """The held-out rows and their predictions, all in the network's units."""

    x: Host
    predicted: Host
    disagreement: Host  # the members' standard deviation
    y: Host
    weight: Host


def centre_and_uncertainty(
    predicted: Host, disagreement: Host, targets: Targets
) -> tuple[Host, Host]:
    """Return each interval's centre, and the model's own measure of how uncertain that is.

    The measure is the members' disagreement, or half the distance between the outermost quantiles.
    """
    if len(targets.quantiles) < 2:
        return predicted, disagreement
    by_level = predicted.reshape(len(predicted), len(targets.quantiles), targets.width)
    low, high = by_level.min(axis=1), by_level.max(axis=1)
    return (low + high) / 2, (high - low) / 2


@dataclass(frozen=True)
class Intervals:
    """What a model keeps to make intervals. The names of these fields are keys in its file."""

    ranges: Host  # (2, inputs): each input's lowest and highest value among the held-out rows
    edges: Host  # (edges, outputs): the ends of the prediction's ramps
    coefficients: Host  # (1 + features, outputs): the regression's intercept and slopes
    scores: Host  # (coverages, outputs): these are infinite where the rows were too few
    explained: Host  # (columns, outputs): the variance due to each column that was never blank
    # The outputs whose targets were never negative.
    never_negative: Host = field(default_factory=lambda: np.zeros(0, np.int64))

    @classmethod
    def fit(cls, rows: HeldOut, targets: Targets, members: int, explained: Host) -> "Intervals":
        centre, uncertainty = centre_and_uncertainty(rows.predicted, rows.disagreement, targets)
        errors = np.ma.masked_invalid(abs(rows.y - centre))  # a target may be missing
        ranges = _blurred_ranges(rows.x)
        edges = np.quantile(centre, _RAMP_QUANTILES, axis=0)
        coefficients, usual = _fit_usual_error(_features(rows.x, centre, ranges, edges), errors)

        # These rows also chose each member's epoch and the ridge's penalty. Each of those choices
        # makes their errors too small by about as much as one fitted parameter would.
        optimism = 1 + (members + 1) / len(errors)
        scores = errors / np.hypot(usual, uncertainty) * optimism

        weight = rows.weight[:, 0].astype(np.float64)
        quantiles = []
        for output_scores in scores.T:
            has_target = ~np.ma.getmaskarray(output_scores)
            quantiles.append(_quantiles(output_scores.compressed(), weight[has_target]))
        return cls(ranges, edges, coefficients, np.stack(quantiles, axis=1), explained)

    def scores_for(self, coverage: float) -> Host:
        """Return each output's score for this coverage."""
        if not (isinstance(coverage, Real) and 0 < float(coverage) < 1):
            raise InputError(f"coverage must be a fraction such as 0.9, not {coverage!r}.")
        has_score = np.isfinite(self.scores)
        supported = _COVERAGES[has_score.all(axis=1)]
        place = supported.searchsorted(float(coverage) - _ROUNDING)
        if place < len(supported):
            return np.asarray(self.scores[place])

        which = advice = ""
        if self.scores.shape[1] > 1:
            which = f" for output {has_score.sum(axis=0).argmin()}"
        if coverage <= _COVERAGES[-1]:
            rows_needed = np.ceil(coverage / (1 - coverage) - _ROUNDING)
            advice = f", or train with at least {rows_needed:,.0f} rows held out"
        raise InputError(
            f"This model's held-out rows support a coverage of at most "
            f"{supported.max(initial=0):g}{which}, not {coverage}. Ask for less{advice}."
        )

    def spread(self, x: Array, centre: Host, uncertainty: Host) -> Host:
        """Return the size of error to expect for each row and output."""
        x = x[:, : self.ranges.shape[1]]  # this is all of the inputs, or none if they are too many
        x = x.toarray() if is_sparse(x) else to_host(x)
        features = _features(x, centre, self.ranges, self.edges)
        intercept, slopes = self.coefficients[0], self.coefficients[1:]
        with delaying_forks():
            usual = np.exp(intercept + features @ slopes)

        distances_outside = abs(_position(x, *self.ranges) - 0.5) - 0.5
        overshoot = distances_outside.max(axis=1, keepdims=True, initial=0)
        return np.asarray(np.hypot(usual, uncertainty) * (1 + _OVERSHOOT_GROWTH * overshoot))

    def margin_for_blanks(self, is_blank: Host, coverage: float) -> Host:
        """Return how far the cells that each row lacks might have moved its prediction.

        The held-out errors say nothing of a blank in a column that never had one. So all the
        variance that such a column explains is added.
        """
        deviations = NormalDist().inv_cdf((1 + coverage) / 2)
        with delaying_forks():
            return np.asarray(deviations * np.sqrt(is_blank @ self.explained))

    def floored(self, low: Host, high: Host) -> Host:
        """Raise low ends, in the user's units, to 0 for the outputs that were never negative.

        An interval that lies wholly below 0 is following a trend there, and is left alone.
        """
        was_never_negative = np.isin(np.arange(low.shape[1]), self.never_negative)
        return np.where(was_never_negative & (high >= 0), np.maximum(low, 0), low)


def _blurred_ranges(x: Host) -> Host:
    """Return each input's range, rounded outwards so that no row's own value is stored."""
    low = x.min(axis=0).astype(np.float64)
    high = x.max(axis=0).astype(np.float64)
    ranges = np.stack([-rounded_up(-low, high - low), rounded_up(high, high - low)])
    ranges[:, low == high] = 0
    return ranges


def _features(x: Host, centre: Host, ranges: Host, edges: Host) -> Host:
    """Return the regression's features: the inputs, from 0 to 1, and ramps of the prediction."""
    evenly_spaced = np.linspace(0, centre.shape[1] - 1, _MOST_RAMPED_OUTPUTS)
    outputs = np.unique(evenly_spaced.round()).astype(int)
    ramps = [_position(centre[:, [i]], edges[:-1, i], edges[1:, i]) for i in outputs]
    inputs = _position(x, *ranges)
    return np.hstack([inputs.clip(0, 1), _RAMP_HEIGHT * np.hstack(ramps).clip(0, 1)])


def _position(values: Host, low: Host, high: Host) -> Host:
    """Map `low` to 0 and `high` to 1. Where those two are equal, the result is always 0."""
    return np.asarray((values - low) / np.where(high > low, high - low, np.inf))


def _fit_usual_error(features: Host, errors: np.ma.MaskedArray) -> tuple[Host, Host]:
    """Return the regression's coefficients, and each row's usual error as the others predict it."""
    ridge = _Ridge(features)
    usual = np.ma.median(errors, axis=0)  # type: ignore[no-untyped-call]
    for _ in range(2):  # the first pass has one floor for all rows, and the second one for each
        log_errors = np.ma.log(errors + _ERROR_FLOOR * usual + 1e-12)
        means = log_errors.mean(axis=0).filled(0)
        coefficients, left_out = ridge.fit(log_errors.filled(means))
        usual = np.exp(left_out)
    return coefficients, usual


class _Ridge:
    """A ridge regression in which each output gets the penalty of least leave-one-out error."""

    def __init__(self, features: Host) -> None:
        self._means = features.mean(axis=0)
        centred = features - self._means
        eigenvalues, self._axes = np.linalg.eigh(centred.T @ centred)
        self._rotated = centred @ self._axes  # (rows, axes)
        self._inverses = 1 / (eigenvalues.clip(0) + _PENALTIES[:, None])  # (penalties, axes)
        intercept_leverage = 1 / (len(features) + 1)
        self._leverage = self._inverses @ (self._rotated**2).T + intercept_leverage

    def fit(self, y: Host) -> tuple[Host, Host]:
        """Return the intercept above the slopes, and each row's leave-one-out prediction."""
        centred = y - y.mean(axis=0)
        slopes = self._inverses[:, :, None] * (self._rotated.T @ centred)
        residuals = centred - self._rotated @ slopes  # (penalties, rows, outputs)
        left_out_errors = residuals / (1 - self._leverage[:, :, None])

        best = (left_out_errors**2).sum(axis=1).argmin(axis=0)  # a penalty for each output
        outputs = np.arange(y.shape[1])
        best_slopes = self._axes @ slopes[best, :, outputs].T
        intercept = y.mean(axis=0) - self._means @ best_slopes
        return np.vstack([intercept, best_slopes]), y - left_out_errors[best, :, outputs].T


def _quantiles(scores: Host, weight: Host) -> Host:
    """Return the conformal quantile of the scores for each coverage.

    With n equal weights, it is the score of rank (n + 1) * coverage, rounded up. The extra one is
    the new row, whose score is unknown and so counts as infinite.
    """
    order = scores.argsort()
    new_row_weight = weight @ weight / weight.sum() if weight.any() else 1.0
    covered = weight[order].cumsum() / (weight.sum() + new_row_weight)
    with_new_row = np.append(scores[order], np.inf)
    return np.asarray(with_new_row[covered.searchsorted(_COVERAGES - _ROUNDING)])
