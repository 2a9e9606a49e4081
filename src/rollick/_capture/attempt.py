"""One attempt to record a call: stand-ins for its arguments, the run, and then undoing it or letting it count."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from rollick._capture import trees
from rollick._capture.calls import CallWatcher, watch_optimizers
from rollick._capture.hooks import call_in_python, current
from rollick._capture.record import NotRecordable, Recorder
from rollick._capture.recording import Recording
from rollick._capture.trees import Call, Fixed, Given, Opaque
from rollick._capture.views import Kind
from rollick._capture.watch import Place, Search, Watch
from rollick._core.compat.dispatch import bump_versions, was_written


@dataclass
class Refused:
    """The function could not be recorded. It ran plainly instead, and gave ``result``."""

    reason: str
    result: Any


def search_from(function: Callable[..., Any], call: Call) -> Search:
    return Search([function, *(part.value for part in trees.parts(call.outline) if type(part) is Fixed)])


def watch_over(function: Callable[..., Any], call: Call, recording: Recording, ignored: set[Place]) -> Watch:
    search = search_from(function, call)
    unfrozen = {id(vars(owner)) for owner in recording.owners}
    search.single = {place: table for place, table in search.single.items() if place[0] not in unfrozen}
    for table, keys in recording.guarded:
        search.single.update({(id(table), key): table for key in keys})
        search.whole.update({} if keys else {id(table): table})
    return Watch(search, ignored)


def record(
    function: Callable[..., Any], call: Call, devices: tuple[str, ...], strict: bool
) -> Recording | Refused:
    """Record ``function`` and leave no trace. With ``strict``, a refusal is undone too, and raised."""
    watch_optimizers()
    attempt = _Attempt(function, call, devices, strict, by_value=False)
    try:
        return attempt.run()
    except Exception as error:
        if isinstance(error, NotRecordable) or attempt.recorder.refusal or not attempt.recorder.numbers:
            raise
    # The function may have failed only because it was given a tensor in place of a number.
    attempt.undo()
    return _Attempt(function, call, devices, strict, by_value=True).run()


def record_again(function: Callable[..., Any], call: Call, devices: tuple[str, ...]) -> Recording | None:
    """Record only to compare, which takes less memory. Return None, with nothing changed, if anything fails."""
    attempt = _Attempt(function, call, devices, strict=True, by_value=False)
    attempt.recorder.skips_adam = True
    try:
        recording = attempt.run()
    except Exception:
        attempt.undo()
        return None
    return recording if isinstance(recording, Recording) else None


class _Attempt:
    def __init__(
        self, function: Any, call: Call, devices: tuple[str, ...], strict: bool, by_value: bool
    ) -> None:
        self.function, self.call, self.by_value = function, call, by_value
        self.search = search_from(function, call)
        self.recorder = Recorder(devices, self.search.optimizers, self.search.generators, strict)
        self.recording = self.recorder.recording

    def run(self) -> Recording | Refused:
        try:
            refused = self._call()
        except NotRecordable:
            self.undo()
            raise
        finally:
            self._put_stand_ins_away()
        if refused is not None:
            return refused
        recording, recorder = self.recording, self.recorder
        recorder.numbers.forget()
        kept = {view.buffer for view in recording.gradient_tensors}
        alive = [index for index in recorder.buffer_of.values() if index not in kept]
        recording.left_tensors = any(recording.buffers[index].kind is Kind.TEMPORARY for index in alive)
        self.undo()
        return recording

    def undo(self) -> None:
        self.recorder.log.undo()
        self.recorder.gradients.restore(all_of_them=True)

    def _call(self) -> Refused | None:
        recorder, before = self.recorder, Watch(self.search, set())
        leaves = [self._stand_in(position, leaf) for position, leaf in enumerate(self.call.leaves)]
        args, kwargs = trees.build(self.call.outline, iter(leaves))
        containers: list[Any] = []
        trees.flatten((args, kwargs), [], containers)
        tables = [
            dict(table) if type(table) is not list else table[:] for table in map(trees.table_of, containers)
        ]
        given = {id(each): Given(True, position) for position, each in enumerate(containers)}
        given |= {
            id(each): Given(False, position)
            for position, each in enumerate(leaves)
            if isinstance(each, Tensor)
        }
        with self._listening():
            result = self.function(*args, **kwargs)
        changes = {
            position: change
            for position, change in enumerate(map(trees.changes_to, containers, tables))
            if change is not None
        }
        if recorder.refusal is None:
            self._finish((result, changes), given, before)
        if recorder.refusal is None:
            return None
        for position, change in changes.items():
            trees.apply_changes(self.call.containers[position], self._with_originals(change, given))
        for alias, tensor in recorder.stand_ins:  # as after `x.squeeze_()`
            if (alias.shape, alias.stride()) != (tensor.shape, tensor.stride()):
                tensor.as_strided_(alias.shape, alias.stride())
        return Refused(recorder.refusal, self._with_originals(result, given))

    def _stand_in(self, position: int, leaf: Any) -> Any:
        recorder = self.recorder
        if isinstance(leaf, Tensor):
            leaf = recorder.stand_in_for(leaf)
        elif self.by_value:
            self.recording.pinned.add(position)
        else:
            dtype = torch.int64 if trees.flatten(leaf, [], []) is int else torch.float64
            leaf = recorder.numbers.add(recorder.numbers_tensor(leaf, dtype), frozenset([position]))
        self.recording.inputs.append(recorder.view(leaf) if isinstance(leaf, Tensor) else None)
        return leaf

    @contextlib.contextmanager
    def _listening(self) -> Iterator[None]:
        patched = [scheduler for scheduler in self.search.schedulers if "step" not in vars(scheduler)]
        for scheduler in patched:
            self.recorder.log.save_attributes(scheduler)
        for scheduler in patched:  # torch has no hook for a scheduler's step
            vars(scheduler)["step"] = self._scheduler_step(scheduler)
        current.recorder = self.recorder
        try:
            with CallWatcher(self.recorder), self.recorder:
                yield
        finally:
            current.recorder = None
            for scheduler in patched:
                del vars(scheduler)["step"]

    def _scheduler_step(self, scheduler: LRScheduler) -> Callable[..., None]:
        method = scheduler.step

        def step(*args: Any, **kwargs: Any) -> None:
            if args or kwargs:
                self.recorder.refuse("it gives a scheduler's step an argument")
                method(*args, **kwargs)
            else:
                call_in_python(method, scheduler)

        return step

    def _finish(self, outcome: Any, given: dict[int, Given], before: Watch) -> None:
        """Note the results and the gradients, and refuse what a replay could not repeat."""
        recording, recorder = self.recording, self.recorder

        def refuse(reason: str) -> None:
            recorder.refuse(reason, name_line=False)

        leaves: list[Any] = []
        recording.outline = trees.flatten(outcome, leaves, [], given)
        for part in trees.parts(recording.outline):
            if isinstance(part, Opaque):
                refuse(f"it returns a {part.name}")
            elif isinstance(part, Fixed) and not part.is_plain_data:
                refuse(f"it returns a {type(part.value).__name__}")
        for leaf in leaves:
            leaf = leaf if id(leaf) in given else recorder.numbers.by_value(leaf)
            if id(leaf) in given or not isinstance(leaf, Tensor):
                recording.outputs.append(given.get(id(leaf), leaf))
                continue
            if leaf.grad_fn is not None and not recorder.ran_backward:
                refuse("it returns a tensor that needs a gradient: detach it, or call backward inside")
            recording.outputs.append(recorder.view(leaf))
        recorder.check_settings()
        recorder.check_generators(name_line=False)
        unfrozen = {id(vars(owner)) for owner in recording.owners}
        for (table, name), old in before.changes():
            # A counter that is only added to is harmless. One that is also looked at would stand still.
            if type(old) in (int, float) and table not in unfrozen and self.search.reads_of(name) > 1:
                refuse(f"it changes the number {name!r} and also uses it: keep that outside the function")
            if type(old) is Tensor and self._buffer_of(old) is not None:
                refuse(f"it replaces the tensor {name!r} that it has read: write into it instead, with copy_")
            if type(old) is Tensor and self.search.may_store(name):
                refuse(f"it stores a new tensor in {name!r} at each call: return it, or write with copy_")
        recording.gradients_after = recorder.changed_gradients()
        read = [entry for entry in recorder.gradients.entries.values() if entry.is_read]
        recording.gradients_before = [(x.parameter, x.before, self._buffer_of(x.stand_in)) for x in read]
        stand_ins = [alias for alias, _ in recorder.stand_ins if self._buffer_of(alias) is not None]
        recording.argument_views = list(map(recorder.view, stand_ins))
        recording.written = [x for x in recording.outside if self._buffer_of(x) in recording.written_buffers]

    def _buffer_of(self, tensor: Tensor | None) -> int | None:
        if tensor is None or tensor.layout is not torch.strided:
            return None
        return self.recorder.buffer_of.get(tensor.untyped_storage())

    def _with_originals(self, value: Any, given: dict[int, Given]) -> Any:
        if id(value) in given:
            return self.call.given(given[id(value)])
        if type(value) is dict:
            return {key: self._with_originals(item, given) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(self._with_originals(item, given) for item in value)
        return self.recorder.numbers.by_value(value)

    def _put_stand_ins_away(self) -> None:
        self.recorder.gradients.restore(all_of_them=False)
        bump_versions([tensor for alias, tensor in self.recorder.stand_ins if was_written(alias)])
