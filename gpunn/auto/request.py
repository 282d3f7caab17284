"""What the user asked for. `train`, the command line and the estimators take their options here."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from gpunn.auto.recipes import RECIPES
from gpunn.network import losses
from gpunn.network.activations import Activation
from gpunn.network.containers import Sequential
from gpunn.network.links import LINKS
from gpunn.network.losses import Loss
from gpunn.network.optimizers import OPTIMIZERS, Optimizer
from gpunn.network.own import as_activation, as_loss
from gpunn.network.schedules import SCHEDULES, Schedule
from gpunn.options import named, one_of, real, satisfying, whole
from gpunn.tables.tasks import TASKS, Task
from gpunn.training import checks
from gpunn.training.options import Option, RunOptions, option

_REGRESSION_LOSSES = losses.Absolute, losses.Huber, losses.Poisson, losses.Tweedie, losses.Quantile


def _loss(name: str, value: Any) -> Any:
    loss = as_loss(value)
    if loss.link is not None:
        one_of(LINKS)(f"link of {loss}:", loss.link)
    return loss


@dataclass(frozen=True, eq=False, kw_only=True)
class Request(RunOptions):
    """The user's keywords, checked. An option that the user left out is None."""

    recipe: str | None = option(
        "A set of defaults. tabular suits noisy tables, smooth suits functions with little "
        "noise, and linear fits a linear model. auto, the default, tries those three briefly and "
        "keeps the best. plain is like scikit-learn's MLP, and classic is a small sigmoid network "
        "with plain gradient descent.",
        one_of(["auto", *RECIPES]),
        str,
    )
    task: Task | None = option(
        "classification, multilabel or regression; by default, inferred.", one_of(TASKS), str
    )
    hidden: tuple[int, ...] | None = option(
        "The width of each hidden layer, such as 64,32.", checks.widths, str
    )
    layers: Sequential | None = option(
        "A list of gpunn.nn's layers or your own, in place of hidden. The output layer is added.",
        checks.layers,
    )
    activation: Activation | None = option(
        "Such as relu or gelu.", lambda name, value: as_activation(value), str
    )
    loss: Loss | None = option("Such as squared, huber or poisson.", _loss, str)
    optimizer: Optimizer | None = option(
        "adam, sgd, momentum or nesterov.", named(OPTIMIZERS, Optimizer), str
    )
    learning_rate: float | None = option(
        "The size of the optimizer's steps.", real("a number above 0", lambda v: v > 0), float
    )
    schedule: Schedule | None = option(
        "How the learning rate changes over the run, such as constant or cosine.",
        named(SCHEDULES, Schedule),
        str,
    )
    weight_decay: float | None = option(
        "How strongly each step shrinks the weights, as in AdamW.",
        real("a number, 0 or more", lambda v: v >= 0),
        float,
    )
    dropout: float | None = option(
        "The share of hidden units dropped at each step.",
        real("a fraction from 0 to below 1", lambda v: 0 <= v < 1),
        float,
    )
    input_penalty: float | None = option(
        "For the tabular recipe: how strongly to turn down the inputs that help little. Try 0.02.",
        real("a number, 0 or more", lambda v: v >= 0),
        float,
    )
    epochs: int | None = option("The most passes over the rows.", whole(1), int)
    batch_size: int | None = option(
        "Rows in a step. With MPI, this is the total over all processes.", whole(1), int
    )
    validation: Any = option(
        "The share of rows to hold out, or 0; in Python, also an (X, y) pair. The best epoch on "
        "these rows is the one returned.",
        checks.share_or_pair,
        float,
    )
    groups: Any = option(
        "Each row's group, such as its patient. A group's rows are all held out, or all trained "
        "on. On the command line, name a column; it is then not used as an input.",
        flag_type=str,
        scope="data",
    )
    sample_weight: Any = option(
        "How much each row counts in the loss; 0 is an absent row. Only the ratios matter, except "
        "under classic, whose loss is a sum.",
        scope="data",
    )
    class_weight: Any = option(
        "Pass balanced to count every class equally; in Python, also a dict of weights by class.",
        flag_type=str,
    )
    checkpoint: str | None = option(
        "A file that keeps the run's state. The same call, made again, goes on from it.",
        satisfying("a path", lambda value: isinstance(value, str | os.PathLike), os.fspath),
        str,
        "local",
    )
    dtype: str | None = option("float32, the default, or float64.", checks.float_type, str)
    members: int | None = option(
        "How many networks to train at once. The model averages their predictions.", whole(1), int
    )
    comm: Any = option(
        "An mpi4py communicator, each of whose ranks passes its own share of the rows.",
        satisfying("an mpi4py communicator", lambda value: hasattr(value, "Allreduce")),
        scope="local",
    )

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> "Request":
        """Check each keyword. Names become objects, and NumPy's scalars become Python's."""
        values = {}
        for name, value in keywords.items():
            check = OPTIONS[one_of(OPTIONS)("option", name)].check
            if value is not None:
                values[name] = check(name, value) if check else value
        return cls(**values)

    def gives(self, *names: str) -> bool:
        """Whether the user gave any of these options."""
        return any(getattr(self, name) is not None for name in names)

    @property
    def implied_task(self) -> Task | None:
        """The task that was asked for, either by name or through a loss that suits only one."""
        if self.task:
            return self.task
        if isinstance(self.loss, _REGRESSION_LOSSES):
            return "regression"
        return "classification" if isinstance(self.loss, losses.CrossEntropy) else None


# The help lists them in this order, with those that shape the model first.
OPTIONS: dict[str, Option] = {
    field.name: field.metadata["option"]
    for field in sorted(fields(Request), key=lambda field: hasattr(RunOptions, field.name))
}
