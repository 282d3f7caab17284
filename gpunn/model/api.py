"""The public `Model`, and `load`."""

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
from gpunn.model.intervals import Intervals, centre_and_uncertainty
from gpunn.model.jacobian import jacobian
from gpunn.model.prediction import Postprocess, blanks, map_outputs
from gpunn.network import metrics
from gpunn.network.base import Layer
from gpunn.network.containers import Sequential
from gpunn.network.layers import Activation
from gpunn.network.links import LINKS, RANGES, predictions
from gpunn.network.network import Network, own_parts
from gpunn.nn.records import require_same_layers
from gpunn.tables.intake import Table, is_float64
from gpunn.tables.raw_targets import RawTargets
from gpunn.tables.records import Records, read_records
from gpunn.tables.tasks import Task


def _read_only(array: Host) -> Host:
    """Forbid edits in place, which would not reach a model's compiled copies of its weights."""
    view = array.view()
    view.flags.writeable = False
    return view


def _padded(values: list[float], length: int) -> list[float]:
    """Repeat the last value, if there is one, up to this length."""
    return values + values[-1:] * (length - len(values))


class Weights(list[tuple[Host, Host]]):
    """A model's `(weight, bias)` pairs.

    They mean nothing without its encoding, so the list keeps the model for `train(weights=...)`.
    """

    def __init__(self, fitted: Fitted) -> None:
        layers = fitted.network.weights(fitted.members[0].parameters)
        super().__init__((_read_only(matrix), _read_only(bias)) for matrix, bias in layers)
        self.fitted = fitted

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle this as `model.weights`, and then its items, which the user may have replaced."""
        return operator.attrgetter("weights"), (Model(self.fitted),), list(self)

    def __setstate__(self, layers: list[tuple[Host, Host]]) -> None:
        self[:] = layers


class Model:
    """A trained network, or an ensemble of networks, which are called its members.

    Get one from `gpunn.train` or `gpunn.load`.

    Numeric predictions come back in the kind of array that was passed in; text labels, and
    predictions for frames and lists, come back as NumPy arrays.
    """

    def __init__(self, fitted: Fitted, device: Device | str = CPU) -> None:
        self.fitted = fitted
        self._device = device if isinstance(device, Device) else select(device)

    @property
    def device(self) -> str:
        """Where it predicts: "cpu", "cuda:N", or a device of PyTorch's such as "torch:cpu"."""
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
        """The recipe, or set of defaults, that trained it. `train` chooses one if you do not."""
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
        # An ensemble's intervals do not hold for one of its members.
        intervals = self.fitted.intervals if len(members) == 1 else None
        return [
            Model(replace(self.fitted, members=[member], intervals=intervals), self._device)
            for member in members
        ]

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
        """Copies of the parameters of `network`. They act on `encode(X)`, and give raw outputs."""
        self._require_one_member("parameters")
        arrays = self.fitted.parameters[0]
        declared = self.fitted.network.parameters
        return {name: arrays[name].reshape(declared[name].shape).copy() for name in declared}

    @property
    def history(self) -> dict[str, list[float]]:
        """Lists with a value for each epoch, such as "loss".

        An ensemble gives the mean over its members. One that has stopped repeats its last value.
        """
        histories = [member.history for member in self.fitted.members]
        if len(histories) == 1:
            return histories[0]
        epochs = max(len(history["loss"]) for history in histories)
        means = {}
        for name in histories[0]:
            padded = [_padded(history[name], epochs) for history in histories]
            means[name] = np.mean(padded, axis=0).tolist()
        return means

    @property
    def trials(self) -> Any:
        """A frame of the settings that `tune` tried, the best first. Other models have None."""
        import pandas as pd

        if not self.fitted.trials:
            return None
        trials = [trial | {"hidden": tuple(trial["hidden"])} for trial in self.fitted.trials]
        return pd.DataFrame(trials)

    @property
    def best_epoch(self) -> int:
        """The epoch, from 1, whose weights were kept. An ensemble gives its members' latest."""
        return max(member.epoch for member in self.fitted.members)

    def predict(self, X: Any) -> Any:
        """Labels, one-hot rows or numbers, in the form that `y` was given."""
        return like(self._map(self._read(X), lambda x, z: self._decode(z)), X)

    def predict_proba(self, X: Any) -> Any:
        """A column for each of `classes`. Rows sum to 1, unless the task is multilabel."""
        self._require_classes()
        return like(self._map(self._read(X), lambda x, z: self._average(z), probabilities=True), X)

    def predict_members(self, X: Any, *, probabilities: bool = False) -> Any:
        """Each member's `predict`, or with `probabilities` its `predict_proba`, stacked."""
        if probabilities:
            self._require_classes()
        convert = self._average if probabilities else self._decode

        def of_each_member(x: Array, outputs: Array) -> Array:
            converted = [convert(z[None]) for z in outputs]
            return device_of(converted[0]).xp.stack(converted, axis=1)

        by_row = self._map(self._read(X), of_each_member, probabilities=probabilities)
        return like(by_row.swapaxes(0, 1), X)

    def predict_interval(self, X: Any, coverage: float = 0.9) -> tuple[Any, Any]:
        """`(low, high)`, between which about `coverage` of the targets of new rows will fall."""
        targets, link = self.fitted.targets, self.fitted.link
        intervals = self._require_intervals()
        scores = intervals.scores_for(coverage)

        def centre_and_margin(x: Array, z: Array) -> Host:
            by_member = LINKS[link](to_host(z), CPU.xp)
            mean, disagreement = by_member.mean(axis=0), by_member.std(axis=0)
            centre, uncertainty = centre_and_uncertainty(mean, disagreement, targets)
            margin = scores * intervals.spread(x, centre, uncertainty)
            return np.stack([centre, margin], axis=1, dtype=z.dtype)

        rows = self._read(X)
        centre, margin = self._map(rows, centre_and_margin).swapaxes(0, 1)
        if intervals.explained.any():
            for_blanks = intervals.margin_for_blanks(blanks(self.fitted.encoding, rows), coverage)
            margin = np.hypot(margin, for_blanks, dtype=margin.dtype)

        ends = np.clip([centre - margin, centre + margin], *RANGES[link])
        low, high = targets.in_units(ends)
        low = intervals.floored(low, high)
        if targets.is_flat:
            low, high = low[:, 0], high[:, 0]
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

        Columns are in the order that they had in training. A date's slope is per second. A
        category, or a missing cell, has a slope of 0.
        """
        table = self.fitted.select(X, self._device)
        with device_of(table).current():
            return like(jacobian(self.fitted, table), X)

    def encode(self, X: Any) -> Any:
        """The matrix that the first layer gets. It is sparse if `X` is, and can stay so."""
        encoding = self.fitted.encoding
        table = self.fitted.select(X, self._device)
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
        fitted = self.fitted
        count = len(self.network)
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

        table = fitted.select(X, self._device)
        with self._working_on(table):
            features = map_outputs(
                body, fitted.parameters, fitted.encoding, table, self._device, side_by_side
            )
            return like(features, X)

    def score(self, X: Any, y: Any) -> float:
        """Accuracy for classes, or R² for numbers. A multilabel row needs every label right."""
        targets = self.fitted.targets
        decoded = to_host(self._map(self._read(X), lambda x, z: self._decode(z)))
        predicted = targets.best_guess(decoded)
        rows = len(predicted)
        if not rows:
            raise InputError("X has no rows to score.")
        truth = targets.aligned(RawTargets.of(y, X, rows))
        predicted = predicted.reshape(truth.shape)
        weight = np.ones((rows, 1))
        if self.task == "regression":
            return metrics.r_squared(predicted, truth.astype(np.float64), weight, CPU.xp)
        return metrics.accuracy(predicted, truth, weight, CPU.xp)

    def to(self, device: str, *, fallback: bool = False) -> "Model":
        """The same model on another device. With `fallback`, a missing GPU gives the CPU."""
        return Model(self.fitted, select(device, fallback=fallback))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file. A file already at `path` is replaced only on success."""
        write_atomically(path, storage.pack("model", *describe(self.fitted)))

    def to_onnx(self, path: str | os.PathLike[str]) -> None:
        """Write one ONNX graph, from raw columns to the prediction. This needs the onnx extra."""
        write_atomically(path, onnx_model(self.fitted).SerializeToString())

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the model's file, which every later release can open, and the user's own code."""
        user_code = [(isinstance(part, Layer), part.source) for part in own_parts(self.network)]
        return {"file": storage.pack("model", *describe(self.fitted)), "own": user_code}

    def __setstate__(self, state: dict[str, Any]) -> None:
        user_code = state.get("own", ())
        layers = [source if is_layer else Activation(source) for is_layer, source in user_code]
        activation = state.get("activation")  # format 2 kept a user's activation under this key
        self.fitted = _opened(state["file"], "This pickle", activation, layers)
        self._device = CPU  # a pickle must open where there is no GPU

    def __copy__(self) -> "Model":
        return Model(self.fitted, self._device)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Model":
        without_caches = replace(self.fitted)
        return Model(copy.deepcopy(without_caches, memo), self._device)

    def __repr__(self) -> str:
        shape = "-".join(map(str, self.fitted.network.sizes))
        if len(self.fitted.members) > 1:
            shape = f"{len(self.fitted.members)} x {shape}"
        return f"<gpunn.Model: {self.task}, {shape}, {self.engine} on {self.device}>"

    def _read(self, X: Any) -> Records | Table:
        """Read the user's rows, which may be a stream that can be read only once.

        A few plain records take a shortcut that avoids pandas.
        """
        if self._device == CPU and (records := read_records(self.fitted.encoding, X)):
            return records
        return self.fitted.select(X, self._device)

    def _map(
        self, rows: Records | Table, postprocess: Postprocess, *, probabilities: bool = False
    ) -> Array:
        """Run every member on rows from `_read`, and postprocess their raw outputs."""
        fitted = self.fitted
        # Rows in float64 get numbers in float64. Labels would not show the extra digits.
        gives_numbers = probabilities or self.task == "regression"
        if isinstance(rows, Records):
            if gives_numbers and rows.is_float64:
                fitted = fitted.in_float64
            with np.errstate(all="ignore"):
                x = fitted.encoding.assemble(rows.numbers, rows.codes)
                feedforward = self._forwards.of(fitted.parameters, x.shape)
                return postprocess(x, feedforward(x))

        if gives_numbers and is_float64(rows):
            fitted = fitted.in_float64
        network, members, encoding = fitted.network, fitted.parameters, fitted.encoding
        with self._working_on(rows):
            return map_outputs(
                network, members, encoding, rows, self._device, postprocess, self._forwards
            )

    @cached_property
    def _forwards(self) -> KeptForwards:
        was_compiled = self.engine == "compiled"
        return KeptForwards(self.fitted.network.outputs, self._device, was_compiled=was_compiled)

    def _in_float64(self) -> "Model":
        """Return a model that always predicts in float64, and shares this one's compiled code."""
        model = Model(self.fitted.in_float64, self._device)
        model._forwards = self._forwards
        return model

    def _working_on(self, table: Table) -> AbstractContextManager[None]:
        """Make the model's device current. A model on the CPU still encodes a table on its GPU."""
        device = device_of(table) if self._device == CPU else self._device
        return device.current()

    def _average(self, outputs: Array) -> Array:
        """Turn raw (members, rows, outputs) into mean probabilities, or mean scaled numbers."""
        members, rows, width = outputs.shape
        xp = device_of(outputs).xp
        stacked = predictions(outputs.reshape(-1, width), self.fitted.link, self.task, xp)
        if members == 1:
            return stacked
        return stacked.reshape(members, rows, stacked.shape[1]).sum(axis=0) / members

    def _decode(self, outputs: Array) -> Array:
        """Turn raw (members, rows, outputs) into what `predict` returns."""
        members, _, width = outputs.shape
        if self.task == "classification" and members == 1 and width > 1:
            # The largest raw output is the likeliest class, so the link can be skipped.
            return self.fitted.targets.decode(outputs[0])
        return self.fitted.targets.decode(self._average(outputs))

    def _require_intervals(self) -> Intervals:
        if self.task != "regression":
            raise InputError(
                "This model predicts classes, so it has no intervals. Use predict_proba."
            )
        if self.fitted.intervals is None:
            raise InputError(
                "This model has no held-out errors to make intervals from: it held no rows out, "
                "was interrupted, is one member of several, or is from 0.1.0. Train one to the "
                "end, with validation=0.2 if its recipe holds none out."
            )
        return self.fitted.intervals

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
        activation: Your own activation, if it was trained with one. A file holds no code.
        layers: The layers that it was trained with, if any of them is your own.
    """
    fitted = _opened(Path(path).read_bytes(), os.fspath(path), activation, layers)
    require_same_layers(fitted.network.layers, layers)
    return Model(fitted, select(device, fallback=fallback))


def _opened(content: bytes, name: str, activation: Any, layers: Any) -> Fitted:
    """Restore a model from a file's bytes. `name` is what error messages call the file."""
    description, arrays, version = storage.unpack("model", content, name)
    migrations.upgrade(description, arrays, version)
    given = []
    if layers is not None:
        given.append(Sequential(layers))
    if activation is not None:
        given.append(Sequential(Activation(activation)))
    user_parts = list(own_parts(given))
    if activation is not None and not user_parts:
        raise InputError("A model file knows gpunn's own activations. Load it with no activation.")
    return restore(description, arrays, user_parts)
