"""Dueling networks (Wang et al., 2016), which split an action's value into the state's and an advantage."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from rollick.modules.networks import MLP, ConvNet

Shape = int | Sequence[int]
Options = dict[str, Any] | None


class _Dueling(nn.Module):
    def __init__(
        self,
        features: nn.Module,
        out_features: Shape,
        out_features_value: Shape,
        head_options: dict[str, Any],
    ) -> None:
        super().__init__()
        self.out_features, self.out_features_value = out_features, out_features_value
        self.features = features
        self.advantage = MLP(out_features=out_features, **head_options)
        self.value = MLP(out_features=out_features_value, **head_options)

    def forward(self, observation: Tensor) -> Tensor:
        """Return ``V(s) + A(s, a) - mean_a A(s, a)`` for each action a, where s is ``observation``."""
        features = self.features(observation)
        advantage, value = self.advantage(features), self.value(features)
        if value.ndim != advantage.ndim:
            raise RuntimeError(
                f"out_features_value ({self.out_features_value}) needs as many dimensions as out_features "
                f"({self.out_features}). For (atoms, actions), give (atoms, 1)."
            )
        return value + advantage - advantage.mean(-1, keepdim=True)


class DuelingCnnDQNet(_Dueling):
    """A dueling Q network for pictures: DQN's three convolutions, then two heads of 512 hidden units.

    It gives each action's value as the state's value plus the action's advantage (Wang et al., 2016, "Dueling
    Network Architectures for Deep Reinforcement Learning"). The first call decides the input's size.

    Args:
        out_features: The number of actions, or ``(atoms, actions)`` for a distributional network.
        out_features_value: The size of the state's value: 1, or ``(atoms, 1)`` for a distributional network.
        cnn_kwargs: Keywords for the `ConvNet`, which override those sizes.
        mlp_kwargs: Keywords for the `MLP` of each head. The activation is ELU by default.
        device: Where the weights are made. By default, torch's default device.
    """

    def __init__(
        self,
        out_features: Shape,
        out_features_value: Shape = 1,
        cnn_kwargs: Options = None,
        mlp_kwargs: Options = None,
        device: Any = None,
    ) -> None:
        sizes: Any = {"num_cells": [32, 64, 64], "kernel_sizes": [8, 4, 3], "strides": [4, 2, 1]}
        features = ConvNet(**{**sizes, "device": device, **(cnn_kwargs or {})})
        super().__init__(features, out_features, out_features_value, _mlp(mlp_kwargs, 1, 512, device=device))


class DuelingMlpDQNet(_Dueling):
    """A dueling Q network for vectors: three layers of 256 units, then two heads of 512 hidden units.

    It gives each action's value as the state's value plus the action's advantage (Wang et al., 2016, "Dueling
    Network Architectures for Deep Reinforcement Learning"). The first call decides the input's size.

    Args:
        out_features: The number of actions, or ``(atoms, actions)`` for a distributional network.
        out_features_value: The size of the state's value: 1, or ``(atoms, 1)`` for a distributional network.
        mlp_kwargs_feature: Keywords for the shared `MLP`, which override those sizes.
        mlp_kwargs_output: Keywords for the `MLP` of each head. All the activations are ELU by default.
        device: Where the weights are made. By default, torch's default device.
    """

    def __init__(
        self,
        out_features: Shape,
        out_features_value: Shape = 1,
        mlp_kwargs_feature: Options = None,
        mlp_kwargs_output: Options = None,
        device: Any = None,
    ) -> None:
        shared = _mlp(mlp_kwargs_feature, 2, 256, out_features=256, activate_last_layer=True, device=device)
        heads = _mlp(mlp_kwargs_output, 1, 512, in_features=shared["out_features"], device=device)
        super().__init__(MLP(**shared), out_features, out_features_value, heads)


def _mlp(given: Options, depth: int, width: int, **defaults: Any) -> dict[str, Any]:
    """Return an MLP's keywords: those ``given``, and defaults for the rest. A list of widths sets the depth."""
    options = {"num_cells": width, "activation_class": nn.ELU, **defaults, **(given or {})}
    return options if isinstance(options["num_cells"], Sequence) else {"depth": depth, **options}
