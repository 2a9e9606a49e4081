"""Where a replay buffer keeps its items."""

from rollick.data.replay_buffers.storages.columns import LazyTensorStorage
from rollick.data.replay_buffers.storages.compressed import CompressedListStorage
from rollick.data.replay_buffers.storages.filled import TensorStorage
from rollick.data.replay_buffers.storages.lists import ListStorage
from rollick.data.replay_buffers.storages.memmap import LazyMemmapStorage

__all__ = ["CompressedListStorage", "LazyMemmapStorage", "LazyTensorStorage", "ListStorage", "TensorStorage"]
