"""One step of training: `gradients` sums over rows, then `adjust` moves the parameters."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from gpunn.interface import Array, Arrays, Namespace, Rows
from gpunn.network.dropout import Dropout
from gpunn.network.losses import Loss, row_sum
from gpunn.network.optimizers import Optimizer
from gpunn.network.passes import Network, column_sum


def as_targets(y: Array, z: Array, xp: Namespace) -> Array:
    """Spread a column of class numbers into one-hot rows as wide as `z`; leave others be."""
    if y.shape[1] == z.shape[1]:
        return y
    return xp.astype(y == xp.arange(z.shape[1], dtype=z.dtype, device=z.device), z.dtype)


@dataclass(frozen=True)
class TrainingStep:
    network: Network
    loss: Loss
    optimizer: Optimizer
    dropout: float = 0.0
    weight_decay: float = 0.0
    penalised: bool = False  # L2 on the weights; its strength is state["l2"], to spare recompiling
    summed: bool = False  # descend on the sum over rows, not the mean
    least_weight: float = 0.0  # a batch lighter than this takes a step that much smaller
    rate_ratios: Mapping[str, float] = field(default_factory=dict)
    may_be_empty: bool = False  # some batch may have a total weight of 0
    first_position: int = 0  # where this process's rows start in a batch shared with others

    def start(self, parameters: Arrays, xp: Namespace) -> Arrays:
        """The optimizer's state before the first step."""
        state = {
            key: xp.zeros_like(parameter)
            for name, parameter in parameters.items()
            for key in self._moment_names(name)
        }
        for key in self._clock_names():
            state[key] = xp.zeros_like(parameters["bias0"][..., :1])
        return state

    def gradients(self, parameters: Arrays, rows: Rows, xp: Namespace) -> Arrays:
        """Each parameter's gradient, the loss and the row weight, all summed over `rows`."""
        dropout = None
        if self.dropout:
            dropout = Dropout(self.dropout, rows.key, rows.position + self.first_position)
        saved = self.network.feedforward(parameters, rows.x, xp, dropout)
        z = saved[-1].z
        y = as_targets(rows.y, z, xp)
        loss = rows.weight * self.loss.value(z, y, xp)
        d_z = rows.weight * self.loss.slope(z, y, xp)
        sums = self.network.backprop(parameters, rows.x, saved, d_z, xp)
        sums["loss"] = column_sum(loss, xp)
        sums["weight"] = column_sum(rows.weight, xp)
        if self.penalised:  # once per unit of row weight, so that shards add up
            matrices = (parameters[f"weights{depth}"] for depth in range(self.network.layers))
            squares = sum(column_sum(row_sum(w * w, xp), xp) for w in matrices)
            sums["squares"] = squares * sums["weight"]
        return sums

    def objective_gradient(
        self, name: str, parameters: Arrays, state: Arrays, sums: Arrays, xp: Namespace
    ) -> Array:
        """The gradient that the optimizer follows: penalised, then averaged over row weight."""
        gradient = sums[name]
        if self.penalised and name.startswith("weights"):
            gradient = gradient + state["l2"] * parameters[name]
        if self.summed:
            return gradient
        return gradient * (1 / xp.maximum(sums["weight"], self.least_weight))

    def adjust(
        self, parameters: Arrays, state: Arrays, sums: Arrays, rate: Array, xp: Namespace
    ) -> tuple[Arrays, Arrays]:
        """The next parameters and state."""
        clocks = self.optimizer.tick([state[key] for key in self._clock_names()])
        next_state = state | dict(zip(self._clock_names(), clocks))
        next_parameters = {}
        for name, parameter in parameters.items():
            keys = self._moment_names(name)
            own_rate = rate * self.rate_ratios[name] if name in self.rate_ratios else rate
            gradient = self.objective_gradient(name, parameters, state, sums, xp)
            change, moments = self.optimizer.update(
                gradient, [state[key] for key in keys], clocks, own_rate, xp
            )
            if self.weight_decay and name != "scale":
                parameter = parameter * (1 - self.weight_decay * rate)
            next_parameters[name] = parameter + change
            next_state.update(zip(keys, moments))
        if self.may_be_empty:
            has_rows = sums["weight"] > 0
            for new, old in (next_parameters, parameters), (next_state, state):
                new.update({name: xp.where(has_rows, new[name], old[name]) for name in old})
        return next_parameters, next_state

    def _moment_names(self, parameter: str) -> list[str]:
        return [f"{parameter}.moment{index}" for index in range(self.optimizer.moments)]

    def _clock_names(self) -> list[str]:
        return [f"clock{index}" for index in range(self.optimizer.clocks)]
