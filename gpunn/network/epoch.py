"""The end of an epoch: average the weights, evaluate them on held-out rows, and keep the best."""

from dataclasses import dataclass

from gpunn.interface import Array, Arrays, Namespace, Rows
from gpunn.network import metrics
from gpunn.network.links import LINKS
from gpunn.network.losses import BinaryCrossEntropy, CrossEntropy, Loss, SkippingGaps
from gpunn.network.network import Network
from gpunn.network.step import as_targets
from gpunn.network.sums import column_sum, row_sum

# These prefix the names of copies of the parameters.
AVERAGE, BEST, FORMER_BEST = "average.", "best.", "former_best."
# These variables are there if class probabilities are calibrated.
TEMPERATURES = [f"temperature{index}" for index in range(7)]
CERTAINTY_PENALTY = "certainty_penalty"  # the weight of the loss of an even guess


@dataclass(frozen=True)
class EpochEnd:
    network: Network
    loss: Loss
    task: str
    candidate: str  # the prefix of the weights to evaluate: AVERAGE, or "" for the parameters

    def average(self, variables: Arrays, amount: Array, xp: Namespace) -> Arrays:
        """Move the running average this share of the way to the parameters."""
        past = self._copy(variables, AVERAGE)
        return {AVERAGE + name: a + amount * (variables[name] - a) for name, a in past.items()}

    def evaluate(self, variables: Arrays, rows: Rows, xp: Namespace) -> Arrays:
        """The loss, at each temperature if there are any, and the metrics that are sums."""
        z = self.network.outputs(self._copy(variables, self.candidate), rows.x, xp)
        y = as_targets(rows.y, z, xp)
        by_row = self._metrics(LINKS[self.loss.link](z, xp), y, xp)
        if CERTAINTY_PENALTY not in variables:
            by_row["loss"] = self.loss.value(z, y, xp)
        for index, name in enumerate(TEMPERATURES if CERTAINTY_PENALTY in variables else ()):
            cooled = z * (1 / variables[name])
            certainty = variables[CERTAINTY_PENALTY] * self._loss_of_an_even_guess(cooled, xp)
            by_row[f"loss{index}"] = self.loss.value(cooled, y, xp) + certainty
        totals = {name: column_sum(rows.weight * values, xp) for name, values in by_row.items()}
        return totals | {"weight": column_sum(rows.weight, xp)}

    def keep_best(self, variables: Arrays, amount: Array, xp: Namespace) -> Arrays:
        """Where `amount` is 1, the candidate weights become the best, and the best the former."""
        return {
            copy + name: xp.where(amount > 0, values, variables[copy + name])
            for source, copy in ((self.candidate, BEST), (BEST, FORMER_BEST))
            for name, values in self._copy(variables, source).items()
        }

    def _metrics(self, p: Array, y: Array, xp: Namespace) -> Arrays:
        """With gaps among the targets, also the share of each row's that is "known"."""
        by_row = {}
        if isinstance(self.loss, SkippingGaps):
            by_row["known"] = row_sum(xp.astype(y == y, y.dtype), xp) / y.shape[1]
            p, y = xp.where(y == y, p, 0.0), xp.where(y == y, y, 0.0)
        return by_row | {name: f(p, y, xp) for name, f in metrics.BY_ROW[self.task].items()}

    def _copy(self, variables: Arrays, prefix: str) -> Arrays:
        return {name: variables[prefix + name] for name in self.network.parameters}

    def _loss_of_an_even_guess(self, z: Array, xp: Namespace) -> Array:
        """This grows with certainty, right or wrong."""
        if self.loss.link == "softmax":
            return CrossEntropy().value(z, 1 / z.shape[1], xp)
        return BinaryCrossEntropy().value(z, 0.5, xp)
