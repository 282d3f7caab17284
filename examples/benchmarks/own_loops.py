"""`nn.Learner` beside PyTorch and JAX, one step a call: on the CPU, and on a GPU if there is one.

pip install scikit-learn torch jax optax gymnasium matplotlib
python examples/benchmarks/own_loops.py [loop ... | partial_fit | examples]
"""

import importlib
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np

import gpunn
from gpunn import nn
from gpunn.bench.compare import describe_machine, time_calls
from gpunn.bench.contests import time_loop
from gpunn.bench.loops import LOOPS, Loop
from gpunn.bench.peers import pytorch
from gpunn.bench.suite import summaries

OTHER_SHAPES = {
    "tiny": Loop("relu", (3, 16, 1), 8),
    "odd": Loop("relu", (37, 101, 97, 5), 100),
    "blocks": Loop("residual", (11, 48, 48, 7), 70),
    "waves": Loop("sine", (3, 200, 200, 1), 1000),
    "catalogue": Loop("embedding", (24, 30, 2), 2000, levels=1_000_000),
}
CONTENDERS = {"gpunn": nn.Learner, "PyTorch": pytorch.Learner}


def microseconds(call, batches):
    """For one call: in the best pass through the batches, of those in about a second."""

    def one_pass():
        for x, y in batches:
            call(x, y)

    _, (once,), _ = time_calls(one_pass, 1)
    _, passes, _ = time_calls(one_pass, max(3, min(int(1 / once), 1000)))
    return min(passes) / len(batches) * 1e6


def report(label, times, unit="µs"):
    ours, *peers = times.values()
    figures = "".join(f"{name:>14}{value:9.1f} {unit}" for name, value in times.items())
    print(f"{label:26}{figures}{min(peers) / ours:7.1f} times as fast", flush=True)


def race(name, loop, device):
    print(*summaries(list(time_loop(name, loop, device))), sep="\n", flush=True)


def race_partial_fit():
    X = np.random.default_rng(0).normal(size=(200, 54))
    jobs = {
        "MLPClassifier": (np.arange(200) % 7, {"classes": np.arange(7)}),
        "MLPRegressor": (X[:, 0].copy(), {}),
    }
    for kind, (y, options) in jobs.items():
        times = {}
        for name, module in ("gpunn", "gpunn.sklearn"), ("scikit-learn", "sklearn.neural_network"):
            estimator = getattr(importlib.import_module(module), kind)()
            times[name] = microseconds(partial(estimator.partial_fit, **options), [(X, y)] * 20)
        report(kind, times)


def race_examples():
    sys.path.append(str(Path(__file__).parent.parent))
    for example in "cartpole", "image", "ratings":
        seconds = {}
        for name in CONTENDERS:
            start = time.perf_counter()
            _, scores = importlib.import_module(example).learn(CONTENDERS[name])
            seconds[name] = time.perf_counter() - start
            print(f"{example} in {name} reached", np.ravel(scores)[-3:].round(3))
        report(example, seconds, "s")


def main():
    print(describe_machine())
    loops, others = (
        LOOPS | OTHER_SHAPES,
        {"partial_fit": race_partial_fit, "examples": race_examples},
    )
    for name in sys.argv[1:] or [*loops, *others]:
        for device in gpunn.available_devices()[:2] if name in loops else ():
            race(name, loops[name], device)
        if name in others:
            others[name]()


if __name__ == "__main__":
    main()
