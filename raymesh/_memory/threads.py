"""Threads for copying, since one core can't use all of the memory's bandwidth."""

import contextlib
import functools
import math
import operator
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_MOST_THREADS = 8
_CGROUP = Path("/sys/fs/cgroup")
_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])  # v2 and v1.


def usable_cores() -> int:
    """Those that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _quota(_CGROUP) or cores or 1)


@functools.cache
def _quota(cgroup: Path) -> int | None:
    for names in _QUOTA_FILES:
        with contextlib.suppress(OSError, ValueError):  # No limit is written "max", or -1.
            words = " ".join((cgroup / name).read_text() for name in names).split()
            quota, period = map(int, words)
            if quota > 0:
                return math.ceil(quota / period)
    return None


def copying_threads(processes: int = 1) -> int:
    """For each of that many processes that copy on this host at once."""
    return min(max(usable_cores() // processes, 1), _MOST_THREADS)


def run_in_threads(jobs: Sequence[Callable[[], object]], threads: int) -> None:
    """For a caller that is blocked meanwhile."""
    if threads == 1 or len(jobs) <= 2:
        for job in jobs:
            job()
    else:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(operator.call, jobs))
