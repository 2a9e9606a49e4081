"""What the losses that bootstrap an action value have in common."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rollick._core.batch import Batch, BatchLike, next_entries, same_shape, where_rows, without_unit
from rollick._core.keys import Key, join, key_list
from rollick.objectives._networks.critics import Critics
from rollick.objectives._networks.distribution import ActionDistribution
from rollick.objectives._networks.network import Members, overlap
from rollick.objectives._networks.sequences import NextSteps, spliced, window_ends
from rollick.objectives.functional import chosen_value, distance_loss
from rollick.objectives.loss import LossModule, Terms
from rollick.objectives.value.estimators import TD0Estimator

Term = tuple[Tensor, Terms]
"""A loss term, and its diagnostics."""

CriticModules = nn.Module | Sequence[nn.Module]
"""A critic to copy, or one for each member of an ensemble."""


class OffPolicyLoss(LossModule):
    """A loss whose critic moves towards ``reward + gamma * next value``."""

    @dataclasses.dataclass
    class _AcceptedKeys(LossModule._AcceptedKeys):
        action: Key = "action"
        value: Key = "state_value"
        state_action_value: Key = "state_action_value"
        priority: Key = "td_error"

    _RESERVED: tuple[str, ...] = ("priority", "priority_weight", "steps_to_next_obs")
    _CRITIC = "qvalue_network"
    """The name of the network that values actions."""
    _CRITIC_OUTPUT = "state_action_value"
    """The field of ``tensor_keys`` that names what it writes."""
    _CRITIC_GIVES_VECTORS = False
    """Whether that has several numbers for each step, such as one for each action."""

    def __init__(self, loss_function: str | None, **options: Any) -> None:
        super().__init__(**options)
        if loss_function is not None:
            distance_loss(torch.empty(0), torch.empty(0), loss_function)  # refuse an unknown name now
            self.loss_function = loss_function
        self.make_value_estimator()

    def _adopt_actor_and_critics(
        self,
        actor: nn.Module,
        critics: CriticModules,
        count: int,
        *,
        delay_actor: bool,
        delay_qvalue: bool,
        separate_losses: bool,
    ) -> None:
        self.num_qvalue_nets = count
        self.delay_actor, self.delay_qvalue = delay_actor, delay_qvalue
        self.convert_to_functional(actor, "actor_network", create_target_params=delay_actor)
        borrowed = tensors_of(actor) if separate_losses else None
        self.convert_to_functional(critics, "qvalue_network", count, delay_qvalue, borrowed)

    def _prepared(self, steps: BatchLike) -> Batch:
        batch = super()._prepared(steps)
        attached = [
            key for key, value in batch.values.items() if isinstance(value, Tensor) and value.requires_grad
        ]
        if not attached:
            return batch
        # In a rollout taken with gradients, the actions would carry the critic's term back to the actor.
        # Other entries stay attached, since they may come from an encoder that this loss should train.
        produced = [key for network in self._networks.values() for key in network.produced_keys]
        produced += key_list(self.tensor_keys.action)
        return batch.plus({key: batch[key].detach() for key in attached if overlap([key], produced)})

    def _policy(self, steps: Batch, name: str = "actor_network", frozen: bool = False) -> ActionDistribution:
        network = self._networks[name]
        return ActionDistribution(network, steps, self._renamed_action(network), frozen)

    def _target_policy(self, steps: Batch) -> ActionDistribution:
        return self._policy(steps, "target_actor_network")

    def _critics(self, steps: Batch, action_keys: Iterable[Key] = (), members: Members = None) -> Critics:
        """Return the live critics. Given ``action_keys``, all that they value shares one pass of any trunk."""
        return self._critics_called(self._CRITIC, steps, action_keys, members)

    def _target_critics(
        self, steps: Batch, action_keys: Iterable[Key] = (), members: Members = None
    ) -> Critics:
        return self._critics_called(f"target_{self._CRITIC}", steps, action_keys, members)

    def _critics_called(
        self, name: str, steps: Batch, action_keys: Iterable[Key], members: Members
    ) -> Critics:
        key = getattr(self.tensor_keys, self._CRITIC_OUTPUT)
        return Critics(
            self._networks[name], steps, list(action_keys), key, members, self._CRITIC_GIVES_VECTORS
        )

    def _of_stored_choice(self, action_values: Tensor, steps: Batch, encoding: str | None) -> Tensor:
        """Return the stored action's values, from ``[critics, *batch, actions]``. Its shape may tell the encoding."""
        action = steps[self.tensor_keys.action]
        is_index = encoding == "categorical" if encoding else action.shape != action_values.shape[1:]
        return chosen_value(action_values, action.expand(len(action_values), *action.shape), is_index)

    def _q_values(self, steps: Batch) -> Tensor | None:
        """Return the live critics' values of the stored actions, or None if the loss has no critic."""
        return self._critics(steps).values({}) if self._CRITIC in self._networks else None

    def _state_value(self, steps: Batch, name: str = "value_network") -> Tensor:
        return without_unit(self._networks[name].read(steps, self.tensor_keys.value), self.tensor_keys.value)

    def _next_steps(self, steps: Batch) -> NextSteps:
        after = next_entries(steps.values)
        if "is_init" not in steps or not self._is_recurrent():
            return NextSteps(steps.holding(after))
        if not steps.size:
            return NextSteps(steps.holding({**after, "is_init": torch.zeros_like(steps["is_init"])}))
        state_keys = [key for network in self._networks.values() for key in network.state_keys]
        window = steps.get(self.tensor_keys.steps_to_next_obs)
        if window is not None:
            return window_ends(steps, after, window, state_keys)
        # One size, recorded or not, so that the noise on next actions is the same in both.
        return spliced(steps, after, self.tensor_keys.done, state_keys, longest=True)

    def _terminated(self, steps: Batch) -> Tensor:
        """Return the flag of the steps that have no future, without its last dimension."""
        ended = steps.get(join("next", self.tensor_keys.terminated))
        return (steps[join("next", self.tensor_keys.done)] if ended is None else ended).squeeze(-1)

    def _without_endings(self, batch: Batch) -> Batch:
        """Put each terminated step's own observation in place of the one that follows it."""
        ended, stand_ins = self._terminated(batch), {}
        for key in self._networks["actor_network"].in_keys:
            own, after = batch.get(key), batch.get(join("next", key))
            if isinstance(own, Tensor) and after is not None and own.shape[: ended.ndim] == ended.shape:
                stand_ins[join("next", key)] = where_rows(ended, own, after)
        return batch.plus(stand_ins)

    @torch.no_grad()
    def _td_target(self, steps: Batch, next_value: Tensor) -> Tensor:
        """Return ``r + gamma * next_value``, or a longer return. Both lack the reward's last dimension."""
        return self.value_estimator.target(steps, next_value.unsqueeze(-1)).squeeze(-1)

    @torch.no_grad()
    def _td_targets(self, steps: Batch, next_returns: Tensor) -> Tensor:
        """Return ``r + gamma * z`` for each of several next returns z, ``[*batch, count]``."""
        if not isinstance(self.value_estimator, TD0Estimator):
            raise NotImplementedError(f"{type(self).__name__} takes only the one-step return, TD0.")
        outcome = self.value_estimator._transitions(steps)
        same_shape(reward=outcome.reward, terminated=outcome.terminated, next_value=next_returns[..., :1])
        # Select rather than multiply: what follows a termination may be NaN.
        return outcome.reward + outcome.gamma * torch.where(outcome.terminated.bool(), 0.0, next_returns)

    @torch.no_grad()
    def _td_target_from_value_network(self, steps: Batch) -> Tensor:
        """Return ``r + gamma * V(s')``."""
        next_steps = self._next_steps(steps)
        return self._td_target(
            steps, next_steps.pick(self._state_value(next_steps.batch, "target_value_network"))
        )


def tensors_of(module: nn.Module) -> list[Tensor]:
    """Return a module's parameters and buffers."""
    return [*module.parameters(), *module.buffers()]


def within[Entry](values: dict[Key, Entry], action_key: Key | list[Key]) -> dict[Key, Entry]:
    """Return the entries that lie at or below the action's key, or keys."""
    groups = key_list(action_key)
    return {key: value for key, value in values.items() if overlap([key], groups)}
