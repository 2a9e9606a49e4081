"""Users' TensorDict methods as a stepper, with their results checked against the specs."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from rollick._core import arrays
from rollick._core.arrays import Array
from rollick._core.errors import SpecError
from rollick._core.keys import Key
from rollick._core.layout import Frame, Layout


def hooked_reset(
    hook: Callable[..., Any], layout: Layout, owner: str, allow_done: bool
) -> Callable[..., Frame]:
    """Return a stepper's ``reset`` that calls an env's ``_reset`` on a copy."""

    def reset(request: Frame | None, **kwargs: Any) -> Frame:
        result = hook(None if request is None else layout.tensordict_of(request), **kwargs)
        fresh = _checked(
            frame_from(result, layout, f"{owner}._reset"), request or {}, layout, f"{owner}._reset"
        )
        for key in [*layout.rewards, *(group.reset for group in layout.done_groups)]:
            fresh.pop(key, None)
        for group in () if allow_done else layout.reset_groups:
            mask = layout.reset_mask(request, group.done)
            if arrays.any_true(fresh[group.done] if mask is None else fresh[group.done] & mask):
                raise RuntimeError(
                    f"{owner}._reset returned {group.done!r} true. Start episodes that are not over, "
                    "or pass allow_done_after_reset=True to EnvBase."
                )
        return fresh

    return reset


def hooked_step(hook: Callable[..., Any], layout: Layout, owner: str) -> Callable[[Frame], Frame]:
    """Return a stepper's ``step`` that calls an env's ``_step`` on a copy."""
    source = f"{owner}._step"

    def step(frame: Frame) -> Frame:
        after = frame_from(hook(layout.tensordict_of(frame)), layout, source)
        nested = after.pop("next", None)
        if nested is not None and "next" not in frame:  # the hook wrote its results under "next"
            after = nested
        kept = {key: frame[key] for key in layout.states if key in frame and key in layout.observations}
        return _checked(after, kept, layout, source)

    return step


def frame_from(result: object, layout: Layout, source: str) -> Frame:
    """Return a copy of what a user's method returned."""
    if isinstance(result, dict):
        result = TensorDict(result, layout.batch_size)
    if not isinstance(result, TensorDictBase):
        raise TypeError(f"{source} returned {type(result).__name__}. Return a TensorDict.")
    return layout.frame_of(result)


def complete_flags(frame: Frame, layout: Layout, source: str) -> None:
    """Fill in the done flags that ``frame`` lacks, in place, so that ``done = terminated | truncated``."""
    cleared = layout.cleared_flags
    for group in layout.done_groups:
        done, terminated, truncated = (
            _flag(frame, key, group.shape, source) for key in (group.done, group.terminated, group.truncated)
        )
        if terminated is None:
            terminated = (
                cleared[group.done] if done is None else done if truncated is None else done & ~truncated
            )
        elif done is not None and group.truncated in cleared:  # an ending that is no termination
            truncated = done & ~terminated if truncated is None else truncated | (done & ~terminated)
        ended = terminated if truncated is None else terminated | truncated
        frame[group.done] = ended if done is None or done is ended else done | ended
        frame[group.terminated] = terminated
        if truncated is not None:
            frame[group.truncated] = truncated
    for key, flag in cleared.items():
        frame.setdefault(key, flag)


def _flag(frame: Frame, key: Key, shape: tuple[int, ...], source: str) -> Array | None:
    flag = frame.get(key)
    if flag is not None and flag.shape != shape:
        flag = _reshaped(flag, key, shape, source)
    return flag if flag is None or flag.dtype is torch.bool else arrays.cast(flag, torch.bool)


def _checked(frame: Frame, fallback: Frame, layout: Layout, source: str) -> Frame:
    complete_flags(frame, layout, source)
    for key in layout.observations:
        if key not in frame:
            if key not in fallback:
                raise SpecError(
                    f"{source} returned the keys {list(frame)}, without {key!r}. "
                    "Return it, or take it out of observation_spec."
                )
            frame[key] = fallback[key]
    for key, value in frame.items():
        leaf = layout.leaves.get(key)
        if leaf is None:
            continue
        if (leaf.dtype is None) != (isinstance(value, np.ndarray) and value.dtype.hasobject):
            kinds = ("a tensor", "NonTensor") if leaf.dtype is None else ("a Python object", leaf.dtype)
            raise SpecError(
                f"{source} returned {kinds[0]} for {key!r}, whose spec is {kinds[1]}. Change one."
            )
        if value.shape != leaf.shape:
            if leaf.dtype is not None and key not in layout.rewards:
                raise _wrong_shape(value, key, leaf.shape, source)
            frame[key] = _reshaped(value, key, leaf.shape, source)
    return frame


def _reshaped(value: Array, key: Key, shape: tuple[int, ...], source: str) -> Array:
    """Mend a shape that differs only in dimensions of length 1, such as a reward's last."""
    if [n for n in value.shape if n != 1] != [n for n in shape if n != 1]:
        raise _wrong_shape(value, key, shape, source)
    return value.reshape(shape)


def _wrong_shape(value: Array, key: Key, shape: tuple[int, ...], source: str) -> SpecError:
    return SpecError(
        f"{source} returned {key!r} with the shape {tuple(value.shape)}, but its spec has {shape}. "
        "Change the value or the spec."
    )
