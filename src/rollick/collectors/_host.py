"""The part of a process or Ray collector that runs in a worker: a plain `Collector`."""

import warnings
from typing import Any, cast

import numpy as np
import torch
from torch import nn

from rollick._core import arrays
from rollick._core.keys import Key
from rollick._core.layout import Frame
from rollick._core.saving.generators import generator_states, restore_generators, seed_generators
from rollick._core.seeds import derive_seed
from rollick._core.workers.pool import Reply
from rollick.collectors._statistics import learning_normalizers
from rollick.collectors.episodes import TRAJECTORY_IDS
from rollick.collectors.single import Collector
from rollick.collectors.weights import load_weights
from rollick.envs.batched.creator import Registrations
from rollick.envs.batched.rows import refuse_own_statistics

TRAINING = ".training"
"""Where an update has each module's mode. No weight's name starts with a dot."""


class CollectorHost:
    """Worker ``index`` of ``count``. Its episode ids leave that remainder, so no other worker has them."""

    def __init__(
        self,
        count: int,
        registrations: Registrations,
        shares_statistics: bool,
        index: int,
        options: dict[str, Any],
    ) -> None:
        registrations.install()
        self.index, self.count = index, count
        self.normalizers = learning_normalizers(options["create_env_fn"]) if shares_statistics else []
        for normalizer in self.normalizers:
            normalizer._take_report()  # it keeps one from now on
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "frames_per_batch=")  # the parent sets the true number
            self.collector = Collector(frames_per_batch=1, **options)
        if not shares_statistics:
            refuse_own_statistics(self.collector.env)

    def describe(self, _: Frame) -> Reply:
        return self.collector.env.batch_size, {}

    def collect(
        self,
        weights: Frame,
        frames: int,
        at_random: bool,
        unused_id: int,
        kept: frozenset[Key] | None,
        capture: bool | None,
        statistics: list[Any],
    ) -> Reply:
        """Take any new weights, all at once, and then collect a batch."""
        collector = self.collector
        if weights:
            weights, policy = dict(weights), cast(nn.Module, collector.policy)
            if modes := weights.pop(TRAINING):
                for module, training in zip(policy.modules(), modes, strict=True):
                    module.training = training
            load_weights(policy, {name: _as_tensor(value) for name, value in weights.items()})
        collector.frames_per_batch, collector._unused_id = frames, max(unused_id, collector._unused_id)
        if kept != collector._kept:
            collector._kept = kept
        collector._capture = capture
        for normalizer, state in zip(self.normalizers, statistics, strict=True):
            normalizer._start_from(*state)
        batch = collector._collect(at_random)
        collector._frames += frames
        columns = {key: host_array(value) for key, value in batch.values.items()}
        if TRAJECTORY_IDS in columns:
            columns[TRAJECTORY_IDS] = columns[TRAJECTORY_IDS] * self.count + self.index
        reports = [normalizer._take_report() for normalizer in self.normalizers]
        return (batch.size, dict(batch.groups), collector._unused_id, reports), columns

    def set_seed(self, _: Frame, seed: int, static_seed: bool) -> Reply:
        # First, so that the env's own seeding has the last word.
        seed_generators(derive_seed(seed, "collector"))
        return self.collector.set_seed(seed, static_seed), {}

    def reset(self, _: Frame) -> Reply:
        self.collector.reset()
        return None, {}

    def dump_videos(self, _: Frame, step: int) -> Reply:
        self.collector._dump_videos(step)
        return None, {}

    def save(self, _: Frame) -> Reply:
        return {"collector": self.collector.state_dict(), **generator_states()}, {}

    def load(self, _: Frame, state: dict[str, Any]) -> Reply:
        """Restore what `save` gave, and return the warnings for the parent to give."""
        with warnings.catch_warnings(record=True, action="always") as caught:
            self.collector.load_state_dict(state["collector"])
        restore_generators(state)
        return [str(warning.message) for warning in caught], {}

    def close(self) -> None:
        self.collector.shutdown()


def host_array(value: Any) -> Any:
    """Return a tensor in host memory, which it may share: as a NumPy array, if NumPy has its dtype."""
    if not isinstance(value, torch.Tensor):
        return value
    return value.detach().cpu() if value.dtype is torch.bfloat16 else value.numpy(force=True)


def _as_tensor(value: Any) -> Any:
    return arrays.to_tensor(value) if isinstance(value, np.ndarray) else value
