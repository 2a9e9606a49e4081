"""Putting whole episodes together from batches that cut them."""

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rollick._core.keys import path_of

TRAJECTORY_IDS = ("collector", "traj_ids")


class WholeEpisodes:
    """Holds steps until their episode has ended. Each of ``workers`` gives its ids another remainder."""

    def __init__(self, workers: int = 1) -> None:
        self.ended: list[TensorDictBase] = []
        self._open: dict[int, list[TensorDictBase]] = {}
        self._workers = workers

    def add(self, batch: TensorDictBase) -> None:
        """Take a batch, in which time is the last dimension."""
        steps = batch.reshape(-1)
        numbers, lengths = steps.get(TRAJECTORY_IDS).unique_consecutive(return_counts=True)
        present = numbers.tolist()
        # An episode that its worker did not go on with was cut by a reset or a fault, and will never end.
        senders = {number % self._workers for number in present}
        for number in self._open.keys() - present:
            if number % self._workers in senders:
                del self._open[number]
        ends = endings_of(steps)[lengths.cumsum(0) - 1].tolist()
        for number, part, has_ended in zip(present, steps.split(lengths.tolist()), ends, strict=True):
            self._open.setdefault(number, []).append(part)
            if has_ended:
                self.ended.append(joined(self._open.pop(number)))

    def take(self, count: int) -> list[TensorDictBase]:
        """Remove and return the episodes that have waited longest. Those of one batch come row by row."""
        taken, self.ended = self.ended[:count], self.ended[count:]
        return taken

    def state_dict(self) -> dict[str, Any]:
        return {
            "ended": list(self.ended),
            "open": {number: joined(parts) for number, parts in self._open.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.ended = [episode.clone() for episode in state["ended"]]
        self._open = {number: [steps] for number, steps in state["open"].items()}


def joined(parts: list[TensorDictBase], dim: int = 0) -> TensorDictBase:
    """Return a copy of the parts, one after another."""
    return torch.cat(parts, dim)


def endings_of(steps: TensorDictBase) -> Tensor:
    """Tell for each step whether its episode ends there, which the outermost done flags decide."""
    after = steps.get("next")
    paths = [path for key in after.keys(True, True) if (path := path_of(key))[-1] == "done"]
    depth = min(map(len, paths))
    flags = [after.get(path).reshape(*steps.batch_size, -1) for path in paths if len(path) == depth]
    return torch.cat(flags, -1).any(-1)
