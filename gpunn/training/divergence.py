"""Noticing that training has blown up, whether or not its numbers are still finite."""

from collections.abc import Iterable

import numpy as np

from gpunn.backend.device import CPU, Host
from gpunn.engines.base import Engine, Stacked
from gpunn.engines.integers import ceil_div
from gpunn.errors import DivergenceError
from gpunn.forking import cached_property
from gpunn.network.step import as_targets
from gpunn.training.plan import Plan
from gpunn.training.state import TrainState

_BLOW_UP = 1e4  # A loss this many times the untrained loss will not recover.
_BAD_ENDING = 10.0  # The last epoch's loss may be at most this many times the untrained loss.
_LEAST_UNTRAINED_LOSS = 1e-3
_CHUNK_CELLS = 2**18
_FEW_STEPS = 100
_LAST_CHECK_ROWS = 8


def all_finite(arrays: Iterable[Host]) -> bool:
    return all(np.isfinite(array).all() for array in arrays)


class DivergenceWatch:
    """Compares losses with the untrained loss, and raises DivergenceError if they are far higher.

    The untrained loss is that of the starting weights, or that of outputs of 0 if it is higher.
    The first batch gives a cheap estimate of the former. If a loss then looks too high, the
    starting weights are measured on every row, since that batch may have missed an outlier.
    """

    def __init__(self, plan: Plan, state: TrainState, start: Stacked) -> None:
        self._plan = plan
        self._state = state
        self._start = start
        self._last_epoch_loss = 0.0
        of_zeros = max(plan.data.pool.gather(self._loss_of_zeros()))
        state.untrained_loss = max(state.untrained_loss, _LEAST_UNTRAINED_LOSS, of_zeros)

    @np.errstate(all="ignore")
    def check_steps(self, totals: dict[str, Host], epochs: Host) -> None:
        """Call it before the state counts these steps. `epochs` has the epoch of each total."""
        state = self._state
        if state.epoch == state.position == 0:
            first_losses = totals["loss"][:, 0] / totals["weight"][:, 0]
            finite = first_losses[np.isfinite(first_losses)]
            state.untrained_loss = max([state.untrained_loss, *finite.tolist()])
        is_finite = np.isfinite(totals["loss"]).all(axis=0)
        if not is_finite.all():
            self._fail(int(epochs[is_finite.argmin()]))

    def check_epochs(self, losses: Host) -> None:
        """Call it before the state counts these epochs. `losses` are (members, epochs)."""
        worst = losses.max(axis=0)
        if self._exceeds(worst.max(), _BLOW_UP):
            is_acceptable = worst <= _BLOW_UP * self._state.untrained_loss
            first_bad = int(is_acceptable.argmin())
            self._fail(self._state.epoch + first_bad + 1, worst[first_bad])
        self._last_epoch_loss = worst[-1]

    def check_ending(self, engine: Engine, last_weights: Stacked) -> None:
        """The last step may have ruined the weights, and no logged loss would show that."""
        epoch = self._state.epoch
        if not all_finite(last_weights.values()):
            self._fail(epoch)
        losses = self._losses_on_a_few_rows(engine, last_weights)
        final_loss = float(np.max(self._plan.data.pool.gather(losses)))
        if self._exceeds(self._last_epoch_loss, _BAD_ENDING):
            self._fail(epoch, self._last_epoch_loss)
        if self._exceeds(final_loss, _BLOW_UP):
            self._fail(epoch, final_loss)

    def mean_loss(self, parameters: dict[str, Host], rows: Host) -> float:
        """One member's loss on these rows. Any row weight above 0 counts as 1."""
        source = self._plan.source
        total = 0.0
        for z, chunk in source.outputs(self._plan.step.network, parameters, rows):
            total += self._total_loss(z, source.y[chunk], np.sign(source.weights(chunk)))
        return total / max(1, len(rows))

    def _losses_on_a_few_rows(self, engine: Engine, weights: Stacked) -> list[float]:
        by_member = self._plan.data.training_rows
        if self._state.step < _FEW_STEPS:  # One more batch would show in so short a run's time.
            return [
                self.mean_loss(_of_member(weights, member), rows[:_LAST_CHECK_ROWS])
                for member, rows in enumerate(by_member)
            ]
        # NumPy would wake BLAS's threads, which then spin and slow the next run. The engine won't.
        order = np.stack(
            [np.resize(rows[: engine.job.batch], (1, engine.job.batch)) for rows in by_member]
        )
        keys = np.zeros((len(by_member), 1), np.uint32)
        sums = engine.gradients(*self._plan.source.fetch(order), keys)
        losses: list[float] = (sums["loss"] / np.maximum(sums["weight"], 1e-30)).ravel().tolist()
        return losses

    @cached_property
    def _starting_loss(self) -> float:
        data = self._plan.data
        weights = {name: self._start[name] for name in self._plan.step.network.parameters}
        return max(data.pool.gather(self.mean_loss(_of_member(weights, 0), data.training_rows[0])))

    def _loss_of_zeros(self) -> float:
        """The mean loss of a network whose outputs are all 0."""
        y = self._plan.source.y
        outputs = self._plan.network.width
        if y.shape[1] != outputs:  # y holds class numbers, and every class has the same loss.
            y = y[:1]
        chunks = np.array_split(y, ceil_div(len(y) * outputs, _CHUNK_CELLS))
        total = 0.0
        for chunk in chunks:
            total += self._total_loss(np.zeros((len(chunk), outputs)), chunk.astype(float), 1)
        return total / len(y)

    @np.errstate(all="ignore")
    def _total_loss(self, z: Host, y: Host, weight: Host | float) -> float:
        losses = self._plan.step.loss.value(z, as_targets(y, z, CPU.xp), CPU.xp)
        return float((weight * losses).sum(dtype=np.float64))

    def _exceeds(self, loss: float, factor: float) -> bool:
        """Whether `loss` is NaN, or over `factor` times the untrained loss."""
        state = self._state
        if loss > factor * state.untrained_loss:
            state.untrained_loss = max(state.untrained_loss, self._starting_loss)
        return not loss <= factor * state.untrained_loss

    def _fail(self, epoch: int, loss: float = np.nan) -> None:
        if self._plan.config.may_diverge:
            return
        symptom = "the loss or a weight is no longer a finite number"
        if np.isfinite(loss):
            symptom = f"the loss grew from {self._state.untrained_loss:.3g} to {loss:.3g}"
        error = DivergenceError(f"Training diverged in epoch {epoch}: {symptom}.")
        error.is_finite = bool(np.isfinite(loss))
        raise error


def _of_member(weights: Stacked, member: int) -> dict[str, Host]:
    return {name: array[member] for name, array in weights.items()}
