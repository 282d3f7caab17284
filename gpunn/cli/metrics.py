"""How good predictions are, beside a constant guess, as lines and a confusion matrix."""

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

_MOST_CLASSES_SHOWN = 10
_MOST_CLASSES_RANKED = 30  # AUC keeps a probability for each of these, and each row
_CHUNK_CELLS = 2**22

Part = tuple[Any, Model]  # some rows, as numbers or a slice, and the model to try on them


@dataclass(frozen=True)
class _Classified:
    truth: Host  # class numbers, or 0/1 rows
    predicted: Host  # the same
    likelihood: Host  # of the truth
    auc: float


def report(X: Any, y: Any, parts: list[Part], title: str) -> None:
    model = parts[0][1]
    each = [truths(own.fitted.targets, X.iloc[rows], y.iloc[rows]) for rows, own in parts]
    truth = np.concatenate(each)
    if model.task == "regression":
        lines = _regression_lines(X, truth, parts, title)
    else:
        results = _classify(X, truth, parts)
        lines = _class_lines(results, title)
    for line in lines:
        Console(soft_wrap=True).print(literal(line))
    if model.task == "classification" and model.classes is not None:
        Console().print(_confusion(model.classes, results.truth[:, 0], results.predicted[:, 0]))


def truths(targets: Targets, X: Any, y: Any) -> Host:
    """Numbers, class numbers or 0/1 rows."""
    raw = RawTargets.of(y, X, len(X))
    if targets.task == "regression":
        return targets.aligned(raw).astype(np.float64)
    return targets.encode(raw, "float32" if targets.task == "multilabel" else "int32")


def _regression_lines(X: Any, truth: Host, parts: list[Part], title: str) -> list[str]:
    def figures(p: Host, y: Host) -> str:
        size = max(abs(y).max(), 1e-300)  # in these units, every square fits
        rmse = metrics.squared_error(p / size, y / size, CPU.xp).mean() ** 0.5 * size
        return f"RMSE {rmse:.5g}, MAE {metrics.absolute_error(p, y, CPU.xp).mean():.5g}"

    each = [model.predict(X.iloc[rows]) for rows, model in parts]
    targets, lines = parts[0][1].fitted.targets, []
    predicted = np.concatenate(each).reshape(*truth.shape, -1).astype(float)
    for index, name in enumerate(targets.names or range(targets.width)):
        is_known = ~np.isnan(truth[:, index])
        columns, y = predicted[is_known, index], truth[is_known, index, None]
        which, explained = f" of {name}" if targets.width > 1 else "", "undefined"
        if not len(y):
            continue
        p = targets.best_guess(columns).reshape(y.shape)
        if np.ptp(y):
            explained = f"{metrics.r_squared(p, y, np.ones_like(y), CPU.xp):.4f}"
        lines.append(f"{title} R2{which} {explained}, {figures(p, y)} ({len(y):,} rows)")
        lines.append(f"A constant guess, the mean: R2 0, {figures(np.full_like(y, y.mean()), y)}")
        for level, share in zip(targets.quantiles, (y <= columns).mean(axis=0)):
            lines.append(f"At or below the {level:g} quantile{which}: {share:.1%} of rows")
    return lines


def _classify(X: Any, truth: Host, parts: list[Part]) -> _Classified:
    """A chunk of rows at a time, since every row's probabilities may not fit in memory."""
    model, done = parts[0][1], 0
    is_multilabel = model.task == "multilabel"
    sizes = np.nansum(truth, axis=0) if is_multilabel else np.bincount(truth[:, 0])
    ranked = np.argsort(-sizes, kind="stable")[:_MOST_CLASSES_RANKED]
    size, chunks = max(1, _CHUNK_CELLS // (np.asarray(model.classes).size + X.shape[1])), []
    for rows, model in parts:
        numbers = np.arange(len(X))[rows]
        for chunk in np.split(numbers, range(size, len(numbers), size)):
            p = model.predict_proba(X.iloc[chunk])
            true, done = truth[done : done + len(p)], done + len(p)
            if is_multilabel:
                chunks.append((p > 0.5, np.where(true == 1, p, 1 - p), p[:, ranked]))
            else:
                best = p.argmax(axis=1, keepdims=True)
                chunks.append((best, np.take_along_axis(p, true, axis=1), p[:, ranked]))
    predicted, likelihood, scores = map(np.concatenate, zip(*chunks))
    is_in = truth[:, ranked] if is_multilabel else truth == ranked
    auc = metrics.auc(scores, is_in, np.ones((len(truth), 1)), CPU.xp)
    return _Classified(truth, predicted, likelihood, auc)


def _class_lines(results: _Classified, title: str) -> list[str]:
    truth, is_known = results.truth, ~np.isnan(results.truth)

    def log_loss(likelihood: Host) -> float:
        return float(abs(metrics.log_loss(likelihood[is_known][:, None], CPU.xp).mean()))

    def are_right(predicted: Host) -> Host:
        return np.asarray(((predicted == truth) | ~is_known).all(axis=1)[is_known.any(axis=1)])

    labels = np.where(is_known, truth + 1, 0).astype(np.intp)  # 0 is missing
    shares = np.stack([np.bincount(c)[c] / max(1, np.count_nonzero(c)) for c in labels.T], axis=1)
    answers, counts = np.unique(labels, axis=0, return_counts=True)
    right, commonest = are_right(results.predicted), are_right(answers[counts.argmax()] - 1).mean()
    return [
        f"{title} accuracy {right.mean():.4f} ({right.sum():,} of {len(right):,}), "
        f"log-loss {log_loss(results.likelihood):.4f}, AUC {results.auc:.4f}",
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
