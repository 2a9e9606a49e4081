"""Distributional Q-learning, known as C51 (Bellemare et al., 2017)."""

import dataclasses
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from rollick._core.batch import Batch, trailing
from rollick._core.keys import Key
from rollick.modules.distributional import DistributionalQValueModule
from rollick.objectives._networks.network import output_of
from rollick.objectives.functional import categorical_projection, chosen_value
from rollick.objectives.loss import Reduction, Terms
from rollick.objectives.off_policy.base import OffPolicyLoss
from rollick.objectives.value.estimators import ValueEstimator, ValueEstimators


class DistributionalDQNLoss(OffPolicyLoss):
    """Distributional Q-learning, or C51, which learns a distribution of returns for each action.

    From Bellemare et al., 2017, "A Distributional Perspective on Reinforcement Learning". The live network
    chooses the next action, and the target network gives its returns, as in Rainbow.

    It reads the networks' inputs, both at the root and under ``"next"``, the ``"action"``, and ``"reward"``
    and ``"terminated"`` under ``"next"``. It returns one term, ``loss``: the cross-entropy between the taken
    action's distribution and its projected target. It writes each row's cross-entropy into the batch, as
    ``"td_error"``.

    Args:
        value_network: A `DistributionalQValueActor`.
        gamma: The discount, from 0 to 1.
        delay_value: Take next returns from a target copy of the network.
        reduction: How the rows' losses are combined: ``"mean"`` (the default), ``"sum"`` or ``"none"``.
        use_prioritized_weights: Weight each row by the batch's ``"priority_weight"``. ``"auto"`` does so if
            it is there, and True requires it.
    """

    @dataclasses.dataclass
    class _AcceptedKeys(OffPolicyLoss._AcceptedKeys):
        action_value: Key = "action_value"

    SUPPORTED_VALUE_ESTIMATORS = (ValueEstimators.TD0,)
    _chooser: DistributionalQValueModule

    def __init__(
        self,
        value_network: nn.Module,
        *,
        gamma: float,
        delay_value: bool = True,
        reduction: Reduction | None = None,
        use_prioritized_weights: bool | Literal["auto"] = "auto",
    ) -> None:
        super().__init__(None, reduction=reduction, use_prioritized_weights=use_prioritized_weights)
        self.gamma, self.delay_value = gamma, delay_value
        _chooser_of(value_network)
        self.convert_to_functional(value_network, "value_network", create_target_params=delay_value)

    @property
    def gamma(self) -> Tensor:
        """The discount, which the value estimator holds."""
        return self.value_estimator.gamma

    @gamma.setter
    def gamma(self, gamma: float | Tensor) -> None:
        self.value_estimator.gamma = float(gamma)  # type: ignore[assignment]

    def make_value_estimator(
        self,
        value_type: ValueEstimators | type[ValueEstimator] | ValueEstimator | None = None,
        **hyperparams: Any,
    ) -> Self:
        """Build the estimator again, and return the loss.

        Args:
            value_type: The one-step estimator, which is the default and the only one that this loss can use.
            **hyperparams: Arguments for the estimator. ``gamma`` stays as it is unless it is given here.
        """
        if hasattr(self, "value_estimator") and not isinstance(value_type, ValueEstimator):
            hyperparams = {"gamma": self.gamma, **hyperparams}
        return super().make_value_estimator(value_type, **hyperparams)

    def terms(self, batch: Batch) -> Terms:
        """Return the loss, and write ``"td_error"``, each row's cross-entropy, into ``batch``."""
        steps, keys, support = self._prepared(batch), self.tensor_keys, self._chooser.support
        network, target_network = self._networks["value_network"], self._networks["target_value_network"]
        log_probs = self._of_action(network.read(steps, keys.action_value), steps[keys.action])
        with torch.no_grad():
            next_steps = self._next_steps(steps)
            greedy = output_of(network(next_steps.batch, frozen=True), keys.action)
            next_log_probs = self._of_action(target_network.read(next_steps.batch, keys.action_value), greedy)
            next_probs = next_steps.pick(next_log_probs).exp()
            # After a termination every atom is the reward, and what the network says there may be NaN.
            ended = trailing(self._terminated(steps), next_probs.ndim)
            next_probs = torch.where(ended, 1 / len(support), next_probs)
            returns = self._td_targets(steps, support.expand_as(next_probs)).to(support.dtype)
            target = categorical_projection(returns, next_probs, support)
        loss = -(target * log_probs).sum(-1)
        batch[keys.priority] = loss.detach().unsqueeze(-1)
        return {"loss": self._reduce(loss, steps)}

    def _q_values(self, steps: Batch) -> Tensor:
        log_probs = self._networks["value_network"].read(steps, self.tensor_keys.action_value)
        return self._of_action(log_probs, steps[self.tensor_keys.action]).exp() @ self._chooser.support

    def _plan(self, name: str) -> None:
        self.__dict__["_chooser"] = _chooser_of(getattr(self, name))  # not a submodule a second time
        super()._plan(name)

    def _of_action(self, log_probs: Tensor, action: Tensor) -> Tensor:
        """Return one action's ``[*batch, atoms]``, from ``[*batch, atoms, actions]``."""
        by_atom, is_index = log_probs.movedim(-2, 0), self._chooser.action_space == "categorical"
        return chosen_value(by_atom, action.expand(len(by_atom), *action.shape), is_index).movedim(0, -1)


def _chooser_of(network: nn.Module) -> DistributionalQValueModule:
    choosers = [part for part in network.modules() if isinstance(part, DistributionalQValueModule)]
    if len(choosers) != 1 or choosers[0].var_nums is not None:
        raise TypeError(
            "DistributionalDQNLoss needs one choice from a distribution of returns. "
            "Wrap the network: DistributionalQValueActor(network, support, spec=env.action_spec)."
        )
    return choosers[0]
