"""The step of a user's own loop, where no one has checked the batch and no best epoch is kept."""

from dataclasses import dataclass

from gpunn.interface import NORM_UNIT, SQUARED_NORM, Array, Arrays, Namespace, Rows
from gpunn.network.links import RANGES
from gpunn.network.losses import CrossEntropy, Loss
from gpunn.network.network import Network
from gpunn.network.optimizers import Optimizer
from gpunn.network.own import Own
from gpunn.network.step import TrainingStep, only_where
from gpunn.network.sums import row_sum

_NORM_EPSILON = 1e-6  # as in PyTorch's clip_grad_norm_
_ROUNDING = 0.01  # in the sum of a row's probabilities


@dataclass(frozen=True)
class GuardedStep(TrainingStep):
    """It changes nothing but the count "refusals" if its loss or its gradient is not finite.

    If there is a variable "clip_norm", a gradient that is longer is scaled down to that.
    """

    @classmethod
    def of(cls, network: Network, loss: Loss, optimizer: Optimizer) -> "GuardedStep":
        return cls(network, loss, optimizer, takes_classes=isinstance(loss, CrossEntropy))

    def gradients(self, variables: Arrays, rows: Rows, xp: Namespace) -> Arrays:
        is_bad = (rows.weight < 0) | self.has_bad_target(rows.y, xp)
        if not self.network.starts_dense:  # or else a bad x spoils that layer's gradient
            is_bad = is_bad | xp.isnan(_marks(self.network, rows.x, xp))
        weight = xp.where(is_bad, xp.nan, rows.weight)
        return super().gradients(variables, rows._replace(weight=weight), xp)

    @property
    def takes_any_target(self) -> bool:
        return isinstance(self.loss, Own) or self.loss.link == "identity"

    def has_bad_target(self, y: Array, xp: Namespace) -> Array:
        """For each row, whether a built-in loss would take its y for something that it is not."""
        if self.takes_any_target:
            return xp.zeros_like(y[:, :1], dtype=xp.bool)
        if self.takes_classes and y.shape[1] == 1:
            return ~((y >= 0) & (y < self.network.width) & (y == xp.floor(y)))
        low, high = RANGES.get(self.loss.link, (0, 1))
        is_bad = _any((y < low) | (y > high), y, xp)
        return is_bad | (xp.abs(row_sum(y, xp) - 1) > _ROUNDING) if self.takes_classes else is_bad

    def adjust(
        self, variables: Arrays, sums: Arrays, schedule_factor: Array, xp: Namespace
    ) -> Arrays:
        weight = sums["weight"]
        is_sound = (xp.abs(sums["loss"]) < xp.inf) & (sums[SQUARED_NORM] < xp.inf) & (weight > 0)
        if "clip_norm" in variables:
            norm = xp.sqrt(sums[SQUARED_NORM]) / weight * NORM_UNIT
            excess = xp.maximum((norm + _NORM_EPSILON) / variables["clip_norm"], 1.0)
            sums = sums | {"weight": weight * excess}  # each gradient is divided by this
        adjusted = super().adjust(variables, sums, schedule_factor, xp)
        changed = only_where(is_sound, adjusted, variables, xp)
        return changed | {"refusals": variables["refusals"] + xp.astype(~is_sound, weight.dtype)}


@dataclass(frozen=True)
class GuardedForward:
    """The output, with NaN throughout a row that has a bad id or a value that is not finite."""

    network: Network

    def __call__(self, parameters: Arrays, x: Array, xp: Namespace) -> Array:
        return self.network.outputs(parameters, x, xp) + _marks(self.network, x, xp)


@dataclass(frozen=True)
class InputGradients:
    """From each row of x, followed by the gradient at its output, to that at x. Likewise marked."""

    network: Network

    def __call__(self, parameters: Arrays, x: Array, xp: Namespace) -> Array:
        layers, inputs = self.network.layers, self.network.inputs
        _, saved = layers.forward(parameters, x[:, :inputs], xp)
        d_x, _ = layers.backward(parameters, saved, x[:, inputs:], xp)
        return d_x + _marks(self.network, x, xp)


def _marks(network: Network, x: Array, xp: Namespace) -> Array:
    """NaN for each bad row, and 0 for the others."""
    marks = row_sum(x * 0, xp)
    if network.embedding is None:
        return marks
    return xp.where(_any(network.embedding.bad_ids(x, xp), x, xp), xp.nan, marks)


def _any(conditions: Array, like: Array, xp: Namespace) -> Array:
    return row_sum(xp.astype(conditions, like.dtype), xp) > 0
