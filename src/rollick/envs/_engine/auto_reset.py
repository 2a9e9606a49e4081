"""The layer that turns an env that resets itself into one that waits to be reset."""

from dataclasses import dataclass, field
from typing import Any

import torch

from rollick._core import arrays
from rollick._core.layout import Frame, Layout
from rollick.envs._engine.stepper import Stepper


@dataclass
class AutoReset:
    """Holds each finished row's first observation until that row's reset is asked for.

    Any other reset, such as after a `StepCounter` truncation or a new seed, reaches the env.
    """

    replace: bool = True
    fill_float: float = float("nan")
    fill_int: int = -1
    fill_bool: bool = False
    held: Frame = field(default_factory=dict)
    """The last step, if rows ended in it, with ``_reset`` masks for the rows that still wait."""

    def wrap(self, below: Stepper) -> Stepper:
        """Return ``below`` with the usual convention."""
        layout = below.layout
        groups = layout.reset_groups
        unmarked = {group.placeholder: layout.cleared_flags[group.done] for group in groups}

        def step(frame: Frame) -> Frame:
            after = below.step(frame)
            if not any(arrays.any_true(after[group.done]) for group in groups):
                self.held = {}
                return {**after, **unmarked}
            self.held = {**after, **{group.reset: after[group.done] for group in groups}}
            after = {**after, **{group.placeholder: after[group.done] for group in groups}}
            if self.replace:
                for key, leaf in layout.observations.items():
                    filled = arrays.full_like(after[key], self._fill(leaf.dtype))
                    after[key] = arrays.where(layout.reset_mask(self.held, key), filled, after[key])
            return after

        def reset(request: Frame | None, **kwargs: Any) -> Frame:
            if not self.held or kwargs:
                self._release(_asked(request, layout))
                return below.reset(request, **kwargs)
            held, asked = self.held, _asked(request, layout)
            self._release(asked)
            kept = {*layout.observations, *layout.states, *(request or ())} - {
                *layout.rewards,
                *layout.actions,
            }
            fresh = {key: value for key, value in held.items() if key in kept and key not in asked}
            fresh = {**fresh, **layout.cleared_flags}
            real = {key: mask & ~held[key] for key, mask in asked.items()}
            if not any(map(arrays.any_true, real.values())):
                return fresh
            real_request = {**(request or {}), **fresh, **_with_inner_groups(real, layout)}
            return layout.restore(real_request, below.reset(real_request), fresh)

        return Stepper(layout, reset, step, below.actions_only)

    def _release(self, asked: Frame) -> None:
        waiting = {key: self.held[key] & ~mask for key, mask in asked.items() if key in self.held}
        self.held = {**self.held, **waiting} if any(map(arrays.any_true, waiting.values())) else {}

    def _fill(self, dtype: torch.dtype | None) -> float | None:
        if dtype is None:
            return None
        if dtype == torch.bool:
            return self.fill_bool
        if dtype.is_floating_point:
            return self.fill_float
        return self.fill_int if dtype.is_signed else max(self.fill_int, 0)


def _asked(request: Frame | None, layout: Layout) -> Frame:
    masks: Frame = {}
    for group in layout.reset_groups:
        mask = layout.reset_mask(request, group.done)
        masks[group.reset] = ~layout.cleared_flags[group.done] if mask is None else mask
    return masks


def _with_inner_groups(masks: Frame, layout: Layout) -> Frame:
    cleared = layout.cleared_flags
    return {
        group.reset: arrays.where(
            layout.reset_mask(masks, group.done), ~cleared[group.done], cleared[group.done]
        )
        for group in layout.done_groups
    }
