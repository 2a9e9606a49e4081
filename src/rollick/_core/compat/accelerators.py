"""Accelerators that start at their first use, as CUDA does, and the private queue where their seeds wait."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch


def has_started(module: Any) -> bool:
    """Tell whether the accelerator of a module such as ``torch.cuda`` is running. Asking does not start it."""
    return module.is_initialized() if hasattr(module, "is_initialized") else module.is_available()


def accelerator_is_running() -> bool:
    """Tell whether this process has started the accelerator that torch was built for."""
    device = torch.accelerator.current_accelerator()
    return device is not None and has_started(torch.get_device_module(device))


@contextlib.contextmanager
def keeping_pending_seeds(module: Any) -> Iterator[None]:
    """Let a seed that waits for the accelerator to start outlast any seeding in the block."""
    if not hasattr(module, "_lazy_seed_tracker") or has_started(module):
        yield
        return
    pending = copy.copy(module._lazy_seed_tracker)
    try:
        yield
    finally:
        module._lazy_seed_tracker = pending
        if has_started(module):
            for set_seed, _ in filter(None, pending.get_calls()):
                set_seed()
