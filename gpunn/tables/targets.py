"""What is to be predicted, and how it is converted between the user's form and the network's."""

from dataclasses import dataclass, field, replace

import numpy as np

from gpunn.backend.device import CPU, Host, device_of, to_host
from gpunn.errors import InputError
from gpunn.interface import Array
from gpunn.tables.library import Library
from gpunn.tables.names import column_names, find_columns, goes_by_name, listed, numbered
from gpunn.tables.raw_targets import RawTargets
from gpunn.tables.spelling import Spelling
from gpunn.tables.tasks import Task, infer_task

MOST_CLASSES = 2**16
_CHUNK_ROWS = 2**20  # labels are looked up this many at a time, to keep temporaries small


@dataclass(frozen=True)
class Targets:
    """The form of `y`. The names of these fields are keys in a model's file."""

    task: Task
    width: int  # the number of columns of y; for classification, several columns are one-hot
    is_flat: bool  # whether y was a vector
    dtype: str  # y's dtype, or "str" for text
    names: list[str] | None
    classes: Host | None = None
    centre: Host | None = None  # the network learns (y - centre) / scale
    scale: Host | None = None
    spellings: list[Spelling] = field(default_factory=list)  # how a file wrote each target column
    spans_decades: list[int] = field(default_factory=list)  # columns that suit a logarithmic scale
    floored: list[int] = field(default_factory=list)  # columns that are never predicted below 0
    quantiles: list[float] = field(default_factory=list)  # each level has an output per column
    knee: Host | None = None  # if this is set, asinh(y / knee) is learned in place of y

    @classmethod
    def fit(cls, raw: RawTargets, task: Task | None) -> "Targets":
        """Work out the task and the classes. A regression's scale is fitted later."""
        values = raw.values
        rows, width = values.shape
        names = column_names(raw.source)
        task = task or infer_task(raw)
        if raw.is_text and (width > 1 or task != "classification"):
            raise InputError(
                "y holds text, which only a single column of class labels can. Pass numbers, or "
                "train one model for each column."
            )
        is_empty = raw.gaps.all(axis=0)
        if is_empty.any():
            index = int(is_empty.argmax())
            column = names[index] if names else index
            raise InputError(f"y's column {column!r} is missing in every row. Drop it.")

        if task == "regression":
            classes = None
        elif task == "classification" and width == 1:
            classes = np.unique(values)
            _check_classes(classes, rows)
        else:  # each column stands for a class
            classes = np.array(names) if names else np.arange(width)
        dtype = "str" if raw.is_text else values.dtype.name
        return cls(task, width, raw.is_flat, dtype, raw.names, classes)

    @property
    def outputs(self) -> int:
        """How many numbers are predicted for a row."""
        if self.classes is None:
            return self.width * max(1, len(self.quantiles))
        return len(self.classes)

    def aligned(self, raw: RawTargets) -> Host:
        """Return the values of `raw` in training's column order, after checking their form."""
        values = raw.values
        if raw.names and len(raw.names) > 1 and goes_by_name(self.names, raw.names):
            values = values[:, find_columns(self.names or numbered(self.width), raw.names, "y")]
        if values.shape[1] != self.width:
            raise InputError(f"y has {values.shape[1]} columns, but the model has {self.width}.")
        if raw.is_text != (self.dtype == "str"):
            expected, found = ("numbers", "text") if raw.is_text else ("text", "numbers")
            raise InputError(f"The model's targets are {expected}, but y holds {found}.")
        return values

    # From the user's form to the network's

    def encode(self, raw: RawTargets, dtype: str) -> Host:
        """Return rows of scaled numbers, a column of class numbers, or multilabel rows."""
        raw = replace(raw, values=self.aligned(raw))
        if self.task == "regression":
            return self._scaled(raw, dtype)
        if self.task == "classification" and self.width == 1:
            return self._class_numbers(raw, dtype)

        values = raw.values
        is_bad = (values != 0) & (values != 1) & ~raw.gaps
        raw.refuse(is_bad, "but these targets must each be 0 or 1.")
        if self.task == "multilabel":
            return np.ascontiguousarray(values, dtype)
        raw.refuse(raw.gaps, 'missing from a one-hot row. Drop the row, or pass task="multilabel".')
        is_not_one_hot = values.sum(axis=1, keepdims=True) != 1
        raw.refuse(is_not_one_hot, 'in a row without exactly one 1. Is it task="multilabel"?')
        return np.asarray(values.argmax(axis=1)[:, None], dtype)

    def compressed(self, values: Host) -> Host:
        """Put targets on the logarithmic scale that `knee` sets, if there is one."""
        return values if self.knee is None else np.arcsinh(values / self.knee)

    def _scaled(self, raw: RawTargets, dtype: str) -> Host:
        values = raw.values
        with np.errstate(over="ignore"):
            if self.scale is not None:
                values = (self.compressed(values) - self.centre) / self.scale
            scaled = np.ascontiguousarray(values, dtype)
        raw.refuse(np.isinf(scaled), f"which is too large for {dtype}. Scale it down.")
        return np.tile(scaled, len(self.quantiles)) if self.quantiles else scaled

    def _class_numbers(self, raw: RawTargets, dtype: str) -> Host:
        classes = np.asarray(self.classes)
        # NumPy would search signed integers for unsigned ones as floats, which lose digits.
        signs_differ = {classes.dtype.kind, raw.values.dtype.kind} == {"i", "u"}
        numbers = np.empty(raw.values.shape, dtype)
        is_unknown = np.empty(raw.values.shape, bool)
        for start in range(0, len(numbers), _CHUNK_ROWS):
            rows = slice(start, start + _CHUNK_ROWS)
            labels = raw.values[rows]
            sought = labels.astype(classes.dtype) if signs_differ else labels
            found = np.searchsorted(classes[:-1], sought)  # the slice keeps every result in range
            numbers[rows] = found
            is_unknown[rows] = classes[found] != labels
        if is_unknown.any():
            raw.refuse(is_unknown, f"which is not among the classes {listed(classes.tolist())}.")
        return numbers

    # From the network's form to the user's

    def decode(self, predicted: Array, library: Library | None = None) -> Array:
        """Convert class probabilities, or numbers in the network's units, to the form of y.

        `predict`, `forward` and the ONNX graph all end here. Without a `library`, the work is done
        where `predicted` lies, except that quantiles are sorted on the host.
        """
        if library is None:
            predicted = to_host(predicted) if self.quantiles else predicted
            library = device_of(predicted)
        if self.quantiles:
            return self._sorted_quantiles(predicted, library)
        if self.task == "regression":
            decoded = self.in_units(predicted, library)
        elif self.task == "multilabel":
            decoded = library.xp.astype(predicted > 0.5, self.dtype)
        else:
            decoded = self._likeliest_class(predicted, library)
        return decoded[:, 0] if self.is_flat else decoded

    def in_units(self, amounts: Array, library: Library | None = None) -> Array:
        """Convert from the network's units to the user's. The last axis has the columns of y."""
        library = library or device_of(amounts)
        xp, put = library.xp, library.put
        if self.scale is not None and self.centre is not None:
            amounts = amounts * put(self.scale) + put(self.centre)
        if self.knee is not None:  # this is knee * sinh, but onnxruntime has no sinh in float64
            amounts = (xp.exp(amounts) - xp.exp(-amounts)) * put(self.knee / 2)
        if self.floored:
            has_floor = put(np.isin(np.arange(self.width), self.floored))
            amounts = xp.where(has_floor & (amounts < 0), 0.0, amounts)
        return amounts

    def best_guess(self, decoded: Array) -> Array:
        """Reduce decoded quantiles to the one nearest the median. Other predictions are kept."""
        if not self.quantiles:
            return decoded
        distances = abs(np.subtract(self.quantiles, 0.5))
        return decoded[..., int(distances.argmin())]

    def _sorted_quantiles(self, predicted: Array, library: Library) -> Array:
        """Return (rows, columns, levels), or (rows, levels) if y has one column.

        Sorting keeps the quantiles from crossing, and never raises their loss.
        """
        xp = library.xp
        by_level = xp.reshape(predicted, (-1, len(self.quantiles), self.width))
        by_column = xp.matrix_transpose(self.in_units(by_level, library))
        in_order = xp.sort(by_column, axis=-1)
        return in_order[:, 0, :] if self.width == 1 else in_order

    def _likeliest_class(self, scores: Array, library: Library) -> Array:
        """Return a column of labels, or one-hot rows if y was one-hot."""
        xp = library.xp
        best = xp.argmax(scores, axis=1, keepdims=True)
        if self.width > 1:
            return xp.astype(best == xp.arange(self.width), self.dtype)
        classes = np.asarray(self.classes)
        if self.dtype == "str" and device_of(best) is not CPU:  # a GPU cannot hold text
            return classes[to_host(best)]
        return xp.take(library.put(classes), best, axis=0)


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
