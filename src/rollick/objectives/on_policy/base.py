"""What the policy-gradient losses share: one pass through actor and critic, and the critic's term."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rollick._core.batch import Batch, same_shape, without_unit
from rollick._core.checks import older_keywords, whole_number
from rollick._core.compat.tensordict import Values
from rollick._core.keys import Key, join, key_list, path_of, sibling
from rollick.objectives._networks.distribution import ActionDistribution, actor_plan_of, joint
from rollick.objectives._networks.network import learning_modes, output_of
from rollick.objectives.functional import Coefficient, clipped_value_loss, distance_loss
from rollick.objectives.loss import LossModule, Reduction, Terms, one_of
from rollick.objectives.value.estimators import ValueEstimator, ValueEstimators, VTrace

with_older_keywords = older_keywords(
    actor="actor_network", critic="critic_network", entropy_coef="entropy_coeff", critic_coef="critic_coeff"
)


@dataclasses.dataclass(slots=True)
class NetworkOutputs:
    """What the networks make of a batch now."""

    batch: Batch
    policy: ActionDistribution
    advantage: Tensor
    """With its last dimension of size 1."""
    log_prob: Tensor
    """Of the stored actions, one for each advantage."""
    value: Tensor | None


class OnPolicyLoss(LossModule):
    """A loss that weights each action's log-probability by its advantage, and fits a state-value critic."""

    @dataclasses.dataclass
    class _AcceptedKeys(LossModule._AcceptedKeys):
        advantage: Key = "advantage"
        value_target: Key = "value_target"
        value: Key = "state_value"
        action: Key | list[Key] = "action"
        sample_log_prob: Key | list[Key] = "action_log_prob"

    default_value_estimator = ValueEstimators.GAE
    SUPPORTED_VALUE_ESTIMATORS = tuple(ValueEstimators)
    _RESERVED = ("advantage", "value_target")
    actor_network: nn.Module
    critic_network: nn.Module | None
    clip_value: Tensor | None

    def __init__(
        self,
        actor_network: nn.Module | None,
        critic_network: nn.Module | None,
        *,
        loss_critic_type: str,
        clip_value: Coefficient | None,
        separate_losses: bool,
        reduction: Reduction | None,
        functional: bool,
        delay_actor: bool = False,
        delay_value: bool = False,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__(reduction=reduction, use_prioritized_weights=False)
        if actor_network is None:
            raise TypeError(f"{type(self).__name__} needs an actor_network.")
        self.loss_critic_type = one_of("loss_critic_type", loss_critic_type, ("l1", "l2", "smooth_l1"))
        self.separate_losses, self.functional = separate_losses, functional
        self.delay_actor, self.delay_value = delay_actor, delay_value
        self.convert_to_functional(actor_network, "actor_network", create_target_params=delay_actor)
        actor = actor_plan_of(self._networks["actor_network"])
        if critic_network is None:
            self.critic_network = None
        else:
            borrowed = list(actor_network.parameters()) if separate_losses else None
            self.convert_to_functional(critic_network, "critic_network", None, delay_value, borrowed)
        self._first_device = device or self._device()
        self._register_coefficient("clip_value", clip_value)
        actions, log_probs = actor.action_keys, actor.log_prob_keys
        self.set_keys(
            action=actions if len(actions) > 1 else actions[0],
            sample_log_prob=log_probs if len(log_probs) > 1 else log_probs[0],
        )
        self.make_value_estimator()

    def _estimated_networks(self, kind: ValueEstimators | type[ValueEstimator]) -> dict[str, Any]:
        scores_actions = kind is ValueEstimators.VTrace or (
            isinstance(kind, type) and issubclass(kind, VTrace)
        )
        actor = {"actor_network": self.actor_network} if scores_actions else {}
        return {"value_network": self.critic_network, **actor}

    def _register_coefficient(self, name: str, number: Coefficient | None, signed: bool = False) -> None:
        """Keep a setting as a buffer, so that a schedule can write into it and compiled code sees that."""
        if number is None:
            self.register_buffer(name, None)
            return
        if isinstance(number, bool) or not isinstance(number, (int, float, Tensor)):
            raise ValueError(f"{name} must be a number, not {number!r}.")
        tensor = number if isinstance(number, Tensor) else torch.tensor(float(number))
        if tensor.numel() != 1 or not (tensor >= 0 or (signed and tensor < 0)):
            raise ValueError(f"{name} must be one number{'' if signed else ', at least 0'}, not {number!r}.")
        self.register_buffer(name, tensor.detach().reshape(()).to(self._first_device, copy=True))

    def _set_coefficient(self, name: str, number: float) -> None:
        if not (number >= 0 or (name == "entropy_coeff" and number < 0)):
            raise ValueError(f"{name} must be one number, at least 0, not {number!r}.")
        super()._set_coefficient(name, number)

    def _complete_old_pickle(self) -> None:
        for name in "_actor", "_critic_after_actor", "_features":
            vars(self).pop(name, None)
        super()._complete_old_pickle()

    def _plan(self, name: str) -> None:
        earlier = self._snapshots.get(name)
        super()._plan(name)
        if "critic_network" in self._networks:
            actor, critic = actor_plan_of(self._networks["actor_network"]), self._networks["critic_network"]
            self._shared_steps = critic.plan.steps_shared_with(actor.steps)
        if earlier is not None and self.value_estimator.value_network is earlier.module:
            object.__setattr__(self.value_estimator, "value_network", getattr(self, name))
        if earlier is not None and getattr(self.value_estimator, "actor_network", None) is earlier.module:
            self.value_estimator.actor_network = getattr(self, name)

    def _run_networks(self, batch: Batch, with_value: bool = True) -> NetworkOutputs:
        """Run the actor and the critic, and a trunk that they share only once."""
        steps, keys = self._prepared(batch), self.tensor_keys
        if keys.advantage not in steps:
            steps = self._with_estimates(steps)
        policy = ActionDistribution(self._networks["actor_network"], steps, key_list(keys.action))
        has_value = with_value and "critic_network" in self._networks
        value = self._value(steps, policy.outputs.written) if has_value else None
        for key, action in policy.stored_actions().items():
            require_constant(key, action)
        advantage = steps[keys.advantage]
        log_prob = policy.log_prob_of_stored_actions(max(advantage.ndim - 1, len(steps.size)))
        same_shape(advantage=without_unit(advantage, keys.advantage), log_prob=log_prob)
        return NetworkOutputs(steps, policy, advantage, log_prob, value)

    @torch.no_grad()
    def _with_estimates(self, steps: Batch) -> Batch:
        target_params = self.target_critic_network_params if self.delay_value else None
        with learning_modes():
            return steps.plus(self.value_estimator.estimate(steps, target_params=target_params))

    def _value(self, steps: Batch, from_actor: Values | None = None) -> Tensor:
        """Return the critic's values. It may be a head alone, which reads features that the actor wrote."""
        actor, critic = self._networks["actor_network"], self._networks["critic_network"]
        key = self.tensor_keys.value
        if from_actor is None:
            return critic.read(steps, key)
        if self._shared_steps and not self.separate_losses:
            written = critic.run(critic.tails[self._shared_steps], steps.plus(from_actor))[0]
            return output_of({**from_actor, **written}, key)
        features = {
            name: from_actor[name]
            for name in critic.in_keys
            if name in from_actor and name not in actor.in_keys
        }
        if self.separate_losses:
            features = {name: tensor.detach() for name, tensor in features.items()}
        return critic.read(steps.plus(features), key)

    def _critic_error(self, batch: Batch, value: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the critic's error on each row, and the share of values that were clipped."""
        target, limit = batch[self.tensor_keys.value_target], self.clip_value
        if limit is None:
            return distance_loss(value, target, self.loss_critic_type), None
        old = batch[self.tensor_keys.value].detach()
        error = clipped_value_loss(value, old, target, limit, self.loss_critic_type)
        return error, ((value.detach() - old).abs() > limit).to(value.dtype).mean()

    def _critic_terms(self, name: str, outputs: NetworkOutputs, weight: Tensor | None = None) -> Terms:
        """Move ``V(s)`` towards its value target."""
        if outputs.value is None:
            return {}
        error, clip_fraction = self._critic_error(outputs.batch, outputs.value)
        loss = self._reduce(
            error.squeeze(-1) if error.ndim > len(outputs.batch.size) else error, outputs.batch
        )
        terms: Terms = {name: loss if weight is None else weight * loss}
        return terms if clip_fraction is None else terms | {"value_clip_fraction": clip_fraction}


class EntropyBonusLoss(OnPolicyLoss):
    """The options that A2C and PPO have in common: an entropy bonus, and weights for it and the critic."""

    entropy_coeff: Tensor
    critic_coeff: Tensor | None

    def __init__(
        self,
        actor_network: nn.Module | None,
        critic_network: nn.Module | None,
        *,
        entropy_bonus: bool,
        samples_mc_entropy: int,
        entropy_coeff: Coefficient | Mapping[Key, float] | None,
        critic_coeff: Coefficient | None,
        advantage_norm: Any,
        **shared: Any,
    ) -> None:
        super().__init__(actor_network, critic_network, **shared)
        samples_mc_entropy = whole_number("samples_mc_entropy", samples_mc_entropy)
        if advantage_norm is not None and not hasattr(advantage_norm, "scale"):
            raise TypeError(f"advantage_norm needs a scale() to divide by, and {advantage_norm!r} has none.")
        self.entropy_bonus, self.samples_mc_entropy = entropy_bonus, samples_mc_entropy
        self.advantage_norm = advantage_norm
        self._head_coeffs = None
        if isinstance(entropy_coeff, Mapping):
            self._head_coeffs = _by_head(
                entropy_coeff, actor_plan_of(self._networks["actor_network"]).action_keys
            )
            entropy_coeff = 1.0
        self._register_coefficient(
            "entropy_coeff", 0.01 if entropy_coeff is None else entropy_coeff, signed=True
        )
        self._register_coefficient("critic_coeff", critic_coeff)

    def _scaled(self, advantage: Tensor) -> Tensor:
        return advantage if self.advantage_norm is None else advantage / self.advantage_norm.scale()

    def _entropy_terms(self, outputs: NetworkOutputs) -> Terms:
        """Reward the policy's entropy."""
        terms: Terms = {}
        if not self.entropy_bonus:
            return terms
        heads, weights = (
            outputs.policy.entropies(self.samples_mc_entropy, outputs.log_prob.ndim),
            self._head_coeffs,
        )
        if len(heads) > 1:
            for key, head in heads.items():
                terms[join("composite_entropy", _entropy_key(key))] = head.detach().unsqueeze(-1)
        entropy = joint(list(heads.values()))
        bonus = entropy if weights is None else joint([weights[key] * heads[key] for key in heads])
        terms["entropy"] = entropy.detach().mean()
        terms["loss_entropy"] = -self.entropy_coeff * self._reduce(bonus, outputs.batch)
        return terms

    def _weighted_critic_error(self, batch: Batch, value: Tensor) -> tuple[Tensor, Tensor | None]:
        error, clip_fraction = self._critic_error(batch, value)
        return error if self.critic_coeff is None else self.critic_coeff * error, clip_fraction


def require_constant(key: Key, stored: Tensor) -> Tensor:
    """Return what was ``stored`` during collection, which must carry no gradient."""
    if stored.requires_grad:
        raise RuntimeError(
            f"The stored {key!r} requires grad, so the loss would train through it. "
            "Collect under torch.no_grad(), or detach the batch."
        )
    return stored


def _entropy_key(action_key: Key) -> Key:
    return sibling(action_key, f"{path_of(action_key)[-1]}_entropy")


def _by_head(coefficients: Mapping[Key, float], action_keys: list[Key]) -> dict[Key, float]:
    """Return a weight for each action head, which may be named by its action or by its entropy."""
    heads = {name: key for key in action_keys for name in (key, _entropy_key(key))}
    weights = {heads.get(join(name), name): float(weight) for name, weight in coefficients.items()}
    if set(weights) != set(action_keys):
        raise KeyError(f"entropy_coeff names {list(coefficients)}, but the action heads are {action_keys}.")
    return weights
