"""Soft actor-critic (Haarnoja et al., 2018), with or without a state-value network."""

import dataclasses
from typing import Literal

import torch
from torch import Tensor, nn

from rollick._core.batch import Batch, BatchLike
from rollick._core.keys import Key
from rollick.data.specs import TensorSpec
from rollick.objectives._networks.critics import Critics
from rollick.objectives._networks.distribution import Actions
from rollick.objectives.functional import bellman_loss, distance_loss, soft_value
from rollick.objectives.loss import Reduction, ScalarOutputMode, Terms
from rollick.objectives.off_policy.base import CriticModules, Term, tensors_of
from rollick.objectives.off_policy.temperature import SoftLoss, Temperature


class SACLoss(SoftLoss):
    """Soft actor-critic, which trains a stochastic actor to maximise its return plus ``alpha`` times its entropy.

    From Haarnoja et al., 2018, "Soft Actor-Critic Algorithms and Applications". The critics learn from the
    lowest of their targets' values at the actor's next action, plus the entropy bonus.

    It reads the networks' inputs, both at the root and under ``"next"``, the ``"action"``, and ``"reward"``
    and ``"terminated"`` under ``"next"``. It returns the terms ``loss_actor``, ``loss_qvalue`` and
    ``loss_alpha``, and the diagnostics ``alpha`` and ``entropy``. It writes ``"td_error"`` into the batch:
    the largest absolute error of any critic. Set the discount with `make_value_estimator`, and move the
    targets with a `SoftUpdate`.

    Args:
        actor_network: A `ProbabilisticActor` whose distribution has ``rsample``, such as `TanhNormal`.
        qvalue_network: A critic that reads the action and writes ``"state_action_value"``. The loss trains
            copies of it, ``qvalue_network_params``, and not the module itself. A list of networks gives each
            copy its first weights.
        value_network: A critic that writes ``"state_value"``, for the first version of SAC, which bootstraps
            from it. This adds the term ``loss_value``, and makes ``"td_error"`` a squared error.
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
        delay_actor: Choose next actions with a target copy of the actor.
        delay_qvalue: Compute targets with target copies of the critics.
        delay_value: Bootstrap from a target copy of ``value_network``, if there is one.
        separate_losses: Let the critics read the weights that they share with the actor, which only
            ``loss_actor`` then trains. By default each critic gets a copy of its own.
        reduction: How the rows' losses are combined: ``"mean"`` (the default), ``"sum"`` or ``"none"``.
        skip_done_states: Never show the actor the observation after a termination, which may be NaN.
        deactivate_vmap: Accepted for TorchRL's sake. No loss uses vmap here.
        use_prioritized_weights: Weight each row by the batch's ``"priority_weight"``. ``"auto"`` does so if
            it is there, and True requires it.
        scalar_output_mode: With ``reduction="none"``, ``"non_tensor"`` keeps ``alpha`` and ``entropy`` in the
            result, as non-tensor entries. By default, or with ``"exclude"``, they are left out.

    Example:
        >>> from tensordict.nn import TensorDictModule
        >>> from torch import nn
        >>> from rollick.envs import GymEnv
        >>> from rollick.modules import MLP, NormalParamExtractor, ProbabilisticActor, TanhNormal, ValueOperator
        >>> from rollick.objectives import SACLoss
        >>> network = nn.Sequential(MLP(3, 2, num_cells=[32]), NormalParamExtractor())
        >>> actor = ProbabilisticActor(
        ...     TensorDictModule(network, ["observation"], ["loc", "scale"]),
        ...     in_keys=["loc", "scale"],
        ...     distribution_class=TanhNormal,
        ...     distribution_kwargs={"low": -2.0, "high": 2.0},
        ... )
        >>> critic = ValueOperator(MLP(3 + 1, 1, num_cells=[32]), in_keys=["observation", "action"])
        >>> loss = SACLoss(actor, critic)
        >>> terms = loss(GymEnv("Pendulum-v1").rollout(8))
        >>> sorted(terms.keys())
        ['alpha', 'entropy', 'loss_actor', 'loss_alpha', 'loss_qvalue']
        >>> (terms["loss_actor"] + terms["loss_qvalue"] + terms["loss_alpha"]).backward()
    """

    @dataclasses.dataclass
    class _AcceptedKeys(SoftLoss._AcceptedKeys):
        log_prob: Key = "action_log_prob"

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: CriticModules,
        value_network: nn.Module | None = None,
        *,
        num_qvalue_nets: int = 2,
        loss_function: str = "smooth_l1",
        alpha_init: float = 1.0,
        min_alpha: float | None = None,
        max_alpha: float | None = None,
        action_spec: TensorSpec | None = None,
        fixed_alpha: bool = False,
        target_entropy: float | Literal["auto"] = "auto",
        delay_actor: bool = False,
        delay_qvalue: bool = True,
        delay_value: bool = True,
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
        self.skip_done_states = skip_done_states
        self._adopt_actor_and_critics(
            actor_network,
            qvalue_network,
            num_qvalue_nets,
            delay_actor=delay_actor,
            delay_qvalue=delay_qvalue,
            separate_losses=separate_losses,
        )
        if value_network is not None:
            borrowed = tensors_of(actor_network) if separate_losses else None
            self.convert_to_functional(value_network, "value_network", None, delay_value, borrowed)
        self._temperature = Temperature(
            self, alpha_init, min_alpha, max_alpha, fixed_alpha, target_entropy, action_spec
        )

    def terms(self, batch: Batch) -> Terms:
        """Return every term, and write ``"td_error"``, the worst critic's error, into ``batch``."""
        steps, alpha = self._prepared(batch), self._temperature.alpha
        actions, log_prob = self._temperature.rsample(self._policy(steps))
        critics = self._critics(steps, actions)
        loss_actor = self._actor_term(steps, critics.values(actions), log_prob, alpha)
        is_v1 = "value_network" in self._networks
        loss_qvalue, diagnostics = (
            self._v1_term(steps, critics) if is_v1 else self._v2_term(steps, critics, alpha)
        )
        terms = self._soft_terms(steps, loss_actor, loss_qvalue, log_prob, alpha)
        if is_v1:
            terms["loss_value"] = self._value_term(steps, actions, log_prob, alpha)
        batch[self.tensor_keys.priority] = diagnostics["td_error"]
        return terms

    def actor_loss(self, tensordict: BatchLike) -> Term:
        """Return ``loss_actor`` for ``tensordict``, and a dict with the ``"log_prob"`` that `alpha_loss` takes."""
        steps = self._prepared(tensordict)
        actions, log_prob = self._temperature.rsample(self._policy(steps))
        loss = self._actor_term(
            steps, self._critics(steps).values(actions), log_prob, self._temperature.alpha
        )
        return loss, {"log_prob": log_prob.detach()}

    def alpha_loss(self, log_prob: Tensor) -> Tensor:
        """Return ``loss_alpha`` for each row, unreduced, from the ``log_prob`` of `actor_loss`."""
        return self._temperature.loss(log_prob)

    def qvalue_v2_loss(self, tensordict: BatchLike) -> Term:
        """Return ``loss_qvalue`` for ``tensordict``, and a dict with its ``"td_error"``."""
        steps = self._prepared(tensordict)
        return self._v2_term(steps, self._critics(steps), self._temperature.alpha)

    def qvalue_v1_loss(self, tensordict: BatchLike) -> Term:
        """Return what `qvalue_v2_loss` does for ``tensordict``, but bootstrapped from ``value_network``."""
        self._require_value_network()
        steps = self._prepared(tensordict)
        return self._v1_term(steps, self._critics(steps))

    def value_loss(self, tensordict: BatchLike) -> Term:
        """Return ``loss_value`` for ``tensordict``, and an empty dict. This needs a ``value_network``."""
        self._require_value_network()
        steps = self._prepared(tensordict)
        with torch.no_grad():
            actions, log_prob = self._temperature.rsample(self._policy(steps))
        return self._value_term(steps, actions, log_prob, self._temperature.alpha), {}

    def _actor_term(self, steps: Batch, q_values: Tensor, log_prob: Tensor, alpha: Tensor) -> Tensor:
        """Climb ``min Q(s, a) - alpha * log pi(a | s)``."""
        return self._reduce(-soft_value(q_values, log_prob, alpha), steps)

    def _v2_term(self, steps: Batch, critics: Critics, alpha: Tensor) -> Term:
        """Move each critic towards ``r + gamma * (min Q'(s', a') - alpha * log pi(a' | s'))``."""
        with torch.no_grad():
            next_steps = self._next_steps(self._without_endings(steps) if self.skip_done_states else steps)
            next_actions, next_log_prob = self._temperature.rsample(self._target_policy(next_steps.batch))
            next_q = self._target_critics(next_steps.batch).values(next_actions)
            target = self._td_target(steps, next_steps.pick(soft_value(next_q, next_log_prob, alpha)))
        q_values = critics.values_of_stored_actions()
        loss = self._reduce(bellman_loss(q_values, target, self.loss_function).sum(0), steps)
        return loss, {"td_error": (q_values.detach() - target).abs().amax(0)}

    def _v1_term(self, steps: Batch, critics: Critics) -> Term:
        """Move each critic towards ``r + gamma * V'(s')``."""
        target = self._td_target_from_value_network(steps)
        q_values = critics.values_of_stored_actions()
        loss = self._reduce(bellman_loss(q_values, target, self.loss_function).mean(0), steps)
        return loss, {"td_error": (q_values.detach() - target).square().amax(0)}

    def _value_term(self, steps: Batch, actions: Actions, log_prob: Tensor, alpha: Tensor) -> Tensor:
        """Move ``V(s)`` towards ``min Q'(s, a) - alpha * log pi(a | s)``."""
        with torch.no_grad():
            target = soft_value(self._target_critics(steps).values(actions), log_prob, alpha)
        return self._reduce(distance_loss(self._state_value(steps), target, self.loss_function), steps)

    def _require_value_network(self) -> None:
        if "value_network" not in self._networks:
            raise AttributeError(
                f"This {type(self).__name__} has no value_network. Its critics' term is qvalue_v2_loss."
            )
