"""A short run of an env, held against its specs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from tensordict import TensorDictBase

from rollick._core import arrays
from rollick._core.errors import SpecError
from rollick._core.keys import Key, join, path_of
from rollick._core.layout import Frame, Layout
from rollick.envs._engine.episodes import carry
from rollick.envs._engine.spec_set import SpecSet

if TYPE_CHECKING:
    from rollick.envs.base import EnvBase


class SpecMismatch(SpecError, AssertionError):
    """An env's values contradict its specs."""


def check_env_specs(
    env: EnvBase,
    return_contiguous: bool | None = None,
    check_dtype: bool = True,
    seed: int | None = None,
    tensordict: TensorDictBase | None = None,
    break_when_any_done: bool | str | None = None,
    *,
    steps: int = 3,
) -> None:
    """Take a few random steps, and raise `AssertionError` if a key, shape, dtype or value contradicts a spec.

    Args:
        env: The env to check. It is reset and stepped.
        return_contiguous: Accepted for TorchRL's sake, and ignored.
        check_dtype: Whether each value must have its spec's dtype.
        seed: If given, the env is seeded with it first, and torch's global generator is left as it was.
        tensordict: The input of the first reset.
        break_when_any_done: If True, stop when an episode ends. By default the reset that follows is checked too.
        steps: How many steps to take.

    Example:
        >>> from rollick.data import Bounded, Composite
        >>> from rollick.envs import GymEnv, check_env_specs
        >>> env = GymEnv("Pendulum-v1")
        >>> check_env_specs(env)
        >>> env.observation_spec = Composite(observation=Bounded(10, 20, (3,)))
        >>> try:
        ...     check_env_specs(env)
        ... except AssertionError as error:
        ...     print(error)
        key 'observation': expected a value in Bounded(...), but reset gave tensor(...).
    """
    with torch.random.fork_rng(devices=[], enabled=seed is not None):
        if seed is not None:
            env.set_seed(seed)
        check_steps(env, steps, tensordict, check_dtype=check_dtype, stop=break_when_any_done is True)


def check_steps(
    env: EnvBase,
    steps: int,
    tensordict: TensorDictBase | None = None,
    *,
    check_dtype: bool = True,
    check_finite: bool = False,
    stop: bool = False,
) -> int:
    """Do the work of `check_env_specs`, and return on how many steps an episode ended.

    With ``check_finite``, a NaN or an infinity is a fault even where the spec allows one.
    """
    binding, endings = env._open(tensordict), 0
    try:
        for frame, group in _frames(env, tensordict, steps, stop):
            _compare(frame, binding.specs, binding.looped.layout, group, check_dtype, check_finite)
            endings += group == "next" and binding.looped.ended(frame)
    except SpecError as error:
        raise SpecMismatch(str(error)) from None
    return endings


def _frames(
    env: EnvBase, tensordict: TensorDictBase | None, steps: int, stop: bool
) -> Iterator[tuple[Frame, Key]]:
    """Yield what each reset gives, with the root's key, and what each random step gives, with ``"next"``."""
    binding = env._open(tensordict)
    episodes, layout = binding.looped, binding.looped.layout
    given = None if tensordict is None else layout.frame_of(tensordict)
    frame = episodes.reset(given)
    yield frame, ()
    frame = {**(given or {}), **frame}
    act = env._acting(binding, None, steps)
    for _ in range(steps):
        frame, after = episodes.step(act(frame))
        yield after, "next"
        frame = carry(frame, after, episodes.left_behind(frame, after))
        if episodes.ended(frame):
            if stop:
                return
            frame = episodes.restart(frame)
            yield {key: value for key, value in frame.items() if key in layout.leaves}, ()


def _compare(
    frame: Frame, specs: SpecSet, layout: Layout, group: Key, check_dtype: bool, check_finite: bool
) -> None:
    source = "step" if group else "reset"
    required = {**layout.observations, **layout.flags, **(layout.rewards if group else layout.states)}
    for key in required:
        if key not in frame:
            raise SpecMismatch(
                f"key {join(group, key)!r} is in the specs, but {source} gave only {list(frame)}."
            )
    has_placeholder = any(arrays.any_true(frame[key]) for key in layout.placeholders if key in frame)
    for key, value in frame.items():
        name, leaf = join(group, key), layout.leaves.get(key)
        if leaf is None:
            raise SpecMismatch(
                f"{source} gave the key {name!r}, which no spec has. "
                f"Add it to {'done' if path_of(key)[-1] == 'truncated' else 'observation'}_spec."
            )
        if leaf.dtype is None or key in layout.placeholders:
            continue
        tensor = arrays.to_tensor(value, layout.device)
        if tensor.shape != leaf.shape:
            raise SpecMismatch(
                f"key {name!r}: expected the shape {leaf.shape}, but {source} gave {tuple(tensor.shape)}."
            )
        if check_dtype and tensor.dtype != leaf.dtype:
            raise SpecMismatch(
                f"key {name!r}: expected the dtype {leaf.dtype}, but {source} gave {tensor.dtype}."
            )
        spec = specs.holding(key)[0][key]
        if has_placeholder or key in layout.actions:
            continue
        if check_finite and not tensor.isfinite().all():
            raise SpecMismatch(f"key {name!r}: expected finite numbers, but {source} gave {tensor}.")
        if not spec._holds(tensor.to(leaf.dtype)):
            raise SpecMismatch(f"key {name!r}: expected a value in {spec!r}, but {source} gave {tensor}.")
