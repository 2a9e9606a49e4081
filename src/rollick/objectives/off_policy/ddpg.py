"""Deep deterministic policy gradient (Lillicrap et al., 2016)."""

from typing import Literal

import torch
from torch import nn

from rollick._core.batch import Batch, BatchLike
from rollick._core.keys import key_list
from rollick.objectives._networks.critics import Critics
from rollick.objectives._networks.distribution import Actions
from rollick.objectives._networks.network import overlap
from rollick.objectives.functional import distance_loss
from rollick.objectives.loss import Reduction, Terms
from rollick.objectives.off_policy.base import OffPolicyLoss, Term, tensors_of, within


class DDPGLoss(OffPolicyLoss):
    """Deep deterministic policy gradient, which trains a deterministic actor to maximise one critic's value.

    From Lillicrap et al., 2016, "Continuous Control with Deep Reinforcement Learning".

    It reads the networks' inputs, both at the root and under ``"next"``, the ``"action"``, and ``"reward"``
    and ``"terminated"`` under ``"next"``. It returns the terms ``loss_actor`` and ``loss_value``, and the
    diagnostics ``td_error``, ``pred_value``, ``target_value``, ``pred_value_max`` and ``target_value_max``.
    It writes the squared error into the batch, as ``"td_error"``.

    Args:
        actor_network: A deterministic policy, such as an `Actor`.
        value_network: A critic that reads the action and writes ``"state_action_value"``. The module itself
            is trained, not a copy.
        loss_function: The distance between a value and its target: ``"l1"``, ``"l2"`` or ``"smooth_l1"``.
        delay_actor: Choose next actions with a target copy of the actor.
        delay_value: Value next actions with a target copy of the critic.
        separate_losses: Keep ``loss_value`` from training the weights that the critic shares with the actor.
        reduction: How the rows' losses are combined: ``"mean"`` (the default), ``"sum"`` or ``"none"``.
        use_prioritized_weights: Weight each row by the batch's ``"priority_weight"``. ``"auto"`` does so if
            it is there, and True requires it.
    """

    _CRITIC = "value_network"

    def __init__(
        self,
        actor_network: nn.Module,
        value_network: nn.Module,
        *,
        loss_function: str = "l2",
        delay_actor: bool = False,
        delay_value: bool = True,
        separate_losses: bool = False,
        reduction: Reduction | None = None,
        use_prioritized_weights: bool | Literal["auto"] = "auto",
    ) -> None:
        super().__init__(loss_function, reduction=reduction, use_prioritized_weights=use_prioritized_weights)
        self.delay_actor, self.delay_value = delay_actor, delay_value
        self.convert_to_functional(actor_network, "actor_network", create_target_params=delay_actor)
        borrowed = tensors_of(actor_network) if separate_losses else None
        self.convert_to_functional(value_network, "value_network", None, delay_value, borrowed)

    def terms(self, batch: Batch) -> Terms:
        """Return both terms, and write ``"td_error"``, the squared error, into ``batch``."""
        steps = self._prepared(batch)
        actions = self._actions(steps)
        critic = self._critics(steps, actions)
        loss_value, diagnostics = self._value_term(steps, critic)
        batch[self.tensor_keys.priority] = diagnostics["td_error"]
        return {
            "loss_actor": self._reduce(-critic.values(actions), steps),
            "loss_value": loss_value,
            **diagnostics,
        }

    def loss_actor(self, tensordict: BatchLike) -> Term:
        """Return ``loss_actor`` for ``tensordict``, and an empty dict."""
        steps = self._prepared(tensordict)
        return self._reduce(-self._critics(steps).values(self._actions(steps)), steps), {}

    def loss_value(self, tensordict: BatchLike) -> Term:
        """Return ``loss_value`` and a dict of its diagnostics. Write ``"td_error"`` into ``tensordict``."""
        steps = self._prepared(tensordict)
        loss, diagnostics = self._value_term(steps, self._critics(steps))
        tensordict[self.tensor_keys.priority] = diagnostics["td_error"]
        return loss, diagnostics

    def _value_term(self, steps: Batch, critic: Critics) -> Term:
        """Move the critic towards ``r + gamma * Q'(s', mu'(s'))``."""
        q_value = critic.values_of_stored_actions()
        with torch.no_grad():
            next_steps = self._next_steps(steps)
            next_actions = self._actions(next_steps.batch, "target_actor_network")
            next_q = self._target_critics(next_steps.batch).values(next_actions)
            target = self._td_target(steps, next_steps.pick(next_q))
        return self._reduce(distance_loss(q_value, target, self.loss_function), steps), {
            "td_error": (q_value.detach() - target).square(),
            "pred_value": q_value.detach(),
            "target_value": target,
            "target_value_max": target.max(),
            "pred_value_max": q_value.detach().max(),
        }

    def _actions(self, steps: Batch, name: str = "actor_network") -> Actions:
        """Return the actor's outputs that the critic reads, which may be several."""
        actor, wanted = self._networks[name], self._networks["value_network"].in_keys
        written = actor(steps)
        # An observation stays the env's, even if the actor reuses its name on the way to the action.
        observed = [key for key in actor.in_keys if not overlap([key], key_list(self.tensor_keys.action))]
        actions = {key: value for key, value in within(written, wanted).items() if key not in observed}
        if not actions:
            raise KeyError(f"The critic reads {wanted}, but none of the actor's outputs, {list(written)}.")
        return actions
