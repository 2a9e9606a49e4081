"""Moving a loss's target networks towards the live ones."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from rollick._capture import call_in_python, guard
from rollick._core.compat.torch import lerp_all_
from rollick.objectives._networks.weights import TargetWeights
from rollick.objectives.loss import LossModule


class TargetNetUpdater:
    """The base of `SoftUpdate` and `HardUpdate`, which move a loss's target networks towards the live ones.

    Building an updater sets the targets equal to the live weights. Buffers, such as batch norm's statistics,
    move with the weights.

    Args:
        loss_module: A loss that has target networks, or a module that holds such losses.
    """

    def __init__(self, loss_module: nn.Module) -> None:
        self.loss_module = loss_module
        self._targets = [
            module for module in loss_module.modules() if isinstance(module, TargetWeights) and module.delayed
        ]
        if not self._targets:
            raise RuntimeError(
                f"This {type(loss_module).__name__} has no target network to update. "
                "Build it with delay_value=True or delay_qvalue=True, or do without an updater."
            )
        self.init_()

    @functools.cached_property
    def _losses(self) -> list[LossModule]:
        return [module for module in self.loss_module.modules() if isinstance(module, LossModule)]

    @torch.no_grad()
    def init_(self) -> None:
        """Set the targets equal to the live weights."""
        for target, live in self._pairs():
            target.copy_(live)

    def step(self) -> None:
        """Move the targets, as `SoftUpdate` and `HardUpdate` each do in their way."""
        raise NotImplementedError(f"{type(self).__name__} has no step. Use SoftUpdate or HardUpdate.")

    def state_dict(self) -> dict[str, Any]:
        """Return the updater's own state. The targets are saved with the loss."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from ``state_dict``, which comes from the method of that name."""

    def _pairs(self) -> list[tuple[Tensor, Tensor]]:
        for loss in self._losses:
            loss._follow_edits()
        # Looked up each time, since moving a module to another device replaces its buffers.
        return [pair for weights in self._targets for pair in weights.pairs()]


class SoftUpdate(TargetNetUpdater):
    """Moves a loss's target networks a little towards the live ones at each `step`, which is Polyak averaging.

    Building it sets the targets equal to the live weights, so build it before you load the loss's state.

    Args:
        loss_module: A loss that has target networks, or a module that holds such losses.
        eps: The share of the target that each step keeps, ``1 - tau``. Give either this or ``tau``.
        tau: The share of the way that each step moves the target, such as 0.005.

    Example:
        >>> from torch import nn
        >>> from rollick.objectives import DQNLoss, SoftUpdate
        >>> network = nn.Linear(1, 2)
        >>> bias = nn.init.zeros_(network.bias)
        >>> loss = DQNLoss(network, action_space="categorical")
        >>> updater = SoftUpdate(loss, tau=0.25)
        >>> bias = nn.init.ones_(network.bias)  # stands in for an optimiser's step
        >>> updater.step()
        >>> loss.target_value_network_params["module", "0", "module", "bias"].tolist()
        [0.25, 0.25]
    """

    def __init__(self, loss_module: nn.Module, *, eps: float | None = None, tau: float | None = None) -> None:
        if eps is None:
            if tau is None:
                raise RuntimeError("SoftUpdate needs a rate, such as tau=0.005.")
            eps = 1 - tau
        elif tau is not None:
            raise ValueError("Give SoftUpdate either tau or eps, which is 1 - tau, and not both.")
        if not 0 <= eps <= 1:
            raise ValueError(f"tau and eps lie between 0 and 1, but these are {1 - eps:g} and {eps:g}.")
        super().__init__(loss_module)
        self.eps = eps

    @torch.no_grad()
    def step(self) -> None:
        """Move the targets. Counters and flags, which have no values in between, are copied."""
        guard(vars(self), "eps")
        targets, sources = [], []
        for target, live in self._pairs():
            if target.is_floating_point():
                targets.append(target)
                sources.append(live)
            else:
                target.copy_(live)
        if targets:
            lerp_all_(targets, sources, 1 - self.eps)


class HardUpdate(TargetNetUpdater):
    """Copies a loss's live weights to its target networks at regular intervals, as in DQN.

    Building it sets the targets equal to the live weights, so build it before you load the loss's state.

    Args:
        loss_module: A loss that has target networks, or a module that holds such losses.
        value_network_update_interval: How many calls of `step` there are from one copy to the next.
    """

    def __init__(self, loss_module: nn.Module, *, value_network_update_interval: int = 1000) -> None:
        if value_network_update_interval < 1:
            raise ValueError(f"The update interval must be at least 1, not {value_network_update_interval}.")
        super().__init__(loss_module)
        self.value_network_update_interval = value_network_update_interval
        self.counter = 0

    def step(self) -> None:
        """Count one step, and copy if it is time."""
        call_in_python(self._step, self)

    def _step(self) -> None:
        self.counter += 1
        if self.counter >= self.value_network_update_interval:
            self.init_()
            self.counter = 0

    def state_dict(self) -> dict[str, Any]:
        return {"counter": self.counter}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.counter = int(state_dict["counter"])
