"""Which items a replay buffer returns."""

from rollick.data.replay_buffers.samplers.prioritized import PrioritizedSampler
from rollick.data.replay_buffers.samplers.prioritized_slices import PrioritizedSliceSampler
from rollick.data.replay_buffers.samplers.slice_passes import SliceSamplerWithoutReplacement
from rollick.data.replay_buffers.samplers.slices import SliceSampler
from rollick.data.replay_buffers.samplers.uniform import RandomSampler, SamplerWithoutReplacement

__all__ = [
    "PrioritizedSampler",
    "PrioritizedSliceSampler",
    "RandomSampler",
    "SamplerWithoutReplacement",
    "SliceSampler",
    "SliceSamplerWithoutReplacement",
]
