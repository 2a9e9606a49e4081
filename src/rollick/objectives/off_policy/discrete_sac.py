"""Soft actor-critic for discrete actions (Christodoulou, 2019)."""

import dataclasses
from typing import Literal

import torch
from torch import Tensor, nn

from rollick._core.batch import Batch, BatchLike
from rollick._core.checks import whole_number
from rollick._core.keys import Key
from rollick.data.specs import TensorSpec
from rollick.objectives.functional import bellman_loss, expected_soft_value
from rollick.objectives.loss import Reduction, ScalarOutputMode, Terms
from rollick.objectives.off_policy.base import CriticModules, Term
from rollick.objectives.off_policy.bounds import encoding_of
from rollick.objectives.off_policy.temperature import DiscreteTemperature, SoftLoss, temperature_setting


class DiscreteSACLoss(SoftLoss):
    """Soft actor-critic for discrete actions, which averages over all the actions rather than draw one.

    From Christodoulou, 2019, "Soft Actor-Critic for Discrete Action Settings".

    It reads the networks' inputs, both at the root and under ``"next"``, the ``"action"``, and ``"reward"``
    and ``"terminated"`` under ``"next"``. It returns the terms ``loss_actor``, ``loss_qvalue`` and
    ``loss_alpha``, and the diagnostics ``alpha`` and ``entropy``. It writes ``"td_error"`` into the batch:
    the largest absolute error of any critic.

    Args:
        actor_network: A `ProbabilisticActor` with one categorical distribution, which may be masked.
        qvalue_network: A critic that writes ``"action_value"``, with a value for each action. The loss trains
            copies of it, ``qvalue_network_params``, and not the module itself. A list of networks gives each
            copy its first weights.
        action_space: How actions are encoded: ``"categorical"``, ``"one_hot"``, or their spec. By default
            their shape tells.
        num_actions: The number of actions. By default the first batch shows it.
        num_qvalue_nets: How many copies of the critic are trained.
        loss_function: The distance between a value and its target: ``"l1"``, ``"l2"`` or ``"smooth_l1"``.
        alpha_init: The first value of ``alpha``, the weight of the entropy bonus.
        min_alpha: The least that ``alpha`` may be, or None for no limit.
        max_alpha: The most that ``alpha`` may be, or None for no limit.
        fixed_alpha: Keep ``alpha`` as it is, rather than learn it.
        target_entropy_weight: The automatic target's share of the highest possible entropy. Lower it where a
            mask forbids many actions.
        target_entropy: The entropy towards which ``alpha`` steers the policy. ``"auto"`` is
            ``target_entropy_weight * log(num_actions)``.
        delay_qvalue: Value next actions with target copies of the critics.
        separate_losses: Let the critics read the weights that they share with the actor, which only
            ``loss_actor`` then trains. By default each critic gets a copy of its own.
        reduction: How the rows' losses are combined: ``"mean"`` (the default), ``"sum"`` or ``"none"``.
        skip_done_states: Never show the actor the observation after a termination, which may be NaN.
        deactivate_vmap: Accepted for TorchRL's sake. No loss uses vmap here.
        use_prioritized_weights: Weight each row by the batch's ``"priority_weight"``. ``"auto"`` does so if
            it is there, and True requires it.
        scalar_output_mode: With ``reduction="none"``, ``"non_tensor"`` keeps ``alpha`` and ``entropy`` in the
            result, as non-tensor entries. By default, or with ``"exclude"``, they are left out.
    """

    @dataclasses.dataclass
    class _AcceptedKeys(SoftLoss._AcceptedKeys):
        action_value: Key = "action_value"
        log_prob: Key = "log_prob"

    _CRITIC_OUTPUT, _CRITIC_GIVES_VECTORS = "action_value", True
    _temperature: DiscreteTemperature
    target_entropy_weight = temperature_setting(
        "target_entropy_weight", "The automatic target's share of the highest possible entropy."
    )

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: CriticModules,
        *,
        action_space: str | TensorSpec | None = None,
        num_actions: int | None = None,
        num_qvalue_nets: int = 2,
        loss_function: str = "smooth_l1",
        alpha_init: float = 1.0,
        min_alpha: float | None = None,
        max_alpha: float | None = None,
        fixed_alpha: bool = False,
        target_entropy_weight: float = 0.98,
        target_entropy: float | Literal["auto"] = "auto",
        delay_qvalue: bool = True,
        separate_losses: bool = False,
        reduction: Reduction | None = None,
        skip_done_states: bool = False,
        deactivate_vmap: bool = False,
        use_prioritized_weights: bool | Literal["auto"] = "auto",
        scalar_output_mode: ScalarOutputMode | None = None,
    ) -> None:
        super().__init__(
            loss_function,
            reduction=reduction,
            use_prioritized_weights=use_prioritized_weights,
            scalar_output_mode=scalar_output_mode,
        )
        self.action_space = None if action_space is None else encoding_of(action_space, self)
        self.skip_done_states = skip_done_states
        self._adopt_actor_and_critics(
            actor_network,
            qvalue_network,
            num_qvalue_nets,
            delay_actor=False,
            delay_qvalue=delay_qvalue,
            separate_losses=separate_losses,
        )
        self._temperature = DiscreteTemperature(
            self, alpha_init, min_alpha, max_alpha, fixed_alpha, target_entropy, None
        )
        self._temperature.num_actions = (
            None if num_actions is None else whole_number("num_actions", num_actions)
        )
        self.target_entropy_weight = target_entropy_weight

    def terms(self, batch: Batch) -> Terms:
        """Return every term, and write ``"td_error"``, the worst critic's error, into ``batch``."""
        steps, alpha = self._prepared(batch), self._temperature.alpha
        action_values = self._critics(steps).values_of_stored_actions()
        loss_actor, log_prob = self._actor_term(steps, action_values.detach(), alpha)
        loss_qvalue, diagnostics = self._qvalue_term(steps, action_values, alpha)
        batch[self.tensor_keys.priority] = diagnostics["td_error"]
        return self._soft_terms(steps, loss_actor, loss_qvalue, log_prob, alpha)

    def actor_loss(self, tensordict: BatchLike) -> Term:
        """Return ``loss_actor`` for ``tensordict``, and a dict with the ``"log_prob"`` that `alpha_loss` takes.

        That is each row's expected log-probability, which is minus its entropy.
        """
        steps = self._prepared(tensordict)
        with torch.no_grad():
            action_values = self._critics(steps).values({})
        loss, log_prob = self._actor_term(steps, action_values, self._temperature.alpha)
        return loss, {"log_prob": log_prob}

    def alpha_loss(self, log_prob: Tensor) -> Tensor:
        """Return ``loss_alpha`` for each row, unreduced, from the ``log_prob`` of `actor_loss`."""
        return self._temperature.loss(log_prob)

    def qvalue_loss(self, tensordict: BatchLike) -> Term:
        """Return ``loss_qvalue`` for ``tensordict``, and a dict with its ``"td_error"``."""
        steps = self._prepared(tensordict)
        action_values = self._critics(steps).values_of_stored_actions()
        return self._qvalue_term(steps, action_values, self._temperature.alpha)

    def _q_values(self, steps: Batch) -> Tensor:
        return self._of_stored_choice(self._critics(steps).values({}), steps, self.action_space)

    def _actor_term(self, steps: Batch, action_values: Tensor, alpha: Tensor) -> tuple[Tensor, Tensor]:
        """Climb ``sum_a pi(a | s) * (min Q(s, a) - alpha * log pi(a | s))``. Return minus the entropy too."""
        value, log_prob = expected_soft_value(
            action_values, self._temperature.log_probs(self._policy(steps)), alpha
        )
        return self._reduce(-value, steps), log_prob.detach()

    def _qvalue_term(self, steps: Batch, action_values: Tensor, alpha: Tensor) -> Term:
        """Move each critic towards ``r + gamma *`` that sum at ``s'``, with the target critics."""
        with torch.no_grad():
            next_steps = self._next_steps(self._without_endings(steps) if self.skip_done_states else steps)
            next_log_probs = self._temperature.log_probs(self._target_policy(next_steps.batch))
            next_q = self._target_critics(next_steps.batch).values({})
            target = self._td_target(
                steps, next_steps.pick(expected_soft_value(next_q, next_log_probs, alpha)[0])
            )
        q_values = self._of_stored_choice(action_values, steps, self.action_space)
        loss = self._reduce(bellman_loss(q_values, target, self.loss_function).sum(0), steps)
        return loss, {"td_error": (q_values.detach() - target).abs().amax(0)}
