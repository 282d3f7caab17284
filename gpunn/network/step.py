"""One step of training: `gradients` sums over rows, then `adjust` moves the parameters.

`variables` holds one network's parameters, its optimizer's state and its settings, by name.
Settings that may differ between the networks of an ensemble are (1, 1) variables. "learning_rate"
is always there. "weight_decay", "dropout", "l2", "input_penalty" and each parameter's RATE_RATIO
are there only if they are used.
"""

from dataclasses import dataclass

from array_api_compat import device

from gpunn.forking import cached_property
from gpunn.interface import USES, Array, Arrays, Namespace, Rows
from gpunn.network.dropout import Noise, as_words
from gpunn.network.losses import Loss
from gpunn.network.network import Network, own_parts
from gpunn.network.optimizers import Optimizer
from gpunn.network.own import Own
from gpunn.network.sums import column_sum, row_sum, sum_by_id
from gpunn.options import is_built_in

RATE_RATIO = ".rate_ratio"  # after a parameter's name: its learning rate over the run's
_PENALTIES = {"weight": "l2", "multiplier": "input_penalty"}  # the variable that weighs each L2


def as_targets(y: Array, z: Array, xp: Namespace) -> Array:
    """Spread a column of class numbers into one-hot rows as wide as `z`; leave others be."""
    if y.shape[1] == z.shape[1]:
        return y
    return xp.astype(y == xp.arange(z.shape[1], dtype=z.dtype, device=device(z)), z.dtype)


def moment_names(parameter: str, optimizer: Optimizer) -> list[str]:
    return [f"{parameter}.moment{index}" for index in range(optimizer.moments)]


def adjusted(
    name: str,
    variables: Arrays,
    gradient: Array,
    optimizer: Optimizer,
    *,
    step: Array,
    rate: Array,
    decay: Array | None,
    xp: Namespace,
) -> Arrays:
    """One parameter and its moments, after the step of this number.

    `decay` is the share of the parameter that weight decay takes away.
    """
    names = moment_names(name, optimizer)
    change, moments = optimizer.update(gradient, [variables[key] for key in names], step, rate, xp)
    value = variables[name] if decay is None else variables[name] * (1 - decay)
    return {name: value + change, **dict(zip(names, moments))}


@dataclass(frozen=True)
class TrainingStep:
    network: Network
    loss: Loss
    optimizer: Optimizer
    sums_loss: bool = False  # descend on the sum over rows, not the mean
    least_weight: float = 0.0  # a batch lighter than this takes a step that much smaller
    may_be_empty: bool = False  # some batch may have a total weight of 0
    first_position: int = 0  # where this process's rows start in a batch shared with others
    takes_classes: bool = True  # a y that is narrower than the output holds class numbers

    @property
    def is_built_in(self) -> bool:
        """A user's own part may change between calls, so a trace of one must not be kept."""
        parts = self.loss, getattr(self.loss, "loss", self.loss), self.optimizer
        has_own = any(isinstance(part, Own) or not is_built_in(type(part)) for part in parts)
        return not (has_own or any(own_parts([self.network.layers])))

    @cached_property
    def optimizer_shapes(self) -> dict[str, tuple[int, int]]:
        """The optimizer's variables, which start at 0."""
        shapes = {"step": (1, 1)}
        for name, parameter in self.network.parameters.items():
            shapes |= dict.fromkeys(moment_names(name, self.optimizer), parameter.matrix_shape)
        return shapes

    def gradients(self, variables: Arrays, rows: Rows, xp: Namespace) -> Arrays:
        """Each parameter's gradient, the loss and the row weight, all summed over `rows`."""
        layers, declared = self.network.layers, self.network.parameters
        parameters, position = {name: variables[name] for name in declared}, rows.position
        if self.first_position:
            position = as_words(position, xp) + self.first_position
        noise = Noise(rows.key, position, variables.get("dropout"))
        z, saved = layers.forward(parameters, rows.x, xp, noise)
        y = as_targets(rows.y, z, xp) if self.takes_classes else rows.y
        loss = rows.weight * self.loss.value(z, y, xp)
        d_z = rows.weight * self.loss.slope(z, y, xp)
        sums: Arrays = layers.gradients(parameters, saved, d_z, xp)
        sums["loss"] = column_sum(loss, xp)
        sums["weight"] = column_sum(rows.weight, xp)
        if "l2" in variables:
            # The estimators add the weights' squares to the loss that they report. The total is
            # multiplied by the row weight, so that the parts of a shared batch can be added up.
            matrices = (parameters[name] for name in declared if declared[name].role == "weight")
            squares = sum(column_sum(row_sum(w * w, xp), xp) for w in matrices)
            sums["squares"] = squares * sums["weight"]
        return sums | self._uses(rows, xp)

    def _uses(self, rows: Rows, xp: Namespace) -> Arrays:
        """For each of an embedding's vectors, how many of the rows looked it up."""
        if (embedding := self.network.embedding) is None:
            return {}
        is_present = xp.astype(rows.weight > 0, rows.weight.dtype)
        ones = xp.broadcast_to(is_present, (rows.weight.shape[0], embedding.width))
        names = map(self.network.leaves[0].name_of, embedding.declare(self.network.inputs)[0])
        tables = zip(names, embedding.ids(rows.x, xp), embedding.levels)
        return {name + USES: sum_by_id(ones, ids, count, xp) for name, ids, count in tables}

    def objective_gradient(
        self, name: str, variables: Arrays, sums: Arrays, xp: Namespace
    ) -> Array:
        """The summed gradient plus any L2 penalty's, all divided by the batch's row weight."""
        gradient, penalty = sums[name], _PENALTIES.get(self.network.parameters[name].role, "")
        if penalty in variables:
            gradient = gradient + variables[penalty] * variables[name]
        if self.sums_loss:
            return gradient
        return gradient * (1 / xp.maximum(sums["weight"], self.least_weight))

    def adjust(
        self, variables: Arrays, sums: Arrays, schedule_factor: Array, xp: Namespace
    ) -> Arrays:
        """The next parameters and optimizer state."""
        rate = schedule_factor * variables["learning_rate"]
        decay = variables["weight_decay"] * rate if "weight_decay" in variables else None
        changed = {"step": variables["step"] + 1}
        for name, parameter in self.network.parameters.items():
            ratio = variables.get(name + RATE_RATIO)
            moved = adjusted(
                name,
                variables,
                self.objective_gradient(name, variables, sums, xp),
                self.optimizer,
                step=changed["step"],
                rate=rate if ratio is None else rate * ratio,
                decay=decay if parameter.decays else None,
                xp=xp,
            )
            if name + USES in sums:  # as in PyTorch's SparseAdam
                moved = only_where(sums[name + USES] > 0, moved, variables, xp)
            changed |= moved
        if self.may_be_empty:
            return only_where(sums["weight"] > 0, changed, variables, xp)
        return changed


def only_where(condition: Array, changed: Arrays, variables: Arrays, xp: Namespace) -> Arrays:
    return {name: xp.where(condition, new, variables[name]) for name, new in changed.items()}
