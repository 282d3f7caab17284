"""How good predictions are, beside a constant guess, as lines and a confusion matrix."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from gpunn.backend.device import CPU, Host
from gpunn.cli.terminal import literal
from gpunn.model import Model
from gpunn.network import metrics
from gpunn.tables.raw_targets import RawTargets
from gpunn.tables.targets import Targets

_MOST_CLASSES_SHOWN = 10  # A larger confusion matrix would not fit on the screen.
_MOST_CLASSES_RANKED = 30  # AUC keeps every row's probability for each of these.
_CHUNK_CELLS = 2**22  # Every row's probability for every class may not fit in memory at once.

Part = tuple[Any, Model]  # some rows, as numbers or a slice, and the model to try on them


@dataclass(frozen=True)
class _Classified:
    truth: Host  # class numbers, or rows of 0 and 1 for several labels
    predicted: Host  # in the same form
    likelihood: Host  # the probability that the model gave to the truth
    auc: float


def report(X: Any, y: Any, parts: list[Part], title: str) -> None:
    truth = np.concatenate(
        [truths(model.fitted.targets, X.iloc[rows], y.iloc[rows]) for rows, model in parts]
    )
    _, model = parts[0]
    if model.task == "regression":
        _print_lines(_regression_lines(X, truth, parts, title))
        return
    results = _classify(X, truth, parts)
    _print_lines(_class_lines(results, title))
    if model.task == "classification" and model.classes is not None:
        is_small = len(model.classes) <= _MOST_CLASSES_SHOWN
        tabulate = _confusion_matrix if is_small else _commonest_mistakes
        Console().print(tabulate(model.classes, results.truth[:, 0], results.predicted[:, 0]))


def truths(targets: Targets, X: Any, y: Any) -> Host:
    """Return `y` as amounts, class numbers or rows of 0 and 1, according to the task."""
    raw = RawTargets.of(y, X, len(X))
    if targets.task == "regression":
        return targets.aligned(raw).astype(np.float64)
    return targets.encode(raw, "float32" if targets.task == "multilabel" else "int32")


def _print_lines(lines: list[str]) -> None:
    for line in lines:
        Console(soft_wrap=True).print(literal(line))


def _regression_lines(X: Any, truth: Host, parts: list[Part], title: str) -> list[str]:
    _, first_model = parts[0]
    targets = first_model.fitted.targets
    predicted = np.concatenate([model.predict(X.iloc[rows]) for rows, model in parts])
    predicted = predicted.reshape(*truth.shape, -1).astype(float)  # (rows, targets, quantiles or 1)
    lines = []
    for index, name in enumerate(targets.names or range(targets.width)):
        is_known = ~np.isnan(truth[:, index])
        if not is_known.any():
            continue
        y = truth[is_known, index, None]
        outputs = predicted[is_known, index]
        guess = targets.best_guess(outputs).reshape(y.shape)
        mean = np.full_like(y, y.mean())
        r2 = "undefined"
        if np.ptp(y):
            r2 = f"{metrics.r_squared(guess, y, np.ones_like(y), CPU.xp):.4f}"
        which = f" of {name}" if targets.width > 1 else ""
        lines.append(f"{title} R2{which} {r2}, {_errors(guess, y)} ({len(y):,} rows)")
        lines.append(f"A constant guess, the mean: R2 0, {_errors(mean, y)}")
        for quantile, share in zip(targets.quantiles, (y <= outputs).mean(axis=0)):
            lines.append(f"At or below the {quantile:g} quantile{which}: {share:.1%} of rows")
    return lines


def _errors(predicted: Host, y: Host) -> str:
    scale = max(abs(y).max(), 1e-300)  # In these units, no square overflows.
    rmse = metrics.squared_error(predicted / scale, y / scale, CPU.xp).mean() ** 0.5 * scale
    mae = metrics.absolute_error(predicted, y, CPU.xp).mean()
    return f"RMSE {rmse:.5g}, MAE {mae:.5g}"


def _classify(X: Any, truth: Host, parts: list[Part]) -> _Classified:
    _, model = parts[0]
    is_multilabel = model.task == "multilabel"
    class_sizes = np.nansum(truth, axis=0) if is_multilabel else np.bincount(truth[:, 0])
    ranked = np.argsort(-class_sizes, kind="stable")[:_MOST_CLASSES_RANKED]
    predicted, likelihood, scores = [], [], []
    start = 0
    for probabilities in _probabilities_by_chunk(X, parts):
        true = truth[start : start + len(probabilities)]
        start += len(probabilities)
        if is_multilabel:
            predicted.append(probabilities > 0.5)
            likelihood.append(np.where(true == 1, probabilities, 1 - probabilities))
        else:
            predicted.append(probabilities.argmax(axis=1, keepdims=True))
            likelihood.append(np.take_along_axis(probabilities, true, axis=1))
        scores.append(probabilities[:, ranked])
    is_in_class = truth[:, ranked] if is_multilabel else truth == ranked
    auc = metrics.auc(np.concatenate(scores), is_in_class, np.ones((len(truth), 1)), CPU.xp)
    return _Classified(truth, np.concatenate(predicted), np.concatenate(likelihood), auc)


def _probabilities_by_chunk(X: Any, parts: list[Part]) -> Iterator[Host]:
    for rows, model in parts:
        size = max(1, _CHUNK_CELLS // (np.asarray(model.classes).size + X.shape[1]))
        numbers = np.arange(len(X))[rows]
        for start in range(0, len(numbers), size):
            yield model.predict_proba(X.iloc[numbers[start : start + size]])


def _class_lines(results: _Classified, title: str) -> list[str]:
    truth = results.truth
    is_known = ~np.isnan(truth)

    def log_loss(likelihood: Host) -> float:
        mean = metrics.log_loss(likelihood[is_known][:, None], CPU.xp).mean()
        return float(abs(mean))  # A perfect score would print as -0.

    def are_right(predicted: Host) -> Host:
        """Return whether all of a row's known labels are right, for each row that has any."""
        is_right = ((predicted == truth) | ~is_known).all(axis=1)
        return np.asarray(is_right[is_known.any(axis=1)])

    right = are_right(results.predicted)
    commonest, shares = _constant_guess(truth, is_known)
    constant_accuracy = are_right(commonest).mean()
    return [
        f"{title} accuracy {right.mean():.4f} ({right.sum():,} of {len(right):,}), "
        f"log-loss {log_loss(results.likelihood):.4f}, AUC {results.auc:.4f}",
        f"A constant guess: accuracy {constant_accuracy:.4f}, log-loss {log_loss(shares):.4f}, "
        "AUC 0.5",
    ]


def _constant_guess(truth: Host, is_known: Host) -> tuple[Host, Host]:
    """Return the commonest row of labels, and the share that each label has of its column."""
    labels = np.where(is_known, truth + 1, 0).astype(np.intp)  # Here 0 stands for missing.
    shares = [np.bincount(column)[column] / max(1, np.count_nonzero(column)) for column in labels.T]
    rows, counts = np.unique(labels, axis=0, return_counts=True)
    return rows[counts.argmax()] - 1, np.stack(shares, axis=1)


def _confusion_matrix(classes: Host, truth: Host, predicted: Host) -> Table:
    matrix = np.zeros((len(classes), len(classes)), int)
    np.add.at(matrix, (truth, predicted), 1)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column("true \\ predicted", overflow="fold")
    for label in classes:
        table.add_column(literal(label), justify="right", overflow="fold")
    for label, row in zip(classes, matrix):
        table.add_row(literal(label), *map(str, row))
    return table


def _commonest_mistakes(classes: Host, truth: Host, predicted: Host) -> Table:
    is_wrong = truth != predicted
    counts = Counter(zip(truth[is_wrong].tolist(), predicted[is_wrong].tolist()))
    commonest = sorted(counts, key=lambda pair: (counts[pair], pair), reverse=True)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for name in "true", "predicted", "rows":
        table.add_column(name, overflow="fold")
    for true, guessed in commonest[:_MOST_CLASSES_SHOWN]:
        table.add_row(literal(classes[true]), literal(classes[guessed]), str(counts[true, guessed]))
    return table
