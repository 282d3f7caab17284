"""The jobs behind the stored files here. `python -m tests.formats.samples 3` writes format 3's.

Run it once, with the release that brings a format, and never again: its files stand for users'.
"""

import json
import pickle
import sys
import warnings

import numpy as np
import pandas as pd

import gpunn
from gpunn import sklearn as estimators
from tests.helpers import DATA, ROOT, Snake

FOLDER = ROOT / "tests" / "formats"
ASKED = slice(None, None, 43)  # the rows whose predictions are kept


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
    """What format 1 had no place for."""
    frame, _, _, amounts = tables()
    quantiles = {"loss": gpunn.Quantile([0.2, 0.8]), "hidden": 6, "members": 2, "epochs": 8}
    return {"quantiles": (lambda: gpunn.train(frame, 1.2**amounts, **quantiles), frame)}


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
    (FOLDER / f"{version}-answers.json").write_text(json.dumps(expected) + "\n")
