"""Truncated quantile critics (Kuznetsov et al., 2020)."""

from typing import Any

import torch
from torch import Tensor, nn

from rollick._core.batch import Batch, same_shape
from rollick._core.checks import whole_number
from rollick.objectives._networks.critics import Critics
from rollick.objectives.functional import quantile_huber_loss, truncated_quantiles
from rollick.objectives.off_policy.base import CriticModules, Term
from rollick.objectives.off_policy.sac import SACLoss
from rollick.objectives.value.estimators import ValueEstimators


class TQCLoss(SACLoss):
    """Truncated quantile critics: SAC that learns quantiles of the return, and drops the highest.

    From Kuznetsov et al., 2020, "Controlling Overestimation Bias with Truncated Mixture of Continuous
    Distributional Quantile Critics".

    It reads what `SACLoss` does, and takes only the one-step return. It returns the terms ``loss_actor``,
    ``loss_qvalue`` and ``loss_alpha``, and the diagnostics ``alpha`` and ``entropy``. It writes
    ``"td_error"`` into the batch: the largest mean absolute error of any critic's quantiles.

    Args:
        actor_network: A `ProbabilisticActor` whose distribution has ``rsample``, such as `TanhNormal`.
        qvalue_network: A critic that reads the action and writes ``"state_action_value"``, with the quantiles
            along its last dimension. The loss trains copies of it, ``qvalue_network_params``, and not the
            module itself. A list of networks gives each copy its first weights.
        num_qvalue_nets: How many copies of the critic are trained.
        top_quantiles_to_drop_per_net: The target pools all the critics' quantiles, and drops the highest of
            them: this many for each critic.
        **options: The other arguments of `SACLoss`, except ``value_network``, ``delay_value`` and
            ``loss_function``.
    """

    SUPPORTED_VALUE_ESTIMATORS = (ValueEstimators.TD0,)
    _CRITIC_GIVES_VECTORS = True

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: CriticModules,
        *,
        num_qvalue_nets: int = 5,
        top_quantiles_to_drop_per_net: int = 2,
        **options: Any,
    ) -> None:
        if unknown := sorted(options.keys() & {"value_network", "delay_value", "loss_function"}):
            raise TypeError(f"TQCLoss takes no {unknown}. Its critics learn by quantile regression.")
        super().__init__(actor_network, qvalue_network, num_qvalue_nets=num_qvalue_nets, **options)
        self.top_quantiles_to_drop_per_net = whole_number(
            "top_quantiles_to_drop_per_net", top_quantiles_to_drop_per_net, least=0
        )

    def _q_values(self, steps: Batch) -> Tensor:
        return self._critics(steps).values({}).mean(-1)

    def _actor_term(self, steps: Batch, q_values: Tensor, log_prob: Tensor, alpha: Tensor) -> Tensor:
        """Climb the mean of all the quantiles, plus the entropy bonus."""
        value = q_values.mean((0, -1))
        same_shape(value=value, log_prob=log_prob)
        return self._reduce(alpha * log_prob - value, steps)

    def _v2_term(self, steps: Batch, critics: Critics, alpha: Tensor) -> Term:
        """Move each critic's quantiles towards ``r + gamma * (z - alpha * log pi(a' | s'))``, for each kept z."""
        with torch.no_grad():
            next_steps = self._next_steps(self._without_endings(steps) if self.skip_done_states else steps)
            next_actions, next_log_prob = self._temperature.rsample(self._target_policy(next_steps.batch))
            next_quantiles = self._target_critics(next_steps.batch).values(next_actions)
            kept = truncated_quantiles(next_quantiles, self.top_quantiles_to_drop_per_net)
            same_shape(value=kept[..., 0], log_prob=next_log_prob)
            targets = self._td_targets(steps, next_steps.pick(kept - alpha * next_log_prob.unsqueeze(-1)))
        quantiles = critics.values_of_stored_actions()
        loss = self._reduce(quantile_huber_loss(quantiles, targets).sum(0), steps)
        errors = quantiles.detach().unsqueeze(-1) - targets.unsqueeze(-2)
        return loss, {"td_error": errors.abs().mean((-2, -1)).amax(0)}
