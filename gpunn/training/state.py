"""All that a run needs in order to go on. A checkpoint stores these fields by name."""

import copy
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gpunn.backend.device import Host
from gpunn.engines.base import Stacked
from gpunn.errors import InputError
from gpunn.training.config import Config

History = dict[str, list[float]]  # a figure for each epoch, by name
MEMBER_ARRAYS = "best_score", "best_epoch", "former_epoch", "stale_epochs", "temperature"


@dataclass
class TrainState:
    """Each array has a leading axis of members."""

    variables: Stacked  # While a run goes on, the engine has the current values.
    best_score: Host
    best_epoch: Host
    former_epoch: Host  # the epoch that was the best before that one
    stale_epochs: Host  # since the score last improved
    temperature: Host  # of the best epoch
    history: list[History]
    step: int = 0
    epoch: int = 0
    position: int = 0  # the number of steps taken since the last epoch ended
    totals: Stacked = field(default_factory=dict)  # the loss and row weight of those steps
    untrained_loss: float = 0.0  # Divergence is measured against it.
    has_stalled: bool = False

    @classmethod
    def new(cls, variables: Stacked, config: Config) -> "TrainState":
        members = config.members
        return cls(
            variables,
            best_score=np.full(members, np.inf),
            best_epoch=np.zeros(members, int),
            former_epoch=np.zeros(members, int),
            stale_epochs=np.zeros(members, int),
            temperature=np.full(members, config.temperature, float),
            history=[{"loss": [], "learning_rate": []} for _ in range(members)],
        )

    def adopt_variables(self, starting: Stacked) -> None:
        """Make a saved state fit a run that would start with these variables.

        An earlier release may have saved other variables. Any that are missing start as usual.
        """
        variables = {name: self.variables.get(name, array) for name, array in starting.items()}
        if any(variables[name].shape != starting[name].shape for name in starting):
            raise InputError(
                "This checkpoint was made by an earlier gpunn, which read these columns as "
                "other inputs. Finish the run with that release, or name another file."
            )
        self.variables = variables

    def of_members(self, members: Host) -> "TrainState":
        """The state of only these members. Call it between epochs."""
        arrays: Any = {name: getattr(self, name)[members] for name in MEMBER_ARRAYS}
        variables = {name: array[members] for name, array in self.variables.items()}
        history = [copy.deepcopy(self.history[member]) for member in members]
        return replace(self, **arrays, variables=variables, history=history)

    def record(self, figures: dict[str, Host], scores: Host, is_active: Host) -> Host:
        """Add the epochs that just ended to the histories. `figures` are (members, epochs).

        Return whether the last of those epochs is each member's best so far.
        """
        for member in np.flatnonzero(is_active):
            for name, values in figures.items():
                self.history[member].setdefault(name, []).extend(values[member].tolist())
        has_improved = is_active & (scores < self.best_score)
        is_best = is_active & (scores <= self.best_score)  # The latest epoch wins a tie.
        self.stale_epochs = np.where(has_improved, 0, self.stale_epochs + 1)
        self.former_epoch = np.where(is_best, self.best_epoch, self.former_epoch)
        self.best_epoch = np.where(is_best, self.epoch, self.best_epoch)
        self.best_score = np.where(is_best, scores, self.best_score)
        return is_best

    def active_members(self, patience: int | None) -> Host:
        """Whether each member has improved within its patience."""
        return self.stale_epochs < (patience or np.inf)

    def latest(self, name: str) -> float | None:
        """The last figure of this name in the histories, averaged over the members."""
        figures = [history[name][-1] for history in self.history if history.get(name)]
        return sum(figures) / len(figures) if figures else None
