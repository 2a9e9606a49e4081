"""What the loops share: their state, and the last steps from a stored batch to the one that a loss reads."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from rollick._core.batch import Batch
from rollick._core.keys import Key, join
from rollick.objectives.off_policy.base import OffPolicyLoss
from rollick.training.agent.normalizers import RunningMoments
from rollick.training.agent.policy import Agent
from rollick.training.loops.acting import observation_names
from rollick.training.loops.collection import PLAYING
from rollick.training.loops.learner import DIVERGED, Learner, Metrics

if TYPE_CHECKING:
    from rollick.data import ReplayBuffer


@dataclass(slots=True)
class Report:
    """The metrics of one batch, which `Loop.advance` returns."""

    updates: Sequence[Metrics] = ()
    """The terms of the updates, as tensors that may still be on their way from a device."""
    values: dict[str, list[float]] = field(default_factory=dict)
    """Other metrics, such as the return of each episode that ended in the batch."""

    def means(self) -> dict[str, float]:
        """Return each term's mean over the batch's updates. On a device, this waits for them to finish."""
        seen: dict[str, list[float]] = {}
        for metrics in self.updates:
            for names, values in metrics.items():
                for row in [values.tolist()] if values.ndim == 1 else values.tolist():
                    for name, value in zip(names, row, strict=True):
                        seen.setdefault(name, []).append(value)
        means = {name: sum(values) / len(values) for name, values in seen.items()}
        for name, mean in means.items():
            if name.startswith("loss") and not math.isfinite(mean):
                raise FloatingPointError(f"{name} became {mean}. {DIVERGED}")
        return means


class Loop:
    """The base class of the three loops. The trainer calls `advance` until ``frames`` reaches ``total_frames``.

    Attributes:
        frames: The frames that it has learned from so far.
        buffer: Its replay buffer, or None. Checkpoints save that apart from `state_dict`.
    """

    buffer: ReplayBuffer | None = None

    def __init__(self, agent: Agent, learner: Learner) -> None:
        self.agent = agent.to(learner.device)
        self.learner = learner
        self.frames = 0
        self._names = observation_names(agent)
        self._is_on_cpu = learner.device.type == "cpu"
        self._parts: dict[str, Any] = {"agent": agent, "learner": learner}  # all that has state of its own
        if agent.inputs.standardizer is not None:
            self._parts["observations"] = RunningMoments(agent.inputs.vector_size)

    def advance(self) -> Report:
        """Collect one batch, learn from it, and return its metrics."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """Return the loop's state as plain data, without the replay buffer and the global random generators."""
        return {"frames": self.frames} | {name: part.state_dict() for name, part in self._parts.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the ``state`` that `state_dict` returned. If the envs cannot be restored exactly, this warns."""
        self.frames = state["frames"]
        for name, part in self._parts.items():
            part.load_state_dict(state[name])

    def close(self) -> None:
        """Stop its envs and workers."""
        for name in self._parts.keys() & {"collection", "hindsight"}:
            self._parts[name].close()

    def _diagnose(self) -> dict[str, float]:
        """Return the metrics that are worked out only once for each row of ``metrics.csv``."""
        return {}

    def _mean_q(self, stored: int, read: Callable[[np.ndarray], dict[Key, Tensor]]) -> dict[str, float]:
        """Return the critics' mean value of steps that are evenly spread over the ``stored``. Nothing is drawn."""
        loss = self.learner.loss
        if not isinstance(loss, OffPolicyLoss) or not self.learner.updates or not stored:
            return {}
        rows = np.linspace(0, stored - 1, min(stored, self.learner.settings.batch_size), dtype=np.int64)
        with torch.no_grad():
            values = loss._q_values(self._with_network_inputs(self._on_device(read(rows))))
        return {} if values is None else {"mean_q": values.float().mean().item()}

    def _scale_rewards(self, batch: Batch) -> None:
        settings, reward = self.learner.settings, batch["next", "reward"]
        if reward.dtype is not torch.float32:
            reward = reward.float()
        if settings.reward_scale != 1:
            reward = reward * settings.reward_scale
        if settings.reward_clip:
            reward = reward.clamp(-settings.reward_clip, settings.reward_clip)
        batch["next", "reward"] = reward

    def _count_observations(self, batch: Batch) -> None:
        """Add each step's own observation to the statistics. The one after it is another step's own."""
        if "observations" in self._parts:
            inputs: Any = self.agent.inputs
            vectors = inputs.raw_vector([batch[name] for name in self._names])
            vectors = vectors[batch[PLAYING]] if PLAYING in batch else vectors
            inputs.standardizer.follow(self._parts["observations"].update(vectors.numpy(force=True)))

    def _with_network_inputs(self, steps: dict[Key, Tensor]) -> Batch:
        """Return stored steps as a loss reads them, standardised by the statistics of this moment."""
        steps = dict(steps)
        for group in ((), ("next",)):
            inputs = self.agent._network_inputs([steps.pop(join(group, name)) for name in self._names])
            steps |= {join(group, key): value for key, value in inputs.items()}
        return Batch(steps, tuple(steps["next", "done"].shape[: -1 - len(self.agent.specs.team_shape)]))

    def _learn_once(self, sample: dict[Key, Tensor]) -> tuple[Metrics, Tensor | None]:
        """Make an update on a sample of stored steps."""
        return self.learner._learn_once(self._with_network_inputs, self._on_device(sample))

    def _on_device(self, steps: dict[Key, Tensor]) -> dict[Key, Tensor]:
        if self._is_on_cpu and steps["action"].is_cpu:
            return steps
        return {key: value.to(self.learner.device) for key, value in steps.items()}
