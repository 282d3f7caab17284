"""How good predictions are, beside a constant guess, as lines and a confusion matrix."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table

from gpunn.arrays import Host
from gpunn.cli.terminal import literal
from gpunn.model import Model
from gpunn.tables.raw_targets import RawTargets

_MOST_CLASSES_SHOWN = 10
_MOST_CLASSES_RANKED = 30  # AUC keeps a probability for each of these, and each row
_CHUNK_CELLS = 2**23
_LEAST_LIKELY = 1e-15

Part = tuple[Model, Any, Any]  # a model, and rows X and y to try it on


@dataclass(frozen=True)
class _Classified:
    truth: Host  # class numbers, or 0/1 rows
    predicted: Host  # the same
    likelihood: Host  # of the truth
    aucs: list[float]


def report(parts: list[Part], title: str) -> None:
    model = parts[0][0]
    if model.task == "regression":
        lines = _regression_lines(parts, title)
    else:
        results = _classify(parts)
        lines = _class_lines(results, title)
    for line in lines:
        Console(soft_wrap=True).print(literal(line))
    if model.task == "classification" and model.classes is not None:
        Console().print(_confusion(model.classes, results.truth[:, 0], results.predicted[:, 0]))


def truths(model: Model, X: Any, y: Any) -> Host:
    """Numbers, class numbers or 0/1 rows."""
    targets, raw = model.fitted.targets, RawTargets.of(y, X, len(X))
    if model.task == "regression":
        return targets.aligned(raw).astype(np.float64)
    return targets.encode(raw, "int32")


def _regression_lines(parts: list[Part], title: str) -> list[str]:
    def figures(error: Host) -> str:
        return f"RMSE {np.hypot.reduce(error) / len(error) ** 0.5:.5g}, MAE {abs(error).mean():.5g}"

    truth = np.concatenate([truths(*part) for part in parts])
    predicted = np.concatenate([model.predict(X).reshape(len(X), -1) for model, X, _ in parts])
    names, lines = parts[0][0].fitted.targets.names or range(truth.shape[1]), []
    for name, true, error in zip(names, truth.T, (predicted - truth).T):
        which, spread = f" of {name}" if truth.shape[1] > 1 else "", true - true.mean()
        explained = "undefined"
        if np.ptp(true):
            explained = f"{1 - (np.hypot.reduce(error) / np.hypot.reduce(spread)) ** 2:.4f}"
        lines.append(f"{title} R2{which} {explained}, {figures(error)} ({len(true):,} rows)")
        lines.append(f"A constant guess, the mean: R2 0, {figures(spread)}")
    return lines


def _classify(parts: list[Part]) -> _Classified:
    """A chunk of rows at a time, since every row's probabilities may not fit in memory."""
    each = [truths(*part) for part in parts]
    truth, model = np.concatenate(each), parts[0][0]
    is_multilabel = model.task == "multilabel"
    sizes = truth.sum(axis=0) if is_multilabel else np.bincount(truth[:, 0])
    ranked = np.argsort(-sizes, kind="stable")[:_MOST_CLASSES_RANKED]
    size, chunks = max(1, _CHUNK_CELLS // np.asarray(model.classes).size), []
    for (model, X, _), own in zip(parts, each):
        for start in range(0, len(X), size):
            p, true = model.predict_proba(X.iloc[start : start + size]), own[start : start + size]
            if is_multilabel:
                chunks.append((p > 0.5, np.where(true == 1, p, 1 - p), p[:, ranked]))
            else:
                best = p.argmax(axis=1, keepdims=True)
                chunks.append((best, np.take_along_axis(p, true, axis=1), p[:, ranked]))
    predicted, likelihood, scores = map(np.concatenate, zip(*chunks))
    is_in = truth[:, ranked] == 1 if is_multilabel else truth == ranked
    aucs = [_auc(a, b) for a, b in zip(is_in.T, scores.T) if a.any() and not a.all()]
    return _Classified(truth, predicted, likelihood, aucs)


def _auc(is_in: Host, scores: Host) -> float:
    ranks, inside = pd.Series(scores).rank().to_numpy(), int(is_in.sum())
    return float((ranks[is_in].mean() - (inside + 1) / 2) / (len(ranks) - inside))


def _class_lines(results: _Classified, title: str) -> list[str]:
    def log_loss(likelihood: Host) -> float:
        return float(abs(np.log(np.maximum(likelihood, _LEAST_LIKELY)).mean()))

    truth = results.truth
    right = (results.predicted == truth).all(axis=1)
    auc = f"{np.mean(results.aucs):.4f}" if results.aucs else "undefined"
    shares = np.stack([np.bincount(column)[column] / len(column) for column in truth.T], axis=1)
    commonest = np.unique(truth, axis=0, return_counts=True)[1].max() / len(truth)
    return [
        f"{title} accuracy {right.mean():.4f} ({right.sum():,} of {len(right):,}), "
        f"log-loss {log_loss(results.likelihood):.4f}, AUC {auc}",
        f"A constant guess: accuracy {commonest:.4f}, log-loss {log_loss(shares):.4f}, AUC 0.5",
    ]


def _confusion(classes: Host, truth: Host, predicted: Host) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    pairs, counts = np.unique(np.stack([truth, predicted], axis=1), axis=0, return_counts=True)
    if len(classes) > _MOST_CLASSES_SHOWN:  # a matrix would not fit, so list its largest errors
        for name in "true", "predicted", "rows":
            table.add_column(name, overflow="fold")
        mistakes = [(n, a, b) for (a, b), n in zip(pairs.tolist(), counts.tolist()) if a != b]
        for count, a, b in sorted(mistakes, reverse=True)[:_MOST_CLASSES_SHOWN]:
            table.add_row(literal(classes[a]), literal(classes[b]), str(count))
        return table
    matrix = np.zeros((len(classes), len(classes)), int)
    matrix[pairs[:, 0], pairs[:, 1]] = counts
    table.add_column("true \\ predicted", overflow="fold")
    for label in classes:
        table.add_column(literal(label), justify="right", overflow="fold")
    for label, row in zip(classes, matrix):
        table.add_row(literal(label), *map(str, row))
    return table
