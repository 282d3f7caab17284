"""What is to be predicted, and the way between users' targets and the network's."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gpunn.backend.device import Host, device_of, to_host
from gpunn.errors import InputError
from gpunn.interface import Array
from gpunn.tables.names import column_names, find_columns, goes_by_name, listed, numbered
from gpunn.tables.raw_targets import RawTargets
from gpunn.tables.spelling import Spelling
from gpunn.tables.tasks import Task, infer_task

MOST_CLASSES = 2**16
_CHUNK = 2**20


@dataclass(frozen=True)
class Targets:
    task: Task
    width: int  # columns of y; several, to classify, are one-hot
    is_flat: bool
    dtype: str  # of y
    names: list[str] | None
    classes: Host | None = None
    centre: Host | None = None  # the network learns (y - centre) / scale
    scale: Host | None = None
    spellings: list[Spelling] = field(default_factory=list)  # of a file's target columns
    spans_decades: list[int] = field(default_factory=list)  # these outputs may be learned as logs
    floored: list[int] = field(default_factory=list)  # and these are never predicted below 0
    quantiles: list[float] = field(default_factory=list)  # each has an output for every column
    knee: Host | None = None  # if set, asinh(y / knee) is learned in place of y

    @classmethod
    def fit(cls, raw: RawTargets, task: Task | None) -> "Targets":
        values, names = raw.values, column_names(raw.source)
        width, is_text = values.shape[1], raw.is_text
        task = task or infer_task(raw)
        if is_text and (width > 1 or task != "classification"):
            raise InputError(
                "y holds text, which only a single column of class labels can. Pass numbers, or "
                "train one model for each column."
            )
        if (is_empty := raw.gaps.all(axis=0)).any():
            column = (names or range(width))[int(is_empty.argmax())]
            raise InputError(f"y's column {column!r} is missing in every row. Drop it.")
        classes = None
        if task != "regression":
            classes = np.array(names) if names else np.arange(width)
        if task == "classification" and width == 1:
            classes = np.unique(values)
            _check_classes(classes, len(values))
        dtype = "str" if is_text else values.dtype.name
        return cls(task, width, raw.is_flat, dtype, raw.names, classes)

    @property
    def outputs(self) -> int:
        """How many numbers are predicted for a row."""
        if self.classes is None:
            return self.width * max(1, len(self.quantiles))
        return len(self.classes)

    def encode(self, raw: RawTargets, dtype: str) -> Host:
        """A column of class numbers, rows of 0 and 1, or rows of scaled numbers."""
        values = self.aligned(raw)
        raw = replace(raw, values=values)
        if self.task == "regression":
            with np.errstate(over="ignore"):
                if self.scale is not None:
                    values = (self.compressed(values) - self.centre) / self.scale
                encoded = np.ascontiguousarray(values, dtype)
            raw.refuse(np.isinf(encoded), f"which is too large for {dtype}. Scale it down.")
            return np.tile(encoded, len(self.quantiles)) if self.quantiles else encoded
        if self.task == "classification" and self.width == 1:
            return self._class_numbers(raw, dtype)
        is_bad = (values != 0) & (values != 1) & ~raw.gaps
        raw.refuse(is_bad, "but these targets must each be 0 or 1.")
        if self.task == "multilabel":
            return np.ascontiguousarray(values, dtype)
        raw.refuse(raw.gaps, 'missing from a one-hot row. Drop the row, or pass task="multilabel".')
        not_one = values.sum(axis=1, keepdims=True) != 1
        raw.refuse(not_one, 'in a row without exactly one 1. Is it task="multilabel"?')
        return np.asarray(values.argmax(axis=1)[:, None], dtype)

    def aligned(self, raw: RawTargets) -> Host:
        """Other targets' values, checked against these and in their column order."""
        values = raw.values
        if raw.names and len(raw.names) > 1 and goes_by_name(self.names, raw.names):
            values = values[:, find_columns(self.names or numbered(self.width), raw.names, "y")]
        if values.shape[1] != self.width:
            raise InputError(f"y has {values.shape[1]} columns, but the model has {self.width}.")
        if raw.is_text != (self.dtype == "str"):
            kinds = ("text", "numbers") if self.dtype == "str" else ("numbers", "text")
            raise InputError("The model's targets are {}, but y holds {}.".format(*kinds))
        return values

    def decode(self, predicted: Array) -> Array:
        """From class probabilities, or numbers in the network's units, to the form y was in."""
        if self.quantiles:  # sorting keeps them from crossing, and never raises their loss
            by_level = to_host(predicted).reshape(len(predicted), len(self.quantiles), self.width)
            result = np.sort(self.in_units(by_level).swapaxes(1, 2))
            return result[:, 0] if self.width == 1 else result
        if self.task == "regression":
            result = self.in_units(predicted)
        elif self.task == "multilabel":
            result = (predicted > 0.5).astype(self.dtype)
        else:
            best = predicted.argmax(axis=1)[:, None]
            if self.width > 1:
                numbers = device_of(best).xp.arange(self.width)
                result = (best == numbers).astype(self.dtype)
            elif self.dtype == "str" or isinstance(best, np.ndarray):
                result = np.asarray(self.classes)[to_host(best)]
            else:
                result = device_of(best).put(self.classes)[best]
        return result[:, 0] if self.is_flat else result

    def compressed(self, values: Host) -> Host:
        return values if self.knee is None else np.arcsinh(values / self.knee)

    def in_units(self, amounts: Array, device: Any = None) -> Array:
        """From the network's units to the user's. The last axis has the columns of y."""
        device = device or device_of(amounts)
        if self.scale is not None:
            amounts = amounts * device.put(self.scale) + device.put(self.centre)
        if self.knee is not None:
            amounts = (device.xp.exp(amounts) - device.xp.exp(-amounts)) * device.put(self.knee / 2)
        if self.floored:
            has_floor = device.put(np.isin(np.arange(self.width), self.floored))
            amounts = device.xp.where(has_floor & (amounts < 0), 0.0, amounts)
        return amounts

    def best_guess(self, decoded: Array) -> Array:
        """Of several quantiles, the one nearest the median."""
        if not self.quantiles:
            return decoded
        return decoded[..., int(abs(np.subtract(self.quantiles, 0.5)).argmin())]

    def _class_numbers(self, raw: RawTargets, dtype: str) -> Host:
        classes, values = np.asarray(self.classes), raw.values
        numbers, unknown = np.empty(values.shape, dtype), np.empty(values.shape, bool)
        for start in range(0, len(values), _CHUNK):  # to keep int64 temporaries small
            part = slice(start, start + _CHUNK)
            are_whole = {classes.dtype.kind, values.dtype.kind} == {
                "i",
                "u",
            }  # would meet as floats
            sought = values[part].astype(classes.dtype) if are_whole else values[part]
            numbers[part] = found = np.searchsorted(classes[:-1], sought)
            unknown[part] = classes[found] != values[part]
        if unknown.any():
            raw.refuse(unknown, f"which is not among the classes {listed(classes.tolist())}.")
        return numbers


def _check_classes(classes: Host, rows: int) -> None:
    if len(classes) < 2:
        raise InputError(
            f"y has only one class, {classes.tolist()[0]!r}, so there is nothing to tell apart. "
            'Add rows of another, or pass task="regression" if it is an amount.'
        )
    if len(classes) > MOST_CLASSES:
        raise InputError(
            f"y has {len(classes):,} classes in {rows:,} rows; the limit is {MOST_CLASSES:,}. "
            'If it holds amounts, pass numbers and task="regression".'
        )
