"""gpunn, CatBoost and LightGBM at their defaults, on public tables, in one run.

pip install catboost lightgbm, and the tables that public_tables.py names
python examples/benchmarks/accuracy.py [--tune] [table ...]

The loss is the log-loss, or the RMSE over the target's standard deviation. A run of every table
rewrites results/accuracy.csv, from which the manual's picture is drawn.
"""

import argparse
import time
from pathlib import Path

import catboost
import lightgbm
import numpy as np
import pandas as pd
from public_tables import SEEN, UNSEEN

import gpunn

SMALL_TABLE = 3000  # rows to train on; so few get three splits, and more get one


def fit_catboost(X, y, task):
    kind = catboost.CatBoostRegressor if task == "regression" else catboost.CatBoostClassifier
    categories = list(X.select_dtypes("category"))
    return kind(cat_features=categories, verbose=0, allow_writing_files=False).fit(X, y)


def fit_lightgbm(X, y, task):
    kind = lightgbm.LGBMRegressor if task == "regression" else lightgbm.LGBMClassifier
    return kind(verbose=-1).fit(X, y)


def loss_and_seconds(fit, task, X, y, X_test, y_test):
    start = time.perf_counter()
    model = fit(X, y, task=task)
    seconds = time.perf_counter() - start
    if task == "regression":
        return np.sqrt(np.mean((model.predict(X_test) - y_test) ** 2)) / y_test.std(), seconds
    is_true = y_test[:, None] == np.unique(y)  # all three sort their classes
    likelihoods = (model.predict_proba(X_test) * is_true).sum(axis=1)
    return -np.log(likelihoods.clip(1e-7)).mean(), seconds


def measure(table, contenders):
    splits = [table.split(0)]
    splits += [table.split(seed) for seed in (1, 2) if len(splits[0][0]) < SMALL_TABLE]
    figures = {}
    for name, fit in contenders.items():
        each = [loss_and_seconds(fit, table.task, *split) for split in splits]
        figures["loss", name], figures["seconds", name] = np.mean(each, axis=0)
    return figures


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tune", action="store_true", help="compare tune with train instead")
parser.add_argument("tables", nargs="*")
arguments = parser.parse_args()
contenders = {"CatBoost": fit_catboost, "gpunn": gpunn.train, "LightGBM": fit_lightgbm}
if arguments.tune:
    contenders = {"train": gpunn.train, "tune": gpunn.tune}
reference, every = next(iter(contenders)), []
for title, tables in ("Seen", SEEN), ("Unseen", UNSEEN):
    names = [name for name in tables if name in (arguments.tables or tables)]
    if names:
        results = pd.DataFrame({name: measure(tables[name], contenders) for name in names}).T
        every.append(results)
        for figure in "loss", "seconds":
            ratios = results[figure].div(results[figure, reference], axis=0)
            ratios[reference] = results[figure, reference]
            ratios.loc["geometric mean"] = np.exp(np.log(ratios).mean())
            print(f"{title}: {reference}'s {figure}, and the others' over it")
            print(ratios.round(3), end="\n\n", flush=True)
if not (arguments.tune or arguments.tables):
    path = Path(__file__).parent / "results" / "accuracy.csv"
    pd.concat(every).to_csv(path, float_format="%.4g")
