"""Finds the cores and the memory that this process may use.

Containers, systemd and Slurm set their limits through Linux's cgroups. A limit binds every group
below its own, so the process's group and all those above it are read.
"""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

MEMBERSHIP = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    is_linux = hasattr(os, "sched_getaffinity")
    counts = [len(os.sched_getaffinity(0)) if is_linux else os.cpu_count() or 1]
    for group in _groups("cpu"):
        # Version 2 has the quota and its period in one file, and version 1 in two.
        found = _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(found) == 2:
            counts.append(math.ceil(found[0] / found[1]))
    return min(counts)


def usable_memory() -> int:
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _groups("memory"):
        sizes += _numbers(group, "memory.max", "memory.high", "memory.limit_in_bytes")
    return min(sizes)


def _groups(controller: str) -> Iterator[Path]:
    for line in _text(MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        # Version 2 names no controller. Version 1 mounts a tree for each.
        if not controllers or controller in controllers.split(","):
            root, own = CGROUPS / controller if controllers else CGROUPS, PurePosixPath(path[1:])
            yield from (root / each for each in (own, *own.parents))


def _numbers(group: Path, *names: str) -> list[int]:
    """Reads the numbers in these files, leaving out "max" and -1, which mean no limit."""
    return [int(word) for name in names for word in _text(group / name).split() if word.isdecimal()]


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
