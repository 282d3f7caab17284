"""Every setting of a run. `train`, the command line and the estimators take their options here."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple

from gpunn.backend.selection import device_name
from gpunn.engines.choose import ENGINES, PRECISIONS
from gpunn.model import Model
from gpunn.model.fitted import Fitted
from gpunn.network import losses
from gpunn.network.activations import Activation
from gpunn.network.containers import Sequential
from gpunn.network.links import LINKS
from gpunn.network.losses import Loss
from gpunn.network.optimizers import OPTIMIZERS, Optimizer
from gpunn.network.own import as_activation, as_loss
from gpunn.network.schedules import SCHEDULES, Schedule
from gpunn.options import Check, flag, named, one_of, real, satisfying, whole
from gpunn.tables.tasks import TASKS, Task
from gpunn.training import checks
from gpunn.training.recipes import RECIPES

METRICS = {  # with the tasks that each suits
    "loss": TASKS,
    **dict.fromkeys(("error", "auc"), ("classification", "multilabel")),
    "balanced_error": ("classification",),
    **dict.fromkeys(("rmse", "mae"), ("regression",)),
}


class Option(NamedTuple):
    help: str
    check: Check | None = None
    flag_type: type | None = None  # on the command line, if it is there
    # Ranks must agree on a "setting", and a checkpoint on all but what is "local".
    scope: Literal["setting", "data", "local"] = "setting"


def _option(*details: Any, default: Any = None, **more: Any) -> Any:
    return field(default=default, metadata={"option": Option(*details, **more)})


def _loss(name: str, value: Any) -> Any:
    loss = as_loss(value)
    if loss.link is not None:
        one_of(LINKS)(f"link of {loss}:", loss.link)
    return loss


def _metric(name: str, value: Any) -> Any:
    return value if callable(value) else one_of(METRICS)(name, value)


@dataclass(frozen=True, eq=False)
class Config:
    """An option is None until `resolve` has filled it in from the recipe and the data."""

    recipe: str = _option(
        "A set of defaults. auto tries three briefly, and keeps the best: tabular for noisy "
        "tables, smooth for functions with little noise, and linear. plain is like scikit-learn's "
        "MLP, and classic is a small sigmoid network with plain gradient descent.",
        one_of(["auto", *RECIPES]),
        str,
    )
    device: str = _option(
        "cpu, cuda, cuda:N, or auto for a GPU if the job is large enough to run faster on it. Or "
        "one of PyTorch's, such as torch:cpu, torch:cuda:1 or mps.",
        lambda name, value: device_name(value),
        str,
        "local",
        default="auto",
    )
    fallback: bool = _option(
        "Warn and use the CPU if the GPU cannot be used.", flag, bool, "local", default=False
    )
    engine: str = _option(
        "compiled, to turn the training step into machine code; eager, to call NumPy or CuPy for "
        "each operation; or auto, to compile if the job is large enough to save time by it.",
        one_of(ENGINES),
        str,
        "local",
        default="auto",
    )
    task: Task | None = _option(
        "classification, multilabel or regression; by default, inferred.", one_of(TASKS), str
    )
    hidden: tuple[int, ...] = _option("The width of each hidden layer.", checks.widths, str)
    layers: Sequential | None = _option(
        "A list of gpunn.nn's layers or your own, in place of hidden. The output layer is added.",
        checks.layers,
    )
    activation: Activation = _option(
        "Such as relu or gelu.", lambda name, value: as_activation(value), str
    )
    loss: Loss = _option("Such as squared, huber or poisson.", _loss, str)
    optimizer: Optimizer = _option(
        "adam, sgd, momentum or nesterov.", named(OPTIMIZERS, Optimizer), str
    )
    learning_rate: float = _option(
        "The size of the optimizer's steps.", real("a number above 0", lambda v: v > 0), float
    )
    schedule: Schedule = _option(
        "How the learning rate changes over the run, such as constant or cosine.",
        named(SCHEDULES, Schedule),
        str,
    )
    weight_decay: float = _option(
        "Decoupled decay, as in AdamW.", real("a number, 0 or more", lambda v: v >= 0), float
    )
    dropout: float = _option(
        "The share of hidden units dropped at each step.",
        real("a fraction from 0 to below 1", lambda v: 0 <= v < 1),
        float,
    )
    input_penalty: float = _option(
        "For the tabular recipe: how strongly to turn down the inputs that help little. Try 0.02.",
        real("a number, 0 or more", lambda v: v >= 0),
        float,
    )
    epochs: int = _option("The most passes over the rows.", whole(1), int)
    batch_size: int = _option(
        "Rows in a step. With MPI, this is the total over all processes.", whole(1), int
    )
    shuffle: bool = _option("A new order of rows in each epoch.", flag, bool, default=True)
    validation: Any = _option(
        "The share of rows to hold out, or 0; in Python, also an (X, y) pair. The best epoch on "
        "these rows is the one returned.",
        checks.share_or_pair,
        float,
    )
    groups: Any = _option(
        "Each row's group, such as its patient. A group's rows are all held out, or all trained "
        "on. On the command line, name a column; it is then not used as an input.",
        flag_type=str,
        scope="data",
    )
    metric: Any = _option(
        f"What picks the best epoch: {', '.join(METRICS)}; in Python, also a function "
        "f(y, predicted) to minimise, which gets probabilities for classes.",
        _metric,
        str,
        default="loss",
    )
    patience: int | None = _option("Stop after this many epochs with no gain.", whole(1), int)
    sample_weight: Any = _option(
        "How much each row counts in the loss; 0 is an absent row. Only the ratios matter, except "
        "under classic, whose loss is a sum.",
        scope="data",
    )
    class_weight: Any = _option("balanced; in Python, also a weight by class.", flag_type=str)
    weights: checks.GivenWeights | None = _option(
        "[(W, b), ...] to start from. A model's own bring its encoding and classes along; bare "
        "arrays need a recipe that takes numbers as given.",
        checks.weights,
        scope="data",
    )
    start: Model | None = _option(
        "A model to go on from, with its recipe, encoding, classes, shape and weights.",
        satisfying("a Model, as from gpunn.load", lambda value: isinstance(value, Model)),
        str,
        "data",
    )
    checkpoint: str | None = _option(
        "A file that keeps the run's state. The same call, made again, goes on from it.",
        satisfying("a path", lambda value: isinstance(value, str | os.PathLike), os.fspath),
        str,
        "local",
    )
    seed: int = _option("The same seed gives the same random choices.", whole(0), int, default=0)
    dtype: str = _option("float32, the default, or float64.", checks.float_type, str)
    precision: str = _option(
        "full, or mixed to let large products round their inputs, for speed: to bfloat16 on a CPU "
        "that has it, or to TF32 on a GPU.",
        one_of(PRECISIONS),
        str,
        "local",
        default="full",
    )
    threads: int | None = _option("CPU threads; by default, every core.", whole(1), int, "local")
    progress: bool | None = _option(
        "Show a bar; by default, only on a terminal or in a notebook.", flag, bool, "local"
    )
    callback: Any = _option(
        "Called with an Epoch after each one. Training stops if it returns True.",
        satisfying("a function of one argument", callable),
        scope="local",
    )
    members: int = _option(
        "How many networks to train at once. The model averages their predictions.", whole(1), int
    )
    comm: Any = _option(
        "An mpi4py communicator, each of whose ranks passes its own share of the rows.",
        satisfying("an mpi4py communicator", lambda value: hasattr(value, "Allreduce")),
        scope="local",
    )

    # The rest are set by recipes and by the ways in, not by users.
    outputs: int = 0
    encodes: bool = False  # inputs are encoded and scaled, and so are regression targets
    squashes_inputs: bool = False  # and adds what helps with sharp steps: ramps and the like
    inits: tuple[str, str] = "glorot", "glorot"  # of the hidden layers, and of the last
    multiplies_inputs: bool = False  # each by a parameter of its own, while training
    has_own_rates: bool = False  # each parameter has its own learning rate
    rescales_inputs: bool = False  # to 0..1 while training; the first layer then takes that in
    squashes_outputs: bool = False  # squared error is taken after a sigmoid
    shares_two_classes: bool = False  # in one output
    sums_loss: bool = False
    least_weight: float = 1.0  # of a batch, in mean row weights; a lighter one takes a smaller step
    l2: float = 0.0
    averaging: float = 1.0  # an epoch's share in the running average of weights; 1 for none
    calibrates: bool = False
    refits: bool = False  # the rows held out are too dear to spare, once the best epoch is known
    last_epoch: int | None = None  # to stop at, if before the schedule's end
    title: str = "Training"  # of the progress bar
    stalls: bool = False  # a run ends once a whole cycle of the schedule has brought no gain
    least_epochs: int = 0  # before that is judged, since a network may be slow to start learning
    rival_decay: float = 0.0  # of a second member on the same rows; one that does worse is dropped
    may_diverge: bool = False  # a member that blows up ends nothing, as it is only a trial
    # A checkpoint holds no encoding, so a run that 0.2.0 began must go on with 0.2.0's inputs.
    resumes_format_2: bool = False
    is_pilot: bool = False  # one that is too short to repay compiling for a GPU runs on the CPU
    muted: tuple[int, ...] = ()  # numeric inputs that screening left out, by their place
    solved_rows: int = 0  # its first weights are solved for, on up to so many rows
    is_solved: bool = False  # and they are its last, so its one epoch takes no step

    @classmethod
    def given(cls, keywords: Mapping[str, Any]) -> "Config":
        """With names turned into objects, and NumPy's scalars into Python's."""
        values = {}
        for name, value in keywords.items():
            check = OPTIONS[one_of(OPTIONS)("option", name)].check
            if value is not None:
                values[name] = check(name, value) if check else value
        return cls(**values)

    @property
    def is_a_line(self) -> bool:
        return not (self.hidden or self.layers)

    @property
    def origin(self) -> Fitted | None:
        """The model whose encoding and classes this run must keep."""
        return self.start.fitted if self.start else self.weights.owner if self.weights else None

    @property
    def implied_task(self) -> Task | None:
        """The task that was asked for, outright or through a loss that suits only one."""
        for_amounts = losses.Absolute, losses.Huber, losses.Poisson, losses.Tweedie, losses.Quantile
        if not self.task and isinstance(self.loss, for_amounts):
            return "regression"
        is_softmax = isinstance(self.loss, losses.CrossEntropy)
        return self.task or ("classification" if is_softmax else None)


OPTIONS: dict[str, Option] = {f.name: f.metadata["option"] for f in fields(Config) if f.metadata}
