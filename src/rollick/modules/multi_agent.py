"""One network for a group of agents."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from rollick._core.checks import older_keywords
from rollick._core.compat.torch import size_lazy_module
from rollick.modules.networks import MLP, ConvNet


class MultiAgentMLP(nn.Module):
    """An `MLP` for each agent of a group, from ``[*batch, n_agents, inputs]`` to ``[*batch, n_agents, outputs]``.

    Args:
        n_agent_inputs: The size of one agent's input, or None to take it from the first call.
        n_agent_outputs: The size of one agent's output.
        n_agents: The number of agents.
        centralized: Each agent's network reads the inputs of all the agents, not just its own.
        share_params: All agents use the same weights. With False, each has its own.
        device: Where the weights are made. By default, torch's default device.
        depth: How many hidden layers there are, as in `MLP`.
        num_cells: Their widths, as in `MLP`.
        activation_class: The class of the activation that follows each hidden layer.
        **kwargs: Other arguments of `MLP`, such as ``dropout`` and ``norm_class``.
    """

    @older_keywords(centralised="centralized")
    def __init__(
        self,
        n_agent_inputs: int | None,
        n_agent_outputs: int,
        n_agents: int,
        *,
        centralized: bool,
        share_params: bool,
        device: Any = None,
        depth: int | None = None,
        num_cells: int | Sequence[int] | None = None,
        activation_class: Callable[..., nn.Module] = nn.Tanh,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        self.n_agent_inputs, self.n_agent_outputs, self.n_agents = n_agent_inputs, n_agent_outputs, n_agents
        self.centralized, self.share_params = centralized, share_params
        inputs = n_agent_inputs and n_agent_inputs * (n_agents if centralized else 1)
        if not share_params:
            if kwargs.get("single_bias_last_layer"):
                raise ValueError(
                    "single_bias_last_layer would be shared by all agents. Use share_params=True."
                )
            activation_class = partial(_one_for_each, n_agents, activation_class)
            if kwargs.get("norm_class") is not None:
                kwargs["norm_class"] = partial(_one_for_each, n_agents, kwargs["norm_class"])
            if kwargs.get("layer_class", nn.Linear) is nn.Linear:
                kwargs["layer_class"], inputs = partial(_AgentLinear, n_agents), inputs or 0
            else:
                kwargs["layer_class"] = partial(_one_for_each, n_agents, kwargs["layer_class"])
        self.params = MLP(
            inputs, n_agent_outputs, depth, num_cells, activation_class, device=device, **kwargs
        )

    def forward(self, *inputs: Tensor) -> Tensor:
        """Return each agent's output for the concatenated ``inputs``."""
        features = inputs[0] if len(inputs) == 1 else torch.cat(inputs, -1)
        if features.shape[-2:-1] != (self.n_agents,):
            raise ValueError(
                f"Expected an input of shape [..., {self.n_agents}, inputs], not {tuple(features.shape)}."
            )
        if not self.centralized:
            return self.params(features)
        everyone = features.flatten(-2).unsqueeze(-2)
        if self.share_params:
            return self.params(everyone).repeat_interleave(self.n_agents, -2)
        return self.params(everyone.expand(*features.shape[:-1], -1))


class MultiAgentConvNet(nn.Module):
    """A `ConvNet` for each agent of a group, over pictures of ``[*batch, n_agents, channels, height, width]``.

    Args:
        n_agents: The number of agents.
        centralized: Each agent's network reads the channels of all the agents, not just its own.
        share_params: All agents use the same weights. With False, each has its own.
        in_features: The channels of one agent's picture, or None to take them from the first call.
        device: Where the weights are made. By default, torch's default device.
        num_cells: Each convolution's output channels, as in `ConvNet`.
        kernel_sizes: The size of the kernels: one number for all layers, or a list with an entry for each.
        strides: The strides, given in the same way.
        paddings: The padding on each side, given in the same way.
        activation_class: The class of the activation that follows each convolution.
        **kwargs: Other arguments of `ConvNet`, such as ``depth`` and ``norm_class``.
    """

    @older_keywords(centralised="centralized")
    def __init__(
        self,
        n_agents: int,
        centralized: bool,
        share_params: bool,
        *,
        in_features: int | None = None,
        device: Any = None,
        num_cells: int | Sequence[int] | None = None,
        kernel_sizes: int | Sequence[Any] = 5,
        strides: int | Sequence[Any] = 2,
        paddings: int | Sequence[Any] = 0,
        activation_class: Callable[..., nn.Module] = nn.ELU,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        self.n_agents, self.centralized, self.share_params = n_agents, centralized, share_params
        channels = in_features and in_features * (n_agents if centralized else 1)
        sizes: Any = {
            "num_cells": num_cells,
            "kernel_sizes": kernel_sizes,
            "strides": strides,
            "paddings": paddings,
        }
        build = partial(
            ConvNet, channels, activation_class=activation_class, device=device, **sizes, **kwargs
        )
        self.params: Any = build() if share_params else nn.ModuleList([build() for _ in range(n_agents)])

    def forward(self, images: Tensor) -> Tensor:
        """Return the features of each agent's picture in ``images``, as ``[*batch, n_agents, features]``."""
        if images.shape[-4:-3] != (self.n_agents,):
            raise ValueError(
                f"Expected images of shape [..., {self.n_agents}, channels, height, width], "
                f"not {tuple(images.shape)}."
            )
        dim = images.ndim - 4
        if self.share_params and self.centralized:
            return torch.stack([self.params(images.flatten(-4, -3))] * self.n_agents, dim)
        if self.share_params:
            return self.params(images)
        views = [images.flatten(-4, -3)] * self.n_agents if self.centralized else images.unbind(dim)
        return torch.stack([network(view) for network, view in zip(self.params, views, strict=True)], dim)


class _AgentLinear(LazyModuleMixin, nn.Module):
    """A linear layer for each agent, run as one batched product. With 0 ``inputs``, the first call decides."""

    def __init__(self, agents: int, inputs: int, outputs: int, bias: bool = True, **placement: Any) -> None:
        super().__init__()
        self.agents, self.outputs = agents, outputs
        self.weight: Any = nn.UninitializedParameter(**placement)
        self.bias: Any = nn.UninitializedParameter(**placement) if bias else None
        if inputs:
            size_lazy_module(self, torch.empty(inputs))

    def initialize_parameters(self, features: Tensor) -> None:
        if self.has_uninitialized_params():
            self.weight.materialize((self.agents, self.outputs, features.shape[-1]))
            if self.bias is not None:
                self.bias.materialize((self.agents, self.outputs))
            self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.weight.shape[-1] ** -0.5  # as nn.Linear's
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, features: Tensor) -> Tensor:
        product = torch.einsum("...ai,aoi->...ao", features, self.weight)
        return product if self.bias is None else product + self.bias


class _PerAgent(nn.ModuleList):
    def forward(self, features: Tensor) -> Tensor:
        return torch.stack([layer(own) for layer, own in zip(self, features.unbind(-2), strict=True)], -2)


def _one_for_each(agents: int, layer_class: Callable[..., nn.Module], *args: Any, **kwargs: Any) -> nn.Module:
    layers = [layer_class(*args, **kwargs) for _ in range(agents)]
    return _PerAgent(layers) if layers[0].state_dict() else layers[0]
