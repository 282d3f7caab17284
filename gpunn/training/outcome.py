"""The model that a run would return if it stopped now."""

from collections.abc import Callable

import numpy as np

from gpunn.backend.device import Host
from gpunn.engines.base import Engine, Stacked
from gpunn.model import Model
from gpunn.model.fitted import Fitted, Member
from gpunn.network.epoch import BEST, FORMER_BEST
from gpunn.network.training_aids import without_aids
from gpunn.training.divergence import DivergenceWatch, all_finite
from gpunn.training.plan import Plan
from gpunn.training.state import TrainState

_TESTED_ROWS = 256  # So many tell whether some weights have diverged.


class Outcome:
    def __init__(self, plan: Plan, engine: Engine, state: TrainState, start: Stacked) -> None:
        self._plan = plan
        self._engine = engine
        self._state = state
        self._start = start

    def model(self, members: list[Member] | None = None) -> Model:
        return self.model_for_later(members)()

    def model_for_later(self, members: list[Member] | None = None) -> Callable[[], Model]:
        """Copy the weights now, and leave the rest of the work until the model is asked for."""
        plan = self._plan
        config, data, network = plan.config, plan.data, plan.network
        members = members or self.members()
        epochs = self._state.epoch
        temperatures = self._state.temperature.tolist()
        # The result may be kept for long, so it refers to neither the engine nor the rows.
        engine, precision, device = self._engine.name, self._engine.precision, plan.device
        encoding, targets, rescaling = data.encoding, data.targets, data.rescaling
        loss, recipe = config.loss, config.recipe

        def finished(member: Member, temperature: float) -> Member:
            parameters = network.tempered(without_aids(member.parameters), temperature)
            if rescaling:
                parameters = network.preceded_by(parameters, rescaling.centre, rescaling.factor)
            history = {name: values[:epochs] for name, values in member.history.items()}
            return Member(parameters, history, member.epoch)

        def model() -> Model:
            each = list(map(finished, members, temperatures))
            fitted = Fitted(
                network, each, loss.link, loss, encoding, targets, recipe, engine, precision
            )
            return Model(fitted, device)

        return model

    def members(self, last_weights: Stacked | None = None) -> list[Member]:
        """Each member at its best epoch on held-out rows, or with none held out, at its latest.

        A caller that has already read the `last_weights` can pass them, to save a copy.
        """
        plan, state = self._plan, self._state
        if not state.epoch:
            return self._replacing_unusable(self._members_from(self._read(""), 0))
        if plan.validates:
            return self._members_from(self._read(BEST), state.best_epoch)
        if plan.config.keeps_average or not last_weights:
            last_weights = self._read(plan.candidate_prefix)
        latest = self._members_from(last_weights, state.epoch)
        return self._replacing_unusable(latest)

    def members_before_divergence(self, watch: DivergenceWatch) -> list[Member]:
        """Each member's best weights that still beat its starting ones.

        An epoch's last steps may ruin its weights without showing in its mean loss. So the best
        weights are tested, and then the best before those.
        """
        state = self._state
        rows = self._plan.data.training_rows[0]
        sample = rows[:: len(rows) // _TESTED_ROWS + 1]

        def loss(member: Member) -> float:
            with self._plan.device.current():
                return watch.mean_loss(member.parameters, sample)

        def first_sound(start: Member, *later: Member) -> Member:
            return next((member for member in later if loss(member) <= loss(start)), start)

        starts = self._members_from(self._start, 0)
        best = self._members_from(self._read(BEST), state.best_epoch)
        former_best = self._members_from(self._read(FORMER_BEST), state.former_epoch)
        return list(map(first_sound, starts, best, former_best))

    def _replacing_unusable(self, latest: list[Member]) -> list[Member]:
        """Use a member's weights of lowest training loss where its latest ones cannot be used."""
        is_usable = np.array([all_finite(member.parameters.values()) for member in latest])
        if len(latest) > 1:  # A member that ran out of patience went on moving with the others.
            is_usable &= self._state.active_members(self._plan.config.patience)
        if is_usable.all():
            return latest
        best = self._members_from(self._read(BEST), self._state.best_epoch)
        return [latest[m] if is_usable[m] else best[m] for m in range(len(latest))]

    def _read(self, prefix: str) -> Stacked:
        """One copy of the parameters, under their plain names."""
        names = self._engine.job.parameters
        with self._plan.device.current():
            arrays = self._engine.read(prefix + name for name in names)
        return {name: arrays[prefix + name] for name in names}

    def _members_from(self, weights: Stacked, epochs: Host | int) -> list[Member]:
        epochs = np.broadcast_to(epochs, self._plan.config.members)
        names = self._engine.job.parameters
        return [
            Member({name: weights[name][member] for name in names}, history, int(epochs[member]))
            for member, history in enumerate(self._state.history)
        ]
