"""A rollout of one episode for each row, which lasts until the longest has ended."""

import torch

from rollick._core import arrays
from rollick._core.compat.tensordict import Values
from rollick._core.keys import join, path_of
from rollick._core.layout import Frame, Layout


class FirstEpisodes:
    """Notes when each row first ends. The loop resets that row and goes on, and `padded` hides those steps."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._seen = {group.done: layout.cleared_flags[group.done] for group in layout.reset_groups}

    def have_ended(self, after: Frame) -> bool:
        """Take account of a step's result, and tell whether every row has ended by now."""
        self._seen = {key: seen | after[key] for key, seen in self._seen.items()}
        return all(map(arrays.all_true, self._seen.values()))

    def padded(self, columns: Values) -> Values:
        """Return the steps with each row standing still after its end, with no reward, and a mask of the real ones."""
        layout, time = self._layout, len(self._layout.batch_size)
        flags = [columns[join("next", key)].flatten(time + 1) for key in self._seen]
        has_ended = (torch.cat(flags, -1).cumsum(time) > 0).all(-1)
        steps = torch.arange(has_ended.shape[time], device=has_ended.device)
        last = (~has_ended).sum(time, keepdim=True)
        is_real = steps <= last
        first_rows = torch.arange(last.numel(), device=last.device).reshape(last.shape) * len(steps)
        sources = first_rows + torch.minimum(steps, last)
        held = {
            key: column.reshape(sources.numel(), *column.shape[time + 1 :])[arrays.like(sources, column)]
            for key, column in columns.items()
        }
        for key, column in held.items():
            path = path_of(key)
            if path[0] == "next" and join(path[1:]) in layout.rewards:
                held[key] = arrays.where(is_real, column, torch.zeros_like(column))
            elif join("next", key) in held and key not in layout.actions:
                held[key] = arrays.where(is_real, column, held[join("next", key)])
        return held | {("collector", "mask"): is_real} if time else held
