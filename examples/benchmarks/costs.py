"""What gpunn costs besides its steps: starting, sharing cores, predicting, and memory.

python examples/benchmarks/costs.py [measurement ...]      (needs scikit-learn, and Linux)
"""

import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import tracemalloc
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import psutil
import scipy.sparse

import gpunn
from gpunn.backend.device import Device
from gpunn.bench.compare import time_calls
from gpunn.bench.workloads import WORKLOADS
from gpunn.cli.files.request import Format, Wanted
from gpunn.cli.files.table import read_file
from gpunn.engines.threads import ThreadPool
from gpunn.training.trainer import Trainer

TABULAR = WORKLOADS["tabular"]
MB = 1e6
os.environ.setdefault("GPUNN_CACHE", "false")  # so that first calls include compiling
warnings.filterwarnings("ignore", "Stochastic Optimizer")


def warm(call, repeats=5):
    return statistics.median(time_calls(call, repeats)[1])


def in_fresh_processes(function, *arguments, copies=1):
    with ProcessPoolExecutor(copies, multiprocessing.get_context("spawn")) as pool:
        return [job.result() for job in [pool.submit(function, *arguments) for _ in range(copies)]]


def their_classifier(epochs, **settings):
    from sklearn.neural_network import MLPClassifier

    return MLPClassifier(max_iter=epochs, n_iter_no_change=np.inf, random_state=0, **settings)


def first_call(is_ours, rows, epochs):
    X, y = replace(TABULAR, rows=rows).data()
    theirs = None if is_ours else their_classifier(epochs)
    start = time.perf_counter()
    model = gpunn.train(X, y, recipe="plain", epochs=epochs) if is_ours else theirs.fit(X, y)
    return time.perf_counter() - start, getattr(model, "engine", None)


def starting():
    """The first call in a fresh process, compiling included."""
    for rows, epochs in (100, 10), (100, 200), (2000, 10), (2000, 60), (2000, 100), (20_000, 50):
        (ours, engine), (theirs, _) = (
            min(in_fresh_processes(first_call, is_ours, rows, epochs)[0] for _ in range(2))
            for is_ours in (True, False)
        )
        print(f"{rows} rows x {epochs}, {engine}: {ours:.4f} s, {ours / theirs:.2f} of theirs")


def first_and_later():
    X = np.random.default_rng(0).normal(size=(500, 10))
    y = np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] + np.random.default_rng(1).normal(0, 0.5, 500)
    first, later, _ = time_calls(partial(gpunn.train, X, y), 3)
    return first, statistics.median(later)


def caching():
    """A small default fit, in two processes that share a new cache folder. For Linux."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, XDG_CACHE_HOME=folder, GPUNN_CACHE="true"),
    ):
        for process in "first", "second":
            ((first, later),) = in_fresh_processes(first_and_later)
            print(f"{process} process: {first:.2f} s, {first / later:.2f} times a warm call")


def long_job(threads, barrier):
    X, y = TABULAR.data()
    gpunn.train(X, y, threads=threads, **TABULAR.options)
    barrier.wait()
    start = time.perf_counter()
    gpunn.train(X, y, threads=threads, **TABULAR.options | {"epochs": 300})
    return time.perf_counter() - start


def sharing():
    """Two jobs at once."""
    with multiprocessing.Manager() as manager:
        default, single = (
            max(in_fresh_processes(long_job, threads, manager.Barrier(2), copies=2))
            for threads in (None, 1)
        )
    print(f"default threads {default:.2f} s, one each {single:.2f} s: {default / single:.2f} times")


def predicting():
    X, y = replace(TABULAR, rows=1_000_000).data()
    ours = gpunn.train(X[:2000], y[:2000], recipe="plain", epochs=1)
    theirs = their_classifier(1).fit(X[:2000], y[:2000])
    for rows, repeats in (1, 2000), (len(X), 3):
        (first, a, _), (_, b, _) = (
            time_calls(partial(m.predict, X[:rows]), repeats) for m in (ours, theirs)
        )
        a, b = statistics.median(a), statistics.median(b)
        print(f"{rows} rows: {a:.3g} s, {a / b:.2f} of theirs; first call {first:.3g} s")
    print(f"peak memory for a million rows: {traced_peak(lambda: ours.predict(X)) / MB:.0f} MB")


def mixed_frame(rows):
    """17 columns of numbers and 8 of text, and two classes."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(rows, 17))).add_prefix("number")
    for levels in 2, 3, 5, 8, 12, 20, 60, 300:
        X[f"text{levels}"] = rng.choice([f"level {n}" for n in range(levels)], rows)
    signal = X["number0"] + X["number1"] * X["number2"] + (X["text3"] == "level 1")
    return X, signal + rng.normal(size=rows) > 0


def one_row():
    """Needs CatBoost."""
    from catboost import CatBoostClassifier

    X, y = mixed_frame(4000)
    theirs = CatBoostClassifier(cat_features=list(X)[17:], verbose=0, allow_writing_files=False)
    ours, row = gpunn.train(X, y, recipe="tabular", device="cpu"), X[:1]
    limit = warm(partial(theirs.fit(X, y).predict_proba, row), 2000)
    for form in row, row.iloc[0].to_dict():
        seconds = warm(partial(ours.predict_proba, form), 2000)
        print(f"{type(form).__name__}: {seconds * 1e6:.0f} us, {seconds / limit:.2f} of theirs")
    for rows in 2, 64, 1000:
        seconds, limit = (warm(partial(m.predict_proba, X[:rows]), 100) for m in (ours, theirs))
        print(f"{rows} rows: {seconds * 1e3:.2f} ms, {seconds / limit:.2f} of theirs")


def explaining():
    rng, options = np.random.default_rng(0), {"recipe": "tabular", "epochs": 2}
    for size in 100, 1000:
        X = rng.normal(size=(1000, size))
        y = X[:, 0] + np.sin(X[:, 1])
        seconds = warm(partial(gpunn.train(X, y, **options).importances, X[:200], y[:200]), 3)
        print(f"importances of {size} columns, on 200 rows: {seconds:.2f} s")
        X = X[:, :10]
        model = gpunn.train(X, X @ rng.normal(size=(10, size)), **options)
        seconds = warm(partial(model.jacobian, X[:100]), 3)
        print(f"jacobian of {size} outputs, on 100 rows: {seconds:.2f} s")


def sparse_text():
    """Word counts whose frequencies fall off as a language's do, at about 80 cells a row."""
    from gpunn.sklearn import MLPClassifier

    rng, rows = np.random.default_rng(0), 4000
    for columns in 30_000, 50_000:
        y, words = rng.integers(4, size=rows), (columns ** rng.random((rows, 100))).astype(int) - 1
        words[:, :8] += y[:, None] - words[:, :8] % 4
        cells = np.repeat(np.arange(rows), 100), words.ravel()
        X = scipy.sparse.csr_array((np.full(words.size, 0.1), cells), (rows, columns))
        if columns == 50_000:
            fit = partial(gpunn.train, X[:2000], y[:2000], device="cpu")
            print(f"the default: {warm(fit, 3):.1f} s, peak {traced_peak(fit) / MB:.0f} MB")
            continue
        for dtype in "float64", "float32":
            ours, theirs = (
                time_calls(partial(model.fit, X.astype(dtype), y), 3)
                for model in (MLPClassifier(max_iter=5), their_classifier(5))
            )
            first, later = (
                statistics.median(theirs[1]) / s for s in (ours[0], statistics.median(ours[1]))
            )
            print(f"MLPClassifier, {dtype}: {later:.1f} times theirs, and {first:.1f} at first")


def large_frames():
    """An epoch's time for each row, with 80 MB and 640 MB once encoded; held, and streamed."""

    def per_row(rows, **options):
        ends = []
        options |= {
            "recipe": "tabular",
            "epochs": 3,
            "callback": lambda epoch: ends.append(time.perf_counter()),
        }
        gpunn.train(*mixed_frame(rows), device="cpu", **options)
        return min(np.diff(ends)) / rows

    for options in {}, {"hidden": 32, "engine": "compiled"}:
        small, large = per_row(64_000, **options), per_row(512_000, **options)
        with mock.patch.object(Device, "free_bytes", lambda device: 2**29):
            streamed = per_row(512_000, **options)
        print(f"{options}: {large / small:.2f} times as long, or {streamed / small:.2f} streamed")


def between_epochs():
    """The share of a default fit's epochs that is spent outside the engine's native code."""
    X, y = replace(TABULAR, rows=10_000, sizes=(20, 3)).data()
    seconds = Counter()

    def timed(owner, name, account):
        inner = getattr(owner, name)

        def call(*arguments):
            start = time.perf_counter()
            result = inner(*arguments)
            seconds[account] += time.perf_counter() - start
            return result

        return mock.patch.object(owner, name, call)

    gpunn.train(X, y, device="cpu")
    with timed(Trainer, "run", "all"), timed(ThreadPool, "run", "native"):
        gpunn.train(X, y, device="cpu")
    print(f"{1 - seconds['native'] / seconds['all']:.1%} of {seconds['all']:.1f} s")


def traced_peak(call):
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def growing():
    """Ten times the rows, from float64, which needs one float32 copy."""
    for rows in 100_000, 1_000_000:
        X, y = replace(TABULAR, rows=rows).data()
        fit = partial(gpunn.train, X.astype(float), y, **TABULAR.options | {"epochs": 5})
        seconds, peak = warm(fit, 3), traced_peak(fit)
        print(f"{rows} rows: {seconds:.3f} s, {peak / X.nbytes:.2f} float32 copies of X")


def many_fits():
    X, y = replace(TABULAR, rows=100).data()
    for fit in range(1, 1001):
        hidden = 1 + fit % 37, 1 + fit % 41
        gpunn.train(X, y, recipe="plain", hidden=hidden, epochs=1, engine="compiled")
        if fit in (100, 500, 1000):
            print(f"after {fit} shapes: {psutil.Process().memory_info().rss / MB:.0f} MB")


def members():
    X, y = WORKLOADS["classic"].data()
    fit = partial(gpunn.train, X, y, recipe="classic")
    together = warm(lambda: fit(members=64))
    in_a_row = warm(lambda: [fit(seed=seed, threads=1) for seed in range(64)])
    print(f"64 classic networks: {together:.3f} s, {in_a_row / together:.2f} times 64 calls")


def train_on_mapped(path):
    X, peak = np.load(path, mmap_mode="r"), [0]

    def watch():
        while True:
            memory = psutil.Process().memory_info()
            peak[0] = max(peak[0], memory.rss - memory.shared)
            time.sleep(0.005)

    threading.Thread(target=watch, daemon=True).start()
    y, start = np.arange(len(X)) * 2 // len(X), time.perf_counter()
    model = gpunn.train(X, y, recipe="tabular", hidden=32, epochs=1)
    return time.perf_counter() - start, peak[0] / MB, model.score(X[::1000], y[::1000])


def mapped():
    """A 4 GB file of two classes, sorted by class."""
    with tempfile.TemporaryDirectory() as folder:
        X = np.lib.format.open_memmap(path := f"{folder}/X.npy", "w+", np.float32, (10**7, 100))
        for index, part in enumerate(np.split(X, 100)):
            part[:] = np.random.default_rng(index).random(part.shape, np.float32) + index // 50 / 4
        X.flush()
        figures = in_fresh_processes(train_on_mapped, path)[0]
    print("one epoch in {:.0f} s, peak private memory {:.0f} MB, accuracy {:.3f}".format(*figures))


def large_csv():
    """The command line's defaults on a million rows of 50 inputs, to three decimal places."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "large.csv")
        in_fresh_processes(write_csv, path)
        command, start = ["-m", "gpunn", "train", path, "--target", "y"], time.perf_counter()
        _, _, usage = os.wait4(subprocess.Popen([sys.executable, *command]).pid, 0)
        seconds, size = time.perf_counter() - start, path.stat().st_size
    print(f"{size / MB:.0f} MB in {seconds:.0f} s, peak {usage.ru_maxrss * 1024 / size:.2f} files")


def reading():
    """Clean files of about 60 MB, beside pandas.read_csv, which leaves dates as text."""
    rng, rows = np.random.default_rng(0), 400_000
    numbers = pd.DataFrame(rng.normal(size=(rows, 20)).round(4)).add_prefix("x")
    mixed = numbers.iloc[:, :14].assign(
        id=[f"u{i:07}" for i in range(rows)],
        town=rng.choice(["Zürich", "Paris, Texas", "Oslo"], rows),
        **{f"c{i}": rng.choice(["red", "green", "blue", None], rows) for i in range(4)},
    )
    times = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(10**8, size=rows), "s")
    pixels = pd.DataFrame(rng.integers(256, size=(22_000, 784))).add_prefix("x")
    frames = {"numbers": numbers, "mixed": mixed, "784 columns": pixels}
    frames["mixed, with times"] = mixed.drop(columns=["x0", "x1"]).assign(at=times)
    with tempfile.TemporaryDirectory() as folder:
        for name, frame in frames.items():
            path = Path(folder, "clean.csv")
            frame.assign(y=np.arange(len(frame)) % 3).to_csv(path, index=False)
            ours = warm(partial(read_file, path, Wanted({"y": None}), Format()), 7)
            theirs, size = warm(partial(pd.read_csv, path), 7), path.stat().st_size
            print(f"{name}, {size / MB:.0f} MB: {ours:.2f} s, {ours / theirs:.2f} of pandas' time")


def write_csv(path):
    X, y = replace(TABULAR, rows=10**6, sizes=(50, 2)).data()
    header = ",".join([*(f"x{i}" for i in range(50)), "y"])
    np.savetxt(path, np.c_[X, y], ["%.3f"] * 50 + ["%d"], ",", header=header, comments="")


MEASUREMENTS = (
    *(large_csv, reading, mapped, starting, caching, sharing, predicting),
    *(between_epochs, growing, members, many_fits),
    *(one_row, explaining, sparse_text, large_frames),
)

if __name__ == "__main__":
    for measurement in MEASUREMENTS:
        if measurement.__name__ in sys.argv[1:] or not sys.argv[1:]:
            print(f"\n{measurement.__name__}", flush=True)
            measurement()
