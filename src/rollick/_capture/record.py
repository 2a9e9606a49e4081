"""Recording the aten operations of one call, as they run."""

import sys
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from rollick._capture.generators import GeneratorLog
from rollick._capture.gradients import GradientLog
from rollick._capture.number_arguments import Numbers
from rollick._capture.recording import Check, Gradients, Operation, PythonCall, Recording, flat_outputs
from rollick._capture.trees import Fixed
from rollick._capture.undo import UndoLog
from rollick._capture.views import Buffer, Kind, View
from rollick._core.compat.dispatch import (
    DispatchMode,
    Operator,
    Schema,
    has_memory,
    run_composite,
    schema_of,
    unseen,
    without_function_modes,
)
from rollick._core.compat.torch import require

_SAME_FOR_ANY_VALUES = ("is_same_size", "promote_types", "result_type", "can_cast", "is_pinned")
_MACHINERY = ("rollick._capture.", "rollick._core.compat.dispatch", "torch.overrides", "torch._ops")


class NotRecordable(RuntimeError):
    """The function cannot be recorded, and may not run plainly."""


class Recorder(DispatchMode):
    """Notes each operation and lets it run.

    After a refusal the function goes on to its end, so that this one run can count as a plain call. With
    ``strict``, a refusal raises instead.
    """

    def __init__(
        self,
        devices: tuple[str, ...],
        optimizers: list[Optimizer],
        generators: list[torch.Generator],
        strict: bool,
    ) -> None:
        super().__init__()
        self.recording, self.log = Recording(), UndoLog()
        self.gradients, self.numbers = GradientLog(self.stand_in_for), Numbers(self.recording.pinned)
        self.refusal: str | None = None
        self.ran_backward = False
        self.skips_adam = False
        """For a run that will surely be undone: note Adam's update, but save copying the weights and moments."""
        self.buffer_of: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
        self.stand_ins: list[tuple[Tensor, Tensor]] = []
        self._devices, self._optimizers, self._strict = devices, optimizers, strict
        self._settings = self._read_settings()
        self._generators = GeneratorLog([torch.default_generator, *generators], self.log)
        self._python_calls = 0
        self._stand_in_storages: set[torch.UntypedStorage] = set()
        self._made_in_python: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._outside: dict[int, Tensor] = {}
        """By id, every tensor with outside memory that was met: those that came from outside, and their views."""

    @property
    def is_listening(self) -> bool:
        return self.refusal is None and not self._python_calls

    def refuse(self, reason: str, *, name_line: bool = True) -> None:
        if self.refusal is None:
            frame = _caller(("torch.", "tensordict.", *_MACHINERY)) if name_line else None
            self.refusal = f"{reason}, at {frame.f_code.co_filename}:{frame.f_lineno}" if frame else reason
            if self._strict:
                raise NotRecordable(self.refusal)

    def stand_in_for(self, tensor: Tensor) -> Tensor:
        """Return an alias with a storage of its own, which tells an argument from the same tensor met otherwise."""
        if not self._is_ordinary(tensor):
            return tensor
        view = View.of(tensor, 0)
        storage = tensor.untyped_storage()[view.start : view.end]
        alias = view._replace(offset=0).on(storage)
        self._stand_in_storages.add(storage)
        self.stand_ins.append((alias, tensor))
        return alias

    def numbers_tensor(self, values: Any, dtype: torch.dtype) -> Tensor:
        """Return a tensor that each replay fills from Python."""
        with unseen():
            tensor = torch.tensor(values, dtype=dtype, device="cpu")
            self._add_buffer(tensor, Kind.NUMBERS, tensor.untyped_storage())
        return tensor

    def live_numbers(self, read: Callable[[], Sequence[float]]) -> Tensor:
        tensor = self.numbers_tensor([float(number) for number in read()], torch.float64)
        with unseen():
            self.recording.live.append((read, self.view(tensor)))
        return tensor

    def note_gradient(self, tensor: Tensor, is_read: bool) -> None:
        if tensor.is_leaf and tensor.layout is torch.strided:
            index = self.buffer_of.get(tensor.untyped_storage())
            is_local = index is not None and self.recording.buffers[index].kind is not Kind.OUTSIDE
            if not is_local and self._outside.get(id(tensor), tensor) is tensor:
                (self.gradients.read if is_read else self.gradients.replace)(tensor)

    def changed_gradients(self) -> Gradients:
        """Return the gradients that the function has set so far, and keep their tensors."""
        changed: Gradients = []
        for entry in [entry for entry in self.gradients.entries.values() if entry.has_changed]:
            gradient = entry.parameter.grad
            view = None if gradient is None else self.view(gradient)
            if view is not None and gradient is not None:
                if self.recording.buffers[view.buffer].kind is Kind.ARGUMENT:
                    self.refuse("it makes an argument, or another gradient, a parameter's grad")
                self.recording.gradient_tensors[view] = gradient
            changed.append((Fixed(entry.parameter), view))
        return changed

    def begin_python_call(self, method: Callable[[], object], owner: object) -> None:
        if self.is_listening:
            self.check_settings()
            with unseen():
                name = f"{type(owner).__name__}.{method.__name__.lstrip('_')}"
                self.recording.operations.append(PythonCall(method, name, self.changed_gradients()))
            self.recording.owners.append(owner)
            self.log.save_attributes(owner)
        self._python_calls += 1

    def end_python_call(self) -> None:
        self._python_calls -= 1
        self._settings = self._read_settings()

    def check_settings(self) -> None:
        if self._read_settings() != self._settings:
            self.refuse(
                "it changes an optimiser's settings, which only a torch scheduler may do there",
                name_line=False,
            )

    def check_generators(self, *, name_line: bool = True) -> None:
        if self._generators.were_set():
            self.refuse("it seeds a generator or sets its state: do that outside", name_line=name_line)

    def view(self, tensor: Tensor) -> View:
        """Return what the recording knows ``tensor`` as. Memory that it has not met yet is outside."""
        if not self._is_ordinary(tensor):
            return View(0, 0, (), (), tensor.dtype)
        storage = tensor.untyped_storage()
        index = self.buffer_of.get(storage)
        if index is None and storage in self._stand_in_storages:
            index = self._add_buffer(tensor, Kind.ARGUMENT)
        elif index is None:
            if storage in self._made_in_python:
                self.refuse("it uses a tensor that an optimiser's step has just made")
            index = self._add_buffer(tensor, Kind.OUTSIDE, storage)
        if self.recording.buffers[index].kind is Kind.OUTSIDE and id(tensor) not in self._outside:
            self._outside[id(tensor)] = tensor
            self.recording.outside.append(tensor)
            if tensor.requires_grad and tensor.is_leaf:
                self.gradients.meet(tensor)
        return View.of(tensor, index)

    def __torch_dispatch__(self, func: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_function_modes():
            kwargs, schema = kwargs or {}, schema_of(func)
            if self.refusal or schema.name.startswith("profiler::") or schema.name in _SAME_FOR_ANY_VALUES:
                return func(*args, **kwargs)
            for kind in types:
                if kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
                    self.refuse(f"it uses a {kind.__name__}, a tensor subclass with operations of its own")
            if schema.is_composite:
                with self:
                    return run_composite(func, args, kwargs)
            if func.is_view:
                return self._take_view(func, args, kwargs)
            arguments = schema.defaults | dict(zip(schema.defaults, args, strict=False)) | kwargs
            views = {name: self._views(x) for name, x in arguments.items()} if self.is_listening else {}
            if self.skips_adam and self.is_listening and schema.name == "rollick::adam_":
                return self._record(func, schema, arguments, views, None)
            if schema.is_random:
                self.check_generators()
            if self.refusal is None and (schema.written or schema.is_random):
                self._prepare_undo(schema, arguments)
            if self.is_listening and self._record_check(schema.name, arguments, views):
                return None if schema.name == "_assert_async" else True
            result = func(*args, **kwargs)
            if schema.is_random:
                self._generators.note_draw()
            if self.is_listening:
                self._record(func, schema, arguments, views, result)
            elif self.refusal is None and not schema.written:
                made = filter(self._is_ordinary, _tensors_in(result))
                self._made_in_python.update(tensor.untyped_storage() for tensor in made)
            return result

    def _take_view(self, func: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        """A view is no operation on the tape: its users carry its layout."""
        result = func(*args, **kwargs)
        if self.is_listening and self._is_ordinary(args[0]):
            storage = args[0].untyped_storage()
            # What comes from Python data is a constant. A storage that cannot be resized is a NumPy array's.
            if (
                func is torch.ops.aten.lift_fresh.default
                and storage.resizable()
                and storage not in self.buffer_of
            ):
                self._adopt_constant(args[0])
            self.view(args[0])
            if any([*map(self._output, flat_outputs(result))]):
                self.refuse(f"{func} returns a copy where it declares a view")
        return result

    def _record(
        self, func: Operator, schema: Schema, arguments: Any, views: dict[str, Any], result: Any
    ) -> None:
        if any(isinstance(each, bool | int | float | complex) for each in flat_outputs(result)):
            return self.refuse("it reads a tensor's values into Python")
        indices = _tensors_in(arguments.get("indices"))
        by_position = schema.name == "index" and all(
            each.dtype in (torch.int64, torch.int32) for each in indices
        )
        knows_size = arguments.get("output_size") is not None
        if schema.shape_depends_on_data and not by_position and not knows_size:
            return self.refuse(f"the shape that {schema.name} returns depends on the values")
        for name in schema.written:
            before, after = views[name], self._views(arguments[name])
            is_local = type(after) is View and self.recording.buffers[after.buffer].kind is Kind.TEMPORARY
            if schema.name.startswith(("set_", "resize")) or (after != before and not is_local):
                return self.refuse(f"{schema.name} changes the shape or the memory of a tensor in place")
            if after != before:  # an empty `out` has been resized
                views[name] = after
                self.recording.buffers[after.buffer].nbytes = arguments[name].untyped_storage().nbytes()
        outputs = [self._output(each) for each in flat_outputs(result)]
        if not schema.changes_layout and (schema.written or any(outputs) or result is None):
            self.recording.operations.append(Operation(func, views, outputs, torch.is_grad_enabled()))
        return None

    def _output(self, tensor: Tensor | None) -> View | None:
        if tensor is None or not self._is_ordinary(tensor):
            return None
        index = self.buffer_of.get(tensor.untyped_storage())
        if index is None:
            return View.of(tensor, self._add_buffer(tensor, Kind.TEMPORARY))
        if self.recording.buffers[index].kind is Kind.OUTSIDE:
            self._outside.setdefault(id(tensor), tensor)
        return None

    def _record_check(self, name: str, arguments: dict[str, Any], views: dict[str, Any]) -> bool:
        """Note an assertion, or the one read that torch.distributions makes to validate its arguments."""
        frame = _caller(_MACHINERY) if name in ("_assert_async", "_local_scalar_dense") else None
        if frame is None or arguments["self"].numel() != 1:
            return False
        error: type[Exception]
        if name == "_assert_async":
            error = frame.f_locals["error"] if frame.f_code is require.__code__ else RuntimeError
            message = arguments.get("assert_msg") or "Expected a true value, but got a false one."
        elif frame.f_globals.get("__name__") == torch.distributions.Distribution.__module__:
            error, message = ValueError, _describe_invalid_argument(frame)
        else:
            return False
        if not arguments["self"].all():
            raise error(message)
        self.recording.operations.append(Check(views["self"], error, message))
        return True

    def _prepare_undo(self, schema: Schema, arguments: dict[str, Any]) -> None:
        if schema.is_random:
            self.log.save_generator(arguments.get("generator") or _default_generator(arguments))
        for tensor in _tensors_in([arguments[name] for name in schema.written]):
            if schema.changes_layout or not self._is_ordinary(tensor):
                continue
            index = self.buffer_of.get(tensor.untyped_storage())
            if index is not None and self.recording.buffers[index].kind is Kind.TEMPORARY:
                continue
            if tensor.untyped_storage() not in self._made_in_python:
                self.log.save_tensor(tensor, schema.name, arguments)
            if index is not None and self.is_listening:
                self.recording.written_buffers.add(index)

    def _adopt_constant(self, tensor: Tensor) -> None:
        """Treat a tensor that was made from Python data as a copy of a constant, since it may be written to."""
        constant = tensor.clone()
        source = View.of(constant, self._add_buffer(constant, Kind.CONSTANT, constant.untyped_storage()))
        clone = torch.ops.aten.clone.default
        self.recording.operations.append(Operation(clone, {"self": source}, [self._output(tensor)], False))

    def _views(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.view(value)
        return [self._views(item) for item in value] if isinstance(value, list | tuple) else value

    def _add_buffer(self, tensor: Tensor, kind: Kind, storage: torch.UntypedStorage | None = None) -> int:
        self.buffer_of[tensor.untyped_storage()] = index = len(self.recording.buffers)
        self.recording.buffers.append(Buffer(kind, tensor.device, storage, tensor.untyped_storage().nbytes()))
        return index

    def _is_ordinary(self, tensor: Tensor) -> bool:
        if not tensor.is_cpu and tensor.device.type not in self._devices:
            self.refuse(f"it uses the device {tensor.device}")
        elif (
            tensor.layout is not torch.strided
            or tensor.is_nested
            or tensor.is_quantized
            or tensor.is_complex()
        ):
            self.refuse("it uses a sparse, nested, quantised or complex tensor")
        elif tensor.is_neg() or not has_memory(tensor):
            self.refuse("it uses a tensor that has no memory of its own")
        return self.refusal is None

    def _read_settings(self) -> list[Any]:
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        return [
            x if isinstance(x, float | int | tuple) else id(x) for group in groups for x in group.values()
        ]


def _caller(skipped: tuple[str, ...]) -> FrameType | None:
    """Return the innermost frame whose module's name starts with none of ``skipped``."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith(skipped):
        frame = frame.f_back
    return frame


def _describe_invalid_argument(frame: FrameType) -> str:
    """Return the error message for the validation that torch.distributions is running in ``frame``."""
    while "self" not in frame.f_locals and frame.f_back is not None:  # a helper of the validating method
        frame = frame.f_back
    name, distribution = frame.f_locals.get("param", "value"), frame.f_locals.get("self")
    return f"The {name} given to a {type(distribution).__name__} distribution has invalid values."


def _tensors_in(value: Any) -> list[Tensor]:
    return [item for item in flat_outputs(value) if isinstance(item, Tensor)]


def _default_generator(arguments: dict[str, Any]) -> torch.Generator:
    devices = [arguments.get("device"), *(tensor.device for tensor in _tensors_in(list(arguments.values())))]
    device = next((device for device in devices if device is not None), None)
    if device is None or device.type != "cuda":
        return torch.default_generator
    return torch.cuda.default_generators[
        torch.cuda.current_device() if device.index is None else device.index
    ]
