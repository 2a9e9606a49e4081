"""How a collector chooses its actions: with its policy, or at random while it warms up."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from rollick._core import arrays
from rollick._core.keys import Key, join
from rollick._core.layout import Frame
from rollick.collectors.episodes import TRAJECTORY_IDS
from rollick.envs import EnvBase
from rollick.envs._engine.acting import PolicyActions
from rollick.envs._engine.binding import Binding
from rollick.envs._engine.loop import Acting
from rollick.modules._plans.plan import Plan


class BoundPolicy:
    """What a collector works out once for an env's binding, a policy and the keys to keep."""

    def __init__(
        self,
        env: EnvBase,
        binding: Binding,
        policy: Callable[..., Any] | None,
        device: torch.device | None,
        kept: frozenset[Key] | None,
    ) -> None:
        self.binding, self.policy, self.device, self.kept = binding, policy, device, kept
        self.done_keys = [join("next", group.done) for group in binding.looped.layout.reset_groups]
        self.unasked = set(self.done_keys) - kept if kept and TRAJECTORY_IDS in kept else set()
        """The flags that are stored only to number the episodes."""
        self.stored = kept and kept | self.unasked
        self._env = env
        self.policy_actions: PolicyActions | None = None
        self._zeros: tuple[Plan, Frame] | None = None

    def acting(
        self, frame: Frame, at_random: bool, count: int, plain_steps: float, is_sealed: bool
    ) -> Acting:
        """Return what chooses the actions of ``count`` steps from ``frame``."""
        act = self.policy_actions
        if act is None:
            made = self._env._acting(self.binding, self.policy, count, self.device)
            if self.policy is None:
                return made
            if not isinstance(made, PolicyActions):
                return self._env._acting(self.binding, None, count) if at_random else made
            act = self.policy_actions = made
        elif is_sealed and not at_random and act.is_replaying:
            return act
        act.runner.refresh()
        act.replay_after(math.inf if at_random else plain_steps)
        if not at_random:
            return act
        if self._zeros is None or self._zeros[0] is not act.runner.plan or not act.runner.is_pure:
            self._zeros = act.runner.plan, self._zero_outputs(act, frame)
        return _WarmUp(self._env._acting(self.binding, None, count), self._zeros[1])

    def _zero_outputs(self, act: Acting, frame: Frame) -> Frame:
        """Return zeros for all that the policy writes. Its trial leaves no trace on generators or buffers."""
        buffers = self.policy.buffers() if isinstance(self.policy, nn.Module) else ()
        saved = [(buffer, buffer.clone()) for buffer in buffers if not nn.parameter.is_lazy(buffer)]
        with torch.random.fork_rng(devices=[]):
            example = act(frame)
        for buffer, before in saved:
            if not torch.equal(buffer, before):
                buffer.copy_(before)
        leaves = self.binding.looped.layout.leaves
        upcoming = {key: value for key, value in example.pop("next", {}).items() if key not in leaves}
        zeros = {key: arrays.zeros_like(value) for key, value in example.items() if key not in frame}
        if upcoming:
            zeros["next"] = {key: arrays.zeros_like(value) for key, value in upcoming.items()}
        return zeros


class _WarmUp:
    """Random actions, with zeros for the policy's other outputs, so that every batch has the same keys."""

    def __init__(self, draw: Acting, zeros: Frame) -> None:
        self.with_gradients: Frame = {}
        self._draw, self._zeros = draw, zeros

    def __call__(self, frame: Frame) -> Frame:
        return self._draw({**self._zeros, **frame})
