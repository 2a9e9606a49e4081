"""The running statistics in Gymnasium's NormalizeObservation and NormalizeReward, which outlive an episode."""

import contextlib
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from rollick.envs._engine.snapshots import copied

_ATTRIBUTES = {"observation": "obs_rms", "reward": "return_rms"}


def layers_of(env: Any) -> list[Any]:
    """Return the wrappers of an env or a vector env, outermost first, and then the bare env."""
    return [env] if env is env.unwrapped else [env, *layers_of(env.env)]


def normalizers_of(env: Any) -> list[Any]:
    """Return the layers that hold statistics. Users' copies of Gymnasium's two have the same attributes."""
    return [layer for layer in layers_of(env) if _statistics_of(layer)]


def what_is_normalized(env: gymnasium.Env | VectorEnv) -> frozenset[str]:
    """Return those of ``"observation"`` and ``"reward"`` that ``env`` scales by statistics that still change."""
    learning = [layer for layer in normalizers_of(env) if getattr(layer, "update_running_mean", True)]
    found = {what for layer in learning for what in _statistics_of(layer)}
    if isinstance(base := env.unwrapped, (SyncVectorEnv, AsyncVectorEnv)):
        found |= {what for what, name in _ATTRIBUTES.items() if any(base.call("has_wrapper_attr", name))}
    return frozenset(found)


def save_statistics(normalizers: list[Any]) -> list[dict[str, Any]]:
    """Return a copy of what each of `normalizers_of` has learnt, as plain data."""
    states = []
    for layer in normalizers:
        state: dict[str, Any] = {
            what: (running.count, running.mean, running.var)
            for what, running in _statistics_of(layer).items()
        }
        if "discounted_reward" in vars(layer):  # a truncation does not clear it
            state["discounted_reward"] = layer.discounted_reward
        states.append(state)
    return copied(states)


def load_statistics(normalizers: list[Any], states: list[dict[str, Any]]) -> None:
    """Undo `save_statistics`."""
    for layer, state in zip(normalizers, copied(states), strict=True):
        for what, running in _statistics_of(layer).items():
            running.count, running.mean, running.var = state[what]
        if "discounted_reward" in state:
            layer.discounted_reward = state["discounted_reward"]


@contextlib.contextmanager
def keeping_returns(env: VectorEnv, rows: np.ndarray) -> Iterator[None]:
    """Keep the discounted returns of ``rows``. The vector NormalizeReward clears all on a reset of any."""
    layers = [layer for layer in layers_of(env) if "accumulated_reward" in vars(layer)]
    kept = [layer.accumulated_reward[rows] for layer in layers]
    yield
    for layer, returns in zip(layers, kept, strict=True):
        layer.accumulated_reward[rows] = returns


def _statistics_of(layer: Any) -> dict[str, Any]:
    found = {what: getattr(layer, name, None) for what, name in _ATTRIBUTES.items()}
    return {
        what: running
        for what, running in found.items()
        if hasattr(running, "var") and hasattr(running, "count")
    }
