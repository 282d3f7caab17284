"""The fitted model."""

import copy
import operator
import os
from contextlib import AbstractContextManager
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from gpunn import storage
from gpunn.backend.arrays import like
from gpunn.backend.device import CPU, Device, Host, device_of, to_host
from gpunn.backend.selection import select
from gpunn.engines.forward import KeptForwards
from gpunn.errors import InputError
from gpunn.files import write_atomically
from gpunn.forking import cached_property
from gpunn.interface import Array
from gpunn.model import migrations
from gpunn.model.any_library import forward
from gpunn.model.description import describe, restore
from gpunn.model.export import onnx_model
from gpunn.model.fitted import Fitted
from gpunn.model.importances import importances
from gpunn.model.intervals import centre_and_doubt
from gpunn.model.jacobian import jacobian
from gpunn.model.prediction import Finish, blanks, map_outputs
from gpunn.network import metrics
from gpunn.network.base import Layer
from gpunn.network.containers import Sequential
from gpunn.network.layers import Activation
from gpunn.network.links import LINKS, RANGES, predictions
from gpunn.network.network import Network, own_parts
from gpunn.nn.records import require_same_layers
from gpunn.tables.intake import Table, is_float64
from gpunn.tables.raw_targets import RawTargets
from gpunn.tables.records import read_records
from gpunn.tables.tasks import Task


def _read_only(array: Host) -> Host:
    """A model keeps compiled copies of its weights, which an edit in place would not reach."""
    view = array.view()
    view.flags.writeable = False
    return view


class Weights(list[tuple[Host, Host]]):
    """A model's layers. They mean nothing without its encoding, so they remember whose they are."""

    def __init__(self, fitted: Fitted) -> None:
        layers = fitted.network.weights(fitted.members[0].parameters)
        super().__init__((_read_only(matrix), _read_only(bias)) for matrix, bias in layers)
        self.fitted = fitted

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.attrgetter("weights"), (Model(self.fitted),), list(self)

    def __setstate__(self, layers: list[tuple[Host, Host]]) -> None:
        self[:] = layers  # which may have been changed since


class Model:
    """A trained network, or an ensemble of them. Get one from `gpunn.train` or `gpunn.load`.

    Numeric predictions come back in the kind of array that was passed in; text labels, and
    predictions for frames and lists, come back as NumPy arrays.
    """

    def __init__(self, fitted: Fitted, device: Device | str = CPU) -> None:
        self.fitted = fitted
        self._device = device if isinstance(device, Device) else select(device)

    @property
    def device(self) -> str:
        """Where it trained and now predicts: "cpu", "cuda:N", or PyTorch's, as "torch:cpu"."""
        return str(self._device)

    @property
    def engine(self) -> str:
        """The engine that trained it: "eager" or "compiled"."""
        return self.fitted.engine

    @property
    def precision(self) -> str:
        """It is "mixed" if any product in its training rounded its inputs, and otherwise "full"."""
        return self.fitted.precision

    @property
    def recipe(self) -> str:
        """The one that trained it; by default, the winner of the race."""
        return self.fitted.recipe

    @property
    def task(self) -> Task:
        """One of "classification", "multilabel" and "regression"."""
        return self.fitted.targets.task

    @property
    def classes(self) -> Host | None:
        """What each column of `predict_proba` stands for; None for regression."""
        return self.fitted.targets.classes

    @property
    def members(self) -> list["Model"]:
        """Each network, as a model of its own."""
        members = self.fitted.members
        fitted = self.fitted if len(members) == 1 else replace(self.fitted, intervals=None)
        return [Model(replace(fitted, members=[member]), self._device) for member in members]

    @property
    def weights(self) -> list[tuple[Host, Host]]:
        """`[(W, b), ...]` on the encoded inputs, with W of shape (fan_in, fan_out). Read-only."""
        self._require_one_member("weights")
        if not self.fitted.network.is_perceptron:
            raise AttributeError("These layers are not pairs of weights. Use model.parameters.")
        return Weights(self.fitted)

    @property
    def network(self) -> Sequential:
        """Its layers, the output layer included, for the functions of `gpunn.nn`."""
        layers: Sequential = self.fitted.network.layers
        return layers

    @property
    def parameters(self) -> dict[str, Host]:
        """Copies of `network`'s, by name. They act on `encode(X)`, and give raw outputs."""
        self._require_one_member("parameters")
        (own,), declared = self.fitted.parameters, self.fitted.network.parameters
        return {name: own[name].reshape(declared[name].shape).copy() for name in declared}

    @property
    def history(self) -> dict[str, list[float]]:
        """A value per epoch under each name; for an ensemble, the mean over its members, of
        which any that has stopped counts with its last value."""
        histories = [member.history for member in self.fitted.members]
        if len(histories) == 1:
            return histories[0]
        epochs, means = max(len(history["loss"]) for history in histories), {}
        for name in histories[0]:
            each = [own[name] + own[name][-1:] * (epochs - len(own[name])) for own in histories]
            means[name] = np.mean(each, axis=0).tolist()
        return means

    @property
    def trials(self) -> Any:
        """For a model from `tune`, a frame of the settings tried, the best first; or else None."""
        import pandas as pd

        trials = [t | {"hidden": tuple(t["hidden"])} for t in self.fitted.trials or ()]
        return pd.DataFrame(trials) if trials else None

    @property
    def best_epoch(self) -> int:
        """The epoch, from 1, whose weights were kept; for an ensemble, the latest such."""
        return max(member.epoch for member in self.fitted.members)

    def predict(self, X: Any) -> Any:
        """Labels, one-hot rows or numbers, in the form that `y` was given."""
        return like(self._map(X, lambda x, z: self._decode(z)), X)

    def predict_proba(self, X: Any) -> Any:
        """A column for each of `classes`. Rows sum to 1, unless the task is multilabel."""
        self._require_classes()
        return like(self._map(X, lambda x, z: self._average(z), proba=True), X)

    def predict_members(self, X: Any, *, probabilities: bool = False) -> Any:
        """Each member's `predict`, or its `probabilities`, along a new first axis."""
        if probabilities:
            self._require_classes()
        finish = self._average if probabilities else self._decode

        def each(x: Array, outputs: Array) -> Array:
            decoded = [finish(z[None]) for z in outputs]
            return device_of(decoded[0]).xp.stack(decoded, axis=1)

        return like(self._map(X, each, proba=probabilities).swapaxes(0, 1), X)

    def predict_interval(self, X: Any, coverage: float = 0.9) -> tuple[Any, Any]:
        """`(low, high)`, between which about `coverage` of the targets of new rows will fall."""
        intervals, targets, link = self.fitted.intervals, self.fitted.targets, self.fitted.link
        if self.task != "regression":
            raise InputError(
                "This model predicts classes, so it has no intervals. Use predict_proba."
            )
        if intervals is None:
            raise InputError(
                "This model has no held-out errors to make intervals from: it held no rows out, "
                "was interrupted, is one member of several, or is from 0.1.0. Train one to the "
                "end, with validation=0.2 if its recipe holds none out."
            )
        scores = intervals.scores_for(coverage)

        def centre_and_reach(x: Array, z: Array) -> Host:
            each = LINKS[link](to_host(z), CPU.xp)
            centre, doubt = centre_and_doubt(each.mean(axis=0), each.std(axis=0), targets)
            reach = scores * intervals.spread(x, centre, doubt)
            return np.stack([centre, reach], axis=1, dtype=z.dtype)

        # Read once, since it is needed twice and may be a stream.
        encoding, others = self.fitted.encoding, targets.names or ()
        rows = X if read_records(encoding, X) else encoding.select(X, others=others)
        centre, reach = self._map(rows, centre_and_reach).swapaxes(0, 1)
        if intervals.explained.any():
            blind = intervals.blind_reach(blanks(encoding, rows), coverage)
            reach = np.hypot(reach, blind, dtype=reach.dtype)
        ends = targets.in_units(np.clip([centre - reach, centre + reach], *RANGES[link]))
        ends[0] = intervals.floored(*ends)
        low, high = ends[..., 0] if targets.is_flat else ends
        return like(low, X), like(high, X)

    def importances(self, X: Any, y: Any, sample_weight: Any = None, *, seed: int = 0) -> Any:
        """A pandas Series, largest first, of the rise in loss when each column is permuted.

        `sample_weight` weighs the rows, and `seed` decides the permutations.
        """
        import pandas as pd

        rises = importances(self.fitted, self._device, X, y, sample_weight, seed)
        series = pd.Series(rises, self.fitted.encoding.names, name="rise in loss")
        return series.sort_values(ascending=False, kind="stable")

    def jacobian(self, X: Any) -> Any:
        """The slopes of `predict`, or for classes of `predict_proba`, as (rows, outputs, columns).

        Columns are in training's order. A date's slope is by the second. A category, or a missing
        cell, has a slope of 0.
        """
        table = self.fitted.select(X, self._device)
        with device_of(table).current():
            return like(jacobian(self.fitted, table), X)

    def encode(self, X: Any) -> Any:
        """The matrix that `weights` acts on. Rows that trained as sparse come back sparse."""
        encoding, table = self.fitted.encoding, self.fitted.select(X, self._device)
        if encoding.keeps_sparse(table):
            return encoding.sparse_rows(table, slice(None)).copy()
        with device_of(table).current():
            inputs = encoding.whole(table)
            return like(inputs.copy() if inputs is table else inputs, X)

    def forward(self, x: Any) -> Any:
        """`predict` for numbers, or `predict_proba` for classes, computed in `x`'s own library.

        So `torch.autograd` and `jax.jit` go through it. Every column must be a number.
        """
        return forward(self.fitted, x)

    def features(self, X: Any, layer: int | None = None) -> Any:
        """The output of `network[: layer + 1]`, with members side by side.

        By default, it is the input of the output layer.
        """
        fitted, count = self.fitted, len(self.network)
        if not (layer is None or (isinstance(layer, Integral) and -count <= layer < count)):
            raise InputError(
                f"layer must be from 0 to {count - 1}, not {layer!r}. See model.network."
            )
        end = count - 1 if layer is None else layer % count + 1
        if not end:
            return self.encode(X)
        body = Network(self.network[:end], fitted.network.inputs)

        def side_by_side(x: Array, hidden: Array) -> Array:
            return device_of(hidden).xp.concat(list(hidden), axis=1)

        members = fitted.parameters
        with self._working_on(table := fitted.select(X, self._device)):
            job = body, members, fitted.encoding, table, self._device, side_by_side
            return like(map_outputs(*job), X)

    def score(self, X: Any, y: Any) -> float:
        """Accuracy, with a multilabel row right only if all its labels are; or R² for numbers."""
        predicted = to_host(self._map(X, lambda x, z: self._decode(z)))
        predicted = self.fitted.targets.best_guess(predicted)
        if not len(predicted):
            raise InputError("X has no rows to score.")
        truth = self.fitted.targets.aligned(RawTargets.of(y, X, len(predicted)))
        metric = metrics.r_squared if self.task == "regression" else metrics.accuracy
        truth = truth.astype(np.float64) if self.task == "regression" else truth
        return metric(predicted.reshape(truth.shape), truth, np.ones((len(truth), 1)), CPU.xp)

    def to(self, device: str, *, fallback: bool = False) -> "Model":
        """The same model, predicting on another device; with `fallback`, the CPU if need be."""
        return Model(self.fitted, select(device, fallback=fallback))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file. A file already at `path` is replaced only on success."""
        write_atomically(path, storage.pack("model", *describe(self.fitted)))

    def to_onnx(self, path: str | os.PathLike[str]) -> None:
        """Write one ONNX graph, from raw columns to the prediction. This needs the onnx extra."""
        write_atomically(path, onnx_model(self.fitted).SerializeToString())

    def __getstate__(self) -> dict[str, Any]:
        """The model's file, which every later release can open, and the code that it lacks."""
        own = [(isinstance(part, Layer), part.source) for part in own_parts(self.network)]
        return {"file": storage.pack("model", *describe(self.fitted)), "own": own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        layers = [own if is_layer else Activation(own) for is_layer, own in state.get("own", ())]
        self.fitted = _opened(state["file"], "This pickle", state.get("activation"), layers)
        self._device = CPU  # a pickle must open where there is no GPU

    def __copy__(self) -> "Model":
        return Model(self.fitted, self._device)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Model":
        return Model(copy.deepcopy(replace(self.fitted), memo), self._device)

    def __repr__(self) -> str:
        count, sizes = len(self.fitted.members), self.fitted.network.sizes
        shape = (f"{count} x " if count > 1 else "") + "-".join(map(str, sizes))
        return f"<gpunn.Model: {self.task}, {shape}, {self.engine} on {self.device}>"

    def _map(self, X: Any, finish: Finish, *, proba: bool = False) -> Array:
        needs_digits = proba or self.task == "regression"
        fitted, device = self.fitted, self._device
        if device == CPU and (records := read_records(fitted.encoding, X)):
            fitted = fitted.in_float64 if needs_digits and records.is_float64 else fitted
            with np.errstate(all="ignore"):
                x = fitted.encoding.assemble(records.numbers, records.codes)
                return finish(x, self._forwards.of(fitted.parameters, x.shape)(x))
        table = fitted.select(X, device)
        if needs_digits and is_float64(table):
            fitted = fitted.in_float64
        job = fitted.network, fitted.parameters, fitted.encoding, table, device, finish
        with self._working_on(table):
            return map_outputs(*job, self._forwards)

    @cached_property
    def _forwards(self) -> KeptForwards:
        was_compiled = self.engine == "compiled"
        return KeptForwards(self.fitted.network.outputs, self._device, was_compiled=was_compiled)

    def _in_float64(self) -> "Model":
        model = Model(self.fitted.in_float64, self._device)
        model._forwards = self._forwards
        return model

    def _working_on(self, table: Table) -> AbstractContextManager[None]:
        return (device_of(table) if self._device == CPU else self._device).current()

    def _average(self, outputs: Array) -> Array:
        members, rows, width = outputs.shape
        xp = device_of(outputs).xp
        each = predictions(outputs.reshape(-1, width), self.fitted.link, self.task, xp)
        return (
            each.reshape(members, rows, each.shape[1]).sum(axis=0) / members
            if members > 1
            else each
        )

    def _decode(self, outputs: Array) -> Array:
        if self.task == "classification" and len(outputs) == 1 and outputs[0].shape[1] > 1:
            return self.fitted.targets.decode(outputs[0])  # links keep the order of outputs
        return self.fitted.targets.decode(self._average(outputs))

    def _require_one_member(self, what: str) -> None:
        if len(self.fitted.members) > 1:
            raise AttributeError(
                f"An ensemble has no single {what}. Use model.members[0].{what}, or train with "
                "members=1."
            )

    def _require_classes(self) -> None:
        if self.task == "regression":
            raise InputError("This model predicts numbers, not probabilities. Use predict.")


def load(
    path: str | os.PathLike[str],
    device: str = "cpu",
    *,
    fallback: bool = False,
    activation: Any = None,
    layers: Any = None,
) -> Model:
    """Open a saved model.

    Args:
        path: A file from `Model.save`, of this release or an earlier one.
        device: Where it is to predict.
        fallback: Warn and use the CPU if the GPU cannot be used.
        activation: Your own, if it was trained with one, since a file holds no code.
        layers: Those that it was trained with, if any of them is your own.
    """
    fitted = _opened(Path(path).read_bytes(), os.fspath(path), activation, layers)
    require_same_layers(fitted.network.layers, layers)
    return Model(fitted, select(device, fallback=fallback))


def _opened(content: bytes, name: str, activation: Any, layers: Any) -> Fitted:
    description, arrays, version = storage.unpack("model", content, name)
    migrations.upgrade(description, arrays, version)
    given = [] if layers is None else [Sequential(layers)]
    given += [] if activation is None else [Sequential(Activation(activation))]
    if activation is not None and not any(own_parts(given)):
        raise InputError("A model file knows gpunn's own activations. Load it with no activation.")
    return restore(description, arrays, list(own_parts(given)))
