"""Implicit Q-learning (Kostrikov et al., 2022)."""

import dataclasses
from typing import Any, Literal

import torch
from torch import Tensor, nn

from rollick._core.batch import Batch, BatchLike, same_shape
from rollick._core.keys import Key
from rollick.data.specs import TensorSpec
from rollick.objectives._networks.critics import Critics
from rollick.objectives.functional import advantage_weighted_loss, bellman_loss, expectile_loss
from rollick.objectives.loss import Reduction, ScalarOutputMode, Terms
from rollick.objectives.off_policy.base import CriticModules, OffPolicyLoss, Term, tensors_of
from rollick.objectives.off_policy.bounds import encoding_of


class IQLLoss(OffPolicyLoss):
    """Implicit Q-learning, an offline method that values only the actions that the dataset holds.

    From Kostrikov et al., 2022, "Offline Reinforcement Learning with Implicit Q-Learning".

    It reads the networks' inputs, both at the root and under ``"next"``, the ``"action"``, and ``"reward"``
    and ``"terminated"`` under ``"next"``. It returns the terms ``loss_actor``, ``loss_qvalue`` and
    ``loss_value``. The diagnostic ``entropy`` is minus the mean log-probability of the batch's actions. It
    writes ``"td_error"`` into the batch: the largest squared error of any critic.

    Args:
        actor_network: A `ProbabilisticActor`.
        qvalue_network: A critic that reads the action and writes ``"state_action_value"``. The loss trains
            copies of it, ``qvalue_network_params``, and not the module itself. A list of networks gives each
            copy its first weights.
        value_network: A critic that writes ``"state_value"``. The module itself is trained, not a copy.
        num_qvalue_nets: How many copies of the critic are trained.
        loss_function: The distance between an action's value and its target: ``"l1"``, ``"l2"`` or
            ``"smooth_l1"``.
        temperature: The paper's β. With 0 the actor imitates every action alike, and with more it prefers the
            better ones.
        expectile: With 0.5 a state is valued by its mean action, and towards 1 by its best.
        separate_losses: Let the critics read the weights that they share with the actor, which only
            ``loss_actor`` then trains. By default each critic gets a copy of its own.
        reduction: How the rows' losses are combined: ``"mean"`` (the default), ``"sum"`` or ``"none"``.
        deactivate_vmap: Accepted for TorchRL's sake. No loss uses vmap here.
        scalar_output_mode: With ``reduction="none"``, ``"non_tensor"`` keeps ``entropy`` in the result, as a
            non-tensor entry. By default, or with ``"exclude"``, it is left out.
        use_prioritized_weights: Weight each row by the batch's ``"priority_weight"``. ``"auto"`` does so if
            it is there, and True requires it.
    """

    @dataclasses.dataclass
    class _AcceptedKeys(OffPolicyLoss._AcceptedKeys):
        log_prob: Key = "_log_prob"

    _SUMMARIES, _HAS_ONE_TERM_PER_ROW = ("entropy",), True
    _RESERVED = (*OffPolicyLoss._RESERVED, "log_prob")
    _MIRRORED = ("temperature", "expectile")
    loss_value_diff = staticmethod(expectile_loss)

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: CriticModules,
        value_network: nn.Module,
        *,
        num_qvalue_nets: int = 2,
        loss_function: str = "smooth_l1",
        temperature: float = 1.0,
        expectile: float = 0.5,
        separate_losses: bool = False,
        reduction: Reduction | None = None,
        deactivate_vmap: bool = False,
        scalar_output_mode: ScalarOutputMode | None = None,
        use_prioritized_weights: bool | Literal["auto"] = "auto",
    ) -> None:
        super().__init__(
            loss_function,
            reduction=reduction,
            use_prioritized_weights=use_prioritized_weights,
            scalar_output_mode=scalar_output_mode,
        )
        if not 0 <= expectile <= 1:
            raise ValueError(f"expectile lies between 0 and 1, and {expectile} does not.")
        self._adopt_actor_and_critics(
            actor_network,
            qvalue_network,
            num_qvalue_nets,
            delay_actor=False,
            delay_qvalue=True,
            separate_losses=separate_losses,
        )
        borrowed = tensors_of(actor_network) if separate_losses else None
        self.convert_to_functional(value_network, "value_network", compare_against=borrowed)
        self.temperature, self.expectile = temperature, expectile

    def terms(self, batch: Batch) -> Terms:
        """Return every term, and write ``"td_error"``, the worst critic's squared error, into ``batch``."""
        steps = self._prepared(batch)
        advantage = self._advantage(steps)
        loss_actor, log_prob = self._actor_term(steps, advantage)
        loss_qvalue, diagnostics = self._qvalue_term(steps)
        batch[self.tensor_keys.priority] = diagnostics["td_error"].amax(0)
        return {
            "loss_actor": loss_actor,
            "loss_qvalue": loss_qvalue,
            "loss_value": self._value_term(steps, advantage),
            **self._summaries(entropy=-log_prob.mean()),
        }

    def actor_loss(self, tensordict: BatchLike) -> Term:
        """Return ``loss_actor`` and an empty dict. Write the actions' ``"_log_prob"`` into ``tensordict``."""
        steps = self._prepared(tensordict)
        with torch.no_grad():
            advantage = self._advantage(steps)
        loss, tensordict[self.tensor_keys.log_prob] = self._actor_term(steps, advantage)
        return loss, {}

    def value_loss(self, tensordict: BatchLike) -> Term:
        """Return ``loss_value`` for ``tensordict``, and an empty dict."""
        steps = self._prepared(tensordict)
        return self._value_term(steps, self._advantage(steps)), {}

    def qvalue_loss(self, tensordict: BatchLike) -> Term:
        """Return ``loss_qvalue`` for ``tensordict``, and a dict with each critic's ``"td_error"``."""
        return self._qvalue_term(self._prepared(tensordict))

    def _data_values(self, critics: Critics) -> Tensor:
        """Return each critic's value of the dataset's actions."""
        return critics.values_of_stored_actions()

    def _advantage(self, steps: Batch) -> Tensor:
        """Return ``min Q'(s, a) - V(s)`` for the dataset's actions. Its gradient reaches only ``V``."""
        with torch.no_grad():
            q_value = self._data_values(self._target_critics(steps)).amin(0)
        state_value = self._state_value(steps)
        same_shape(state_action_value=q_value, state_value=state_value)
        return q_value - state_value

    def _value_term(self, steps: Batch, advantage: Tensor) -> Tensor:
        """Move ``V(s)`` towards an upper expectile of the values of the dataset's actions."""
        return self._reduce(expectile_loss(advantage, self._mirrored("expectile")), steps)

    def _actor_term(self, steps: Batch, advantage: Tensor) -> tuple[Tensor, Tensor]:
        """Imitate the dataset's actions, the better ones more. Return their log-probability too."""
        log_prob = self._policy(steps).log_prob_of_stored_actions()
        loss = advantage_weighted_loss(log_prob, advantage, self._mirrored("temperature"))
        return self._reduce(loss, steps), log_prob.detach()

    def _qvalue_term(self, steps: Batch) -> Term:
        """Move each critic towards ``r + gamma * V(s')``."""
        target = self._td_target_from_value_network(steps)
        q_values = self._data_values(self._critics(steps))
        loss = self._reduce(bellman_loss(q_values, target, self.loss_function).sum(0), steps)
        return loss, {"td_error": (q_values.detach() - target).square()}


class DiscreteIQLLoss(IQLLoss):
    """Implicit Q-learning for discrete actions. It reads, writes and returns what `IQLLoss` does.

    From Kostrikov et al., 2022, "Offline Reinforcement Learning with Implicit Q-Learning".

    Args:
        actor_network: A `ProbabilisticActor` with a categorical distribution.
        qvalue_network: A critic that writes ``"state_action_value"``, with a value for each action. The loss
            trains copies of it, ``qvalue_network_params``, and not the module itself. A list of networks
            gives each copy its first weights.
        value_network: A critic that writes ``"state_value"``. The module itself is trained, not a copy.
        action_space: How actions are encoded: ``"categorical"``, ``"one_hot"``, or their spec. By default
            their shape tells.
        **options: The other arguments of `IQLLoss`, such as ``expectile`` and ``temperature``.
    """

    _CRITIC_GIVES_VECTORS = True

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: CriticModules,
        value_network: nn.Module,
        *,
        action_space: str | TensorSpec | None = None,
        **options: Any,
    ) -> None:
        super().__init__(actor_network, qvalue_network, value_network, **options)
        self.action_space = None if action_space is None else encoding_of(action_space, self)

    def _q_values(self, steps: Batch) -> Tensor:
        return self._of_stored_choice(self._critics(steps).values({}), steps, self.action_space)

    def _data_values(self, critics: Critics) -> Tensor:
        return self._of_stored_choice(critics.values_of_stored_actions(), critics.batch, self.action_space)
