"""Target statistics: for each level of a column, its mean target and how common it is."""

from dataclasses import dataclass, replace

import numpy as np

from gpunn.backend.device import Host

_LEAST_PRIOR, _MOST_PRIOR = 1.0, 1000.0  # in rows, of the pull towards the overall mean
_LEAST_SPREAD = 0.1  # means that differ less than this, in deviations of the target, stay small


@dataclass(frozen=True)
class Statistic:
    column: int
    # (versions, levels + 1, inputs). The last level is any unknown one. A model has one version,
    # from all rows; training has one for each fold, from the rows outside it.
    inputs: Host
    values: Host  # the levels of a numeric column, in order; none for a category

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

    def inputs(self, *, out_of_fold: bool) -> Host:
        """For a `Statistic`. Each mean is shrunk by empirical Bayes: noise shrinks to nothing."""
        whole = self.totals.sum(axis=0)
        count, weight, squares, sums = np.split(whole, [1, 2, 3], axis=1)
        divisor = np.maximum(weight, 1e-30)
        noise = (squares / divisor).sum()
        excess = ((sums * sums / divisor).sum(axis=0) - noise) / max(weight.sum() - noise, 1e-30)
        between = np.clip(excess, 1 / _MOST_PRIOR, 1)  # the variance of the levels' true means
        prior = np.maximum((1 - between) / between, _LEAST_PRIOR)
        typical = (count * np.log1p(count)).sum() / max(1, count.sum())

        totals = whole - self.totals if out_of_fold else whole[None]
        share = 1 - 1 / len(self.totals) if out_of_fold else 1
        totals = np.pad(totals, ((0, 0), (0, 1), (0, 0)))
        means = totals[..., 3:] / (totals[..., 1:2] + prior)
        sizes = (np.log1p(totals[..., :1] / share) - typical) / 2
        scaled = means / np.sqrt(between + _LEAST_SPREAD**2)
        return np.concatenate([scaled, sizes], axis=2, dtype=np.float32)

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
