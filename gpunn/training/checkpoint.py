"""The file from which a run goes on."""

import hashlib
import time
from pathlib import Path
from typing import Any

import numpy as np

from gpunn import storage
from gpunn.backend.ranks import Ranks
from gpunn.errors import InputError
from gpunn.files import write_atomically
from gpunn.model import migrations
from gpunn.training.config import OPTIONS, Config
from gpunn.training.fingerprint import captured_by, digest, settings_of
from gpunn.training.state import TrainState

SECONDS_BETWEEN_SAVES = 30
_NAMED_ARRAYS = "variables", "totals"  # of a state; the rest of it is JSON


class Checkpoint:
    """The state of each stage of a run, by name. Rank 0 reads and writes it."""

    def __init__(
        self, path: str, config: Config, X: Any, y: Any, ranks: Ranks, trials: int
    ) -> None:
        self._path, self._is_writer, self._saved_at = path, not ranks.rank, -np.inf
        data = [X, y, *(getattr(config, n) for n in OPTIONS if OPTIONS[n].scope == "data")]
        data += config.validation if isinstance(config.validation, tuple) else ()
        hashes = ranks.gather(hashlib.sha256("".join(map(digest, data)).encode()).hexdigest())
        self._identity = {"trials": trials, "number of ranks": ranks.size, "data": hashes}
        self._identity |= settings_of(config)
        self._config, self._captured = config, ranks.first(captured_by(config))
        self.ranking: list[int] | None = None  # places among the race's entries, the best first
        self.states: dict[str, TrainState] = {}
        self.first_format = storage.FORMAT_VERSION  # of the release that began the run
        exists = self._is_writer and Path(path).exists()
        if (content := ranks.first(Path(path).read_bytes() if exists else None)) is not None:
            self._restore(content)

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= SECONDS_BETWEEN_SAVES

    def save(self, stage: str, state: TrainState) -> None:
        self.states[stage] = state
        self.write()

    def drop_best_candidate(self) -> None:
        self.ranking, self.states = (self.ranking or [])[1:], {}

    def write(self) -> None:
        stages: dict[str, Any] = {}
        arrays: dict[str, Any] = {}
        for name, own in self.states.items():
            stages[name] = vars(own) | {key: list(vars(own)[key]) for key in _NAMED_ARRAYS}
            for key in _NAMED_ARRAYS:
                arrays |= {f"{name}/{key}/{k}": array for k, array in vars(own)[key].items()}
        if self._is_writer:
            description = {
                "identity": self._identity,
                # A function may change what it captures, as one that keeps a log does. A new
                # process then brings the first values, and this process the latest.
                "captured": [self._captured, captured_by(self._config)],
                "first_format": self.first_format,
                "ranking": self.ranking,
                "stages": stages,
            }
            write_atomically(self._path, storage.pack("checkpoint", description, arrays))
        self._saved_at = time.monotonic()

    def _restore(self, content: bytes) -> None:
        description, arrays, version = storage.unpack("checkpoint", content, self._path)
        if version == 2:
            ranking = [description["winner"]]
            description |= {"captured": [self._captured], "first_format": 2, "ranking": ranking}
            description["identity"]["layers"] = "None"
        for name, value in self._identity.items():
            if description["identity"].get(name) != value:
                raise self._differs_in(name)
        for name, value in self._captured.items():
            if all(known.get(name) != value for known in description["captured"]):
                raise self._differs_in(
                    f"{name}, or in a value that its {name} uses, even one that it only prints"
                )
        self._captured = description["captured"][0]
        self.ranking, self.first_format = description["ranking"], description["first_format"]
        for stage, saved in description["stages"].items():
            for name in "best_score", "best_epoch", "former_epoch", "stale_epochs", "temperature":
                saved[name] = np.array(saved[name])
            for name in _NAMED_ARRAYS:
                saved[name] = {key: arrays[f"{stage}/{name}/{key}"] for key in saved[name]}
                if version == 2:
                    saved[name] = migrations.with_layer_paths(saved[name])
            self.states[stage] = TrainState(**saved)

    def _differs_in(self, what: str) -> InputError:
        return InputError(
            f"The checkpoint {self._path} is from a run that differs in its {what}. Make the same "
            "call as then, or name another file to start afresh."
        )
