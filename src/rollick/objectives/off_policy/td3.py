"""Twin delayed deep deterministic policy gradient (Fujimoto et al., 2018), online and offline."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from rollick._core.batch import Batch, BatchLike
from rollick.data.specs import TensorSpec
from rollick.objectives._networks.critics import Critics
from rollick.objectives._networks.distribution import Actions
from rollick.objectives.functional import bellman_loss, distance_loss, smoothed_action
from rollick.objectives.loss import Reduction, Terms
from rollick.objectives.off_policy.base import CriticModules, OffPolicyLoss, Term, within
from rollick.objectives.off_policy.bounds import ActionBounds


class TD3Loss(OffPolicyLoss):
    """Twin delayed DDPG, whose critics learn from the lowest of their targets' values at a noisy next action.

    From Fujimoto et al., 2018, "Addressing Function Approximation Error in Actor-Critic Methods". The actor
    maximises the first critic's value. To update it less often than the critics, as the paper does, call
    `value_loss` and `actor_loss` yourself.

    It reads the networks' inputs, both at the root and under ``"next"``, the ``"action"``, and ``"reward"``
    and ``"terminated"`` under ``"next"``. It returns the terms ``loss_actor`` and ``loss_qvalue``, and the
    diagnostics ``pred_value``, ``target_value``, ``next_state_value`` and ``state_action_value_actor``. It
    writes ``"td_error"`` into the batch: the largest squared error of any critic.

    Args:
        actor_network: A deterministic policy, such as an `Actor`.
        qvalue_network: A critic that reads the action and writes ``"state_action_value"``. The loss trains
            copies of it, ``qvalue_network_params``, and not the module itself. A list of networks gives each
            copy its first weights.
        action_spec: Gives the bounds to which noisy actions are clipped. Pass either this or ``bounds``.
        bounds: Those bounds as a pair, ``(low, high)``.
        num_qvalue_nets: How many copies of the critic are trained.
        policy_noise: The standard deviation of the noise on next actions, in the action's own units.
        noise_clip: That noise is clipped to between minus this and this.
        loss_function: The distance between a value and its target: ``"l1"``, ``"l2"`` or ``"smooth_l1"``.
        delay_actor: Choose next actions with a target copy of the actor.
        delay_qvalue: Value next actions with target copies of the critics.
        separate_losses: Let the critics read the weights that they share with the actor, which only
            ``loss_actor`` then trains. By default each critic gets a copy of its own.
        reduction: How the rows' losses are combined: ``"mean"`` (the default), ``"sum"`` or ``"none"``.
        deactivate_vmap: Accepted for TorchRL's sake. No loss uses vmap here.
        use_prioritized_weights: Weight each row by the batch's ``"priority_weight"``. ``"auto"`` does so if
            it is there, and True requires it.

    Example:
        >>> from tensordict.nn import TensorDictSequential
        >>> from rollick.envs import GymEnv
        >>> from rollick.modules import MLP, Actor, TanhModule, ValueOperator
        >>> from rollick.objectives import TD3Loss
        >>> env = GymEnv("Pendulum-v1")
        >>> squash = TanhModule(["action"], spec=env.action_spec)
        >>> actor = TensorDictSequential(Actor(MLP(3, 1, num_cells=[32])), squash)
        >>> critic = ValueOperator(MLP(3 + 1, 1, num_cells=[32]), in_keys=["observation", "action"])
        >>> loss = TD3Loss(actor, critic, action_spec=env.action_spec)
        >>> terms = loss(env.rollout(8))
        >>> (terms["loss_actor"] + terms["loss_qvalue"]).backward()
        >>> terms["pred_value"].shape  # of each critic, for each step
        torch.Size([2, 8])
    """

    _MIRRORED: tuple[str, ...] = ("policy_noise", "noise_clip")

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: CriticModules,
        *,
        action_spec: TensorSpec | None = None,
        bounds: tuple[Any, Any] | None = None,
        num_qvalue_nets: int = 2,
        policy_noise: float = 0.2,
        noise_clip: float = 0.5,
        loss_function: str = "smooth_l1",
        delay_actor: bool = True,
        delay_qvalue: bool = True,
        separate_losses: bool = False,
        reduction: Reduction | None = None,
        deactivate_vmap: bool = False,
        use_prioritized_weights: bool | Literal["auto"] = "auto",
    ) -> None:
        super().__init__(loss_function, reduction=reduction, use_prioritized_weights=use_prioritized_weights)
        if (action_spec is None) == (bounds is None):
            raise ValueError(
                f"{type(self).__name__} needs the action's range: give it either action_spec or bounds."
            )
        if policy_noise < 0 or noise_clip < 0:
            raise ValueError(
                f"policy_noise ({policy_noise}) and noise_clip ({noise_clip}) cannot be negative."
            )
        self._adopt_actor_and_critics(
            actor_network,
            qvalue_network,
            num_qvalue_nets,
            delay_actor=delay_actor,
            delay_qvalue=delay_qvalue,
            separate_losses=separate_losses,
        )
        self.policy_noise, self.noise_clip = policy_noise, noise_clip
        self.action_bounds = ActionBounds(self, action_spec, bounds)
        if not self.action_bounds.heads:
            raise ValueError(
                f"{type(self).__name__} needs continuous actions with bounds, and {action_spec} has none."
            )

    def terms(self, batch: Batch) -> Terms:
        """Return both terms, and write ``"td_error"``, the worst critic's squared error, into ``batch``."""
        steps = self._prepared(batch)
        actions = self._actions(steps)
        critics = self._critics(steps, actions)
        q_values = critics.values(actions)
        loss_actor, of_actor = self._actor_term(steps, actions, q_values[0])
        loss_qvalue, diagnostics = self._value_term(steps, critics)
        batch[self.tensor_keys.priority] = diagnostics.pop("td_error").amax(0)
        return {
            "loss_actor": loss_actor,
            "loss_qvalue": loss_qvalue,
            "state_action_value_actor": q_values.detach(),
            **of_actor,
            **diagnostics,
        }

    def actor_loss(self, tensordict: BatchLike) -> Term:
        """Return ``loss_actor`` for ``tensordict``, and a dict of its diagnostics."""
        steps = self._prepared(tensordict)
        actions = self._actions(steps)
        q_values = self._critics(steps, members=slice(1)).values(actions)
        loss, diagnostics = self._actor_term(steps, actions, q_values[0])
        # The other critics are only reported, so the backward pass need not go through them.
        if self.num_qvalue_nets > 1:
            with torch.no_grad():
                q_values = torch.cat([q_values, self._critics(steps, members=slice(1, None)).values(actions)])
        return loss, {"state_action_value_actor": q_values.detach(), **diagnostics}

    def value_loss(self, tensordict: BatchLike) -> Term:
        """Return ``loss_qvalue`` for ``tensordict``, and diagnostics that include each critic's ``"td_error"``."""
        steps = self._prepared(tensordict)
        return self._value_term(steps, self._critics(steps))

    def _actor_term(self, steps: Batch, actions: Actions, q_value: Tensor) -> Term:
        """Climb the first critic's ``Q(s, mu(s))``."""
        return self._reduce(-q_value, steps), {}

    def _value_term(self, steps: Batch, critics: Critics) -> Term:
        """Move each critic towards ``r + gamma * min Q'(s', mu'(s') + noise)``."""
        with torch.no_grad():
            next_steps = self._next_steps(steps)
            next_actions = self._smoothed(self._actions(next_steps.batch, "target_actor_network"))
            next_value = next_steps.pick(self._target_critics(next_steps.batch).values(next_actions).amin(0))
            target = self._td_target(steps, next_value)
        q_values = critics.values_of_stored_actions()
        return self._reduce(bellman_loss(q_values, target, self.loss_function).sum(0), steps), {
            "td_error": (q_values.detach() - target).square(),
            "next_state_value": next_value,
            "pred_value": q_values.detach(),
            "target_value": target,
        }

    def _smoothed(self, actions: Actions) -> Actions:
        deviation, limit = self._mirrored("policy_noise"), self._mirrored("noise_clip")
        return {
            key: smoothed_action(
                action, torch.randn_like(action) * deviation, limit, *self.action_bounds.of(key, action)
            )
            for key, action in actions.items()
        }

    def _actions(self, steps: Batch, name: str = "actor_network") -> Actions:
        written = self._networks[name](steps)
        actions = within(written, self.tensor_keys.action)
        if not actions:
            raise KeyError(
                f"The actor wrote {list(written)}, not {self.tensor_keys.action!r}. Use set_keys(action=...)."
            )
        return actions


class TD3BCLoss(TD3Loss):
    """TD3+BC: offline TD3, whose ``loss_actor`` also pulls the actor towards the dataset's actions.

    From Fujimoto and Gu, 2021, "A Minimalist Approach to Offline Reinforcement Learning".

    It reads and writes what `TD3Loss` does, and returns the same terms, ``loss_actor`` and ``loss_qvalue``.
    It adds the diagnostics ``bc_loss``, the squared error of the imitation, and ``lmbd``, the critic's
    weight.

    Args:
        actor_network: A deterministic policy, such as an `Actor`.
        qvalue_network: A critic that reads the action and writes ``"state_action_value"``. The loss trains
            copies of it, ``qvalue_network_params``, and not the module itself. A list of networks gives each
            copy its first weights.
        alpha: How much the critic counts beside the imitation. Its weight is this over its mean absolute
            value.
        **options: The other arguments of `TD3Loss`, among them either ``action_spec`` or ``bounds``.
    """

    _MIRRORED = (*TD3Loss._MIRRORED, "alpha")

    def __init__(
        self, actor_network: nn.Module, qvalue_network: CriticModules, *, alpha: float = 2.5, **options: Any
    ) -> None:
        super().__init__(actor_network, qvalue_network, **options)
        if not alpha >= 0:
            raise ValueError(f"alpha is at least 0, not {alpha}.")
        self.alpha = alpha

    def qvalue_loss(self, tensordict: BatchLike) -> Term:
        """Return what `value_loss` does for ``tensordict``."""
        return self.value_loss(tensordict)

    def _actor_term(self, steps: Batch, actions: Actions, q_value: Tensor) -> Term:
        """Climb ``lambda * Q(s, mu(s)) - (mu(s) - a)²``, where ``lambda = alpha / mean |Q|``."""
        errors = [
            distance_loss(action, steps[key], "l2").reshape(*q_value.shape, -1)
            for key, action in actions.items()
        ]
        imitation = torch.cat(errors, -1).mean(-1)
        weight = self._mirrored("alpha") / self._mean(q_value.detach().abs(), steps).clamp_min(1e-8)
        diagnostics: Terms = {
            "bc_loss": self._mean(imitation.detach(), steps),
            "lmbd": weight,
            "state_action_value_actor": q_value.detach(),
        }
        return self._reduce(imitation - weight * q_value, steps), diagnostics
