"""PyTorch, with fused optimizers: eagerly, or on a GPU with each step replayed from a graph."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import array_api_compat.torch
import numpy as np
import torch
from torch.nn import functional

from gpunn import nn
from gpunn.backend.device import Host
from gpunn.bench.peers import Fit
from gpunn.bench.workloads import Workload
from gpunn.interface import Array, Arrays
from gpunn.network.activations import ReLU, Sine

_WARM_UP_STEPS = 3  # PyTorch asks for a few before a capture


def trainer(
    work: Workload, X: Host, y: Host, device: str, graphs: bool = False, precision: str = "full"
) -> Fit:
    is_classic = work.recipe == "classic"
    inputs = torch.as_tensor(X, device=device)
    labels = torch.as_tensor(y, device=device)
    one_hot = functional.one_hot(labels).float()
    rounding: Callable[[], Any] = contextlib.nullcontext
    if (device, precision) == ("cpu", "mixed"):
        rounding = functools.partial(torch.autocast, "cpu", torch.bfloat16)

    @_working_on(device, precision)
    def fit() -> Callable[[], Host]:
        torch.manual_seed(0)
        layers = []
        for shape in itertools.pairwise(work.sizes):
            activation = torch.nn.Sigmoid() if is_classic else torch.nn.ReLU(inplace=True)
            layers += [torch.nn.Linear(*shape, device=device), activation]
        if not is_classic:  # its loss takes logits
            layers.pop()
        net = torch.nn.Sequential(*layers)
        if is_classic:
            optimizer = torch.optim.SGD(net.parameters(), 0.3, fused=True)
        else:
            optimizer = torch.optim.Adam(net.parameters(), fused=True, capturable=graphs)

        def step(*rows: Array) -> None:
            optimizer.zero_grad()
            if is_classic:
                loss = functional.mse_loss(net(inputs), one_hot, reduction="sum") / 2
            else:
                with rounding():
                    outputs = net(inputs.index_select(0, *rows))
                    loss = functional.cross_entropy(outputs, labels[rows])
            loss.backward()
            optimizer.step()

        first_rows = [] if is_classic else [torch.arange(work.batch_size, device=device)]
        take_step = _captured(step, first_rows) if graphs else step
        for _ in range(work.epochs):
            if is_classic:
                take_step()
                continue
            for rows in torch.randperm(work.rows, device=device).split(work.batch_size):
                take_step(rows)
        return lambda: net(inputs).argmax(1).cpu().numpy()

    return fit


@contextlib.contextmanager
def _working_on(device: str, precision: str = "full") -> Iterator[None]:
    """On leaving, a GPU has finished its work."""
    if device == "cpu":
        yield
        return
    former = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if precision == "mixed" else "highest")
    try:
        with torch.cuda.device(device):
            yield
            torch.cuda.synchronize()
    finally:
        torch.set_float32_matmul_precision(former)


def _captured(step: Callable[..., Any], buffers: list[Array]) -> Callable[..., Any]:
    """Capture `step` as a CUDA graph, which takes its arguments through `buffers`."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(_WARM_UP_STEPS):
            step(*buffers)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = step(*buffers)

    def replay(*arguments: Array) -> Any:
        for buffer, argument in zip(buffers, arguments):
            buffer.copy_(argument, non_blocking=True)
        graph.replay()
        return result

    return replay


def _function_of(layer: Any, parameters: Arrays, prefix: str = "") -> Callable[[Array], Array]:
    """Translate a layer into PyTorch's functions. Names are looked up once, not at each step."""
    weight: Any = parameters.get(prefix + "weight")
    bias = parameters.get(prefix + "bias")
    if isinstance(layer, nn.Sequential):
        inner = [_function_of(child, parameters, f"{prefix}{n}.") for n, child in enumerate(layer)]

        def in_turn(x: Array) -> Array:
            for function in inner:
                x = function(x)
            return x

        return (lambda x: x + in_turn(x)) if isinstance(layer, nn.Residual) else in_turn
    if isinstance(layer, nn.Dense):
        return lambda x: torch.addmm(bias, x, weight)
    if isinstance(layer, nn.LayerNorm):
        return lambda x: functional.layer_norm(x, weight.shape, weight, bias)
    if isinstance(layer, nn.Embedding):
        tables = list(enumerate(parameters[f"{prefix}weight{n}"] for n in range(len(layer.levels))))
        return lambda x: torch.cat(
            [functional.embedding(x[:, n].long(), table, sparse=True) for n, table in tables], dim=1
        )
    if isinstance(layer, nn.Activation):
        known: dict[Any, Callable[[Array], Array]] = {ReLU(): torch.relu_, Sine(): torch.sin}
        return known.get(layer.function, functional.gelu)
    return lambda x: layer.source.apply({}, x, array_api_compat.torch)


class Learner:
    _is_captured = False

    def __init__(
        self,
        network: nn.Sequential,
        x: Host,
        *,
        loss: Any = None,
        clip_norm: float | None = None,
        seed: int = 0,
        device: str = "cpu",
    ) -> None:
        self._network = network
        self._loss = loss
        self._clip_norm = clip_norm
        self._device = device
        self._start(nn.init(network, torch.as_tensor(np.float32(x), device=device), seed=seed))

    def _start(self, parameters: Arrays) -> None:
        self._parameters = {n: a.detach().clone().requires_grad_() for n, a in parameters.items()}
        self._forward = _function_of(self._network, self._parameters)
        self._all = list(self._parameters.values())
        # Only an embedding's parameters have names that end in a digit.
        tables = [a for name, a in self._parameters.items() if name[-1].isdigit()]
        others = [a for name, a in self._parameters.items() if not name[-1].isdigit()]
        self._optimizers = [torch.optim.Adam(others, fused=True, capturable=self._is_captured)]
        if tables:
            self._optimizers.append(torch.optim.SparseAdam(tables))

    def _set_learning_rate(self, rate: float) -> None:
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = rate

    learning_rate = property(fset=_set_learning_rate)

    def step(self, x: Array, y: Array) -> Array:
        x, y = (torch.as_tensor(array, device=self._device) for array in (x, y))
        output = self._forward(x)
        if self._loss:
            loss = self._loss(output, y, array_api_compat.torch).mean()
        else:
            loss = functional.mse_loss(output, y.view(output.shape))
        loss.backward()
        if self._clip_norm:
            torch.nn.utils.clip_grad_norm_(self._all, self._clip_norm, foreach=True)
        for optimizer in self._optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    def predict(self, x: Host) -> Any:
        with torch.inference_mode():
            return self._forward(torch.as_tensor(x, device=self._device)).cpu().numpy()

    def copy(self) -> "Learner":
        twin = copy.copy(self)
        twin._start(self._parameters)
        return twin

    def follow(self, leader: "Learner", share: float) -> None:
        with torch.no_grad():
            torch._foreach_lerp_(self._all, leader._all, share)


class GraphedLearner(Learner):
    """A learner that replays its step from a CUDA graph, so all batches must have one size."""

    _is_captured = True
    _replay: Any = None

    def step(self, x: Array, y: Array) -> Array:
        if len(self._optimizers) > 1:
            raise NotImplementedError("SparseAdam cannot be captured in a graph")
        batch = [torch.as_tensor(array) for array in (x, y)]
        if self._replay is None:
            with _working_on(self._device):
                buffers = [tensor.to(self._device) for tensor in batch]
                self._replay = _captured(super().step, buffers)
        return self._replay(*batch)
