"""Replay buffers, each made of a storage and a sampler."""

from rollick.data.replay_buffers.buffer import PrioritizedReplayBuffer, ReplayBuffer
from rollick.data.replay_buffers.samplers import (
    PrioritizedSampler,
    PrioritizedSliceSampler,
    RandomSampler,
    SamplerWithoutReplacement,
    SliceSampler,
    SliceSamplerWithoutReplacement,
)
from rollick.data.replay_buffers.storages import (
    CompressedListStorage,
    LazyMemmapStorage,
    LazyTensorStorage,
    ListStorage,
    TensorStorage,
)
from rollick.data.replay_buffers.tensordict_buffer import (
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)
from rollick.data.replay_buffers.writers import RoundRobinWriter, TensorDictRoundRobinWriter

__all__ = [
    "CompressedListStorage",
    "LazyMemmapStorage",
    "LazyTensorStorage",
    "ListStorage",
    "PrioritizedReplayBuffer",
    "PrioritizedSampler",
    "PrioritizedSliceSampler",
    "RandomSampler",
    "ReplayBuffer",
    "RoundRobinWriter",
    "SamplerWithoutReplacement",
    "SliceSampler",
    "SliceSamplerWithoutReplacement",
    "TensorDictPrioritizedReplayBuffer",
    "TensorDictReplayBuffer",
    "TensorDictRoundRobinWriter",
    "TensorStorage",
]
