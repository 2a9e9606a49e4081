"""PettingZoo's games, through its parallel API."""

from __future__ import annotations

import contextlib
import difflib
import importlib
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from rollick._core.errors import SpecError, import_extra
from rollick._core.keys import Key, join, path_of
from rollick._core.layout import Frame
from rollick._core.seeds import derive_seed, fresh_seed
from rollick.data.specs import Categorical, Composite, TensorSpec, Unbounded
from rollick.data.specs.base import Device
from rollick.envs._engine.spec_set import ending_flags
from rollick.envs.base import EnvBase
from rollick.envs.libs._catalog import Catalog
from rollick.envs.libs._groups import GroupMap, checked_groups
from rollick.envs.libs._infos import is_numeric
from rollick.envs.libs._masks import MASK, has_mask_entry, mask_array, mask_spec, without_mask_entry
from rollick.envs.libs._spaces import codec_of, require_own_keys, root_codec

__all__ = ["PettingZooEnv", "PettingZooWrapper"]

_FLAGS = ("done", "terminated", "truncated")

AgentSpecs = Mapping[Key, TensorSpec] | Composite


def _pettingzoo() -> ModuleType:
    """Return the package, with every game that is installed in its registry."""
    pettingzoo = import_extra("pettingzoo", "pettingzoo")
    with contextlib.suppress(ImportError):  # the particle games have moved to this package
        importlib.import_module("mpe2")
    return pettingzoo


def make_game(task: str, /, **kwargs: Any) -> Any:
    """Return the parallel env of a registered game, whose name may leave out its family."""
    pettingzoo = _pettingzoo()
    wanted = task.replace("-v", "_v")
    known = list(pettingzoo.parallel_registry)
    found = [name for name in known if f"/{name}".replace("-v", "_v").endswith(f"/{wanted}")]
    if not found:
        nearest = difflib.get_close_matches(task, known, 1, 0.7)
        advice = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose one of {known}."
        raise ValueError(f"PettingZoo has no parallel game {task!r}. {advice}")
    return pettingzoo.make("parallel", found[0], **kwargs)


class PettingZooWrapper(EnvBase):
    """An adapter for a PettingZoo game whose agents act at the same time. It needs the ``pettingzoo`` extra.

    The agents are sorted into groups. Each group is a key of the steps, which holds its members' ``observation``,
    ``action``, ``reward`` and done flags, with a dimension for the members. The flags at the root end the episode.

    Terry et al. (2021), "PettingZoo: Gym for Multi-Agent Reinforcement Learning".

    Args:
        env: A ``pettingzoo.ParallelEnv``. Closing the adapter closes it.
        return_state: Whether to add the game's ``state()``, as the observation ``"state"``.
        group_map: A dict with the agents of each group, or a `MarlGroupMapType`. By default, the agents ``name_0``,
            ``name_1`` and so on make the group ``name``.
        use_mask: Whether each group gets a ``"mask"`` of the agents that are in play. One that the game gives no
            observation for then shows zeros. Without the mask, that is an error.
        categorical_actions: Whether a ``Discrete`` action is an index rather than a one-hot vector.
        seed: A seed for the game. Unlike `set_seed`, it does not seed torch or the random actions.
        done_on_any: Whether the episode ends as soon as one agent is done, which truncates the others. That is the
            default. With False it goes on until the last is done.
        device: Where the env's tensors go. The game runs on the CPU.
    """

    available_envs = Catalog(lambda: list(_pettingzoo().parallel_registry))
    """The games whose agents act at once."""
    _uses_numpy = _actions_only = _shows_info = True

    def __init__(
        self,
        env: Any,
        return_state: bool = False,
        group_map: GroupMap | None = None,
        use_mask: bool = False,
        categorical_actions: bool = True,
        seed: int | None = None,
        done_on_any: bool | None = None,
        *,
        device: Device = None,
    ) -> None:
        if not isinstance(env, import_extra("pettingzoo", "pettingzoo").ParallelEnv):
            raise TypeError(f"PettingZooWrapper takes a game's parallel_env(), not a {type(env).__name__}.")
        if not getattr(env, "possible_agents", None):
            raise ValueError("Specs need a fixed set of agents. Give the game a possible_agents list.")
        super().__init__(device=device)
        self.return_state, self.use_mask, self.done_on_any = return_state, use_mask, done_on_any is not False
        agents = env.possible_agents
        self.group_map = checked_groups(_usual_groups(agents) if group_map is None else group_map, agents)
        self._env, self._resets = env, 0
        self._last_seed: int | None = None
        self._waiting_seed: int | None = None
        _, infos = env.reset()  # only that shows what the infos hold
        if not self._shows_info:
            infos = {agent: {MASK: info[MASK]} if MASK in info else {} for agent, info in infos.items()}
        self._groups = [
            _Group(name, agents, env, infos, categorical_actions, use_mask)
            for name, agents in self.group_map.items()
        ]
        self._endings: dict[Any, tuple[bool, bool]] = {}
        self._state = None
        if return_state:
            shown = np.asarray(env.state())
            space = getattr(env, "state_space", None) or spaces.Box(-np.inf, np.inf, shown.shape, np.float32)
            self._state = root_codec(space, "state", categorical=True)
            if clashes := self.group_map.keys() & {path_of(key)[0] for key in self._state.specs}:
                raise SpecError(
                    f"{clashes} names both a group and the game's state. Rename it with a group_map."
                )
            require_own_keys(self._state.specs, actions=())

        def by_group(leaves: Callable[[_Group], AgentSpecs]) -> Composite:
            return Composite({group.name: group.spec(leaves(group)) for group in self._groups})

        self.observation_spec = by_group(lambda group: group.observations).update(
            self._state.specs if self._state else {}
        )
        self.action_spec = by_group(lambda group: group.actions.specs)
        self.reward_spec = by_group(lambda group: {"reward": Unbounded(1)})
        self.done_spec = by_group(lambda group: ending_flags()).update(ending_flags())
        self._engine.specs.action_masks = {
            join(group.name, key): (group.name, MASK)
            for group in self._groups
            for key in group.actions.specs
            if MASK in group.observations
        }
        if seed is not None:
            self._set_seed(seed)

    def extra_repr(self) -> str:
        return f"{self._env}, group_map={self.group_map}"

    def _set_seed(self, seed: int) -> None:
        self._last_seed = self._waiting_seed = seed
        self._resets = 0

    def _reset_frame(self, request: Frame | None, **kwargs: Any) -> Frame:
        if self._last_seed is None:
            self._set_seed(fresh_seed())
        if self._waiting_seed is not None:
            self._env.reset(seed=self._waiting_seed)
        return self._new_game(**kwargs)

    def _new_game(self, **kwargs: Any) -> Frame:
        self._waiting_seed, self._endings, self._resets = None, {}, self._resets + 1
        return {**self._observed(*self._env.reset(**kwargs)), **self._flags(is_over=False)}

    def _step_frame(self, frame: Frame) -> Frame:
        playing = set(self._env.agents)
        if not playing:
            raise RuntimeError("This game has ended. Call reset before step.")
        actions = {agent: action for group in self._groups for agent, action in group.chosen(frame, playing)}
        observations, rewards, terminations, truncations, infos = self._env.step(actions)
        for agent in terminations.keys() & self._env.possible_agents:
            if terminations[agent] or truncations[agent]:
                self._endings[agent] = bool(terminations[agent]), bool(truncations[agent])
            elif agent in self._env.agents:  # it may have come back
                self._endings.pop(agent, None)
        after = self._observed(observations, infos)
        for group in self._groups:
            after[group.name, "reward"] = np.array(
                [[rewards.get(agent, 0)] for agent in group.agents], np.float32
            )
        # Some games end their agents, and still list them.
        all_ended = all(terminations.get(agent) or truncations.get(agent) for agent in self._env.agents)
        return {**after, **self._flags(all_ended or (self.done_on_any and bool(self._endings)))}

    def _observed(self, observations: Mapping[Any, Any], infos: Mapping[Any, Any]) -> Frame:
        frame = self._state.read(self._env.state()) if self._state else {}
        for group in self._groups:
            frame.update(group.observed(observations, infos, self._env.agents))
        return frame

    def _flags(self, is_over: bool) -> Frame:
        # An agent that is still in play when the episode ends is cut short.
        endings = {agent: self._endings.get(agent, (False, is_over)) for agent in self._env.possible_agents}
        flags: Frame = {}
        for group in self._groups:
            terminated, truncated = np.array([endings[agent] for agent in group.agents]).T[..., None]
            values = (terminated | truncated, terminated, truncated)
            flags.update({(group.name, name): value for name, value in zip(_FLAGS, values, strict=True)})
        is_terminal = is_over and (any if self.done_on_any else all)(ending[0] for ending in endings.values())
        is_cut = is_over and (not is_terminal or any(ending[1] for ending in self._endings.values()))
        return {**flags, **dict(zip(_FLAGS, np.array([[is_over], [is_terminal], [is_cut]]), strict=True))}

    def _save_state(self) -> Any:
        # A game cannot be saved, so this is a seed for episodes that have not been seen.
        return None if self._last_seed is None else derive_seed(self._last_seed, "resume", self._resets)

    def _load_state(self, state: Any) -> bool:
        if state is not None:
            self._set_seed(state)
        return state is None

    def _close(self) -> None:
        self._env.close()


class PettingZooEnv(PettingZooWrapper):
    """A PettingZoo game, made from its name. Its steps are laid out as `PettingZooWrapper` describes.

    Args:
        task: The game's name, such as ``"pistonball_v6"``. `available_envs` lists them.
        parallel: It must be true, since turn-based games are not supported.
        return_state: Whether to add the game's ``state()``, as the observation ``"state"``.
        group_map: A dict with the agents of each group, or a `MarlGroupMapType`. By default, the agents ``name_0``,
            ``name_1`` and so on make the group ``name``.
        use_mask: Whether each group gets a ``"mask"`` of the agents that are in play.
        categorical_actions: Whether a ``Discrete`` action is an index rather than a one-hot vector.
        seed: A seed for the game. Unlike `set_seed`, it does not seed torch or the random actions.
        done_on_any: Whether the episode ends as soon as one agent is done, which is the default.
        device: Where the env's tensors go. The game runs on the CPU.
        **kwargs: Keywords for the game, such as ``max_cycles``.
    """

    def __init__(
        self,
        task: str,
        parallel: bool,
        return_state: bool = False,
        group_map: GroupMap | None = None,
        use_mask: bool = False,
        categorical_actions: bool = True,
        seed: int | None = None,
        done_on_any: bool | None = None,
        *,
        device: Device = None,
        **kwargs: Any,
    ) -> None:
        if not parallel:
            raise ValueError("rollick runs only games whose agents act at once. Pass parallel=True.")
        game = make_game(task, **kwargs)
        try:
            super().__init__(
                game, return_state, group_map, use_mask, categorical_actions, seed, done_on_any, device=device
            )
        except BaseException:
            game.close()
            raise
        self.task_name = task


class _Group:
    """Agents with the same spaces, whose values are stacked."""

    def __init__(
        self,
        name: str,
        agents: list[str],
        env: Any,
        infos: Mapping[Any, Any],
        categorical: bool,
        use_mask: bool,
    ) -> None:
        self.name, self.agents, self.use_mask = name, agents, use_mask
        seen, taken = env.observation_space(agents[0]), env.action_space(agents[0])
        for agent in agents:
            if (env.observation_space(agent), env.action_space(agent)) != (seen, taken):
                raise SpecError(f"{agents[0]} and {agent} have different spaces. Part them with a group_map.")
        info: Any = next((infos[agent] for agent in agents if agent in infos), {})
        self.actions = codec_of(taken, "action", categorical)
        mask = mask_spec(self.actions.specs)
        self.mask_in_observation = mask is not None and has_mask_entry(seen)
        if self.mask_in_observation:
            seen = without_mask_entry(seen)
        self.seen = codec_of(seen, "observation", categorical=True)
        self.observations: dict[Key, TensorSpec] = dict(self.seen.specs)
        # A group that joins late has shown no info yet, so the others say whether the game has masks.
        known = [infos[agent] for agent in agents if agent in infos] or infos.values()
        if mask is not None and (self.mask_in_observation or any(MASK in each for each in known)):
            self.observations[MASK] = mask
        if use_mask:
            self.observations["mask"] = Categorical(2, (), dtype=torch.bool)
        self.info_keys = [key for key, value in info.items() if key != MASK and is_numeric(value)]
        self.observations.update({("info", key): Unbounded(np.shape(info[key])) for key in self.info_keys})
        self.blank = {
            key: np.full(spec.shape, key == MASK, spec.zero().numpy().dtype)
            if spec.dtype
            else np.empty((), object)
            for key, spec in self.observations.items()
        }

    def spec(self, leaves: AgentSpecs) -> Composite:
        return Composite(leaves).expand(len(self.agents))

    def chosen(self, frame: Frame, playing: set[Any]) -> list[tuple[Any, Any]]:
        columns = {key: frame[join(self.name, key)] for key in self.actions.specs}
        return [
            (agent, self.actions.write({key: column[row, ...] for key, column in columns.items()}))
            for row, agent in enumerate(self.agents)
            if agent in playing
        ]

    def observed(
        self, observations: Mapping[Any, Any], infos: Mapping[Any, Any], playing: Sequence[Any]
    ) -> Frame:
        rows = []
        for agent in self.agents:
            if agent not in observations:
                if not self.use_mask:
                    raise RuntimeError(
                        f"{agent} is not in play on this step. Pass use_mask=True to mark such agents."
                    )
                rows.append(self.blank)
                continue
            info = infos.get(agent) or {}
            row = {**self.blank, **self.seen.read(observations[agent]), "mask": agent in playing}
            row.update({("info", key): info[key] for key in self.info_keys if key in info})
            source = observations[agent] if self.mask_in_observation else info
            # The mask of an agent that has left may allow nothing, so it keeps the blank one.
            if MASK in source and MASK in self.blank and agent in playing:
                row[MASK] = mask_array(source[MASK], self.observations[MASK])
            elif MASK in source and MASK not in self.blank:
                warnings.warn(
                    f"The action mask in {agent}'s info is not obeyed. Give it on the reset too, and for one "
                    "Discrete, MultiDiscrete or MultiBinary action.",
                    stacklevel=1,
                )
            rows.append(row)
        return {
            join(self.name, key): np.stack([np.asarray(row[key], blank.dtype) for row in rows])
            for key, blank in self.blank.items()
        }


def _usual_groups(agents: Sequence[Any]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for agent in agents:
        groups.setdefault(re.sub(r"_\d+$", "", str(agent)), []).append(agent)
    return groups
