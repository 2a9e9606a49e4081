"""Networks from ``[..., agents, inputs]`` to ``[..., agents, outputs]``."""

import torch
from torch import Tensor, nn

from rollick.training.agent.networks import make_mlp, require_room
from rollick.training.settings.families import OnPolicySettings


def make_team_network(
    settings: OnPolicySettings,
    agents: int,
    inputs: int,
    outputs: int,
    last_gain: float,
    is_central: bool = False,
) -> nn.Module:
    """Return what `make_mlp` does, for each of several agents. Unless it ``is_central``, none sees another's inputs."""
    if is_central:
        return Central(make_mlp(settings, agents * inputs, (agents, outputs), last_gain))
    if settings.share_weights:
        require_room(agents * agents, "number of agents")
        return Shared(make_mlp(settings, inputs + agents, outputs, last_gain), agents)
    first = make_mlp(settings, inputs, outputs, last_gain)
    require_room(agents * sum(map(torch.numel, first.parameters())), "hidden_sizes")
    return Separate([first, *[make_mlp(settings, inputs, outputs, last_gain) for _ in range(agents - 1)]])


class Shared(nn.Module):
    """One network for all. It is told which agent it is, or two that see the same could never act differently."""

    _is_pure = True
    identities: Tensor

    def __init__(self, network: nn.Module, agents: int) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("identities", torch.eye(agents), persistent=False)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.network(torch.cat([inputs, self.identities.expand(*inputs.shape[:-1], -1)], -1))


class Separate(nn.Module):
    """A network for each agent."""

    _is_pure = True

    def __init__(self, networks: list[nn.Module]) -> None:
        super().__init__()
        self.networks = nn.ModuleList(networks)

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.stack(
            [network(own) for network, own in zip(self.networks, inputs.unbind(-2), strict=True)], -2
        )


class Central(nn.Module):
    """One network that reads all the agents' inputs, and gives all their outputs."""

    _is_pure = True

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, inputs: Tensor) -> Tensor:
        return self.network(inputs.flatten(-2))
