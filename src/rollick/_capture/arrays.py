"""A recording that is called with NumPy arrays, for acting."""

import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollick._capture import trees
from rollick._capture.attempt import record, search_from, watch_over
from rollick._capture.guards import CheckSchedule, Guards, ambient_state
from rollick._capture.record import NotRecordable
from rollick._capture.recording import Recording
from rollick._capture.replay import Replay
from rollick._capture.report import Report
from rollick._capture.tape import Arena
from rollick._capture.trees import Call, Given
from rollick._capture.views import View
from rollick._core.compat.dispatch import bump_versions


class OnArrays:
    """A captured function that takes NumPy arrays of fixed shapes, and returns a tuple of new arrays.

    `Captured.on_arrays` makes one. It runs without gradients, and serves one thread at a time. A call checks
    shapes and dtypes, and records again if a tensor has moved in memory. If other code may have changed the
    function's modules in any other way, call `is_current` before the next call.
    """

    def __init__(self, function: Callable[..., Any], arrays: Sequence[np.ndarray]) -> None:
        """Raise NotRecordable, with nothing changed, if the function cannot be recorded."""
        self._function = function
        self._inputs = [np.array(array, order="C") for array in arrays]
        try:
            self._call = Call(tuple(map(torch.from_numpy, self._inputs)), {})
        except (TypeError, ValueError) as error:
            raise NotRecordable("torch has no dtype for one of the arrays") from error
        if search_from(function, self._call).has_lazy_modules:
            raise NotRecordable("it has layers whose size is not known yet")
        self._build_replay()

    def _build_replay(self) -> None:
        started = time.perf_counter()
        recording = self._record()
        self._schedule = CheckSchedule(time.perf_counter() - started)
        recording = self._record() if recording.left_tensors else recording  # now with its caches made
        watch = watch_over(self._function, self._call, recording, set())
        self._replay = replay = Replay(recording, Arena())
        self._outputs = self._bind_outputs(recording)
        replay.begin(self._call.leaves)
        self._run, self._written = replay.tape.run, recording.written
        self._has_effects = bool(recording.written or replay.written_arguments or recording.live)
        with torch.no_grad():
            self._state = ambient_state()
        # Set last, so that the next call records again if this recording has failed.
        self._guards = Guards(recording, self._call.leaves, watch)

    def __call__(self, *arrays: np.ndarray) -> tuple[Any, ...]:
        for own, array in zip(self._inputs, arrays, strict=True):
            if array.shape != own.shape or array.dtype != own.dtype:
                raise ValueError(
                    f"This function was bound to a {own.dtype} array of shape {own.shape}, "
                    f"but was given {array.dtype} {array.shape}."
                )
            own[...] = array
        if not self._guards.are_addresses_valid():
            self._build_replay()
        if self._has_effects:
            self._run_with_effects(arrays)
        else:
            self._run()
        return tuple([None if output is None else output.copy() for output in self._outputs])

    def is_current(self) -> bool:
        """Return whether a call still does what the function would. If not, call `Captured.on_arrays` again."""
        with torch.no_grad() if torch.is_grad_enabled() else nullcontext():
            if ambient_state() != self._state or not (
                self._guards.memory_stands() and self._guards.watch.stands()
            ):
                return False
        try:
            return not self._schedule.is_due() or self._replay.recording.difference(self._record()) is None
        except Exception:  # the last inputs may be ones that the function refuses
            return False

    def report(self) -> Report:
        """Return how much of the function runs as native code."""
        return self._replay.report()

    def _record(self) -> Recording:
        with torch.no_grad():
            recording = record(self._function, self._call, devices=(), strict=True)
        assert isinstance(recording, Recording)
        return recording

    def _bind_outputs(self, recording: Recording) -> list[np.ndarray | None]:
        tape, arrays = self._replay.tape, {}
        for view, result in tape.results.items():
            tensor = torch.zeros(view.shape, dtype=view.dtype, device="cpu")
            tape.hold(tape.slots[result.buffer], tensor)
            arrays[view] = tensor
        leaves = [
            arrays[x] if isinstance(x, View) else self._call.given(x) if isinstance(x, Given) else x
            for x in recording.outputs
        ]
        result, _ = trees.build(recording.outline, iter(leaves))
        results: Any = result if isinstance(result, tuple | list) else [result]
        if not all(
            each is None or (isinstance(each, Tensor) and each.dtype is not torch.bfloat16)
            for each in results
        ):
            raise NotRecordable("it returns something that is no array")
        return [None if each is None else each.numpy() for each in results]

    def _run_with_effects(self, arrays: Sequence[np.ndarray]) -> None:
        self._replay.read_live_numbers()
        self._run()
        bump_versions(self._written)
        for position in self._replay.written_arguments:
            arrays[position][...] = self._inputs[position]
