"""The plain policy gradient: REINFORCE (Williams, 1992) and advantage actor-critic (Mnih et al., 2016)."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from rollick._core.batch import Batch, BatchLike
from rollick._core.keys import Key
from rollick.objectives.functional import Coefficient, policy_gradient_loss
from rollick.objectives.loss import Reduction, Terms
from rollick.objectives.on_policy.base import EntropyBonusLoss, OnPolicyLoss, with_older_keywords


class ReinforceLoss(OnPolicyLoss):
    """REINFORCE with a baseline: the plain policy gradient, which makes actions of high advantage likelier.

    From Williams, 1992, "Simple Statistical Gradient-Following Algorithms for Connectionist Reinforcement
    Learning".

    It reads the networks' inputs, ``"action"``, ``"advantage"`` and ``"value_target"``. If the batch has no
    ``"advantage"``, the loss estimates both from the rewards, with `GAE` by default. It returns the terms
    ``loss_actor``, and ``loss_value`` for the baseline.

    Args:
        actor_network: The policy, such as a `ProbabilisticActor`.
        critic_network: A critic that writes ``"state_value"``. With None, there is no term for a critic.
        delay_value: Let the loss's own estimator value next observations with a target copy of the critic.
        loss_critic_type: The distance between a value and its target: ``"l1"``, ``"l2"`` or ``"smooth_l1"``.
        separate_losses: Keep the critic's term from training the weights that it shares with the actor.
        functional: Accepted for TorchRL's sake, and changes nothing.
        reduction: How the rows' losses are combined: ``"mean"`` (the default), ``"sum"`` or ``"none"``.
        clip_value: If given, the critic gains nothing by moving a value further than this from the
            ``"state_value"`` that the batch holds. The diagnostic ``value_clip_fraction`` is the share that
            did move further.
    """

    @with_older_keywords
    def __init__(
        self,
        actor_network: nn.Module,
        critic_network: nn.Module | None = None,
        *,
        delay_value: bool = False,
        loss_critic_type: str = "smooth_l1",
        separate_losses: bool = False,
        functional: bool = True,
        reduction: Reduction | None = None,
        clip_value: Coefficient | None = None,
    ) -> None:
        super().__init__(
            actor_network,
            critic_network,
            delay_value=delay_value,
            loss_critic_type=loss_critic_type,
            separate_losses=separate_losses,
            functional=functional,
            reduction=reduction,
            clip_value=clip_value,
        )

    def terms(self, batch: Batch) -> Terms:
        """Return the terms for ``batch``."""
        outputs = self._run_networks(batch)
        loss = self._reduce(
            policy_gradient_loss(outputs.log_prob, outputs.advantage.squeeze(-1)), outputs.batch
        )
        return {"loss_actor": loss, **self._critic_terms("loss_value", outputs)}

    def loss_critic(self, tensordict: BatchLike) -> tuple[Tensor, Tensor | None]:
        """Return the critic's unreduced term for ``tensordict``, and the share of clipped values or None."""
        batch = self._prepared(tensordict)
        return self._critic_error(batch, self._value(batch))


class A2CLoss(EntropyBonusLoss):
    """Advantage actor-critic: the plain policy gradient, with an entropy bonus and a critic.

    From Mnih et al., 2016, "Asynchronous Methods for Deep Reinforcement Learning".

    It reads the networks' inputs, ``"action"``, ``"advantage"`` and ``"value_target"``. If the batch has no
    ``"advantage"``, the loss estimates both from the rewards, with `GAE` by default. It returns the terms
    ``loss_objective``, ``loss_entropy`` and ``loss_critic``, and the diagnostic ``entropy``.

    Args:
        actor_network: The policy, such as a `ProbabilisticActor`. It must be given.
        critic_network: A critic that writes ``"state_value"``. With None, there is no term for a critic.
        entropy_bonus: Whether there is a ``loss_entropy``, which rewards the policy's entropy.
        samples_mc_entropy: How many draws estimate an entropy that has no closed form.
        entropy_coeff: The weight of ``loss_entropy``, 0.01 by default, or a dict with a weight for each
            action key.
        critic_coeff: The weight of ``loss_critic``, or None to leave that term out.
        loss_critic_type: The distance between a value and its target: ``"l1"``, ``"l2"`` or ``"smooth_l1"``.
        advantage_norm: An object with a method ``scale()``, by whose result the advantages are divided.
        separate_losses: Keep the critic's term from training the weights that it shares with the actor.
        functional: Accepted for TorchRL's sake, and changes nothing.
        reduction: How the rows' losses are combined: ``"mean"`` (the default), ``"sum"`` or ``"none"``.
        clip_value: If given, the critic gains nothing by moving a value further than this from the
            ``"state_value"`` that the batch holds. The diagnostic ``value_clip_fraction`` is the share that
            did move further.
    """

    @with_older_keywords
    def __init__(
        self,
        actor_network: nn.Module | None = None,
        critic_network: nn.Module | None = None,
        *,
        entropy_bonus: bool = True,
        samples_mc_entropy: int = 1,
        entropy_coeff: Coefficient | Mapping[Key, float] | None = None,
        critic_coeff: Coefficient | None = 1.0,
        loss_critic_type: str = "smooth_l1",
        advantage_norm: Any = None,
        separate_losses: bool = False,
        functional: bool = True,
        reduction: Reduction | None = None,
        clip_value: Coefficient | None = None,
    ) -> None:
        super().__init__(
            actor_network,
            critic_network,
            entropy_bonus=entropy_bonus,
            samples_mc_entropy=samples_mc_entropy,
            entropy_coeff=entropy_coeff,
            critic_coeff=critic_coeff,
            loss_critic_type=loss_critic_type,
            advantage_norm=advantage_norm,
            separate_losses=separate_losses,
            functional=functional,
            reduction=reduction,
            clip_value=clip_value,
        )

    def terms(self, batch: Batch) -> Terms:
        """Return the terms for ``batch``, and the mean entropy."""
        outputs = self._run_networks(batch, with_value=self.critic_coeff is not None)
        loss = self._reduce(
            policy_gradient_loss(outputs.log_prob, self._scaled(outputs.advantage).squeeze(-1)), outputs.batch
        )
        critic = self._critic_terms("loss_critic", outputs, self.critic_coeff)
        return {"loss_objective": loss, **self._entropy_terms(outputs), **critic}

    def loss_critic(self, tensordict: BatchLike) -> tuple[Tensor, Tensor | None]:
        """Return the critic's unreduced term for ``tensordict``, and the share of clipped values or None."""
        batch = self._prepared(tensordict)
        return self._weighted_critic_error(batch, self._value(batch))
