"""A vector env as a stepper, whichever way it starts new episodes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from rollick._core import arrays
from rollick._core.layout import Frame
from rollick._core.seeds import derive_seed, fresh_seed, seed_chain
from rollick.envs._engine.snapshots import are_equal
from rollick.envs.libs._gym_statistics import keeping_returns
from rollick.envs.libs._infos import InfoReading
from rollick.envs.libs._spaces import Codec

_INSTEAD = (
    "Use SerialEnv(n, lambda: GymEnv(name)), or gymnasium.make_vec(name, n, vectorization_mode='sync')."
)


class VectorSimulator:
    """Takes each episode's true last observation, and resets the rows that are asked for, and no others."""

    infos: InfoReading | None = None

    def __init__(self, env: Any, observations: Codec, actions: Codec) -> None:
        self.env = env
        self.observations = observations
        self.actions = actions
        self.rows = observations.batch[0]
        self.cleared: Frame = dict.fromkeys(
            ("done", "terminated", "truncated"), np.zeros((self.rows, 1), bool)
        )
        self.last_seed: int | None = None
        self.waiting_seeds: list[int] | None = None
        self.steps = 0
        self.is_same_step = _mode_of(env) is AutoresetMode.SAME_STEP
        self.info: dict[str, Any] = {}
        self.current: Frame = {}
        """What the simulator shows now, which for `restarted` rows is a new episode."""
        self.restarted = np.zeros(self.rows, bool)

    def seed(self, seed: int, static_seed: bool) -> int:
        seeds = [seed] * (self.rows + 1) if static_seed else seed_chain(seed, self.rows)
        self.last_seed, self.waiting_seeds, self.steps = seed, seeds[:-1], 0
        return seeds[-1]

    def reset(self, request: Frame | None, *, seed: int | None = None, **kwargs: Any) -> Frame:
        if seed is not None or self.last_seed is None:
            self.seed(fresh_seed() if seed is None else seed, static_seed=False)
        marked = (
            request["_reset"].reshape(-1) if request and "_reset" in request else np.ones(self.rows, bool)
        )
        if self.waiting_seeds is not None and arrays.all_true(marked):
            self.reseed(self.waiting_seeds)
            self.waiting_seeds, self.restarted = None, np.zeros(self.rows, bool)
        needed = marked if kwargs else marked & ~self.restarted
        self.restarted = self.restarted & ~marked
        if arrays.any_true(needed):
            self.current = self.reset_rows(needed, kwargs)
        return {**self.current, **self.cleared}

    def reseed(self, seeds: list[int]) -> None:
        if isinstance(self.env.unwrapped, (SyncVectorEnv, AsyncVectorEnv)):
            self.env.reset(seed=seeds)
        elif _is_atari(self.env):  # which takes only 31 bits
            self.env.reset(seed=np.array([seed if seed < 2**31 else derive_seed(seed) for seed in seeds]))
        else:  # the interface promises only one seed
            self.env.reset(seed=seeds[0])

    def reset_rows(self, marked: np.ndarray, kwargs: dict[str, Any]) -> Frame:
        if not arrays.all_true(marked):
            kwargs = {**kwargs, "options": {**(kwargs.get("options") or {}), "reset_mask": marked.copy()}}
        with keeping_returns(self.env, ~marked):
            observation, info = self.env.reset(**kwargs)
            shown = self.observations.read(observation)
        if (
            self.current
            and not _is_known(self.env)
            and not all(are_equal(value[~marked], self.current[key][~marked]) for key, value in shown.items())
        ):
            raise RuntimeError(
                f"This vector env ignores options['reset_mask'], and reset other rows too. {_INSTEAD}"
            )
        return shown if self.infos is None else shown | _merged(marked, self.infos.read(info), self.current)

    def step(self, frame: Frame) -> Frame:
        observation, reward, terminated, truncated, info = self.env.step(self.actions.write(frame))
        self.steps += 1
        self.info = info
        self.current = after = self.observations.read(observation)
        terminated, truncated = np.array(terminated, bool)[:, None], np.array(truncated, bool)[:, None]
        done = terminated | truncated
        self.restarted = done[:, 0] if "final_obs" in info else self.cleared["done"][:, 0]
        if self.is_same_step and arrays.any_true(done) and "final_obs" not in info:
            raise RuntimeError(
                f"This vector env resets in the same step, and gave no info['final_obs']. {_INSTEAD}"
            )
        if arrays.any_true(self.restarted):
            after = self.observations.read(self._with_last(observation, info["final_obs"]))
        if self.infos is not None:
            entries = self.infos.read(info)
            self.current = self.current | entries
            if arrays.any_true(self.restarted):
                entries = _merged(self.restarted, self.infos.read(info.get("final_info", {})), entries)
            after = after | entries
        reward = np.array(reward, np.float32).reshape(self.rows, 1)
        return {**after, "reward": reward, "done": done, "terminated": terminated, "truncated": truncated}

    def _with_last(self, observation: Any, last: Any) -> Any:
        shown = iterate(self.env.observation_space, observation)
        rows = [last[row] if self.restarted[row] else value for row, value in enumerate(shown)]
        space = self.env.single_observation_space
        batch: Any = create_empty_array(space, self.rows)
        return concatenate(space, rows, batch)

    def last_info(self, row: int, keys: Sequence[str] | None) -> dict[str, Any]:
        """Gymnasium gives a column for each key, and under ``_key`` the rows that have it."""
        info = self.info.get("final_info", self.info) if self.restarted[row] else self.info
        return {
            key: info[key][row]
            for key in keys or [key for key in info if not key.startswith("_")]
            if isinstance(info.get(key), np.ndarray) and (f"_{key}" not in info or info[f"_{key}"][row])
        }

    def state_dict(self) -> int | None:
        """The simulators cannot be saved, so this is a seed for episodes that have not been seen."""
        return None if self.last_seed is None else derive_seed(self.last_seed, "resume", self.steps)

    def load_state_dict(self, state: int | None) -> bool:
        if state is not None:
            self.seed(state, static_seed=False)
        return state is None


def require_true_steps(env: Any, frame_skip: int, renders: bool) -> None:
    """Refuse a vector env whose rows could not all be real steps."""
    base = env.unwrapped
    name = type(base).__name__
    if "envpool" in type(base).__module__ or hasattr(base, "async_reset"):
        raise ValueError("An EnvPool cannot be seeded once it is made. Use MultiThreadedEnv(n, name).")
    mode = _mode_of(env)
    if mode is None:
        raise ValueError(
            f"{name} has no metadata['autoreset_mode'] to say how it starts episodes. {_INSTEAD}"
        )
    resets_rows = (
        isinstance(base, SyncVectorEnv)
        or _is_atari(env)
        or (isinstance(base, AsyncVectorEnv) and base.shared_memory)
    )
    if mode is AutoresetMode.NEXT_STEP and not resets_rows:
        raise ValueError(
            f"This {name} spends a step on each reset, and cannot be told to reset one row at once. {_INSTEAD}"
        )
    if frame_skip > 1 or (renders and mode is AutoresetMode.SAME_STEP):
        raise ValueError(
            f"In a vector env, frame_skip or from_pixels would cross into new episodes. {_INSTEAD}"
        )


def _merged(rows: np.ndarray, chosen: Frame, other: Frame) -> Frame:
    """Return ``chosen``, with ``other``'s values outside ``rows``."""
    return {key: arrays.where(rows, value, other.get(key, value)) for key, value in chosen.items()}


def _mode_of(env: Any) -> AutoresetMode | None:
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    return mode and AutoresetMode(mode)


def _is_known(env: Any) -> bool:
    return isinstance(env.unwrapped, (SyncVectorEnv, AsyncVectorEnv)) or _is_atari(env)


def _is_atari(env: Any) -> bool:
    return type(env.unwrapped).__module__.startswith("ale_py")
