"""Following parameters' ``grad`` attributes, which are Python state that most updates read and set."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


@dataclass(slots=True)
class Entry:
    parameter: Tensor
    before: Tensor | None
    stand_in: Tensor | None = None
    """What the function sees in place of ``before``, so that a replay can be given another tensor."""
    is_read: bool = False
    """Whether ``before`` made a difference, if only by being None."""
    is_replaced: bool = False

    @property
    def has_changed(self) -> bool:
        return self.is_replaced or self.parameter.grad is not (self.stand_in if self.is_read else self.before)


class GradientLog:
    """Knows each parameter's gradient as the call found it. ``stand_in_for`` makes an argument of a tensor."""

    def __init__(self, stand_in_for: Callable[[Tensor], Tensor]) -> None:
        self.entries: dict[int, Entry] = {}
        self._stand_in_for = stand_in_for
        self._backward_passes = 0

    def meet(self, parameter: Tensor) -> Entry:
        if id(parameter) not in self.entries:
            self.entries[id(parameter)] = Entry(parameter, parameter.grad)
            if self._backward_passes:
                self.read(parameter)
        return self.entries[id(parameter)]

    def read(self, parameter: Tensor) -> None:
        entry = self.meet(parameter)
        if not (entry.is_read or entry.is_replaced):
            entry.is_read = True
            if entry.before is not None:
                parameter.grad = entry.stand_in = self._stand_in_for(entry.before)

    def replace(self, parameter: Tensor) -> None:
        self.meet(parameter).is_replaced = True

    def begin_backward(self) -> None:
        """A backward pass adds to the gradients that it finds."""
        self._backward_passes += 1
        for entry in self.entries.values():
            self.read(entry.parameter)

    def end_backward(self) -> None:
        self._backward_passes -= 1

    def restore(self, *, all_of_them: bool) -> None:
        """Put back the gradients as they were found, or only those that have a stand-in in their place."""
        for entry in self.entries.values():
            if all_of_them or (entry.stand_in is not None and entry.parameter.grad is entry.stand_in):
                entry.parameter.grad = entry.before
