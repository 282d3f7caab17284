"""How a job is shared out between threads. That rests on its shapes, so results repeat."""

import math
from dataclasses import dataclass
from itertools import pairwise

from gpunn.engines.base import Job
from gpunn.engines.cpu.builder import Target

_PASS_ROWS = 256  # more at a time would push the activations out of the cache
_SHARD_ROWS = 32  # with fewer, summing a shard's gradient costs as much as computing it
_SUMMING_ROWS = 8  # about as many rows as a shard could compute in the time that it takes to sum
_SHARD_WORK = 80_000  # multiply-adds in feedforward; with fewer, threads mostly wait
_CREW_WORK = 2_000_000  # the same for a crew, which waits after every kernel
_NARROW_SIZE = 160  # parameters; so few can be unrolled, with rows along the lanes
_MOST_TURNS = 8


@dataclass(frozen=True)
class Split:
    """One member's batch goes to `shards` threads, each with a gradient of its own, which take
    their rows in `passes` passes. Or else a `crew` of threads shares each kernel."""

    batch: int
    rows: int  # in each pass; any beyond the batch are absent
    shards: int = 1
    passes: int = 1
    crew: int = 1
    is_narrow: bool = False

    @property
    def threads(self) -> int:
        return self.shards * self.crew


def choose_split(job: Job, threads: int, target: Target, *, scatters: bool) -> Split:
    """A step that `scatters` rows into a gradient clears it first, so it takes them in one pass."""
    batch, work = job.batch, job.batch * job.size
    # A crew keeps one gradient, and each thread reads only its share of the weights. But it has
    # no passes to keep a large batch's activations in the cache.
    caches = job.size * target.itemsize / target.processor.cache_bytes
    if caches > (0.75 if batch <= 2 * _PASS_ROWS else 2):
        crew = _team_size(job.members, threads, work // _CREW_WORK, overhead=0.01)
        return Split(batch, batch, crew=crew)
    most = min(batch // _SHARD_ROWS, work // _SHARD_WORK)
    shards = _team_size(job.members, threads, most, overhead=_SUMMING_ROWS / batch)
    passes = 1 if scatters else -(-batch // (shards * _PASS_ROWS))
    rows = -(-batch // (shards * passes))
    # Each parameter costs a sum across lanes.
    if job.size <= min(_NARROW_SIZE, 2 * rows) and not scatters:
        return Split(batch, target.vectors(rows) * target.lanes, shards, passes, is_narrow=True)
    return Split(batch, rows, shards, passes)


def turns(steps: int, members: int, teams: int) -> list[tuple[int, int]]:
    """Ranges of steps. Members take turns at them, if the teams would otherwise end unevenly."""
    count = min(steps, _MOST_TURNS, teams // math.gcd(members, teams)) if members > teams else 1
    return list(pairwise(steps * turn // count for turn in range(count + 1)))


def _team_size(members: int, threads: int, most: int, overhead: float) -> int:
    """The threads for each member. Each after the first adds `overhead` to the member's work."""

    def speed(size: int) -> float:
        return min(members, threads // size) * size / (1 + overhead * (size - 1))

    return max(range(1, max(1, min(most, threads)) + 1), key=speed)
