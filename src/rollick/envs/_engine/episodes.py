"""What happens between steps, above every layer: carrying values on, and resetting some rows."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from rollick._core import arrays
from rollick._core.arrays import Array
from rollick._core.errors import SpecError
from rollick._core.keys import Key, is_within, path_of
from rollick._core.layout import Frame, Layout, nest_next, unnest_next
from rollick.envs._engine.stepper import EpisodesLost, Stepper


class Episodes:
    """The top of an env's layers. `latest` has the current value of each key, for partial resets."""

    def __init__(self, stepper: Stepper) -> None:
        self.stepper = stepper
        self.layout = stepper.layout
        self.latest: Frame = {}
        self.ended = _ending_test(self.layout)
        self._memory_keys: list[Key] = []
        self._left_behind: tuple[tuple[Key | None, ...], list[Key]] = (), []  # the latest question and answer

    def reset(self, given: Frame | None = None, **kwargs: Any) -> Frame:
        """Reset the rows that the masks in ``given`` mark, or all rows, and return every row's values."""
        masks = {key: mask for key, mask in (given or {}).items() if path_of(key)[-1] == "_reset"}
        current = {key: value for key, value in (given or {}).items() if key not in masks and key != "next"}
        masks = self._checked(masks)
        if masks and self.latest:
            fresh = self._reset_rows({**self.latest, **current}, masks, kwargs)
        else:
            fresh = self.stepper.reset(None if given is None else current, **kwargs)
        self.latest = fresh
        return fresh

    def restart(self, frame: Frame) -> Frame:
        """Return ``frame`` with a new episode in each row that has ended."""
        if not self.ended(frame):
            return frame
        masks = {group.reset: frame[group.done] for group in self.layout.reset_groups}
        return {**frame, **self._reset_rows(frame, masks, {})}

    def step(self, frame: Frame) -> tuple[Frame, Frame]:
        """Take one checked step. Return its root, which is ``frame`` unless a worker was lost, and its result."""
        check_actions(frame, self.layout)
        try:
            after = self.stepper.step(frame)
        except EpisodesLost as lost:
            start = {key: value for key, value in frame.items() if key != "next"}
            frame, after, _ = self.recover(lost, start, frame, partial(operator.or_, frame))
        if "next" in frame:
            after = {**frame["next"], **after}
        self.latest = {**self.latest, **{key: value for key, value in after.items() if key in self.latest}}
        return frame, after

    def recover(
        self, lost: EpisodesLost, start: Frame, frame: Frame, act: Callable[[Frame], Frame]
    ) -> tuple[Frame, Frame, Array]:
        """Take the step that ``act`` made ``frame`` for, with new episodes in the lost rows.

        Returns its root, its result and those rows.
        """
        cleared, rows = self.layout.cleared_flags, lost.rows
        while True:
            masks = {
                g.reset: arrays.where(lost.rows, ~cleared[g.done], cleared[g.done])
                for g in self.layout.reset_groups
            }
            start = {**start, **self._reset_rows(start, masks, {})}
            kept = unnest_next(frame)
            frame = nest_next(
                {
                    key: arrays.where(lost.rows, value, kept[key])
                    for key, value in unnest_next(act(start)).items()
                }
            )
            try:
                return frame, self.stepper.step(frame), rows
            except EpisodesLost as again:
                lost, rows = again, rows | again.rows

    def left_behind(self, frame: Frame, after: Frame) -> list[Key]:
        """Return the keys of a step that do not go on to the root of the next.

        Observations, state, done flags, what the policy left under ``"next"`` and any key that the root
        already has go on. Rewards, actions that no layer repeats, and other extras stay.
        """
        layout, keys = self.layout, (*frame, None, *frame.get("next", ()), None, *after)
        if keys == self._left_behind[0]:
            return self._left_behind[1]
        self._memory_keys = [key for key in frame.get("next", ()) if key not in layout.leaves]
        carried = {*layout.observations, *layout.states, *layout.flags, *frame, *self._memory_keys}
        carried -= {*layout.rewards, *layout.placeholders, "next"}
        carried -= {key for key in layout.actions if key not in after}
        self._left_behind = keys, [key for key in {**frame, **after} if key not in carried]
        return self._left_behind[1]

    def _reset_rows(self, current: Frame, masks: Frame, kwargs: dict[str, Any]) -> Frame:
        layout = self.layout
        if len(layout.done_groups) > 1:
            masks = self._for_every_group(masks)
        request = {**current, **masks}
        if not any(map(arrays.any_true, masks.values())):
            return {key: current[key] for key in self.latest if key not in layout.actions}
        fresh = self.stepper.reset(request, **kwargs)
        for key in self._memory_keys:
            if key in current and key not in fresh:
                fresh = {**fresh, key: arrays.zeros_like(current[key])}
        return fresh if all(map(arrays.all_true, masks.values())) else layout.restore(request, fresh, current)

    def _for_every_group(self, masks: Frame) -> Frame:
        """Give each done group a mask: that of the outermost group around it that has one."""
        layout = self.layout
        complete = {}
        for group in layout.done_groups:
            cleared = layout.cleared_flags[group.done]
            rulers = [
                g.reset for g in layout.done_groups if g.reset in masks and is_within(group.path, g.path)
            ]
            complete[group.reset] = arrays.where(masks[rulers[0]], ~cleared, cleared) if rulers else cleared
        return complete

    def _checked(self, masks: Frame) -> Frame:
        shapes = {group.reset: group.shape for group in self.layout.done_groups}
        checked = {}
        for key, mask in masks.items():
            if key == "_reset" and key not in shapes:  # rules over the groups below it
                for group in self.layout.done_groups:
                    cleared = self.layout.cleared_flags[group.done]
                    checked[group.reset] = arrays.where(arrays.cast(mask, torch.bool), ~cleared, cleared)
                continue
            if key not in shapes:
                raise KeyError(f"{key!r} is beside no done flag. This env's reset masks are {list(shapes)}.")
            if tuple(mask.shape) not in (shapes[key], shapes[key][:-1]):
                raise ValueError(
                    f"{key!r} has the shape {tuple(mask.shape)}. Give it {shapes[key]}, like done."
                )
            checked.setdefault(key, arrays.cast(mask, torch.bool).reshape(shapes[key]))
        return checked


def carry(frame: Frame, after: Frame, left_behind: list[Key]) -> Frame:
    """Return the root of the next step."""
    following = {**frame, **after}
    for key in left_behind:
        following.pop(key, None)
    return following


def check_actions(frame: Frame, layout: Layout) -> None:
    """Raise unless ``frame`` has each action, in its spec's shape and sort of number."""
    for key, leaf in layout.actions.items():
        action = frame.get(key)
        if action is None:
            raise KeyError(
                f"The action {key!r} is missing; the step has {list(frame)}. Have the policy write it."
            )
        if leaf.dtype is None:
            continue
        if action.dtype == object:
            raise SpecError(f"The action {key!r} is a Python object. Give a tensor of {leaf.dtype}.")
        if action.shape != leaf.shape:
            raise SpecError(
                f"The action {key!r} has the shape {tuple(action.shape)}, but its spec has {leaf.shape}. "
                "Give it the shape of env.action_spec.rand()."
            )
        is_float = (
            action.is_floating_point() if isinstance(action, torch.Tensor) else action.dtype.kind == "f"
        )
        if is_float and not leaf.dtype.is_floating_point and not arrays.all_true(action == action.round()):
            raise SpecError(
                f"The action {key!r} has the dtype {action.dtype} and fractional values, but its spec is "
                f"{leaf.dtype}. Give whole numbers, as env.action_spec.rand() does."
            )


def _ending_test(layout: Layout) -> Callable[[Frame], bool]:
    keys = [group.done for group in layout.reset_groups]
    if len(keys) == 1:
        key = keys[0]
        return lambda frame: arrays.any_true(frame[key])
    return lambda frame: any(arrays.any_true(frame[key]) for key in keys)
