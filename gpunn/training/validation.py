"""Scoring each member on its held-out rows."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpunn.arrays import Host, to_device, to_host
from gpunn.engines.base import Stacked
from gpunn.engines.choose import choose_forward
from gpunn.interface import Forward
from gpunn.network.losses import LINKS, BinaryCrossEntropy, CrossEntropy, Loss
from gpunn.tables.tasks import Task
from gpunn.training.divergence import total_loss
from gpunn.training.source import Source
from gpunn.training.team import Team

TEMPERATURES = 2 ** (np.arange(-2, 5) / 2)
_FINER = 2 ** (np.arange(-8, 9) / 8)
_CHUNK_CELLS = 2**19
_CALL_ROWS = 2000  # what a small eager call costs, once BLAS has woken its threads beside ours


class HeldOut:
    """The raw outputs of each member on its own rows of a source."""

    def __init__(
        self,
        forward: Forward,
        parameters: Stacked,
        source: Source,
        rows: list[Host],
        *,
        epochs: int,
        may_compile: bool = False,
        threads: int | None = None,
    ) -> None:
        self.rows, self._source = rows, source
        self.y = [source.y[own] for own in rows]
        self.weight = [source.weights(own) for own in rows]
        self._forward = choose_forward(
            forward,
            {name: array[0] for name, array in parameters.items()},
            epochs * sum(max(len(own), _CALL_ROWS) for own in rows),
            source.device,
            may_compile=may_compile,
            threads=threads,
        )

    def outputs(self, parameters: Stacked, member: int) -> Host:
        return np.concatenate([z for z, _, _ in self.chunks(parameters, member)])

    def chunks(self, parameters: Stacked, member: int) -> Iterator[tuple[Host, Host, Host]]:
        """Outputs, targets and weights, for a few rows at a time."""
        source, rows = self._source, self.rows[member]
        own = {name: to_device(array[member], source.device) for name, array in parameters.items()}
        widest = max(array.shape[1] for array in own.values())
        size = max(1, min(source.block_rows, _CHUNK_CELLS * 8 // widest))
        for start in range(0, max(1, len(rows)), size):
            part = slice(start, start + size)
            with np.errstate(all="ignore"):
                z = to_host(self._forward(own, source.inputs(rows[part])))
            yield z, self.y[member][part], self.weight[member][part]


@dataclass(frozen=True)
class Scores:
    loss: Host  # per member, as are the rest
    error: Host  # the share of wrong labels, or the root mean squared error
    temperature: Host  # at which the loss was taken


@np.errstate(all="ignore")
def score(
    held: HeldOut, loss: Loss, task: Task, temperatures: Host, team: Team, parameters: Stacked
) -> Scores:
    sums = np.zeros((len(held.rows), len(temperatures) + 2))
    for member, own in enumerate(sums):
        for z, y, weight in held.chunks(parameters, member):
            own[2:] += [total_loss(loss, z / t, y, weight) for t in temperatures.tolist()]
            own[:2] += weight.sum(), (weight * _errors(z, y, loss, task)).sum()
    sums = team.sum(sums)
    errors, losses = sums[:, 1] / sums[:, 0], sums[:, 2:] / sums[:, :1]
    errors = np.sqrt(errors) if task == "regression" else errors
    return Scores(losses.min(axis=1), errors, temperatures[losses.argmin(axis=1)])


def refined_temperature(
    held: HeldOut, member: int, parameters: Stacked, loss: Loss, near: float, team: Team
) -> float:
    """The temperature near this one at which a member's probabilities fit held-out rows best."""
    # A little doubt is left, or a few rows that are all right would ask for certainty.
    doubt = 1 / (sum(team.gather(len(held.rows[member]))) + 1)
    log_loss = CrossEntropy() if loss.link == "softmax" else BinaryCrossEntropy()
    temperatures, totals = near * _FINER, np.zeros(len(_FINER))
    for z, y, weight in held.chunks(parameters, member):
        unsure = np.full_like(z, 1 / z.shape[1] if loss.link == "softmax" else 0.5)
        for index, t in enumerate(temperatures.tolist()):
            totals[index] += total_loss(loss, z / t, y, weight)
            totals[index] += doubt * total_loss(log_loss, z / t, unsure, weight)
    return float(temperatures[team.sum(totals).argmin()])


def _errors(z: Host, y: Host, loss: Loss, task: Task) -> Host:
    wrong: Host
    if task == "regression":
        wrong = (LINKS[loss.link](z, np) - y) ** 2
    elif task == "classification" and z.shape[1] > 1:
        wrong = z.argmax(axis=1, keepdims=True) != y
    else:
        wrong = (LINKS[loss.link](z, np) > 0.5) != y
    errors: Host = wrong.mean(axis=1, keepdims=True)
    return errors
