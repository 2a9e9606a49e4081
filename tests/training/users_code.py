"""Networks and algorithms as users bring them."""

from dataclasses import dataclass

import torch
from torch import nn

from rollick.objectives import A2CLoss
from rollick.training import Learner, OnPolicyLoop, setting
from rollick.training.algorithms import A2C, A2CSettings

PREFIX = "py:tests.training.users_code:"


class Encoder(nn.Module):
    """Has all that behaves differently in an update than in acting."""

    def __init__(self, spec):
        super().__init__()
        size = sum(leaf.shape.numel() for leaf in spec.values(True, True))
        self.layers = nn.Sequential(nn.Linear(size, 6), nn.BatchNorm1d(6), nn.Dropout(0.1), nn.Tanh())

    def forward(self, observations):
        return self.layers(
            torch.cat([value.reshape(value.shape[0], -1).float() for value in observations.values()], -1)
        )


class Branching(Encoder):
    def forward(self, observations):
        features = super().forward(observations)
        return features if features.sum() > 0 else -features


class Unflattened(Encoder):
    def forward(self, observations):
        return super().forward(observations).unsqueeze(-1)


class Linear(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.layer = nn.Linear(spec["observation"].shape[-1], 6)

    def forward(self, observations):
        return self.layer(observations["observation"])


GAIN = 1.0


class Scaled(Linear):
    def forward(self, observations):
        return GAIN * super().forward(observations)


class Projected(Linear):
    """Its random matrix is neither a parameter nor a buffer."""

    def __init__(self, spec):
        super().__init__(spec)
        self.matrix = torch.randn(6, 6)

    def forward(self, observations):
        return super().forward(observations) @ self.matrix


class Centred(Linear):
    """Keeps a running mean in a plain attribute, which it replaces."""

    def __init__(self, spec):
        super().__init__(spec)
        self.mean = torch.zeros(6)

    def forward(self, observations):
        features = super().forward(observations)
        if self.training:
            self.mean = 0.9 * self.mean + 0.1 * features.detach().mean(0)
        return features - self.mean


@dataclass(frozen=True, kw_only=True)
class DecayedSettings(A2CSettings):
    """A2C with a penalty on large weights."""

    penalty: float = setting(0.1, "The weight of the penalty.", at_least=0)


class PenalisedLoss(A2CLoss):
    """Written on TensorDicts, as for TorchRL."""

    def forward(self, tensordict):
        terms = super().forward(tensordict)
        return terms.set(
            "loss_penalty", self.penalty * sum(weight.square().sum() for weight in self.parameters())
        )


class Decayed(A2C):
    settings_class = DecayedSettings

    def make_loop(self, agent):
        critic = agent.state_critic()
        loss = PenalisedLoss(agent.actor, critic)
        loss.penalty = self.settings.penalty
        return OnPolicyLoop(agent, critic, Learner(self.settings, loss))
