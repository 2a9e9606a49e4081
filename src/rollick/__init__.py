"""Reinforcement learning for PyTorch: TorchRL's building blocks at the speed of a hand-written loop."""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any

from rollick._core.compat.torchrl_names import absence_of

if TYPE_CHECKING:
    from rollick._capture import capture
    from rollick.training import load, train
    from rollick.training import plot_figure as plot

__version__ = "0.3.0"
__all__ = ["capture", "load", "plot", "train"]

_PACKAGES = ("_utils", "collectors", "data", "envs", "modules", "objectives", "record", "training")


def __getattr__(name: str) -> Any:
    # Lazy, so that `rollick --help` answers without importing torch.
    if name == "capture":
        return importlib.import_module("rollick._capture").capture
    if name in __all__:
        return getattr(importlib.import_module("rollick.training"), "plot_figure" if name == "plot" else name)
    if name in _PACKAGES:
        return importlib.import_module(f"rollick.{name}")
    if name in ("compile_with_warmup", "logger", "timeit", "torchrl_logger"):  # where TorchRL has them
        return getattr(importlib.import_module("rollick._utils"), name.removeprefix("torchrl_"))
    raise absence_of(__name__, name, sys._getframe(1))
