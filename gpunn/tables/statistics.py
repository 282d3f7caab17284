"""Target statistics: for each level of a column, its mean target and how common it is."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gpunn.backend.device import Host

_LEAST_PRIOR, _MOST_PRIOR = 1.0, 1000.0  # in rows, of the pull towards the overall mean
_LEAST_NOISE = 0.01
_LEAST_SPREAD = 0.1  # means that differ less than this, in deviations of the target, stay small


class Evidence(NamedTuple):
    """What a statistic was made from, in units of the standardised targets."""

    weights: Host  # (levels, 1)
    means: Host  # (levels, targets), before any shrinking
    noise: Host  # (targets,): the variance within a level
    prior: Host  # (targets,): the pull towards 0, in rows
    unit: Host  # (targets,): the mean that becomes an input of 1


@dataclass(frozen=True)
class Statistic:
    column: int
    # (versions, levels + 1, inputs). The last level is any unknown one. A model has one version,
    # from all rows; training has one for each fold, from the rows outside it.
    inputs: Host
    values: Host  # the levels of a numeric column, in order; none for a category
    evidence: Evidence | None = None  # a model from before format 3 has none

    @property
    def width(self) -> int:
        return int(self.inputs.shape[2])

    def of_codes(self, codes: Host, version: Host | int) -> Host:
        return np.asarray(self.inputs[version, codes])

    def of_numbers(self, numbers: Host, version: Host | int) -> Host:
        """A number between two levels gets a blend of theirs."""
        places = np.interp(numbers, self.values, np.arange(len(self.values)))
        places[np.isnan(places)] = -1
        below = np.floor(places).astype(np.intp)
        low, high = self.inputs[version, below], self.inputs[version, below + 1]
        share = (places - below)[:, None]
        return np.asarray(low * (1 - share) + high * share)

    def slopes(self, numbers: Host) -> Host:
        """Of `of_numbers`. At a level itself, each side counts for half."""
        rises = np.diff(self.inputs[0, :-1], axis=0) / np.diff(self.values)[:, None]
        rises = np.pad(rises, ((1, 1), (0, 0)))  # flat beyond the ends, where NaN sorts too
        left, right = (rises[self.values.searchsorted(numbers, s)] for s in ("left", "right"))
        return np.asarray((left + right) / 2)

    def with_levels(self, count: int) -> "Statistic":
        """Those that it lacks are as unknown as before."""
        places = np.minimum(np.arange(count + 1), self.inputs.shape[1] - 1)
        evidence = self.known_evidence()
        more = (0, count - len(evidence.weights)), (0, 0)
        weights, means = np.pad(evidence.weights, more), np.pad(evidence.means, more)
        evidence = evidence._replace(weights=weights, means=means)
        return replace(self, inputs=self.inputs[:, places], evidence=evidence)

    def known_evidence(self) -> Evidence:
        """If none was stored, it is worked back from the inputs."""
        if self.evidence:
            return self.evidence
        scaled, sizes = self.inputs[0, :-1, :-1], self.inputs[0, :, -1:]
        counts = np.expm1(2 * (sizes[:-1] - sizes[-1])).round().clip(1)

        def sums_if(between: Host) -> Host:
            prior, unit = _shrinking(between)
            return np.asarray(scaled * unit * (counts + prior))

        # The variance between levels is the one that those very sums would have given.
        tried = np.geomspace(1 / _MOST_PRIOR, 1, 200)
        errors = [abs(np.log(_between(sums_if(b), counts, counts) / b)) for b in tried]
        between = tried[np.argmin(errors, axis=0)]
        noise = np.maximum(1 - between, _LEAST_NOISE)
        return Evidence(counts, sums_if(between) / counts, noise, *_shrinking(between))

    def without_folds_of(self, new: "LevelSums") -> "Statistic":
        """A version for each fold of the new rows, less that fold's part in the stored means.

        Which rows the model has seen is not stored, so each counts by the share that it has.
        """
        old, (_, weights, _, sums) = self.known_evidence(), np.split(new.totals, [1, 2, 3], axis=2)
        inputs, targets = self.inputs.repeat(len(sums), axis=0), sums.shape[2]
        most = old.weights / np.maximum(weights.sum(axis=0), 1e-30)
        share = np.minimum(_share_seen(old, weights.sum(axis=0), sums.sum(axis=0)), most)
        shrunk_away = old.prior * old.unit * inputs[0, :-1, :targets] / old.weights.clip(1e-30)
        surprises = sums - weights * (old.means - shrunk_away)
        others = old.weights - share * weights + old.prior
        inputs[:, :-1, :targets] -= share * surprises / (others * old.unit)
        return replace(self, inputs=inputs)

    def version(self, number: int) -> "Statistic":
        return replace(self, inputs=self.inputs[number : number + 1])


class LevelSums:
    """Sums over the rows of each fold and level, of targets with mean 0 and deviation 1."""

    def __init__(self, totals: Host) -> None:
        self.totals = totals  # (folds, levels, 3 + targets)

    @classmethod
    def of(
        cls, codes: Host, levels: int, folds: Host, fold_count: int, y: Host, weight: Host
    ) -> "LevelSums":
        """A row whose code is -1 counts nowhere."""
        cells = folds.astype(np.intp) * (levels + 1) + codes + 1
        terms = None, weight, weight * weight, *(weight * column for column in y.T)
        totals = [np.bincount(cells, term, fold_count * (levels + 1)) for term in terms]
        return cls(np.stack(totals, axis=1).reshape(fold_count, levels + 1, -1)[:, 1:].copy())

    @property
    def counts(self) -> Host:
        return np.asarray(self.totals[..., 0].sum(axis=0))

    def statistic(self, column: int, values: Host, *, out_of_fold: bool) -> Statistic:
        """Each mean is shrunk by empirical Bayes: noise shrinks to nothing."""
        whole = self.totals.sum(axis=0)
        count, weight, squares, sums = np.split(whole, [1, 2, 3], axis=1)
        prior, unit = _shrinking(_between(sums, weight, squares))
        typical = (count * np.log1p(count)).sum() / max(1, count.sum())

        totals = whole - self.totals if out_of_fold else whole[None]
        share = 1 - 1 / len(self.totals) if out_of_fold else 1
        totals = np.pad(totals, ((0, 0), (0, 1), (0, 0)))
        scaled = totals[..., 3:] / (totals[..., 1:2] + prior) / unit
        sizes = (np.log1p(totals[..., :1] / share) - typical) / 2
        inputs = np.concatenate([scaled, sizes], axis=2, dtype=np.float32)
        return Statistic(column, inputs, values, self.evidence(prior, unit))

    def evidence(self, prior: Host, unit: Host) -> Evidence:
        _, weight, _, sums = np.split(self.totals.sum(axis=0), [1, 2, 3], axis=1)
        means = sums / np.maximum(weight, 1e-30)
        freedom = max(weight.sum() - np.count_nonzero(weight), 1)
        noise = np.maximum((weight.sum() - (sums * means).sum(axis=0)) / freedom, _LEAST_NOISE)
        return Evidence(weight.astype(np.float32), means.astype(np.float32), noise, prior, unit)

    def differ_beyond_chance(self) -> bool:
        """Whether the levels' means do."""
        _, weight, squares, sums = np.split(self.totals.sum(axis=0), [1, 2, 3], axis=1)
        levels = np.count_nonzero(weight)
        chi_squared = (sums * sums / np.maximum(squares, 1e-30)).sum(axis=0)
        return bool((chi_squared > levels + 4 * np.sqrt(2 * levels)).any())

    def roughness(self) -> float:
        """How far each level's mean lies from its neighbours', in standard errors of pure noise.

        Where that is no more than chance, the number itself says all that its level could.
        """
        _, weight, squares, sums = np.split(self.totals.sum(axis=0), [1, 2, 3], axis=1)
        means, noise = sums / weight, squares / weight**2
        within = np.maximum(1 - (sums * means).sum(axis=0) / weight.sum(), 0.01)
        bends = means[1:-1] - (means[:-2] + means[2:]) / 2
        chance = within * (noise[1:-1] + (noise[:-2] + noise[2:]) / 4)
        return float(((bends * bends / chance).mean() - 1) * np.sqrt(len(bends) / 4))


def _between(sums: Host, weight: Host, squares: Host) -> Host:
    """The variance of the levels' true means. `squares` sums the squares of the row weights."""
    divisor = np.maximum(weight, 1e-30)
    noise = (squares / divisor).sum()
    excess = ((sums * sums / divisor).sum(axis=0) - noise) / max(weight.sum() - noise, 1e-30)
    return np.asarray(np.clip(excess, 1 / _MOST_PRIOR, 1))


def _shrinking(between: Host) -> tuple[Host, Host]:
    """The prior and the unit, as in `Evidence`."""
    return np.maximum((1 - between) / between, _LEAST_PRIOR), np.sqrt(between + _LEAST_SPREAD**2)


def _share_seen(old: Evidence, weights: Host, sums: Host) -> float:
    """Of the new rows, the share that are old ones.

    Two means of a level differ by less than chance would have it only if they share rows.
    """
    in_both = ((old.weights > 0) & (weights > 0))[:, 0]
    if not in_both.any():
        return 0.0
    before, now = old.weights[in_both], weights[in_both]
    precision = before * now / (before + now)
    differences = old.means[in_both] - sums[in_both] / now
    differences -= (precision * differences).sum(axis=0) / precision.sum()
    closeness = float(np.median(1 - (precision * differences**2).mean(axis=0) / old.noise))
    standard_error = np.sqrt(2 / len(now))
    if closeness < 2 * standard_error * (1 - closeness):
        return 0.0
    return min(1.0, closeness / float(np.mean(2 * now / (before + now))))
