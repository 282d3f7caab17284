"""A table with every kind of column and input, and every kind of target for it."""

import numpy as np
import pandas as pd

import gpunn

QUICK = {"hidden": 8, "epochs": 6}


def mixed(rows=2400, seed=0):
    rng, fixed = np.random.default_rng(seed), np.random.default_rng(99)
    X = pd.DataFrame(
        {
            "size": rng.normal(50, 10, rows),
            "income": rng.lognormal(0, 2, rows),  # a long tail
            "gappy": np.where(rng.random(rows) < 0.2, np.nan, rng.normal(size=rows)),
            "coded": np.where(rng.random(rows) < 0.1, -999, rng.normal(size=rows)),
            "shelf": rng.integers(20, size=rows).astype(float),  # acts as a level
            "flag": rng.random(rows) < 0.5,
            "when": pd.Timestamp("2020-01-01")
            + pd.to_timedelta(rng.integers(10**8, size=rows), "s"),
            "colour": rng.choice(["Red", "green", "Sky blue", None], rows),
            "side": rng.choice(["left", "right"], rows),
            "town": [f"Town {n}" for n in rng.integers(60, size=rows)],
        }
    )
    signal = X["size"] / 10 + np.sin(X["gappy"].fillna(0)) + (X["colour"] == "Red")
    signal += fixed.normal(size=20)[X["shelf"].astype(int)] + X["when"].dt.day_of_week / 3
    return X, signal.to_numpy(float) + rng.normal(0, 0.3, rows)


def labels(amounts):
    return np.array(["low", "middle", "high"])[np.digitize(amounts, [6, 7])]


# By name: y from the amounts, and train's options.
TASKS = {
    "amounts": (lambda a: 1000 * a, {}),
    "two amounts": (lambda a: np.c_[a, -3 * a], {"members": 2}),
    "decades": (lambda a: 10 ** (a - 6), {"loss": "squared"}),
    "tweedie": (lambda a: np.maximum(a - 6, 0), {"loss": gpunn.Tweedie(), "members": 2}),
    "quantiles": (lambda a: a, {"loss": gpunn.Quantile([0.48, 0.5, 0.52]), "recipe": "smooth"}),
    "quantiles of two": (lambda a: np.c_[a, 5 * a], {"loss": gpunn.Quantile([0.2, 0.8])}),
    "quantiles of decades": (lambda a: 10 ** (a - 6), {"loss": "quantile"}),
    "labels": (labels, {"members": 3}),
    "booleans": (lambda a: a > 6, {"loss": "binary_cross_entropy"}),
    "long labels": (lambda a: 2**60 + (a > 6), {"task": "classification"}),
    "one-hot": (lambda a: np.eye(3, dtype=int)[np.digitize(a, [6, 7])], {}),
    "one against the rest": (labels, {"loss": "binary_cross_entropy"}),
    "labels by squares": (labels, {"loss": "squared"}),
    "multilabel": (lambda a: np.c_[a > 6, a > 7], {"members": 2}),
}
