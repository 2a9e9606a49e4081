"""The masks by which a simulator says which of its actions are legal."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from rollick._core.errors import SpecError
from rollick._core.keys import Key
from rollick.data.specs import Categorical, TensorSpec
from rollick.data.specs.discrete import Maskable

MASK = "action_mask"
_METHOD = "action_masks"


def mask_spec(actions: Mapping[Key, TensorSpec]) -> Categorical | None:
    """Return the spec of the mask for ``actions``, or None unless they are one leaf of choices."""
    specs = list(actions.values())
    if len(specs) != 1 or not isinstance(specs[0], Maskable):
        return None
    return Categorical(2, specs[0]._mask_shape(), dtype=torch.bool)


def mask_array(given: Any, spec: TensorSpec) -> np.ndarray:
    """Return a mask as a frame holds it. That of several choices comes as a tuple of parts, or joined."""
    flags = _joined(given)
    if flags.size != math.prod(spec.shape):
        raise SpecError(
            f"The simulator gave an action mask of {flags.size} flags. Give {math.prod(spec.shape)}: "
            "one for each option of each choice, in turn."
        )
    return flags.reshape(spec.shape)


def _joined(given: Any) -> np.ndarray:
    if isinstance(given, (tuple, list)) and not np.isscalar(given[0]):
        return np.concatenate([_joined(part) for part in given])
    return np.array(given, bool).ravel()


def has_mask_entry(space: spaces.Space) -> bool:
    """Tell whether the observations of ``space`` hold the mask."""
    return isinstance(space, spaces.Dict) and MASK in space.spaces


def without_mask_entry(space: Any) -> spaces.Dict:
    """Return the other entries of a Dict space, in their order."""
    return spaces.Dict([(name, part) for name, part in space.items() if name != MASK])


def warn_of_ignored_mask(env: gymnasium.Env, info: Mapping[str, Any]) -> None:
    """Warn if a Gymnasium env gives a mask beside its observations, where nothing reads it."""
    if not has_mask_entry(env.observation_space) and (MASK in info or env.has_wrapper_attr(_METHOD)):
        warnings.warn(
            "This env says which actions are legal, and that is ignored. Pass action_mask=True to have it "
            "as an observation that random actions obey, or action_mask=False to go on without.",
            stacklevel=1,
        )


class MaskReader:
    """Reads a Gymnasium env's mask: from its observation, or else its ``action_masks()``, or else its info."""

    def __init__(self, env: gymnasium.Env, spec: TensorSpec) -> None:
        self.env, self.spec = env, spec
        self.is_observed = has_mask_entry(env.observation_space)
        self.has_method = env.has_wrapper_attr(_METHOD)

    def read(self, observation: Any, info: Mapping[str, Any], is_done: bool) -> np.ndarray:
        """Return the mask for the action that follows ``observation``."""
        if self.is_observed:
            return self._flags(observation[MASK])
        if self.has_method:
            return self._flags(self.env.get_wrapper_attr(_METHOD)())
        if MASK in info:
            return self._flags(info[MASK])
        if is_done:  # no action follows, so many envs leave the mask out
            return np.ones(self.spec.shape, bool)
        raise SpecError(
            f"The simulator gave info[{MASK!r}] on its reset, and not on a step. Give it on each."
        )

    def _flags(self, given: Any) -> np.ndarray:
        """Refuse what has a mask's size, and means something else."""
        flags, space = mask_array(given, self.spec), self.env.action_space
        if isinstance(given, np.ndarray) or np.isscalar(given[0]):
            values = np.asarray(given)
            if values.dtype != bool and (values.ravel() != flags.ravel()).any():
                raise SpecError(
                    f"The simulator gave the action mask {given!r}. Give 1 for each legal option and 0 for the others."
                )
            is_table = isinstance(space, spaces.MultiDiscrete) and values.ndim == 2 and space.nvec.ndim == 1
            if is_table and len(values) not in (1, values.size, *(space.shape or ())):
                raise SpecError(
                    f"The simulator gave an action mask of shape {values.shape}. Give a row for each choice of {space}."
                )
        return flags


def mask_reader(env: gymnasium.Env, actions: Mapping[Key, TensorSpec], is_seeded: bool) -> MaskReader | None:
    """Return a reader of the env's masks, or None if it has none that apply. This may reset the env."""
    if not (has_mask_entry(env.observation_space) or env.has_wrapper_attr(_METHOD)):
        # Atari has no masks, and takes long to reset. The seed keeps the system's entropy out of the env.
        can_have_masks = mask_spec(actions) is not None and not hasattr(env.unwrapped, "ale")
        if not can_have_masks or MASK not in env.reset(seed=None if is_seeded else 0)[1]:
            return None
    spec = _spec_or_warning(actions)
    return None if spec is None else MaskReader(env, spec)


def vector_has_mask(
    env: VectorEnv, observations: Mapping[Key, TensorSpec], actions: Mapping[Key, TensorSpec]
) -> bool:
    """Tell whether a vector env's observations hold a mask, and refuse one that comes in any other way."""
    base: Any = env.unwrapped
    is_observed = has_mask_entry(env.single_observation_space)
    if not is_observed:
        if mask_spec(actions) is None or not isinstance(base, (SyncVectorEnv, AsyncVectorEnv)):
            return False
        if not any(base.call("has_wrapper_attr", _METHOD)) and MASK not in base.reset(seed=0)[1]:
            return False
    spec = _spec_or_warning(actions)
    if spec is not None and (MASK not in observations or observations[MASK].shape != spec.shape):
        raise ValueError(
            f"A vector env's mask is read only from an observation {MASK!r} of the shape {tuple(spec.shape)}. "
            "Use SerialEnv(n, lambda: GymEnv(name, action_mask=True))."
        )
    return spec is not None


def _spec_or_warning(actions: Mapping[Key, TensorSpec]) -> Categorical | None:
    spec = mask_spec(actions)
    if spec is None:
        warnings.warn(
            "This env's action mask is not obeyed, since only one Discrete, MultiDiscrete or MultiBinary "
            f"action can be masked, and it has {dict(actions)}.",
            stacklevel=1,
        )
    return spec
