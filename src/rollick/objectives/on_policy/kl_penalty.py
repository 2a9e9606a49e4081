"""PPO with an adaptive penalty in place of clipping (Schulman et al., 2017, section 4)."""

from typing import Any

import torch
from torch import Tensor, nn

from rollick._core.checks import whole_number
from rollick._core.compat.torch import copy_for_backward
from rollick.objectives.functional import Coefficient
from rollick.objectives.loss import Terms
from rollick.objectives.on_policy.base import NetworkOutputs, with_older_keywords
from rollick.objectives.on_policy.ppo import PPOLoss

# Beta changes no further past these. Otherwise a few hundred calls would take it to 0 or infinity, for good.
_LEAST_BETA, _MOST_BETA = 1e-6, 1e6


class KLPENPPOLoss(PPOLoss):
    """PPO that penalises the KL divergence from the policy that collected the steps, in place of clipping.

    From section 4 of Schulman et al., 2017, "Proximal Policy Optimization Algorithms". In training mode, each
    call adapts the penalty's weight ``beta`` for the next, between about 1e-6 and 1e6.

    It reads what `PPOLoss` does, and also the parameters of the collecting policy's distribution, such as
    ``"loc"`` and ``"scale"``, which a collector leaves in the batch. It returns the terms ``loss_objective``,
    ``loss_entropy`` and ``loss_critic``, the diagnostics of `PPOLoss`, and each row's divergence, ``kl``.

    Args:
        actor_network: A `ProbabilisticActor` with ``return_log_prob=True``. It must be given.
        critic_network: A critic that writes ``"state_value"``. With None, there is no term for a critic.
        dtarg: The divergence to aim for.
        beta: The penalty's first weight.
        increment: What ``beta`` is multiplied by when the divergence is above ``1.5 * dtarg``.
        decrement: What it is multiplied by when the divergence is below ``dtarg / 1.5``.
        samples_mc_kl: How many draws estimate a divergence that has no closed form.
        **options: The other arguments of `PPOLoss`, such as ``entropy_coeff`` and ``normalize_advantage``.
    """

    _MIRRORED = ("dtarg", "increment", "decrement")
    beta: Tensor

    @with_older_keywords
    def __init__(
        self,
        actor_network: nn.Module | None = None,
        critic_network: nn.Module | None = None,
        *,
        dtarg: float = 0.01,
        beta: Coefficient = 1.0,
        increment: float = 2,
        decrement: float = 0.5,
        samples_mc_kl: int = 1,
        **options: Any,
    ) -> None:
        super().__init__(actor_network, critic_network, **options)
        if not (dtarg > 0 and 0 < decrement <= 1 <= increment):
            raise ValueError(
                "dtarg is positive, increment at least 1, and decrement above 0 and at most 1. "
                f"They are {dtarg}, {increment} and {decrement}."
            )
        self._register_coefficient("beta", beta)
        self._first_beta = float(beta)
        self.dtarg, self.increment, self.decrement = dtarg, increment, decrement
        self.samples_mc_kl = whole_number("samples_mc_kl", samples_mc_kl)

    def reset(self) -> None:
        """Set ``beta`` back to its first value."""
        self.beta.fill_(self._first_beta)

    def _objective_terms(
        self, outputs: NetworkOutputs, advantage: Tensor, proximal: Tensor, old_log_prob: Tensor
    ) -> Terms:
        """Climb ``ratio * A - beta * KL(pi_old || pi)``."""
        with torch.no_grad():
            if self.delay_actor:
                old = self._target_policy(outputs).outputs.distributions
            else:
                old = outputs.policy.stored_distributions()
        kl = outputs.policy.divergence_from(old, self.samples_mc_kl, outputs.log_prob.ndim)
        objective = advantage * (outputs.log_prob - old_log_prob).exp() - copy_for_backward(self.beta) * kl
        if self.training:
            self._adapt(self._mean(kl.detach(), outputs.batch))
        return {"loss_objective": -self._reduce(objective, outputs.batch), "kl": kl.detach().unsqueeze(-1)}

    def _adapt(self, kl: Tensor) -> None:
        beta, target = self.beta, self._mirrored("dtarg")
        raised = torch.where(
            (kl > 1.5 * target) & (beta < _MOST_BETA), beta * self._mirrored("increment"), beta
        )
        beta.copy_(
            torch.where(
                (kl < target / 1.5) & (beta > _LEAST_BETA), beta * self._mirrored("decrement"), raised
            )
        )
