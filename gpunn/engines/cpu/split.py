"""How a job is shared out between threads. That depends on its shapes alone, so results repeat."""

import math
from dataclasses import dataclass
from itertools import pairwise

from gpunn.engines.base import Job
from gpunn.engines.cpu.builder import Target
from gpunn.engines.integers import ceil_div

_PASS_ROWS = 256  # more at a time would push the activations out of the cache
_SHARD_ROWS = 32  # with fewer, summing a shard's gradient costs as much as computing it
_SUMMING_ROWS = 8  # about as many rows as a shard could compute in the time that it takes to sum
_SHARD_WORK = 80_000  # multiply-adds in feedforward; with fewer, threads mostly wait
_PART_WORK = 2_000_000  # the same for threads that share each kernel, and wait after every one
_PART_OVERHEAD = 0.01  # each such thread adds this share to a step's work
_NARROW_SIZE = 160  # up to this many parameters can be unrolled, with rows along the lanes
_NARROW_SIZE_PER_ROW = 2  # each parameter then costs a sum across lanes, which needs enough rows
_MOST_TURNS = 8  # each turn costs a native call for every member

# Kernels are split when the parameters fill this many second-level caches. A large batch needs
# more, since split kernels have no passes to keep its activations in the cache.
_CACHES_TO_SPLIT_KERNELS = 0.75
_CACHES_TO_SPLIT_LARGE_BATCH = 2
_LARGE_BATCH = 2 * _PASS_ROWS


@dataclass(frozen=True)
class Split:
    """How one member's step is shared between threads, in one of two ways.

    The batch may be cut into `shards`, each with a thread and a gradient to itself. Or else each
    kernel may be cut into `parts`. There is then one gradient, and each thread reads only its
    share of the parameters.
    """

    batch: int
    rows: int  # in each pass; any beyond the batch are absent
    shards: int = 1
    passes: int = 1  # a shard takes its rows in this many passes, and adds up their gradients
    parts: int = 1
    is_narrow: bool = False  # whether rows lie along the lanes, as in narrow.py

    @property
    def threads(self) -> int:
        return self.shards * self.parts


def choose_split(job: Job, threads: int, target: Target, *, scatters: bool) -> Split:
    """A step that `scatters` rows into a gradient clears it first, so it takes them in one pass."""
    batch = job.batch
    work = batch * job.size
    caches = job.size * target.itemsize / target.processor.l2_bytes
    limit = _CACHES_TO_SPLIT_LARGE_BATCH if batch > _LARGE_BATCH else _CACHES_TO_SPLIT_KERNELS
    if caches > limit:
        parts = _threads_per_member(job.members, threads, work // _PART_WORK, _PART_OVERHEAD)
        return Split(batch, batch, parts=parts)

    most_shards = min(batch // _SHARD_ROWS, work // _SHARD_WORK)
    shards = _threads_per_member(job.members, threads, most_shards, _SUMMING_ROWS / batch)
    passes = 1 if scatters else ceil_div(batch, shards * _PASS_ROWS)
    rows = ceil_div(batch, shards * passes)
    if job.size <= min(_NARROW_SIZE, _NARROW_SIZE_PER_ROW * rows) and not scatters:
        return Split(batch, target.padded(rows), shards, passes, is_narrow=True)
    return Split(batch, rows, shards, passes)


def turns(steps: int, members: int, at_once: int) -> list[tuple[int, int]]:
    """Cut a call's steps into ranges, so that all threads stay busy to the end.

    Only `at_once` members can run at a time. If that does not divide the number of members, some
    threads would idle through the last round, unless the members take turns at shorter ranges.
    """
    count = 1
    if members > at_once:
        count = min(steps, _MOST_TURNS, at_once // math.gcd(members, at_once))
    return list(pairwise(steps * turn // count for turn in range(count + 1)))


def _threads_per_member(members: int, threads: int, most: int, overhead: float) -> int:
    """Choose the fastest number. Each thread after the first adds `overhead` to a member's work."""

    def speed(count: int) -> float:
        members_at_once = min(members, threads // count)
        return members_at_once * count / (1 + overhead * (count - 1))

    largest = max(1, min(most, threads))
    return max(range(1, largest + 1), key=speed)
