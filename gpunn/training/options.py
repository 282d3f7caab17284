"""How an option is declared, and the options that reach a run just as the user gave them."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from gpunn.backend.selection import device_name
from gpunn.engines.choose import ENGINES, PRECISIONS
from gpunn.model import Model
from gpunn.model.fitted import Fitted
from gpunn.options import Check, flag, one_of, satisfying, whole
from gpunn.tables.tasks import TASKS
from gpunn.training import checks

METRICS: dict[str, Collection[str]] = {  # the tasks that each one suits
    "loss": TASKS,
    "error": ("classification", "multilabel"),
    "auc": ("classification", "multilabel"),
    "balanced_error": ("classification",),
    "rmse": ("regression",),
    "mae": ("regression",),
}


class Option(NamedTuple):
    help: str
    check: Check | None = None
    flag_type: type | None = None  # None if the command line has no flag for it
    # A "setting" must be the same in every process, and when a checkpoint is resumed. "data" must
    # be the same only when a checkpoint is resumed. A "local" option may always differ.
    scope: Literal["setting", "data", "local"] = "setting"


def option(*details: Any, default: Any = None, **named_details: Any) -> Any:
    """A dataclass field that is also a keyword, a flag and an estimator's parameter."""
    return field(default=default, metadata={"option": Option(*details, **named_details)})


def _metric(name: str, value: Any) -> Any:
    return value if callable(value) else one_of(METRICS)(name, value)


@dataclass(frozen=True, eq=False, kw_only=True)
class RunOptions:
    """No recipe changes these, so a user's `Request` and a run's `Config` both have them."""

    device: str = option(
        "cpu, cuda, cuda:N, or auto for a GPU if the job is large enough to run faster on it. Or "
        "one of PyTorch's, such as torch:cpu, torch:cuda:1 or mps.",
        lambda name, value: device_name(value),
        str,
        "local",
        default="auto",
    )
    fallback: bool = option(
        "Warn and use the CPU if the GPU cannot be used.", flag, bool, "local", default=False
    )
    engine: str = option(
        "compiled, to turn the training step into machine code; eager, to call NumPy or CuPy for "
        "each operation; or auto, to compile if the job is large enough to save time by it.",
        one_of(ENGINES),
        str,
        "local",
        default="auto",
    )
    precision: str = option(
        "full, or mixed to let large products round their inputs, for speed: to bfloat16 on a CPU "
        "that has it, or to TF32 on a GPU.",
        one_of(PRECISIONS),
        str,
        "local",
        default="full",
    )
    threads: int | None = option("CPU threads; by default, every core.", whole(1), int, "local")
    seed: int = option("The same seed gives the same random choices.", whole(0), int, default=0)
    shuffle: bool = option("A new order of rows in each epoch.", flag, bool, default=True)
    metric: Any = option(
        f"What picks the best epoch: {', '.join(METRICS)}; in Python, also a function "
        "f(y, predicted) to minimise, which gets probabilities for classes.",
        _metric,
        str,
        default="loss",
    )
    patience: int | None = option("Stop after this many epochs with no gain.", whole(1), int)
    weights: checks.GivenWeights | None = option(
        "[(W, b), ...] to start from. A model's own bring its encoding and classes along; bare "
        "arrays need a recipe that takes numbers as given.",
        checks.weights,
        scope="data",
    )
    start: Model | None = option(
        "A trained model to train further. Its layers, classes and columns are kept.",
        satisfying("a Model, as from gpunn.load", lambda value: isinstance(value, Model)),
        str,
        "data",
    )
    progress: bool | None = option(
        "Show a bar; by default, only on a terminal or in a notebook.", flag, bool, "local"
    )
    callback: Any = option(
        "Called with an Epoch after each one. Training stops if it returns True.",
        satisfying("a function of one argument", callable),
        scope="local",
    )

    @property
    def pretrained(self) -> Fitted | None:
        """The model behind `start` or `weights`. The run must keep its encoding and classes."""
        if self.start:
            return self.start.fitted
        return self.weights.model if self.weights else None
