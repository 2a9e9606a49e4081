"""Proximal policy optimisation (Schulman et al., 2017)."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rollick._core.batch import Batch, BatchLike, same_shape
from rollick._core.keys import Key, key_list
from rollick.objectives._networks.distribution import ActionDistribution, joint
from rollick.objectives.functional import (
    Coefficient,
    clipped_objective,
    effective_sample_share,
    explained_variance,
    standardized,
)
from rollick.objectives.loss import Reduction, Terms
from rollick.objectives.on_policy.base import (
    EntropyBonusLoss,
    NetworkOutputs,
    require_constant,
    with_older_keywords,
)


class PPOLoss(EntropyBonusLoss):
    """The policy gradient with importance weights and no clipping. `ClipPPOLoss` is the usual PPO.

    This is the surrogate objective from which Schulman et al., 2017, "Proximal Policy Optimization
    Algorithms", starts.

    It reads the networks' inputs, ``"action"``, ``"advantage"`` and ``"value_target"``, and the
    ``"action_log_prob"`` that each action had when it was taken. If the batch has no ``"advantage"``, the
    loss estimates it and the value target from the rewards, with `GAE` by default. It returns the terms
    ``loss_objective``, ``loss_entropy`` and ``loss_critic``, and the diagnostics ``entropy``, ``kl_approx``
    and ``explained_variance``.

    Args:
        actor_network: A `ProbabilisticActor` with ``return_log_prob=True``. It must be given.
        critic_network: A critic that writes ``"state_value"``. With None, there is no term for a critic.
        entropy_bonus: Whether there is a ``loss_entropy``, which rewards the policy's entropy.
        samples_mc_entropy: How many draws estimate an entropy that has no closed form.
        entropy_coeff: The weight of ``loss_entropy``, 0.01 by default, or a dict with a weight for each
            action key.
        log_explained_variance: Report ``explained_variance``, the share of the value targets' variance that
            the critic explains.
        critic_coeff: The weight of ``loss_critic``, 1 by default. With 0 that term is left out.
        loss_critic_type: The distance between a value and its target: ``"l1"``, ``"l2"`` or ``"smooth_l1"``.
        normalize_advantage: Standardise the advantages of each batch.
        normalize_advantage_exclude_dims: Dimensions of the advantage, such as the agents', along which each
            index is standardised separately.
        advantage_norm: In place of ``normalize_advantage``, an object with a method ``scale()``, by whose
            result the advantages are divided.
        separate_losses: Keep the critic's term from training the weights that it shares with the actor.
        functional: Accepted for TorchRL's sake, and changes nothing.
        reduction: How the rows' losses are combined: ``"mean"`` (the default), ``"sum"`` or ``"none"``.
        clip_value: If given, the critic gains nothing by moving a value further than this from the
            ``"state_value"`` that the batch holds. The diagnostic ``value_clip_fraction`` is the share that
            did move further.
        delay_actor: Measure the policy's change from a target copy of the actor, which an updater moves, and
            not from the policy that collected (Hilton et al., 2022, "Batch size-invariance for policy
            optimization").
        max_importance_ratio: An upper limit on an action's probability now over its probability when it was
            taken.
        device: Where the coefficients are kept. The default is where the networks are.
    """

    critic_coeff: Tensor
    max_importance_ratio: Tensor | None

    @with_older_keywords
    def __init__(
        self,
        actor_network: nn.Module | None = None,
        critic_network: nn.Module | None = None,
        *,
        entropy_bonus: bool = True,
        samples_mc_entropy: int = 1,
        entropy_coeff: Coefficient | Mapping[Key, float] | None = None,
        log_explained_variance: bool = True,
        critic_coeff: Coefficient | None = None,
        loss_critic_type: str = "smooth_l1",
        normalize_advantage: bool = False,
        normalize_advantage_exclude_dims: Sequence[int] = (),
        advantage_norm: Any = None,
        separate_losses: bool = False,
        functional: bool = True,
        reduction: Reduction | None = None,
        clip_value: Coefficient | None = None,
        delay_actor: bool = False,
        max_importance_ratio: Coefficient | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        if normalize_advantage and advantage_norm is not None:
            raise ValueError("normalize_advantage and advantage_norm both rescale advantages. Give only one.")
        super().__init__(
            actor_network,
            critic_network,
            entropy_bonus=entropy_bonus,
            samples_mc_entropy=samples_mc_entropy,
            entropy_coeff=entropy_coeff,
            critic_coeff=1.0 if critic_coeff is None else critic_coeff,
            loss_critic_type=loss_critic_type,
            advantage_norm=advantage_norm,
            separate_losses=separate_losses,
            functional=functional,
            reduction=reduction,
            clip_value=clip_value,
            delay_actor=delay_actor,
            device=device,
        )
        self._fits_critic = critic_coeff is None or bool(critic_coeff > 0)
        self.log_explained_variance = log_explained_variance
        self.normalize_advantage = normalize_advantage
        self.normalize_advantage_exclude_dims = tuple(normalize_advantage_exclude_dims)
        self._register_coefficient("max_importance_ratio", max_importance_ratio)

    def terms(self, batch: Batch) -> Terms:
        """Return the terms for ``batch``, and measures of how far the policy has moved."""
        outputs = self._run_networks(batch, with_value=self._fits_critic)
        log_prob, old_log_prob = outputs.log_prob, self._old_log_prob(outputs)
        # The policy that the change is measured from: the one that collected, unless there is a target actor.
        proximal = self._target_log_prob(outputs) if self.delay_actor else old_log_prob
        if self.max_importance_ratio is not None:
            old_log_prob = torch.maximum(old_log_prob, log_prob.detach() - self.max_importance_ratio.log())
        terms = self._objective_terms(outputs, self._advantage(outputs), proximal, old_log_prob)
        terms["kl_approx"] = (proximal - log_prob.detach()).mean()
        terms.update(self._entropy_terms(outputs))
        terms.update(self._critic_terms("loss_critic", outputs, self.critic_coeff))
        if outputs.value is not None and self.log_explained_variance:
            terms["explained_variance"] = self._explained_variance(outputs.batch, outputs.value)
        return terms

    def loss_critic(self, tensordict: BatchLike) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Return the critic's unreduced term, the share of clipped values, and the explained variance.

        ``tensordict`` holds the critic's inputs and ``"value_target"``. A diagnostic that is turned off is
        None.
        """
        steps = self._prepared(tensordict)
        value = self._value(steps)
        explained = self._explained_variance(steps, value) if self.log_explained_variance else None
        return *self._weighted_critic_error(steps, value), explained

    def _set_coefficient(self, name: str, number: float) -> None:
        super()._set_coefficient(name, number)
        if name == "critic_coeff" and number > 0:
            self._fits_critic = True

    def _objective_terms(
        self, outputs: NetworkOutputs, advantage: Tensor, proximal: Tensor, old_log_prob: Tensor
    ) -> Terms:
        """Climb ``ratio * A``."""
        return {
            "loss_objective": -self._reduce(
                advantage * (outputs.log_prob - old_log_prob).exp(), outputs.batch
            )
        }

    def _old_log_prob(self, outputs: NetworkOutputs) -> Tensor:
        """Return the log-probability that each action had when it was taken."""
        keys = key_list(self.tensor_keys.sample_log_prob)
        old = joint([require_constant(key, outputs.batch[key]) for key in keys], outputs.log_prob.ndim)
        same_shape(log_prob=outputs.log_prob, stored_log_prob=old)
        return old

    @torch.no_grad()
    def _target_log_prob(self, outputs: NetworkOutputs) -> Tensor:
        return self._target_policy(outputs).log_prob_of_stored_actions(outputs.log_prob.ndim)

    def _target_policy(self, outputs: NetworkOutputs) -> ActionDistribution:
        network, action_keys = self._networks["target_actor_network"], key_list(self.tensor_keys.action)
        return ActionDistribution(network, outputs.batch, action_keys)

    def _advantage(self, outputs: NetworkOutputs) -> Tensor:
        advantage = self._scaled(outputs.advantage)
        if self.normalize_advantage:
            ndim, apart = advantage.ndim, self.normalize_advantage_exclude_dims
            if not all(-ndim <= dim < ndim for dim in apart):
                raise IndexError(f"An advantage of shape {list(advantage.shape)} has no dimensions {apart}.")
            dims = [dim for dim in range(ndim) if dim not in apart and dim - ndim not in apart]
            advantage = standardized(advantage, 1e-6, dims, self._mask(outputs.batch, advantage.shape))
        return advantage.squeeze(-1)

    def _explained_variance(self, steps: Batch, value: Tensor) -> Tensor:
        return explained_variance(value.detach(), steps[self.tensor_keys.value_target].detach())


class ClipPPOLoss(PPOLoss):
    """Proximal policy optimisation, whose objective gains nothing by moving a probability ratio far from 1.

    From Schulman et al., 2017, "Proximal Policy Optimization Algorithms".

    It reads the networks' inputs, ``"action"``, ``"advantage"`` and ``"value_target"``, and the
    ``"action_log_prob"`` that each action had when it was taken. Run `GAE` on whole rollouts before you
    shuffle them into minibatches. Without an ``"advantage"``, the loss takes its batch for consecutive steps
    and runs `GAE` itself.

    It returns the terms ``loss_objective``, ``loss_entropy`` and ``loss_critic``. The diagnostics are
    ``entropy``, ``kl_approx``, ``explained_variance``, ``clip_fraction``, ``mean_ratio``, ``max_ratio`` and
    ``ESS``, the effective sample size as a share of the batch.

    Args:
        actor_network: A `ProbabilisticActor` with ``return_log_prob=True``. It must be given.
        critic_network: A critic that writes ``"state_value"``. With None, there is no term for a critic.
        clip_epsilon: How far the ratio may move from 1, or a pair for how far down and how far up. A schedule
            may set ``loss.clip_epsilon``, or for a pair ``clip_epsilon_low`` and ``clip_epsilon_high``.
        clip_value: If given, the critic gains nothing by moving a value further than this from the
            ``"state_value"`` that the batch holds. True means ``clip_epsilon``.
        **options: The other arguments of `PPOLoss`, such as ``entropy_coeff``, ``critic_coeff`` and
            ``normalize_advantage``.

    Example:
        >>> import torch
        >>> from tensordict.nn import TensorDictModule
        >>> from rollick.envs import ExplorationType, GymEnv, set_exploration_type
        >>> from rollick.modules import MLP, OneHotCategorical, ProbabilisticActor, ValueOperator
        >>> from rollick.objectives import ClipPPOLoss
        >>> from rollick.objectives.value import GAE
        >>> logits = TensorDictModule(MLP(4, 2, num_cells=[32]), ["observation"], ["logits"])
        >>> actor = ProbabilisticActor(
        ...     logits, in_keys=["logits"], distribution_class=OneHotCategorical, return_log_prob=True
        ... )
        >>> critic = ValueOperator(MLP(4, 1, num_cells=[32]))
        >>> with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        ...     steps = GymEnv("CartPole-v1").rollout(5, actor)
        >>> steps = GAE(gamma=0.99, lmbda=0.95, value_network=critic)(steps)
        >>> terms = ClipPPOLoss(actor, critic, clip_epsilon=0.2)(steps)
        >>> (terms["loss_objective"] + terms["loss_entropy"] + terms["loss_critic"]).backward()
        >>> terms["clip_fraction"]  # the policy has not moved yet
        tensor(0.)
    """

    clip_epsilon: Tensor
    clip_epsilon_low: Tensor
    clip_epsilon_high: Tensor

    @with_older_keywords
    def __init__(
        self,
        actor_network: nn.Module | None = None,
        critic_network: nn.Module | None = None,
        *,
        clip_epsilon: Coefficient | tuple[float, float] = 0.2,
        clip_value: Coefficient | bool | None = None,
        **options: Any,
    ) -> None:
        pair = clip_epsilon if isinstance(clip_epsilon, (tuple, list)) else None
        if pair is not None and (len(pair) != 2 or clip_value is True):
            raise ValueError("clip_epsilon is a number or a pair, and with a pair clip_value needs a number.")
        if isinstance(clip_value, bool):
            clip_value = clip_epsilon if clip_value else None  # type: ignore[assignment]
        super().__init__(actor_network, critic_network, clip_value=clip_value, **options)
        self._is_symmetric = pair is None
        if pair is None:
            self._register_coefficient("clip_epsilon", clip_epsilon)  # type: ignore[arg-type]
        else:
            self._register_coefficient("clip_epsilon_low", pair[0])
            self._register_coefficient("clip_epsilon_high", pair[1])

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("clip_epsilon") and not hasattr(self, name):
            mend = "clip_epsilon" if self._is_symmetric else "clip_epsilon_low and clip_epsilon_high"
            raise AttributeError(f"Setting {name} would have no effect on this loss. Set {mend}.")
        super().__setattr__(name, value)

    def _objective_terms(
        self, outputs: NetworkOutputs, advantage: Tensor, proximal: Tensor, old_log_prob: Tensor
    ) -> Terms:
        """Climb ``min(ratio * A, clip(ratio, 1 - epsilon, 1 + epsilon) * A)``."""
        log_ratio = outputs.log_prob - proximal
        log_low, log_high = self._log_bounds(log_ratio.dtype)
        objective = clipped_objective(log_ratio, advantage, log_low, log_high)
        log_ratio = log_weight = log_ratio.detach()
        if proximal is not old_log_prob:
            objective = objective * (proximal - old_log_prob).exp()
            log_weight = outputs.log_prob.detach() - old_log_prob
        weight = log_weight.exp()
        return {
            "loss_objective": -self._reduce(objective, outputs.batch),
            "clip_fraction": ((log_ratio < log_low) | (log_ratio > log_high)).to(weight.dtype).mean(),
            "ESS": effective_sample_share(log_weight),
            "max_ratio": weight.max(),
            "mean_ratio": weight.mean(),
        }

    def _log_bounds(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        down = self.clip_epsilon if self._is_symmetric else self.clip_epsilon_low
        up = self.clip_epsilon if self._is_symmetric else self.clip_epsilon_high
        return (-down.to(dtype).clamp_max(1)).log1p(), up.to(dtype).log1p()
