"""`capture`, and the choice among a function's recordings."""

import functools
import threading
import time
import types
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, overload

import numpy as np
from torch import Tensor

from rollick._capture import stacking, trees
from rollick._capture.arrays import OnArrays
from rollick._capture.attempt import Refused, record, record_again, search_from, watch_over
from rollick._capture.guards import CheckSchedule, Guards, ambient_state
from rollick._capture.record import NotRecordable
from rollick._capture.recording import Recording
from rollick._capture.replay import Replay
from rollick._capture.report import Report
from rollick._capture.tape import Arena
from rollick._capture.trees import Call, Opaque
from rollick._capture.watch import Place
from rollick._core.compat.torch import is_tracing, may_use_numpy

MOST_RECORDINGS = 16
"""The one that was used longest ago makes way for a new one."""
_FREE_RECORDINGS, _CALLS_FOR_EACH = 32, 10
"""Past the first so many recordings, each must have been earned by so many calls."""
_IDLE_CHANGES = 3


@dataclass(eq=False)
class _Entry:
    key: Any
    guards: Guards
    replay: Replay
    schedule: CheckSchedule
    idle_changes: Counter[Place] = field(default_factory=Counter)
    """How often each Python value has changed with no effect. One that keeps doing so is no longer watched.

    A number that users' code reads is never counted: ``step % 100 == 0`` has no effect 99 times in a row.
    """


@dataclass
class _Ran:
    """The call has been made, plainly."""

    result: Any


class Captured:
    """A function that is recorded at its first call, and replayed from then on. `capture` makes one.

    Call it as you would the function. Arguments of another shape or dtype get a recording of their own.
    """

    def __init__(
        self, function: Callable[..., Any], *, strict: bool = False, cuda_graph: bool = False
    ) -> None:
        if not callable(function):
            raise TypeError(f"capture takes a function, not a {type(function).__name__}.")
        functools.update_wrapper(self, function, updated=())
        self.function, self.strict, self.cuda_graph = function, strict, cuda_graph
        self._name = getattr(function, "__qualname__", type(function).__name__)
        self._devices = ("cuda",) if cuda_graph else ()
        self._entries: list[_Entry] = []
        self._plain: dict[Any, str] = {}
        self._had_lazy_layers: set[Any] = set()
        self._used_once: dict[Any, _Entry] = {}
        self._reports: list[Report] = []
        self._calls = self._recordings = 0
        self._is_sealed = False
        """Set by a caller that never edits what the function uses. Only arguments and addresses are checked."""
        self._arena, self._lock = Arena(), threading.RLock()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            return self.function(*args, **kwargs)
        call = Call(args, kwargs)
        with self._lock:
            found = self._find(call, lambda: self.function(*args, **kwargs))
            return found.result if isinstance(found, _Ran) else found.replay(call)

    def for_each(self, stacked: Any, *shared: Any) -> Any:
        """Call the function on ``stacked[0]``, ``stacked[1]`` and so on, and return its results, stacked.

        This is quicker than a loop in Python, since the arguments are checked only once.

        Args:
            stacked: A tensor, or a container of tensors, with one item for each call along the first dimension.
                The number of items may change without a new recording.
            *shared: Further arguments, the same for each call.
        """
        items = stacking.Items(stacked)
        return self._many(len(items), lambda index: (items[index], *shared), items.strides)

    def repeat(self, times: int, *args: Any) -> Any:
        """Call the function ``times`` times with the same ``args``, and return its results, stacked."""
        return self._many(times, lambda _: args, None)

    def on_arrays(self, *arrays: np.ndarray) -> OnArrays | None:
        """Return the function as one from NumPy arrays to NumPy arrays, or None if it cannot be recorded.

        Args:
            *arrays: An example of each argument. Later calls must have the same shapes and dtypes. Recording
                with them changes no tensor and no generator.
        """
        try:
            if not may_use_numpy():
                raise NotRecordable("torch is being traced, or autocast is on")
            bound, report = OnArrays(self.function, arrays), None
        except NotRecordable as error:
            bound, report = None, Report(plain=str(error))
        self._note(report or bound.report())  # type: ignore[union-attr]
        return bound

    def report(self) -> list[Report]:
        """Return a `Report` for each way in which the function has run so far, which says what is native code."""
        return list(self._reports)

    def __repr__(self) -> str:
        return f"<captured {self._name}: {' | '.join(map(str, self._reports)) or 'not called yet'}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (), (self.function, self.strict, self.cuda_graph)

    def __setstate__(self, state: tuple[Any, bool, bool]) -> None:
        self.__init__(state[0], strict=state[1], cuda_graph=state[2])  # type: ignore[misc]

    def __set_name__(self, owner: type, name: str) -> None:
        self._attribute = name

    def __get__(self, instance: Any, owner: type | None = None) -> "Captured":
        """As a decorator of a method, give each instance its own recordings."""
        if instance is None:
            return self
        bound = Captured(
            types.MethodType(self.function, instance), strict=self.strict, cuda_graph=self.cuda_graph
        )
        return vars(instance).setdefault(self._attribute, bound)

    def _many(
        self, times: int, arguments: Callable[[int], tuple[Any, ...]], strides: dict[int, int] | None
    ) -> Any:
        if times < 1:
            raise ValueError(f"There must be at least one call to make, not {times}.")
        results = stacking.Results()
        with self._lock:
            for index in range(times):
                args = arguments(index)
                call, plainly = Call(args, {}), functools.partial(self.function, *args)
                found = _Ran(plainly()) if is_tracing() else self._find(call, plainly, check_factor=8)
                if isinstance(found, _Ran):
                    results.add_one(found.result)
                elif found in self._entries and stacking.can_repeat(
                    found.replay, args[0] if strides else None
                ):
                    self._calls += times - index - 1
                    leaves = found.replay.many(times - index, call, strides or {})
                    results.add_many(found.replay.recording.outline, leaves, times - index)
                    break
                else:
                    results.add_one(found.replay(call))
        return results.stacked()

    def _find(self, call: Call, plainly: Callable[[], Any], check_factor: int = 2) -> _Entry | _Ran:
        """Return the entry to replay, recording one if need be, or else make the call plainly."""
        self._calls += 1
        key = call.outline, ambient_state()
        outdated = None
        for entry in self._entries:
            if entry.key != key or not entry.guards.fit(call.leaves):
                continue
            if self._is_sealed and entry.guards.are_addresses_valid():
                return entry
            if not entry.guards.memory_stands():
                self._entries.remove(entry)
                return self._find(call, plainly, check_factor)
            if not entry.guards.watch.stands():
                outdated = outdated or entry
                continue
            if entry is not self._entries[0]:
                self._entries.remove(entry)
                self._entries.insert(0, entry)
            return self._check(entry, call) if entry.schedule.is_due(check_factor) else entry
        reason = self._plain.get(key) or self._reason_not_to_record(call, outdated)
        if reason is None:
            return self._add(key, call, plainly, outdated)
        self._fall_back(reason)
        return _Ran(plainly())

    def _reason_not_to_record(self, call: Call, outdated: _Entry | None) -> str | None:
        opaque = next((part for part in trees.parts(call.outline) if isinstance(part, Opaque)), None)
        if opaque is not None:
            return f"it is given a {opaque.name}"
        if any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in call.leaves):
            return "it is given a tensor that needs a gradient"
        if not may_use_numpy() or ambient_state()[2]:
            return "it is called under autocast, or a transform such as vmap"
        if self._recordings >= _FREE_RECORDINGS + self._calls // _CALLS_FOR_EACH:
            for (_, name), _ in outdated.guards.watch.changes() if outdated else ():
                return f"the Python value {name!r} keeps changing: decide outside, and pass an argument"
            return "its arguments' shapes, or Python values that it uses, keep changing"
        return None

    def _add(
        self, key: Any, call: Call, plainly: Callable[[], Any], outdated: _Entry | None
    ) -> _Entry | _Ran:
        search = search_from(self.function, call)
        if key not in self._had_lazy_layers and search.has_lazy_modules:
            self._had_lazy_layers.add(key)
            return _Ran(plainly())
        self._recordings += 1
        started = time.perf_counter()
        recording = self._record(key, call)
        if isinstance(recording, _Ran):
            return recording
        schedule = CheckSchedule(time.perf_counter() - started)
        idle: Counter[Place] = Counter()
        used_once = self._used_once.pop(key, None)
        same = (x for x in [*self._entries, used_once] if x and x.key == key and x.guards.memory_stands())
        replay = next((x.replay for x in same if _is_same(x.replay.recording, recording)), None)
        if outdated is not None and replay is outdated.replay:
            idle = outdated.idle_changes
            for place, old in outdated.guards.watch.changes():
                idle[place] += not (isinstance(old, bool) or search.may_branch_on(place[1], old))
        if replay is None:
            replay = Replay(recording, self._arena)
        else:
            recording.gradient_tensors = replay.recording.gradient_tensors
        watch = watch_over(
            self.function, call, recording, {x for x, count in idle.items() if count >= _IDLE_CHANGES}
        )
        entry = _Entry(key, Guards(recording, call.leaves, watch), replay, schedule, idle)
        if recording.left_tensors and used_once is None:
            self._used_once[key] = entry
            return entry  # for this call alone: the next finds the function's caches made, and does less
        self._entries = [entry, *self._entries][:MOST_RECORDINGS]
        self._note(replay.report())
        return entry

    def _check(self, entry: _Entry, call: Call) -> _Entry | _Ran:
        """Record again, and raise if the function no longer does what the tape does."""
        self._entries.remove(entry)
        self._arena.release()
        recording = record_again(self.function, call, self._devices) or self._record(entry.key, call)
        if isinstance(recording, _Ran):
            return recording
        difference = entry.replay.recording.difference(recording)
        if difference is not None:
            raise RuntimeError(
                f"{self._name} no longer does what was recorded: {difference}. A Python value that it uses "
                "has changed, and recent calls may have used the old one. Pass that value as an argument, or "
                "keep it in a tensor that you change in place. In 'rollick train', --no-capture also helps."
            )
        self._entries.insert(0, entry)
        entry.guards.watch = watch_over(self.function, call, recording, entry.guards.watch.ignored)
        return entry

    def _record(self, key: Any, call: Call) -> Recording | _Ran:
        self._arena.release()  # the plain run needs that memory
        try:
            recording = record(self.function, call, self._devices, self.strict)
        except NotRecordable as error:
            raise RuntimeError(f"{self._name} cannot be captured: {error}.") from error
        if isinstance(recording, Refused):
            self._plain[key] = recording.reason
            self._fall_back(recording.reason)
            return _Ran(recording.result)
        return recording

    def _fall_back(self, reason: str) -> None:
        if self.strict:
            raise RuntimeError(f"{self._name} cannot be captured: {reason}.")
        if not any(report.plain for report in self._reports):
            warnings.warn(f"{self._name} runs as plain torch, without capture, since {reason}.", stacklevel=4)
        self._note(Report(plain=reason))

    def _note(self, report: Report) -> None:
        if report not in self._reports:
            self._reports.append(report)


def _is_same(old: Recording, new: Recording) -> bool:
    used = [
        [(id(x), buffer) for x, _, buffer in each.gradients_before if buffer is not None]
        for each in (old, new)
    ]
    return old.inputs == new.inputs and used[0] == used[1] and old.difference(new) is None


def _restore() -> Captured:
    return Captured.__new__(Captured)


@overload
def capture(function: Callable[..., Any], *, strict: bool = False, cuda_graph: bool = False) -> Captured: ...
@overload
def capture(
    *, strict: bool = False, cuda_graph: bool = False
) -> Callable[[Callable[..., Any]], Captured]: ...
def capture(
    function: Callable[..., Any] | None = None, *, strict: bool = False, cuda_graph: bool = False
) -> Any:
    """Record a function's torch operations at its first call, and replay them as native code from then on.

    This speeds up functions that make many small calls to torch, such as the update of a small network. The
    results equal the plain function's up to rounding. The function's Python runs only while it is being recorded,
    so a ``print`` or a counter inside it does not run at every call. Use it as ``capture(function)``, or as a
    decorator with or without options.

    Args:
        function: Takes and returns tensors, TensorDicts, numbers, and lists, tuples and dicts of those. It may run
            a backward pass and step optimisers.
        strict: Raise RuntimeError if the function cannot be recorded. By default it then runs as plain torch,
            with one warning.
        cuda_graph: Replay operations on a CUDA device as CUDA graphs. Without this, a function that uses such a
            device runs as plain torch.

    Returns:
        A `Captured`, which is called like the function. Without ``function``, a decorator that makes one.

    Example:
        >>> import torch
        >>> import rollick
        >>> weight = torch.zeros(2, requires_grad=True)
        >>> optimizer = torch.optim.Adam([weight], lr=0.1)
        >>> @rollick.capture(strict=True)
        ... def update(target):
        ...     loss = (weight - target).square().sum()
        ...     optimizer.zero_grad()
        ...     loss.backward()
        ...     optimizer.step()
        ...     return loss
        >>> [round(update(torch.ones(2)).item(), 2) for _ in range(3)]
        [2.0, 1.62, 1.28]
    """
    if function is None:
        return functools.partial(Captured, strict=strict, cuda_graph=cuda_graph)
    return Captured(function, strict=strict, cuda_graph=cuda_graph)
