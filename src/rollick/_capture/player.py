"""What the CPU's tape and the CUDA graphs have in common."""

import ctypes
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from rollick._capture.recording import Operation, flat_outputs
from rollick._capture.views import View, replace_views
from rollick._core.compat.dispatch import bind

ABSOLUTE, ARENA = 0, 1  # the first two slots, which hold 0 and the arena's address


class Player:
    """Runs a recording as a list of parts. Before `run`, the caller gives it each argument and result with `hold`.

    Each buffer that differs from call to call has a *slot*, which holds its tensor and its address.
    """

    results: dict[View, View]
    """For each view that the function returns, the new buffer that it is copied to."""

    def __init__(self, passed: Iterable[int]) -> None:
        self.slots = {buffer: slot for slot, buffer in enumerate(passed, ARENA + 1)}
        self.table = (ctypes.c_int64 * (len(self.slots) + 2))()
        self.held: list[Any] = [None] * len(self.table)
        self.parts: list[Callable[..., Any]] = []
        self.on_tape = self.kernels = 0
        self.elsewhere: list[str] = []

    def reserve(self) -> None:
        """Make sure of the memory that a run needs."""

    def hold(self, slot: int, tensor: Tensor) -> None:
        self.held[slot], self.table[slot] = tensor, tensor.data_ptr()

    def let_go(self) -> None:
        self.held[:] = [None] * len(self.held)

    def run(self) -> None:
        for part in self.parts:
            part()

    def run_many(self, times: int, strides: dict[int, int]) -> None:
        """Run ``times`` times, and after each move the slots in ``strides`` on by so many bytes."""
        for _ in range(times):
            self.run()
            for slot, stride in strides.items():
                self.table[slot] += stride

    def in_slot(self, view: View) -> Tensor:
        """Return a view of the buffer at its slot's present address."""
        slot = self.slots[view.buffer]
        held = self.held[slot]
        if not view.size:  # its address is null
            return held.new_empty(view.shape, dtype=view.dtype)
        shift = self.table[slot] - held.untyped_storage().data_ptr()
        if held.dtype is view.dtype:
            return held.as_strided(view.shape, view.strides, view.offset + shift // held.itemsize)
        return view.on(held.untyped_storage(), shift)


def run_in_torch(
    operation: Operation, tensor_of: Callable[[View], Tensor], ready: dict[str, Any]
) -> list[tuple[View, Tensor]]:
    """Run an operation, some of whose arguments are ``ready``, and return its outputs beside their views."""
    given = operation.arguments
    arguments = ready | {name: replace_views(given[name], tensor_of) for name in given.keys() - ready.keys()}
    # An LSTM returns what its backward pass needs only if gradients are on.
    with torch.set_grad_enabled(operation.with_grad):
        outputs = flat_outputs(bind(operation.operator, arguments)())
    pairs = [(view, x) for view, x in zip(operation.outputs, outputs, strict=True) if view is not None]
    for view, tensor in pairs:
        if tensor.shape != view.shape or tensor.dtype is not view.dtype:
            raise RuntimeError(
                f"{operation.operator} returned {tensor.dtype} {list(tensor.shape)}, but {view.dtype} "
                f"{list(view.shape)} when it was recorded. Keep it out of the captured function."
            )
    return pairs


def copy_with_strides(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
