"""One step of training: `gradients` sums over rows, then `adjust` moves the parameters.

Settings that may differ between members are (1, 1) variables: "learning_rate", and if they are
there, "weight_decay", "dropout", "l2" and "input_penalty".
"""

from dataclasses import dataclass

from array_api_compat import device

from gpunn.interface import Array, Arrays, Namespace, Rows
from gpunn.network.dropout import as_words
from gpunn.network.layers import Parameter, column_sum
from gpunn.network.links import row_sum
from gpunn.network.losses import Loss
from gpunn.network.network import Network
from gpunn.network.optimizers import Optimizer


def as_targets(y: Array, z: Array, xp: Namespace) -> Array:
    """Spread a column of class numbers into one-hot rows as wide as `z`; leave others be."""
    if y.shape[1] == z.shape[1]:
        return y
    return xp.astype(y == xp.arange(z.shape[1], dtype=z.dtype, device=device(z)), z.dtype)


@dataclass(frozen=True)
class TrainingStep:
    network: Network
    loss: Loss
    optimizer: Optimizer
    sums_loss: bool = False  # descend on the sum over rows, not the mean
    least_weight: float = 0.0  # a batch lighter than this takes a step that much smaller
    may_be_empty: bool = False  # some batch may have a total weight of 0
    first_position: int = 0  # where this process's rows start in a batch shared with others

    @property
    def optimizer_shapes(self) -> dict[str, tuple[int, int]]:
        """The optimizer's variables, which start at 0."""
        parameters = self.network.parameters
        return {"step": (1, 1)} | {key: p.shape for p in parameters for key in self._moments(p)}

    def gradients(self, variables: Arrays, rows: Rows, xp: Namespace) -> Arrays:
        """Each parameter's gradient, the loss and the row weight, all summed over `rows`."""
        if self.first_position:
            rows = rows._replace(position=as_words(rows.position, xp) + self.first_position)
        z, saved = self.network.feedforward(variables, rows.x, xp, rows)
        y = as_targets(rows.y, z, xp)
        loss = rows.weight * self.loss.value(z, y, xp)
        d_z = rows.weight * self.loss.slope(z, y, xp)
        sums = self.network.backprop(variables, saved, d_z, xp)
        sums["loss"] = column_sum(loss, xp)
        sums["weight"] = column_sum(rows.weight, xp)
        if "l2" in variables:  # once per unit of row weight, so that shards add up
            matrices = (variables[p.name] for p in self.network.parameters if p.penalty == "l2")
            squares = sum(column_sum(row_sum(w * w, xp), xp) for w in matrices)
            sums["squares"] = squares * sums["weight"]
        return sums

    def objective_gradient(
        self, parameter: Parameter, variables: Arrays, sums: Arrays, xp: Namespace
    ) -> Array:
        """The gradient that the optimizer follows: with any L2, then averaged over row weight."""
        gradient = sums[parameter.name]
        if parameter.penalty in variables:
            gradient = gradient + variables[parameter.penalty] * variables[parameter.name]
        if self.sums_loss:
            return gradient
        return gradient * (1 / xp.maximum(sums["weight"], self.least_weight))

    def adjust(self, variables: Arrays, sums: Arrays, rate: Array, xp: Namespace) -> Arrays:
        """The next parameters and optimizer state. `rate` is the schedule's factor."""
        rate = rate * variables["learning_rate"]
        changed = {"step": variables["step"] + 1}
        for parameter in self.network.parameters:
            value, keys = variables[parameter.name], self._moments(parameter)
            change, moments = self.optimizer.update(
                self.objective_gradient(parameter, variables, sums, xp),
                [variables[key] for key in keys],
                changed["step"],
                rate * parameter.rate_ratio,
                xp,
            )
            if parameter.decays and "weight_decay" in variables:
                value = value * (1 - variables["weight_decay"] * rate)
            changed |= {parameter.name: value + change, **dict(zip(keys, moments))}
        if self.may_be_empty:
            has_rows = sums["weight"] > 0
            return {name: xp.where(has_rows, new, variables[name]) for name, new in changed.items()}
        return changed

    def _moments(self, parameter: Parameter) -> list[str]:
        return [f"{parameter.name}.moment{index}" for index in range(self.optimizer.moments)]
