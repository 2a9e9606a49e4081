"""Our envs behind Gymnasium's interfaces."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, iterate

from rollick._core import arrays
from rollick._core.keys import Key, key_list, nest_several, path_of
from rollick._core.layout import Frame
from rollick.data.specs import (
    Binary,
    Bounded,
    Categorical,
    Composite,
    MultiCategorical,
    MultiOneHot,
    OneHot,
    TensorSpec,
)
from rollick.envs._engine.episodes import carry
from rollick.envs.base import EnvBase
from rollick.envs.libs._spaces import codec_of


def to_gymnasium(env: EnvBase, observation_keys: Sequence[Key] | None = None) -> Any:
    """Return a rollick env as a ``gymnasium.Env``, or a batch as a ``VectorEnv`` in the same-step auto-reset mode.

    Several observations or actions make a ``Dict`` space, and a one-hot choice becomes a ``Discrete`` one. A seed
    that is given to ``reset`` goes to `EnvBase.set_seed`, which seeds torch too.

    Args:
        env: An env with one reward and at most one batch dimension.
        observation_keys: The observations to show. The default is all of them.
    """
    if not isinstance(env, EnvBase):
        raise TypeError(f"to_gymnasium takes a rollick env, not {env!r}.")
    rewards = {
        key: tuple(spec.shape)
        for key, spec in env.full_reward_spec_unbatched.items(include_nested=True, leaves_only=True)
    }
    if len(env.batch_size) > 1 or list(rewards.values()) != [(1,)] or "done" not in env.done_keys:
        raise ValueError(
            "Gymnasium has one reward and one done flag for each env, in at most one batch dimension. "
            f"This env has the rewards {rewards}, the flags {env.done_keys} and the batch {tuple(env.batch_size)}."
        )
    driver = _Driver(env, key_list(observation_keys) or env.observation_keys)
    return _Vector(driver) if env.batch_size else _Single(driver)


class _Values:
    """Some leaves of a frame, as the values of a space."""

    def __init__(self, specs: Composite, keys: list[Key], batch: tuple[int, ...]) -> None:
        leaves = {key: space_of(key, specs[key]) for key in keys}
        self.dtypes = {key: specs[key].dtype for key in keys}
        self.codecs = {
            key: codec_of(space, key, not isinstance(specs[key], OneHot), batch)
            for key, space in leaves.items()
        }
        self.shapes = {key: (*batch, *specs[key].shape) for key in keys}
        self.space = nest_several(leaves, spaces.Dict)

    def of(self, frame: Frame) -> Any:
        values = {key: codec.write({key: arrays.to_numpy(frame[key])}) for key, codec in self.codecs.items()}
        return nest_several(values)

    def frame(self, value: Any) -> Frame:
        frame = {}
        for key, codec in self.codecs.items():
            leaf = value
            for name in path_of(key) if len(self.codecs) > 1 else ():
                leaf = leaf[name]
            frame[key] = arrays.cast(codec.read(leaf)[key].reshape(self.shapes[key]), self.dtypes[key])
        return frame


class _Driver:
    def __init__(self, env: EnvBase, observation_keys: list[Key]) -> None:
        self.env, self.reward_key = env, env.reward_key
        self.observations = _Values(env.observation_spec_unbatched, observation_keys, tuple(env.batch_size))
        self.actions = _Values(env.full_action_spec_unbatched, env.action_keys, tuple(env.batch_size))
        self.frame: Frame | None = None

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> Any:
        if seed is not None:
            self.env.set_seed(seed)
        episodes, options = self.env._open(None).looped, dict(options or {})
        mask = options.pop("reset_mask", None)
        request: Frame | None = (
            None if mask is None else {"_reset": episodes.layout.copy_in(np.asarray(mask))}
        )
        self.frame = episodes.reset(request, **({"options": options} if options else {}))
        return self.observations.of(self.frame)

    def step(self, action: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray]:
        if self.frame is None:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        episodes = self.env._open(None).looped
        frame = {
            **self.frame,
            **{key: episodes.layout.copy_in(value) for key, value in self.actions.frame(action).items()},
        }
        frame, after = episodes.step(frame)
        self.frame = carry(frame, after, episodes.left_behind(frame, after))
        reward, done, terminated = (
            arrays.to_numpy(after[key])[..., 0] for key in (self.reward_key, "done", "terminated")
        )
        truncated = (
            arrays.to_numpy(after["truncated"])[..., 0] if "truncated" in after else done & ~terminated
        )
        if "placeholder" in after:  # the last observation was never shown, so the one before stands in
            after = {
                key: arrays.where(after["placeholder"], frame[key], after[key])
                for key in self.observations.codecs
            }
        return self.observations.of(after), reward.astype(np.float64), terminated, truncated

    def restart(self) -> Any:
        assert self.frame is not None
        self.frame = self.env._open(None).looped.restart(self.frame)
        return self.observations.of(self.frame)


class _Single(gymnasium.Env):
    def __init__(self, driver: _Driver) -> None:
        self._driver = driver
        self.observation_space, self.action_space = driver.observations.space, driver.actions.space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        return self._driver.reset(seed, options), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        observation, reward, terminated, truncated = self._driver.step(action)
        return observation, float(reward), bool(terminated), bool(truncated), {}

    def close(self) -> None:
        self._driver.env.close()


class _Vector(VectorEnv):
    def __init__(self, driver: _Driver) -> None:
        self._driver = driver
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.num_envs = driver.env.batch_size[0]
        self.single_observation_space, self.single_action_space = (
            driver.observations.space,
            driver.actions.space,
        )
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        return self._driver.reset(seed, options), {}

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict]:
        observation, reward, terminated, truncated = self._driver.step(actions)
        done, info = terminated | truncated, {}
        if done.any():
            last = np.full(self.num_envs, None, object)
            for row, value in enumerate(iterate(self.observation_space, observation)):
                last[row] = value if done[row] else None
            info = {"final_obs": last, "_final_obs": done, "final_info": {}, "_final_info": done.copy()}
            observation = self._driver.restart()
        return observation, reward, terminated, truncated, info

    def close_extras(self, **kwargs: Any) -> None:
        self._driver.env.close()


def space_of(key: Key, spec: TensorSpec) -> spaces.Space:
    """Return the Gymnasium space of one leaf."""
    if spec.dtype is None or isinstance(spec, MultiOneHot) or (isinstance(spec, OneHot) and spec.ndim > 1):
        raise TypeError(
            f"Gymnasium has no space for {key!r}, which is {spec!r}. Leave it out of observation_keys."
        )
    if isinstance(spec, OneHot) or (isinstance(spec, Categorical) and not spec.ndim):
        return spaces.Discrete(spec.n)
    if isinstance(spec, Binary) or spec.dtype is torch.bool:
        return spaces.MultiBinary(spec.shape[0] if spec.ndim == 1 else tuple(spec.shape))
    if isinstance(spec, (Categorical, MultiCategorical)):
        return spaces.MultiDiscrete(
            np.full(spec.shape, spec.n) if isinstance(spec, Categorical) else spec.nvec.cpu().numpy()
        )
    dtype = arrays.numpy_dtype(spec.dtype)
    if spec.dtype.is_floating_point and not isinstance(spec, Bounded):
        return spaces.Box(-np.inf, np.inf, tuple(spec.shape), dtype.type)
    low, high = (bound.cpu().numpy() for bound in (spec.space.low, spec.space.high))  # type: ignore[attr-defined]
    return spaces.Box(low, high, tuple(spec.shape), dtype.type)
