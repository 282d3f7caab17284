"""Every setting of one run, with nothing left to decide."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from gpunn.backend.device import Host
from gpunn.network.activations import Activation
from gpunn.network.containers import Sequential
from gpunn.network.losses import Loss
from gpunn.network.optimizers import Optimizer
from gpunn.network.schedules import Schedule
from gpunn.training.options import RunOptions

PerMember: TypeAlias = float | Host  # one value for all members, or an array with one for each
# From a member's held-out raw outputs, targets and row weights, to a score to minimise.
Scorer: TypeAlias = Callable[[Host, Host, Host], float]


@dataclass(frozen=True, eq=False, kw_only=True)
class Config(RunOptions):
    """A run trains one or more networks of the same shape, which are called its members.

    A field that is named after an option of `train` means what that option does.
    """

    recipe: str = ""  # only a name, for the model to report

    # Preparing the data
    dtype: str
    encodes: bool = False  # Encode and scale the inputs, and scale regression targets.
    squashes_inputs: bool = False  # Bound the scaled inputs, and add ramps. See `Scaling`.
    rescales_inputs: bool = False  # Train on inputs in 0..1, then fold that into the first layer.
    dropped_numbers: tuple[int, ...] = ()  # These numeric inputs are always 0.

    # The network
    members: int = 1
    hidden: tuple[int, ...]
    layers: Sequential | None = None
    activation: Activation
    outputs: int
    inits: tuple[str, str] = "glorot", "glorot"  # of the hidden layers, and of the output layer
    multiplies_inputs: bool = False  # Train a multiplier on each input. See `MultipliedDense`.
    solved_rows: int = 0  # Start a linear model from its fit to so many rows. See `line.py`.

    # The objective
    loss: Loss
    sums_loss: bool = False  # Descend on the sum over a batch's rows, and not the mean.
    least_batch_weight: float = 1.0  # A batch with less row weight takes a smaller step.
    l2: float = 0.0
    weight_decay: PerMember = 0.0
    dropout: PerMember = 0.0
    input_penalty: PerMember = 0.0

    # Descent
    optimizer: Optimizer
    learning_rate: PerMember
    has_rate_ratios: bool = False  # Scale the rate for each parameter. See `rate_ratio`.
    schedule: Schedule
    epochs: int  # the length of the schedule
    last_epoch: int | None = None  # Stop here, before the schedule ends.
    batch_size: int
    ema_rate: float = 1.0  # each epoch's share in a moving average of the weights; 1 keeps none

    # Validation
    held_out_share: float = 0.0
    compares_members: bool = False  # All hold out the same rows, and poor members are dropped.
    stops_on_plateau: bool = False  # See `stopping.py`.
    least_epochs: int = 0  # A plateau is ignored before then, since learning may start slowly.
    calibrates: bool = False  # Fit a temperature to the class probabilities.
    temperature: PerMember = 1.0  # It is used if no rows are held out to fit one on.
    refits: bool = False  # Once the best epoch is known, train again on every row.

    # For the short runs of a search
    title: str = "Training"  # of the progress bar
    may_diverge: bool = False  # A member that diverges does not end the run.
    prefers_cpu: bool = False  # Ignore a requested GPU if the run is too short to gain from it.

    # For a caller that has rules of its own, as scikit-learn's estimators do
    row_order: Callable[[int, int], Host] | None = None  # a member's rows in an epoch
    scorer: Scorer | None = None  # in place of `metric`
    logs_each_step: bool = False  # Otherwise the engine adds up each epoch's losses.

    @property
    def is_linear(self) -> bool:
        return not (self.hidden or self.layers)

    @property
    def is_solved(self) -> bool:
        """Whether the starting weights are a solution, which descent leaves as it is."""
        return not np.any(self.learning_rate)

    @property
    def keeps_average(self) -> bool:
        return self.ema_rate < 1
