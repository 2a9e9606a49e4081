"""Plain Gymnasium envs that write straight into their batch's arrays.

Building a frame for each row, and joining the frames, takes as long as CartPole's own step.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, cast

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete

from rollick._core import arrays
from rollick._core.layout import Frame, Layout, Leaf
from rollick.envs._engine.stepper import Stepper, overrides
from rollick.envs.base import EnvBase
from rollick.envs.batched.rows import note_row, rows_to_reset
from rollick.envs.libs._gym_single import SingleSimulator, reward_array
from rollick.envs.libs._spaces import action_copy
from rollick.envs.libs.gym import GymWrapper


def gym_rows_stepper(envs: Sequence[EnvBase], layout: Layout, first_row: int) -> Stepper | None:
    """Return what `serial_stepper` would, but faster, or None unless all rows are plain Gymnasium envs."""
    if not all(map(_is_plain, envs)):
        return None
    batch = GymRows(envs, layout, first_row)
    return Stepper(layout, batch.reset, batch.step, actions_only=True)


class GymRows:
    """Does the work of each simulator's ``step``, and leaves it what it needs to be saved."""

    def __init__(self, envs: Sequence[EnvBase], layout: Layout, first_row: int) -> None:
        self._layout, self._first_row = layout, first_row
        self._simulators = [cast(SingleSimulator, env._simulator) for env in envs]
        self._resets = [env._stepper().reset for env in envs]
        self._rows = list(enumerate(self._simulators))
        # What a step holds until its last row is done. A state that is saved after an error then still loads.
        self._unfinished = {
            key: layout.zeros(leaf) for key, leaf in {**layout.observations, **layout.rewards}.items()
        }
        self._unfinished |= layout.cleared_flags
        [self._action_key], [(self._key, leaf)] = layout.actions, layout.observations.items()
        self._shape, self._dtype = leaf.shape, arrays.numpy_dtype(leaf.dtype)
        spaces = [simulator.env.action_space for simulator in self._simulators]
        self._has_choices = isinstance(spaces[0], Discrete) and all(space == spaces[0] for space in spaces)
        kinds = {(type(space), space.shape, space.dtype) for space in spaces}
        is_float_box = isinstance(spaces[0], Box) and spaces[0].shape and spaces[0].dtype.kind == "f"
        self._box_dtype = spaces[0].dtype if is_float_box and len(kinds) == 1 else None
        self._choice = functools.lru_cache(256)(self._converted_choice)

    def step(self, frame: Frame) -> Frame:
        dtype, shape, ndarray = self._dtype, self._shape[1:], np.ndarray
        after, observations, rewards, ended = self._unfinished.copy(), bytearray(), [], []
        actions = self._actions(frame[self._action_key])
        try:
            for (row, simulator), (action, stored) in zip(self._rows, actions, strict=True):
                observation, reward, terminated, truncated, simulator.info = simulator.env.step(action)
                simulator.played.append(stored)
                simulator.latest, simulator.latest_row = after, row
                if not (
                    type(observation) is ndarray and observation.dtype is dtype and observation.shape == shape
                ):
                    observation = simulator.observations.read(observation)[self._key]
                observations += observation.tobytes()  # copied now, as envs may share one array
                if terminated or truncated:
                    ended.append((row, terminated, truncated))
                rewards.append(reward if isinstance(reward, float) else reward_array(reward).item())
        except Exception as error:
            note_row(error, self._first_row + len(rewards))
            raise
        after[self._key] = ndarray(self._shape, dtype, observations)
        after["reward"] = np.array(rewards, np.float32)[:, None]
        if ended:
            after["done"], after["terminated"], after["truncated"] = flags = np.zeros(
                (3, len(rewards), 1), bool
            )
            for row, terminated, truncated in ended:
                flags[0, row, 0], flags[1, row, 0], flags[2, row, 0] = True, terminated, truncated
        return after

    def reset(self, request: Frame | None, **kwargs: Any) -> Frame:
        observations = np.empty(self._shape, self._dtype)
        chosen = rows_to_reset(request, self._layout)
        for row in chosen:
            try:
                fresh = self._resets[row](None, **kwargs)[self._key]
            except Exception as error:
                note_row(error, self._first_row + row)
                raise
            # Every row needs a valid value, since transforms see them before the top layer restores the others.
            observations[... if row == chosen[0] else row] = fresh
        return {self._key: observations, **self._layout.cleared_flags}

    def _actions(self, column: np.ndarray) -> Iterable[tuple[Any, np.ndarray]]:
        """Yield each row's action as its simulator takes it, and as a frame holds it."""
        if self._has_choices and column.ndim <= 2:
            return map(self._choice, column.tolist() if column.ndim == 1 else map(tuple, column.tolist()))
        if self._box_dtype is not None:  # one copy for all, since an env may change its action
            return zip(action_copy(self._action_key, column, self._box_dtype), column, strict=True)
        key, rows = self._action_key, zip(self._simulators, column, strict=True)
        return ((simulator.actions.write({key: stored}), stored) for simulator, stored in rows)

    def _converted_choice(self, index_or_one_hot: int | tuple[int, ...]) -> tuple[Any, np.ndarray]:
        stored = np.array(index_or_one_hot)
        return self._simulators[0].actions.write({self._action_key: stored}), stored


def _is_plain(env: EnvBase) -> bool:
    """Tell whether ``env`` is just a plain simulator: no transform, hook, auto-reset or changed spec is on it."""
    if not isinstance(env, GymWrapper) or env.batch_size or overrides(env, GymWrapper, "_reset", "_bind"):
        return False
    simulator, stepper = env._simulator, env._stepper()
    layout, specs = stepper.layout, {**simulator.observations.specs, **simulator.actions.specs}
    leaves = {key: Leaf(tuple(spec.shape), spec.dtype) for key, spec in specs.items()}
    leaves["reward"] = Leaf((1,), torch.float32)
    leaves |= dict.fromkeys(("done", "terminated", "truncated"), Leaf((1,), torch.bool))
    is_numeric = all(leaf.dtype is not None for leaf in leaves.values())
    return stepper.step == simulator.step and simulator.is_plain and is_numeric and layout.leaves == leaves
