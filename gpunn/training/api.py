"""`gpunn.train`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpunn import devices
from gpunn.errors import InputError
from gpunn.model.api import Model, Weights
from gpunn.model.fitted import Fitted, Member
from gpunn.network.activations import Activation
from gpunn.network.losses import Loss
from gpunn.network.optimizers import Optimizer
from gpunn.network.schedules import Schedule
from gpunn.tables.tasks import Task
from gpunn.training.dataset import Dataset, prepare
from gpunn.training.monitor import Epoch
from gpunn.training.options import Options
from gpunn.training.plan import Plan
from gpunn.training.run import Outcome, carry_out
from gpunn.training.signals import termination_raised
from gpunn.training.team import Ranks, Team

_SMALL_TABLE = 500  # rows; with fewer, none can be spared for good


def train(
    X: Any,
    y: Any,
    *,
    recipe: str = "tabular",
    device: str = "auto",
    fallback: bool = False,
    engine: str = "auto",
    task: Task | None = None,
    hidden: int | Sequence[int] | None = None,
    activation: str | Activation | None = None,
    loss: str | Loss | None = None,
    optimizer: str | Optimizer | None = None,
    learning_rate: float | None = None,
    schedule: str | Schedule | None = None,
    weight_decay: float | None = None,
    dropout: float | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    shuffle: bool = True,
    validation: float | tuple[Any, Any] | None = None,
    patience: int | None = None,
    sample_weight: Any = None,
    class_weight: str | Mapping[Any, float] | None = None,
    weights: Sequence[tuple[Any, Any]] | None = None,
    seed: int = 0,
    dtype: Any = "float32",
    threads: int | None = None,
    progress: bool | None = None,
    callback: Callable[[Epoch], object] | None = None,
    members: int = 1,
    comm: Any = None,
    **unknown: object,
) -> Model:
    """Train a multilayer perceptron on the rows of `X` to predict `y`.

    Where a default is None, the recipe chooses.

    Args:
        X: An array (NumPy, CuPy, PyTorch, sparse or memory-mapped), a data frame or a list of rows.
        y: Labels, one-hot rows, rows of 0 and 1 for several labels, or numbers.
        recipe: "tabular" prepares raw tables and is tuned for accuracy; "plain" and "classic"
            take numbers as given.
        device: "cpu", "cuda", "cuda:N", or "auto" for a GPU if there is one and the job repays it.
        fallback: Warn and use the CPU, instead of raising, if the GPU cannot be used.
        engine: "eager", "compiled", or "auto" to compile if the job repays it.
        task: "classification", "multilabel" or "regression"; by default, inferred from `y`.
        hidden: The width of each hidden layer.
        activation: A name such as "relu", or an object with `value` and `slope`.
        loss: A name such as "huber", or an object such as `Huber(delta=2)`.
        optimizer: "adam", "sgd", "momentum", "nesterov", or an object such as `Adam(beta2=0.95)`.
        learning_rate: The rate that the schedule multiplies.
        schedule: "constant", "linear", "cosine", "exponential", "cyclic", or an object.
        weight_decay: Decoupled decay, as in PyTorch's AdamW.
        dropout: The share of hidden units dropped at each step.
        epochs: The most passes over the rows.
        batch_size: Rows in a step; with `comm`, the total over ranks.
        shuffle: Whether each epoch takes the rows in a new order.
        validation: A fraction of rows to hold out, an `(X, y)` pair, or 0 for none. The epoch
            with the lowest loss on these rows is the one returned.
        patience: Stop after this many epochs with no improvement.
        sample_weight: How much each row counts in the loss; a row of weight 0 is absent. Only the
            ratios matter, except under "classic", whose loss is a sum.
        class_weight: "balanced", or a weight for each class.
        weights: `[(W, b), ...]` to start from. Another model's `weights` bring its encoding and
            classes along; bare arrays need a recipe that takes numbers as given.
        seed: Decides the start, the held-out rows, the row order and the dropout masks.
        dtype: "float32" or "float64".
        threads: CPU threads to train with; by default, every core this process may use.
        progress: Whether to show a bar; by default, only on a terminal or in a notebook.
        callback: Called with an `Epoch` after each one. Training stops if it returns True.
        members: How many networks to train at once, and average.
        comm: An mpi4py communicator, each of whose ranks passes its own share of the rows.

    Raises:
        InputError: The data or an option is at fault.
        DeviceUnavailableError: A GPU was asked for, and cannot be used.
        DivergenceError: Training blew up.

    Whatever ends training early (Ctrl-C, SIGTERM as `SystemExit`, divergence, an error in the
    callback) is raised with the best model so far as its `model`.
    """
    keywords = {name: v for name, v in locals().items() if name in Options.__dataclass_fields__}
    return fit(X, y, keywords | unknown, comm).model


def fit(
    X: Any,
    y: Any,
    keywords: Mapping[str, Any],
    comm: Any = None,
    preview: Callable[[Model], None] | None = None,
) -> Outcome:
    """`train`, which first shows `preview` an untrained model of how the data was understood."""
    team = Team() if comm is None else Ranks(comm)
    with team.together(), termination_raised():
        options = _agreed(Options.checked(keywords), team)
        if options.device != "auto":  # a missing GPU is refused before the data is touched
            devices.select(options.device, fallback=options.fallback)
        data = prepare(X, y, options, team)
        if preview:
            preview(_untrained(data))
        if not _needs_every_row(data, options, team):
            return carry_out(Plan(data, options, team))
        # Rehearse with rows held out, to learn when to stop; then train that long on all of them.
        rehearsal = carry_out(Plan(data, replace(options, callback=None, progress=False), team))
        try:
            final = carry_out(Plan(replace(data, held=[data.kept[:0]]), options, team), rehearsal)
        except BaseException as error:
            error.model = rehearsal.model  # type: ignore[attr-defined]
            raise
        return replace(final, held_out=rehearsal.held_out)


def _untrained(data: Dataset) -> Model:
    weights = np.zeros((data.encoding.width, data.outputs), data.encoding.dtype)
    members = [Member([(weights, weights[0])], history={}, epoch=0)]
    activation, link = data.recipe.activation, data.loss.link
    fitted = Fitted(members, activation, link, data.encoding, data.targets, "eager")
    return Model(fitted, devices.CPU)


def _needs_every_row(data: Dataset, options: Options, team: Team) -> bool:
    is_default = (options.validation, options.epochs, options.patience) == (None, None, None)
    is_small = sum(team.gather(len(data.kept))) < _SMALL_TABLE
    holds_out = any(team.gather(len(data.held[0])))
    return is_default and is_small and holds_out and options.members == 1


def _agreed(options: Options, team: Team) -> Options:
    """Rank 0's seed, once it is clear that the ranks ask for the same training."""
    if team.size == 1:
        return options
    own = {"device", "fallback", "engine", "threads", "progress", "callback", "seed"}
    own |= {"sample_weight", "weights"}
    shared = {name: _summary(v) for name, v in vars(options).items() if name not in own}
    origin = options.weights.fitted if isinstance(options.weights, Weights) else None
    everyone = team.gather((shared, options.seed, origin or options.weights))
    for name in shared:
        if len({other[name] for other, _, _ in everyone}) > 1:
            raise InputError(f"The ranks were given different values of {name}. Give all the same.")
    _, seed, start = everyone[0]
    return replace(
        options, seed=seed, weights=Weights(start) if isinstance(start, Fitted) else start
    )


def _summary(value: Any) -> str:
    """The same on every rank for the same setting: no addresses, and no rank's own rows."""
    if isinstance(value, tuple) and not all(isinstance(item, int) for item in value):
        return "a pair"
    return type(value).__name__ if " at 0x" in repr(value) else repr(value)
