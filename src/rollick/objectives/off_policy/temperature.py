"""The weight of the entropy bonus in SAC and its relatives, and its tuning (Haarnoja et al., 2018)."""

import math
from typing import Any, Literal

import torch
from torch import Tensor, nn

from rollick._core.batch import Batch
from rollick._core.compat.torch import is_tracing
from rollick.data.specs import TensorSpec
from rollick.objectives._networks.distribution import ActionDistribution, Actions
from rollick.objectives.functional import Coefficient, temperature_loss
from rollick.objectives.loss import Terms
from rollick.objectives.off_policy.base import OffPolicyLoss, within
from rollick.objectives.off_policy.bounds import action_specs


class Temperature:
    """``alpha``, which rises while the policy's entropy is below its target, and falls while it is above.

    Its tensors are registered on ``loss``, so that they are saved, moved and trained as ``loss.log_alpha``.
    """

    def __init__(
        self,
        loss: OffPolicyLoss,
        alpha_init: float,
        min_alpha: float | None,
        max_alpha: float | None,
        fixed_alpha: bool,
        target_entropy: float | Literal["auto"],
        action_spec: TensorSpec | None,
    ) -> None:
        if (min_alpha or 0) < 0 or (max_alpha is not None and max_alpha <= 0):
            raise ValueError(f"alpha is positive, so it cannot lie between {min_alpha} and {max_alpha}.")
        if min_alpha and max_alpha and min_alpha > max_alpha:
            raise ValueError(f"min_alpha ({min_alpha}) is above max_alpha ({max_alpha}).")
        self._loss: Any = loss
        self.fixed_alpha = fixed_alpha
        self.action_spec = getattr(loss.actor_network, "spec", None) if action_spec is None else action_spec
        self._log_limits = [math.log(limit) if limit else None for limit in (min_alpha, max_alpha)]
        self._action_size: int | None = None
        log_alpha = torch.tensor(self._logarithm("alpha_init", alpha_init), device=loss._device())
        if fixed_alpha:
            loss.register_buffer("log_alpha", log_alpha)
        else:
            loss.log_alpha = nn.Parameter(log_alpha)
        # For recordings, which would freeze a Python number: a given target, and 1 if it is automatic.
        loss.register_buffer("_target_entropy_mirror", log_alpha.new_zeros(2), persistent=False)
        self.target_entropy = target_entropy

    @classmethod
    def of_old_pickle(cls, loss: OffPolicyLoss) -> "Temperature":
        """Return the temperature of a loss that release 0.1 pickled, which kept the settings on the loss."""
        old: dict[str, Any] = vars(loss)
        log_alpha, target = loss.log_alpha, old.pop("_target_entropy")
        temperature = cls(loss, 1.0, None, None, old.pop("fixed_alpha"), "auto", old.pop("_action_spec"))
        temperature._log_limits = old.pop("_log_alpha_range")
        temperature._action_size = old.pop("_action_size")
        temperature.target_entropy = "auto" if target is None else target
        loss.log_alpha = log_alpha  # the very tensor that an optimiser holds
        return temperature

    @property
    def alpha(self) -> Tensor:
        """The weight of the entropy bonus, within its limits and without gradient."""
        log_alpha = self._loss.log_alpha.detach()
        return (log_alpha if self._log_limits == [None, None] else log_alpha.clamp(*self._log_limits)).exp()

    @alpha.setter
    def alpha(self, value: Coefficient) -> None:
        self._loss.log_alpha.detach().fill_(self._logarithm("alpha", float(value)))

    @property
    def target_entropy(self) -> Tensor:
        """The entropy that ``alpha`` steers the policy towards: by default minus the size of an action."""
        target = self._automatic_target() if self._given_target is None else self._given_target
        return torch.tensor(float(target), device=self._loss.log_alpha.device)

    @target_entropy.setter
    def target_entropy(self, value: Coefficient | Literal["auto"]) -> None:
        self._given_target = None if isinstance(value, str) and value == "auto" else float(value)
        mirror = self._loss._target_entropy_mirror
        mirror.copy_(mirror.new_tensor([self._given_target or 0.0, self._given_target is None]))

    def rsample(self, policy: ActionDistribution) -> tuple[Actions, Tensor]:
        """Return ``policy.rsample()``, and note the size of an action, for the automatic target."""
        actions, log_prob = policy.rsample()
        self._action_size = sum([math.prod(action.shape[log_prob.ndim :]) for action in actions.values()])
        return actions, log_prob

    def loss(self, log_prob: Tensor, in_log_space: bool = True) -> Tensor:
        """Return the term that tunes alpha, for each row: linear in ``log(alpha)``, or else in alpha."""
        log_alpha, target = self._loss.log_alpha, self._target()
        if self.fixed_alpha and in_log_space:
            log_alpha = log_alpha.nan_to_num(neginf=0.0)  # a constant, which must stay finite if alpha is 0
        elif self._log_limits != [None, None]:
            # Past a limit, drop a gradient that would take it further, or it would take as long to come back.
            value = log_alpha.detach()
            limited = value.clamp(*self._log_limits)
            leads_away = (value - limited) * (log_prob.detach().mean() + target) > 0
            log_alpha = limited + torch.where(leads_away, 0.0, log_alpha - value)
        return temperature_loss(log_alpha if in_log_space else log_alpha.exp(), log_prob, target)

    def _target(self) -> Coefficient:
        if is_tracing() and self._knows_the_action():
            given, is_automatic = self._loss._target_entropy_mirror
            return given + is_automatic * self._automatic_target()
        return self._automatic_target() if self._given_target is None else self._given_target

    def _knows_the_action(self) -> bool:
        return self._action_size is not None

    def _automatic_target(self) -> float:
        return -self._size_of_action()

    def _size_of_action(self) -> int:
        if self._action_size is not None:
            return self._action_size
        leaves = action_specs(self.action_spec)
        leaves = within(leaves, self._loss.tensor_keys.action) or leaves
        if not leaves:
            raise RuntimeError(
                "Without an action_spec, the target entropy is known only after a first batch."
            )
        options = [
            getattr(module, "distribution_kwargs", None) or {}
            for module in self._loss.actor_network.modules()
        ]
        event_dims = max(option.get("event_dims") or 1 for option in options)
        # A group's shape says which dimensions are batch dimensions. Without one, the distribution does.
        return sum(math.prod(leaf.shape[group_dims or -event_dims :]) for leaf, group_dims in leaves.values())

    def _logarithm(self, name: str, alpha: float) -> float:
        if not (alpha > 0 or (alpha == 0 and self.fixed_alpha)):
            raise ValueError(f"{name} must be positive, or 0 with fixed_alpha=True, but is {alpha}.")
        return math.log(alpha) if alpha else -math.inf


class DiscreteTemperature(Temperature):
    """For discrete actions, whose automatic target is a share of the most entropy that they can have."""

    target_entropy_weight: float
    num_actions: int | None

    def log_probs(self, policy: ActionDistribution) -> Tensor:
        """Return every action's log-probability, and note how many there are, for the automatic target."""
        log_probs = policy.log_probs_of_all_actions()
        if self.num_actions is None:
            self.num_actions = log_probs.shape[-1]
        if self.num_actions != log_probs.shape[-1]:
            raise RuntimeError(f"num_actions is {self.num_actions}, but the actor has {log_probs.shape[-1]}.")
        return log_probs

    def _knows_the_action(self) -> bool:
        return self.num_actions is not None

    def _automatic_target(self) -> float:
        if self.num_actions is None:
            raise RuntimeError("Without num_actions, the target entropy is known only after a first batch.")
        return self.target_entropy_weight * math.log(self.num_actions)


def temperature_setting(name: str, doc: str) -> Any:
    """Return a property by which a loss offers an attribute of its ``_temperature`` as its own."""
    return property(
        lambda loss: getattr(loss._temperature, name),
        lambda loss, value: setattr(loss._temperature, name, value),
        doc=doc,
    )


class SoftLoss(OffPolicyLoss):
    """An off-policy loss with an entropy bonus, whose weight is a `Temperature`."""

    _SUMMARIES, _HAS_ONE_TERM_PER_ROW = ("alpha", "entropy"), True
    log_alpha: Tensor
    alpha = temperature_setting(
        "alpha", "The weight of the entropy bonus, within its limits. It can be assigned."
    )
    target_entropy = temperature_setting(
        "target_entropy", "The entropy towards which ``alpha`` steers the policy. It can be assigned."
    )
    fixed_alpha = temperature_setting(
        "fixed_alpha",
        "Whether the loss was built not to learn ``alpha``. Assigning neither starts nor stops that.",
    )
    _temperature: Temperature

    def _complete_old_pickle(self) -> None:
        super()._complete_old_pickle()
        self._temperature = Temperature.of_old_pickle(self)

    def _soft_terms(
        self, steps: Batch, loss_actor: Tensor, loss_qvalue: Tensor, log_prob: Tensor, alpha: Tensor
    ) -> Terms:
        """Return the two given terms, with the temperature's and its summaries."""
        return {
            "loss_actor": loss_actor,
            "loss_qvalue": loss_qvalue,
            "loss_alpha": self._reduce(self._temperature.loss(log_prob), steps),
            **self._summaries(alpha=alpha, entropy=-log_prob.detach().mean()),
        }
