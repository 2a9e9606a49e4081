"""Mixers, which turn the action values of a team's agents into one value for the team."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn


class VDNMixer(nn.Module):
    """A mixer for `QMixerLoss` that gives a team's value as the sum of its agents' values.

    From Sunehag et al., 2018, "Value-Decomposition Networks For Cooperative Multi-Agent Learning Based On
    Team Reward".

    Args:
        n_agents: The number of agents in the team.
        device: Accepted for TorchRL's sake. This mixer has no weights.
    """

    def __init__(self, n_agents: int, device: torch.device | str | None = None) -> None:
        super().__init__()
        self.n_agents = n_agents

    def forward(self, chosen_action_value: Tensor) -> Tensor:
        """Return the team's value, ``[*batch, 1]``, from ``chosen_action_value`` of ``[*batch, n_agents, 1]``."""
        _require_shape("values", chosen_action_value, (*chosen_action_value.shape[:-2], self.n_agents, 1))
        return chosen_action_value.sum(-2)


class QMixer(nn.Module):
    """A mixer for `QMixerLoss`: a two-layer network over the agents' values, whose weights depend on the state.

    Those weights are never negative, so each agent's best action is also the team's best. From Rashid et al.,
    2018, "QMIX: Monotonic Value Function Factorisation for Deep Multi-Agent Reinforcement Learning".

    Args:
        state_shape: The shape of one state, which may be all the agents' observations.
        mixing_embed_dim: The width of the hidden layer.
        n_agents: The number of agents in the team.
        device: Where the weights are made. By default, torch's default device.
    """

    def __init__(
        self,
        state_shape: Sequence[int],
        mixing_embed_dim: int,
        n_agents: int,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.state_shape, self.embed_dim, self.n_agents = tuple(state_shape), mixing_embed_dim, n_agents
        size, width = math.prod(self.state_shape), mixing_embed_dim
        self.hyper_w_1 = nn.Linear(size, n_agents * width, device=device)
        self.hyper_w_final = nn.Linear(size, width, device=device)
        self.hyper_b_1 = nn.Linear(size, width, device=device)
        self.V = nn.Sequential(
            nn.Linear(size, width, device=device), nn.ReLU(), nn.Linear(width, 1, device=device)
        )

    def forward(self, chosen_action_value: Tensor, state: Tensor) -> Tensor:
        """Return the team's value, of the shape ``[*batch, 1]``.

        Args:
            chosen_action_value: Each agent's value of its action, ``[*batch, n_agents, 1]``.
            state: The state that the team is in, ``[*batch, *state_shape]``.
        """
        batch = chosen_action_value.shape[:-2]
        _require_shape("values", chosen_action_value, (*batch, self.n_agents, 1))
        _require_shape("states", state, (*batch, *self.state_shape))
        state = state.reshape(*batch, self.hyper_b_1.in_features)
        weights = self.hyper_w_1(state).abs().unflatten(-1, (self.n_agents, self.embed_dim))
        hidden = nn.functional.elu((chosen_action_value * weights).sum(-2) + self.hyper_b_1(state))
        return (hidden * self.hyper_w_final(state).abs()).sum(-1, keepdim=True) + self.V(state)


def _require_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ValueError(f"The mixer takes {name} of shape {list(shape)}, not {list(tensor.shape)}.")
