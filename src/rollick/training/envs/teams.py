"""A game of several agents, as one env whose observations and actions have a dimension of agents."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from rollick._core import arrays
from rollick._core.keys import Key, join, path_of
from rollick._core.layout import Frame, Layout
from rollick.data import Bounded, Categorical, Composite, TensorSpec, Unbounded
from rollick.envs import EnvBase, Transform, TransformedEnv
from rollick.envs._engine.spec_set import SpecSet
from rollick.envs.libs._masks import MASK
from rollick.envs.libs._spaces import require_own_keys
from rollick.training.agent.specs import PRIVATE, EnvSpecs, Member, describe, dotted, form_of, rebuild

PLAYING, REWARDS, TERMINATED = OUTCOMES = [
    f"{PRIVATE}{name}" for name in ("playing", "rewards", "terminated")
]
"""A value for each agent: whether it acts next, what the last step paid it, and whether its own episode is over."""

_NOT_SHOWN = ("info", "mask", "episode_reward")
_PER_AGENT = ("reward", "done", "terminated", "truncated")
Leaves = dict[Key, tuple[Key, TensorSpec]]
"""For each of the team's keys, where one agent's group has it, and that agent's spec."""


def team_of(env: EnvBase) -> "Team | None":
    """Return the transform that makes ``env`` a team, if it is one."""
    layers = env._layers() if isinstance(env, TransformedEnv) else []
    return next((layer for layer in layers if isinstance(layer, Team)), None)


class Team(Transform):
    """Joins an env's groups. Vectors and choices that differ in size are padded, and the reward is the agents' mean.

    Attributes:
        specs: What each agent sees and does.
    """

    def __init__(self, env: EnvBase) -> None:
        super().__init__()
        self._dims = len(env.batch_size)
        self._places = [(group, row) for group, names in env.group_map.items() for row in range(len(names))]
        names = [name for names in env.group_map.values() for name in names]
        self._seen = [
            _leaves(env.observation_spec_unbatched, *place, "observation") for place in self._places
        ]
        self._taken = [_leaves(env.full_action_spec_unbatched, *place, "action") for place in self._places]
        actions = _common(self._taken, names, are_actions=True)
        gives_mask = [MASK in seen for seen in self._seen]
        own_actions = [next(iter(taken.values()))[1] for taken in self._taken]
        if any(gives_mask) or len({spec.n for spec in own_actions if isinstance(spec, Categorical)}) > 1:
            for seen, spec in zip(self._seen, own_actions, strict=True):
                seen.setdefault(MASK, (MASK, Categorical(2, (getattr(spec, "n", 1),), dtype=torch.bool)))
        observations = _common(self._seen, names, are_actions=False)
        require_own_keys(observations, actions)
        game: Any = getattr(env.base_env if isinstance(env, TransformedEnv) else env, "_env", None)
        members = []
        for name, seen, taken, has_mask in zip(names, self._seen, self._taken, gives_mask, strict=True):
            own = {key: spec for key, (_, spec) in (seen | taken).items()}
            widths = {
                dotted(key): own[key].shape[-1]
                for key, spec in (observations | actions).items()
                if own[key].shape != spec.shape
            }
            form = form_of(game.action_space(name)) if hasattr(game, "possible_agents") else None
            members.append(Member(str(name), widths, has_mask, form))
        self.specs = EnvSpecs(observations, actions, None, tuple(members))
        self._dtypes = {key: arrays.numpy_dtype(spec.dtype) for key, spec in observations.items()}

    def _transform_specs(self, specs: SpecSet) -> None:
        size, device = (*specs.batch_size, len(self._places)), specs.done.device
        flags = Categorical(2, (), dtype=torch.bool)
        shown = self.specs.observations | {PLAYING: flags, REWARDS: Unbounded(()), TERMINATED: flags}
        for key, spec in shown.items():
            specs.observation[key] = spec.expand(*size, *spec.shape)
        taken = {key: spec.expand(*size, *spec.shape) for key, spec in self.specs.actions.items()}
        specs.action = Composite(taken, shape=specs.batch_size, device=device)
        specs.reward = Composite(
            reward=Unbounded((*specs.batch_size, 1)), shape=specs.batch_size, device=device
        )
        specs.done = specs.done.select(*specs.done.keys(leaves_only=True))
        specs.action_masks = dict.fromkeys(taken, MASK) if MASK in shown and len(taken) == 1 else {}

    def _inv_frame(self, frame: Frame) -> Frame:
        below: dict[Key, list[Any]] = {}
        for at, taken in enumerate(self._taken):
            for key in taken.keys() & frame.keys():  # a reset has none
                own_key, spec = taken[key]
                own = frame[key][(*[slice(None)] * self._dims, slice(at, at + 1))]
                below.setdefault(own_key, []).append(own[..., : spec.shape[-1]] if spec.shape else own)
        return frame | {key: arrays.concatenate(parts, self._dims) for key, parts in below.items()}

    def _reset_frame(self, request: Frame | None, fresh: Frame, layout: Layout) -> Frame:
        return self._joined(fresh)

    def _step_frame(self, frame: Frame, after: Frame, layout: Layout) -> Frame:
        joined = self._joined(after)
        return joined | {"reward": joined[REWARDS].mean(-1)[..., None]}

    def _joined(self, frame: Frame) -> Frame:
        rows, size = [slice(None)] * self._dims, (*frame["done"].shape[: self._dims], len(self._places))
        values = {
            key: np.zeros((*size, *spec.shape), self._dtypes[key])
            for key, spec in self.specs.observations.items()
        }
        values |= {
            PLAYING: np.ones(size, bool),
            REWARDS: np.zeros(size, np.float32),
            TERMINATED: np.zeros(size, bool),
        }
        below = {key: arrays.like(value, values[PLAYING]) for key, value in frame.items()}
        for at, ((group, row), seen) in enumerate(zip(self._places, self._seen, strict=True)):
            here: Any = (*rows, at)
            there: Any = (*rows, row)
            for key, (own_key, spec) in seen.items():
                place = (*here, ..., slice(spec.shape[-1])) if spec.shape else here
                values[key][place] = below[own_key][there] if own_key in below else True
            if (group, "mask") in below:
                values[PLAYING][here] = below[group, "mask"][there]
            for key, name in (REWARDS, "reward"), (TERMINATED, "terminated"):
                if (group, name) in below:
                    values[key][here] = below[group, name][there][..., 0]
                elif name in below:  # the agents share the whole game's
                    values[key][here] = below[name][..., 0]
        kept = {
            key: value for key, value in frame.items() if isinstance(key, str) or key[-1] not in _PER_AGENT
        }
        return kept | {key: arrays.like(value, frame["done"]) for key, value in values.items()}


def _leaves(specs: Composite, group: str, row: int, root: str) -> Leaves:
    """Name one agent's tensors as a single env's are: the entries of a Dict space lie at the root."""
    leaves: Leaves = {}
    for key, spec in specs[group].items(include_nested=True, leaves_only=True):
        path = path_of(key)
        if path[0] not in _NOT_SHOWN and spec.dtype is not None:
            is_entry = len(path) > 1 and path[0] == root and not path[1].isdigit()
            leaves[join(path[is_entry:])] = join(group, key), rebuild(describe(spec[row]))
    return leaves


def _common(members: list[Leaves], names: list[Any], are_actions: bool) -> dict[Key, TensorSpec]:
    """Return the specs that every agent's fit into."""
    common = {}
    for key in {key: None for leaves in members for key in leaves}:
        specs = [leaves[key][1] for leaves in members if key in leaves]
        spec = _widest(specs, are_actions) if len(specs) == len(members) else None
        if spec is None:
            own = "; ".join(
                f"{name} has {leaves[key][1] if key in leaves else 'none'}"
                for name, leaves in zip(names, members, strict=True)
            )
            raise ValueError(
                f"The agents differ in {key!r}: {own}. They may differ only in the length of a vector or the number of "
                "options, and their actions need the same bounds. Wrap the game so that they agree."
            )
        common[key] = spec
    return common


def _widest(specs: list[TensorSpec], are_actions: bool) -> TensorSpec | None:
    described: list[Mapping[str, Any]] = [describe(spec) for spec in specs]
    differing = {
        name
        for entry in described
        for name in entry
        if any(entry[name] != other.get(name) for other in described)
    }
    are_vectors = all(spec.ndim == 1 for spec in specs)
    if not differing or (differing == {"shape"} and are_vectors):
        return max(specs, key=lambda spec: spec.shape.numel())
    if differing == {"n"} and isinstance(specs[0], Categorical):
        return max(specs, key=lambda spec: getattr(spec, "n", 0))
    if not are_actions and are_vectors and all(isinstance(spec, (Bounded, Unbounded)) for spec in specs):
        return Unbounded((max(spec.shape[0] for spec in specs),), dtype=torch.float32)
    return None
