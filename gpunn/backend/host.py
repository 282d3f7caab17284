"""The memory and cores that this process may really use."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_ROOT = Path("/")


class _CgroupFiles(NamedTuple):
    """The names that one version of Linux's control groups gives to its memory figures."""

    mount: str
    limit: str
    usage: str
    caches: tuple[str, str]  # entries of memory.stat that count as usage, but can be reclaimed


_CGROUP_V2 = _CgroupFiles(
    mount="sys/fs/cgroup",
    limit="memory.max",
    usage="memory.current",
    caches=("active_file", "inactive_file"),
)
_CGROUP_V1 = _CgroupFiles(
    mount="sys/fs/cgroup/memory",
    limit="memory.limit_in_bytes",
    usage="memory.usage_in_bytes",
    caches=("total_active_file", "total_inactive_file"),
)


def free_memory() -> int:
    """Count the free bytes. psutil knows the machine's, but not a container's or a job's limit."""
    import psutil

    return max(0, min([int(psutil.virtual_memory().available), *_room_in_control_groups()]))


def allowed_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _room_in_control_groups() -> Iterator[int]:
    """Yield the bytes left in this process's group, and in each group above it that has a limit."""
    membership = _ROOT / "proc/self/cgroup"
    if not membership.exists():
        return
    for line in membership.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        files = _CGROUP_V1 if controllers else _CGROUP_V2
        group = Path(name.lstrip("/"))
        for level in group, *group.parents:  # a container sees its group as the top one
            folder = _ROOT / files.mount / level
            with contextlib.suppress(OSError, ValueError):  # it is hidden, or its limit is "max"
                limit = int((folder / files.limit).read_text())
                usage = int((folder / files.usage).read_text())
                yield limit - usage + _reclaimable(folder / "memory.stat", files.caches)


def _reclaimable(statistics: Path, names: tuple[str, str]) -> int:
    lines = statistics.read_text().splitlines() if statistics.exists() else []
    return sum(int(count) for name, count in map(str.split, lines) if name in names)
