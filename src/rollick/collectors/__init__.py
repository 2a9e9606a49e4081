"""Collectors: a policy in envs, as an iterable of batches."""

from rollick._core.compat.torchrl_names import with_torchrl_paths
from rollick.collectors.base import BaseCollector
from rollick.collectors.distributed import RayCollector
from rollick.collectors.evaluator import Evaluator
from rollick.collectors.processes import (
    AsyncCollector,
    MultiAsyncCollector,
    MultiCollector,
    MultiSyncCollector,
)
from rollick.collectors.single import Collector
from rollick.collectors.utils import split_trajectories

SyncDataCollector = Collector
MultiSyncDataCollector = MultiSyncCollector
MultiaSyncDataCollector = MultiAsyncCollector

__all__ = [
    "AsyncCollector",
    "BaseCollector",
    "Collector",
    "Evaluator",
    "MultiAsyncCollector",
    "MultiCollector",
    "MultiSyncCollector",
    "MultiSyncDataCollector",
    "MultiaSyncDataCollector",
    "RayCollector",
    "SyncDataCollector",
    "split_trajectories",
]

__getattr__ = with_torchrl_paths(__name__)
