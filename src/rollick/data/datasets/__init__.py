"""Offline datasets as replay buffers."""

from rollick.data.datasets.d4rl import D4RLExperienceReplay
from rollick.data.datasets.minari_replay import MinariExperienceReplay

__all__ = ["D4RLExperienceReplay", "MinariExperienceReplay"]
