"""`nn.Learner`: the three steps compiled, with their state kept on a device."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gpunn.backend.arrays import adopt, as_dense, is_sparse, like
from gpunn.backend.device import CPU, Device, Host, device_of, to_host
from gpunn.backend.selection import beside_rows, select
from gpunn.engines.choose import ENGINES, PRECISIONS
from gpunn.errors import DivergenceError, InputError
from gpunn.files import write_atomically
from gpunn.interface import Array, Forward
from gpunn.network.containers import Sequential
from gpunn.network.dropout import step_key
from gpunn.network.guarded_step import GuardedForward, GuardedStep, InputGradients
from gpunn.network.layers import Activation
from gpunn.network.losses import CrossEntropy
from gpunn.network.network import Network, own_parts
from gpunn.network.optimizers import as_optimizer
from gpunn.network.own import Own, OwnActivation, as_loss
from gpunn.nn import batches, learner_file
from gpunn.nn.arguments import checked, require_parameters
from gpunn.nn.learner_state import LearnerState, Placement
from gpunn.nn.own_parts import check_optimizer
from gpunn.nn.queued_loss import QueuedLoss
from gpunn.options import is_built_in, one_of, real, whole
from gpunn.seeds import generator

_not_negative = real("a number, 0 or more", lambda value: value >= 0)


class Learner:
    """A network, its parameters and its optimizer's state, for a loop of your own.

    Args:
        network: A `Sequential`. A list of layers, or a lone one, is put in one.
        x: Some rows, which give the input's width and the dtype. Whole numbers get float32.
        loss: A name such as "squared" or "cross_entropy", or your own `f(output, y, xp)`.
        optimizer: "adam", "sgd", "momentum" or "nesterov", or an object such as `gpunn.SGD(0.5)`.
        learning_rate: The size of a step.
        clip_norm: A gradient that is longer than this, over all parameters, is scaled down to it.
        weight_decay: Decoupled decay, as in AdamW.
        seed: Decides the start, which is that of `init`, and what dropout drops.
        device: As for `train`, but "auto" is the GPU that `x` is on, or else the CPU.
        fallback: Warn and use the CPU if that device cannot be used.
        engine: "auto" compiles if it can. Or "compiled", or "eager".
        threads: The most CPU threads to use.
        precision: "full", or "mixed" to let large products round their inputs to bfloat16 or TF32.
    """

    # With no other attributes, setting one such as clip_norm is an error, and not ignored.
    __slots__ = (
        *("_state", "_network", "_forward", "_input_gradients", "_learning_rate", "_key"),
        *("_row", "_shapes", "_checked_form", "_target_widths", "__weakref__"),
    )
    _state: LearnerState
    _checked_form: Any
    _key: int  # for the next step's dropout

    def __init__(
        self,
        network: Any,
        x: Any,
        *,
        loss: Any = "squared",
        optimizer: Any = "adam",
        learning_rate: float = 0.001,
        clip_norm: float | None = None,
        weight_decay: float = 0.0,
        seed: int = 0,
        device: Any = "auto",
        fallback: bool = False,
        engine: str = "auto",
        threads: int | None = None,
        precision: str = "full",
    ) -> None:
        x = adopt(x)
        device = beside_rows(device, device_of(x))
        x = batches.as_numbers("x", x, device_of(x))
        if x.ndim != 2 or not x.shape[1]:
            raise InputError(f"x must have shape (rows, inputs), not {x.shape}. Reshape it.")
        placement = _placement(device, fallback, engine, threads, precision, max(1, x.shape[0]))
        # A lone layer's parameters might otherwise share names with the step's other variables.
        network = network if isinstance(network, Sequential) else Sequential(network)
        bound, seed = checked(network, x.shape[1]), whole(0)("seed", seed)
        step = GuardedStep.of(bound, as_loss(loss), as_optimizer(optimizer))
        _require_learnable(step)

        settings = {"learning_rate": 1.0}  # the rate itself comes with each step
        if _not_negative("weight_decay", weight_decay):
            settings["weight_decay"] = weight_decay
        if clip_norm is not None:
            settings["clip_norm"] = real("above 0", lambda v: v > 0)("clip_norm", clip_norm)
        drawn, _ = bound.layers.draw(bound.inputs, generator(seed, "start", member=0))
        is_double = x.dtype == np.float64 and placement.device.has_float64
        variables = _as_matrices(bound, drawn | settings, np.float64 if is_double else np.float32)
        key = int(generator(seed, "dropout", member=0).integers(2**32))
        self._start(step, variables, {"learning_rate": learning_rate, "key": key}, placement)

    def step(self, x: Any, y: Any, weight: Any = None) -> Any:
        """Learn from one batch, of any size, and return its mean loss from before the step.

        `weight` says how much each row counts. On a GPU, nothing waits until the loss is used.
        """
        # Most batches are like the one before, and a tiny step takes less time than their checks.
        are_plain = type(x) is type(y) is np.ndarray
        form = are_plain and (x.shape, x.dtype, y.shape, y.dtype)
        if form != self._checked_form:
            x = self._rows(x)
            y = self._targets(y, x.shape[0])
            self._checked_form = form or None
        elif y.ndim == 1:
            y = y[:, None]
        shares = None
        if weight is not None:
            weight, shares = self._weights(weight, len(y))
        with (state := self._state).lock:
            if not state.stepper.is_synchronous and device_of(x) == device_of(y) == CPU:
                self._require_good(x, y, weight)  # the GPU would say so only later
            totals = state.take_step(x, y, shares, self._learning_rate, self._key)
            if state.stepper.is_synchronous:
                loss, total_weight, squared_norm = totals
                if not (math.isfinite(loss + squared_norm) and total_weight):
                    self._explain_refusal(x, y, weight)
                loss /= total_weight
            else:
                loss = QueuedLoss(state, totals)
            self._key = step_key(self._key, 1)
        return loss

    def predict(self, x: Any) -> Any:
        """The raw outputs for any number of rows, with no dropout, in the library of `x`."""
        if type(x) is np.ndarray and x.shape[1:] == self._row and x.dtype.kind in "fiu" and len(x):
            output = self._state.map(self._forward, x)
            # A bad row is NaN throughout, so one column tells of them all.
            if type(output) is np.ndarray and not _has_nan(output):
                return output
            return self._finished(output, x, {"x": x})
        rows = self._rows(x)
        if is_sparse(rows):  # made dense, they might not fit in memory
            batches.require_good_values(self._network, self._state.dtype, {"x": rows})
            return self._network.outputs(self.parameters, rows.astype(self._state.dtype), CPU.xp)
        return self._mapped(self._forward, rows, self._network.width, x, {"x": rows})

    def input_gradients(self, x: Any, d_output: Any) -> Any:
        """The gradient at `x`, given that at the output. Nothing is learned."""
        device, network = self._state.placement.device, self._network
        rows = as_dense(self._rows(x))
        slopes = batches.as_columns("d_output", d_output, len(rows), device_of(rows))
        slopes = batches.as_rows("d_output", slopes, network.width, device)
        home = device_of(rows)
        with home.current():
            both = home.xp.concat([rows, home.put(slopes)], axis=1)
        given = {"x": rows, "d_output": slopes}
        return self._mapped(self._input_gradients, both, network.inputs, x, given)

    @property
    def parameters(self) -> dict[str, Host]:
        """NumPy copies, by name. Assign a dict to replace them; the optimizer's state stays."""
        self._state.raise_if_refused()
        declared = self._network.parameters
        return {n: a.reshape(declared[n].shape) for n, a in self._state.read(declared).items()}

    @parameters.setter
    def parameters(self, parameters: Mapping[str, Any]) -> None:
        checked = require_parameters(self._network, parameters)
        for name in parameters.keys() - checked.keys():
            raise InputError(f"This network has no parameter {name!r}. See learner.parameters.")
        arrays = {name: batches.as_numbers(name, array, CPU) for name, array in checked.items()}
        with np.errstate(over="ignore"):
            matrices = _as_matrices(self._network, arrays, self._state.dtype)
        for name in (name for name, array in matrices.items() if not np.isfinite(array).all()):
            raise InputError(f"The parameter {name!r} has a value that is not finite.")
        self._state.write(matrices)

    @property
    def learning_rate(self) -> float:
        """Assign to it at any time, to follow a schedule of your own."""
        return self._learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self._learning_rate: float = _not_negative("learning_rate", rate)

    @property
    def network(self) -> Any:
        """Its layers, for the three steps."""
        return self._network.layers

    @property
    def device(self) -> str:
        """Where it runs, such as "cpu" or "cuda:0"."""
        return str(self._state.placement.device)

    @property
    def engine(self) -> str:
        """What runs it: "compiled" or "eager"."""
        return self._state.stepper.name

    @property
    def precision(self) -> str:
        """It is "mixed" once a step's product has rounded its inputs, and otherwise "full"."""
        return self._state.stepper.precision

    def copy(self) -> "Learner":
        """Another learner in the same state, on the same device."""
        twin, state = object.__new__(type(self)), self._state
        twin._start(state.step, *self._snapshot(), placement=state.placement)
        return twin

    def follow(self, leader: "Learner", share: float) -> None:
        """Move each parameter this share of the way to the leader's. A share of 1 copies them."""
        if not isinstance(leader, Learner):
            raise InputError(f"A learner can follow only another, not a {type(leader).__name__}.")
        share = real("from 0 to 1", lambda value: 0 <= value <= 1)("share", share)
        if leader._shapes != self._shapes:
            raise InputError("These learners' parameters differ in name or shape. Use copy().")
        self._state.follow(leader._state, share)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, with the optimizer's state, atomically."""
        write_atomically(path, learner_file.pack(self._state.step, *self._snapshot()))

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        device: Any = "cpu",
        *,
        fallback: bool = False,
        engine: str = "auto",
        threads: int | None = None,
        precision: str = "full",
        layers: Any = None,
        loss: Any = None,
        optimizer: Any = None,
    ) -> "Learner":
        """Go on from a file. Pass its `layers`, `loss` or `optimizer` again if they are yours."""
        content, learner = Path(path).read_bytes(), object.__new__(cls)
        step, variables, facts = learner_file.unpack(content, str(path), layers, loss, optimizer)
        placement = _placement(device, fallback, engine, threads, precision, facts["usual_rows"])
        learner._start(step, variables, facts, placement)
        return learner

    def __getstate__(self) -> dict[str, Any]:
        """Its file, and the code that a file lacks."""
        step, placement = self._state.step, self._state.placement
        parts = own_parts([self.network])
        return {
            "file": learner_file.pack(step, *self._snapshot()),
            "layers": [
                Activation(p.source) if type(p) is OwnActivation else p.source for p in parts
            ],
            "loss": step.loss.source if isinstance(step.loss, Own) else None,
            "optimizer": None if is_built_in(type(step.optimizer)) else step.optimizer,
            "engine": placement.engine,
            "threads": placement.threads,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        user_parts = (state[name] for name in ("layers", "loss", "optimizer"))
        step, variables, facts = learner_file.unpack(state["file"], "This pickle", *user_parts)
        placement = Placement(CPU, state["engine"], state["threads"], facts["usual_rows"])
        self._start(step, variables, facts, placement)

    def __copy__(self) -> "Learner":
        return self.copy()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Learner":
        return self.copy()

    def __repr__(self) -> str:
        sizes = "-".join(map(str, self._network.sizes))
        return f"<nn.Learner: {sizes}, {self.engine} on {self.device}>"

    def _start(
        self,
        step: GuardedStep,
        variables: dict[str, Host],
        facts: dict[str, Any],
        placement: Placement,
    ) -> None:
        self.learning_rate, self._key = facts["learning_rate"], facts["key"]
        self._network = network = step.network
        self._state = LearnerState(step, variables, placement)
        self._forward, self._input_gradients = GuardedForward(network), InputGradients(network)
        self._row = (network.inputs,)
        self._shapes = [(name, declared.shape) for name, declared in network.parameters.items()]
        self._checked_form = None
        self._target_widths: set[int] = set()
        if any(own_parts([network.layers])):  # so that `engine` is known from the start
            self._state.map(self._input_gradients, np.zeros((1, network.inputs + network.width)))

    def _snapshot(self) -> tuple[dict[str, Host], dict[str, Any]]:
        state = self._state
        with state.lock:
            state.raise_if_refused()
            variables = state.read(name for name in state.names if name != "refusals")
            facts = {"learning_rate": self._learning_rate, "key": self._key}
            return variables, facts | {"usual_rows": state.placement.usual_rows}

    def _rows(self, x: Any) -> Array:
        x = batches.as_rows("x", x, self._network.inputs, self._state.placement.device)
        return x if is_sparse(x) and self._network.starts_dense else as_dense(x)

    def _targets(self, given: Any, rows: int) -> Array:
        if not rows:
            raise InputError("x has no rows to learn from.")
        y = batches.as_columns("y", given, rows, self._state.placement.device)
        if y.shape[1] not in self._target_widths:
            batches.require_target_width(self._state.step, y)
            self._target_widths.add(y.shape[1])
        return y

    def _weights(self, given: Any, rows: int) -> tuple[Array, Array]:
        """As given, and scaled so that their sums neither overflow nor vanish."""
        device = self._state.placement.device
        weight = batches.as_columns("weight", given, rows, device)
        weight = batches.as_rows("weight", weight, 1, device).astype(float)
        with np.errstate(all="ignore"), device_of(weight).current():
            return weight, weight / abs(weight).max()

    def _require_good(self, x: Array, y: Array, weight: Array | None) -> None:
        batches.require_good_batch(self._state.step, self._state.dtype, x, y, weight)

    def _explain_refusal(self, x: Array, y: Array, weight: Array | None) -> None:
        self._require_good(x, y, weight)
        raise DivergenceError(
            "This batch's loss or its gradient is not finite, so nothing has changed. Lower "
            f"learning_rate from {self._learning_rate:g}, pass clip_norm, or scale x and y."
        )

    def _mapped(
        self, function: Forward, rows: Array, width: int, given: Any, arrays: dict[str, Array]
    ) -> Any:
        if not rows.shape[0]:
            return like(np.empty((0, width), self._state.dtype), given)
        return self._finished(self._state.map(function, rows), given, arrays)

    def _finished(self, result: Array, given: Any, arrays: dict[str, Array]) -> Any:
        """A result that stays on a GPU is not waited for, so there a bad row is only marked."""
        if device_of(arrays["x"]) == CPU or device_of(result) == CPU:
            with self._state.placement.device.current():
                result = to_host(result)
            self._state.raise_if_refused()
            if _has_nan(result):
                batches.require_good_values(self._network, self._state.dtype, arrays)
                raise DivergenceError(
                    "The network gives NaN for these rows. Scale x; or if learning has blown up, "
                    "go back to earlier parameters and lower learning_rate."
                )
        return like(result, given)


def _has_nan(output: Host) -> bool:
    return math.isnan(output.item(0) if len(output) == 1 else output[:, 0].min())


def _placement(
    device: Any, fallback: bool, engine: str, threads: int | None, precision: str, rows: int
) -> Placement:
    chosen: Device = select(device, fallback=fallback, worth_a_gpu=False)
    threads = None if threads is None else whole(1)("threads", threads)
    engine, precision = (
        one_of(ENGINES)("engine", engine),
        one_of(PRECISIONS)("precision", precision),
    )
    return Placement(chosen, engine, threads, rows, precision)


def _require_learnable(step: GuardedStep) -> None:
    if not step.network.parameters:
        raise InputError("This network has no parameters to learn. Give it a Dense layer.")
    if isinstance(step.loss, CrossEntropy) and step.network.width == 1:
        raise InputError(
            "cross_entropy needs an output for each class. With one, use binary_cross_entropy."
        )
    if not is_built_in(type(step.optimizer)):
        check_optimizer(step.optimizer)


def _as_matrices(network: Network, values: Mapping[str, Any], dtype: Any) -> dict[str, Host]:
    """Parameters and settings, as engines hold them."""
    shapes = {name: declared.matrix_shape for name, declared in network.parameters.items()}
    return {n: np.asarray(a, dtype).reshape(shapes.get(n, (1, 1))) for n, a in values.items()}
