"""Atari by the standard protocol (Mnih et al., 2015; Machado et al., 2018)."""

from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import AtariPreprocessing, MaxAndSkipObservation

from rollick.training.settings.common import Settings

_STANDARD_SKIP = 4
_MOST_FRAMES = 108_000  # half an hour of play
_MOST_NO_OPS = 30


def is_atari(spec: EnvSpec) -> bool:
    """Tell whether a registered env is one of ale_py's games."""
    return str(spec.entry_point).startswith("ale_py")


def make_atari(spec: EnvSpec, settings: Settings, **kwargs: Any) -> gymnasium.Env:
    """Return a game that repeats each action, and shows the brighter of the last two frames.

    Some games draw their objects on alternate frames, so skipping alone would hide them.
    """
    if "frameskip" in kwargs:
        raise ValueError("Give Atari's frame skip as the setting frame_skip, and not among env_kwargs.")
    if settings.rules.shows_raw_atari_frames and not settings.frame_skip:
        return gymnasium.make(spec.id, frameskip=1, **kwargs)
    skip, options = settings.frame_skip or _STANDARD_SKIP, spec.kwargs | kwargs
    takes_maximum = skip > 1 and options.get("obs_type") != "ram"
    kwargs = {"max_num_frames_per_episode": _MOST_FRAMES, **kwargs}
    env = gymnasium.make(spec.id, frameskip=1 if takes_maximum else skip, **kwargs)
    if not options.get("repeat_action_probability", 0.25):
        env = _NoOpStarts(env)
    return MaxAndSkipObservation(env, skip) if takes_maximum else env


def require_one_skip(env: Any) -> None:
    """Refuse a user's wrapper that repeats actions which are repeated already."""
    skipping = []
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, MaxAndSkipObservation) or (
            isinstance(env, AtariPreprocessing) and env.frame_skip > 1
        ):
            skipping.append(type(env).__name__)
        env = env.env
    if len(skipping) > 1:
        raise ValueError(
            f"The wrapper {skipping[0]} repeats actions, and so does every Atari run, so the two would multiply. "
            "Drop the wrapper, or add --frame-skip 1."
        )


class _NoOpStarts(gymnasium.Wrapper):
    """Waits a random number of frames at each start. Without sticky actions, every game would be the same."""

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**options)
        for _ in range(self.np_random.integers(1, _MOST_NO_OPS + 1)):
            observation, _, terminated, truncated, info = self.env.step(0)
            if terminated or truncated:
                observation, info = self.env.reset()
        return observation, info
