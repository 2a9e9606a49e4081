"""Randomized ensembled double Q-learning (Chen et al., 2021)."""

import dataclasses
from typing import Literal

import torch
from torch import Tensor, nn

from rollick._core.batch import Batch, BatchLike, same_shape
from rollick._core.checks import whole_number
from rollick._core.keys import Key
from rollick.data.specs import TensorSpec
from rollick.objectives._networks.critics import Critics
from rollick.objectives.functional import bellman_loss, soft_value
from rollick.objectives.loss import Reduction, ScalarOutputMode, Terms
from rollick.objectives.off_policy.base import CriticModules, Term
from rollick.objectives.off_policy.temperature import SoftLoss, Temperature


class REDQLoss(SoftLoss):
    """SAC with many critics. The target is the lowest of a random few, and the actor maximises the mean of all.

    From Chen et al., 2021, "Randomized Ensembled Double Q-Learning: Learning Fast Without a Model".

    It reads the networks' inputs, both at the root and under ``"next"``, the ``"action"``, and ``"reward"``
    and ``"terminated"`` under ``"next"``. It returns the terms ``loss_actor``, ``loss_qvalue`` and
    ``loss_alpha``. The diagnostics are ``alpha``, ``entropy``, ``target_value``, ``next.state_value``,
    ``state_action_value_actor`` and ``action_log_prob_actor``. It writes ``"td_error"`` into the batch: the
    largest squared error of any critic.

    Args:
        actor_network: A `ProbabilisticActor` whose distribution has ``rsample``, such as `TanhNormal`.
        qvalue_network: A critic that reads the action and writes ``"state_action_value"``. The loss trains
            copies of it, ``qvalue_network_params``, and not the module itself. A list of networks gives each
            copy its first weights.
        num_qvalue_nets: How many copies of the critic are trained.
        sub_sample_len: How many of the critics are drawn for each batch's target.
        loss_function: The distance between a value and its target: ``"l1"``, ``"l2"`` or ``"smooth_l1"``.
        alpha_init: The first value of ``alpha``, the weight of the entropy bonus.
        min_alpha: The least that ``alpha`` may be, or None for no limit.
        max_alpha: The most that ``alpha`` may be, or None for no limit.
        action_spec: Gives the action's size for ``target_entropy`` until a batch has shown it. The default is
            the actor's spec.
        fixed_alpha: Keep ``alpha`` as it is, rather than learn it.
        target_entropy: The entropy towards which ``alpha`` steers the policy. ``"auto"`` is minus the size of
            an action.
        delay_qvalue: Value next actions with target copies of the critics.
        separate_losses: Let the critics read the weights that they share with the actor, which only
            ``loss_actor`` then trains. By default each critic gets a copy of its own.
        reduction: How the rows' losses are combined: ``"mean"`` (the default), ``"sum"`` or ``"none"``.
            Unreduced terms have one more dimension in front: the critics, or for ``loss_alpha`` the step and
            its next step.
        deactivate_vmap: Accepted for TorchRL's sake. No loss uses vmap here.
        scalar_output_mode: With ``reduction="none"``, ``"non_tensor"`` keeps ``alpha`` and ``entropy`` in the
            result, as non-tensor entries. By default, or with ``"exclude"``, they are left out.
        use_prioritized_weights: Weight each row by the batch's ``"priority_weight"``. ``"auto"`` does so if
            it is there, and True requires it.
    """

    @dataclasses.dataclass
    class _AcceptedKeys(SoftLoss._AcceptedKeys):
        sample_log_prob: Key = "action_log_prob"

    _HAS_ONE_TERM_PER_ROW = False  # an unreduced term has the critics as its first dimension

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: CriticModules,
        *,
        num_qvalue_nets: int = 10,
        sub_sample_len: int = 2,
        loss_function: str = "smooth_l1",
        alpha_init: float = 1.0,
        min_alpha: float | None = 0.1,
        max_alpha: float | None = 10.0,
        action_spec: TensorSpec | None = None,
        fixed_alpha: bool = False,
        target_entropy: float | Literal["auto"] = "auto",
        delay_qvalue: bool = True,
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
        self.sub_sample_len = min(whole_number("sub_sample_len", sub_sample_len), num_qvalue_nets)
        self._adopt_actor_and_critics(
            actor_network,
            qvalue_network,
            num_qvalue_nets,
            delay_actor=False,
            delay_qvalue=delay_qvalue,
            separate_losses=separate_losses,
        )
        self._temperature = Temperature(
            self, alpha_init, min_alpha, max_alpha, fixed_alpha, target_entropy, action_spec
        )

    def terms(self, batch: Batch) -> Terms:
        """Return every term, and write ``"td_error"``, the worst critic's squared error, into ``batch``."""
        steps, alpha = self._prepared(batch), self._temperature.alpha
        actions, log_prob = self._temperature.rsample(self._policy(steps))
        critics = self._critics(steps, actions)
        loss_actor, of_actor = self._actor_term(steps, critics.values(actions), log_prob, alpha)
        loss_qvalue, of_critics = self._qvalue_term(steps, critics, alpha)
        batch[self.tensor_keys.priority] = of_critics.pop("td_error")
        log_probs = torch.stack([log_prob.detach(), of_critics.pop("next_log_prob")])
        return {
            **of_actor,
            "loss_actor": loss_actor,
            "loss_qvalue": loss_qvalue,
            "loss_alpha": self._reduce(self.alpha_loss(log_probs), steps, members_first=True),
            **of_critics,
            **self._summaries(alpha=alpha, entropy=-log_probs.mean()),
        }

    def actor_loss(self, tensordict: BatchLike) -> Term:
        """Return ``loss_actor`` for ``tensordict``, and a dict with ``"action_log_prob_actor"`` for `alpha_loss`."""
        steps = self._prepared(tensordict)
        actions, log_prob = self._temperature.rsample(self._policy(steps))
        return self._actor_term(
            steps, self._critics(steps).values(actions), log_prob, self._temperature.alpha
        )

    def qvalue_loss(self, tensordict: BatchLike) -> Term:
        """Return ``loss_qvalue`` for ``tensordict``, and a dict of its diagnostics, ``"td_error"`` among them.

        Use this to update the critics more often than the actor.
        """
        steps = self._prepared(tensordict)
        return self._qvalue_term(steps, self._critics(steps), self._temperature.alpha)

    def alpha_loss(self, log_prob: Tensor) -> Tensor:
        """Return ``loss_alpha`` for each row, unreduced, from the ``log_prob`` of the actor's actions."""
        return self._temperature.loss(log_prob, in_log_space=False)

    def _actor_term(self, steps: Batch, q_values: Tensor, log_prob: Tensor, alpha: Tensor) -> Term:
        """Climb the mean over the critics of ``Q(s, a) - alpha * log pi(a | s)``."""
        same_shape(value=q_values[0], log_prob=log_prob)
        loss = self._reduce(alpha * log_prob - q_values, steps, members_first=True)
        return loss, {
            "state_action_value_actor": q_values.detach(),
            "action_log_prob_actor": log_prob.detach(),
        }

    def _qvalue_term(self, steps: Batch, critics: Critics, alpha: Tensor) -> Term:
        """Move every critic towards SAC's target, whose minimum is over a random few."""
        with torch.no_grad():
            next_steps = self._next_steps(steps)
            next_actions, next_log_prob = self._temperature.rsample(self._target_policy(next_steps.batch))
            chosen = torch.randperm(self.num_qvalue_nets, device=next_log_prob.device)[: self.sub_sample_len]
            next_q = self._target_critics(next_steps.batch, members=chosen).values(next_actions)
            next_value = next_steps.pick(soft_value(next_q, next_log_prob, alpha))
            target = self._td_target(steps, next_value)
        q_values = critics.values_of_stored_actions()
        return self._reduce(bellman_loss(q_values, target, self.loss_function), steps, members_first=True), {
            "td_error": (q_values.detach() - target).square().amax(0),
            "next_log_prob": next_steps.pick(next_log_prob),
            "next.state_value": next_value,
            "target_value": target,
        }
