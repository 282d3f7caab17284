"""Target statistics: inputs that give each level of a column its mean target and its frequency.

The targets here have a mean of 0 and a deviation of 1. A level's mean is shrunk towards 0 by
empirical Bayes, as if the level had some more rows whose target is 0. So a column of pure noise
gives inputs near 0.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gpunn.backend.device import Host

_LEAST_PRIOR = 1.0  # rows of target 0 that are added to each level
_MOST_PRIOR = 1000.0  # the same, for a column of pure noise
_LEAST_NOISE = 0.01  # the variance within a level is taken to be at least this
_LEAST_SPREAD = 0.1  # means that differ by less than this are not magnified into large inputs
_VARIANCES_TRIED = 200  # in recovering the evidence of an old model
_TINY = 1e-30  # stands in for a divisor of 0


class Evidence(NamedTuple):
    """What a statistic was made from. It is stored so that training can go on with new rows."""

    weights: Host  # (levels, 1): the total weight of each level's rows
    means: Host  # (levels, targets): before any shrinking
    noise: Host  # (targets,): the variance within a level
    prior: Host  # (targets,): how many rows of target 0 were added to each level
    unit: Host  # (targets,): the shrunk mean that becomes an input of 1


@dataclass(frozen=True)
class Statistic:
    """The inputs that each level of one column gives."""

    column: int
    # (versions, levels + 1, inputs). The last level stands for any unknown one. A model has one
    # version, made from all rows. Training has one for each fold, made from the rows outside it.
    inputs: Host
    values: Host  # a numeric column's levels, in order; this is empty for a category
    evidence: Evidence | None = None  # a model from before format 3 has none

    @property
    def width(self) -> int:
        return int(self.inputs.shape[2])

    @property
    def is_numeric(self) -> bool:
        return len(self.values) > 0

    def of_codes(self, codes: Host, version: Host | int) -> Host:
        """Return the inputs for a category's cells. The code of an unknown level is -1."""
        return np.asarray(self.inputs[version, codes])

    def of_numbers(self, numbers: Host, version: Host | int) -> Host:
        """Return the inputs for a numeric column's cells, interpolating between its levels."""
        places = np.interp(numbers, self.values, np.arange(len(self.values)))
        places[np.isnan(places)] = -1  # a missing cell is the unknown level
        below = np.floor(places).astype(np.intp)
        low, high = self.inputs[version, below], self.inputs[version, below + 1]
        share = (places - below)[:, None]
        return np.asarray(low * (1 - share) + high * share)

    def slopes(self, numbers: Host) -> Host:
        """Return the derivative of `of_numbers`. At a level, it is the mean of the two sides'."""
        known = self.inputs[0, :-1]
        segment_slopes = np.diff(known, axis=0) / np.diff(self.values)[:, None]
        # The inputs are flat beyond both ends. NaN sorts last, so its slope is 0 too.
        segment_slopes = np.pad(segment_slopes, ((1, 1), (0, 0)))
        left = segment_slopes[self.values.searchsorted(numbers, "left")]
        right = segment_slopes[self.values.searchsorted(numbers, "right")]
        return np.asarray((left + right) / 2)

    def version(self, number: int) -> "Statistic":
        """Keep only one version of the inputs."""
        return replace(self, inputs=self.inputs[number : number + 1])

    def with_levels(self, count: int) -> "Statistic":
        """Extend it to `count` levels. Each new level gets the inputs of the unknown level."""
        unknown_level = self.inputs.shape[1] - 1
        old_levels = np.minimum(np.arange(count + 1), unknown_level)
        evidence = self.known_evidence()
        padding = (0, count - len(evidence.weights)), (0, 0)
        evidence = evidence._replace(
            weights=np.pad(evidence.weights, padding), means=np.pad(evidence.means, padding)
        )
        return replace(self, inputs=self.inputs[:, old_levels], evidence=evidence)

    def known_evidence(self) -> Evidence:
        """Return the stored evidence, or recover it from the inputs if none was stored."""
        return self.evidence or _recovered_evidence(self.inputs[0])

    def without_folds_of(self, new: "LevelSums") -> "Statistic":
        """Make a version for each fold of new rows, with that fold's part taken out of the means.

        Some of the new rows may have helped to make this statistic, and would then see their own
        targets. A model does not store which rows it saw. So the share that it saw is estimated,
        and that share of every new row is taken out.
        """
        old = self.known_evidence()
        _, weights, _, sums = _Totals.of(new.totals)  # (folds, levels, 1 or targets)
        folds, _, targets = sums.shape
        level_weights = weights.sum(axis=0)

        largest_share = old.weights / np.maximum(level_weights, _TINY)
        share = np.minimum(_share_seen(old, level_weights, sums.sum(axis=0)), largest_share)

        inputs = self.inputs.repeat(folds, axis=0)
        shrinkage = old.prior * old.unit * inputs[0, :-1, :targets] / old.weights.clip(_TINY)
        shrunk_means = old.means - shrinkage
        residual_sums = sums - weights * shrunk_means
        remaining_weights = old.weights - share * weights + old.prior
        inputs[:, :-1, :targets] -= share * residual_sums / (remaining_weights * old.unit)
        return replace(self, inputs=inputs)


class _Totals(NamedTuple):
    """The parts of the last axis of `LevelSums.totals`. Each keeps that axis."""

    counts: Host  # of rows
    weights: Host  # the sum of their weights
    squared_weights: Host  # the sum of their weights' squares
    sums: Host  # the weighted sum of each target

    @classmethod
    def of(cls, totals: Host) -> "_Totals":
        return cls(*np.split(totals, [1, 2, 3], axis=-1))


class LevelSums:
    """Sums over the rows of each fold and level of one column."""

    def __init__(self, totals: Host) -> None:
        self.totals = totals  # (folds, levels, 3 + targets); see `_Totals`

    @classmethod
    def of(
        cls, codes: Host, levels: int, folds: Host, fold_count: int, y: Host, weight: Host
    ) -> "LevelSums":
        """Add up rows, given each one's level and fold. A row whose code is -1 is left out."""
        slots = levels + 1  # in each fold, the first slot collects the codes of -1
        row_slots = folds.astype(np.intp) * slots + codes + 1
        terms = [None, weight, weight * weight]  # None counts the rows
        terms += [weight * target for target in y.T]
        sums = [np.bincount(row_slots, term, fold_count * slots) for term in terms]
        totals = np.stack(sums, axis=1).reshape(fold_count, slots, -1)
        return cls(totals[:, 1:].copy())

    @property
    def counts(self) -> Host:
        """The number of rows of each level."""
        return np.asarray(self.totals[..., 0].sum(axis=0))

    def statistic(self, column: int, values: Host, *, out_of_fold: bool) -> Statistic:
        """Make the inputs: each level's shrunk means, and then the logarithm of its count."""
        overall = self._over_all_folds()
        between = _variance_between(overall.sums, overall.weights, overall.squared_weights)
        prior, unit = _prior_and_unit(between)
        rows = max(1, overall.counts.sum())
        mean_log_count = (overall.counts * np.log1p(overall.counts)).sum() / rows

        totals = self.totals.sum(axis=0)[None]
        share_of_rows = 1.0
        if out_of_fold:
            totals = totals - self.totals
            share_of_rows = 1 - 1 / len(self.totals)
        with_unknown_level = np.pad(totals, ((0, 0), (0, 1), (0, 0)))
        counts, weights, _, sums = _Totals.of(with_unknown_level)

        means = sums / (weights + prior) / unit
        log_counts = (np.log1p(counts / share_of_rows) - mean_log_count) / 2
        inputs = np.concatenate([means, log_counts], axis=2, dtype=np.float32)
        return Statistic(column, inputs, values, self.evidence(prior, unit))

    def evidence(self, prior: Host, unit: Host) -> Evidence:
        _, weights, _, sums = self._over_all_folds()
        means = sums / np.maximum(weights, _TINY)
        # The targets have a variance of 1, so their total sum of squares is the total weight.
        squares_within = weights.sum() - (sums * means).sum(axis=0)
        degrees_of_freedom = max(weights.sum() - np.count_nonzero(weights), 1)
        noise = np.maximum(squares_within / degrees_of_freedom, _LEAST_NOISE)
        return Evidence(weights.astype(np.float32), means.astype(np.float32), noise, prior, unit)

    def differ_beyond_chance(self) -> bool:
        """Return whether the levels' means differ, for any target, by a chi-squared test."""
        _, weights, squared_weights, sums = self._over_all_folds()
        levels = np.count_nonzero(weights)
        chi_squared = (sums * sums / np.maximum(squared_weights, _TINY)).sum(axis=0)
        threshold = levels + 4 * np.sqrt(2 * levels)  # its mean by chance, plus four deviations
        return bool((chi_squared > threshold).any())

    def roughness(self) -> float:
        """Return a z-score of how far the levels' means lie from those of their neighbours.

        It is near 0 if the target is a smooth function of a numeric column. The number itself then
        says all that a statistic could.
        """
        _, weights, squared_weights, sums = self._over_all_folds()
        means = sums / weights
        explained = (sums * means).sum(axis=0) / weights.sum()
        variance_within = np.maximum(1 - explained, _LEAST_NOISE)
        noise = squared_weights / weights**2  # a mean's variance, over that of one row

        bends = means[1:-1] - (means[:-2] + means[2:]) / 2
        variance_by_chance = variance_within * (noise[1:-1] + (noise[:-2] + noise[2:]) / 4)
        excess = (bends * bends / variance_by_chance).mean() - 1
        return float(excess * np.sqrt(len(bends) / 4))

    def _over_all_folds(self) -> _Totals:
        return _Totals.of(self.totals.sum(axis=0))


def _variance_between(sums: Host, weights: Host, squared_weights: Host) -> Host:
    """Estimate the variance of the levels' true means, for each target."""
    divisors = np.maximum(weights, _TINY)
    observed = (sums * sums / divisors).sum(axis=0)
    by_chance = (squared_weights / divisors).sum()
    variance = (observed - by_chance) / max(weights.sum() - by_chance, _TINY)
    return np.asarray(np.clip(variance, 1 / _MOST_PRIOR, 1))


def _prior_and_unit(between: Host) -> tuple[Host, Host]:
    """Return those two fields of `Evidence`, given the variance between levels."""
    prior = np.maximum((1 - between) / between, _LEAST_PRIOR)
    unit = np.sqrt(between + _LEAST_SPREAD**2)
    return prior, unit


def _recovered_evidence(inputs: Host) -> Evidence:
    """Invert `LevelSums.statistic` for (levels + 1, inputs), taking every row's weight to be 1."""
    known, unknown = inputs[:-1], inputs[-1]
    means = known[:, :-1]
    log_counts = 2 * (known[:, -1:] - unknown[-1:])  # the unknown level has a count of 0
    counts = np.expm1(log_counts).round().clip(1)

    def sums_given(between: Host) -> Host:
        prior, unit = _prior_and_unit(between)
        return np.asarray(means * unit * (counts + prior))

    # The sums depend on the variance between levels, and that is estimated from the sums. So look
    # for the variance that leads back to itself.
    tried = np.geomspace(1 / _MOST_PRIOR, 1, _VARIANCES_TRIED)
    errors = []
    for variance in tried:
        implied = _variance_between(sums_given(variance), counts, counts)
        errors.append(abs(np.log(implied / variance)))
    between = tried[np.argmin(errors, axis=0)]

    noise = np.maximum(1 - between, _LEAST_NOISE)
    return Evidence(counts, sums_given(between) / counts, noise, *_prior_and_unit(between))


def _share_seen(old: Evidence, weights: Host, sums: Host) -> float:
    """Estimate what share of the new rows were also among the old ones.

    A level's old and new means agree more closely than chance allows only if they share rows.
    """
    in_both = ((old.weights > 0) & (weights > 0))[:, 0]
    if not in_both.any():
        return 0.0
    old_weights, new_weights = old.weights[in_both], weights[in_both]
    precision = old_weights * new_weights / (old_weights + new_weights)
    differences = old.means[in_both] - sums[in_both] / new_weights
    common_shift = (precision * differences).sum(axis=0) / precision.sum()
    differences -= common_shift

    # The closeness is 0 for independent rows, and 1 for the very same rows.
    variance_ratios = (precision * differences**2).mean(axis=0) / old.noise
    closeness = float(np.median(1 - variance_ratios))
    standard_error = np.sqrt(2 / len(new_weights))
    if closeness < 2 * standard_error * (1 - closeness):
        return 0.0
    closeness_if_all_seen = float(np.mean(2 * new_weights / (old_weights + new_weights)))
    return min(1.0, closeness / closeness_if_all_seen)
