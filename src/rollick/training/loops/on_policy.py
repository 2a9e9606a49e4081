"""Collect a batch, estimate its advantages, learn from it for some epochs, and drop it."""

import math
from typing import cast

import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from rollick._capture import Captured
from rollick._core.batch import Batch
from rollick._core.keys import Key
from rollick.modules import set_recurrent_mode
from rollick.objectives.functional import explained_variance
from rollick.objectives.value import GAE
from rollick.training.agent.normalizers import RewardNormalizer
from rollick.training.agent.policy import Agent
from rollick.training.loops.base import Loop, Report
from rollick.training.loops.collection import PLAYING, Collection
from rollick.training.loops.learner import Learner, Metrics
from rollick.training.settings.families import OnPolicySettings

_BLOCK_FRAMES = 1024


class OnPolicyLoop(Loop):
    """The loop that collects a batch, estimates its advantages, learns from it for some epochs, and drops it.

    Its settings are `OnPolicySettings`. A minibatch holds the observations, ``"action"``, ``"action_log_prob"``,
    ``"advantage"`` and ``"value_target"``. In a team each of those has a dimension of agents, and the loss leaves out
    the agents that are not ``"playing"``.

    Args:
        agent: The policy to train. Its head must write ``"action_log_prob"``, as `StochasticHead` does.
        critic: The network of state values, for generalised advantage estimation. `Agent.state_critic` makes one.
        learner: What makes the updates.
    """

    def __init__(self, agent: Agent, critic: TensorDictModuleBase, learner: Learner) -> None:
        super().__init__(agent, learner)
        self.settings = settings = cast(OnPolicySettings, learner.settings)
        self.estimator = GAE(gamma=settings.gamma, lmbda=settings.gae_lambda, value_network=critic)
        self.estimator.to(learner.device)
        self._collection = self._parts["collection"] = Collection(
            settings, agent, recorded=["action_log_prob"]
        )
        self._prepare = learner._replayed(self._with_advantages)
        if settings.normalize_rewards:
            rows = (self._collection.rows, *agent.specs.team_shape)
            self._parts["rewards"] = RewardNormalizer(rows, settings.gamma, settings.rules)
        if agent.specs.team:
            learner.loss.loss_mask_key = PLAYING

    def advance(self) -> Report:
        batch, episodes = self._collection.collect(self.frames)
        self._scale_rewards(batch)
        if "rewards" in self._parts:
            batch["next", "reward"] = self._parts["rewards"](batch["next", "reward"], batch["next", "done"])
        learning_rate = self.learner._follow_schedule(self.frames)
        steps = self._rows_to_learn_from(batch)
        metrics = self._learn(steps)
        metrics += _missing_diagnostics(steps, metrics[0])
        # Only now, so that the learner saw the batch just as the policy did while collecting it.
        self._count_observations(batch)
        self.frames += math.prod(batch.size)
        return Report(metrics, episodes | {"learning_rate": [learning_rate]})

    def _rows_to_learn_from(self, batch: Batch) -> Batch:
        """Return what minibatches are drawn from: steps, or whole sequences for a recurrent agent."""
        (envs, time), stored = batch.size, self._on_device(batch.values)
        # The critic values a large batch some envs at a time, so that its activations stay in the cache.
        blocks = next(
            count for count in range(min(envs, -(-envs * time // _BLOCK_FRAMES)), 0, -1) if envs % count == 0
        )
        if blocks == 1 or not self._is_on_cpu or not isinstance(self._prepare, Captured):
            steps = self._prepare(stored)
        else:
            stacked = self._prepare.for_each(
                {key: value.unflatten(0, (blocks, -1)) for key, value in stored.items()}
            )
            steps = {key: value.flatten(0, 1) for key, value in stacked.items()}
        return Batch(steps, (envs, time) if self.agent.state_size else (envs * time,))

    @torch.no_grad()
    def _with_advantages(self, stored: dict[Key, Tensor]) -> dict[Key, Tensor]:
        batch = self._with_network_inputs(stored)
        with set_recurrent_mode(False):  # the critic shares the actor's GRU, whose states are stored
            estimates = self.estimator.estimate(batch)
        # The losses read nothing of what follows a step, so that is not shuffled along.
        steps: dict[Key, Tensor] = {key: value for key, value in batch.values.items() if isinstance(key, str)}
        steps |= {key: estimates[key] for key in ("advantage", "value_target")}
        return steps if self.agent.state_size else {key: value.flatten(0, 1) for key, value in steps.items()}

    def _learn(self, batch: Batch) -> list[Metrics]:
        rows, epochs = batch.size[0], self.settings.epochs
        frames_in_a_row = self.settings.steps_per_batch if self.agent.state_size else 1
        size = max(self.settings.batch_size // frames_in_a_row, 1) if self.settings.batch_size else rows
        order = torch.arange(rows, device=self.learner.device)
        if size >= rows:
            return self.learner._learn(_rows_of, order.expand(epochs, rows), batch)
        metrics, whole = [], rows - rows % size
        for _ in range(epochs):
            order = order.index_select(0, torch.randperm(rows).to(order.device))
            metrics += self.learner._learn(_rows_of, order[:whole].view(-1, size), batch)
            if whole < rows:
                metrics += self.learner._learn(_rows_of, order[None, whole:], batch)
        return metrics


def _missing_diagnostics(steps: Batch, of_loss: Metrics) -> list[Metrics]:
    """Return, from the batch as it was collected, what the loss has not reported itself."""
    reported, found = {name for names in of_loss for name in names}, {}
    if "entropy" not in reported:
        found["entropy"] = -steps["action_log_prob"].mean()
    if "explained_variance" not in reported:
        target = steps["value_target"].reshape(-1)
        found["explained_variance"] = explained_variance(target - steps["advantage"].reshape(-1), target)
    return [{(name,): value.reshape(1) for name, value in found.items()}]


def _rows_of(rows: Tensor, batch: Batch) -> Batch:
    if len(rows) == batch.size[0]:  # all of them, in order
        return batch.plus({})
    minibatch = {key: value.index_select(0, rows) for key, value in batch.values.items()}
    return Batch(minibatch, (len(rows), *batch.size[1:]))
