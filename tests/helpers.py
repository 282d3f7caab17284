import importlib
import os
from pathlib import Path

import numpy as np
import pytest

import gpunn

ROOT = Path(__file__).parent.parent
DATA = ROOT / "examples" / "data"


def shared(name):
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"../shared/{name} is not here")
    return path


def needed(module):
    """A library too large for the dev extra. CI installs it, and must not skip its tests."""
    is_required = os.environ.get("GPUNN_TEST_FRAMEWORKS")
    return importlib.import_module(module) if is_required else pytest.importorskip(module)


def blobs(rows=300, inputs=5, classes=3, seed=0):
    """Well-separated classes; another seed gives new rows of the same classes."""
    y = np.arange(rows) % classes
    centres = np.random.default_rng(99).normal(scale=2.5, size=(classes, inputs))
    return centres[y] + np.random.default_rng(seed).normal(size=(rows, inputs)), y


def curve(rows=300, inputs=4, seed=0):
    X = np.random.default_rng(seed).normal(size=(rows, inputs))
    return X, np.sin(X[:, 0]) + 0.5 * X[:, 1]


def flat(model):
    arrays = [array for member in model.members for array in member.parameters.values()]
    return np.concatenate(arrays, axis=None)


def assert_same_training(found, expected):
    """Equal to rounding: weights to within a share of their norm, and every epoch's loss."""
    tolerance = 1e-9 if flat(expected).dtype == np.float64 else 2e-4
    assert flat(found).dtype == flat(expected).dtype
    assert np.linalg.norm(flat(found) - flat(expected)) <= tolerance * np.linalg.norm(
        flat(expected)
    )
    for name, values in expected.history.items():
        np.testing.assert_allclose(found.history[name], values, rtol=tolerance, err_msg=name)


def assert_same_change(found, expected, X, y, **options):
    """Two short runs have nearly the same weights, right or wrong, so compare how they moved."""
    still = {"learning_rate": 1e-30, "epochs": 1, "device": "cpu", "engine": "eager"}
    start = flat(gpunn.train(X, y, **options | still))
    change = flat(expected) - start
    tolerance = 1e-8 if start.dtype == np.float64 else 0.01
    assert np.linalg.norm(flat(found) - start - change) < tolerance * np.linalg.norm(change)


def blurred(X):
    """Each value of a table with no ties, moved a third of the way to its nearest neighbour."""
    distances = np.nan_to_num(X[None] - X[:, None], nan=np.inf)
    distances[distances == 0] = np.inf
    return X + np.take_along_axis(distances, abs(distances).argmin(axis=1)[:, None], 1)[:, 0] / 3


class Snake:
    """A user's activation, z + sin²(z), whose slope cannot be had from its value."""

    def value(self, z, xp):
        return z + xp.sin(z) ** 2

    def slope(self, z, a, xp):
        return 1 + 2 * xp.sin(z) * xp.cos(z)


def targets_for(kind, rows, outputs, rng):
    """(y, options) for each kind of target and loss."""
    labels = np.arange(rows) % max(2, outputs)
    if kind in ("classes", "smoothed"):
        loss = {"loss": gpunn.CrossEntropy(0.1)} if kind == "smoothed" else {}
        return labels, {"task": "classification", **loss}
    if kind == "multilabel":
        loss = gpunn.BinaryCrossEntropy(0.05)
        return rng.integers(2, size=(rows, outputs)), {"task": "multilabel", "loss": loss}
    return rng.random((rows, outputs)), {"task": "regression", "loss": kind}


TARGET_KINDS = ["classes", "smoothed", "multilabel", "squared", "absolute", "huber", "poisson"]
