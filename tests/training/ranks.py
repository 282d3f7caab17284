"""Run by test_mpi.py under mpiexec. Each rank writes what happened to it in each scenario."""

import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from mpi4py import MPI

import gpunn
from tests.cuda import emulator
from tests.helpers import assert_same_training, blobs, curve, flat
from tests.nn.parts import EVERY_LAYER, rows_with_ids

emulator.install()
comm = MPI.COMM_WORLD
rank = comm.Get_rank()
share = slice(*[0, 7, 90, 150][rank : rank + 2])
X, y = blobs(150)
X, y = X[np.argsort(y)], np.sort(y)  # so each share lacks a class
SMALL = {"hidden": 8, "epochs": 5, "dtype": "float64", "comm": comm}


def matches_one_process(X, y, **options):
    options = SMALL | {"batch_size": 150, "validation": 0} | options
    model = gpunn.train(X[share], y[share], seed=rank, **options)
    assert_same_training(model, gpunn.train(X, y, **options | {"comm": None}))
    return f"{model.engine} on {model.device}"


def eager():
    return matches_one_process(X, y, recipe="plain", class_weight="balanced", engine="eager")


def compiled():
    return matches_one_process(*curve(150), dropout=0.2, members=2, engine="compiled")


def any_layers():
    options = {"hidden": None, "layers": EVERY_LAYER, "recipe": "smooth", "engine": "compiled"}
    return matches_one_process(*rows_with_ids(150), **options)


def frames():
    colour = pd.Categorical(np.array(["red", "green", "blue"])[y])
    return matches_one_process(pd.DataFrame(X).assign(colour=colour), y.astype(str))


def own_gpus():
    with emulator.switched_on() as machine:
        result = matches_one_process(X, y, device="cuda", engine="eager")
    return f"{result}, with {sorted(machine.contexts)} open"


def small_batches():
    def stop(epoch):
        return epoch.number == 4

    options = {"batch_size": 10, "callback": stop if rank == 1 else None}
    model = gpunn.train(X[share], y[share], **SMALL | options)
    return [flat(model).tolist(), model.history, model.score(X, y) > 0.9]


def resumed():
    options = SMALL | {"batch_size": 40, "metric": "auc"}
    saved = options | {"checkpoint": Path(sys.argv[1], "run.state")}
    gpunn.train(X[share], y[share], callback=lambda epoch: epoch.number == 2, **saved)
    found, expected = (gpunn.train(X[share], y[share], **own) for own in (saved, options))
    return bool((flat(found) == flat(expected)).all())


def raced():
    X, y = curve(150)
    with mock.patch("gpunn.auto.recipes._epochs", lambda rows: 24):  # Each step costs exchanges.
        model = gpunn.train(X[share], y[share], comm=comm)
    return [model.recipe, flat(model).tolist(), model.score(*curve(seed=1)) > 0.9]


def shared_levels():
    """No rank sees a level three times, and one's rows are a single group."""
    levels = pd.DataFrame({"level": [f"l{i}" for i in range(120)]}).iloc[: 120 if rank else 60]
    effect = np.sin(np.arange(len(levels)) * 2.0) + rank / 100
    model = gpunn.train(levels, effect, groups=[rank] * len(levels), members=3, **SMALL)
    (statistic,) = model.fitted.encoding.statistics
    return statistic.inputs.shape[1] - 1


def gaps_and_intervals():
    """Only one rank lacks any target."""
    X, y = curve(150)
    y = np.c_[y, np.where(np.arange(150) > 120, np.nan, -y)]
    model = gpunn.train(X[share], y[share], members=4, validation=0.25, **SMALL)
    return np.subtract(*model.predict_interval(X[:2])).tolist()


def one_row_in_a_sampled_race():
    X, y = (array[: 150 if rank else 1] for array in curve(150))
    with mock.patch("gpunn.auto.race._PILOT_ROWS", 200):
        return gpunn.train(X + rank / 100, y, comm=comm, patience=2, task="regression").task


def groups_on_one_rank():
    gpunn.train(X, y, groups=None if rank else np.arange(150), **SMALL)


def bad_cell():
    own = X[share].copy()
    own[3, 1] = np.inf if rank == 2 else 0
    gpunn.train(own, y[share], recipe="plain", **SMALL)


def late_failure():
    gpunn.train(
        X[share],
        y[share],
        callback=lambda e: 1 / (e.number + rank - 3) > 9,
        **SMALL | {"epochs": 1},
    )


def divergence():
    gpunn.train(X[share], X[share, 0], recipe="plain", optimizer="sgd", learning_rate=1e3, **SMALL)


def unlike_shares():
    """Only one rank says that y is categorical, and one has too few rows to hold any out."""
    rows = slice(0, 2) if rank == 0 else slice(None)
    labels = pd.Series(np.arange(150) % 40 + 5, dtype="category" if rank == 1 else int)
    return gpunn.train(
        X[rows], labels[rows], engine="compiled", **SMALL | {"epochs": 500, "patience": 1}
    ).task


def swapped_targets():
    gpunn.train(X, pd.DataFrame(X[:, :2], columns=["v", "u"] if rank else ["u", "v"]), **SMALL)


def different_options():
    gpunn.train(X[share], y[share], **SMALL | {"epochs": 3 + rank})


results = {}
for scenario in (
    *(eager, compiled, any_layers, frames, own_gpus, small_batches, unlike_shares, resumed),
    *(raced, shared_levels, gaps_and_intervals, one_row_in_a_sampled_race, groups_on_one_rank),
    *(bad_cell, late_failure, divergence, swapped_targets, different_options),
):
    try:
        results[scenario.__name__] = scenario()
    except Exception as error:
        results[scenario.__name__] = f"{type(error).__name__}: {error}"
Path(sys.argv[1], f"{rank}.json").write_text(json.dumps(results))
bad_cell()  # uncaught, so that the job itself must end
