"""How much memory there is. The system lends more than it has, and then kills the process that uses it."""

import functools
import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Self

import torch

from rollick._core.saving.disk import format_bytes

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class CapacityError(MemoryError, RuntimeError):
    """A storage would not fit in memory."""

    needed_bytes: int

    @classmethod
    def of(cls, max_size: int, needed_bytes: int, device: torch.device) -> Self:
        """Return the error for a storage of ``max_size`` items."""
        error = cls(
            f"max_size={max_size} of these items needs {format_bytes(needed_bytes)} ({needed_bytes} bytes), which "
            f"does not fit in the memory of {device}. Lower it, or keep the items on disk with "
            "LazyMemmapStorage (memmap)."
        )
        error.needed_bytes = needed_bytes
        return error


@functools.cache
def memory_limit() -> float:
    """Return the bytes of memory that this machine or container has, or infinity if that is unknown."""
    limits = [math.inf]
    with suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)
