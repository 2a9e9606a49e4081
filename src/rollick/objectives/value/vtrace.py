"""V-trace (Espeholt et al., 2018): value targets and advantages for steps that an older policy took."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rollick._core.batch import Batch, same_shape
from rollick._core.keys import Key, key_list
from rollick.modules._plans.snapshot import ModuleSnapshot
from rollick.objectives._networks.distribution import ActionDistribution, actor_plan_of, joint
from rollick.objectives._networks.network import Network
from rollick.objectives._networks.sequences import with_restarts
from rollick.objectives._networks.weights import Weights
from rollick.objectives.functional import standardized
from rollick.objectives.value.base import EstimatorKeys, Transitions, ValueEstimator
from rollick.objectives.value.functional import vtrace_advantage_estimate
from rollick.objectives.value.scan import Rate


@dataclass(frozen=True)
class VTraceKeys(EstimatorKeys):
    """Also where the actions lie, and the log-probabilities that they had when they were taken."""

    action: Key | list[Key] = "action"
    sample_log_prob: Key | list[Key] = "action_log_prob"


@dataclass(frozen=True)
class _ScoredTransitions(Transitions):
    log_pi: Tensor
    log_mu: Tensor


class VTrace(ValueEstimator):
    """V-trace, which gives advantages and value targets for consecutive steps that an older policy took.

    From Espeholt et al., 2018, "IMPALA: Scalable Distributed Deep-RL with Importance Weighted Actor-Learner
    Architectures". It weights each step by the ratio of its action's present probability to the probability
    that it had when it was taken.

    It reads the critic's inputs, both at the root and under ``"next"``, and ``"reward"``, ``"done"`` and
    ``"terminated"`` under ``"next"``. It writes ``"advantage"``, ``"value_target"`` and the critic's values.
    It also reads the actor's inputs, ``"action"`` and ``"action_log_prob"``.

    Args:
        gamma: The discount, from 0 to 1.
        actor_network: The present policy, such as a `ProbabilisticActor`. It gets no gradient from here.
        value_network: A critic that writes ``"state_value"``, or None if the batch holds that key already,
            both at the root and under ``"next"``.
        rho_thresh: The upper limit on the probability ratio that weights a step's own TD error.
        c_thresh: The upper limit on the ratio that weights the errors of the steps after it.
        average_adv: Standardise the advantages over the batch. The value targets stay as they are.
        **options: The options of every estimator, which `ValueEstimator` describes: ``differentiable``,
            ``shifted``, ``skip_existing``, ``time_dim`` and ``device``.
    """

    actor_network: nn.Module
    tensor_keys: VTraceKeys
    _actor: Network
    _snapshot: ModuleSnapshot

    def __init__(
        self,
        *,
        gamma: Rate,
        actor_network: nn.Module,
        value_network: nn.Module | None,
        rho_thresh: float | Tensor = 1.0,
        c_thresh: float | Tensor = 1.0,
        average_adv: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(gamma=gamma, value_network=value_network, **options)
        self._register_rate("rho_thresh", rho_thresh, options.get("device"))
        self._register_rate("c_thresh", c_thresh, options.get("device"))
        self.average_adv = average_adv
        self.actor_network = actor_network
        actor = actor_plan_of(self._actor)
        self.tensor_keys = VTraceKeys(action=actor.action_keys, sample_log_prob=actor.log_prob_keys)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "actor_network":
            super().__setattr__(name, value)
            return
        # Not a submodule: the actor's weights belong to its loss, and are saved and optimised there.
        self.__dict__.update(
            actor_network=value, _actor=Network(Weights(value)), _snapshot=ModuleSnapshot(value)
        )

    def _keys_read(self) -> list[Key]:
        keys = self.tensor_keys
        own = [*self._actor.in_keys, *key_list(keys.action), *key_list(keys.sample_log_prob)]
        return list(dict.fromkeys([*super()._keys_read(), *own]))

    def _transitions(self, batch: Batch) -> Transitions:
        steps, keys = super()._transitions(batch), self.tensor_keys
        if not self._snapshot.is_current():
            self.actor_network = self.actor_network  # which plans it again
        inputs, ndim = with_restarts(batch) if self._actor.is_recurrent else batch, steps.reward.ndim - 1
        with torch.no_grad():
            policy = ActionDistribution(self._actor, inputs, key_list(keys.action), frozen=True)
            log_pi = policy.log_prob_of_stored_actions(ndim)
            log_mu = joint([batch[key] for key in key_list(keys.sample_log_prob)], ndim)
        same_shape(reward=steps.reward[..., 0], log_prob=log_pi, stored_log_prob=log_mu)
        return _ScoredTransitions(**vars(steps), log_pi=log_pi.unsqueeze(-1), log_mu=log_mu.unsqueeze(-1))

    def _target(self, steps: Transitions, next_value: Tensor, value: Tensor | None) -> Tensor:
        if value is None:
            raise ValueError(f"VTrace needs each step's own value too, under {self.tensor_keys.value!r}.")
        return self._advantage_and_target(steps, value, next_value)[1]

    def _advantage_and_target(self, steps: Any, value: Tensor, next_value: Tensor) -> tuple[Tensor, Tensor]:
        advantage, target = vtrace_advantage_estimate(
            steps.gamma,
            steps.log_pi,
            steps.log_mu,
            value,
            next_value,
            steps.reward,
            steps.stops,
            steps.terminated,
            self._rate("rho_thresh", steps.reward),
            self._rate("c_thresh", steps.reward),
            steps.time_dim,
        )
        return standardized(advantage, 1e-5) if self.average_adv else advantage, target

    def _set_coefficient(self, name: str, number: float) -> None:
        if name.endswith("_thresh") and not number >= 0:
            raise ValueError(f"{name} is at least 0, not {number}.")
        super()._set_coefficient(name, number)
