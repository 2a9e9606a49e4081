"""Conservative Q-learning (Kumar et al., 2020), on top of SAC."""

import dataclasses
from collections.abc import Mapping
from typing import Literal

import torch
from torch import Tensor, nn

from rollick._core.batch import Batch, BatchLike, same_shape
from rollick._core.checks import whole_number
from rollick._core.keys import Key
from rollick.data.specs import TensorSpec
from rollick.objectives._networks.critics import Critics
from rollick.objectives._networks.distribution import ActionDistribution, Actions
from rollick.objectives._networks.sequences import NextSteps
from rollick.objectives.functional import bellman_loss, conservative_gap, soft_value
from rollick.objectives.loss import Reduction, ScalarOutputMode, Terms
from rollick.objectives.off_policy.base import CriticModules, Term
from rollick.objectives.off_policy.bounds import ActionBounds
from rollick.objectives.off_policy.temperature import SoftLoss, Temperature


class CQLLoss(SoftLoss):
    """Conservative Q-learning: offline SAC, whose two critics are kept from overrating unseen actions.

    From Kumar et al., 2020, "Conservative Q-Learning for Offline Reinforcement Learning".

    It reads the networks' inputs, both at the root and under ``"next"``, the ``"action"``, and ``"reward"``
    and ``"terminated"`` under ``"next"``. It returns the terms ``loss_qvalue``, ``loss_cql`` and
    ``loss_alpha``, and two for the actor, of which you train on one. ``loss_actor`` is SAC's, and
    ``loss_actor_bc`` imitates the dataset, as a warm-up. The diagnostics are ``alpha`` and ``entropy``.

    It writes ``"td_error"`` into the batch: the largest squared error of any critic. It also writes each
    critic's value, as ``"pred_q1"`` and ``"pred_q2"``, and its gap, as ``"cql_q1_loss"`` and
    ``"cql_q2_loss"``. The gap is how far a critic rates other actions above the dataset's, times
    ``min_q_weight``.

    Args:
        actor_network: A `ProbabilisticActor` whose distribution has ``rsample``, such as `TanhNormal`.
        qvalue_network: A critic that reads the action and writes ``"state_action_value"``, or a list of two.
            The loss trains two copies, ``qvalue_network_params``. Weights that it shares with the actor are
            left to the actor's term.
        loss_function: The distance between a value and its target: ``"l1"``, ``"l2"`` or ``"smooth_l1"``.
        alpha_init: The first value of ``alpha``, the weight of the entropy bonus.
        min_alpha: The least that ``alpha`` may be, or None for no limit.
        max_alpha: The most that ``alpha`` may be, or None for no limit.
        action_spec: Gives the bounds between which uniform actions are drawn. The default is the actor's
            spec. Without finite bounds, they are drawn from -1 to 1.
        fixed_alpha: Keep ``alpha`` as it is, rather than learn it.
        target_entropy: The entropy towards which ``alpha`` steers the policy. ``"auto"`` is minus the size of
            an action.
        delay_actor: Choose next actions with a target copy of the actor.
        delay_qvalue: Value next actions with target copies of the critics.
        temperature: The temperature of the soft maximum over actions in ``loss_cql``.
        min_q_weight: The weight of ``loss_cql``.
        max_q_backup: Bootstrap from the best of ``num_random`` next actions, with no entropy bonus.
        deterministic_backup: Leave the entropy bonus out of the critics' target.
        num_random: How many actions the soft maximum draws from each of three sources: uniformly, from the
            policy at the step's observation, and from the policy at the next one.
        with_lagrange: Learn a further weight for ``loss_cql``, with the added term ``loss_alpha_prime``.
        lagrange_thresh: That weight rises while the gap is above this, and falls while it is below.
        reduction: How the rows' losses are combined: ``"mean"`` (the default), ``"sum"`` or ``"none"``.
        deactivate_vmap: Accepted for TorchRL's sake. No loss uses vmap here.
        scalar_output_mode: With ``reduction="none"``, ``"non_tensor"`` keeps ``alpha`` and ``entropy`` in the
            result, as non-tensor entries. By default, or with ``"exclude"``, they are left out.
        use_prioritized_weights: Weight each row by the batch's ``"priority_weight"``. ``"auto"`` does so if
            it is there, and True requires it.
    """

    @dataclasses.dataclass
    class _AcceptedKeys(SoftLoss._AcceptedKeys):
        log_prob: Key = "_log_prob"
        pred_q1: Key = "pred_q1"
        pred_q2: Key = "pred_q2"
        cql_q1_loss: Key = "cql_q1_loss"
        cql_q2_loss: Key = "cql_q2_loss"

    _RESERVED = (*SoftLoss._RESERVED, "pred_q1", "pred_q2", "cql_q1_loss", "cql_q2_loss")
    _MIRRORED = ("temperature", "min_q_weight", "target_action_gap")

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: CriticModules,
        *,
        loss_function: str = "smooth_l1",
        alpha_init: float = 1.0,
        min_alpha: float | None = None,
        max_alpha: float | None = None,
        action_spec: TensorSpec | None = None,
        fixed_alpha: bool = False,
        target_entropy: float | Literal["auto"] = "auto",
        delay_actor: bool = False,
        delay_qvalue: bool = True,
        temperature: float = 1.0,
        min_q_weight: float = 1.0,
        max_q_backup: bool = False,
        deterministic_backup: bool = True,
        num_random: int = 10,
        with_lagrange: bool = False,
        lagrange_thresh: float = 0.0,
        reduction: Reduction | None = None,
        deactivate_vmap: bool = False,
        scalar_output_mode: ScalarOutputMode | None = None,
        use_prioritized_weights: bool | Literal["auto"] = "auto",
    ) -> None:
        super().__init__(
            loss_function,
            reduction=reduction,
            use_prioritized_weights=use_prioritized_weights,
            scalar_output_mode=scalar_output_mode,
        )
        if temperature <= 0:
            raise ValueError(f"temperature must be positive, not {temperature}.")
        self.num_random, self.with_lagrange = whole_number("num_random", num_random), with_lagrange
        self.max_q_backup, self.deterministic_backup = max_q_backup, deterministic_backup
        self._adopt_actor_and_critics(
            actor_network,
            qvalue_network,
            2,
            delay_actor=delay_actor,
            delay_qvalue=delay_qvalue,
            separate_losses=True,
        )
        self.temperature, self.min_q_weight, self.target_action_gap = (
            temperature,
            min_q_weight,
            lagrange_thresh,
        )
        self._temperature = Temperature(
            self, alpha_init, min_alpha, max_alpha, fixed_alpha, target_entropy, action_spec
        )
        self.action_bounds = ActionBounds(self, self._temperature.action_spec)
        if not self.action_bounds.heads or not all(
            end.isfinite().all() for end in self.action_bounds.buffers()
        ):
            self.action_bounds = ActionBounds(self, pair=(-1.0, 1.0))
        if with_lagrange:
            self.log_alpha_prime = nn.Parameter(torch.zeros((), device=self._device()))

    def terms(self, batch: Batch) -> Terms:
        """Return every term, and write ``"td_error"`` and each critic's value and gap into ``batch``."""
        steps, keys, alpha = self._prepared(batch), self.tensor_keys, self._temperature.alpha
        policy = self._policy(steps)
        actions, log_prob = self._temperature.rsample(policy)
        critics = self._critics(steps, actions)
        q_values, next_steps = critics.values_of_stored_actions(), self._next_steps(steps)
        with torch.no_grad():
            next_policy = self._policy(next_steps.batch, frozen=True)
            backup_policy = self._target_policy(next_steps.batch) if self.delay_actor else next_policy
        loss_qvalue, diagnostics = self._q_term(steps, q_values, next_steps, backup_policy)
        gaps = self._gaps(critics, q_values, policy, next_steps, next_policy)
        terms: Terms = {
            "loss_actor": self._reduce(-soft_value(critics.values(actions), log_prob, alpha), steps),
            "loss_actor_bc": self._cloning_term(steps, policy.log_prob_of_stored_actions(), log_prob, alpha),
            "loss_qvalue": loss_qvalue,
            "loss_cql": self._cql_term(steps, gaps),
            "loss_alpha": self._reduce(self._temperature.loss(log_prob), steps),
        }
        if self.with_lagrange:
            terms["loss_alpha_prime"] = self._lagrange_term(steps, gaps)
        batch[keys.priority] = diagnostics["td_error"].amax(0)
        _write_pair(batch, keys.pred_q1, keys.pred_q2, q_values.unsqueeze(-1))
        _write_pair(batch, keys.cql_q1_loss, keys.cql_q2_loss, gaps)
        return terms | self._summaries(alpha=alpha, entropy=-log_prob.detach().mean())

    def actor_loss(self, tensordict: BatchLike) -> Term:
        """Return ``loss_actor`` for ``tensordict``, and the dict of diagnostics that `alpha_loss` takes."""
        steps = self._prepared(tensordict)
        actions, log_prob = self._temperature.rsample(self._policy(steps))
        value = soft_value(self._critics(steps).values(actions), log_prob, self._temperature.alpha)
        return self._reduce(-value, steps), {self.tensor_keys.log_prob: log_prob.detach()}

    def actor_bc_loss(self, tensordict: BatchLike) -> Term:
        """Return ``loss_actor_bc`` for ``tensordict``, and the dict of diagnostics that `alpha_loss` takes."""
        steps = self._prepared(tensordict)
        policy = self._policy(steps)
        _, log_prob = self._temperature.rsample(policy)
        data_log_prob = policy.log_prob_of_stored_actions()
        loss = self._cloning_term(steps, data_log_prob, log_prob, self._temperature.alpha)
        return loss, {
            "bc_log_prob": data_log_prob.detach().mean(),
            self.tensor_keys.log_prob: log_prob.detach(),
        }

    def q_loss(self, tensordict: BatchLike) -> Term:
        """Return ``loss_qvalue`` for ``tensordict``, and a dict with each critic's ``"td_error"``."""
        steps = self._prepared(tensordict)
        q_values, next_steps = self._critics(steps).values_of_stored_actions(), self._next_steps(steps)
        with torch.no_grad():
            backup_policy = self._target_policy(next_steps.batch)
        _write_pair(tensordict, self.tensor_keys.pred_q1, self.tensor_keys.pred_q2, q_values.unsqueeze(-1))
        return self._q_term(steps, q_values, next_steps, backup_policy)

    def cql_loss(self, tensordict: BatchLike) -> Term:
        """Return ``loss_cql`` and an empty dict. Write the gaps for `alpha_prime_loss` into ``tensordict``."""
        steps = self._prepared(tensordict)
        next_steps = self._next_steps(steps)
        with torch.no_grad():
            policy, next_policy = (
                self._policy(steps, frozen=True),
                self._policy(next_steps.batch, frozen=True),
            )
        critics = self._critics(steps, policy.action_keys)
        gaps = self._gaps(critics, critics.values_of_stored_actions(), policy, next_steps, next_policy)
        _write_pair(tensordict, self.tensor_keys.cql_q1_loss, self.tensor_keys.cql_q2_loss, gaps)
        return self._cql_term(steps, gaps), {}

    def alpha_loss(self, tensordict: Mapping[Key, Tensor], mask_tensordict: BatchLike | None = None) -> Term:
        """Return ``loss_alpha``, and an empty dict.

        Args:
            tensordict: The diagnostics that `actor_loss` or `actor_bc_loss` returned.
            mask_tensordict: The batch, if its padding mask and its priority weights should apply.
        """
        steps = Batch({}, ()) if mask_tensordict is None else Batch.of(mask_tensordict)
        return self._reduce(self._temperature.loss(tensordict[self.tensor_keys.log_prob]), steps), {}

    def alpha_prime_loss(self, tensordict: BatchLike) -> Term:
        """Return ``loss_alpha_prime`` and an empty dict, for a ``tensordict`` that `cql_loss` has written to."""
        if not self.with_lagrange:
            raise AttributeError("This CQLLoss has no loss_alpha_prime. Build it with with_lagrange=True.")
        steps, keys = Batch.of(tensordict), self.tensor_keys
        return self._lagrange_term(steps, torch.stack([steps[keys.cql_q1_loss], steps[keys.cql_q2_loss]])), {}

    def _cloning_term(self, steps: Batch, data_log_prob: Tensor, log_prob: Tensor, alpha: Tensor) -> Tensor:
        """Imitate the dataset's actions, with an entropy bonus."""
        same_shape(stored_log_prob=data_log_prob, log_prob=log_prob)
        return self._reduce(alpha * log_prob - data_log_prob, steps)

    def _q_term(
        self, steps: Batch, q_values: Tensor, next_steps: NextSteps, policy: ActionDistribution
    ) -> Term:
        """Move each critic towards ``r + gamma * min Q'(s', a')``."""
        with torch.no_grad():
            if self.max_q_backup:
                next_actions, _ = policy.rsample(self.num_random)
                next_q = self._target_critics(next_steps.batch, next_actions).values_of_each(next_actions)
                next_value = next_q.amin(0).amax(0)
            else:
                next_actions, log_prob = policy.rsample()
                next_q = self._target_critics(next_steps.batch).values(next_actions)
                is_soft = not self.deterministic_backup
                next_value = (
                    soft_value(next_q, log_prob, self._temperature.alpha) if is_soft else next_q.amin(0)
                )
            target = self._td_target(steps, next_steps.pick(next_value))
        loss = self._reduce(bellman_loss(q_values, target, self.loss_function).sum(0), steps)
        return loss, {"td_error": (q_values.detach() - target).square()}

    def _gaps(
        self,
        critics: Critics,
        q_values: Tensor,
        policy: ActionDistribution,
        next_steps: NextSteps,
        next_policy: ActionDistribution,
    ) -> Tensor:
        """Return how far each critic rates other actions above the dataset's, times ``min_q_weight``."""
        with torch.no_grad():
            current, log_prob = policy.rsample(self.num_random)
            next_actions, next_log_prob = next_policy.rsample(self.num_random)
            uniform, uniform_log_prob = self._uniform_like(current, log_prob)
            actions = {
                key: torch.cat([uniform[key], next_steps.pick(next_actions[key], 1), current[key]])
                for key in current
            }
            log_density = torch.cat([uniform_log_prob, next_steps.pick(next_log_prob, 1), log_prob])
        gaps = conservative_gap(
            critics.values_of_each(actions), log_density, q_values, self._mirrored("temperature")
        )
        return self._mirrored("min_q_weight") * gaps

    def _uniform_like(self, actions: Actions, log_prob: Tensor) -> tuple[Actions, Tensor]:
        """Draw actions uniformly from their range, and return them with their log-density."""
        drawn, log_density = {}, torch.zeros_like(log_prob)
        for key, action in actions.items():
            low, high = self.action_bounds.of(key, action)
            width = high - low
            drawn[key] = low + width * torch.rand_like(action)
            log_density = log_density - width.log().expand_as(action).reshape(*log_prob.shape, -1).sum(-1)
        return drawn, log_density

    def _cql_term(self, steps: Batch, gaps: Tensor) -> Tensor:
        if self.with_lagrange:
            gaps = self._alpha_prime().detach() * (gaps - self._mirrored("target_action_gap"))
        return self._reduce(gaps.sum(0), steps)

    def _lagrange_term(self, steps: Batch, gaps: Tensor) -> Tensor:
        """Raise the weight of ``loss_cql`` while the gap is above its threshold."""
        excess = gaps.detach().mean(0) - self._mirrored("target_action_gap")
        return self._reduce(-self._alpha_prime() * excess, steps)

    def _alpha_prime(self) -> Tensor:
        return self.log_alpha_prime.exp().clamp_max(1e6)


def _write_pair(tensordict: BatchLike, first: Key, second: Key, pair: Tensor) -> None:
    tensordict[first] = pair[0].detach()
    tensordict[second] = pair[1].detach()
