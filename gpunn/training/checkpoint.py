"""The file from which a run goes on, and telling whether two runs are the same one."""

import functools
import hashlib
import time
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from gpunn.backend.arrays import is_sparse
from gpunn.backend.device import to_host
from gpunn.backend.ranks import Ranks
from gpunn.errors import InputError
from gpunn.files import write_atomically
from gpunn.model import Model, storage
from gpunn.tables.frames import by_position, is_frame
from gpunn.tables.intake import as_array_or_frame
from gpunn.training.checks import GivenWeights
from gpunn.training.config import OPTIONS, Config
from gpunn.training.state import TrainState

SECONDS_BETWEEN_SAVES = 30
_NAMED_ARRAYS = "variables", "totals"  # of a state; the rest of it is JSON
_HASHED_CELLS = 2**20  # at a time


def settings_of(config: Config) -> dict[str, str]:
    """The same in every process for the same settings: no addresses, and no rows."""
    return {n: _summary(getattr(config, n)) for n in OPTIONS if OPTIONS[n].scope == "setting"}


def _summary(value: Any) -> str:
    if isinstance(value, tuple) and not all(isinstance(item, int) for item in value):
        return "a pair"
    if isinstance(value, functools.partial):
        return str(list(map(_summary, [value.func, *value.args, *value.keywords.values()])))
    if code := getattr(value, "__code__", None):  # two lambdas have the same name
        constants = [constant for constant in code.co_consts if np.isscalar(constant)]
        return f"{value.__qualname__} {zlib.crc32(code.co_code)} {code.co_names} {constants}"
    if " at 0x" not in repr(value):
        return repr(value)
    numbers = {k: v for k, v in getattr(value, "__dict__", {}).items() if np.isscalar(v)}
    return f"{type(value).__qualname__}{numbers or ''}"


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
        self.winner: int | None = None  # its place among the race's entries
        self.states: dict[str, TrainState] = {}
        exists = self._is_writer and Path(path).exists()
        if (content := ranks.first(Path(path).read_bytes() if exists else None)) is not None:
            self._restore(content)

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= SECONDS_BETWEEN_SAVES

    def save(self, stage: str, state: TrainState) -> None:
        self.states[stage], stages = state, {}
        arrays: dict[str, Any] = {}
        for name, own in self.states.items():
            stages[name] = vars(own) | {key: list(vars(own)[key]) for key in _NAMED_ARRAYS}
            for key in _NAMED_ARRAYS:
                arrays |= {f"{name}/{key}/{k}": array for k, array in vars(own)[key].items()}
        if self._is_writer:
            description = {"identity": self._identity, "winner": self.winner, "stages": stages}
            write_atomically(self._path, storage.pack("checkpoint", description, arrays))
        self._saved_at = time.monotonic()

    def _restore(self, content: bytes) -> None:
        description, arrays, _ = storage.unpack("checkpoint", content, self._path)
        for name, value in self._identity.items():
            if description["identity"].get(name) != value:
                raise InputError(
                    f"The checkpoint {self._path} is from a run that differs in its {name}. Make "
                    "the same call as then, or name another file to start afresh."
                )
        self.winner = description["winner"]
        for stage, saved in description["stages"].items():
            for name in "best_score", "best_epoch", "former_epoch", "stale_epochs", "temperature":
                saved[name] = np.array(saved[name])
            for name in _NAMED_ARRAYS:
                saved[name] = {key: arrays[f"{stage}/{name}/{key}"] for key in saved[name]}
            self.states[stage] = TrainState(**saved)


def digest(data: Any) -> str:
    """Of the values as they were given, which no device or thread count can round."""
    if isinstance(data, Model):
        return "".join(digest(a) for m in data.fitted.members for a in m.parameters.values())
    if isinstance(data, GivenWeights):
        return "".join(digest(array) for layer in data.layers for array in layer)
    if data is None:
        return "none"
    table = as_array_or_frame(data, "The data")
    if is_sparse(table):
        return "".join(map(digest, (table.shape, table.data, table.indices, table.indptr)))
    hashed = hashlib.sha256(f"{table.shape} {list(getattr(table, 'columns', ()))}".encode())
    if is_frame(table) or table.dtype.kind not in "biuf":
        from pandas.util import hash_pandas_object

        dtypes = getattr(table, "dtypes", ())  # the same cells may be categories, or numbers
        hashed.update(str([(dtype.kind, dtype.name == "category") for dtype in dtypes]).encode())
        table = hash_pandas_object(table if is_frame(table) else by_position(table), index=False)
        table = table.to_numpy()
    rows = max(1, _HASHED_CELLS * len(table) // max(1, table.size))
    for start in range(0, len(table), rows):
        hashed.update(to_host(table[start : start + rows]).tobytes())
    return hashed.hexdigest()
