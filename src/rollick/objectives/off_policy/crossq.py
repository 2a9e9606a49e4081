"""CrossQ (Bhatt et al., 2024): SAC with batch normalisation in place of target networks."""

import dataclasses
from typing import Literal

import torch
from torch import Tensor, nn

from rollick._core.batch import Batch, BatchLike
from rollick._core.keys import Key
from rollick.data.specs import TensorSpec
from rollick.objectives._networks.sequences import paired
from rollick.objectives.functional import bellman_loss, soft_value
from rollick.objectives.loss import Reduction, ScalarOutputMode, Terms
from rollick.objectives.off_policy.base import CriticModules, Term
from rollick.objectives.off_policy.temperature import SoftLoss, Temperature


class CrossQLoss(SoftLoss):
    """CrossQ: SAC with batch normalisation in place of target networks, so it needs no updater.

    From Bhatt et al., 2024, "CrossQ: Batch Normalization in Deep Reinforcement Learning for Greater Sample
    Efficiency and Simplicity". Put `BatchRenorm1d` layers in the networks, which cannot be recurrent. The
    critics value the steps and their next steps in one batch, so that both are normalised alike. They run in
    evaluation mode while they score the actor's actions.

    It reads the networks' inputs, both at the root and under ``"next"``, the ``"action"``, and ``"reward"``
    and ``"terminated"`` under ``"next"``. It returns the terms ``loss_actor``, ``loss_qvalue`` and
    ``loss_alpha``, and the diagnostics ``alpha``, ``entropy``, ``log_prob`` and ``td_error``. It writes
    ``"td_error"`` into the batch: the largest absolute error of any critic.

    Args:
        actor_network: A `ProbabilisticActor` whose distribution has ``rsample``, such as `TanhNormal`.
        qvalue_network: A critic that reads the action and writes ``"state_action_value"``. The loss trains
            copies of it, ``qvalue_network_params``, and not the module itself. A list of networks gives each
            copy its first weights.
        num_qvalue_nets: How many copies of the critic are trained.
        loss_function: The distance between a value and its target: ``"l1"``, ``"l2"`` or ``"smooth_l1"``.
        alpha_init: The first value of ``alpha``, the weight of the entropy bonus.
        min_alpha: The least that ``alpha`` may be, or None for no limit.
        max_alpha: The most that ``alpha`` may be, or None for no limit.
        action_spec: Gives the action's size for ``target_entropy`` until a batch has shown it. The default is
            the actor's spec.
        fixed_alpha: Keep ``alpha`` as it is, rather than learn it.
        target_entropy: The entropy towards which ``alpha`` steers the policy. ``"auto"`` is minus the size of
            an action.
        separate_losses: Let the critics read the weights that they share with the actor, which only
            ``loss_actor`` then trains. By default each critic gets a copy of its own.
        reduction: How the rows' losses are combined: ``"mean"`` (the default), ``"sum"`` or ``"none"``.
        deactivate_vmap: Accepted for TorchRL's sake. No loss uses vmap here.
        scalar_output_mode: With ``reduction="none"``, ``"non_tensor"`` keeps ``alpha`` and ``entropy`` in the
            result, as non-tensor entries. By default, or with ``"exclude"``, they are left out.
        use_prioritized_weights: Weight each row by the batch's ``"priority_weight"``. ``"auto"`` does so if
            it is there, and True requires it.
    """

    @dataclasses.dataclass
    class _AcceptedKeys(SoftLoss._AcceptedKeys):
        log_prob: Key = "_log_prob"

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: CriticModules,
        *,
        num_qvalue_nets: int = 2,
        loss_function: str = "smooth_l1",
        alpha_init: float = 1.0,
        min_alpha: float | None = None,
        max_alpha: float | None = None,
        action_spec: TensorSpec | None = None,
        fixed_alpha: bool = False,
        target_entropy: float | Literal["auto"] = "auto",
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
        self._adopt_actor_and_critics(
            actor_network,
            qvalue_network,
            num_qvalue_nets,
            delay_actor=False,
            delay_qvalue=False,
            separate_losses=separate_losses,
        )
        if self._is_recurrent():
            raise ValueError(
                "CrossQLoss joins steps into one batch, so it takes no recurrent network. Use SACLoss."
            )
        self._temperature = Temperature(
            self, alpha_init, min_alpha, max_alpha, fixed_alpha, target_entropy, action_spec
        )

    def terms(self, batch: Batch) -> Terms:
        """Return every term, and write ``"td_error"``, the worst critic's error, into ``batch``."""
        steps, alpha = self._prepared(batch), self._temperature.alpha
        loss_qvalue, diagnostics = self._qvalue_term(steps, alpha)
        loss_actor, log_prob = self._actor_term(steps, alpha)
        batch[self.tensor_keys.priority] = diagnostics["td_error"]
        terms = self._soft_terms(steps, loss_actor, loss_qvalue, log_prob, alpha)
        return terms | {"log_prob": log_prob} | diagnostics

    def actor_loss(self, tensordict: BatchLike) -> Term:
        """Return ``loss_actor`` for ``tensordict``, and a dict with the ``"log_prob"`` that `alpha_loss` takes."""
        loss, log_prob = self._actor_term(self._prepared(tensordict), self._temperature.alpha)
        return loss, {"log_prob": log_prob}

    def alpha_loss(self, log_prob: Tensor) -> Tensor:
        """Return ``loss_alpha`` from the ``log_prob`` of `actor_loss`, reduced with no mask or weights."""
        loss = self._temperature.loss(log_prob)
        return loss if self.reduction == "none" else getattr(loss, self.reduction)()

    def qvalue_loss(self, tensordict: BatchLike) -> Term:
        """Return ``loss_qvalue`` for ``tensordict``, and a dict with its ``"td_error"``."""
        return self._qvalue_term(self._prepared(tensordict), self._temperature.alpha)

    def _q_values(self, steps: Batch) -> Tensor | None:
        with self._networks["qvalue_network"].evaluating():
            return super()._q_values(steps)

    def _actor_term(self, steps: Batch, alpha: Tensor) -> tuple[Tensor, Tensor]:
        """Climb ``min Q(s, a) - alpha * log pi(a | s)``. Return the log-probability too."""
        actions, log_prob = self._temperature.rsample(self._policy(steps))
        with self._networks["qvalue_network"].evaluating():
            q_values = self._critics(steps).values(actions)
        return self._reduce(-soft_value(q_values, log_prob, alpha), steps), log_prob.detach()

    def _qvalue_term(self, steps: Batch, alpha: Tensor) -> Term:
        """Move each critic towards ``r + gamma * (min Q(s', a') - alpha * log pi(a' | s'))``."""
        next_steps = self._next_steps(steps).batch
        with torch.no_grad():
            next_actions, next_log_prob = self._temperature.rsample(self._policy(next_steps))
        self._networks["qvalue_network"].require_inputs(list(next_actions))
        both = paired(steps, next_steps.plus(next_actions), self._networks["qvalue_network"].in_keys)
        values = self._critics(both).values_of_stored_actions()
        q_values, next_q = values.chunk(2, 1) if steps.size else values.unbind(1)
        target = self._td_target(steps, soft_value(next_q.detach(), next_log_prob, alpha))
        loss = self._reduce(bellman_loss(q_values, target, self.loss_function).sum(0), steps)
        return loss, {"td_error": (q_values.detach() - target).abs().amax(0)}
