"""The memory and cores that this process may really use."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")
# For each version of Linux's control groups: where, the limit, the use, and the cache in that use.
_UNIFIED = "sys/fs/cgroup", "memory.max", "memory.current", ("active_file", "inactive_file")
_LEGACY = (
    *("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes"),
    ("total_active_file", "total_inactive_file"),
)


def free_memory() -> int:
    """In bytes. psutil knows the machine's, but not a container's or a batch job's limit."""
    import psutil

    return max(0, min([int(psutil.virtual_memory().available), *_room_in_control_groups()]))


def allowed_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _room_in_control_groups() -> Iterator[int]:
    """This process's group and each above it may have a limit. A container sees its own as top."""
    membership = _ROOT / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit, use, caches = _LEGACY if controllers else _UNIFIED
        group = Path(name.lstrip("/"))
        for folder in (_ROOT / mount / level for level in (group, *group.parents)):
            with contextlib.suppress(OSError, ValueError):  # it is hidden, or its limit is "max"
                room = int((folder / limit).read_text()) - int((folder / use).read_text())
                yield room + _reclaimable(folder / "memory.stat", caches)


def _reclaimable(statistics: Path, names: tuple[str, str]) -> int:
    lines = statistics.read_text().splitlines() if statistics.exists() else []
    return sum(int(count) for name, count in map(str.split, lines) if name in names)
