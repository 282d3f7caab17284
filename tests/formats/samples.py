"""The jobs behind the stored files here. `python -m tests.formats.samples 4` writes format 4's.

Run it once, with the release that brings a format, and never again: its files stand for users'.
"""

import json
import pickle
import sys
import warnings

import numpy as np
import pandas as pd

import gpunn
from gpunn import nn
from gpunn import sklearn as estimators
from tests.helpers import DATA, ROOT, Snake

FOLDER = ROOT / "tests" / "formats"
ASKED = slice(None, None, 43)  # the rows whose predictions are kept
LAYERS = [
    nn.Embedding([5], 2),
    nn.Fourier(4),
    nn.Dense(6),
    nn.Residual(nn.LayerNorm(), nn.Dense(6, bias=False), nn.Activation("sine"), nn.Dropout(0.1)),
]


def tables():
    """A frame with every kind of column, its numbers alone, labels and amounts."""
    frame = pd.read_csv(DATA / "penguins.csv")
    rows, labels = np.arange(len(frame)), frame.pop("species")
    hours = pd.Timestamp("2007-11-01") + pd.to_timedelta(7 * rows, "h")
    frame = frame.assign(
        seen=hours.strftime("%d/%m/%Y"),
        weighed=hours.tz_localize("Asia/Tokyo"),
        waited=pd.to_timedelta(rows % 17, "min"),
        nest=[f"Nest {row % 43:02}" for row in rows + rows // 43],
        ring=pd.Categorical(np.array(["Red", "blue", "7.5"])[rows % 3]),
        tag=[f"tag {row}" for row in rows],
    )
    numbers = frame.iloc[:, 1:5].fillna(0).to_numpy() / [50, 20, 200, 4000]
    return frame, numbers, labels, frame["flipper_length_mm"].fillna(200) + 0.5


def jobs():
    """By name: a function that fits, and the table that the result predicts from."""
    frame, numbers, labels, amounts = tables()
    quick, mlp = {"hidden": (6, 5), "epochs": 8}, {"max_iter": 12, "random_state": 0}
    pair = np.c_[amounts, numbers[:, 0]]

    def chunks():
        estimator = estimators.MLPClassifier(6, random_state=0)
        for _ in range(3):
            estimator.partial_fit(numbers, labels, classes=np.unique(labels))
        return estimator

    return {
        "model": (lambda: gpunn.train(frame, labels, **quick), frame),
        "ensemble": (lambda: gpunn.train(frame, pair, members=3, **quick), frame),
        "plain": (
            lambda: gpunn.train(numbers, labels == "Adelie", recipe="plain", **quick),
            numbers,
        ),
        "classic": (lambda: gpunn.train(numbers, labels, recipe="classic", epochs=8), numbers),
        "own-activation": (
            lambda: gpunn.train(numbers, amounts, activation=Snake(), **quick),
            numbers,
        ),
        "MLPClassifier": (chunks, numbers),
        "MLPRegressor": (
            lambda: estimators.MLPRegressor(hidden_layer_sizes=6, early_stopping=True, **mlp).fit(
                numbers, numbers[:, 0]
            ),
            numbers,
        ),
        "TabularClassifier": (
            lambda: estimators.TabularClassifier(activation=gpunn.LeakyReLU(0.2), **quick).fit(
                frame, labels
            ),
            frame,
        ),
        "TabularRegressor": (
            lambda: estimators.TabularRegressor(loss=gpunn.Huber(2), members=2, **quick).fit(
                frame, amounts
            ),
            frame,
        ),
    }


def later_jobs():
    """What format 1 had no place for. Format 2 has only the quantiles."""
    frame, numbers, labels, amounts = tables()
    quantiles = {"loss": gpunn.Quantile([0.2, 0.8]), "hidden": 6, "members": 2, "epochs": 8}
    ids = np.c_[np.arange(len(numbers)) % 5, numbers]
    return {
        "quantiles": (lambda: gpunn.train(frame, 1.2**amounts, **quantiles), frame),
        "layers": (lambda: gpunn.train(ids, labels, layers=LAYERS, recipe="smooth", epochs=8), ids),
        "line": (lambda: gpunn.train(frame, amounts, recipe="linear", members=2), frame),
    }


def new_learner():
    return nn.Learner(
        nn.Sequential(*LAYERS[1:], nn.Dense(1)), tables()[1], weight_decay=0.1, seed=0
    )


def three_losses(learner):
    """Later losses match only if the optimizer's state and the dropout's stream were kept too."""
    _, numbers, _, amounts = tables()
    return [float(learner.step(numbers, amounts.to_numpy() / 200)) for _ in range(3)]


def resumable(path, **options):
    _, numbers, labels, _ = tables()
    return gpunn.train(numbers, labels, hidden=6, members=2, epochs=6, checkpoint=path, **options)


def answers(fitted, table):
    """All that a user could have seen of a model or an estimator, as JSON would hold it."""
    seen = {"predict": fitted.predict(table[ASKED]).tolist()}
    model = getattr(fitted, "model_", fitted)
    if isinstance(model, gpunn.Model):
        seen |= {"histories": [member.history for member in model.members]}
        seen |= {"best_epoch": model.best_epoch, "engine": model.engine, "task": model.task}
        if model.fitted.intervals:
            seen["intervals"] = np.array(model.predict_interval(table[ASKED])).tolist()
    else:
        seen |= {"loss_curve_": list(fitted.loss_curve_), "n_iter_": fitted.n_iter_}
    if getattr(fitted, "classes_", getattr(fitted, "classes", None)) is not None:
        seen["predict_proba"] = fitted.predict_proba(table[ASKED]).tolist()
    if isinstance(fitted, estimators.MLPClassifier):  # so its optimizer's state was kept too
        seen["one epoch on"] = fitted.partial_fit(table, tables()[2]).coefs_[0].tolist()
    return seen


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    version, expected = sys.argv[1], {}
    for name, (fit, table) in (jobs() | later_jobs()).items():
        fitted = fit()
        (FOLDER / f"{version}-{name}.pickle").write_bytes(pickle.dumps(fitted))
        if isinstance(fitted, gpunn.Model):
            fitted.save(FOLDER / f"{version}-{name}.model")
        expected[name] = answers(fitted, table)
    stopped = resumable(FOLDER / f"{version}.checkpoint", callback=lambda epoch: epoch.number == 3)
    expected["checkpoint"] = {
        "so far": stopped.history["loss"],
        "whole": resumable(None).history["loss"],
    }
    three_losses(learner := new_learner())
    learner.save(FOLDER / f"{version}.learner")
    (FOLDER / f"{version}.learner-pickle").write_bytes(pickle.dumps(learner))
    expected["learner"] = three_losses(learner)
    (FOLDER / f"{version}-answers.json").write_text(json.dumps(expected) + "\n")
