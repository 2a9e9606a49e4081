"""Everything around the tape in one call: arguments in, results and gradients out."""

import operator
from typing import Any

import torch
from torch import Tensor

from rollick._capture import graphs, trees
from rollick._capture.player import copy_with_strides
from rollick._capture.recording import Gradients, PythonCall, Recording
from rollick._capture.report import Report
from rollick._capture.tape import Arena, Tape
from rollick._capture.trees import Call, Given
from rollick._capture.views import Kind, View
from rollick._core.compat.dispatch import bump_versions

_grad_of = operator.attrgetter("grad")


class Replay:
    """Repeats a recording. The caller has checked that the call fits it."""

    def __init__(self, recording: Recording, arena: Arena) -> None:
        self.recording = recording
        call = self._call_in_python
        is_on_device = any(buffer.device.type == graphs.DEVICE for buffer in recording.buffers)
        self.tape = tape = graphs.Graphs(recording, call) if is_on_device else Tape(recording, arena, call)
        inputs = [(position, view) for position, view in enumerate(recording.inputs) if view is not None]
        is_tensor = [recording.buffers[view.buffer].kind is Kind.ARGUMENT for _, view in inputs]
        tensors = [each for each, chosen in zip(inputs, is_tensor, strict=True) if chosen]
        self.argument_slots = [(position, tape.slots[view.buffer]) for position, view in tensors]
        self.written_arguments = [
            position for position, view in tensors if view.buffer in recording.written_buffers
        ]
        self._numbers = [
            (position, self._array(view)) for position, view in inputs if (position, view) not in tensors
        ]
        self._live = [(read, self._array(view)) for read, view in recording.live]
        self._results = [
            (tape.slots[result.buffer], _template(view, recording.buffers[view.buffer].device))
            for view, result in tape.results.items()
        ]
        slots = {view: tape.slots[result.buffer] for view, result in tape.results.items()}
        self.outputs = [_Slot(slots[each]) if isinstance(each, View) else each for each in recording.outputs]
        self._gradients = self._tensors_of(recording.gradients_after)
        renewed = {id(parameter.value) for parameter, view in recording.gradients_after if view is not None}
        self._gradient_slots = [
            (parameter, tape.slots[buffer], id(parameter) in renewed, buffer in recording.written_buffers)
            for parameter, _, buffer in recording.gradients_before
            if buffer is not None
        ]

    def report(self) -> Report:
        return Report(self.tape.on_tape, self.tape.kernels, tuple(self.tape.elsewhere))

    def __call__(self, call: Call) -> Any:
        tape = self.tape
        for slot, template in self._results:
            tape.hold(slot, torch.empty_like(template, memory_format=torch.contiguous_format))
        self.begin(call.leaves)
        try:
            tape.run()
            held = tape.held
            leaves = [
                held[x] if type(x) is _Slot else call.given(x) if type(x) is Given else x
                for x in self.outputs
            ]
        finally:
            self.end(call.leaves)
        self.leave_gradients()
        return finish(self.recording, leaves, call)

    def many(self, times: int, call: Call, strides: dict[int, int]) -> list[Any]:
        """Repeat the call, with the leaves in ``strides`` moving on by so many bytes. Return the stacked outputs."""
        tape = self.tape
        moves = {slot: strides[position] for position, slot in self.argument_slots if position in strides}
        for slot, template in self._results:
            tape.hold(slot, template.new_empty((times, *template.shape)))
            moves[slot] = template.numel() * template.itemsize
        self.begin(call.leaves)
        try:
            tape.run_many(times, moves)
            leaves = [tape.held[x] if type(x) is _Slot else x for x in self.outputs]
        finally:
            self.end(call.leaves)
        self.leave_gradients()
        return leaves

    def begin(self, leaves: list[Any]) -> None:
        """Give the tape the arguments, the numbers and the gradients that it reads."""
        tape = self.tape
        tape.reserve()
        held, table = tape.held, tape.table
        for position, slot in self.argument_slots:
            held[slot] = tensor = leaves[position]
            table[slot] = tensor.data_ptr()
        for position, array in self._numbers:
            array[()] = leaves[position]
        self.read_live_numbers()
        for parameter, slot, is_renewed, _ in self._gradient_slots:
            # The old gradient may be the very tensor that this replay writes the new one to.
            gradient = _grad_of(parameter)
            tape.hold(slot, copy_with_strides(gradient, gradient.stride()) if is_renewed else gradient)

    def end(self, leaves: list[Any]) -> None:
        written = self.recording.written + [leaves[position] for position in self.written_arguments]
        bump_versions(
            written + [self.tape.held[slot] for _, slot, _, is_written in self._gradient_slots if is_written]
        )
        self.tape.let_go()

    def read_live_numbers(self) -> None:
        for read, array in self._live:
            array[:] = read()

    def leave_gradients(self) -> None:
        set_gradients(*self._gradients)

    def _call_in_python(self, call: PythonCall) -> None:
        set_gradients(*self._tensors_of(call.gradients))
        call.method()
        self.read_live_numbers()

    def _tensors_of(self, gradients: Gradients) -> tuple[list[Tensor], list[Tensor | None]]:
        tensors = self.recording.gradient_tensors
        return [each.value for each, _ in gradients], [view and tensors[view] for _, view in gradients]

    def _array(self, view: View) -> Any:
        storage = self.recording.buffers[view.buffer].storage
        assert storage is not None
        return view.on(storage).numpy()


class _Slot(int):
    """Among the outputs, the result that the tape holds in this slot."""


def finish(recording: Recording, leaves: list[Any], call: Call) -> Any:
    """Make the changes to the call's containers, and return the result."""
    result, changes = trees.build(recording.outline, iter(leaves))
    for position, change in changes.items():
        trees.apply_changes(call.containers[position], change)
    return result


def set_gradients(parameters: list[Tensor], gradients: list[Tensor | None]) -> None:
    if not all(map(operator.is_, map(_grad_of, parameters), gradients)):
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient


def _template(view: View, device: torch.device) -> Tensor:
    """Return a tensor of the view's shape that takes no memory."""
    return torch.empty((), dtype=view.dtype, device=device).expand(view.shape)
