"""The tape: a recording's kernels in native stretches, with the calls into torch and Python between them."""

import ctypes
import itertools
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollick._capture.assemble import arena_layout, rows_of, touched
from rollick._capture.fuse import fuse
from rollick._capture.lower import Lowered
from rollick._capture.native.library import library
from rollick._capture.player import ABSOLUTE, ARENA, Player, copy_with_strides, run_in_torch
from rollick._capture.recording import Operation, PythonCall, Recording
from rollick._capture.steps import Loop
from rollick._capture.views import Kind, View, replace_views, views_in
from rollick._core.compat.dispatch import bind

_LARGE = 2**23


class Arena:
    """Memory for temporaries, which the tapes of one function share since they never run at once."""

    def __init__(self) -> None:
        self.storage = torch.UntypedStorage(0, device="cpu")

    def address(self, size: int) -> int:
        if self.storage.nbytes() < size:
            self.release()
            if size > _LARGE and sys.platform == "linux":
                # glibc keeps what the recording's plain run freed, and the arena would come on top of that.
                getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
            self.storage.resize_(size)
        return self.storage.data_ptr()

    def release(self) -> None:
        self.storage.resize_(0)


class Tape(Player):
    """A row of the tape is a kernel's address, and then a slot and an offset for each operand."""

    def __init__(self, recording: Recording, arena: Arena, python_call: Callable[[PythonCall], None]) -> None:
        lowered = Lowered(recording)
        steps, self._buffers = fuse(lowered.tape), lowered.tape.buffers
        super().__init__(
            x for x, buffer in enumerate(self._buffers) if buffer.kind in (Kind.ARGUMENT, Kind.FRESH)
        )
        self.results, self.on_tape, self._arena = lowered.results, lowered.on_tape, arena
        uses = list(map(touched, steps))
        self._offsets, self._size = arena_layout(uses, self._buffers)
        self.reserve()
        # What torch returns is freed after its last use, as it is in a plain call.
        last_use = {view.buffer: time for time, views in enumerate(uses) for view in views}
        made = {
            view.buffer for step in steps if isinstance(step, Operation) for view in views_in(step.outputs)
        }
        start = 0
        for stop, step in enumerate(steps, 1):
            if isinstance(step, PythonCall):
                self.parts.append(partial(python_call, step))
                self.elsewhere.append(step.name)
            elif isinstance(step, Operation):
                self.parts.append(self._in_torch(step))
                self.elsewhere.append(step.name)
            elif stop < len(steps) and isinstance(steps[stop], Loop):
                continue
            else:
                self.parts.append(self._stretch(steps[start:stop]))
            if done := [self.slots[x] for x in made if x in self.slots and start <= last_use[x] < stop]:
                self.parts.append(partial(self._drop, done))
            start = stop

    def reserve(self) -> None:
        self.table[ARENA] = self._arena.address(self._size)

    def run_many(self, times: int, strides: dict[int, int]) -> None:
        if self.elsewhere or not self.parts:
            super().run_many(times, strides)
        else:
            self.parts[0](times, type(self.table)(*[strides.get(slot, 0) for slot in range(len(self.table))]))

    def _stretch(self, loops: list[Any]) -> Callable[..., None]:
        calls = [(loop, *row) for loop in loops for row in rows_of(loop)]
        addresses = library().addresses([kernel for _, kernel, _ in calls])
        words: list[int] = []
        errors = {}
        for (loop, _, views), address in zip(calls, addresses, strict=True):
            errors[len(words)] = loop.error
            words += [address, *itertools.chain.from_iterable(map(self._place, views))]
        self.kernels += len(calls)
        rows = np.array(words, np.int64)
        start, end, table = rows.ctypes.data, rows.ctypes.data + rows.nbytes, ctypes.addressof(self.table)
        play, size = library().play, len(self.table)

        def stretch(times: int = 1, steps: Any = None) -> None:
            failed = play(start, end, table, steps, size, times)
            if failed:
                error, message = errors[(failed - start) // rows.itemsize]  # this also keeps the rows alive
                raise error(message)

        return stretch

    def _place(self, view: View | None) -> tuple[int, int]:
        if view is None:
            return ABSOLUTE, 0
        storage = self._buffers[view.buffer].storage
        if storage is not None:
            if view.end > storage.nbytes():
                raise RuntimeError("A tensor that the captured function uses is larger than its storage.")
            return ABSOLUTE, storage.data_ptr() + view.start
        if view.buffer in self.slots:
            return self.slots[view.buffer], view.start
        return ARENA, self._offsets[view.buffer] + view.start

    def _tensor(self, view: View) -> Tensor:
        storage = self._buffers[view.buffer].storage
        if storage is not None:
            return view.on(storage)
        if view.buffer in self.slots:
            return self.in_slot(view)
        return view.on(self._arena.storage, self._offsets[view.buffer])

    def _in_torch(self, operation: Operation) -> Callable[[], None]:
        ready = {  # the tensors that stay where they are
            name: replace_views(value, self._tensor)
            for name, value in operation.arguments.items()
            if not any(view.buffer in self.slots for view in views_in(value))
        }
        if len(ready) == len(operation.arguments) and not any(operation.outputs):
            return bind(operation.operator, ready)

        def call() -> None:
            for view, tensor in run_in_torch(operation, self._tensor, ready):
                if view.buffer not in self.slots:
                    self._tensor(view).copy_(tensor)
                elif tensor.stride() == view.strides:
                    self.hold(self.slots[view.buffer], tensor)
                else:
                    self.hold(self.slots[view.buffer], copy_with_strides(tensor, view.strides))

        return call

    def _drop(self, slots: list[int]) -> None:
        for slot in slots:
            self.held[slot] = None
