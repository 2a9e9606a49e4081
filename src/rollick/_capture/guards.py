"""When a recording may stand for a call."""

import time
from typing import Any

import torch
from torch import Tensor

from rollick._capture.recording import Recording
from rollick._capture.watch import Watch
from rollick._core.compat.dispatch import layout_guard
from rollick._core.exploration import exploration_type


def ambient_state() -> tuple[Any, ...]:
    """Return the switches outside any module that decide what a function computes."""
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"),
        torch.get_default_dtype(),
        torch.get_num_threads(),
        exploration_type(),
    )


class Guards:
    """What a recording relies on, besides the outline of the arguments and the ambient state."""

    def __init__(self, recording: Recording, leaves: list[Any], watch: Watch) -> None:
        self.watch = watch
        self._positions = [position for position, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        self._has_numbers = len(self._positions) < len(leaves)
        self._arguments_fit = layout_guard([leaves[position] for position in self._positions])
        self._pinned = [(position, repr(leaves[position])) for position in recording.pinned]
        # The tape writes to the gradients' tensors too, and users can reach those.
        self._outside = [*recording.outside, *recording.gradient_tensors.values()]
        self._outside_fits = layout_guard(self._outside)
        self._addresses = list(map(Tensor.data_ptr, self._outside))
        before = recording.gradients_before
        self._absent = [parameter for parameter, gradient, _ in before if gradient is None]
        self._present = [parameter for parameter, gradient, _ in before if gradient is not None]
        self._gradients_fit = layout_guard([gradient for _, gradient, _ in before if gradient is not None])

    def fit(self, leaves: list[Any]) -> bool:
        """Tell whether the arguments, and the gradients that the function would find, are as recorded."""
        tensors = [leaves[position] for position in self._positions] if self._has_numbers else leaves
        if not self._arguments_fit(*tensors):
            return False
        if self._pinned and any(repr(leaves[position]) != value for position, value in self._pinned):
            return False
        if self._absent and any(parameter.grad is not None for parameter in self._absent):
            return False
        return not self._present or self._gradients_fit(*[parameter.grad for parameter in self._present])

    def memory_stands(self) -> bool:
        """Tell whether the outside tensors are still where, and as, the tape knows them."""
        return self.are_addresses_valid() and self._outside_fits(*self._outside)

    def are_addresses_valid(self) -> bool:
        """Return whether each outside tensor still has the address that the tape reads and writes.

        No replay may skip this check: moving a tensor to shared memory frees its previous allocation.
        """
        return list(map(Tensor.data_ptr, self._outside)) == self._addresses


class CheckSchedule:
    """When to record again, to see that nothing frozen has changed.

    That is at calls 2, 4, 8 and so on, and whenever a hundred times as long has passed as a recording takes.
    """

    def __init__(self, seconds: float) -> None:
        self._calls, self._next = 1, 2
        self._interval = max(100 * seconds, 2.0)
        self._deadline = time.monotonic() + self._interval

    def is_due(self, factor: int = 2) -> bool:
        """Count a call. After a check, the count must grow by ``factor`` for the next."""
        self._calls += 1
        now = time.monotonic()
        if self._calls < self._next and now < self._deadline:
            return False
        self._next, self._deadline = factor * self._calls, now + self._interval
        return True
