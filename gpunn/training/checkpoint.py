"""The file from which a run goes on."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from gpunn import storage
from gpunn.backend.pool import Pool
from gpunn.errors import InputError
from gpunn.files import write_atomically
from gpunn.model import migrations
from gpunn.training.state import MEMBER_ARRAYS, TrainState

SECONDS_BETWEEN_SAVES = 30
_ARRAY_DICTS = "variables", "totals"  # These fields of a state are stored as arrays, not as JSON.


class Checkpoint:
    """The state of each stage of a run, by name. Only the pool's first process uses the file."""

    def __init__(
        self,
        path: str,
        identity: dict[str, Any],
        digest_captured: Callable[[], dict[str, str]],
        pool: Pool,
    ) -> None:
        """Read the file if it exists, and refuse one that is from another run.

        `identity` describes the call's data and settings. `digest_captured` describes the values
        that the user's own functions use at the moment.
        """
        self._path = path
        self._identity = identity
        self._digest_captured = digest_captured
        self._first_captured = pool.first(digest_captured())
        self._is_writer = pool.index == 0
        self._saved_at = -np.inf
        self.ranking: list[int] | None = None  # of the race's candidates, by place, the best first
        self.states: dict[str, TrainState] = {}
        self.first_format = storage.FORMAT_VERSION  # the format that the run was begun in
        exists = self._is_writer and Path(path).exists()
        content = pool.first(Path(path).read_bytes() if exists else None)
        if content is not None:
            self._restore(content)

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= SECONDS_BETWEEN_SAVES

    def save(self, stage: str, state: TrainState) -> None:
        self.states[stage] = state
        self.write()

    def drop_best_candidate(self) -> None:
        self.ranking = (self.ranking or [])[1:]
        self.states = {}

    def write(self) -> None:
        if self._is_writer:
            write_atomically(self._path, self._packed())
        self._saved_at = time.monotonic()

    def _packed(self) -> bytes:
        stages: dict[str, Any] = {}
        arrays: dict[str, Any] = {}
        for stage, state in self.states.items():
            stages[stage] = dict(vars(state))
            for field in _ARRAY_DICTS:
                named = getattr(state, field)
                stages[stage][field] = list(named)
                arrays |= {f"{stage}/{field}/{name}": array for name, array in named.items()}
        description = {
            "identity": self._identity,
            # A function may change what it captures, as one that keeps a log does. A new
            # process would then bring the first values, and this process the latest.
            "captured": [self._first_captured, self._digest_captured()],
            "first_format": self.first_format,
            "ranking": self.ranking,
            "stages": stages,
        }
        return storage.pack("checkpoint", description, arrays)

    def _restore(self, content: bytes) -> None:
        description, arrays, version = storage.unpack("checkpoint", content, self._path)
        if version == 2:
            description["identity"]["layers"] = "None"
            description["captured"] = [self._first_captured]
            description["first_format"] = 2
            description["ranking"] = [description["winner"]]
        self._require_same_run(description)
        self._first_captured = description["captured"][0]
        self.ranking = description["ranking"]
        self.first_format = description["first_format"]
        for stage, saved in description["stages"].items():
            for field in MEMBER_ARRAYS:
                saved[field] = np.array(saved[field])
            for field in _ARRAY_DICTS:
                saved[field] = {name: arrays[f"{stage}/{field}/{name}"] for name in saved[field]}
                if version == 2:
                    saved[field] = migrations.with_layer_paths(saved[field])
            self.states[stage] = TrainState(**saved)

    def _require_same_run(self, description: dict[str, Any]) -> None:
        for name, value in self._identity.items():
            if description["identity"].get(name) != value:
                raise self._differs_in(name)
        for name, value in self._first_captured.items():
            if all(known.get(name) != value for known in description["captured"]):
                raise self._differs_in(
                    f"{name}, or in a value that its {name} uses, even one that it only prints"
                )

    def _differs_in(self, what: str) -> InputError:
        return InputError(
            f"The checkpoint {self._path} is from a run that differs in its {what}. Make the same "
            "call as then, or name another file to start afresh."
        )
