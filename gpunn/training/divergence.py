"""Noticing that training has blown up, whether or not its numbers are still finite."""

import functools
from collections.abc import Iterable

import numpy as np

from gpunn.backend.device import CPU, Host
from gpunn.engines.base import Engine, Stacked
from gpunn.errors import DivergenceError
from gpunn.network.step import as_targets
from gpunn.training.plan import Plan
from gpunn.training.state import TrainState

_BLOW_UP = 1e4  # an epoch this many times worse than no training at all will not recover
_BAD_ENDING = 10.0  # and a run must not end even this much worse
_CHUNK_CELLS = 2**18
_LAST_LOOK_ROWS, _MANY_STEPS = 8, 100


def all_finite(arrays: Iterable[Host]) -> bool:
    return all(np.isfinite(array).all() for array in arrays)


class DivergenceWatch:
    """Measures losses against the worse of a blank network's and the starting network's.

    The first step stands in for the latter until a loss looks too high. Then it is measured on
    every row, since one far-out row that the first step missed is no divergence.
    """

    def __init__(self, plan: Plan, state: TrainState, start: Stacked) -> None:
        step, data = plan.step, plan.data
        self._step, self._data, self._source, self._state = step, data, plan.source, state
        first = {name: start[name][0] for name in step.network.parameters}
        self._starting_loss = functools.cache(
            lambda: max(data.ranks.gather(self.mean_loss(first, data.training[0])))
        )
        self._latest, self._is_lenient = 0.0, plan.config.may_diverge
        state.untrained_loss = max(
            state.untrained_loss, 1e-3, *data.ranks.gather(self._blank_loss())
        )

    @np.errstate(all="ignore")
    def check_steps(self, totals: dict[str, Host], epochs: Host) -> None:
        """Before the state has counted these steps. `epochs` says when each total was made."""
        state, finite = self._state, np.isfinite(totals["loss"]).all(axis=0)
        if not state.epoch + state.position:
            first = totals["loss"][:, 0] / totals["weight"][:, 0]
            state.untrained_loss = max([state.untrained_loss, *first[np.isfinite(first)].tolist()])
        if not finite.all():
            self._fail(int(epochs[finite.argmin()]))

    def check_epochs(self, losses: Host) -> None:
        """`losses` are (members, epochs), which the state has yet to count."""
        worst = losses.max(axis=0)
        if self._exceeds(worst.max(), _BLOW_UP):
            blown = int((~(worst <= _BLOW_UP * self._state.untrained_loss)).argmax())
            self._fail(self._state.epoch + blown + 1, worst[blown])
        self._latest = worst[-1]

    def check_ending(self, engine: Engine, stacked: Stacked) -> None:
        """No loss in the log has seen the weights that the last step left, which are `stacked`."""
        rows = self._data.training
        if not all_finite(stacked.values()):
            self._fail(self._state.epoch)
        if self._state.step < _MANY_STEPS:
            members = ({name: a[m] for name, a in stacked.items()} for m in range(len(rows)))
            losses = [self.mean_loss(p, own[:_LAST_LOOK_ROWS]) for p, own in zip(members, rows)]
        else:  # half a step more is cheap, while BLAS's threads would spin into the next job
            order = np.stack(
                [np.resize(own[: engine.job.batch], (1, engine.job.batch)) for own in rows]
            )
            sums = engine.gradients(*self._source.fetch(order), np.zeros((len(rows), 1), np.uint32))
            losses = (sums["loss"] / np.maximum(sums["weight"], 1e-30)).ravel().tolist()
        afterwards = float(np.max(self._data.ranks.gather(losses)))
        for loss, factor in (self._latest, _BAD_ENDING), (afterwards, _BLOW_UP):
            if self._exceeds(loss, factor):
                self._fail(self._state.epoch, loss)

    def mean_loss(self, parameters: dict[str, Host], rows: Host) -> float:
        """One member's, on rows whose weights count only as present or absent."""
        chunks, source = self._source.outputs(self._step.network, parameters, rows), self._source
        totals = (self._total(z, source.y[own], np.sign(source.weights(own))) for z, own in chunks)
        return sum(totals) / max(1, len(rows))

    def _blank_loss(self) -> float:
        """The mean loss of a network whose outputs are all 0."""
        y, outputs = self._source.y, self._step.network.width
        y = y if y.shape[1] == outputs else y[:1]  # every class costs the same
        parts = np.array_split(y, -(-len(y) * outputs // _CHUNK_CELLS))
        return sum(
            self._total(np.zeros((len(p), outputs)), p.astype(float), 1) for p in parts
        ) / len(y)

    @np.errstate(all="ignore")
    def _total(self, z: Host, y: Host, weight: Host | float) -> float:
        losses = self._step.loss.value(z, as_targets(y, z, CPU.xp), CPU.xp)
        return float((weight * losses).sum(dtype=np.float64))

    def _exceeds(self, loss: float, factor: float) -> bool:
        state = self._state
        if loss > factor * state.untrained_loss:
            state.untrained_loss = max(state.untrained_loss, self._starting_loss())
        return not loss <= factor * state.untrained_loss

    def _fail(self, epoch: int, loss: float = np.nan) -> None:
        if self._is_lenient:
            return
        symptom = "the loss or a weight is no longer a finite number"
        if np.isfinite(loss):
            symptom = f"the loss grew from {self._state.untrained_loss:.3g} to {loss:.3g}"
        error = DivergenceError(f"Training diverged in epoch {epoch}: {symptom}.")
        error.is_finite = bool(np.isfinite(loss))
        raise error
