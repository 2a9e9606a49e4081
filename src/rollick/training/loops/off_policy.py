"""Collect a few steps into a replay buffer, and learn from samples of it."""

import math
import warnings
from typing import Any, cast

import torch
from torch import Tensor

from rollick._core.batch import Batch
from rollick._core.saving.disk import format_bytes
from rollick.data import (
    LazyMemmapStorage,
    LazyTensorStorage,
    MultiStep,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)
from rollick.data.replay_buffers.storages.memory import CapacityError
from rollick.data.replay_buffers.storages.pictures import MemmapPictureStorage, PictureStorage
from rollick.training.agent.policy import Agent
from rollick.training.loops.acting import observation_names
from rollick.training.loops.base import Loop, Report
from rollick.training.loops.collection import Collection
from rollick.training.loops.hindsight import Hindsight
from rollick.training.loops.learner import Learner, Metrics
from rollick.training.settings.families import OffPolicySettings

_SAMPLE_BYTES = 4_000_000  # minibatches are sampled together up to this size, which spreads a sample's cost


class OffPolicyLoop(Loop):
    """The loop that collects steps into a replay buffer and learns from samples of it, after a random warm-up.

    Its settings are `OffPolicySettings`. A minibatch holds the observations and ``"action"``, and under ``"next"`` the
    following observations, ``"reward"``, ``"done"`` and ``"terminated"``.

    Args:
        agent: The policy to train, whose actor acts in the envs.
        learner: What makes the updates.
        exploration: A module that may change the actor's action while collecting, such as `EGreedyModule`. Once the
            warm-up is over, its ``step(frames)`` is called after each batch. By default there is none.
        td_error_is_squared: Set this if the loss writes the square of the error under ``"td_error"``. Prioritized
            replay then takes the square root.
    """

    buffer: TensorDictReplayBuffer

    def __init__(
        self, agent: Agent, learner: Learner, exploration: Any = None, *, td_error_is_squared: bool = False
    ) -> None:
        super().__init__(agent, learner)
        self.settings = settings = cast(OffPolicySettings, learner.settings)
        if min(settings.warmup_frames, settings.buffer_size) > settings.total_frames:
            warnings.warn(
                f"warmup_frames is {settings.warmup_frames:,} and total_frames only {settings.total_frames:,}, so "
                "the run ends before any learning. Raise total_frames, or lower warmup_frames.",
                stacklevel=2,
            )
        self.exploration = exploration
        self.buffer = _make_buffer(settings, agent)
        self._takes_root = td_error_is_squared and not settings.rules.squares_priorities
        self._multi_step = MultiStep(settings.gamma, settings.n_steps)
        self._frame_bytes = 0
        if settings.her:
            self._parts["hindsight"] = Hindsight(settings, agent)
        # With a mask the policy warms up itself. Epsilon-greedy is wholly random then, and a new categorical nearly.
        random_frames = settings.warmup_frames if agent.mask_key is None else 0
        self._collection = self._parts["collection"] = Collection(
            settings, agent, exploration, (), random_frames
        )

    def advance(self) -> Report:
        batch, episodes = self._collection.collect(self.frames)
        copies = self._parts["hindsight"].follow(batch) if self.settings.her else None
        self._remember(batch, in_order=True)
        if copies is not None:
            self._remember(copies, in_order=False)
        before, self.frames = self.frames, self.frames + math.prod(batch.size)
        # The buffer may be short of the frame count, after a resume from a checkpoint that left it out.
        if min(len(self.buffer), self.frames) < min(self.settings.warmup_frames, self.settings.buffer_size):
            return Report((), episodes)
        episodes["learning_rate"] = [self.learner._follow_schedule(before)]
        if self.settings.prioritized and self.settings.anneal_beta:
            left = max(1 - self.frames / self.settings.total_frames, 0)
            cast(Any, self.buffer.sampler).beta = 1 - left * (1 - self.settings.priority_beta)
        metrics = self._learn(self._updates_by(self.frames) - self._updates_by(before))
        if self.exploration is not None:
            self.exploration.step(self.frames - before)
        return Report(metrics, episodes)

    def _diagnose(self) -> dict[str, float]:
        storage = cast(LazyTensorStorage, self.buffer.storage)
        return self._mean_q(len(storage), lambda rows: storage.read_steps(rows).values)

    def _updates_by(self, frames: int) -> int:
        return math.floor(frames * self.settings.updates_per_frame)

    def _remember(self, batch: Batch, in_order: bool) -> None:
        """Store steps. Only those that follow each other ``in_order`` can have their rewards summed."""
        self._scale_rewards(batch)
        self._count_observations(batch)
        if not self._frame_bytes:
            self._frame_bytes = sum(value[0, 0].nbytes for value in batch.values.values())
        if self.settings.n_steps > 1 and not in_order:
            batch["steps_to_next_obs"] = torch.ones(
                batch.size, dtype=torch.int64, device=batch["action"].device
            )
        elif self.settings.n_steps > 1:
            summed = self._multi_step._on_batch(batch)
            batch = batch.holding({key: summed[key] for key in [*batch.values, "steps_to_next_obs"]})
        try:
            self.buffer._extend_batch(batch)
        except CapacityError as error:
            raise ValueError(
                f"A buffer of {self.settings.buffer_size:,} frames needs {format_bytes(error.needed_bytes)}, which "
                "does not fit in memory. Lower --buffer-size, or put it on disk with --buffer-storage memmap."
            ) from error

    def _learn(self, updates: int) -> list[Metrics]:
        size, prioritized = self.settings.batch_size, self.settings.prioritized
        together = 1 if prioritized else max(_SAMPLE_BYTES // (size * self._frame_bytes), 1)
        metrics: list[Metrics] = []
        for done in range(0, updates, together):
            count = min(together, updates - done)
            sample = self.buffer._sample_batch(size * count).values
            index = sample.pop("index")
            if count > 1:
                stacked = {
                    key: value.unflatten(0, (count, size)) for key, value in self._on_device(sample).items()
                }
                metrics += self.learner._learn(self._with_network_inputs, stacked)
                continue
            terms, td_error = self._learn_once(sample)
            metrics.append(terms)
            if prioritized and terms:
                self.buffer.update_priority(index, self._priority(td_error, size))
        return metrics

    def _priority(self, td_error: Tensor | None, rows: int) -> Tensor:
        if td_error is None:
            raise ValueError(
                f"{self.settings.algorithm}'s update writes no 'td_error' into its minibatch, which prioritized "
                "replay needs. Write it, or drop --prioritized."
            )
        priority = td_error.reshape(rows, -1).amax(-1)
        return priority.sqrt() if self._takes_root else priority


def _make_buffer(settings: OffPolicySettings, agent: Agent) -> TensorDictReplayBuffer:
    size, is_mapped = settings.buffer_size, settings.buffer_storage == "memmap"
    device = settings.device if settings.buffer_storage == "device" else "cpu"
    stacks = [observation_names(agent)[position] for position in agent.inputs.images]
    storage: LazyTensorStorage
    if stacks and device == "cpu":
        new_pictures = max((stack.channels for stack in agent.preprocessing.pictures.values()), default=1)
        storage = (MemmapPictureStorage if is_mapped else PictureStorage)(
            size, stacks, new_pictures=new_pictures
        )
    else:
        storage = LazyMemmapStorage(size) if is_mapped else LazyTensorStorage(size, device=device)
    if not settings.prioritized:
        return TensorDictReplayBuffer(storage=storage)
    return TensorDictPrioritizedReplayBuffer(
        storage=storage, alpha=settings.priority_alpha, beta=settings.priority_beta
    )
