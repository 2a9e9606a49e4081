"""How many cores this process may use, and whether workers can spare any of their time."""

import contextlib
import math
import os
import sys
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")
_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])  # of versions 2 and 1


def usable_cores() -> int:
    """Return the cores that this process may run on, or a container's quota of CPU time if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in _QUOTA_FILES:
        with contextlib.suppress(OSError, ValueError):  # no such files, or "max" for no limit
            quota, period = map(int, " ".join((_CGROUP / name).read_text() for name in names).split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


def spinning_pays(workers: int) -> bool:
    """Tell whether so many workers should stay awake between calls.

    They would use up a quota of CPU time, and on crowded cores they would only pass the turn around.
    """
    if sys.platform != "linux":
        return False
    cores = usable_cores()
    return cores > 1 and cores == len(os.sched_getaffinity(0)) and workers <= 2 * cores
