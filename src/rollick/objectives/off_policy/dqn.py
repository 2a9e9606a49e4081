"""Deep Q-learning (Mnih et al., 2015), and its double form (van Hasselt et al., 2016)."""

import dataclasses
from typing import Literal

import torch
from torch import Tensor, nn

from rollick._core.batch import Batch, without_unit
from rollick._core.compat.tensordict import Values
from rollick._core.keys import Key
from rollick.data.specs import TensorSpec
from rollick.modules.q_values import QValueActor, QValueModule
from rollick.objectives._networks.network import output_of
from rollick.objectives.functional import chosen_value, distance_loss
from rollick.objectives.loss import Reduction, Terms
from rollick.objectives.off_policy.base import OffPolicyLoss
from rollick.objectives.off_policy.bounds import encoding_of


class DQNLoss(OffPolicyLoss):
    """Deep Q-learning, which moves the taken action's value towards ``reward + gamma * best next value``.

    From Mnih et al., 2015, "Human-level control through deep reinforcement learning".

    It reads the networks' inputs, both at the root and under ``"next"``, the ``"action"``, and ``"reward"``
    and ``"terminated"`` under ``"next"``. It returns one term, ``loss``. It writes the squared error into the
    batch, as ``"td_error"``. Set the discount with `make_value_estimator`.

    Args:
        value_network: A `QValueActor`, or a plain network from ``"observation"`` to a value for each action.
            An actor with an ``action_mask_key`` keeps forbidden actions out of the target.
        loss_function: The distance between a value and its target: ``"l1"``, ``"l2"`` or ``"smooth_l1"``.
        delay_value: Value next actions with a target copy of the network, which an updater must move.
        double_dqn: Choose the next action with the live network, and value it with the target (van Hasselt et
            al., 2016, "Deep Reinforcement Learning with Double Q-learning").
        action_space: How actions are encoded: ``"categorical"``, ``"one_hot"``, or their spec. A plain
            network needs this, and a `QValueActor` knows it.
        reduction: How the rows' losses are combined: ``"mean"`` (the default), ``"sum"`` or ``"none"``.
        use_prioritized_weights: Weight each row by the batch's ``"priority_weight"``. ``"auto"`` does so if
            it is there, and True requires it.

    Example:
        >>> from rollick.envs import GymEnv
        >>> from rollick.modules import MLP, QValueActor
        >>> from rollick.objectives import DQNLoss
        >>> env = GymEnv("CartPole-v1")
        >>> actor = QValueActor(MLP(4, 2, num_cells=[32]), spec=env.action_spec)
        >>> loss = DQNLoss(actor, double_dqn=True)
        >>> steps = env.rollout(5)
        >>> loss(steps)["loss"].backward()
        >>> steps["td_error"].shape
        torch.Size([5, 1])
    """

    @dataclasses.dataclass
    class _AcceptedKeys(OffPolicyLoss._AcceptedKeys):
        advantage: Key = "advantage"
        value_target: Key = "value_target"
        value: Key = "chosen_action_value"
        action_value: Key = "action_value"

    def __init__(
        self,
        value_network: nn.Module,
        *,
        loss_function: str = "l2",
        delay_value: bool = True,
        double_dqn: bool = False,
        action_space: str | TensorSpec | None = None,
        reduction: Reduction | None = None,
        use_prioritized_weights: bool | Literal["auto"] = "auto",
    ) -> None:
        super().__init__(loss_function, reduction=reduction, use_prioritized_weights=use_prioritized_weights)
        if double_dqn and not delay_value:
            raise ValueError("double_dqn=True needs a target network, so delay_value must be True.")
        self.delay_value, self.double_dqn = delay_value, double_dqn
        self.action_space = encoding_for(value_network, action_space, self)
        if not hasattr(value_network, "in_keys"):
            value_network = QValueActor(value_network, action_space=self.action_space)
        self.convert_to_functional(value_network, "value_network", create_target_params=delay_value)

    def terms(self, batch: Batch) -> Terms:
        """Return the loss, and write ``"td_error"``, the squared error, into ``batch``."""
        steps = self._prepared(batch)
        _, q_value = self._values(steps)
        target = self._target(steps)
        loss = self._reduce(distance_loss(q_value, target, self.loss_function), steps)
        batch[self.tensor_keys.priority] = (q_value.detach() - target).square().unsqueeze(-1)
        return {"loss": loss}

    def _q_values(self, steps: Batch) -> Tensor:
        return self._values(steps)[1]

    def _values(self, steps: Batch) -> tuple[Tensor, Tensor]:
        """Return the values of all actions, and that of the stored one."""
        keys = self.tensor_keys
        action_values = self._networks["value_network"].read(steps, keys.action_value)
        return action_values, chosen_value(
            action_values, steps[keys.action], self.action_space == "categorical"
        )

    @torch.no_grad()
    def _target(self, steps: Batch) -> Tensor:
        """Return ``r + gamma * Q'(s', a')``, for the best next action."""
        next_steps = self._next_steps(steps)
        best_value = self._double_value if self.double_dqn else self._greedy_value
        return self._td_target(steps, next_steps.pick(best_value(next_steps.batch)))

    def _greedy_value(self, steps: Batch) -> Tensor:
        """Return ``max_a Q'(s, a)``."""
        keys = self.tensor_keys
        return greedy_value(self._networks["target_value_network"](steps), keys.value, keys.action_value)

    def _double_value(self, steps: Batch) -> Tensor:
        """Return ``Q'(s, argmax_a Q(s, a))``."""
        keys = self.tensor_keys
        action_values = self._networks["target_value_network"].read(steps, keys.action_value)
        written = self._networks["value_network"](steps, frozen=True)
        if keys.action in written:
            return chosen_value(action_values, written[keys.action], self.action_space == "categorical")
        return chosen_value(action_values, output_of(written, keys.action_value).argmax(-1), is_index=True)


def greedy_value(written: Values, value_key: Key, action_value_key: Key) -> Tensor:
    """Return the value of the action that a network chose, or else the highest of the values that it wrote."""
    if value_key in written:
        return without_unit(written[value_key], value_key)
    return output_of(written, action_value_key).amax(-1)


def encoding_for(network: nn.Module, action_space: str | TensorSpec | None, loss: nn.Module) -> str:
    """Return how actions are encoded: as ``action_space`` says, or else as the network does."""
    if action_space is None:
        choosers = [module for module in network.modules() if isinstance(module, QValueModule)]
        action_space = choosers[0].action_space if choosers else getattr(network, "spec", None)
    if action_space is None:
        raise ValueError(
            f"The network does not say how actions are encoded. Give {type(loss).__name__} an action_space."
        )
    return encoding_of(action_space, loss)
