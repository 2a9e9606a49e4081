"""The return estimators, as modules over TensorDicts."""

from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn

from rollick.objectives.functional import standardized
from rollick.objectives.value.base import Transitions, ValueEstimator
from rollick.objectives.value.functional import (
    generalized_advantage_estimate,
    td0_return_estimate,
    td_lambda_return_estimate,
)
from rollick.objectives.value.scan import Rate
from rollick.objectives.value.vtrace import VTrace

__all__ = [
    "GAE",
    "TD0Estimator",
    "TD1Estimator",
    "TDLambdaEstimator",
    "VTrace",
    "ValueEstimator",
    "ValueEstimators",
    "make_estimator",
]


class TD0Estimator(ValueEstimator):
    """The one-step return, ``reward + gamma * next value``. The steps may come in any order.

    It reads the critic's inputs, both at the root and under ``"next"``, and ``"reward"`` and ``"terminated"``
    under ``"next"``. It writes ``"advantage"``, ``"value_target"`` and the critic's values.

    Args:
        gamma: The discount, from 0 to 1.
        value_network: A critic that writes ``"state_value"``, or None if the batch holds that key already,
            both at the root and under ``"next"``.
        average_rewards: Standardise the rewards over the batch first, and write them back.
        **options: The options of every estimator, which `ValueEstimator` describes: ``differentiable``,
            ``shifted``, ``skip_existing``, ``time_dim`` and ``device``.
    """

    _needs_time = False

    def __init__(
        self, *, gamma: Rate, value_network: nn.Module | None, average_rewards: bool = False, **options: Any
    ) -> None:
        super().__init__(gamma=gamma, value_network=value_network, **options)
        self.average_rewards = average_rewards

    def _target(self, steps: Transitions, next_value: Tensor, value: Tensor | None) -> Tensor:
        return td0_return_estimate(steps.gamma, next_value, steps.reward, steps.terminated)


class TDLambdaEstimator(ValueEstimator):
    """The λ-return of consecutive steps, which is a weighted mean of their n-step returns for all n.

    It reads the critic's inputs, both at the root and under ``"next"``, and ``"reward"``, ``"done"`` and
    ``"terminated"`` under ``"next"``. It writes ``"advantage"``, ``"value_target"`` and the critic's values.

    Args:
        gamma: The discount, from 0 to 1.
        lmbda: λ, from 0 for the one-step return to 1 for the whole return.
        value_network: A critic that writes ``"state_value"``, or None if the batch holds that key already,
            both at the root and under ``"next"``.
        average_rewards: Standardise the rewards over the batch first, and write them back.
        **options: The options of every estimator, which `ValueEstimator` describes: ``differentiable``,
            ``shifted``, ``skip_existing``, ``time_dim`` and ``device``.
    """

    def __init__(
        self,
        *,
        gamma: Rate,
        lmbda: Rate,
        value_network: nn.Module | None,
        average_rewards: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(gamma=gamma, value_network=value_network, **options)
        self._register_rate("lmbda", lmbda, options.get("device"))
        self.average_rewards = average_rewards

    def _target(self, steps: Transitions, next_value: Tensor, value: Tensor | None) -> Tensor:
        lmbda = self._rate("lmbda", steps.reward)
        return td_lambda_return_estimate(
            steps.gamma,
            lmbda,
            next_value,
            steps.reward,
            steps.stops,
            steps.terminated,
            time_dim=steps.time_dim,
        )


class TD1Estimator(TDLambdaEstimator):
    """The whole discounted return of consecutive steps, which is `TDLambdaEstimator` with λ = 1.

    It uses the critic's next value only where an episode is truncated or the steps stop short of its end.

    Args:
        gamma: The discount, from 0 to 1.
        value_network: A critic that writes ``"state_value"``, or None if the batch holds that key already,
            both at the root and under ``"next"``.
        **options: The other arguments of `TDLambdaEstimator`, such as ``average_rewards``, except ``lmbda``.
    """

    def __init__(self, *, gamma: Rate, value_network: nn.Module | None, **options: Any) -> None:
        super().__init__(gamma=gamma, lmbda=1.0, value_network=value_network, **options)


class GAE(ValueEstimator):
    """Generalized advantage estimation, over consecutive steps.

    From Schulman et al., 2016, "High-Dimensional Continuous Control Using Generalized Advantage Estimation".

    It reads the critic's inputs, both at the root and under ``"next"``, and ``"reward"``, ``"done"`` and
    ``"terminated"`` under ``"next"``. It writes ``"advantage"``, ``"value_target"`` and the critic's values.
    Time is the dimension named ``"time"``, or else the last.

    Args:
        gamma: The discount, from 0 to 1.
        lmbda: λ, from 0 for the one-step TD error to 1 for the whole return minus the value.
        value_network: A critic that writes ``"state_value"``, or None if the batch holds that key already,
            both at the root and under ``"next"``.
        average_gae: Standardise the advantages over the batch. The value targets stay as they are.
        auto_reset_env: Bootstrap a truncated step from the value of its own observation, for data that lacks
            each episode's last observation.
        **options: The options of every estimator, which `ValueEstimator` describes: ``differentiable``,
            ``shifted``, ``skip_existing``, ``time_dim`` and ``device``.

    Example:
        >>> from rollick.envs import GymEnv
        >>> from rollick.modules import MLP, ValueOperator
        >>> from rollick.objectives.value import GAE
        >>> estimator = GAE(gamma=0.99, lmbda=0.95, value_network=ValueOperator(MLP(3, 1, num_cells=[32])))
        >>> steps = estimator(GymEnv("Pendulum-v1").rollout(8))
        >>> steps["advantage"].shape, steps["value_target"].shape
        (torch.Size([8, 1]), torch.Size([8, 1]))
    """

    def __init__(
        self,
        *,
        gamma: Rate,
        lmbda: Rate,
        value_network: nn.Module | None,
        average_gae: bool = False,
        auto_reset_env: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(gamma=gamma, value_network=value_network, **options)
        self._register_rate("lmbda", lmbda, options.get("device"))
        self.average_gae = average_gae
        self.auto_reset_env = auto_reset_env

    def _target(self, steps: Transitions, next_value: Tensor, value: Tensor | None) -> Tensor:
        if value is None:
            raise ValueError(f"GAE needs each step's own value too, under {self.tensor_keys.value!r}.")
        return self._advantage_and_target(steps, value, next_value)[1]

    def _advantage_and_target(
        self, steps: Transitions, value: Tensor, next_value: Tensor
    ) -> tuple[Tensor, Tensor]:
        if self.auto_reset_env and value.shape == next_value.shape == steps.reward.shape:
            next_value = torch.where(steps.done, value, next_value)
        advantage, target = generalized_advantage_estimate(
            steps.gamma,
            self._rate("lmbda", steps.reward),
            value,
            next_value,
            steps.reward,
            steps.stops,
            steps.terminated,
            time_dim=steps.time_dim,
        )
        return standardized(advantage, 1e-4) if self.average_gae else advantage, target


class ValueEstimators(Enum):
    """Names the estimators that a loss's ``make_value_estimator`` can build. Each value is the class."""

    TD0 = TD0Estimator
    TD1 = TD1Estimator
    TDLambda = TDLambdaEstimator
    GAE = GAE
    VTrace = VTrace


def make_estimator(
    kind: ValueEstimators | type[ValueEstimator] | ValueEstimator,
    value_network: nn.Module | None = None,
    **options: Any,
) -> ValueEstimator:
    """Build a loss's estimator, with gamma 0.99 and λ 0.95 unless ``options`` say otherwise."""
    if isinstance(kind, ValueEstimator):
        if options:
            raise TypeError(
                f"This {type(kind).__name__} is already built, so it cannot take {list(options)}."
            )
        return kind  # type: ignore[return-value]
    estimator = kind.value if isinstance(kind, ValueEstimators) else kind
    if not (isinstance(estimator, type) and issubclass(estimator, ValueEstimator)):
        raise TypeError(
            f"{kind!r} is not a value estimator. Choose from {[str(k) for k in ValueEstimators]}."
        )
    defaults: dict[str, Any] = {"gamma": 0.99}
    if not issubclass(estimator, (TD0Estimator, TD1Estimator, VTrace)):
        defaults["lmbda"] = 0.95
    return estimator(value_network=value_network, **(defaults | options))
