"""One Gymnasium env as a stepper, which can be saved in mid-episode."""

import copy
from collections import deque
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import gymnasium
import numpy as np

from rollick._core.arrays import FALSE, TRUE, Array
from rollick._core.errors import SpecError
from rollick._core.layout import Frame
from rollick._core.saving.generators import load_generator, save_generator
from rollick._core.seeds import checked_seed, derive_seed, fresh_seed
from rollick.envs._engine.snapshots import are_equal
from rollick.envs.libs._gym_statistics import load_statistics, normalizers_of, save_statistics
from rollick.envs.libs._infos import InfoReading
from rollick.envs.libs._masks import MASK, MaskReader, warn_of_ignored_mask
from rollick.envs.libs._spaces import Codec, _Array

LONGEST_REPLAY = 30_000
"""An episode's actions are kept up to this many, so that an endless one takes no more and more memory."""
_FLOAT32 = np.dtype(np.float32)


class SingleSimulator:
    """Keeps what it takes to play the open episode again: how it was reset, and the actions since."""

    infos: InfoReading | None = None

    def __init__(
        self,
        env: gymnasium.Env,
        observations: Codec,
        actions: Codec,
        masks: MaskReader | None,
        frame_skip: int,
        is_seeded: bool,
    ) -> None:
        self.env = env
        self.observations = observations
        self.actions = actions
        self.frame_skip = frame_skip
        self.masks = masks
        self.warns_of_masks = False
        self.normalizers = normalizers_of(env)
        self.is_seeded = is_seeded
        self.waiting_seed: int | None = None
        self.start: dict[str, Any] | None = None
        self.played: deque[Array] = deque(maxlen=LONGEST_REPLAY)
        self.pick_actions = itemgetter(*actions.specs)
        self.info: dict[str, Any] = {}
        self.latest: Frame = {}
        self.latest_row: int | None = None
        """This env's row of `latest`, if that is a whole batch's."""

    @property
    def is_plain(self) -> bool:
        """Whether `step` only passes on one action and copies one array, which `GymRows` can do in its place."""
        is_one_array = type(self.observations) is _Array and self.masks is None and self.infos is None
        return self.frame_skip == 1 and is_one_array and len(self.actions.specs) == 1

    def seed(self, seed: int) -> None:
        # Gymnasium seeds only by resetting. That waits, so as not to cut into the open episode.
        self.waiting_seed = seed

    def reset(self, request: Frame | None, *, seed: int | None = None, **kwargs: Any) -> Frame:
        if seed is not None:
            kwargs["seed"] = checked_seed(seed)
        elif self.waiting_seed is not None or not self.is_seeded:
            self.env.reset(seed=fresh_seed() if self.waiting_seed is None else self.waiting_seed)
        self.waiting_seed, self.is_seeded = None, True
        self.start = {"generators": _generators(self.env), "kwargs": kwargs and copy.deepcopy(kwargs)}
        if self.normalizers:
            self.start["statistics"] = save_statistics(self.normalizers)
        self.played.clear()
        observation, info = self.env.reset(**kwargs)
        self.latest_row = None
        self.latest = fresh = self.observations.read(observation)
        if self.infos is not None:
            fresh.update(self.infos.read(info))
        if self.masks is not None:
            fresh[MASK] = self.masks.read(observation, info, is_done=False)
        elif self.warns_of_masks:
            self.warns_of_masks = False
            warn_of_ignored_mask(self.env, info)
        fresh["done"] = fresh["terminated"] = fresh["truncated"] = FALSE
        return fresh

    def step(self, frame: Frame) -> Frame:
        observation, reward, terminated, truncated, info = self.env.step(self.actions.write(frame))
        if self.frame_skip > 1:
            for _ in range(self.frame_skip - 1):
                if terminated or truncated:
                    break
                observation, more, terminated, truncated, info = self.env.step(self.actions.write(frame))
                reward = reward + more  # type: ignore[operator]
        self.played.append(self.pick_actions(frame))
        self.info, self.latest_row = info, None
        self.latest = after = self.observations.read(observation)
        if self.infos is not None:
            after.update(self.infos.read(info))
        if self.masks is not None:
            after[MASK] = self.masks.read(observation, info, terminated or truncated)
        after["reward"] = np.array((reward,), _FLOAT32) if isinstance(reward, float) else reward_array(reward)
        if terminated or truncated:
            after["done"] = TRUE
            after["terminated"] = TRUE if terminated else FALSE
            after["truncated"] = TRUE if truncated else FALSE
        else:
            after["done"] = after["terminated"] = after["truncated"] = FALSE
        return after

    def last_info(self, row: int, keys: Sequence[str] | None) -> dict[str, Any]:
        return {key: self.info[key] for key in keys or self.info if key in self.info}

    def state_dict(self) -> dict[str, Any]:
        keys, row = list(self.actions.specs), self.latest_row
        columns = [self.played] if len(keys) == 1 else zip(*self.played, strict=True)
        # Atari's emulator has a generator of its own, so even a replay that looks right may not be.
        is_whole = len(self.played) < LONGEST_REPLAY and not hasattr(self.env.unwrapped, "ale")
        return {
            "start": self.start,
            "actions": [np.stack(column) for column in columns] if is_whole and self.played else [],
            "is_whole": is_whole,
            "steps": len(self.played),
            "latest": {key: value if row is None else value[row] for key, value in self.latest.items()},
            "generators": _generators(self.env) if self.is_seeded else None,
            "waiting_seed": self.waiting_seed,
            "statistics": save_statistics(self.normalizers),
        }

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        self.waiting_seed, self.is_seeded = None, state["generators"] is not None
        statistics = state.get("statistics", [])  # the first release saved none
        has_statistics = len(statistics) == len(self.normalizers)
        exact = state["start"] is None or (state["is_whole"] and has_statistics and self._replays(state))
        if has_statistics:
            load_statistics(self.normalizers, statistics)
        if self.is_seeded:
            _set_generators(self.env, state["generators"])
        self.waiting_seed = state["waiting_seed"]
        if not exact and self.waiting_seed is None:  # or it would repeat the episodes that it began with
            generator = self.env.unwrapped.np_random
            draw = generator.randint if isinstance(generator, np.random.RandomState) else generator.integers
            self.waiting_seed = derive_seed(int(draw(2**31, dtype=np.int64)), state["steps"])
        return exact

    def _replays(self, state: dict[str, Any]) -> bool:
        _set_generators(self.env, state["start"]["generators"])
        load_statistics(self.normalizers, state["start"].get("statistics", []))
        self.reset(None, **state["start"]["kwargs"])
        columns = dict(zip(self.actions.specs, state["actions"], strict=False))
        for step in range(len(state["actions"][0]) if columns else 0):
            self.step({key: column[step, ...] for key, column in columns.items()})
        saved = {key: value for key, value in state["latest"].items() if key in self.latest}
        return are_equal(_generators(self.env), state["generators"]) and are_equal(self.latest, saved)


def reward_array(reward: Any) -> np.ndarray:
    """Return a reward of any type as a frame holds it."""
    if reward is None or np.size(reward) != 1:
        raise SpecError(f"The simulator gave the reward {reward!r}. Have it give one number.")
    return np.array(reward, _FLOAT32).reshape(1)


def _generators(env: gymnasium.Env) -> dict[str, Any]:
    return dict([save_generator(env.unwrapped.np_random)])


def _set_generators(env: gymnasium.Env, generators: dict[str, Any]) -> None:
    [(kind, state)], base = generators.items(), env.unwrapped
    if (generator := load_generator(kind, state, base.np_random)) is not base.np_random:
        base.np_random = generator
