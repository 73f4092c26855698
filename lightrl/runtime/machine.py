"""The memory and the cores that this process may use. Docker, Kubernetes, Slurm and systemd limit both by cgroups."""

import math
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def total_memory() -> int:
    return min([psutil.virtual_memory().total, *_memory_limits()])


def free_memory() -> int:
    used = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(limit - used for limit in _memory_limits())])


def free_shared_memory() -> float:
    """Docker gives a container 64 MB of it."""
    return shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else math.inf


def cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count() or 1
    quotas = [*_numbers("", "cpu.max"), *_numbers("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([allowed, *(math.ceil(quota / period) for quota, period in quotas if quota > 0)])


def _memory_limits() -> list[int]:
    return [limit for (limit,) in (*_numbers("", "memory.max"), *_numbers("memory", "memory.limit_in_bytes"))]


def _numbers(controller: str, *names: str) -> Iterator[list[int]]:
    """What these files hold in our cgroup and in each above it. `controller` is empty for version 2."""
    own = PurePosixPath()
    with suppress(OSError):
        for _, controllers, path in (line.split(":", 2) for line in _MEMBERSHIP.read_text().splitlines()):
            if controller in controllers.split(","):
                own = PurePosixPath(path.lstrip("/"))
    for group in (own, *own.parents):
        with suppress(OSError, ValueError):  # absent, or "max"
            yield [int(word) for name in names for word in (_CGROUPS / controller / group / name).read_text().split()]
