"""The one rollout loop, under ``rollout`` and every collector."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from tensordict import TensorDict
from torch import Tensor

from rollick._core import arrays
from rollick._core.arrays import Array
from rollick._core.columns import StepColumns, chunk_length, one_step
from rollick._core.compat.devices import to_device
from rollick._core.compat.tensordict import Values, assemble
from rollick._core.keys import Key, join
from rollick._core.layout import Frame, Layout
from rollick.envs._engine.episodes import Episodes, carry, check_actions
from rollick.envs._engine.stepper import EpisodesLost


class Acting(Protocol):
    """Returns a new frame with actions in it."""

    with_gradients: Frame

    def __call__(self, frame: Frame) -> Frame: ...


@dataclass
class Rollout:
    """Consecutive steps as columns of shape ``[*batch, time, ...]``, and the frame that follows them."""

    columns: Values
    length: int
    following: Frame
    has_endings: bool
    lost_before: Array | None = None
    """The rows whose worker was lost before the first step, which is then a new episode's."""

    def tensordict(self, layout: Layout, device: torch.device | None) -> TensorDict:
        """Wrap the columns, which are on ``device``."""
        names: list[str | None] = [*[None] * len(layout.batch_size), "time"]
        return assemble(
            self.columns, (*layout.batch_size, self.length), device, layout.tensordict_groups, names
        )


def take_steps(
    episodes: Episodes,
    frame: Frame,
    act: Acting,
    count: int,
    device: torch.device | None,
    stop_when_done: bool = False,
    between: Callable[[Frame, Frame, Frame], Frame] | None = None,
    keep: frozenset[Key] | None = None,
    until: Callable[[Frame], bool] | None = None,
) -> Rollout:
    """Take ``count`` steps from ``frame``, resetting rows as they end. The last step's endings stay.

    ``between(frame, after, following)`` runs between two steps, and returns the frame to go on from.
    With ``keep``, only those keys are stored. With ``stop_when_done``, ``until(after)`` tells whether an ending
    is the one to stop at.
    """
    layout, step, ended = episodes.layout, episodes.stepper.step, episodes.ended
    roots: list[Frame] = []
    afters: list[Frame] = []
    stored: StepColumns | None = None
    cuts: dict[int, Array] = {}
    following, has_endings = episodes.restart(frame), False
    try:
        for remaining in range(count - 1, -1, -1):
            frame = act(following)
            is_first = remaining == count - 1
            if is_first:
                check_actions(frame, layout)
            try:
                after = step(frame)
            except EpisodesLost as lost:
                frame, after, cuts[count - 1 - remaining] = episodes.recover(lost, following, frame, act)
            if "next" in frame:
                after = {**frame["next"], **after}
            if is_first:
                left_behind = episodes.left_behind(frame, after)
                # Later steps have these at the root, so the first needs them too.
                late = [key for key in after if key not in frame and key not in left_behind]
                frame.update({key: arrays.zeros_like(after[key]) for key in late})
                if remaining:
                    stored = StepColumns(len(layout.batch_size), None if stop_when_done else count, keep)
                    chunk = chunk_length(after, layout.batch_size.numel())
            following = carry(frame, after, left_behind)
            frame.pop("next", None)
            roots.append({**frame, **act.with_gradients} if act.with_gradients else frame)
            afters.append(after)

            is_done = ended(after)
            has_endings |= is_done
            if not remaining or (is_done and stop_when_done and (until is None or until(after))):
                break
            if stored is not None and len(roots) == chunk:
                stored.extend(roots, afters)
                roots, afters = [], []
            if is_done:
                following = episodes.restart(following)
            if between is not None:
                following = between(frame, after, following)
    finally:
        episodes.latest = following
    if stored is None:
        columns = one_step(roots[0], after, len(layout.batch_size), keep)
    else:
        stored.extend(roots, afters)
        columns = stored.finish()
    if device is not None:
        columns = {
            key: to_device(value, device) if isinstance(value, Tensor) else value
            for key, value in columns.items()
        }
    for time, rows in cuts.items():
        if time:
            truncate(columns, layout, time - 1, torch.from_numpy(rows))
    return Rollout(columns, count - remaining, following, has_endings or bool(cuts), cuts.get(0))


def truncate(columns: Values, layout: Layout, time: int, rows: Array = slice(None)) -> None:
    """Mark one step of some rows as truncated, in place."""
    batch = (rows, *[slice(None)] * len(layout.batch_size))[: len(layout.batch_size)]
    for group in layout.done_groups:
        for key in (group.done, group.truncated):
            if join("next", key) in columns:
                columns[join("next", key)][(*batch, time)] = True
