"""One workload on one device, timed in gpunn and in each peer that is installed."""

import importlib
import os
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gpunn import nn
from gpunn.auto.api import train
from gpunn.backend.device import Host, to_host
from gpunn.backend.selection import require
from gpunn.bench.compare import time_calls
from gpunn.bench.loops import Loop
from gpunn.bench.peers import Fit
from gpunn.bench.workloads import Workload

T = TypeVar("T")
OURS = "gpunn"
_REPEATS = 5  # a training run is repeated up to this many times
_REPEAT_SECONDS = 2.0  # but fewer, if the repeats would take longer than this
_LOOP_REPEATS = 1000  # the same two limits for a learner's pass over its batches
_LOOP_SECONDS = 0.5


@dataclass(frozen=True)
class Figure:
    """Seconds for one call, or else the `problem` that kept it from running."""

    workload: str
    call: str  # "train", or a learner's "step" or "predict"
    device: str
    library: str
    precision: str = "full"
    first: float | None = None  # with any compiling; for a learner, of its whole first pass
    warm: float | None = None  # the median of the later runs; for a learner, of its best pass
    accuracy: float | None = None  # on the training rows, which shows that it did the work
    problem: str | None = None


class _Peer(NamedTuple):
    module: str
    learner: str | None = "Learner"
    options: tuple[tuple[str, Any], ...] = ()

    def load(self, name: str) -> Any:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes the GPU
        return getattr(importlib.import_module(f"gpunn.bench.peers.{self.module}"), name)


_PEERS = {"PyTorch": _Peer("pytorch"), "JAX": _Peer("jax")}
_ON_CPU = {"scikit-learn": _Peer("scikit_learn", learner=None)} | _PEERS
_MIXED_ON_CPU = {"PyTorch": _PEERS["PyTorch"]}
_ON_GPU = _PEERS | {"PyTorch graphs": _Peer("pytorch", "GraphedLearner", (("graphs", True),))}


def time_training(
    name: str, work: Workload, device: str, precision: str = "full"
) -> Iterator[Figure]:
    """Time whole runs from scratch, on data that is on the device already."""
    X, y = work.data()
    for library, peer in _contenders(device, precision).items():
        figure = Figure(name, "train", device, library, precision)
        options = dict(peer.options) if peer else {}
        if precision != "full":  # not every peer takes this keyword
            options["precision"] = precision
        try:
            trainer = peer.load("trainer") if peer else _our_trainer
            fit = trainer(work, X, y, device, **options)
            first, warm, predict = _timed(fit, _REPEATS, _REPEAT_SECONDS)
            yield replace(
                figure,
                first=first,
                warm=statistics.median(warm),
                accuracy=float(np.mean(predict() == y)),
            )
        except Exception as error:  # a peer may be absent, or not built for this device
            yield replace(figure, problem=describe_failure(error))


def time_loop(name: str, loop: Loop, device: str) -> Iterator[Figure]:
    """Time a step on a batch from the host, with reading its loss, and time predicting one row."""
    batches = loop.batches()
    for library, peer in _contenders(device, "full").items():
        if peer and not peer.learner:
            continue
        figure = Figure(name, "step", device, library)
        try:
            kind = peer.load(str(peer.learner)) if peer else _our_learner
            learner = kind(loop.network(), batches[0][0], device=device)
            for call, one_pass in _passes(learner, batches).items():
                first, warm, _ = _timed(one_pass, _LOOP_REPEATS, _LOOP_SECONDS)
                yield replace(figure, call=call, first=first, warm=min(warm) / len(batches))
        except Exception as error:
            yield replace(figure, problem=describe_failure(error))


def lead(figures: list[Figure]) -> float | None:
    """Return gpunn's speed as a multiple of its fastest peer's, among figures of one call."""
    ours = [figure.warm for figure in figures if figure.warm and figure.library == OURS]
    peers = [figure.warm for figure in figures if figure.warm and figure.library != OURS]
    return min(peers) / ours[0] if ours and peers else None


def describe_failure(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def _contenders(device: str, precision: str) -> dict[str, _Peer | None]:
    """Name the libraries to time. gpunn comes first, and is the one with no _Peer."""
    if device != "cpu":
        return {OURS: None, **_ON_GPU}
    return {OURS: None, **(_ON_CPU if precision == "full" else _MIXED_ON_CPU)}


def _our_trainer(work: Workload, X: Host, y: Host, device: str, precision: str = "full") -> Fit:
    rows = require(device).put(X)
    options = work.options | {"precision": precision}

    def fit() -> Callable[[], Host]:
        model = train(rows, y, device=device, engine="compiled", progress=False, **options)
        if model.precision != precision:
            raise RuntimeError(f"it ran in {model.precision} precision")
        return lambda: to_host(model.predict(rows))

    return fit


def _our_learner(network: nn.Sequential, x: Host, device: str) -> nn.Learner:
    return nn.Learner(network, x, device=device, engine="compiled")


def _passes(learner: Any, batches: list[tuple[Host, Host]]) -> dict[str, Callable[[], Any]]:
    return {
        "step": lambda: [float(learner.step(x, y)) for x, y in batches],
        "predict": lambda: [learner.predict(x[:1]) for x, _ in batches],
    }


def _timed(
    call: Callable[[], T], most_repeats: int, seconds: float
) -> tuple[float, list[float], T]:
    first, warm, result = time_calls(call, 1)
    more = min(most_repeats - 1, int(seconds / warm[0]))
    if more:
        warm += time_calls(call, more)[1]
    return first, warm, result
