"""gpunn beside scikit-learn, PyTorch and JAX, in float32: on the CPU, and on a GPU if there is one.

    pip install scikit-learn torch jax optax
    python examples/benchmarks/peers.py [workload ...]

A run of every workload rewrites results/peers.csv, from which the manual's picture is drawn.

Each contender takes a workload, data and a device, and returns a function that trains from scratch
and gives back a predictor. Peers get their data onto the device before the clock starts.
"""

import importlib
import itertools
import os
import statistics
import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import gpunn
from gpunn.bench.compare import describe_machine, time_calls
from gpunn.bench.workloads import WORKLOADS, Workload

OTHER_SHAPES = {
    "narrow": Workload(6400, (20, 32, 16, 3), 32, 50),
    "odd": Workload(12_800, (37, 101, 97, 5), 128, 30),
    "deep": Workload(10_240, (64, 256, 256, 256, 10), 256, 10),
}
REPEATS = 5


def with_gpunn(work, X, y, device):
    return lambda: partial(gpunn.train(X, y, device=device, **work.options).predict, X)


def with_scikit_learn(work, X, y, device, module="sklearn.neural_network"):
    settings = {"batch_size": work.batch_size, "max_iter": work.epochs, "random_state": 0}
    settings |= {"alpha": 0, "n_iter_no_change": np.inf}
    if work.recipe == "classic":  # the nearest that it offers
        settings |= {"activation": "logistic", "solver": "sgd", "learning_rate_init": 0.3}
        settings |= {"momentum": 0, "shuffle": False}
    estimator = importlib.import_module(module).MLPClassifier(work.sizes[1:-1], **settings)
    return lambda: partial(estimator.fit(X, y).predict, X)


def with_pytorch(work, X, y, device, graphs=False):
    import torch
    from torch import nn

    classic, on_gpu = work.recipe == "classic", device != "cpu"
    X, y = torch.as_tensor(X, device=device), torch.as_tensor(y, device=device)
    one_hot = nn.functional.one_hot(y).float()

    def fit():
        torch.manual_seed(0)
        layers = []
        for shape in itertools.pairwise(work.sizes):
            layers += [nn.Linear(*shape, device=device), nn.Sigmoid() if classic else nn.ReLU(True)]
        net = nn.Sequential(*layers[: None if classic else -1])
        if classic:
            optimizer = torch.optim.SGD(net.parameters(), 0.3, fused=True)
        else:
            optimizer = torch.optim.Adam(net.parameters(), fused=True, capturable=graphs)

        def step(rows):
            optimizer.zero_grad()
            if classic:
                loss = nn.functional.mse_loss(net(X), one_hot, reduction="sum") / 2
            else:
                loss = nn.functional.cross_entropy(net(X.index_select(0, rows)), y[rows])
            loss.backward()
            optimizer.step()

        take_step = captured(step, work.batch_size, device) if graphs else step
        for _ in range(work.epochs):
            order = (
                [None]
                if classic
                else torch.randperm(work.rows, device=device).split(work.batch_size)
            )
            for rows in order:
                take_step(rows)
        if on_gpu:
            torch.cuda.synchronize()
        return lambda: net(X).argmax(1).cpu().numpy()

    return fit


def captured(step, batch_size, device):
    """`step` as a CUDA graph, after the few warm-up steps that PyTorch asks for."""
    import torch

    fixed_rows, side = torch.arange(batch_size, device=device), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step(fixed_rows)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step(fixed_rows)

    def replay(rows):
        if rows is not None:
            fixed_rows.copy_(rows)
        graph.replay()

    return replay


def with_jax(work, X, y, device):
    import jax
    import optax

    jax.config.update("jax_default_matmul_precision", "highest")  # or a GPU would use TF32
    put = partial(jax.device_put, device=jax.devices("cpu" if device == "cpu" else "gpu")[0])
    classic, steps = work.recipe == "classic", work.epochs * work.rows // work.batch_size
    optimizer = optax.sgd(0.3) if classic else optax.adam(1e-3)
    data = put((X, np.eye(work.sizes[-1], dtype=np.float32)[y]))

    def outputs(layers, x):
        for weights, bias in layers[:-1]:
            x = (jax.nn.sigmoid if classic else jax.nn.relu)(x @ weights + bias)
        return x @ layers[-1][0] + layers[-1][1]

    def loss(layers, x, targets):
        if classic:
            return optax.l2_loss(jax.nn.sigmoid(outputs(layers, x)), targets).sum()
        return optax.softmax_cross_entropy(outputs(layers, x), targets).mean()

    @jax.jit
    def run(layers, data, order):
        def step(carried, rows):
            layers, state = carried
            batch = data if classic else [array[rows] for array in data]
            changes, state = optimizer.update(jax.grad(loss)(layers, *batch), state)
            return (optax.apply_updates(layers, changes), state), None

        return jax.lax.scan(step, (layers, optimizer.init(layers)), order, steps)[0][0]

    def fit():
        rng, start, order = np.random.default_rng(0), [], None
        for shape in itertools.pairwise(work.sizes):
            weights = (2 * rng.random(shape, np.float32) - 1) * (6 / sum(shape)) ** 0.5
            start.append((weights, np.zeros(shape[1], np.float32)))
        if not classic:
            epochs = [rng.choice(work.rows, work.rows, replace=False) for _ in range(work.epochs)]
            order = np.array(epochs, np.int32).reshape(steps, -1)
        layers = jax.block_until_ready(run(put(start), data, put(order)))
        return lambda: np.asarray(outputs(layers, data[0]).argmax(1))

    return fit


OURS = {"gpunn": with_gpunn, "gpunn.sklearn": partial(with_scikit_learn, module="gpunn.sklearn")}
ON_CPU = OURS | {"scikit-learn": with_scikit_learn, "PyTorch": with_pytorch, "JAX": with_jax}
ON_GPU = {"gpunn": with_gpunn, "PyTorch": with_pytorch, "JAX": with_jax}
ON_GPU |= {"PyTorch graphs": partial(with_pytorch, graphs=True)}


def race(name, work, device, ceiling):
    X, y = work.data()
    warm = {}
    for contender, prepare in (ON_CPU if device == "cpu" else ON_GPU).items():
        label = f"{name:8}{device:8}{contender:15}"
        if contender == "gpunn.sklearn" and (name not in ("tabular", "digits")):
            continue
        try:
            fit = prepare(work, X, y, device)
        except (ImportError, RuntimeError, AssertionError) as error:  # not built for this device
            print(f"{label}not run: {error}")
            continue
        first, later, predict = time_calls(fit, 2 if name == "wide" else REPEATS)
        warm[contender] = seconds = statistics.median(later)
        share = f"{work.flops / seconds / ceiling:5.0%} of sgemm" if device == "cpu" else ""
        accuracy = (predict() == y).mean()
        print(
            f"{label}first {first:6.3f} s  warm {seconds:7.4f} s  accuracy {accuracy:.3f} {share}"
        )
    if peers := [seconds for contender, seconds in warm.items() if contender not in OURS]:
        print(
            f"{name:8}{device:8}gpunn is {min(peers) / warm['gpunn']:.2f} times the fastest peer\n"
        )
    return warm


def main():
    warnings.filterwarnings("ignore", "Stochastic Optimizer")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leave the others some GPU
    square = np.random.default_rng(0).random((2048, 2048), np.float32)
    ceiling = 2 * 2048**3 / min(time_calls(lambda: square @ square, 5)[1])
    print(describe_machine(), f"sgemm ceiling {ceiling / 1e9:.0f} GFLOP/s\n", sep="\n")
    workloads, seconds = WORKLOADS | OTHER_SHAPES, {}
    for device in gpunn.available_devices()[:2]:
        for name in sys.argv[1:] or workloads:
            layers = "-".join(map(str, workloads[name].sizes))
            seconds[device, name, layers] = race(name, workloads[name], device, ceiling)
    if not sys.argv[1:]:
        results = pd.DataFrame(seconds).T.rename_axis(["device", "workload", "layers"])
        results.to_csv(Path(__file__).parent / "results" / "peers.csv", float_format="%.4g")


if __name__ == "__main__":
    main()
