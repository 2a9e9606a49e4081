"""An algorithm of your own: Munchausen DQN (Vieillard et al., 2020), which adds the policy's log to the reward.

In this folder:

    rollick train py:munchausen:MunchausenDQN CartPole-v1 --temperature 0.03 --out runs/munchausen
    rollick resume runs/munchausen --trust
    rollick export runs/munchausen runs/munchausen.pt2 --trust
"""

from dataclasses import dataclass

import torch
from torch.nn.functional import smooth_l1_loss

from rollick.modules import EGreedyModule
from rollick.objectives import LossModule, SoftUpdate
from rollick.training import (
    Algorithm,
    Learner,
    OffPolicyLoop,
    OffPolicySettings,
    QValueHead,
    inherited,
    setting,
)


@dataclass(frozen=True, kw_only=True)
class MunchausenSettings(OffPolicySettings):
    """Each of these becomes a flag, a config key and a keyword of ``rollick.train``."""

    temperature: float = setting(0.03, "That of the softmax over the action values.", above=0)
    bonus_weight: float = setting(0.9, "The weight of the policy's log in the reward.", at_least=0, at_most=1)
    hidden_sizes: tuple[int, ...] = inherited(OffPolicySettings, "hidden_sizes", (64, 64))
    learning_rate: float = inherited(OffPolicySettings, "learning_rate", 2e-3)
    schedule: str = inherited(OffPolicySettings, "schedule", "linear")
    steps_per_batch: int = inherited(OffPolicySettings, "steps_per_batch", 64)
    n_steps: int = inherited(OffPolicySettings, "n_steps", 5)
    updates_per_frame: float = inherited(OffPolicySettings, "updates_per_frame", 0.25)


class MunchausenLoss(LossModule):
    def __init__(self, actor, settings):
        super().__init__()
        self.settings = settings
        self.convert_to_functional(actor, "value_network", create_target_params=True)

    def forward(self, batch):
        tau, action, after = self.settings.temperature, batch["action"].unsqueeze(-1), batch["next"]
        with torch.no_grad(), self.target_value_network_params.to_module(self.value_network):
            log_policy = (self.action_values(batch) / tau).log_softmax(-1).gather(-1, action)
            next_value = tau * (self.action_values(after) / tau).logsumexp(-1, keepdim=True)
        steps = batch.get("steps_to_next_obs", torch.ones_like(action)).reshape(action.shape)
        bonus = self.settings.bonus_weight * (tau * log_policy).clamp(-1, 0)
        target = after["reward"] + bonus + self.settings.gamma**steps * ~after["terminated"] * next_value
        return {"loss": smooth_l1_loss(self.action_values(batch).gather(-1, action), target)}

    def action_values(self, steps):
        return self.value_network(steps.copy())["action_value"]


class MunchausenDQN(Algorithm):
    settings_class = MunchausenSettings
    head = QValueHead

    def make_loop(self, agent):
        loss = MunchausenLoss(agent.actor, self.settings)
        exploration = EGreedyModule(
            agent.action_spec, eps_end=0.05, annealing_num_steps=10_000, action_mask_key=agent.mask_key
        )
        return OffPolicyLoop(
            agent, Learner(self.settings, loss, targets=SoftUpdate(loss, tau=0.02)), exploration
        )
