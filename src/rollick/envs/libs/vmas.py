"""VMAS, a batched and differentiable simulator of many agents, written in torch."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from rollick._core import arrays
from rollick._core.checks import whole_number
from rollick._core.errors import SpecError, import_extra
from rollick._core.keys import Key, join
from rollick._core.layout import Frame
from rollick._core.seeds import checked_seed, derive_seed, fresh_seed
from rollick.data.specs import (
    Bounded,
    Categorical,
    Composite,
    MultiCategorical,
    MultiOneHot,
    OneHot,
    TensorSpec,
    Unbounded,
)
from rollick.data.specs.base import Device
from rollick.envs._engine.spec_set import ending_flags
from rollick.envs.base import EnvBase
from rollick.envs.libs._catalog import Catalog
from rollick.envs.libs._groups import GroupMap, checked_groups

__all__ = ["VmasEnv", "VmasWrapper"]


def _scenarios() -> list[str]:
    vmas = import_extra("vmas", "vmas")
    return [*vmas.scenarios, *vmas.mpe_scenarios, *vmas.debug_scenarios]


class VmasWrapper(EnvBase):
    """An adapter for a VMAS simulator, which runs a batch of multi-agent worlds in torch. It needs the ``vmas`` extra.

    The agents are sorted into groups. Each group is a key of the steps, which holds its members' ``observation``,
    ``action``, ``reward`` and ``info``, with a dimension for the members. The done flags are at the root.
    Attributes that the adapter lacks, such as ``n_agents`` or ``render``, are looked up on the simulator.

    Bettini et al. (2022), "VMAS: A Vectorized Multi-Agent Simulator for Collective Robot Learning".

    Args:
        env: What ``vmas.make_env`` returned. The adapter sets its ``dict_spaces`` to false, and its
            ``terminated_truncated`` to true.
        categorical_actions: Whether a discrete action is an index rather than a one-hot vector.
        group_map: A dict with the agents of each group, or a `MarlGroupMapType`. By default, the agents ``name_0``,
            ``name_1`` and so on make the group ``name``. If all are called ``agent_0`` and so on, or if any name
            lacks such a number, they all make the one group ``"agents"``.
        seed: A seed for the simulator. Unlike `set_seed`, it does not seed the random actions.
    """

    available_envs = Catalog(_scenarios)
    """The names of VMAS's scenarios."""
    _actions_only = True

    def __init__(
        self,
        env: Any,
        categorical_actions: bool = True,
        group_map: GroupMap | None = None,
        *,
        seed: int | None = None,
    ) -> None:
        if not isinstance(env, import_extra("vmas.simulator.environment", "vmas").Environment):
            raise TypeError(f"VmasWrapper takes what vmas.make_env returns, with no wrapper, not {env!r}.")
        super().__init__(device=env.device, batch_size=(env.num_envs,))
        env.terminated_truncated, env.dict_spaces = True, False
        self._env, self.categorical_actions = env, categorical_actions
        self.agent_names = names = [agent.name for agent in env.agents]
        self.group_map = checked_groups(_usual_groups(names) if group_map is None else group_map, names)
        self._members = {group: list(map(names.index, agents)) for group, agents in self.group_map.items()}
        self._generators = list(env.vmas_random_state)
        self._last_seed: int | None = None
        self._resets = 0

        shown = self._shown()
        seen = [{key: _spec_of(value) for key, value in leaves.items()} for leaves in shown]
        taken = [_action_spec(env.get_agent_action_space(agent), categorical_actions) for agent in env.agents]
        self._action_specs = taken
        self.observation_spec = self._by_group(seen)
        self.action_spec = self._by_group([{"action": spec} for spec in taken])
        self.reward_spec = self._by_group([{"reward": Unbounded(1)} for _ in names])
        self.done_spec = ending_flags(env.num_envs)
        if seed is not None:
            self._set_seed(checked_seed(seed))

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Move the env and its simulator, and return the env. ``*args`` and ``**kwargs`` are as in `EnvBase.to`."""
        super().to(*args, **kwargs)
        if self.device != self._env.device:
            self._env.to(self.device)
        return self

    def extra_repr(self) -> str:
        return f"group_map={self.group_map}"

    def _inner_attribute(self, name: str) -> Any:
        return getattr(self._env, name)

    def _by_group(self, specs: Sequence[Mapping[Key, TensorSpec]]) -> Composite:
        """Return the specs of the batch, from those of each agent in one env."""
        groups = Composite()
        for group, members in self._members.items():
            try:
                groups[group] = torch.stack([Composite(specs[member]) for member in members])  # type: ignore[misc]
            except ValueError as error:
                raise SpecError(
                    f"The agents {self.group_map[group]} have different spaces. Part them with a group_map, "
                    "such as MarlGroupMapType.ONE_GROUP_PER_AGENT."
                ) from error
        return groups.expand(self.batch_size)

    @contextlib.contextmanager
    def _own_generators(self) -> Iterator[None]:
        """VMAS keeps one random state for all its envs, so that evaluating in one would change another's episodes."""
        shared = self._env.vmas_random_state
        others, shared[:] = list(shared), self._generators
        try:
            yield
        finally:
            self._generators, shared[:] = list(shared), others

    def _set_seed(self, seed: int) -> None:
        self._last_seed, self._resets = seed, 0
        with self._own_generators():
            self._env.seed(seed if seed < 2**32 else derive_seed(seed))  # NumPy's takes 32 bits

    def _reset_frame(self, request: Frame | None, **kwargs: Any) -> Frame:
        if kwargs:
            raise TypeError(
                f"{type(self).__name__}.reset takes no {list(kwargs)}. To seed it, call set_seed."
            )
        if self._last_seed is None:
            self._set_seed(fresh_seed())
        self._resets += 1
        marked = request.get("_reset") if request else None
        with self._own_generators():
            if marked is None or arrays.all_true(marked):
                self._env.reset(return_observations=False)
            else:
                for row in marked.reshape(-1).nonzero()[:, 0].tolist():
                    self._env.reset_at(row, return_observations=False)
        cleared = torch.zeros(*self.batch_size, 1, dtype=torch.bool, device=self.device)
        return self._stacked(self._shown()) | dict.fromkeys(("done", "terminated", "truncated"), cleared)

    def _step_frame(self, frame: Frame) -> Frame:
        actions: list[Tensor | None] = [None] * len(self.agent_names)
        for group, members in self._members.items():
            column, spec = frame[group, "action"], self._action_specs[members[0]]
            if isinstance(spec, (OneHot, MultiOneHot)):
                column = spec.to_categorical(column.to(spec.dtype), safe=True)
            for member, action in zip(members, column.unbind(1), strict=True):
                actions[member] = action.reshape(len(action), -1)
        with self._own_generators():
            observations, rewards, terminated, truncated, infos = self._env.step(actions)
        rows = map(_agent_leaves, observations, infos)
        after = self._stacked(
            [{**row, "reward": reward.reshape(-1, 1)} for row, reward in zip(rows, rewards, strict=True)]
        )
        terminated, truncated = terminated.reshape(-1, 1), truncated.reshape(-1, 1)
        return {**after, "done": terminated | truncated, "terminated": terminated, "truncated": truncated}

    def _shown(self) -> list[Frame]:
        """Return each agent's present observation and info."""
        with self._own_generators():
            observations, infos = self._env.get_from_scenario(
                get_observations=True, get_rewards=False, get_infos=True, get_dones=False
            )
        return list(map(_agent_leaves, observations, infos))

    def _stacked(self, agents: list[Frame]) -> Frame:
        return {
            join(group, key): torch.stack([agents[member][key] for member in members], 1).float()
            for group, members in self._members.items()
            for key in agents[members[0]]
        }

    def _save_state(self) -> Any:
        # A scenario keeps its state anywhere it likes, so this is a seed for episodes that have not been seen.
        return None if self._last_seed is None else derive_seed(self._last_seed, "resume", self._resets)

    def _load_state(self, state: Any) -> bool:
        if state is not None:
            self._set_seed(state)
        return state is None

    def _close(self) -> None:
        if self._env.viewer is not None:
            self._env.viewer.close()


class VmasEnv(VmasWrapper):
    """A batch of worlds of a VMAS scenario. Its steps are laid out as `VmasWrapper` describes.

    Args:
        scenario: A name from `available_envs`, or a ``BaseScenario``.
        num_envs: The number of worlds, which is the batch size.
        continuous_actions: Whether actions are forces, rather than discrete choices.
        max_steps: The length at which an episode is truncated. By default there is no limit.
        categorical_actions: Whether a discrete action is an index rather than a one-hot vector.
        seed: A seed for building the scenario, and for its episodes. By default they follow torch's generator.
        group_map: A dict with the agents of each group, or a `MarlGroupMapType`. The default is `VmasWrapper`'s.
        scenario_kwargs: Keywords for the scenario, as a dict.
        device: Where the simulator runs. The default is the CPU.
        **kwargs: More keywords for ``vmas.make_env`` and the scenario, such as ``grad_enabled`` and ``n_agents``.
    """

    def __init__(
        self,
        scenario: Any,
        *,
        num_envs: int,
        continuous_actions: bool = True,
        max_steps: int | None = None,
        categorical_actions: bool = True,
        seed: int | None = None,
        group_map: GroupMap | None = None,
        scenario_kwargs: Mapping[str, Any] | None = None,
        device: Device = None,
        **kwargs: Any,
    ) -> None:
        env = import_extra("vmas", "vmas").make_env(
            scenario,
            whole_number("num_envs", num_envs),
            "cpu" if device is None else device,
            continuous_actions,
            max_steps=None if max_steps is None else whole_number("max_steps", max_steps),
            # A scenario may draw random numbers while it builds its world.
            seed=fresh_seed() if seed is None else checked_seed(seed) % 2**32,
            **kwargs,
            **(scenario_kwargs or {}),
        )
        super().__init__(env, categorical_actions, group_map, seed=seed)
        self.scenario_name = scenario


def _usual_groups(names: list[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name in names:
        numbered = re.fullmatch(r"(.+)_\d+", name)
        if numbered is None:
            return {"agents": names}
        groups.setdefault(numbered[1], []).append(name)
    return {"agents": names} if list(groups) == ["agent"] else groups


def _agent_leaves(observation: Any, info: Any) -> Frame:
    return dict([*_leaves("observation", observation), *_leaves("info", info)])


def _leaves(key: Key, value: Any) -> Iterator[tuple[Key, Tensor]]:
    if isinstance(value, Mapping):
        for name, part in value.items():
            yield from _leaves(join(key, name), part)
    else:
        yield key, value if value.ndim > 1 else value[:, None]


def _spec_of(value: Tensor) -> TensorSpec:
    return Unbounded(value.shape[1:], dtype=torch.float32)


def _action_spec(space: Any, categorical: bool) -> TensorSpec:
    """VMAS has the spaces of Gym, the forerunner of Gymnasium, so they are told apart by their attributes."""
    if hasattr(space, "low"):
        return Bounded(space.low, space.high, dtype=torch.float32)
    spec = MultiCategorical(space.nvec) if hasattr(space, "nvec") else Categorical(space.n)
    return spec if categorical else spec.to_one_hot_spec().to(torch.int64)
