"""For `Captured.for_each`: taking a stacked argument apart, and stacking the results."""

from typing import Any

import torch
from torch import Tensor

from rollick._capture import trees
from rollick._capture.replay import Replay
from rollick._capture.trees import Fixed, Given, Opaque, Outline


class Items:
    """The items along the first dimension of a tensor, or of a container of tensors."""

    def __init__(self, stacked: Any) -> None:
        self._leaves: list[Any] = []
        outline = trees.flatten(stacked, self._leaves, [])
        opaque = [part.name for part in trees.parts(outline) if isinstance(part, Opaque)]
        counts = {len(leaf) if isinstance(leaf, Tensor) and leaf.ndim else None for leaf in self._leaves}
        if opaque or len(counts) != 1 or None in counts:
            found: Any = opaque or [
                list(leaf.shape) if isinstance(leaf, Tensor) else leaf for leaf in self._leaves
            ]
            raise ValueError(
                f"for_each takes tensors whose first dimensions are equal, but was given {found}."
            )
        self._outline = trees.unstacked(outline)
        self.strides = {position: x.stride(0) * x.itemsize for position, x in enumerate(self._leaves)}
        """The bytes from one item to the next, for each leaf."""

    def __len__(self) -> int:
        return len(self._leaves[0])

    def __getitem__(self, index: int) -> Any:
        return trees.build(self._outline, iter([leaf[index] for leaf in self._leaves]))


def can_repeat(replay: Replay, item: Any) -> bool:
    """Tell whether a replay leaves things so that it fits the next call too, with no Python between."""
    recording = replay.recording
    after = {id(parameter.value): view for parameter, view in recording.gradients_after}
    for parameter, gradient, buffer in recording.gradients_before:
        if id(parameter) in after and (
            buffer is not None or (gradient is None) != (after[id(parameter)] is None)
        ):
            return False
    containers: list[Any] = []
    trees.flatten(item, [], containers)
    result, changes = recording.outline[3]
    returned = recording.outputs[: sum(part in (Tensor, int, float) for part in trees.parts(result))]
    changes_shared = any(position >= len(containers) for position in changes[2])
    return not changes_shared and not any(isinstance(x, Given) for x in returned)


class Results:
    """Gathers the results of many calls."""

    def __init__(self) -> None:
        self._outline: Outline = None
        self._parts: list[list[Tensor]] = []
        self._count = 0

    def add_one(self, result: Any) -> None:
        leaves: list[Any] = []
        outline = trees.flatten(result, leaves, [])
        # A copy, since the next call may write to what this one returned.
        self._add(outline, [_tensor(leaf).detach().clone().unsqueeze(0) for leaf in leaves], 1)

    def add_many(self, outline: Outline, leaves: list[Any], count: int) -> None:
        """``outline`` and ``leaves`` are a recording's, in which the changes to the arguments follow the result."""
        outline = outline[3][0]
        leaves = leaves[: sum(part in (Tensor, int, float) for part in trees.parts(outline))]
        self._add(outline, [x if isinstance(x, Tensor) else _tensor(x).repeat(count) for x in leaves], count)

    def stacked(self) -> Any:
        leaves = self._parts[0] if len(self._parts) == 1 else map(torch.cat, zip(*self._parts, strict=True))
        return trees.build(trees.stacked(self._outline, self._count), iter(leaves))

    def _add(self, outline: Outline, leaves: list[Tensor], count: int) -> None:
        parts = list(trees.parts(outline)) if self._outline is None else []
        if any(isinstance(x, Opaque) or (isinstance(x, Fixed) and not x.is_plain_data) for x in parts):
            raise TypeError("Only tensors, numbers and containers of those can be stacked as results.")
        if self._outline is not None and outline != self._outline:
            raise ValueError(
                "The results of these calls cannot be stacked, since their keys or types differ."
            )
        self._outline = outline
        self._parts.append(leaves)
        self._count += count


def _tensor(leaf: Any) -> Tensor:
    return leaf if isinstance(leaf, Tensor) else torch.tensor(leaf)
